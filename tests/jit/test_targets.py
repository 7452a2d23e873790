"""Detecting and classifying processors."""

import re

import llvmlite.binding as llvm
import pytest

from convgrad.jit import host, kernel, machine, target
from convgrad.jit.values import I64, Pointer

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = {"avx2": True, "fma": True}
AVX512 = {**AVX2, "avx512f": True, "avx512vl": True}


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


@pytest.mark.parametrize(
    ("cpu", "features"),
    [
        ("neoverse-v1", {}),
        ("neoverse-v2", {"neon": True, "sve": True, "sve2": True}),
        ("generic", {"sme": True, "sme2": True, "sve2": True, "sve2-aes": True}),
    ],
)
def test_arm_code_keeps_to_neon(cpu, features):
    @kernel
    def square(x: Pointer):  # NEON cannot multiply 64-bit lanes, so LLVM takes SVE if it may
        value = x.load(machine.vector(I64))
        x.store(value * value)

    code = square.assembly(target.describe(ARM, cpu, features))
    assert "mul" in code and not re.search(r"\bz\d+\.", code)


@pytest.mark.parametrize(("triple", "instruction"), [(X86, "pause"), (ARM, "isb")])
def test_spinning_stalls_the_core(triple, instruction):
    @kernel
    def spin():
        machine.pause()

    assert instruction in spin.assembly(target.describe(triple, "generic", {})).split()
