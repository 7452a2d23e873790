"""Sending every convolution that JAX traces to convgrad.

Libraries hold on to `lax.conv_general_dilated` in many ways, but all of them end by binding its
primitive. Taking over there, rather than where it is lowered, also gives us the derivatives.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
from jax import lax

from convgrad.geometry.options import parse_flag, parse_general_algorithm
from convgrad.jax import drop_in, host, needs

_PRIMITIVE = lax.conv_general_dilated_p
_KNOWN = (*drop_in.PARAMETERS, "precision", "preferred_element_type")

_scopes: dict[object, str | None] = {None: None}
"""The algorithm of each, or None for JAX's own. The newest holds."""
_lock = threading.RLock()


def _bind(algorithm: str, *arrays: Any, **given: Any) -> Any:
    is_plain = all(value is None for name, value in given.items() if name not in _KNOWN)
    if is_plain and not host.insists_on_jax.get() and jax.default_backend() == "cpu":
        result = drop_in.served(
            arrays[0], arrays[1], tuple(given.get(name) for name in _KNOWN), algorithm
        )
        if result is not None:
            return result
    return type(_PRIMITIVE).bind(_PRIMITIVE, *arrays, **given)


def _change(scope: object, algorithm: str | None, ends: bool = False) -> None:
    with _lock:
        before = next(reversed(_scopes.values()))
        _scopes[scope] = algorithm
        if ends:
            del _scopes[scope]
        now = next(reversed(_scopes.values()))
        if now == before or not needs.ARE_MET:
            return
        vars(_PRIMITIVE).pop("bind", None)
        if now:
            vars(_PRIMITIVE)["bind"] = partial(_bind, now)
        jax.clear_caches()  # or functions that are traced already would stay as they are


def _checked(algorithm: str, always: bool) -> str:
    parse_flag("always", always)
    return parse_general_algorithm(algorithm)


def enable(*, algorithm: str = "auto", always: bool = False) -> None:
    """Run JAX's CPU convolutions and their derivatives on convgrad, in the whole process.

    >>> enable()
    >>> lax.conv(jax.numpy.ones((1, 1, 3)), jax.numpy.ones((1, 1, 2)), (1,), "VALID")
    Array([[[2., 2.]]], dtype=float32)
    >>> disable()

    Switching clears JAX's caches, so each jitted function is traced and compiled again.

    Args:
        algorithm: "direct" rules out Winograd and FFT, so each result is its defining sum.
        always: As for PyTorch. Here every call that can be served is, whatever this says.
    """
    with _lock:
        _change(next(reversed(_scopes)), _checked(algorithm, always))


def disable() -> None:
    """Give JAX its own convolution back. It does nothing if it has it already."""
    with _lock:
        _change(next(reversed(_scopes)), None)


@contextmanager
def enabled(*, algorithm: str = "auto", always: bool = False) -> Iterator[None]:
    """`enable` for the length of a block, and then restore what held before.

    >>> with enabled(algorithm="direct"):
    ...     lax.conv(jax.numpy.ones((1, 1, 3)), jax.numpy.ones((1, 1, 2)), (1,), "VALID")
    Array([[[2., 2.]]], dtype=float32)
    """
    scope, algorithm = object(), _checked(algorithm, always)
    try:
        _change(scope, algorithm)
        yield
    finally:
        _change(scope, None, ends=True)
