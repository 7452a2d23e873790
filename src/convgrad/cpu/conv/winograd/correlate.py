"""A Winograd weight gradient: sums at every point, transformed back at the end of a chunk."""

import numpy as np

from convgrad.cpu.conv.winograd.grid import Grid, slices
from convgrad.cpu.conv.winograd.scheme import DEPTH
from convgrad.cpu.conv.winograd.steps import records
from convgrad.cpu.conv.winograd.weights import Part
from convgrad.cpu.parts.boxes import skewed
from convgrad.cpu.parts.problem import Operand, Partials
from convgrad.cpu.parts.sums import clear_step
from convgrad.cpu.parts.tiles import Rows
from convgrad.cpu.runtime.program import Spans, Step
from convgrad.cpu.runtime.sizes import pieces


class Correlate:
    def __init__(self, grid: Grid, paired: Operand, partials: Partials) -> None:
        program, scheme = grid.program, grid.scheme
        self.grid, self.paired, self.partials = grid, grid.place_target(paired), partials
        self.weights = grid.weights(partials.weight, grid.tilings.points)
        self.sums = self.weights.private(program, "running sums", scheme.targets, scheme.sources)
        self.point_bytes = skewed(grid.most_tiles * scheme.panels_in(scheme.strip) * grid.row_bytes)
        self.tiles = program.private("target tiles", grid.tilings.points * self.point_bytes)

    def before(self, blocks: Spans) -> list[Step]:
        size = self.grid.tilings.points * self.sums.point_bytes
        return [clear_step(self.grid.program, self.sums.ref, size)]

    def _transform_paired(self, strip: range, box: Spans) -> list[Step]:
        grid, paired = self.grid, self.paired
        starts = grid.tile_table(paired, box, grid.row_bytes)
        vectors = grid.target_vectors(paired, len(strip), grid.tile_count(box) * grid.row_bytes)
        route = grid.route(paired, self.tiles, self.point_bytes, starts, vectors)
        change = route.there([t.matrices.outputs.transposed for t in grid.tilings.changed])
        return [*paired.gather(grid.whole_tiles(box), 1, len(strip), strip.start), change]

    def body(self, blocks: Spans, box: Spans) -> list[Step]:
        grid, scheme, program, script = self.grid, self.grid.scheme, self.grid.program, []
        tiles = program.progression(grid.tile_count(box), scheme.source_pitch)
        slabs = list(slices(blocks[2].size, scheme.slab))
        rows = {}
        for size in {len(slab) for slab in slabs}:
            depth = grid.depth(np.arange(size))
            table = program.constant(records(depth, np.arange(len(depth)) * grid.row_bytes), 2)
            rows[size] = Rows(program, grid.shape, [table])
        points = grid.tilings.points, grid.point_bytes, self.point_bytes, self.sums.point_bytes
        panel_steps = 0, tiles.length * grid.row_bytes, self.sums.panel_bytes
        for strip in slices(blocks[1].size, scheme.strip):
            script += self._transform_paired(strip, box)
            levels = {"outer": points, "inner": (scheme.panels_in(len(strip)), *panel_steps)}
            for number, slab in enumerate(slabs):
                source = grid.tiles.plus(number * grid.slab_bytes)
                sums = self.sums.at(scheme.panels_in(strip.start), slab.start)
                script.append(
                    rows[len(slab)].multiply(source, self.tiles, sums, tiles, DEPTH, True, **levels)
                )
        return script

    def after(self, blocks: Spans) -> list[Step]:
        scheme, program, script = self.grid.scheme, self.grid.program, []
        panels = range(pieces(blocks[1].size, scheme.width))
        for slab in slices(blocks[2].size, scheme.slab):
            part = Part(scheme.targets, scheme.sources, panels, slab)
            sums = self.sums._replace(ref=self.sums.at(0, slab.start))
            script += self.weights.back(program, sums, part, self.partials, scheme.work.promise)
        return script
