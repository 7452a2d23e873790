"""Too little memory, and no more memory over time."""

from faults.programs import linux_only, run

pytestmark = linux_only

CAP = """
        import resource
        def allow(megabytes):
            cap = (status("VmSize") << 10) + (megabytes << 20)
            resource.setrlimit(resource.RLIMIT_AS, (cap, resource.getrlimit(resource.RLIMIT_AS)[1]))
"""


def test_a_failed_allocation_raises_and_the_next_call_works(tmp_path):
    source = """
        calls = {
            "result": lambda: cg.conv(ones(64, 16, 300, 300), ones(16, 16, 3, 3)),
            "scratch": lambda: cg.conv(ones(1, 2048, 3, 3), ones(2048, 2048, 3, 3)),
        }
        step(), calls["scratch"]()  # compiled beforehand
        from convgrad.cpu.runtime import memory
        memory.release()
        allow(32)
        for name, call in calls.items():
            try:
                call()
            except MemoryError:
                print(name, step())
    """
    assert run(tmp_path, CAP + source) == ["result", "True", "scratch", "True"]


def test_memory_kept_for_reuse_gives_way(tmp_path):
    source = """
        def filled(megabytes):
            return cg.conv(ones(megabytes, 1, 1 << 18), ones(1, 1, 1)).min()
        filled(1), filled(15)
        allow(20)
        print(filled(28))
    """
    assert run(tmp_path, CAP + source, CONVGRAD_NUM_THREADS="1") == ["1.0"]


def test_threads_that_cannot_start_are_done_without(tmp_path):
    source = """
        def transformed():
            return np.allclose(cg.conv(ones(8, 1, 100_000), ones(1, 1, 999), algorithm="fft"), 999)
        cg.set_num_threads(2)
        step(), transformed()
        threading.stack_size(1 << 30)
        allow(256)
        cg.set_num_threads(8)
        before = status("Threads")
        print(step(), step(2), transformed(), status("Threads") <= before)
    """
    assert run(tmp_path, CAP + source) == ["True"] * 4


def test_no_growth_over_ten_thousand_calls(tmp_path):
    # Most calls repeat a recent shape, and the cache of plans is made small enough to fill up.
    source = """
        import gc
        from convgrad.geometry import parsing
        from convgrad.ops import dense, dispatch
        dense.plans._max_entries = 48
        weight = np.ones((4, 4, 3), "f4")
        def calls(first, count):
            for number in range(first, first + count, 4):
                x = np.ones((2, 4, 2500 + number // 40 - number // 4 % 3), "f4")
                y = cg.conv(x, weight, algorithm="direct")
                cg.conv_backward(y, x, weight, wrt="input", algorithm="direct")
                cg.avg_pool(x, 2), cg.conv(x, weight, out=y, algorithm="direct")
            for memory in (dispatch._slot, parsing.interned):
                assert memory.cache_info().maxsize  # bounded too, but slow to fill
                memory.cache_clear()
            gc.collect()
            return status("VmRSS"), sys.getallocatedblocks()
        before = calls(0, 3000)
        print(*np.subtract(calls(3000, 10_000), before))
    """
    kilobytes, objects = map(int, run(tmp_path, source))
    assert kilobytes < 4096
    assert objects < 1000


def test_too_little_memory_to_compile(tmp_path):
    source = """
        import convgrad.cpu
        allow(2)
        try:
            step()
        except MemoryError:
            allow(512)
            print(step())
    """
    assert run(tmp_path, CAP + source, CONVGRAD_CACHE_DIR=str(tmp_path / "kernels")) == ["True"]
