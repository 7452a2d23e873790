"""A finished program with no address in it, which is therefore good in any process.

Writing one takes far longer than reading it, so those of convolutions are kept in the kernel cache.
"""

import hashlib
import marshal
import platform
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convgrad.cpu.runtime.program import Program
from convgrad.geometry import Array
from convgrad.jit import cache, compiler

_PACKAGE = Path(__file__).parents[2]
_WRITERS = "cpu", "geometry", "jit"
PROGRAMS = "programs"
"""Their folder within the cache."""


def _edition() -> str:
    """A hash of all the code that a program follows from, or "" where its source is missing."""
    files = sorted(file for name in _WRITERS for file in (_PACKAGE / name).rglob("*.py"))
    versions = platform.python_version(), np.__version__, *compiler.versions()
    digest = hashlib.sha256(repr(versions).encode())
    for file in filter(Path.is_file, files):
        digest.update(file.read_bytes())
    return digest.hexdigest() if files else ""


# Read on import, so that an upgrade under a running process cannot mislabel its programs.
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


def _key(terms: object) -> str:
    return hashlib.sha256(repr((EDITION, terms)).encode()).hexdigest()[:32]


def save(terms: object, draft: Draft) -> None:
    """The `repr` of `terms` has to tell all that the program was written from."""
    tables = {at: table.tobytes() for at, table in draft.tables.items()}
    symbols = {at: compiler.symbol_at(address) for at, address in draft.kernels.items()}
    parts = draft.code.tobytes(), draft.length, draft.registers.tobytes(), draft.results
    if EDITION:
        cache.write(
            _key(terms), zlib.compress(marshal.dumps((*parts, tables, symbols)), 1), PROGRAMS
        )


def load(terms: object) -> Draft | None:
    """The one that was saved, if all its kernels are still there too."""
    if not (EDITION and (entry := cache.read(_key(terms), PROGRAMS))):
        return None
    code, length, registers, results, tables, symbols = marshal.loads(zlib.decompress(entry))
    if not all((kernels := {at: compiler.load(name) for at, name in symbols.items()}).values()):
        return None
    tables = {at: np.frombuffer(table, np.int64) for at, table in tables.items()}
    code, registers = np.frombuffer(code, np.int32), np.frombuffer(registers, np.int64)
    return Draft(code, length, registers, results, tables, kernels)
