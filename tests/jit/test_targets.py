"""Detecting processors, and compiling every kind of kernel for ones that are not here."""

import struct

import llvmlite.binding as llvm
import numpy as np
import pytest

from convgrad import cpu
from convgrad.geometry import describe
from convgrad.jit import Kernel, compiler, host, kernel, pool, target
from convgrad.jit.values import F64, Pointer, emit

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = {"avx2": True, "fma": True}
AVX512 = {**AVX2, "avx512f": True, "avx512vl": True}
TARGETS = {
    "AVX-512": target.describe(X86, "skylake-avx512", AVX512),
    "AVX2": target.describe(X86, "haswell", AVX2),
    "NEON": target.describe(ARM, "generic", {"neon": True}),
    "baseline": target.describe(X86, "x86-64", {}),
}


@pytest.mark.parametrize(
    ("triple", "features", "expected"),
    [
        (X86, AVX512, ("AVX-512", 64, 32)),
        (X86, {**AVX512, "avx512vl": False}, ("AVX2", 32, 16)),
        ("x86_64-pc-windows-msvc", AVX2, ("AVX2", 32, 16)),
        (X86, {"avx2": True, "fma": False}, ("baseline", 16, 16)),
        (ARM, {}, ("NEON", 16, 32)),
        ("arm64-apple-darwin23", {}, ("NEON", 16, 32)),
        ("riscv64-unknown-linux-gnu", {}, ("baseline", 16, 16)),
    ],
)
def test_classification(triple, features, expected):
    found = target.describe(triple, "generic", features)
    assert (found.isa, found.vector_bytes, found.registers) == expected


def test_a_feature_that_is_off_is_switched_off():
    assert target.describe(X86, "haswell", {"fma": True, "avx2": False}).features == "-avx2,+fma"


def test_unreadable_features_are_survived(monkeypatch):
    def fail():
        raise RuntimeError("failed to get host cpu features.")

    monkeypatch.setattr(target, "_host", None)
    monkeypatch.setattr(llvm, "get_host_cpu_features", fail)
    assert (host().features, host().vector_bytes) == ("", 16)


def undefined_symbols(generator, chosen, options):
    machine = compiler._machine(chosen)
    code = machine.emit_object(compiler._optimised(generator.source(chosen, **options), machine))
    (start,), (count,) = struct.unpack_from("<Q", code, 40), struct.unpack_from("<H", code, 60)
    sections = list(struct.iter_unpack("<4xI16xQQI20x", code[start : start + 64 * count]))
    ((_, at, size, link),) = (section for section in sections if section[0] == 2)  # ELF's symbols
    names = code[sections[link][1] :]
    symbols = struct.iter_unpack("<I2xH16x", code[at : at + size])
    found = {names[name:].partition(b"\0")[0] for name, home in symbols if name and not home}
    return found - {b"_GLOBAL_OFFSET_TABLE_"}  # the loader's own


def test_an_undefined_symbol_would_be_noticed():
    @kernel
    def remainder(cell: Pointer):
        cell.store(emit(F64, f"frem {cell.load(F64)}, 3.0"))

    assert undefined_symbols(remainder, TARGETS["NEON"], {}) == {b"fmod"}


def plan_every_kind_of_kernel():
    conv = describe((1, 32, 20, 20), (32, 16, 3, 3), groups=2, padding=1)
    shapes = conv.input_shape, conv.weight_shape, conv.output_shape
    x, weight, y = (np.empty(shape, "float32") for shape in shapes)
    for algorithm in cpu.ALGORITHM_NAMES:
        cpu.prepare_forward(conv, algorithm, x, weight, None, y)
        cpu.prepare_grad_weight(conv, algorithm, y, x, weight)
    for stored, result in [("f2", "f2"), (">u8", "f8"), ("?", "f4"), ("c8", "c8")]:
        operands = np.empty(x.shape, stored), np.empty(weight.shape, result)
        cpu.prepare_forward(conv, "dense", *operands, None, np.empty(y.shape, result))


@pytest.mark.parametrize("isa", TARGETS)
def test_kernels_compile_and_need_no_library(isa, monkeypatch):
    chosen, wanted = TARGETS[isa], {(pool._run,), (pool._worker,)}

    def record(generator, **options):
        wanted.add((generator, *options.items()))
        return 0

    monkeypatch.setattr(target, "_host", chosen)
    monkeypatch.setattr(Kernel, "address", record)
    plan_every_kind_of_kernel()
    names = {generator._generator.__name__ for generator, *_ in wanted}
    assert names >= {"drive", "tile", "transform", "transfer", "copy", "add", "pack", "unpack"}
    for generator, *options in wanted:
        assert not undefined_symbols(generator, chosen, dict(options)), options
