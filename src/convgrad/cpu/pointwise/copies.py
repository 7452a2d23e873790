"""Copying between two float arrays of one shape and any strides."""

import functools
from math import prod
from typing import NamedTuple

from convgrad.cpu.kernels.copy import copy as copy_block
from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.parts.problem import DType
from convgrad.cpu.pointwise.columns import FLOATS
from convgrad.cpu.pointwise.kernels import arguments_of
from convgrad.cpu.runtime.driver import FRAME, GROUP_BLOCK
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.program import Cut, Program, Stage
from convgrad.cpu.runtime.sizes import even, pieces
from convgrad.cpu.runtime.tapes import Host
from convgrad.geometry import Array
from convgrad.jit import kernel
from convgrad.jit.control import call, loop, when
from convgrad.jit.values import I64, Pointer, Variable, minimum, stack

_CELLS_A_CHUNK, _TRANSPOSED_SIDE, _UNIT = 8192, 64, 16
_BLOCK_AXES = 3

Shape = tuple[int, ...]


class _Axis(NamedTuple):
    """Its strides are in bytes, and a chunk has a `piece` of its length."""

    length: int = 1
    to: int = 0
    source: int = 0
    piece: int = 1


@kernel
def _chunk(arguments: Pointer, frame: Pointer) -> None:
    """After `copy` and their count come the axes, of which the first three make its block."""
    to, source = (Variable(array.address) for array in arguments_of(frame, I64, 2))
    block, rest = stack(I64, 3 * _BLOCK_AXES), Variable(FRAME.read(frame).index[GROUP_BLOCK])
    for number in loop(arguments[1]):
        length, to_step, source_step, piece = (arguments[2 + 4 * number + k] for k in range(4))
        count = (length + piece - 1) // piece
        first = rest % count * piece
        rest.set(rest // count)
        to.add(first * to_step)
        source.add(first * source_step)
        with when(number < _BLOCK_AXES):
            for k, word in enumerate((minimum(piece, length - first), to_step, source_step)):
                block[3 * (_BLOCK_AXES - 1 - number) + k] = word
    call(arguments[0], to.get(), source.get(), block)


def _axes(shape: Shape, to: Shape, source: Shape) -> list[_Axis]:
    """From the target's fastest on. The source's fastest is one of the first two."""
    axes: list[_Axis] = []
    for axis in sorted(map(_Axis, shape, to, source), key=lambda axis: abs(axis.to)):
        last = axes[-1] if axes else None
        if last and axis[1:3] == (last.length * last.to, last.length * last.source):
            axes[-1] = last._replace(length=last.length * axis.length)
        elif axis.length > 1:
            axes.append(axis)
    moving = [n for n, axis in enumerate(axes) if axis.source]
    if turns := min(moving, key=lambda n: abs(axes[n].source), default=0):
        # Of the two, `copy` can shuffle the first if that is too short for a vector.
        axes[:0] = sorted((axes.pop(turns), axes.pop(0)))
    axes += [_Axis()] * (_BLOCK_AXES - len(axes))
    room = _CELLS_A_CHUNK
    for n, axis in enumerate(axes[:_BLOCK_AXES]):
        most = _TRANSPOSED_SIDE if turns and not n else room
        axes[n] = axis._replace(piece=even(axis.length, most, _UNIT if n <= bool(turns) else 1))
        room = max(room // axes[n].piece, 1)
    return axes


def _write(program: Program, layer: tuple[DType, int]) -> None:
    form, ((chunks, size), *axes) = Format.of(layer[0]), program.sizes
    mover = program.link(copy_block, read=form, write=form, scalar=form.type)
    step = program.step(_chunk, [mover, len(axes), *(word for axis in axes for word in axis)])
    cycles = program.machine.cycles({"copied byte": 2 * size})
    program.add(Stage("copy", [Cut(chunks)], [], cycles, lambda *_: [step]))


@functools.lru_cache(maxsize=1024)
def _plan(dtype: DType, shape: Shape, to: Shape, source: Shape) -> Plan:
    axes = _axes(shape, to, source)
    chunks = prod(pieces(axis.length, axis.piece) for axis in axes)
    return Plan(_write, (dtype, len(axes)), [(chunks, prod(shape) * dtype.itemsize), *axes], 2)


def copy(host: Host, target: Array, source: Array) -> Array:
    """Fill `target`, which must not overlap `source`, and return it."""
    if (target.shape, target.dtype) != (source.shape, source.dtype) or target.dtype not in FLOATS:
        forms = [f"{array.dtype} {array.shape}" for array in (source, target)]
        raise ValueError(f"cannot copy {forms[0]} cells to {forms[1]}")
    if target.size:
        host.run(_plan(target.dtype, target.shape, target.strides, source.strides), target, source)
    return target
