"""Ctrl-C. Waits are counted in the caller's processor time, which other programs cannot stretch."""

import pytest
from faults.programs import posix_only, run

pytestmark = posix_only

# Left alone, each call would take minutes or more.
CALLS = """
        os.cpu_count = lambda: 64  # as in a small container on a large host
        images, signals = ones(50_000, 256, 56, 56), ones(9999, 8, 2**16)
        line = lambda n: cg.points.neighbours(np.c_[[0] * n, :n], 9, submanifold=True)
        calls = {
            "direct": lambda n: cg.conv_grad_weight(
                images[:n], images[:n], (256, 256, 3, 3), padding=1, algorithm="direct"
            )[0, 0, 1, 1] / 56**2,
            "fft": lambda n: cg.conv_grad_weight(
                signals[:n], signals[:n], (8, 8, 2001), padding=1000, algorithm="fft"
            )[0, 0, 1000] / 2**16,
            "pooling": lambda n: cg.avg_pool(ones(n, 16, 1024, 1024), 1024)[0, 0, 0, 0],
            "points": lambda n: cg.points.conv_backward(
                ones(20 * n, 512), ones(20 * n, 512), ones(512, 512, 9), line(20 * n), wrt="weight"
            ).weight[0, 0, 4] / 20,
            "deformable": lambda n: cg.deform_conv_backward(
                images[:n], images[:n], ones(n, 2, 56, 56), ones(256, 256, 1, 1), wrt="weight"
            ).weight[0, 0, 0, 0] / 55**2,
        }
"""


def test_a_long_call_stops_within_a_second_and_the_next_one_works(tmp_path):
    # Python runs a handler only where it could raise KeyboardInterrupt, so the longest time
    # between two runs is the longest that Ctrl-C could have waited.
    source = """
        def look(*_):
            times.append(time.thread_time())
            if times[-1] - times[0] > 0.4:
                signal.setitimer(signal.ITIMER_REAL, 0)
                signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, look)
        for name, call in calls.items():
            call(1)
            times = [time.thread_time()]
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
                call(50_000)
            except KeyboardInterrupt:
                times.append(time.thread_time())
                print(name, np.diff(times).max() < 1, round(float(call(1)), 3))
    """
    words = run(tmp_path, CALLS + source, CONVGRAD_NUM_THREADS="2")
    names = "direct", "fft", "pooling", "points", "deformable"
    assert words == [word for name in names for word in (name, "True", "1.0")]


def test_interrupts_while_planning_and_compiling_leave_nothing_broken(tmp_path):
    source = """
        import random
        from concurrent.futures import ThreadPoolExecutor
        import convgrad.cpu
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        rng, interrupts, done = random.Random(int(sys.argv[1])), 0, False
        while not done:
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.1, 1) * 1e-3 * 1.2**interrupts)
                try:
                    done = step() or sys.exit("wrong result")
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
        other = ThreadPoolExecutor().submit(cg.conv, [[[1.0, 2]]], [[[1.0, 10]]])  # no lock is held
        print(interrupts > 0, step(2), other.result(100).item())
    """
    words = run(tmp_path, source, 0, CONVGRAD_CACHE_DIR=str(tmp_path / "kernels"))
    assert words == ["True", "True", "21.0"]


def test_an_interrupt_in_any_finaliser_of_a_first_call_is_raised(tmp_path):
    source = """
        import gc
        import convgrad.cpu
        def interrupt(frame, event, _):
            place = frame.f_code, frame.f_back and frame.f_back.f_code
            if event == "call" and frame.f_code.co_name == "__del__" and place not in hit:
                hit.add(place)
                signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        hit, done, raised = set(), False, 0
        while not done:
            before = len(hit)
            try:
                sys.setprofile(interrupt)
                done = step()
                gc.collect()
            except KeyboardInterrupt:
                raised += 1
            else:
                print(len(hit) == before)
        sys.setprofile(None)
        print(raised > 0, signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    assert run(tmp_path, source, CONVGRAD_CACHE_DIR=str(tmp_path / "kernels")) == ["True"] * 3


def test_no_interrupt_is_lost_while_large_results_are_dropped(tmp_path):
    source = """
        x, weight = np.ones((8, 1, 256, 256), "f4"), np.full((1, 1, 1, 1), 2, "f4")
        cg.conv(x, weight)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        raised = 0
        for delay in np.random.default_rng(0).uniform(1e-4, 5e-3, 60):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    cg.conv(x, weight) ** 0.3
                time.sleep(0.05)  # the signal may have gone to another thread
            except KeyboardInterrupt:
                raised += 1
        print(raised)
    """
    assert run(tmp_path, source) == ["60"]


@pytest.mark.parametrize(
    "place",
    ["jit.pool._allocate", "cache.add.get", "autograd.walk._accumulated"],
    ids=["starting threads", "keeping a plan", "adding a gradient"],
)
def test_a_handler_may_call_convgrad_wherever_it_interrupts(place, tmp_path):
    source = """
        from contextvars import Context
        def work(width):
            x = cg.Tensor(np.ones((4, 16, 30, width), "f4"), requires_grad=True)
            cg.conv(x, ones(16, 16, 3, 3), algorithm="direct").sum().backward()
            print(float(np.max(x.grad.numpy())))
        def interrupt(frame, event, called):
            here = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
            here += f".{called.__name__}" if event == "c_call" else ""
            if here == "convgrad." + sys.argv[1]:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGUSR1)
        # In a context of its own, because `backward` switches recording off.
        signal.signal(signal.SIGUSR1, lambda *_: Context().run(work, 31))
        signal.alarm(60)
        sys.setprofile(interrupt)
        work(30)
    """
    assert run(tmp_path, source, place, CONVGRAD_NUM_THREADS="2") == ["144.0"] * 2


def test_a_handler_put_off_by_a_compilation_may_wait_for_a_thread_that_compiles(tmp_path):
    source = """
        def finish(*_):
            thread = threading.Thread(target=lambda: print(step()))
            thread.start(), thread.join()
        signal.signal(signal.SIGUSR1, finish)
        signal.alarm(60)
        cg.process.undisturbed(lambda: signal.raise_signal(signal.SIGUSR1))
    """
    assert run(tmp_path, source) == ["True"]


def test_a_held_signal_keeps_nothing_of_the_work_alive(tmp_path):
    """Its finalisers would run later, where a second signal could land in one and be dropped."""
    source = """
        import weakref
        from convgrad.process import undisturbed
        signal.signal(signal.SIGINT, lambda *_: print(watch() is None))
        def work():
            global watch
            watch = weakref.ref(local := set())
            signal.raise_signal(signal.SIGINT)
        undisturbed(work)
    """
    assert run(tmp_path, source) == ["True"]
