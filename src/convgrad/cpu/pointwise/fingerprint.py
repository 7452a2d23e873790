"""A quick look at whether arrays have changed, for memory that others may write without a word."""

from collections.abc import Sequence

import numpy as np

from convgrad.cpu.pointwise.kernels import arguments_of
from convgrad.cpu.runtime.driver import FRAME, GROUP_BLOCK
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.program import Cut, Program, Stage
from convgrad.geometry import Array
from convgrad.jit import kernel
from convgrad.jit.control import loop
from convgrad.jit.record import Record
from convgrad.jit.values import I32, I64, Pointer, Value, Variable, minimum, select

WHOLE_BYTES = 16 << 10
"""Up to this size every byte is read. Beyond it, lines along a diagonal meet every index of every
axis: each slice along the slowest one, and each place within a slice."""

_LINE = I32.times(16)
_ENTRY = Record("address lines slices step last words")
"""So many lines from `slices` that are `step` bytes apart, and then the `words` from `last` on."""


def _mix(state: Variable, cells: Value) -> None:
    product = (state ^ cells) * 0x2C1B3C6D  # odd, so no bit is lost
    state.set(product ^ (product >> 15))


@kernel
def _hash(arguments: Pointer, frame: Pointer) -> None:
    entries, out = arguments_of(frame, I64, 2)
    number = FRAME.read(frame).index[GROUP_BLOCK]
    entry, state = _ENTRY.read(entries + number * (8 * _ENTRY.words)), Variable(_LINE(1))
    start, step, last = Pointer.at(entry.address), entry.step, entry.last
    end, down, along = entry.slices * step, Variable(0), Variable(0)
    for _ in loop(entry.lines):
        _mix(state, (start + minimum(down + along, last)).load(_LINE))
        down.set(select(down + step < end, down + step, 0))
        along.set(select(along + _LINE.size < step, along + _LINE.size, 0))
    for word in loop(entry.words):
        _mix(state, _LINE((start + entry.last + word * 4).load(I32)))
    (out + number * _LINE.size).store(state)


def _write(program: Program, layer: None) -> None:
    ((count, lines),) = program.sizes
    step, cycles = program.step(_hash, [0]), program.machine.cycles({"copied byte": lines * 128})
    program.add(Stage("fingerprint", [Cut(count)], [], cycles, lambda *_: [step]))


def is_read_whole(array: Array) -> bool:
    return array.nbytes <= WHOLE_BYTES and bool(array.flags.c_contiguous)


def _entry(array: Array) -> list[int]:
    if array.itemsize % 4 or not array.size or min(array.strides, default=0) < 0:
        raise ValueError(f"cannot watch {array.dtype} cells with strides {array.strides}")
    axes = [(n, step) for n, step in zip(array.shape, array.strides, strict=True) if n > 1]
    span = sum((n - 1) * step for n, step in axes) + array.itemsize
    step, slices = max([(step, n) for n, step in axes], default=(0, 1))
    if span <= WHOLE_BYTES or step < _LINE.size:
        step, slices = span, 1
    lines = max(slices, -(-step // _LINE.size)) if span >= _LINE.size else 0
    last = max(span - _LINE.size, 0)
    return [array.ctypes.data, lines, slices, step, last, (span - last) // 4]


class Fingerprint:
    """Each call gives bytes that follow the arrays' contents. It keeps the arrays alive."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays, self._entries = arrays, np.array(list(map(_entry, arrays)), np.int64)
        self._plan = Plan(_write, None, [(len(arrays), int(self._entries[:, 1].sum()))], 2)

    def __call__(self) -> bytes:
        out = np.empty((len(self._arrays), _LINE.lanes), np.int32)
        self._plan.run(self._entries, out)
        return out.tobytes()
