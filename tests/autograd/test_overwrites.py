"""A value that was saved for a gradient and then overwritten gives an error."""

import numpy as np
import pytest

import convgrad as cg
import convgrad.autograd as ag
from convgrad import optim

ONE, FIVES = np.ones((1, 1, 1)), np.full((1, 1, 2), 5.0)
WRITERS = {
    "conv": lambda out: cg.conv(FIVES, ONE, out=out),
    "grad_input": lambda out: cg.conv_grad_input(FIVES, ONE, out.shape, out=out),
    "grad_weight": lambda out: cg.conv_grad_weight(ONE, FIVES, out.shape, out=out),
    "reference": lambda out: cg.reference.conv(FIVES, ONE, out=out),
    "a part": lambda out: cg.conv(ONE, ONE, out=out[..., 1:]),
    "another owner": lambda out: cg.conv(FIVES, ONE, out=np.asarray(memoryview(out))),
    "a ufunc on a Tensor": lambda out: np.add(ag.Tensor(FIVES), 1, out=out),
    "copyto from a Tensor": lambda out: np.copyto(out, ag.Tensor(FIVES)),
}


@ag.operation
def scaled(x, *, by):
    return x * by


scaled.rule(saves="")(lambda grad, call: grad * call.options["by"])


@pytest.mark.parametrize("role", ["input", "constant", "result", "option"])
@pytest.mark.parametrize("writer", WRITERS)
def test_out_names_a_saved_array(writer, role):
    x, constant = ag.Parameter(np.full((1, 1, 2), 2.0)), np.full((1, 1, 2), 2.0)
    y, saved = {
        "input": (x * x, x.data),
        "constant": (x * constant, constant),
        "result": (power := x.exp(), power.data),
        "option": (scaled(x, by=constant), constant),
    }[role]
    WRITERS[writer](saved)
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()


def test_one_buffer_can_hold_many_results():
    weight, buffer, total = ag.Parameter(1.0), np.empty((3, 1, 1, 2)), 0
    for _ in range(2):
        for row in buffer:
            total = total + (weight * cg.conv(FIVES, ONE, out=row)).sum()
        assert cg.grad(total, weight)[0].item() == 30
        total = 0


def test_a_write_is_remembered_after_many_others():
    x = ag.Parameter(np.full((1, 1, 2), 2.0))
    y = x * x
    for out in [x.data, *np.empty((1100, 1, 1, 2))]:
        cg.conv(FIVES, ONE, out=out)
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()


@pytest.mark.parametrize("writer", ["out", "operator", "step"])
def test_a_hook_overwrites_what_the_walk_has_yet_to_read(writer):
    x = ag.Parameter(np.full((1, 1, 2), 2.0))
    x.grad = FIVES
    y = x * x
    write = {
        "out": lambda: cg.conv(FIVES, ONE, out=x.data),
        "operator": lambda: x.__imul__(5),
        "step": optim.SGD([x], lr=1).step,
    }[writer]
    y.register_hook(lambda grad: [write(), None][1])
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()


def test_a_write_that_fails_at_its_end_counts():
    x = ag.Parameter(np.ones(2, np.float32))
    y = x * x
    with ag.no_grad(), np.errstate(over="raise"), pytest.raises(FloatingPointError):
        x[...] = np.array([5, 1e300])
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()


def test_memory_may_belong_to_an_object_that_refuses_weak_references():
    class Foreign:
        __slots__ = ("__array_interface__", "dtype")

    memory, foreign = np.ones((1, 1, 2)), Foreign()
    foreign.__array_interface__, foreign.dtype = memory.__array_interface__, memory.dtype
    out, weight = np.asarray(foreign), ag.Parameter(1.0)
    for change in (
        lambda: cg.conv([[[1.0, 2.0]]], [[[3.0]]], out=out),
        lambda: ag.Tensor(out[0]).copy_([3.0, 6.0]),
    ):
        total = (weight * out).sum()
        change()
        assert memory.tolist() == [[[3.0, 6.0]]]
        with pytest.raises(RuntimeError, match="changed in place"):
            total.backward()
