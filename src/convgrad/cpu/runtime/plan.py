"""From a layer and a call's sizes to something that runs. Each step is cheaper than the one before.

Writing a program takes milliseconds, and is done for each layer. Setting it up takes tens of
microseconds, and is done for each size. Running it is one native call.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.runtime import drafts, entry, hosts, native
from convgrad.cpu.runtime.drafts import Draft
from convgrad.cpu.runtime.hosts import PROCESS, Ready, Runtime
from convgrad.cpu.runtime.memory import SMALL_BYTES, Block
from convgrad.cpu.runtime.program import Packing, Program, argument
from convgrad.cpu.runtime.setup import set_up
from convgrad.geometry import Array
from convgrad.jit import get_num_threads

Sizes = Sequence[Sequence[int]]
Write = Callable[[Program, Any], Any]
"""`write(program, layer)` adds the stages. It may know only the layer and `program.sizes`."""

ENDED = (entry.DONE, entry.MENDED)
_BRIEF_CYCLES = 100_000
_LAYER_BYTES = 16 << 20  # past this, a layer's programs are dropped and begun again


class _Written:
    """A finished program, in the form that native code replays.

    A layer's programs agree up to the first guard that went another way for them. So they form a
    tree: `others` has the program to try next for each guard's position and value.
    """

    def __init__(self, draft: Draft, packings: dict[Packing, int], runtime: Runtime) -> None:
        self._code, self._length, self._results = draft.code, draft.length, draft.results
        self._address, self._packings = self._code.ctypes.data, packings
        self._tables, self._guess = list(map(runtime.keep, draft.tables.values())), 1 << 14
        self._registers = draft.registers.copy()
        self._registers[list(draft.tables)] = [table.ctypes.data for table in self._tables]
        self._registers[list(draft.kernels)] = list(draft.kernels.values())
        self.others: dict[tuple[int, int], _Written] = {}
        self._table_bytes = sum(table.nbytes + 128 for table in self._tables)
        self.nbytes = self._table_bytes + self._code.nbytes + self._registers.nbytes

    def set_up(self, runtime: Runtime, sizes: list[int], kept: PackedWeight | None) -> Any:
        """The program `Ready` for these sizes, or else the guard that failed and its value."""
        registers = self._registers.copy()
        registers[: len(sizes)] = sizes
        forms = {form: kept.forms.get(form) for form in self._packings} if kept else {}
        for form, array in forms.items():
            registers[self._packings[form]] = 0 if array is None else array.ctypes.data
        replay = functools.partial(_replay(), self._address, self._length, registers.ctypes.data)
        status, blocks = runtime.set_up(replay, self._guess)
        if status < 0:
            return status, registers.item(self._code[~status + 2])
        if status != entry.DONE:
            raise MemoryError("the runtime has no memory for the program's tables")
        if kept and (missing := [form for form, array in forms.items() if array is None]):
            kept.make(missing)
            return self.set_up(runtime, sizes, kept)
        self._guess = max(blocks[0].nbytes, 1 << 12)
        nbytes, holds = self._table_bytes + blocks[0].nbytes, (self._tables, blocks, forms)
        address, scratch_bytes, threads, cycles = map(registers.item, self._results)
        return Ready(address, scratch_bytes, threads, cycles, nbytes, holds)


@functools.cache
def _replay() -> Callable[..., int]:
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 5)(set_up.address())


class _Tree(NamedTuple):
    root: _Written
    nbytes: int


class Plan:
    """`run(*arrays)` for `arguments` arrays (or None) of the forms that `layer` and `sizes` give.

    `layer` is hashable. A run that leaves work undone is handed to the plans that
    `redo(status, arrays)` makes; without that, `run` returns True.
    """

    _compiles, _lasts = True, False

    def __init__(
        self,
        write: Write,
        layer: Hashable,
        sizes: Sizes,
        arguments: int,
        redo: Callable[[int, Sequence[Any]], list[Plan]] | None = None,
        kept: PackedWeight | None = None,
    ) -> None:
        assert arguments <= entry.MOST_ARGUMENTS
        self._write, self._layer, self._sizes = write, layer, sizes
        self._arguments, self._kept, self._redo = arguments, kept, redo
        self.seconds: dict[int, list[Plan]] = {}
        """The plans that its statuses have led to so far."""
        self._ready: dict[int, Ready] = {}
        self.nbytes = self._get(hosts.current.get(), get_num_threads()).nbytes

    @property
    def ready(self) -> Ready:
        """Its program, for the runtime and the threads in force."""
        runtime, threads = hosts.current.get(), get_num_threads()
        return (runtime is PROCESS and self._ready.get(threads)) or self._get(runtime, threads)

    def run(self, *arrays: Array | None) -> bool:
        runtime, threads = hosts.current.get(), get_num_threads()
        ready = self._ready.get(threads) if runtime is PROCESS else None
        if len(arrays) != self._arguments:
            raise TypeError(f"the plan takes {self._arguments} arrays, not {len(arrays)}")
        status = runtime.run(ready or self._get(runtime, threads), arrays)
        return status not in ENDED and self.finish(status, arrays)

    def repeater(self, operands: Sequence[Array | None], like: Array) -> Callable[[], Array]:
        """A function that runs it on these operands into a new result, for one thread at a time.

        A brief run would take less time than the look-ups before it, so those are done here, once.
        """
        ready, shape, dtype = self.ready, like.shape, like.dtype
        if len(operands) + 1 != self._arguments or not like.flags.c_contiguous:
            raise TypeError(f"the plan takes {self._arguments - 1} operands and a dense result")

        def usual() -> Array:
            self.run(*operands, result := hosts.empty(shape, dtype))
            return result

        is_brief = ready.threads == 1 and ready.cycles < _BRIEF_CYCLES
        is_small = max(like.nbytes, ready.scratch_bytes) <= SMALL_BYTES
        if not (is_brief and is_small and hosts.current.get() is PROCESS):
            return usual
        run, scratch = native.runner(False), Block(ready.scratch_bytes)

        def brief() -> Array:
            arrays = *operands, (result := np.empty(shape, dtype))
            status = run(ready.address, arrays, None, 1, scratch.address, scratch.size)
            if status not in ENDED:
                self.finish(status, arrays)
            return result

        return brief

    def starter(self) -> Callable[..., int] | None:
        """See `Runtime.starter`. A status that has not `ENDED` goes to `finish`."""
        return hosts.current.get().starter(self.ready, self._arguments)

    def finish(self, status: int, arrays: Sequence[Array | None]) -> bool:
        """Go on from a run that left work undone."""
        if status in (entry.CANCELLED, entry.NO_MEMORY):
            raise MemoryError("the runtime has no memory for the program's scratch")
        if self._redo is None:
            return True
        if status not in self.seconds:
            self.seconds[status] = self._redo(status, arrays)
        return any([plan.run(*arrays) for plan in self.seconds[status]])  # noqa: C419

    def _get(self, runtime: Runtime, threads: int) -> Ready:
        if runtime is not PROCESS:
            if (self, threads) not in runtime.ready:
                runtime.ready[self, threads] = self._set_up(runtime, threads)
            return runtime.ready[self, threads]
        ready = self._set_up(runtime, threads)
        self._ready = {threads: ready, **dict(list(self._ready.items())[:1])}
        return ready

    def _set_up(self, runtime: Runtime, threads: int) -> Ready:
        key = self._write, self._layer, self._kept and self._kept.is_cold, self._compiles
        sizes = [threads, *chain(*self._sizes)]
        tree, path = runtime.programs.get(key), list[tuple[int, int]]()
        # The forms of a kept weight are objects of this process.
        lasts = self._lasts and runtime is PROCESS and not self._kept
        parent, written, is_new = None, tree and tree.root, False
        while not is_new:
            if not written:
                name = drafts.name_for(runtime.machine, self._layer, path) if lasts else ""
                if draft := drafts.load(name):
                    written = _Written(draft, {}, runtime)
                else:
                    written, is_new = self._new(runtime, threads, name), True
                if tree and parent and tree.nbytes < _LAYER_BYTES:
                    parent.others[path[-1]] = written
                    tree = tree._replace(nbytes=tree.nbytes + written.nbytes)
                else:
                    tree = _Tree(written, written.nbytes)
                runtime.programs.add(key, tree)
            if type(outcome := written.set_up(runtime, sizes, self._kept)) is Ready:
                return outcome
            path.append(outcome)
            parent, written = written, written.others.get(outcome)
        raise RuntimeError(f"internal error: the program for {self._layer} refuses its sizes")

    def _new(self, runtime: Runtime, threads: int, name: str) -> _Written:
        packed, cold = bool(self._kept), bool(self._kept and self._kept.is_cold)
        program = Program(runtime.machine, threads, self._sizes, self._arguments, packed, cold)
        self._write(program, self._layer)
        drafts.save(name, draft := Draft.of(program, self._compiles))
        return _Written(draft, {f: at.register for f, at in program.packings.items()}, runtime)


class LastingPlan(Plan):
    """Its programs are kept for later processes. So only one `write` may use it, which has to
    put no address into a program."""

    _lasts = True


class Estimate(Plan):
    """The `cycles` of a plan on one thread. Nothing of it is compiled, and it cannot be run."""

    _compiles = False

    def __init__(self, write: Write, layer: Hashable, sizes: Sizes) -> None:
        self._write, self._layer, self._sizes = write, layer, sizes
        self._arguments, self._kept = entry.MOST_ARGUMENTS, None
        self.cycles = self._set_up(hosts.current.get(), 1).cycles


def outline(write: Write, layer: Hashable, sizes: Sizes) -> tuple[Program, Any]:
    """The program that a plan would run, and what `write` returned. Nothing is compiled."""
    machine, arguments = hosts.current.get().machine, entry.MOST_ARGUMENTS
    program = Program(machine, get_num_threads(), sizes, arguments)
    return program, write(program, layer)


def _fill(program: Program, form: Packing) -> None:
    form.fill(program, argument(entry.MOST_ARGUMENTS - 1))


class PackedWeight:
    """A weight's packed and transformed forms, each made when a program first wants it.

    `arrays` are the arguments that the forms are made from, in their programs' places. If they
    change, `renew` must follow. One that `is_cold` has been pushed out of the last cache, by other
    weights, each time that it is used.
    """

    def __init__(self, *arrays: Array | None, is_cold: bool = False) -> None:
        self.is_cold = is_cold
        self._arrays = (*arrays, *[None] * (entry.MOST_ARGUMENTS - 1 - len(arrays)))
        self.forms: dict[Packing, Array] = {}

    def make(self, forms: Sequence[Packing]) -> None:
        for form in forms:
            packed = hosts.current.get().block(form.nbytes)
            self._pack(form, packed)
            self.forms.setdefault(form, packed)  # two threads may both get here

    def renew(self) -> None:
        """Make each form again where it lies, so that the plans which read it stay good."""
        for form, packed in list(self.forms.items()):
            self._pack(form, packed)

    def _pack(self, form: Packing, packed: Array) -> None:
        Plan(_fill, form, (), entry.MOST_ARGUMENTS).run(*self._arrays, packed)
