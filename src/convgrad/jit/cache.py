"""Kernels' object code and programs on disk, so that each is made once per user and machine.

An entry is a SHA-256 digest of its key and code, followed by the code. The cache is disposable:
whatever goes wrong with it costs a compilation and nothing else.
"""

import contextlib
import hashlib
import os
from pathlib import Path

from convgrad import disk

LIMIT_BYTES = 64 << 20
_SUFFIX = ".kernel"
_room: dict[Path, int] = {}


def cache_dir() -> Path:
    """`CONVGRAD_CACHE_DIR`, or else the user's cache folder."""
    if chosen := os.environ.get("CONVGRAD_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("convgrad", appauthor=False)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str, within: str = "") -> bytes | None:
    try:
        entry = (cache_dir() / within / (key + _SUFFIX)).read_bytes()
    except (OSError, RuntimeError):  # the latter for a user with no home folder
        return None
    digest, code = entry[:32], entry[32:]
    return code if digest == _digest(key, code) else None


def write(key: str, code: bytes, within: str = "") -> None:
    """A folder `within` the cache has a limit of its own."""
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        for folder in (cache_dir(), cache_dir() / within):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        disk.replace(folder / (key + _SUFFIX), _digest(key, code) + code, durable=False)
        # A look at thousands of entries takes long, so each makes room for many more.
        _room[folder] = _room.get(folder, 0) - len(code)
        if _room[folder] < 0:
            _room[folder] = LIMIT_BYTES // 16
            _trim(folder, LIMIT_BYTES - _room[folder])


def _trim(folder: Path, limit: int) -> None:
    """Drop the oldest entries, and drafts left by killed processes, once past the limit."""
    entries = []
    for entry in list(os.scandir(folder)):
        if entry.name.endswith((_SUFFIX, disk.DRAFT_SUFFIX)):
            with contextlib.suppress(FileNotFoundError):  # other processes write and trim too
                entries.append((entry.stat(), entry))
    excess = sum(stat.st_size for stat, _ in entries) - limit
    for stat, entry in sorted(entries, key=lambda pair: pair[0].st_mtime):
        if excess <= 0:
            break
        Path(entry).unlink(missing_ok=True)
        excess -= stat.st_size
