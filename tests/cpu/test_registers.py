"""The loops that do the arithmetic keep their vectors in registers, on processors not at hand."""

import re

import numpy as np
import pytest

from convgrad.cpu.conv.direct.sliding import Results, Taps
from convgrad.cpu.kernels.slide import slide
from convgrad.cpu.kernels.tile import Shape, tile
from convgrad.cpu.model.machine import Machine
from convgrad.cpu.parts import tiles
from convgrad.cpu.parts.problem import Work
from convgrad.jit import target
from convgrad.jit.topology import Caches
from convgrad.jit.values import F32

PROCESSORS = {
    "znver3": ("x86_64", "avx avx2 fma"),
    "icelake-server": ("x86_64", "avx avx2 fma avx512f avx512vl avx512bw avx512dq"),
    "neoverse-n1": ("aarch64", "neon"),
}
PRODUCT, SPILL = r"vfmadd|fmla", r"[yz]mm.*\(%rsp\)|\(%rsp\).*[yz]mm|\sq\d+.*\[sp"


@pytest.fixture(params=PROCESSORS)
def machine(request):
    kind, flags = PROCESSORS[request.param]
    features = dict.fromkeys(flags.split(), True)
    return Machine.of(
        target.describe(f"{kind}-unknown-linux-gnu", request.param, features), Caches()
    )


def spills(generator, machine, shape):
    """In each straight run of code that multiplies."""
    runs = re.split(
        r"\n\.LBB|\n\s+(?:j\w+|b\.\w+)\s", generator.assembly(machine.target, shape=shape)
    )
    busy = [run for run in runs if re.search(PRODUCT, run)]
    assert busy
    return [spill for run in busy for spill in re.findall(SPILL, run)]


@pytest.mark.parametrize(("x_vector", "y_packed"), [(False, True), (False, False), (True, True)])
def test_the_widest_tiles(machine, x_vector, y_packed):
    for columns in (2, 3, 4) if machine.target.registers > 16 else (2, 3):
        shape = Shape(F32, tiles.heights(machine, columns)[:1], columns, x_vector, True, y_packed)
        assert not spills(tile, machine, shape)


@pytest.mark.parametrize("taps", [3, 7])
def test_sliding(machine, taps):
    work = Work(machine, None, np.dtype("f4"), True, True, True)
    for shape in (Results.of(work, taps, 1).shape, Taps.of(work, taps, taps, 1, False).shape):
        assert not spills(slide, machine, shape)


@pytest.mark.parametrize("y_packed", [True, False])
def test_twins(machine, y_packed):
    shape = Shape(F32, tiles.heights(machine, 2)[:1], 1, False, True, y_packed, twins=True)
    assert not spills(tile, machine, shape)
