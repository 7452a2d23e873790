"""A weight as panels for the tile, and its gradient as partial sums in the same form."""

from math import prod
from typing import Any

import numpy as np

from convgrad.cpu.kernels import sums
from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.parts import tiles
from convgrad.cpu.parts.problem import DType, Operand, Partials, scalar_of
from convgrad.cpu.parts.sums import clear_step
from convgrad.cpu.parts.weights import pack_step, padded, row_fields, unpack_step
from convgrad.cpu.runtime.driver import GROUP_BLOCK, PART, SOURCE_BLOCK, TARGET_BLOCK
from convgrad.cpu.runtime.program import Cut, Program, Ref, Spans, Stage, Step
from convgrad.cpu.runtime.sizes import Size, pieces, real
from convgrad.geometry import Array

COPIES_BYTES = 12 << 20


def offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    """The offset of each element, in row-major order."""
    return np.tensordot(strides, np.indices(shape), 1).ravel()


def add_up_step(
    program: Program, dtype: DType, first: Ref, count: int, parts: Size, apart: int
) -> Step:
    """Add to the first of some runs of numbers all the others."""
    words = sums.SUM.pack(
        source=first.words,
        out=first.words,
        count=count,
        parts=parts,
        team=1,
        part_bytes=apart,
        planes=1,
        terms=(1, 0, 0, 0),
    )
    return program.step(
        sums.add_up, words, scalar=scalar_of(dtype), write=Format.of(dtype), finish=""
    )


class Panels:
    """A matrix `[row, column] = weight[rows[row] + columns[column]]`, cut into panels of columns.

    There is one for each of the `groups`, and within a group for each of the `blocks`. Both are
    (count, bytes apart in the weight), and go with the grid's indices of groups and of sources.
    """

    def __init__(
        self,
        program: Program,
        dtype: DType,
        weight: Operand,
        rows: Array,
        columns: Array,
        groups: tuple[int, int] = (1, 0),
        blocks: tuple[int, int] = (1, 0),
    ) -> None:
        self._program, self._dtype, self._rows, self._columns = program, dtype, rows, columns
        ref = weight.ref.stepping(GROUP_BLOCK, groups[1]).stepping(SOURCE_BLOCK, blocks[1])
        self._weight, lanes = weight._replace(ref=ref), program.machine.lanes(dtype)
        self.vectors = tiles.best_columns(program.machine, pieces(len(columns), lanes))
        self.width = self.vectors * lanes
        self.count = pieces(len(columns), self.width)
        self.row_bytes = self.width * dtype.itemsize
        self.panel_bytes = len(rows) * self.row_bytes
        self._counts = groups[0], self.count, blocks[0]
        self.nbytes = prod(self._counts) * self.panel_bytes

    def _matrix(self, ref: Ref) -> Ref:
        size = self.count * self.panel_bytes
        return ref.stepping(GROUP_BLOCK, self._counts[2] * size).stepping(SOURCE_BLOCK, size)

    def _fields(self, for_packing: bool) -> dict[str, Any]:
        columns = padded(self._columns, 0, self.width, for_packing)
        return {
            **row_fields(self._program, self._rows, for_packing),
            "row_bytes": self.row_bytes,
            "columns": self._program.constant(columns).address,
            "column_steps": (0, self.width),
            "count": 1,
        }

    def _for_each(self, name: str, price: str, copies: Size, steps: list[Step]) -> None:
        """Add a stage that runs some steps for every panel."""
        bill = {
            price: self.nbytes / self._dtype.itemsize,
            "copied byte": real(copies) * self.nbytes,
        }
        cuts, cycles = list(map(Cut, self._counts)), self._program.machine.cycles(bill)
        self._program.add(Stage(name, cuts, [], cycles, lambda *_: steps))

    def packed(self) -> Ref:
        """Add the stage that packs the weight, and return the first panel of the grid's matrix."""
        program = self._program
        matrix = self._matrix(program.shared("weights", self.nbytes))
        unit = scalar_of(self._dtype).times(self.width // self.vectors)
        panel = matrix.stepping(TARGET_BLOCK, self.panel_bytes)
        step = pack_step(program, unit, self._weight, panel, **self._fields(True))
        self._for_each("pack the weight", "weight", 0, [step])
        return matrix

    def _sums(self, parts: Size) -> Ref:
        return self._matrix(self._program.shared("partial sums", parts * self.nbytes))

    def cleared(self, parts: Size) -> Ref:
        """The same for the stage that clears a copy for each of the grid's parts."""
        program, matrix = self._program, self._sums(parts).stepping(PART, self.nbytes)
        panel = matrix.stepping(TARGET_BLOCK, self.panel_bytes)

        def body(blocks: Spans, box: Spans) -> list[Step]:
            return [clear_step(program, panel, self.panel_bytes)]

        cycles = program.machine.cycles({"cleared byte": real(parts) * self.nbytes})
        program.add(Stage("clear", list(map(Cut, self._counts)), [Cut(parts)], cycles, body))
        return matrix

    def add_up(self, parts: Size) -> None:
        """Add the stage that writes the sum of the copies to the weight."""
        program, dtype = self._program, self._dtype
        panel = self._sums(parts).stepping(TARGET_BLOCK, self.panel_bytes)
        partials = Partials(self._weight, 1, None, False, 1)
        steps = [
            add_up_step(
                program, dtype, panel, self.panel_bytes // dtype.itemsize, parts, self.nbytes
            ),
            unpack_step(program, partials, panel, **self._fields(False)),
        ]
        self._for_each("add up", "weight sum", parts, steps)
