"""Faults planted on purpose, each in a process of its own, to show that the fences catch them."""

import os
import signal
from functools import partial
from itertools import product

import numpy as np
from cpu.fences import fenced_back_end
from cpu.trials import run_trial

from convgrad.cpu.conv import planner
from convgrad.cpu.runtime.driver import resolve
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.program import Cut, Ref, Stage
from convgrad.jit import kernel
from convgrad.jit.values import Pointer

TRIALS = 12
_NAN = np.full(8, 0xFF, np.uint8)


def _moved(operand):
    return operand and operand._replace(ref=operand.ref.plus(operand.dtype.itemsize))


def sound(write, program, operands):
    write(program, operands)


def reads_past_the_source(write, program, operands):
    write(program, operands._replace(source=_moved(operands.source)))


def writes_past_the_target(write, program, operands):
    write(program, operands._replace(target=_moved(operands.target)))


def overruns_its_scratch(write, program, operands):
    program.private = lambda name, size: type(program).private(program, name, size // 2)
    write(program, operands)
    del program.private


def reads_stray_bytes(write, program, operands):
    """A read that jumps the fence, or takes scratch that nothing wrote, and so finds NaN.

    An algorithm that is not local is then in doubt, and direct sums give the right result.
    """
    source = operands.source
    stray = source._replace(ref=Ref(0, _NAN.ctypes.data), strides=(0,) * len(source.strides))
    write(program, operands._replace(source=stray) if source.dtype.kind == "f" else operands)


FAULTS = (
    sound,
    reads_past_the_source,
    writes_past_the_target,
    overruns_its_scratch,
    reads_stray_bytes,
)


def trials_with(fault, algorithm):
    """Run trials of the algorithm. Only a fence stops them, unless the fault jumps fences."""

    def offers(work):
        found = algorithm.offers(work)
        if isinstance(found, str):
            return found
        return [offer._replace(write=partial(fault, offer.write)) for offer in found]

    faulty = algorithm._replace(offers=offers)
    planner.ALGORITHMS = [faulty if each is algorithm else each for each in planner.ALGORITHMS]
    for seed in range(TRIALS):
        try:
            run_trial(algorithm.name, seed, announce=len)
        except AssertionError:
            if fault in (sound, reads_stray_bytes):
                raise


@kernel
def _touch(arguments: Pointer, frame: Pointer):
    resolve(arguments, frame)[0] += 1


def touch(kind, offset):
    """Change a word of, or next to, the first of two buffers or tables of 104 bytes."""

    def write(program, _):
        make = {
            "shared": lambda name: program.shared(name, 104),
            "private": lambda name: program.private(name, 104),
            "constant": lambda _: Ref(0, program.constant([0] * 13).address),
            "record": lambda _: Ref(0, program.record([program.threads] * 13)),
        }[kind]
        first, _ = make("first"), make("second")
        step = program.step(_touch, first.plus(offset).words)
        program.add(Stage("touch", [], [Cut()], 1.0, lambda blocks, box: [step]))

    with fenced_back_end(at_end=offset >= 0):
        Plan(write, None, (), 0).run()


def outcome(action):
    """Run it in a child: "passed", the name of the signal that ended it, or of its exception."""
    if not (child := os.fork()):
        status = 2
        try:
            action()
            status = 0
        except AssertionError:
            status = 1
        finally:
            os._exit(status)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return signal.Signals(-code).name if code < 0 else ("passed", "AssertionError", "error")[code]


def main():
    import resource  # not on Windows

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    touch("shared", 0)  # so that the children need not load the runtime's kernels
    for kind in ("shared", "private", "constant", "record"):
        for side, offset in {"inside": 96, "before": -8, "after": 104}.items():
            print(f"{kind} {side}: {outcome(partial(touch, kind, offset))}", flush=True)
    for algorithm, fault in product(planner.ALGORITHMS, FAULTS):
        found = outcome(partial(trials_with, fault, algorithm))
        print(f"{algorithm.name} {fault.__name__}: {found}", flush=True)
