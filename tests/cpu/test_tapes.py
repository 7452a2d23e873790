"""A replayed tape against the same work done at once, beside protected pages."""

import numpy as np
import pytest
from cpu.fences import fenced_back_end, fenced_copy

from convgrad.cpu import pointwise
from convgrad.cpu.pointwise import Statistics, normalisation
from convgrad.cpu.runtime.tapes import NOW, Replay, Tape


def work(host, x, grad, weight):
    """Programs on both sides of a task that Python does."""
    stats = Statistics.of(x, 1e-5, 3, host)
    table = stats.table(host.constant(weight), None, host)
    y = pointwise.apply(x, table, grad, "silu", host=host)
    host.run(np.negative, y, y)
    return normalisation.backward(y, x, table, stats, "relu", host=host).input


@pytest.mark.parametrize("shape", [(4, 6, 3), (3, 9, 5000)])
@pytest.mark.parametrize("at_end", [False, True])
def test_a_replay_gives_the_same_bits_on_new_data(shape, at_end):
    rng, tape = np.random.default_rng(0), Tape()
    weight, like = rng.normal(size=shape[1]), np.empty(shape, "f4")
    with fenced_back_end(at_end):
        given = [tape.stand_in(shape, like.dtype, like.strides) for _ in range(2)]
        replay = Replay(tape, [0, 1, tape.place(work(tape, *given, weight)).buffer])
        for _ in range(2):
            arrays = [fenced_copy(a, at_end) for a in rng.normal(size=(3, *shape)).astype("f4")]
            replay.run([array.ctypes.data for array in arrays])
            np.testing.assert_array_equal(arrays[2], work(NOW, *arrays[:2], weight))


def test_a_pass_writes_over_an_operand_only_if_nothing_else_reads_it():
    def chained(host, x):
        a = pointwise.apply(x, activation="relu", host=host)
        b = pointwise.apply(a, activation="silu", host=host)  # `a` is wanted again
        c = pointwise.apply(b, None, a, host=host)
        d = pointwise.apply(c[:, :8], None, c[:, 8:], host=host)  # its cells lie otherwise
        return a, b, c, d, pointwise.apply(d, activation="tanh", host=host)

    tape, x = Tape(), np.random.default_rng(0).normal(size=(2, 50, 16)).transpose(0, 2, 1)
    *inner, last = (
        tape.place(a).buffer for a in chained(tape, tape.stand_in(x.shape, x.dtype, x.strides))
    )
    a, b, c, d = map(tape.share([0, last])[0].get, inner)
    assert a != b and c in (a, b) and d != c
    Replay(tape, [0, last]).run([x.ctypes.data, (y := np.empty((2, 50, 8))).ctypes.data])
    np.testing.assert_array_equal(y.transpose(0, 2, 1), chained(NOW, x)[-1])


def test_an_array_that_the_tape_does_not_know_is_refused():
    with pytest.raises(RuntimeError, match="behind its tape's back"):
        pointwise.apply(np.ones((2, 3)), activation="relu", host=Tape())
