"""What the processor offers: vector width, registers and the names that LLVM knows it by."""

from collections.abc import Mapping
from typing import NamedTuple

import llvmlite.binding as llvm

from convgrad.process import undisturbed


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    isa: str
    vector_bytes: int
    registers: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_win64(self) -> bool:
        return self.is_x86 and "windows" in self.triple


def describe(triple: str, cpu: str, features: Mapping[str, bool]) -> Target:
    """Classify a processor. Anything unknown gets 16-byte vectors, which LLVM can always lower."""
    flags = ",".join(("+" if on else "-") + name for name, on in sorted(features.items()))
    target = Target(triple, cpu, flags, "baseline", 16, 16)
    if target.is_arm:
        # Tiles are sized for NEON. A processor's name can imply these, and the last flag wins.
        neon = f"{flags},-sve,-sme".lstrip(",")
        return target._replace(features=neon, isa="NEON", registers=32)
    if target.is_x86 and features.get("avx512f") and features.get("avx512vl"):
        return target._replace(isa="AVX-512", vector_bytes=64, registers=32)
    if target.is_x86 and features.get("avx2") and features.get("fma"):
        return target._replace(isa="AVX2", vector_bytes=32)
    return target


_host: Target | None = None


def host() -> Target:
    """The processor that this program runs on."""
    global _host
    if _host is None:
        _host = undisturbed(_detect)
    return _host


def _detect() -> Target:
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot read them on every system; the name implies them
        features = {}
    return describe(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
