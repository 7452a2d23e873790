"""The function that XLA calls, written for the C interface in its `xla/ffi/api/c_api.h`.

It runs the plan that is posted for the call's key, and otherwise asks Python. The records list the
fields of version 0.1, to which later ones only append.
"""

import _thread
import atexit
import ctypes
import functools
import time
from collections.abc import Callable, Sequence

import numpy as np

from convgrad.cpu.runtime.board import Board, run_posted
from convgrad.cpu.runtime.entry import MOST_ARGUMENTS
from convgrad.geometry import Array
from convgrad.jit import kernel
from convgrad.jit.control import call, finish, loop, when
from convgrad.jit.machine import atomic_add, atomic_load
from convgrad.jit.pool import address_of
from convgrad.jit.record import Record
from convgrad.jit.values import I32, I64, Pointer, Value, lasting_word, stack

_CALL = Record("size extension* api* context stage operands:5 results:5 attributes:6")
_LIST = Record("size extension count types items*")
_ATTRIBUTES = Record("size extension count types names items*")
_BUFFER = Record("size extension dtype data")
_SCALAR = Record("dtype value*")
_EXTENSION = Record("size type next metadata*")
_METADATA = Record("size version_size version_extension version traits")
_API = Record("size extension version:3 internal create_error")
_ERROR = Record("size extension message code")
_ASKS_FOR_METADATA, _VERSION, _INTERNAL_ERROR = 1, 1 << 32, 13

_SERVICES = Record("zero board run_posted ask_python closed asking")
"""Once it is `closed`, Python is asked no more. So many threads are `asking` it now."""
_MESSAGE_BYTES = 1024
_QUESTION = Record(f"key count arrays:{MOST_ARGUMENTS} done message:{_MESSAGE_BYTES // 8}")
"""Python sets `done`, or leaves a message. If it does neither, this one stands."""

_UNANSWERED = b"convgrad was interrupted, or Python is ending".ljust(48, b"\0")

answers: dict[int, Callable[[Board, Sequence[int]], None]] = {}
"""For each key, what fills the results, given the addresses of all the arrays."""


@kernel
def handle(frame: Pointer) -> None:
    """Return 0, or an error of XLA's making. A frame whose size is 0 is the `_SERVICES` to keep."""
    given, services = _CALL.read(frame), lasting_word()
    with when(given.size.equals(0)):
        services[0] = frame.address
        finish(0)
    own = _SERVICES.read(Pointer.at(services[0]))
    with when(given.extension.address.differs(0)):
        extension = _EXTENSION.read(given.extension)
        with when(extension.type.to(I32).equals(_ASKS_FOR_METADATA)):
            _METADATA.write(
                extension.metadata, version_size=24, version_extension=0, version=_VERSION
            )
            (extension.metadata + 8 * _METADATA.fields["traits"][0]).store(I32(0))
            finish(0)
    words = stack(I64, _QUESTION.words)
    question, first = _QUESTION.read(words), I64(0)
    for buffers in map(_LIST.read, (given.operands, given.results)):
        for i in loop(buffers.count):
            question.arrays[first + i] = _BUFFER.read(Pointer.at(buffers.items[i])).data
        first += buffers.count
    key: Value = _SCALAR.read(Pointer.at(_ATTRIBUTES.read(given.attributes).items[0])).value[0]
    with when(call(own.run_posted, own.board, key, question.arrays, first).differs(0)):
        finish(0)
    _QUESTION.write(words, key=key, count=first, done=0)
    for at in range(0, len(_UNANSWERED), 8):
        question.message[at // 8] = int.from_bytes(_UNANSWERED[at : at + 8], "little")
    closed, asking = (
        Pointer.at(services[0] + 8 * _SERVICES.fields[name][0]) for name in ("closed", "asking")
    )
    atomic_add(asking, 1)
    with when(atomic_load(closed).equals(0)):
        call(own.ask_python, words)
    atomic_add(asking, -1)
    with when(question.done.differs(0)):
        finish(0)
    error = stack(I64, _ERROR.words)
    _ERROR.write(
        error, size=28, extension=0, message=question.message.address, code=_INTERNAL_ERROR
    )
    finish(call(_API.read(given.api).create_error, error))


class _Resend:
    """Interrupts again when freed. The finalizer is native, so it cannot swallow that itself."""

    __del__ = _thread.interrupt_main


def _answer(board: Board, address: int) -> None:
    done, message = (address + 8 * _QUESTION.fields[name][0] for name in ("done", "message"))
    try:
        key, count, *arrays = (ctypes.c_int64 * ((done - address) // 8)).from_address(address)
        if key not in answers:
            raise RuntimeError(
                "this program comes from another process; lower it again in this one"
            )
        answers[key](board, arrays[:count])
        ctypes.c_int64.from_address(done).value = 1
    except BaseException as error:
        text = f"{type(error).__name__}: {error}".encode(errors="replace")[: _MESSAGE_BYTES - 1]
        ctypes.memmove(message, text, len(text) + 1)
        if isinstance(error, KeyboardInterrupt):
            # XLA keeps only the text, in an error that `except Exception` would swallow.
            vars(error)["resend"] = _Resend()


def _close(services: Array) -> None:
    """A thread that enters Python while it is ending never returns, and XLA would wait for it."""
    services[_SERVICES.fields["closed"][0]] = 1
    time.sleep(0.001)  # so that the store is seen before the count is read
    while services[_SERVICES.fields["asking"][0]]:
        time.sleep(0.001)


@functools.cache
def handler() -> int:
    """The address to register with XLA."""
    board = Board()
    ask = ctypes.CFUNCTYPE(None, ctypes.c_int64)(functools.partial(_answer, board))
    words = _SERVICES.pack(
        board=board.address, run_posted=run_posted.address(), ask_python=address_of(ask)
    )
    services = np.array(words, np.int64)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((ask, services)))  # XLA never lets go of them
    ctypes.CFUNCTYPE(None, ctypes.c_int64)(handle.address())(services.ctypes.data)
    atexit.register(_close, services)
    return handle.address()
