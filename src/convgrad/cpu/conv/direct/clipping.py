"""A direct convolution that leaves zero padding out, and so can read a padded source in place."""

from collections.abc import Sequence
from typing import Any

from convgrad.cpu.conv.direct.grid import Grid
from convgrad.cpu.kernels import lanewise
from convgrad.cpu.kernels.clip import AXES, AXIS, CLIP, clip
from convgrad.cpu.kernels.tile import TILE, Shape, tile
from convgrad.cpu.parts import phases, tiles
from convgrad.cpu.runtime.driver import BOX_AXES
from convgrad.cpu.runtime.program import Ref, Step, Table
from convgrad.cpu.runtime.sizes import Size


class Clipped:
    """The products of one phase in a box. `cells` has a table for the batch and each axis, and
    `taps` one for the channels and each axis."""

    def __init__(
        self,
        grid: Grid,
        shape: Shape,
        phase: Sequence[int],
        cells: Sequence[Table],
        taps: Sequence[Table],
        taps_first: bool,
    ) -> None:
        program, scheme, applies = grid.program, grid.scheme, shape.y_packed
        self._program, self._shape = program, shape._replace(y_listed=applies)
        self._kernel = lanewise.lanewise if scheme.lanes == "groups" else tile
        # A depthwise gradient has few rows, and they are worth keeping together.
        cuts_cells = applies or scheme.lanes == "groups"
        one = program.constant([0, 0], 2)

        def axis(cells: Table, taps: Table, steps: Sequence[int] = (0, 0), **fields: Size) -> Any:
            order = slice(None, None, 1 if cuts_cells else -1)
            addresses, counts, _ = zip(*[cells, taps][order], strict=True)
            fields = {"size": 1} | fields
            return AXIS.pack(tables=addresses, counts=counts, steps=steps[order], **fields)

        axes = [axis(cells[0], one)]
        for a, along in list(enumerate(grid.work.problem.all_axes))[1:]:
            pattern = scheme.patterns[a]
            first, second = (*map(int, pattern.phases[phase[a]].offsets[:2]), 0, 0)[:2]
            axes.append(
                axis(
                    cells[a],
                    taps[a],
                    (pattern.advance, max(second - first, 0)),
                    origin=phases.shift_of(along) + first,
                    box_step=scheme.box[a] * pattern.advance,
                    index=BOX_AXES - len(cells) + a,
                    size=along.source,
                )
            )
        axes.insert(len(axes) if taps_first else 0, axis(one, taps[0]))
        axes[:0] = [axis(one, one)] * (AXES - len(axes))

        if scheme.lanes == "groups":
            tall = lanewise.HEIGHTS[0]
            covers = [divmod(rows, tall) for rows in range(2 * tall)]
        else:
            tall = shape.heights[0]
            covers = [tiles.cover(rows, shape) for rows in range(2 * tall)]
        self._fields = {
            "axes": [word for each in axes for word in each],
            "rooms": [word for room in grid.rooms[:: 1 if applies else -1] for word in room.words],
            "rows_side": int(cuts_cells != applies),
            "covers": program.constant(covers, 2).address,
            "tall": tall,
            "fewest_runs": int(applies),  # an empty sum has an epilogue
        }

    def multiply(self, x: Ref, y: Ref, out: Ref, most: int, adds: bool, **fields: Any) -> Step:
        """As for `Rows`."""
        words = CLIP.pack(
            arguments=TILE.pack(x=x.words, y=y.words, out=out.words, adds=int(adds), **fields),
            tile=self._program.link(self._kernel, shape=self._shape),
            most_run=most,
            **self._fields,
        )
        return self._program.step(clip, words)._replace(name=f"clipped {self._kernel.name}")
