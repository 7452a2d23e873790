"""What a kernel may ask of the processor beyond arithmetic: atomics, hints and its float mode."""

from convgrad.jit.function import current
from convgrad.jit.values import I32, I64, Pointer, Type, Value, Variable, emit, stack


def vector(scalar: Type) -> Type:
    """The widest vector of `scalar` on the target."""
    return scalar.times(current().target.vector_bytes // scalar.size)


def has_masks() -> bool:
    """Whether loads and stores with a mask are as quick as those without."""
    return current().target.isa == "AVX-512"


def atomic_load(word: Pointer) -> Value:
    return emit(I64, f"load atomic i64, {word} seq_cst, align 8")


def atomic_swap(word: Pointer, value: Value | int) -> Value:
    return emit(I64, f"atomicrmw xchg {word}, {I64(value)} seq_cst")


def atomic_add(word: Pointer, value: Value | int) -> Value:
    """Add, and return what was there before."""
    return emit(I64, f"atomicrmw add {word}, {I64(value)} seq_cst")


def atomic_raise(word: Pointer, value: Value) -> None:
    """Leave the larger of the two there."""
    emit(I64, f"atomicrmw max {word}, {value} monotonic")


def _intrinsic(name: str, signature: str = "", arguments: str = "") -> None:
    current().declarations.add(f"declare void @llvm.{name}({signature})")
    current().do(f"call void @llvm.{name}({arguments})")


def add_product_now(total: Variable, a: Value, b: Value) -> None:
    """`total.add(a * b)`, before any later load. LLVM would take all loads first, and spill."""
    kind, function = total.type, current()
    name = f"{kind} @llvm.experimental.constrained.fmuladd.{kind.suffix}"
    function.declarations.add(f"declare {name}({kind}, {kind}, {kind}, metadata, metadata)")
    modes = 'metadata !"round.dynamic", metadata !"fpexcept.strict"'
    total.set(emit(kind, f"call {name}({a}, {b}, {total}, {modes}) strictfp"))
    function.do('fence syncscope("singlethread") seq_cst')


def rounded(operation: str, a: Value, b: Value) -> Value:
    """An "add", a "sub" or a "mul" of floats, which is fused with no other."""
    return emit(a.type, f"f{operation} {a}, {b.name}")


def rounded_product(a: Value, b: Value) -> Value:
    return rounded("mul", a, b)


def _hint(address: Pointer, writes: int = 0, locality: int = 3) -> None:
    arguments = f"{address}, i32 {writes}, i32 {locality}, i32 1"
    _intrinsic("prefetch.p0", "ptr, i32, i32, i32", arguments)


def prefetch(address: Pointer, passing: bool = False) -> None:
    """Start loading a cache line. It never faults, whatever the address.

    On AMD's cores a `passing` line stays in the core's own caches, and never takes a place in the
    last one. Intel's would keep it only in the nearest, which is too small, so they get no hint.
    """
    _hint(address, locality=0 if passing and current().target.cpu.startswith("znver") else 3)


def claim(address: Pointer) -> None:
    """The same for a line that will be written, so that other cores give up their copies now."""
    _hint(address, writes=1)


def pause() -> None:
    """Tell the core that this thread is spinning."""
    if current().target.is_x86:
        _intrinsic("x86.sse2.pause")
    elif current().target.is_arm:
        _intrinsic("aarch64.isb", "i32", "i32 15")  # `yield` does nothing on a core without SMT


def get_float_mode() -> Value:
    """The thread's rounding and denormal settings, as an opaque word."""
    if current().target.is_x86:
        word = stack(I32, 1)
        _intrinsic("x86.sse.stmxcsr", "ptr", str(word))
        return word[0].to(I64)
    if current().target.is_arm:
        current().declarations.add("declare i64 @llvm.aarch64.get.fpcr()")
        return emit(I64, "call i64 @llvm.aarch64.get.fpcr()")
    return I64(0)


def set_float_mode(mode: Value) -> None:
    if current().target.is_x86:
        word = stack(I32, 1)
        word[0] = mode.to(I32)
        _intrinsic("x86.sse.ldmxcsr", "ptr", str(word))
    elif current().target.is_arm:
        _intrinsic("aarch64.set.fpcr", "i64", str(mode))
