"""Running the blocking of other processors on this one, and compiling every kernel for them."""

import ctypes
import functools
import importlib
import pkgutil
import struct
from itertools import chain

import numpy as np
import pytest
from cpu.tester import check, machine_with, planning_for, solved, with_lanes
from cpu.trials import ALGORITHMS, FAMILIES, run_trial
from scipy.sparse import coo_array

import convgrad as cg
from convgrad import cpu, jit, ndimage, points
from convgrad.bench import floor
from convgrad.cpu import pointwise
from convgrad.cpu.conv import calls
from convgrad.cpu.gathering import keys
from convgrad.cpu.kernels import sums
from convgrad.cpu.model.machine import Machine
from convgrad.cpu.pooling import uneven
from convgrad.cpu.runtime import native
from convgrad.cpu.runtime.hosts import Guest
from convgrad.cpu.runtime.program import Program
from convgrad.cpu.sparse import passes as sparse_passes
from convgrad.geometry import Kind, Op, describe
from convgrad.jit import Kernel, compiler, host, kernel, pool, target
from convgrad.jit.control import call, finish
from convgrad.jit.threads import borrowing
from convgrad.jit.topology import Caches
from convgrad.jit.values import F64, I64, Pointer, Value, emit, stack
from convgrad.ops import sparse

AVX2 = {"avx2": True, "fma": True}
AVX512 = {**AVX2, "avx512f": True, "avx512vl": True}
LINUX = "x86_64-unknown-linux-gnu"
WINDOWS = "x86_64-pc-windows-msvc"
TARGETS = {
    "baseline": target.describe(LINUX, "x86-64", {}),
    "AVX-512": target.describe(LINUX, "skylake-avx512", AVX512),
    "NEON": target.describe("aarch64-unknown-linux-gnu", "generic", {"neon": True}),
    "macOS": target.describe("arm64-apple-darwin23.0.0", "apple-m1", {}),
    "Windows": target.describe(WINDOWS, "haswell", AVX2),
}

# The host's own blocking is what every other test runs.
other_lanes = pytest.mark.parametrize(
    "lanes", [lanes for lanes in (4, 8, 16) if with_lanes(lanes) != host()]
)


@other_lanes
@pytest.mark.parametrize("family", FAMILIES)
def test_random_trials_with_other_vectors(family, lanes):
    for seed in range(8 if family in ALGORITHMS else 2):
        run_trial(family, 1008 + seed, lanes=lanes)


@other_lanes
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_large_layers_with_other_vectors(algorithm, lanes):
    with planning_for(machine_with(lanes)):
        for name, last in [("boxes", False), ("unpadded", True), ("strided", True)]:
            assert check(*solved(name, last), algorithm, "float32")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_plans_for_many_threads(algorithm):
    with borrowing(1):
        for name, last in [("boxes", True), ("blocks", False)]:
            assert check(*solved(name, last), algorithm, "float32", threads=[64])


def _elf_undefined(code):
    (start,), (count,) = struct.unpack_from("<Q", code, 40), struct.unpack_from("<H", code, 60)
    sections = list(struct.iter_unpack("<4xI16xQQI20x", code[start : start + 64 * count]))
    ((_, at, size, link),) = (section for section in sections if section[0] == 2)  # SHT_SYMTAB
    symbols = struct.iter_unpack("<I2xH16x", code[at : at + size])
    return [sections[link][1] + name for name, home in symbols if name and not home]


def _mach_o_undefined(code):
    command = 32
    while struct.unpack_from("<I", code, command) != (2,):  # LC_SYMTAB
        command += struct.unpack_from("<I", code, command + 4)[0]
    at, count, names = struct.unpack_from("<III", code, command + 8)
    symbols = struct.iter_unpack("<IxB10x", code[at : at + 16 * count])
    return [names + name for name, home in symbols if not home]


def undefined_symbols(generator, processor, **options):
    machine = compiler._machine(processor)
    code = machine.emit_object(compiler._optimised(generator.source(processor, **options), machine))
    read = {b"\x7fELF": _elf_undefined, b"\xcf\xfa\xed\xfe": _mach_o_undefined}[code[:4]]
    names = {code[at : code.index(0, at)].decode() for at in read(code)}
    return names - {"_GLOBAL_OFFSET_TABLE_"}  # the loader's own


@pytest.mark.parametrize("name", TARGETS)
def test_an_undefined_symbol_would_be_noticed(name):
    @kernel
    def remainder(cell: Pointer):
        cell.store(emit(F64, f"frem {cell.load(F64)}, 3.0"))

    assert undefined_symbols(remainder, TARGETS[name]) == {"_fmod" if name == "macOS" else "fmod"}


@pytest.mark.parametrize("name", TARGETS)
def test_a_large_stack_frame_needs_no_library(name):
    @kernel
    def deep(function: Value):
        call(function, stack(F64, 10_000))

    assert not undefined_symbols(deep, TARGETS[name])


@pytest.mark.skipif(not host().is_x86, reason="it runs x86-64 code")
def test_code_for_windows_follows_its_calling_convention():
    @kernel
    def weigh(a: Value, b: Value, c: Value, d: Value, e: Value):
        finish(a + 10 * b + 100 * c + 1000 * d + 10_000 * e)

    @kernel
    def deep(function: Value, index: Value):
        cells = stack(I64, 10_000)
        cells[index] = 5
        finish(call(function, *map(I64, (1, 2, 3, 4)), cells[9000]))

    @kernel
    def from_windows(function: Pointer, first: Value):
        finish(emit(I64, f"call win64cc i64 {function.name}({first}, i64 9000)"))

    enter = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(from_windows.address())
    windows = host()._replace(triple=WINDOWS)
    assert enter(deep.address(windows), weigh.address(windows)) == 54321


@functools.cache
def all_kernels():
    """Every kernel that the package defines, with its name."""
    inside = (pkgutil.walk_packages(each.__path__, f"{each.__name__}.") for each in (cpu, jit))
    modules = [floor, *(importlib.import_module(module.name) for module in chain(*inside))]
    found = {v for module in modules for v in vars(module).values() if isinstance(v, Kernel)}
    return {k: f"{k._generator.__module__}.{k._generator.__name__}" for k in found}


def call_every_kind_of_kernel(pairs):
    """A new kernel that has options needs a call here; the test says so if it has none."""
    x, weight = np.zeros((2, 32, 20, 20), "float32"), np.zeros((32, 16, 3, 3), "float32")
    options = {"groups": 2, "padding": 1}
    for algorithm in ALGORITHMS:
        cg.conv(x, weight, algorithm=algorithm, **options)
        cg.conv_grad_weight(x, x, weight.shape, algorithm=algorithm, **options)
    cg.conv(
        np.zeros((9, 2, 2, 64), "f4"),
        np.zeros((5, 5, 1, 64), "f4"),
        padding=2,
        groups=64,
        layout="NHWC",
    )
    cg.conv_grad_weight_norms(x, x, weight.shape, **options)
    cg.conv_grad_input(x, weight, x.shape, padding_mode="reflect", **options)
    # Conversions are where LLVM is most likely to call a library.
    for stored, result in [("f2", "f2"), (">u8", "f8"), ("?", "f4"), ("c8", "c8")]:
        cg.conv(x.astype(stored), weight.astype(result), algorithm="dense", **options)

    y = cg.avg_pool(x.astype("f2"), 2)
    cg.max_pool(x, 2, return_indices=True)
    cg.max_pool_grad(y, x, 2)
    for dtype in ("f2", "u1"):  # windows wide enough to be folded
        operand = np.ones((1, 1, 200), dtype)
        cg.avg_pool(operand, 31, stride=1)
        cg.max_pool(operand, 31, stride=1, return_indices=True)
    cg.col2im(cg.im2col(x, 2), x.shape, 2)
    cg.avg_pool_grad(y, x.shape, 2)

    line, taps = x[:, :4, 0], weight[:4, :4, 0]
    entries = coo_array(line + 1)
    cg.conv_grad_weight(entries, entries, taps.shape, padding=1)
    cg.conv(entries, taps, algorithm="dense")
    sparse.adopt("x", entries).write_rows(line.copy(), 0, 0)

    blur = np.ones((1, 1, 99, 99), "float32"), np.ones((1, 1, 9, 9), "float32")
    cg.conv(*blur)
    cg.conv_grad_weight(blur[0], blur[0], (1, 1, 3, 3), padding=1)
    sparse_taps = np.zeros((1, 1, 99, 99), "float32"), blur[1], None, np.zeros((1, 1, 91, 91), "f4")
    op = Op(Kind.CONV, describe(blur[0].shape, blur[1].shape))
    calls.plan(op, sparse_taps, attempt=calls.Attempt(shortcut="sparse"))
    cg.conv_grad_input(x[..., :2, :2], np.zeros((32, 3, 19, 19), "float32"), (2, 3, 20, 20))
    volume = np.zeros((1, 1, 64, 64, 64), "float64")
    cg.conv(volume, volume[..., :31, :31, :31], padding="same", algorithm="fft")

    for dtype in ("u1", "u8", "f4"):
        ndimage.correlate(np.ones((5, 5), dtype), np.eye(3))
    offset, mask = np.zeros((2, 18, 20, 20), "float32"), np.zeros((2, 9, 20, 20), "float32")
    cg.deform_conv(x, offset, weight, mask=mask, **options)
    cg.deform_conv_backward(x, x, offset, weight, mask=mask, **options)
    features = np.ones((2, 16), "float32")
    y = points.conv(features, weight, pairs)
    points.conv_backward(y, features, weight, pairs)

    for job in (uneven.means, uneven.places, uneven.shares):
        job(x, (3, 30))
    pointwise.apply(x, activation="gelu")
    pointwise.Statistics.of(x, 0)
    matrix, kept = pointwise.rows.normalise(np.ones((4, 3), "float32"), None, None, 1)
    pointwise.rows.backward(matrix, matrix, None, kept)


class _Idle(Guest):
    def run(self, program, arrays):
        return 0


def kernels_wanted_by(processor):
    """Each (kernel, *options) that the calls ask for on the processor. None of them runs."""
    takes_options = {k for k in all_kernels() if k._generator.__code__.co_kwonlyargcount}
    wanted = {(k,) for k in all_kernels().keys() - takes_options}
    wanted |= {(pool._member, ("kmpc", kmpc)) for kmpc in (False, True)}
    wanted.add((native._enter, *native._LAYOUT.items()))
    wanted |= {(each, ("scalar", F64)) for each in (floor._multiply_add, sums.sift)}
    # Each step of a search needs the results of the one before, so it cannot be run idly.
    pairs = points.neighbours([[0, 0, 0], [0, 1, 1]], 3, submanifold=True)
    for each in filter(takes_options.__contains__, all_kernels()):
        if each._generator.__module__ == keys.__name__:
            counts = "writes" in each._generator.__annotations__
            wanted.add((each, ("width", 2), *[("writes", True)] * counts))

    def link(program, generator, **options):
        wanted.add((generator, *options.items()))
        return 0

    idle = _Idle(lambda size: np.zeros(size, "uint8"), machine=Machine.of(processor, Caches()))
    with idle.hosting(), borrowing(1), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Program, "link", link)
        patch.setattr(sparse, "_FEW_PRODUCTS", -1)
        patch.setattr(sparse_passes, "by_entries", lambda scheme, name, *_: name == "auto")
        with np.errstate(all="ignore"):
            call_every_kind_of_kernel(pairs)
    return wanted


@pytest.mark.parametrize("name", TARGETS)
def test_every_kernel_compiles_and_needs_no_library(name):
    wanted = kernels_wanted_by(TARGETS[name])
    assert {all_kernels()[generator] for generator, *_ in wanted} == set(all_kernels().values())
    for generator, *options in wanted:
        missing = undefined_symbols(generator, TARGETS[name], **dict(options))
        assert not missing, (all_kernels()[generator], options)
