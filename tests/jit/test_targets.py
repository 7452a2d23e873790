"""Detecting and classifying processors."""

import llvmlite.binding as llvm
import pytest

from convgrad.jit import host, target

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
