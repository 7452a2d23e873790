"""From a generator function to the address of native code."""

from __future__ import annotations

import functools
import hashlib
import mmap
import os
import re
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from convgrad.jit import cache
from convgrad.jit.function import building
from convgrad.jit.target import Target, host
from convgrad.jit.values import I64, Pointer, Value

# Kernels spell out their vectors, so a few passes do as well as the full pipeline in far less time.
_PASSES = ("sroa", "simplify_cfg", "instruction_combine", "loop_rotate", "simplify_cfg")
_CODEGEN_LEVEL = 2
_HEADROOM_BYTES = 32 << 20
_PLACEHOLDER = "kernel"
_LINUX = "x86_64-unknown-linux-gnu"
_PACKAGE = Path(__file__).parent.parent

# LLVM is not thread-safe, and a child must not be forked while another thread is inside it.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Kernel:
    """A generator of native functions.

    Its positional parameters, annotated `Pointer` or `Value` (a 64-bit integer), are the native
    function's. Its keyword-only parameters are fixed when it is compiled.
    """

    def __init__(self, generator: Callable[..., None]) -> None:
        self._generator = generator
        self._addresses: dict[Hashable, int] = {}
        # Reading our own sources is much quicker than generating the code to see what it is. It is
        # done on import, so that an upgrade under a running process cannot mislabel old code.
        package, _, rest = generator.__module__.partition(".")
        ours = package == _PACKAGE.name and not generator.__closure__
        self._sources = _sources("jit") + _sources(rest.partition(".")[0]) if ours else ""

    def source(self, target: Target, **options: Hashable) -> str:
        """The LLVM assembly for one choice of options."""
        code, hints = self._generator.__code__, self._generator.__annotations__
        parameters = [
            Pointer(f"%{name}") if hints[name] in ("Pointer", Pointer) else Value(I64, f"%{name}")
            for name in code.co_varnames[: code.co_argcount]
        ]
        with building(target) as function:
            self._generator(*parameters, **options)
        text = function.text(_PLACEHOLDER, ", ".join(map(str, parameters)))
        return _with_win64_calls(text) if target.is_win64 else text

    def assembly(self, target: Target | None = None, **options: Hashable) -> str:
        """The machine code as text, for reading."""
        target = target or host()
        with _lock:
            machine = _machine(target)
            return str(machine.emit_assembly(_optimised(self.source(target, **options), machine)))

    def address(self, **options: Hashable) -> int:
        """The function's address on this machine, good until the process ends."""
        key = (host(), *options.items())
        if key not in self._addresses:
            with _lock:
                if key not in self._addresses:
                    self._addresses[key] = self._load(host(), options)
        return self._addresses[key]

    def _symbol(self, target: Target, options: dict[str, Hashable]) -> str:
        """A name that changes with anything that could change the code: the disk cache's key."""
        generator = self._generator
        text = repr((self._sources, generator.__module__, generator.__qualname__, options))
        if not self._sources or " at 0x" in text:  # a function's repr says nothing of what it does
            text = self.source(target, **options)
        inputs = repr((text, _sources("jit"), target, llvm_version()))
        return f"{generator.__name__.strip('_')}_{hashlib.sha256(inputs.encode()).hexdigest()[:32]}"

    def _load(self, target: Target, options: dict[str, Hashable]) -> int:
        import llvmlite.binding as llvm

        _check_headroom()
        symbol = self._symbol(target, options)
        code = cache.read(symbol)
        if code is None:
            source = self.source(target, **options).replace(f"@{_PLACEHOLDER}(", f"@{symbol}(")
            code = _machine(target).emit_object(_optimised(source, _machine(target)))
            cache.write(symbol, code)
        engine = _engine()
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        address = int(engine.get_function_address(symbol))
        if not address:
            raise RuntimeError(f"LLVM could not load the kernel {symbol}")
        return address


def _check_headroom() -> None:
    """LLVM aborts the process when an allocation fails, so see first that there is room."""
    try:
        mmap.mmap(-1, _HEADROOM_BYTES).close()
    except OSError:
        raise MemoryError("too little memory is left to compile or load a kernel") from None


@functools.cache
def _sources(folder: str) -> str:
    """A digest of one of the package's folders; empty if it is installed without its sources."""
    files = sorted((_PACKAGE / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(f.read_bytes() for f in files)).hexdigest() if files else ""


def kernel(generator: Callable[..., None]) -> Kernel:
    return Kernel(generator)


def llvm_version() -> str:
    import llvmlite.binding as llvm

    return ".".join(map(str, llvm.llvm_version_info))


def _new_machine(target: Target) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=_CODEGEN_LEVEL, jit=True
    )


@functools.cache
def _machine(target: Target) -> Any:
    """The code generator.

    For Windows, LLVM will not probe a large stack frame inline, and calls a library instead. So
    that code is generated as for Linux, but with Windows's calling convention.
    """
    return _new_machine(target._replace(triple=_LINUX) if target.is_win64 else target)


def _with_win64_calls(source: str) -> str:
    """The same function, called and calling through addresses as Windows does."""
    return re.sub(r"(define|call)(?= i64 [@%](?!llvm\.))", r"\1 win64cc", source)


@functools.cache
def _engine() -> Any:
    import llvmlite.binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(host()))
    # Workers may still be in generated code while the interpreter shuts down: never unmap it.
    engine._dispose = lambda: None
    return engine


def _optimised(source: str, machine: Any) -> Any:
    import llvmlite.binding as llvm

    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module
