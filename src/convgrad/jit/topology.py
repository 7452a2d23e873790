"""The machine's cores and caches. Nothing here depends on where the process runs or may run."""

import ctypes
import functools
import os
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

Cpus = frozenset[int]
"""Hardware threads, by the system's numbers."""


class Caches(NamedTuple):
    """Bytes of a performance core's L1 data cache, its share of L2, and the whole last level."""

    near: int = 32 << 10
    core: int = 512 << 10
    shared: int = 8 << 20


class Topology(NamedTuple):
    fast: list[Cpus]
    """The performance cores."""
    slow: list[Cpus]
    """The efficiency cores."""
    levels: dict[int, tuple[int, Cpus]]
    """For each level of the first fast core's data caches, its bytes and who shares it."""

    def cores_among(self, cpus: Cpus) -> int:
        """The performance cores among `cpus`, or else the others. An unlisted one is a core."""
        fast, slow = (sum(bool(core & cpus) for core in kind) for kind in (self.fast, self.slow))
        return fast + len(cpus.difference(*self.fast, *self.slow)) or slow

    def caches(self) -> Caches:
        levels = {level: cache for level, cache in self.levels.items() if cache[0]}
        if not levels.keys() >= {1, 2}:
            return Caches()
        size, cpus = levels[2]
        sharers = sum(bool(core & cpus) for core in self.fast + self.slow)
        return Caches(levels[1][0], size // max(sharers, 1), levels[max(levels)][0])


@functools.cache
def caches() -> Caches:
    return topology().caches()


@functools.cache
def topology() -> Topology:
    if sys.platform == "win32":
        found = from_records(_processor_records())
    elif sys.platform == "darwin":
        found = from_sysctl(_sysctl)
    else:
        found = from_sysfs(Path("/sys/devices"))
    if found.fast:
        return found
    return Topology([frozenset([cpu]) for cpu in range(os.cpu_count() or 1)], [], {})


def _text(file: Path) -> str:
    with suppress(OSError):
        return file.read_text().strip()
    return ""


def _cpu_list(file: Path) -> Cpus:
    """Linux writes them as `0-3,8`."""
    spans = [span.split("-") for span in _text(file).split(",") if span]
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))


def from_sysfs(devices: Path) -> Topology:
    """Linux names Intel's efficiency cores, and rates Arm's at about half of the best or less."""
    root, atoms = devices / "system/cpu", _cpu_list(devices / "cpu_atom/cpus")
    ratings: dict[Cpus, int] = {}
    for cpu in sorted(_cpu_list(root / "online")):
        core = _cpu_list(root / f"cpu{cpu}/topology/thread_siblings_list") or frozenset([cpu])
        if core not in ratings:
            ratings[core] = 0 if cpu in atoms else int(_text(root / f"cpu{cpu}/cpu_capacity") or 1)
    least = 0.6 * max(ratings.values(), default=0)
    fast = [core for core, rating in ratings.items() if rating >= least]
    levels = {}
    for cache in root.glob(f"cpu{min(fast[0]) if fast else 0}/cache/index*"):
        if _text(cache / "type") in ("Data", "Unified"):
            size = int(_text(cache / "size").removesuffix("K") or 0) << 10
            levels[int(_text(cache / "level") or 0)] = size, _cpu_list(cache / "shared_cpu_list")
    return Topology(fast, [core for core, rating in ratings.items() if rating < least], levels)


def from_sysctl(read: Callable[[str], bytes]) -> Topology:
    """macOS lists kinds of core, the fastest first. It has no affinity, so numbers are made up."""

    def number(name: str, kind: int = 0) -> int:
        # Before macOS 12 there is one kind, which has no prefix.
        return int.from_bytes(read(f"hw.perflevel{kind}.{name}") or read(f"hw.{name}"), "little")

    found, cpu = Topology([], [], {}), 0
    for kind in range(number("nperflevels") or 1):
        cores = found.slow if read(f"hw.perflevel{kind}.name") == b"Efficiency\0" else found.fast
        for _ in range(count := number("physicalcpu", kind)):
            first, cpu = cpu, cpu + number("logicalcpu", kind) // count
            cores.append(frozenset(range(first, cpu)))
    for level, name in enumerate(("l1d", "l2", "l3"), 1):
        found.levels[level] = number(f"{name}cachesize"), frozenset(range(number(f"cpusper{name}")))
    return found


def _sysctl(name: str) -> bytes:
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    arguments = name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)
    return b"" if ctypes.CDLL(None).sysctlbyname(*arguments) else value.raw[: size.value]


def from_records(records: bytes) -> Topology:
    """Windows's `SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX` records, one after another."""

    def cpus(at: int) -> Cpus:  # a GROUP_AFFINITY
        mask, group = struct.unpack_from("<QH", records, at)
        return frozenset(64 * group + bit for bit in range(64) if mask >> bit & 1)

    classes, data_caches, at = {}, [], 0
    while at < len(records):
        relation, length = struct.unpack_from("<II", records, at)
        if relation == 0:  # a core, whose efficiency class rises with its speed
            classes[cpus(at + 32)] = records[at + 9]
        elif relation == 2:  # a cache
            level, size, kind = struct.unpack_from("<B3xII", records, at + 8)
            if kind in (0, 2):  # unified or data
                data_caches.append((level, size, cpus(at + 40)))
        at += length
    best = max(classes.values(), default=0)
    fast = [core for core, rank in classes.items() if rank == best]
    levels = {level: (size, users) for level, size, users in data_caches if users & fast[0]}
    return Topology(fast, [core for core, rank in classes.items() if rank < best], levels)


if sys.platform == "win32":

    def _processor_records() -> bytes:
        ask, size = ctypes.windll.kernel32.GetLogicalProcessorInformationEx, ctypes.c_uint32(0)
        ask(0xFFFF, None, ctypes.byref(size))  # every relation; this call only gives the size
        records = ctypes.create_string_buffer(size.value)
        return records.raw if ask(0xFFFF, records, ctypes.byref(size)) else b""
