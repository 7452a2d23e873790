"""The batching rule against a loop, for every kind and every choice of mapped operands.

The ops run on `convgrad.gpu`, which compiles nothing. Each back end's tests check derivatives.
"""

import itertools
import os
import pickle
import subprocess
import sys

import pytest

from convgrad.geometry import Epilogue, Kind, Op, algebra, describe
from convgrad.geometry.pooling import describe_pooling
from convgrad.geometry.shapes import pointwise

torch = pytest.importorskip("torch")

from convgrad import gpu  # noqa: E402

LIBRARY = algebra.Library(gpu.run, torch.movedim, torch.broadcast_to)
OPTIONS = {"groups": 2, "stride": 2, "padding": 1, "layout": "WNC", "weight_layout": "IWO"}


def make(kind, batch):
    if kind.pools:
        pool = describe_pooling((5, batch, 3), 2, padding=1, layout="WNC")
        return Op(kind, pool, indices=kind is Kind.EXTREME)
    conv = describe((5, batch, 4), (2, 3, 6), **OPTIONS)
    if kind is Kind.GRAD_BIAS:
        conv = pointwise(conv.output_shape, conv.data_axes)
    return Op(kind, conv, epilogue=Epilogue(bias="bias" in kind.operands))


def listed(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize(("batch", "count"), [(2, 3), (1, 3), (2, 0)])
@pytest.mark.parametrize(
    "kind", [kind for kind in Kind if kind is not Kind.GRADIENTS and not kind.gathers]
)
def test_a_mapped_op_equals_a_loop(kind, batch, count):
    torch.manual_seed(0)
    op, stacks = make(kind, batch), []
    for name, role in zip(kind.operands, kind.roles, strict=True):
        stack = torch.randint(-1, 5, (3, *op.shape_of(role)))
        stacks.append(stack if name == "indices" else stack.double())
    for axes in set(itertools.product((None, 1), repeat=len(stacks))) - {(None,) * len(stacks)}:
        pairs = list(zip(stacks, axes, strict=True))
        arrays = [s[0] if at is None else s[:count].movedim(0, at) for s, at in pairs]
        results, axis = algebra.mapped(LIBRARY, op, arrays, axes)
        calls = [gpu.run(op, *(s[0 if at is None else n] for s, at in pairs)) for n in range(3)]
        expected = [torch.stack(each)[:count] for each in zip(*map(listed, calls), strict=True)]
        torch.testing.assert_close([r.movedim(axis, 0) for r in listed(results)], expected)


def test_an_op_from_another_process_finds_its_equal():
    source = (
        "import pickle, sys; from convgrad.geometry import *; "
        "sys.stdout.buffer.write(pickle.dumps(Op(Kind.CONV, describe((1, 1, 3), (1, 1, 2)))))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    sent = subprocess.check_output([sys.executable, "-c", source], env=environment)
    assert pickle.loads(sent) in {Op(Kind.CONV, describe((1, 1, 3), (1, 1, 2)))}
