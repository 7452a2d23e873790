"""Products of a large matrix of weights with a few rows of data.

Packing the weight would take longer than the arithmetic. So the two exchange their roles: the
weight is read where it lies, as the source of a pointwise convolution, and the data is packed.
"""

import functools

import numpy as np

from convgrad.cpu.runtime.tapes import Host
from convgrad.geometry import Array, Epilogue, Kind, Op
from convgrad.geometry.algebra import related
from convgrad.geometry.parsing import interned, parse
from convgrad.torch.compiler.steps import perform

FEW_ROWS, MANY_WEIGHTS = 64, 1 << 18


def suits(rows: int, weights: int) -> bool:
    return rows < FEW_ROWS and weights >= MANY_WEIGHTS


@functools.lru_cache(maxsize=512)
def _product(rows: int, depth: int, columns: int, ending: Epilogue) -> Op:
    shapes = (1, rows, depth), (columns, 1, depth), None
    op = parse(Kind.CONV, shapes, layout="NWC", weight_layout="OWI", algorithm="direct")
    return interned(op.but(epilogue=ending))


def forward(
    host: Host, x: Array, weight: Array, bias: Array | None, activation: str, y: Array
) -> None:
    """All but the bias are matrices, with the axes that `torch.nn.Linear` has."""
    added = [] if bias is None else [np.broadcast_to(bias, y.shape).T[None]]
    op = _product(*weight.shape, len(x), Epilogue(False, False, bool(added), activation))
    perform(host, op, weight[None], x[:, None], None, *added, y.T[None])


def backward(
    host: Host, grad: Array, x: Array, weight: Array, dx: Array | None, dw: Array | None
) -> None:
    (outputs, inputs), rows = weight.shape, len(x)
    if dx is not None:
        op = related(_product(outputs, inputs, rows, Epilogue()), Kind.GRAD_WEIGHT)
        perform(host, op, grad.T[None], weight[None], dx[:, None])
    if dw is not None:
        op = _product(outputs, rows, inputs, Epilogue())
        perform(host, op, grad.T[None], x.T[:, None], None, dw[None])
