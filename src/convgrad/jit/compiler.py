"""From a generator function to the address of native code."""

import functools
import hashlib
import mmap
import pkgutil
import re
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from convgrad.jit import cache
from convgrad.jit.function import building
from convgrad.jit.target import Target, host
from convgrad.jit.values import I64, Pointer, Value
from convgrad.process import undisturbed

# Kernels spell out their vectors, so a few passes do as well as the full pipeline in far less time.
_PASSES = ("sroa", "simplify_cfg", "instruction_combine", "loop_rotate", "simplify_cfg")
_CODEGEN_LEVEL = 2
_HEADROOM_BYTES = 32 << 20
_PLACEHOLDER = "kernel"
_LINUX = "x86_64-unknown-linux-gnu"

# Read on import, so that an upgrade under a running process cannot mislabel its code.
_RECIPE = hashlib.sha256(pkgutil.get_data(__name__, Path(__file__).name) or b"").hexdigest()


class Kernel:
    """A generator of native functions.

    Its positional parameters, annotated `Pointer` or `Value` (a 64-bit integer), are the native
    function's. Its keyword-only parameters are fixed when it is compiled.
    """

    def __init__(self, generator: Callable[..., None]) -> None:
        self._generator = generator
        self.name = generator.__name__.strip("_")
        self._addresses: dict[Hashable, int] = {}
        self._loaded: dict[str, int] = {}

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
        chosen = target or host()

        def emit() -> str:
            machine = _machine(chosen)
            return str(machine.emit_assembly(_optimised(self.source(chosen, **options), machine)))

        return undisturbed(emit)

    def address(self, target: Target | None = None, /, **options: Hashable) -> int:
        """The function's address, good until the process ends. This machine must run the target."""
        chosen = target or host()
        key = (chosen, *options.items())
        if key not in self._addresses:
            undisturbed(lambda: self._addresses.setdefault(key, self._load(chosen, options)))
        return self._addresses[key]

    def _load(self, target: Target, options: dict[str, Hashable]) -> int:
        _check_memory()
        source = self.source(target, **options)
        # The key is all that LLVM is given, so nothing that a generator reads can be left out.
        inputs = repr((source, target, _RECIPE, *versions()))
        digest = hashlib.sha256(inputs.encode()).hexdigest()[:32]
        symbol = f"{self.name}_{digest}"
        if loaded := self._loaded.get(symbol):  # by another thread, or for other options
            return loaded
        code = cache.read(symbol)
        if code is None:
            source = source.replace(f"@{_PLACEHOLDER}(", f"@{symbol}(")
            code = _machine(target).emit_object(_optimised(source, _machine(target)))
            cache.write(symbol, code)
        return self._loaded.setdefault(symbol, _linked(symbol, code))


_addresses: dict[str, int] = {}
_symbols: dict[int, str] = {}
symbol_at = _symbols.__getitem__
"""The name of a kernel that has been loaded, which stands for its code in any process."""


def _linked(symbol: str, code: bytes) -> int:
    if symbol not in _addresses:
        engine = _engine()
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        if not (address := int(engine.get_function_address(symbol))):
            raise RuntimeError(f"LLVM could not load the kernel {symbol}")
        _symbols[address], _addresses[symbol] = symbol, address
    return _addresses[symbol]


def load(symbol: str) -> int:
    """The address of the kernel of this name, or 0 if the cache no longer has it."""

    def from_cache() -> int:
        _check_memory()
        return _linked(symbol, code) if (code := cache.read(symbol)) else 0

    return _addresses.get(symbol) or undisturbed(from_cache)


def _check_memory() -> None:
    """LLVM aborts if an allocation fails, and says nothing if its code may not be executed."""
    try:
        mmap.mmap(-1, _HEADROOM_BYTES).close()
    except OSError:
        raise MemoryError("too little memory is left to compile or load a kernel") from None
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise OSError(
            error.errno,
            "convgrad runs code that it generates, but this process may not make memory executable:"
            " look for systemd's MemoryDenyWriteExecute, prctl(PR_SET_MDWE), SELinux's execmem"
            " or macOS's hardened runtime",
        ) from None


kernel = Kernel  # as a decorator


def llvm_version() -> str:
    return ".".join(map(str, llvm.llvm_version_info))


def versions() -> tuple[str, str]:
    return llvmlite.__version__, llvm_version()


def _new_machine(target: Target) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if target.triple != llvm.get_process_triple():  # They would take 9 MiB of every process.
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
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(host()))
    # Workers may still be in generated code while the interpreter shuts down: never unmap it.
    engine._dispose = lambda: None
    return engine


def _optimised(source: str, machine: Any) -> Any:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module
