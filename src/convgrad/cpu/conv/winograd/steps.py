"""The step that takes tiles to the points of a transform, or back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.conv.winograd.stages import Matrix
from convgrad.cpu.conv.winograd.transform import TRANSFORM, Final, transform
from convgrad.cpu.runtime.program import Program, Ref, Step, Table
from convgrad.cpu.runtime.sizes import Size
from convgrad.geometry import Array
from convgrad.jit.values import Type


def records(*columns: Array | int) -> Array:
    return np.stack(np.broadcast_arrays(*columns), axis=1)


class Route(NamedTuple):
    """Tiles as plain cells and at the points. Pairs, in the tables too, are in that order."""

    program: Program
    scalar: Type
    refs: tuple[Ref, Ref]
    strides: tuple[Sequence[Size], Sequence[Size]]  # within a tile
    tiles: Table
    vectors: Table

    def there(
        self,
        matrices: Sequence[Matrix],
        windows: tuple[int, ...] | None = None,
        gauged: bool = False,
    ) -> Step:
        return self._step(0, matrices, {"windows": windows, "gauged": gauged})

    def back(self, matrices: Sequence[Matrix], final: Final | None = None, **rows: Any) -> Step:
        return self._step(1, matrices, {"final": final}, **rows)

    def _step(self, source: int, matrices: Sequence[Matrix], options: Any, **rows: Any) -> Step:
        words = TRANSFORM.pack(
            ends=[word for ref in self.refs for word in ref.words],
            strides=[word for strides in self.strides for word in (*strides, 0, 0, 0)[:4]],
            source=source,
            tiles=self.tiles.address,
            tile_count=self.tiles.length,
            vectors=self.vectors.address,
            vector_count=self.vectors.length,
            **rows,
        )
        options |= {"scalar": self.scalar, "matrices": tuple(matrices)}
        return self.program.step(transform, words, **options)
