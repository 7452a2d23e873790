"""A container's quota or an affinity mask far below the machine's count of cores."""

import os

import pytest
from faults.programs import linux_only, run

import convgrad as cg
from convgrad.jit import threads

pytestmark = linux_only


def version_1(group, quota):
    return {f"{group}/cpu.cfs_quota_us": f"{quota}\n", f"{group}/cpu.cfs_period_us": "100000\n"}


def mock_groups(folder, membership, contents):
    for name, text in contents.items():
        (folder / "groups" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "groups" / name).write_text(text)
    if membership:
        (folder / "membership").write_text(membership + "\n")
    return folder / "groups", folder / "membership"


GROUPS = {
    "none": (None, {}, 48),
    "no quota": ("0::/", {"cpu.max": "max 100000\n"}, 48),
    "rounded up": ("0::/", {"cpu.max": "250000 100000\n"}, 3),
    "part of a core": (None, {"cpu.max": "1000 100000\n"}, 1),
    "above the affinity": ("0::/", {"cpu.max": "6000000 100000\n"}, 48),
    "nested": ("0::/a/b:c", {"a/cpu.max": "8 1", "a/b:c/cpu.max": "2 1", "d/cpu.max": "1 1"}, 2),
    "a stricter parent": ("0::/a/b", {"a/cpu.max": "4 1", "a/b/cpu.max": "8 1"}, 4),
    "outside the mount": ("0::/../a", {"../a/cpu.max": "1 1"}, 48),
    "nonsense": ("?\n0::/a/b", {"cpu.max": "", "a/cpu.max": "1 0", "a/b/cpu.max": "1 2 3"}, 48),
    "v1, no quota": ("3:cpu:/", version_1("cpu", -1), 48),
    "v1, mounted at the top": ("3:cpu,cpuacct:/pod/1", version_1("cpu,cpuacct", 150000), 2),
    "v1, nested": (
        "5:cpuset:/c\n3:cpuacct,cpu:/a/b\n0::/",
        version_1("cpu/a", 300000) | version_1("cpu/a/b", -1) | version_1("cpu/c", 1000),
        3,
    ),
}


@pytest.mark.parametrize("name", GROUPS)
def test_the_thread_count_follows_the_strictest_limit(name, tmp_path, monkeypatch):
    membership, contents, expected = GROUPS[name]
    groups, own = mock_groups(tmp_path, membership, contents)
    monkeypatch.setattr(threads, "_CGROUPS", groups)
    monkeypatch.setattr(threads, "_MEMBERSHIP", own)
    monkeypatch.setattr(threads._count, "value", 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(48)))
    monkeypatch.delenv("CONVGRAD_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert cg.get_num_threads() == expected


def test_a_small_share_of_a_large_machine_gives_the_same_bits(tmp_path):
    source = """
        from hashlib import sha256
        from pathlib import Path
        os.cpu_count = lambda: 96
        from convgrad import reference
        from convgrad.jit import threads
        threads._CGROUPS, threads._MEMBERSHIP = map(Path, sys.argv[1:3])
        if sys.argv[3] == "quota":
            os.sched_getaffinity = lambda pid: range(96)
        else:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        rng = np.random.default_rng(0)
        x, weight = (rng.standard_normal(s, "f4") for s in [(4, 16, 30, 30), (16, 16, 3, 3)])
        before = status("Threads")
        y = cg.conv(x, weight)
        found = y, *cg.conv_backward(y, x, weight)
        print(cg.get_num_threads(), 1 + status("Threads") - before)
        print(sha256(b"".join(array.tobytes() for array in found)).hexdigest())
        x, weight, y = (array.astype("f8") for array in (x, weight, y))
        exact = reference.conv(x, weight), *reference.conv_backward(y, x, weight)
        print(max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, exact)))
    """
    paths = mock_groups(tmp_path, "0::/a/b", {"a/cpu.max": "250000 100000\n"})
    unset = {"CONVGRAD_NUM_THREADS": "", "OMP_NUM_THREADS": ""}
    quota, pinned = (run(tmp_path, source, *paths, kind, **unset) for kind in ("quota", "affinity"))
    assert (quota[:2], pinned[:2]) == (["3", "3"], ["1", "1"])
    assert quota[2] == pinned[2]
    assert float(quota[3]) < 1e-5
