"""Stopping a run at every place, by choice or by Ctrl-C, and going on."""

import contextlib
import gc
import itertools
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from faults.programs import posix_only, run

import convgrad.autograd as ag
from convgrad import nn, optim, train

X = np.random.default_rng(0).standard_normal((7, 2)).astype(np.float32)
SOURCE = str(Path(train.__file__).parents[1])


def make_run(seed, dtype="float32", **options):
    rng = np.random.default_rng(seed)
    model = nn.Sequential(
        nn.BatchNorm1d(2, dtype=dtype),
        nn.Dropout(0.3, rng=rng),
        nn.Linear(2, 2, dtype=dtype, rng=rng),
    )
    batches = train.Batches(
        X.astype(dtype), X.astype(dtype), rng=rng, **{"batch_size": 4} | options
    )
    return model, optim.Adam(model.parameters()), batches


def trained(seed, epochs=1, **options):
    train.fit(*(made := make_run(seed, **options)), nn.MSELoss(), epochs=epochs)
    return made


def snapshot(made):
    """Text that differs if any bit does."""
    states = [part.state_dict() for part in made], made[0][1].rng.bit_generator.state

    def plain(value):
        if isinstance(value, dict):
            return sorted((key, plain(item)) for key, item in value.items())
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return value.tobytes() if isinstance(value, np.ndarray) else value

    return repr(plain(states))


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_size": 7}, {"batch_size": 3, "drop_last": True}, {"dtype": "float16"}],
    ids=str,
)
def test_every_place_resumes_as_an_unbroken_run(tmp_path, options):
    made, paths = make_run(0, **options), []

    def save(epoch):
        paths.append(tmp_path / str(len(paths)))
        train.save(paths[-1], *made, extra={"epoch": epoch})

    def saving(epoch):
        for batch in made[2]:
            yield batch
            save(epoch)

    save(0)
    for epoch in range(3):
        train.fit(*made[:2], saving(epoch), nn.MSELoss())
        save(epoch + 1)
    for path, wrap in itertools.product(paths, [lambda batches: batches, iter]):
        between, resumed = make_run(1, **options), make_run(2, **options)
        extra = train.load(path, *between)
        train.save(tmp_path / "again", *between, extra=extra)  # Stopped again at once.
        for _ in range(train.load(tmp_path / "again", *resumed)["epoch"], 3):
            train.fit(*resumed[:2], wrap(resumed[2]), nn.MSELoss())
        assert snapshot(resumed) == snapshot(made)


@pytest.mark.parametrize(
    "taken",
    [
        lambda batches: itertools.islice(batches, len(batches)),
        lambda batches: (batch for _, batch in zip(range(len(batches)), batches, strict=False)),
    ],
    ids=["islice", "zip"],
)
def test_a_loop_that_takes_exactly_an_epoch_has_finished_it(tmp_path, taken):
    made, resumed = make_run(0), make_run(1)
    train.fit(*made[:2], taken(made[2]), nn.MSELoss())
    train.save(tmp_path / "run", *made, extra={"epoch": 1})
    for _ in range(train.load(tmp_path / "run", *resumed)["epoch"], 3):
        train.fit(*resumed[:2], taken(resumed[2]), nn.MSELoss())
    assert snapshot(resumed) == snapshot(trained(0, epochs=3))


def test_version_1_from_an_epochs_end_always_loads():
    """Never write this file again. It has no `inside_epoch`, and its optimiser state is float16."""
    model = nn.Linear(1, 1, bias=False, dtype="float16")
    optimizer = optim.SGD(model.parameters())
    batches = train.Batches(range(4), batch_size=2, shuffle=False)
    path = Path(__file__).with_name("version1_epoch_end.safetensors")
    assert train.load(path, model, optimizer, batches) == {"epochs": 1}
    assert [batch.tolist() for (batch,) in batches] == [[0, 1], [2, 3]]
    model.weight.grad = [[1.0]]
    optimizer.step()
    assert model.weight.item() == 1 - (1 + 1.5 + 1.75) / 8


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def throw():
    raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interruptions(prepare, interrupt, stride):
    """Interrupt `action` as each `stride`-th function starts or ends in convgrad; yield `state`."""
    for place in itertools.count(0, stride):
        (action, state), events, stopped = prepare(), itertools.count(), False

        def profile(frame, event, _, place=place, events=events):
            ours = frame.f_code.co_filename.startswith(SOURCE)
            # Python looks for signals after a call and as a function starts, not as it unwinds.
            looks = event == "c_return" or (event == "call" and not frame.f_code.co_flags & 0x20)
            if ours and looks and next(events) == place:
                interrupt()

        try:
            sys.setprofile(profile)
            action()
        except KeyboardInterrupt:
            stopped = True
        finally:
            sys.setprofile(None)
        assert stopped == (next(events) > place), "the interrupt was swallowed"
        assert ag.is_grad_enabled()
        if not stopped:
            return
        yield state


@pytest.mark.parametrize("interrupt", [ctrl_c, throw])
@pytest.mark.parametrize("part", ["load", 0, 1, 2])
def test_loading_is_all_or_nothing(tmp_path, part, interrupt):
    source, made = trained(0), trained(1, epochs=2)
    next(iter(source[2]))
    train.save(tmp_path / "new", *source)
    old, new = ([each.state_dict() for each in side] for side in (made, source))

    def action():
        if part == "load":
            train.load(tmp_path / "new", *made)
        else:
            made[part].load_state_dict(new[part])

    def prepare():
        for each, state in zip(made, old, strict=True):
            each.load_state_dict(state)
        return action, made

    before = snapshot(made)
    action()
    after = snapshot(made)
    stride = 5 if part == "load" else 1
    found = set(map(snapshot, interruptions(prepare, interrupt, stride)))
    assert found in ({before}, {before, after})


def test_a_step_is_all_or_nothing():
    def prepare():
        made = trained(0)
        return made[1].step, made

    action, made = prepare()
    before = snapshot(made)
    action()
    assert set(map(snapshot, interruptions(prepare, ctrl_c, 3))) == {before, snapshot(made)}
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_handler_that_saves_sees_a_whole_step():
    class Signalled(optim.SGD):
        def _update(self, *arguments):
            signal.raise_signal(signal.SIGTERM)
            super()._update(*arguments)

    weights, seen = [ag.Parameter(1.0), ag.Parameter(1.0)], []
    for weight in weights:
        weight.grad = 1.0
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append([w.item() for w in weights]))
    try:
        Signalled(weights, lr=1).step()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [[0, 0]]


def test_a_step_works_in_any_thread():
    weight = ag.Parameter(1.0)
    weight.grad = 1.0
    (thread := threading.Thread(target=optim.SGD([weight], lr=1).step)).start()
    thread.join()
    assert weight.item() == 0


def test_a_run_saved_after_ctrl_c_in_fit_resumes_as_an_unbroken_one():
    def prepare():
        made = make_run(0)
        return lambda: train.fit(*made, nn.MSELoss()), made

    expected, places = snapshot(trained(0)), set()
    for made in interruptions(prepare, ctrl_c, 23):
        places.add(snapshot(made))
        made[2].load_state_dict(made[2].state_dict())
        train.fit(*made, nn.MSELoss())
        assert snapshot(made) == expected
    assert len(places) >= 2


def test_a_nan_does_not_reach_the_running_statistics():
    made = trained(0)
    before = snapshot(made)
    with pytest.raises(FloatingPointError):
        train.fit(*made[:2], [(X * np.nan, X)], nn.MSELoss())
    assert snapshot(made) == before


@pytest.mark.parametrize("progress", [False, True])
def test_no_finaliser_runs_python_code(progress):
    """Python drops a Ctrl-C that lands in one."""
    called = set()

    def work():
        train.fit(*make_run(0), nn.MSELoss(), progress=progress)

    def profile(frame, event, _):
        name, file = frame.f_code.co_name, os.path.basename(frame.f_code.co_filename)
        if event == "call" and (name == "__del__" or (file, name) == ("weakref.py", "__call__")):
            called.add((file, name))

    work()
    gc.collect()
    with contextlib.ExitStack() as stack:
        stack.callback(sys.setprofile, None)
        sys.setprofile(profile)
        work()
        gc.collect()
    assert not called


@posix_only
def test_a_child_forked_during_fit_can_fit(tmp_path):
    source = """
        import io, warnings
        from convgrad import nn, optim, train
        warnings.simplefilter("ignore")  # Forking beside a thread is the point.
        def fit(progress):
            model, x = nn.Linear(1, 1), np.ones((1, 1), "f4")
            optimizer = optim.SGD(model.parameters())
            train.fit(model, optimizer, [(x, x)], nn.MSELoss(), progress=progress)
        fit(False)
        drawing, forked = threading.Event(), threading.Event()
        class Slow(io.StringIO):
            def write(self, text):  # The bar's lock is held here.
                drawing.set()
                forked.wait()
        sys.stderr = Slow()
        (thread := threading.Thread(target=fit, args=[True])).start()
        drawing.wait()
        if not (child := os.fork()):
            signal.alarm(20)
            fit(False)
            os._exit(0)
        print(os.waitpid(child, 0)[1])
        forked.set()
        thread.join()
    """
    assert run(tmp_path, source) == ["0"]
