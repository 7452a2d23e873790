"""Cores and caches of made-up machines, as each system would describe them."""

import os
import struct

import pytest
from faults.programs import linux_only, run

from convgrad.jit import threads, topology

K, M = 1 << 10, 1 << 20


def sysfs(root, online, cores, atoms=None):
    """Each core is its threads, its capacity, and its data caches' sizes with their users."""
    files = {"system/cpu/online": online, "cpu_atom/cpus": atoms}
    for cpus, capacity, caches in cores:
        for cpu in cpus:
            folder = f"system/cpu/cpu{cpu}"
            files[f"{folder}/topology/thread_siblings_list"] = ",".join(map(str, cpus))
            files[f"{folder}/cpu_capacity"] = capacity
            kinds = [(n, "Unified" if n > 1 else "Data", *c) for n, c in enumerate(caches, 1)]
            for index, cache in enumerate([*kinds, (1, "Instruction", "192K", cpu)]):
                for name, text in zip(
                    ("level", "type", "size", "shared_cpu_list"), cache, strict=True
                ):
                    files[f"{folder}/cache/index{index}/{name}"] = text
    for name, text in files.items():
        if text is not None:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{text}\n")
    return topology.from_sysfs(root)


@pytest.fixture
def hybrid(tmp_path):
    """Three performance cores with SMT, and four efficiency cores."""
    last = ("24576K", "0-9")
    fast = [((n, n + 1), 1024, [("48K", n), ("1280K", f"{n}-{n + 1}"), last]) for n in (0, 2, 4)]
    slow = [((n,), 1024, [("32K", n), ("2048K", "6-9"), last]) for n in range(6, 10)]
    return sysfs(tmp_path, "0-9", fast + slow, atoms="6-9")


def test_linux_on_a_hybrid_x86(hybrid):
    assert hybrid.caches() == (48 * K, 1280 * K, 24 * M)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [(range(10), 3), ([0, 1], 1), ([1, 2], 2), ([0, 2, 7], 2), ([6, 7, 8], 3), ([0, 1, 70], 2)],
)
def test_the_default_count_is_of_performance_cores(mask, expected, hybrid, monkeypatch):
    monkeypatch.setattr(threads, "topology", lambda: hybrid)
    monkeypatch.setattr(threads, "allowed_cpus", lambda: frozenset(mask))
    monkeypatch.setattr(threads, "_control_groups", list)
    assert threads._usable_cores() == expected


def test_linux_on_arm_with_three_kinds_of_core_and_the_slowest_first(tmp_path):
    little = [((n,), 400, [("32K", n), ("128K", n)]) for n in range(4)]
    big = [((n,), 870 if n < 7 else 1024, [("64K", n), ("4096K", "4-7")]) for n in range(4, 8)]
    found = sysfs(tmp_path, "0-7", little + big)
    assert (found.cores_among(frozenset(range(8))), found.caches()) == (4, (64 * K, M, 4 * M))


def test_linux_with_distant_siblings_an_offline_core_and_no_sizes(tmp_path):
    cores = [((n, n + 4), None, [(None, n), (None, n)]) for n in range(4)]
    found = sysfs(tmp_path, "0-1,3-5,7", cores)
    assert (found.fast, found.caches()) == ([{0, 4}, {1, 5}, {3, 7}], topology.Caches())


def test_a_system_that_tells_nothing(tmp_path):
    silent = topology.from_sysfs(tmp_path), topology.from_sysctl(lambda _: b"")
    for found in (*silent, topology.from_records(b"")):
        assert (found.cores_among(frozenset(range(6))), found.caches()) == (6, topology.Caches())


APPLE = {
    "nperflevels": 2, "physicalcpu": 10, "logicalcpu": 10,
    "l1dcachesize": 64 * K, "l2cachesize": 4 * M,
    "perflevel0.name": b"Performance\0", "perflevel0.physicalcpu": 8, "perflevel0.logicalcpu": 8,
    "perflevel0.l1dcachesize": 128 * K,
    "perflevel0.l2cachesize": 12 * M, "perflevel0.cpusperl2": 4,
    "perflevel1.name": b"Efficiency\0", "perflevel1.physicalcpu": 2, "perflevel1.logicalcpu": 2,
}  # fmt: skip
INTEL = {
    "physicalcpu": 4, "logicalcpu": 8,
    "l1dcachesize": 32 * K, "l2cachesize": 256 * K, "l3cachesize": 6 * M,
}  # fmt: skip


@pytest.mark.parametrize(
    ("values", "cores", "caches"),
    [
        (APPLE, 8, (128 * K, 3 * M, 12 * M)),
        (INTEL, 4, (32 * K, 256 * K, 6 * M)),
        (INTEL | {"nperflevels": 1, "perflevel0.cpusperl2": 2}, 4, (32 * K, 256 * K, 6 * M)),
    ],
)
def test_macos(values, cores, caches):
    def read(name):
        value = values.get(name.removeprefix("hw."), b"")
        return value if isinstance(value, bytes) else value.to_bytes(4, "little")

    found = topology.from_sysctl(read)
    assert found.cores_among(frozenset(range(values["logicalcpu"]))) == cores
    assert found.caches() == caches


def test_windows():
    def record(relation, body, mask, group=0):
        body += struct.pack("<HQH6x", 1, mask, group)
        return struct.pack("<II", relation, 8 + len(body)) + body

    def core(rank, *where):
        return record(0, struct.pack("<BB20x", 0, rank), *where)

    def cache(level, kind, size, *where):
        return record(2, struct.pack("<BBHII18x", level, 8, 64, size, kind), *where)

    records = [record(3, bytes(22), 0b1111), cache(3, 0, 30 * M, 0b1111)]  # the first is a package
    records += [core(0, 1), cache(1, 2, 32 * K, 1), core(0, 2), cache(2, 0, 4 * M, 3)]
    for where in [(0b1100, 0), (0b11, 1)]:
        records += [core(1, *where), cache(1, 2, 48 * K, *where), cache(1, 1, 64 * K, *where)]
        records += [cache(2, 0, 2 * M, *where)]
    found = topology.from_records(b"".join(records))
    assert (found.fast, found.slow) == ([{2, 3}, {64, 65}], [{0}, {1}])
    assert found.caches() == (48 * K, 2 * M, 30 * M)


@linux_only
def test_this_machines_caches_do_not_depend_on_affinity(tmp_path):
    source = """
        os.sched_setaffinity(0, [int(sys.argv[1])])
        from convgrad.jit.topology import caches
        print(*caches())
    """
    near, core, shared = map(int, run(tmp_path, source, max(os.sched_getaffinity(0))))
    assert (near, core, shared) == topology.caches()
    assert 8 * K <= near < core <= shared
