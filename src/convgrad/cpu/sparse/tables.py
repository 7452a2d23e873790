"""The kernel that moves weights between their own layout and the products' tables.

A table has a *row* of adjacent lanes for each channel of the entries and each tap.
"""

from convgrad.cpu.runtime.driver import FRAME, GROUP_BLOCK, REF_WORDS, TARGET_BLOCK, resolve
from convgrad.cpu.sparse.sorting import given, share
from convgrad.cpu.sparse.vectors import add, exchange
from convgrad.jit import kernel
from convgrad.jit.control import loop
from convgrad.jit.record import Record
from convgrad.jit.values import Pointer, Type

MOVE = Record(f"tables:{REF_WORDS} table_bytes terms blocks rows parts weight_bytes offsets* step")
"""`offsets` has each row's place in a weight, where lanes are `step` bytes apart."""


@kernel
def move(
    arguments: Pointer, frame: Pointer, *, real: Type, width: int, inward: bool, adjacent_rows: bool
) -> None:
    """Fill some rows of a table from a weight, or write the sum of `terms` tables to a weight."""
    job, index = MOVE.read(arguments), FRAME.read(frame).index
    number, pitch, step = index[GROUP_BLOCK], width * real.size, job.step
    end, start = share(job.rows, job.parts, index[TARGET_BLOCK])
    table = resolve(job.tables, frame) + number * job.table_bytes
    weight = given(frame, 2) + (
        number // job.blocks * job.weight_bytes + number % job.blocks * width * step
    )
    first = table + start * pitch
    for term in loop(job.terms, 1):
        add(first, first + term * job.blocks * job.table_bytes, (end - start) * pitch, real)
    if adjacent_rows:
        exchange(weight + start * real.size, step, first, end - start, real, width, inward)
        return
    for row in loop(end, start):
        outer, inner = weight + job.offsets[row], table + row * pitch
        for lane in loop(width):
            ends = outer + lane * step, inner + lane * real.size
            source, target = ends if inward else ends[::-1]
            target.store(source.load(real))
