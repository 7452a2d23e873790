"""Whole files: the one way to save bytes, and the one way to turn them into text."""

import os
from pathlib import Path

DRAFT_SUFFIX = ".draft"


def replace(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Save `content` so that `path` is at all times old or new in full.

    If `durable`, that holds after a power cut too, at the price of waiting for the disk.
    """
    path = Path(os.path.realpath(path))  # Write through a symbolic link, not over it.
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot save to {path}: it exists and is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".convgrad-{os.urandom(8).hex()}{DRAFT_SUFFIX}")
    try:
        with draft.open("xb") as file:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def decode(data: bytes) -> str:
    r"""The text, with Unix line breaks.

    >>> decode(b"9\xd77\r\n") == "9\N{MULTIPLICATION SIGN}7\n"
    True
    """
    from bs4 import UnicodeDammit

    # A byte-order mark, else the first of these that fits: statistical detectors garble short
    # UTF-8. Excel saves cp1252 on Windows, and Latin-1 takes any bytes.
    text = UnicodeDammit(data, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""
    return text.replace("\r\n", "\n").replace("\r", "\n")
