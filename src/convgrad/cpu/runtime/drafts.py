"""A finished program with no address in it, which is therefore good in any process.

Writing one takes far longer than reading it, so those of convolutions are kept in the kernel cache.
"""

import hashlib
import marshal
import platform
import zlib
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.runtime.program import Program
from convgrad.geometry import Array
from convgrad.jit import cache, compiler
from convgrad.process import IMPORTED_AT

_PACKAGE = Path(__file__).parents[2]
_WRITERS = "cpu", "geometry", "jit"
PROGRAMS = "programs"
"""Their folder within the cache."""


def _edition() -> str:
    """A hash of all the code that a program follows from, or "" if that cannot be known."""
    found = (file for name in _WRITERS for file in (_PACKAGE / name).rglob("*.py"))
    files = sorted(filter(Path.is_file, found))
    versions = platform.python_version(), np.__version__, *compiler.versions()
    digest = hashlib.sha256(repr(versions).encode())
    for file in files:
        digest.update(file.read_bytes())
    is_upgraded = any(file.stat().st_ctime > IMPORTED_AT for file in files)  # under this process
    return digest.hexdigest() if files and not is_upgraded else ""


EDITION = _edition()


class Draft(NamedTuple):
    """The first `length` numbers of the `code` are instructions. Registers are given by number."""

    code: Array
    length: int
    registers: Array
    results: list[int]
    tables: dict[int, Array]
    """Each under the register that is to hold its address."""
    kernels: dict[int, int]
    """The same for the kernels, with their addresses in this process."""

    @classmethod
    def of(cls, program: Program, compiles: bool) -> "Draft":
        tape, target = program.tape, program.machine.target
        results = [tape.symbol(size).register for size in program.finish()]
        kernels = {
            at.register: kernel.address(target, **dict(options)) if compiles else 0
            for (kernel, *options), at in program.kernels.items()
        }
        code, registers = (
            np.array(tape.code + tape.lists, np.int32),
            np.array(tape.registers, np.int64),
        )
        tape.close()
        return cls(code, len(tape.code), registers, results, program.tables, kernels)


def _spelled(term: Any) -> object:
    """With a `repr` of its own, which bfloat16 does not have for each byte order."""
    if isinstance(term, dict | list | tuple):
        return list(map(_spelled, term.items() if isinstance(term, dict) else term))
    if isinstance(term, np.dtype):
        return term.name, term.str
    if term is None or isinstance(term, Enum | str | int | float | np.integer | np.bool_):
        return term
    raise TypeError(f"internal error: {term!r} cannot be part of a program's name")


def name_for(*terms: object) -> str:
    """From all that a program is written from, besides sizes. It is "" if none can be kept."""
    return EDITION and hashlib.sha256(repr(_spelled((EDITION, terms))).encode()).hexdigest()[:32]


def save(name: str, draft: Draft) -> None:
    """Every new program passes here, and one with a name is kept."""
    global EDITION
    one, tiny = 1.0, 1e-30
    if not one + tiny == one == one - tiny:  # Its tables are rounded in another way, and they last.
        EDITION = ""
    if name and EDITION:
        tables = {at: table.tobytes() for at, table in draft.tables.items()}
        symbols = {at: compiler.symbol_at(address) for at, address in draft.kernels.items()}
        parts = draft.code.tobytes(), draft.length, draft.registers.tobytes(), draft.results
        cache.write(name, zlib.compress(marshal.dumps((*parts, tables, symbols)), 1), PROGRAMS)


def load(name: str) -> Draft | None:
    """The one that was saved, if all its kernels are still there too."""
    if not (entry := name and cache.read(name, PROGRAMS)):
        return None
    code, length, registers, results, tables, symbols = marshal.loads(zlib.decompress(entry))
    if not all((kernels := {at: compiler.load(name) for at, name in symbols.items()}).values()):
        return None
    tables = {at: np.frombuffer(table, np.int64) for at, table in tables.items()}
    code, registers = np.frombuffer(code, np.int32), np.frombuffer(registers, np.int64)
    return Draft(code, length, registers, results, tables, kernels)
