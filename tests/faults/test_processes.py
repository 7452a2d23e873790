"""Many threads, many processes, and a kernel cache that they share or cannot use."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from faults.programs import linux_only, posix_only, run

import convgrad as cg
from convgrad.jit import cache


def test_many_threads_get_the_bits_of_one():
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(s, "f4") for s in [(4, 16, 30, 47), (16, 16, 3, 3)])
    callers, together, before = 8, threading.Barrier(8), cg.get_num_threads()

    def work(width):
        part = x[..., :width]
        y = cg.conv(part, weight)
        return y, *cg.conv_backward(y, part, weight), cg.conv(part, weight, algorithm="fft")

    def caller(number):
        together.wait()  # the first round plans at the same time too
        results = []
        for turn in range(4):
            cg.set_num_threads(1 + (number + turn) % 4)
            results.append(work(44 + (number // 2 + turn) % 4))
        return results

    try:
        with ThreadPoolExecutor(callers) as threads:
            found = list(threads.map(caller, range(callers)))
    finally:
        cg.set_num_threads(before)
    expected = [work(44 + n) for n in range(4)]
    for number, results in enumerate(found):
        for turn, result in enumerate(results):
            assert all(map(np.array_equal, result, expected[(number // 2 + turn) % 4]))


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_process_pools_after_a_threaded_call(method, tmp_path):
    source = """
        import multiprocessing, warnings
        warnings.filterwarnings("ignore", ".*multi-threaded.*fork")
        if __name__ == "__main__":
            step()
            with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
                print(all(pool.map_async(step, range(8)).get(200)), step())
    """
    assert run(tmp_path, source, method, CONVGRAD_NUM_THREADS="3") == ["True", "True"]


@posix_only
def test_eight_processes_fill_one_empty_cache(tmp_path, monkeypatch):
    source = """
        import multiprocessing
        def fill(barrier):
            barrier.wait()
            sys.exit(cg.conv([[[1.0, 2, 3]]], [[[1.0, 10]]]).tolist() != [[[21, 32]]])
        import convgrad.cpu  # once for all, and it compiles nothing
        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(int(sys.argv[1]))
        children = [context.Process(target=fill, args=[barrier]) for _ in range(barrier.parties)]
        for child in children:
            child.start()
        for child in children:
            child.join()
            print(child.exitcode)
    """
    folder = tmp_path / "kernels"
    monkeypatch.setenv("CONVGRAD_CACHE_DIR", str(folder))
    assert run(tmp_path, source, 8) == ["0"] * 8
    entries = [path for path in folder.rglob("*") if path.is_file()]
    assert entries
    assert {entry.parent.name for entry in entries} == {folder.name, "programs"}
    assert all(cache.read(entry.stem, entry.parent.relative_to(folder)) for entry in entries)

    for entry in entries:  # as after a power cut
        entry.write_bytes(entry.read_bytes()[:-1])
    assert run(tmp_path, source, 1) == ["0"]
    assert all(cache.read(entry.stem, entry.parent.relative_to(folder)) for entry in entries)


@posix_only
def test_a_full_disk_costs_only_the_compilation(tmp_path):
    source = """
        import resource
        sys.dont_write_bytecode = True
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        print(*cg.conv([[[1.0, 2, 3]]], [[[1.0, 10]]]).ravel())
    """
    folder = tmp_path / "kernels"
    assert run(tmp_path, source, CONVGRAD_CACHE_DIR=str(folder)) == ["21.0", "32.0"]
    assert not any(path.is_file() for path in folder.rglob("*"))


def test_exit_with_workers_alive_and_calls_still_being_made(tmp_path):
    source = """
        import atexit
        def busy():
            while step():
                started.set()
            os._exit(2)
        started = threading.Event()
        atexit.register(lambda: print(step()))
        threading.Thread(target=busy, daemon=True).start()
        started.wait()
        kept = cg.conv(ones(4, 16, 30, 30), ones(16, 16, 3, 3), algorithm="direct")
    """
    assert run(tmp_path, source, CONVGRAD_NUM_THREADS="4") == ["True"]


# `meanwhile` leaves a thread in the middle of importing a module, until a fork has begun.
FORKING = """
        import warnings
        warnings.filterwarnings("ignore", ".*multi-threaded.*fork")
        inside, forking = threading.Event(), threading.Event()
        def meanwhile(work, module, pause=lambda: time.sleep(0.1)):
            def stall(frame, event, _):
                if frame.f_globals.get("__name__") == module:
                    sys.setprofile(None)
                    inside.set(), forking.wait(), pause()
            thread = threading.Thread(target=lambda: (sys.setprofile(stall), work()), daemon=True)
            thread.start()
            assert inside.wait(100)
            os.register_at_fork(before=forking.set)
            return thread
        def child(work):
            if not (pid := os.fork()):
                signal.alarm(30)
                os._exit(not work())
            return os.waitpid(pid, 0)[1]
"""


@posix_only
@pytest.mark.parametrize(
    ("call", "module"),
    [
        ("step()", "convgrad.cpu"),
        ("step()", "llvmlite.binding.ffi"),
        (
            "np.allclose(cg.conv(ones(1, 1, 999), ones(1, 1, 99), algorithm='fft'), 99)",
            "convgrad.cpu.conv.fft",
        ),
        ("cg.Tensor(ones(3)).sum().item() == 3", "convgrad.autograd"),
    ],
    ids=["first call", "llvmlite", "first FFT", "first Tensor"],
)
def test_fork_while_another_thread_imports(call, module, tmp_path):
    source = f"""
        work = lambda: {call}
        thread = meanwhile(work, {module!r})
        print(child(work))
        thread.join()
    """
    assert run(tmp_path, FORKING + source) == ["0"]


@posix_only
def test_fork_while_another_thread_plans(tmp_path):
    """The thread waits in each `Remembered` property and each offer in turn, while a child runs."""
    source = """
        from concurrent.futures import ThreadPoolExecutor
        from convgrad.cpu.runtime.hosts import Guest
        def work():
            with Guest().hosting():  # it starts with no programs
                return all(
                    np.allclose(cg.conv(np.ones((1, 1, 999)), ones(1, 1, 9), algorithm=name), 9)
                    for name in ("fft", "rows")
                )
        def stall(frame, event, _):
            place = frame.f_code.co_qualname, frame.f_code.co_filename
            if event == "call" and frame.f_code.co_name in NAMES and place not in statuses:
                statuses[place] = other.submit(child, work).result()
        NAMES, statuses = {"bill", "overlaps", "offers"}, {}
        other = ThreadPoolExecutor(1)
        work()  # so that nothing is compiled or imported, for which a fork would wait
        cg.ops.dense.plans.clear()
        sys.setprofile(stall), work(), sys.setprofile(None)
        print({"Scheme.bill", "Grid.overlaps"} <= {name for name, _ in statuses})
        print(*set(statuses.values()))
    """
    assert run(tmp_path, FORKING + source) == ["True", "0"]


@posix_only
def test_fork_gives_up_on_an_import_that_never_ends(tmp_path):
    (tmp_path / "server.py").touch()
    source = """
        meanwhile(lambda: __import__("server"), "server", pause=threading.Event().wait)
        cg.process._PATIENCE_SECONDS = 0.05
        print(child(lambda: True))
        cg.process._PATIENCE_SECONDS = 1000  # it is not waited for twice
        print(child(step))
    """
    assert run(tmp_path, FORKING + source) == ["0", "0"]


@posix_only
def test_an_interrupt_while_a_fork_waits_is_raised_after_it(tmp_path):
    (tmp_path / "slow.py").touch()
    source = """
        def interrupt():
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        meanwhile(lambda: __import__("slow"), "slow", pause=interrupt)
        try:
            child(lambda: True)
        except KeyboardInterrupt:
            other = threading.Thread(target=lambda: print(step()))  # no lock is left held
            print(os.wait()[1])
            other.start(), other.join()
    """
    assert run(tmp_path, FORKING + source) == ["0", "True"]


@linux_only
@pytest.mark.parametrize("when", ["at once", "after a call"])
def test_executable_memory_denied(when, tmp_path):
    source = """
        import ctypes
        if sys.argv[1] == "after a call":
            step()
        if ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))):  # PR_SET_MDWE
            sys.exit(print("unknown"))
        for _ in range(2):
            try:
                cg.max_pool(ones(1, 4, 8, 8), 2)
            except PermissionError as error:
                print("may not make memory executable" in str(error))
        print(sys.argv[1] == "at once" or step(2))  # what is loaded goes on working
    """
    words = run(tmp_path, source, when)
    if words == ["unknown"]:
        pytest.skip("needs Linux 6.3")
    assert words == ["True"] * 3
