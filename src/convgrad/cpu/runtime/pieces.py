"""Work in independent pieces, each a short tape that one thread replays in memory of its own.

What passes between a piece's programs then never leaves that core, and the threads meet only once.
"""

from collections.abc import Callable, Sequence

import numpy as np

from convgrad.cpu.runtime import entry, native
from convgrad.cpu.runtime.driver import BOX_AXES, FIRST_BOX_AXIS, FRAME, REF_WORDS, RUNTIME, resolve
from convgrad.cpu.runtime.entry import ARENA_BASE, MOST_ARGUMENTS
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.program import Cut, Program, Stage, argument
from convgrad.cpu.runtime.tapes import Replay, Tape
from convgrad.geometry import Array
from convgrad.jit import kernel
from convgrad.jit.control import call, loop
from convgrad.jit.record import Record
from convgrad.jit.threads import borrowing
from convgrad.jit.values import I64, Pointer, stack

Piece = Callable[..., None]
"""Takes a tape, and one example of each array."""

_PIECES = Record(
    f"run allocate release table* arena:{REF_WORDS} scratch:{REF_WORDS} scratch_bytes count "
    f"arrays:{MOST_ARGUMENTS * REF_WORDS}"
)
"""`table` has each piece's sequence, and how many calls that makes."""
_EXAMPLE, _PIECE = range(FIRST_BOX_AXIS + BOX_AXES)[-2:]


@kernel
def _piece(arguments: Pointer, frame: Pointer) -> None:
    args, bases = _PIECES.read(arguments), stack(I64, ARENA_BASE + 1 + MOST_ARGUMENTS)
    own = args.table + 16 * FRAME.read(frame).index[_PIECE]
    bases[0], bases[1], bases[entry.NO_BASE] = 0, own[1], 0
    for i in loop(args.count):
        bases[ARENA_BASE + 1 + i] = resolve(args.arrays + i * (8 * REF_WORDS), frame).address
    memory, runtime, given = (
        stack(I64, native.ARENA.words),
        stack(I64, RUNTIME.words),
        stack(I64, 2),
    )
    start, size = resolve(args.scratch, frame).address, args.scratch_bytes
    native.ARENA.write(memory, start=start, used=0, size=size, alignment=entry.ALIGNMENT)
    RUNTIME.write(runtime, allocate=args.allocate, release=args.release, memory=memory.address)
    RUNTIME.write(runtime, threads=1, poll=0, cancel=0)
    given[0], given[1] = bases.address, resolve(args.arena, frame).address
    call(args.run, own[0], given, runtime)


def _write(program: Program, count: int) -> None:
    (table, pieces, examples, arena, scratch, cycles), strides = program.sizes
    arrays = [argument(n).stepping(_EXAMPLE, step).words for n, step in enumerate(strides)]
    words = _PIECES.pack(
        run=program.link(entry.run_each),
        allocate=program.link(native.allocate),
        release=program.link(native.release),
        table=table,
        arena=program.private("arena", arena).words,
        scratch=program.private("scratch", scratch).words,
        scratch_bytes=scratch,
        count=count,
        arrays=[
            *(word for ref in arrays for word in ref),
            *[0] * REF_WORDS * (MOST_ARGUMENTS - count),
        ],
    )
    step = program.step(_piece, words)
    program.add(Stage("pieces", [], [Cut(examples), Cut(pieces)], cycles, lambda *_: [step]))


def run_pieces(host: Tape, pieces: Sequence[Piece], arrays: Sequence[Array]) -> None:
    """Run each piece for each example. Its tasks must be plans that always finish their work."""
    replays = []
    with borrowing(1):
        for piece in pieces:
            tape = host.branch()
            piece(tape, *(tape.stand_in((1, *a.shape[1:]), a.dtype, a.strides) for a in arrays))
            replays.append(Replay(tape, range(len(arrays))))
        readies = [replay.whole() for replay in replays]
    table = np.array([(r.address, len(p)) for r, p in zip(readies, replays, strict=True)], np.int64)
    sizes = (
        table.ctypes.data,
        len(pieces),
        len(arrays[0]),
        max(replay.arena_bytes for replay in replays),
        max(ready.scratch_bytes for ready in readies),
        sum(ready.cycles for ready in readies) * len(arrays[0]),
    )
    plan = Plan(_write, len(arrays), [sizes, [a.strides[0] for a in arrays]], len(arrays))
    host.hold((table, readies, replays), sum(replay.nbytes for replay in replays))
    host.run(plan, *arrays)
