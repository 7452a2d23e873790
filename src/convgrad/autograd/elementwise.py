"""Elementwise functions, which broadcast as NumPy's do.

A complex gradient is the adjoint, as in PyTorch: `grad` times the conjugate of the derivative.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from convgrad.autograd.devices import moved
from convgrad.autograd.rules import Call, define
from convgrad.autograd.tensor import Tensor, as_tensor

Unary = Callable[[Any], Tensor]
Binary = Callable[[Any, Any], Tensor]


def _values(x: Any) -> Any:
    return x.data if isinstance(x, Tensor) else x


def _is_complex(x: Any) -> bool:
    return x.dtype.kind == "c" if isinstance(x, Tensor) else isinstance(x, complex)


def _bar(x: Any) -> Any:
    """Conjugate a saved input, leaving a Python number as one."""
    return conj(x) if isinstance(x, Tensor) else x.conjugate()


def _unary(name: str, saves: str, rule: Callable[[Tensor, Any], Any], forward: Any = None) -> Unary:
    """Define a function whose rule reads nothing, "x" or "result"; NumPy's, by default."""

    def function(x: Any) -> Any:
        return forward(x) if forward else getattr(np, name)(x)

    def backward(grad: Tensor, call: Call) -> Any:
        return rule(grad, call.result if saves == "result" else call.inputs[0])

    function.__name__, function.__doc__ = name, f"Return `{name}` of each element."
    return define(name, function, backward, saves, fresh=True)


def _binary(name: str, saves: Any, *rules: Callable[..., Any], fresh: bool = True) -> Binary:
    """Define NumPy's function `name`, with a `rule(grad, a, b)` for each of its inputs."""

    def function(a: Any, b: Any) -> Any:
        return getattr(np, name)(a, b)

    def backward(grad: Tensor, call: Call) -> list[Any]:
        return [rules[i](grad, *call.inputs) if call.needs[i] else None for i in (0, 1)]

    function.__name__, function.__doc__ = name, f"Return `{name}` of each pair of elements."
    return define(name, function, backward, saves, broadcasts=True, fresh=fresh)


def _sigmoid(x: Any) -> Any:
    small = np.exp(-np.abs(x))  # Never overflows.
    return np.where(x >= 0, 1, small) / (1 + small)


def _base_rule(grad: Tensor, a: Any, b: Any) -> Tensor:
    # An exponent of 0 has the derivative 0 even at a base of 0, where a**-1 is infinite.
    if isinstance(b, Tensor):
        return grad * conj(b * a ** where((b == 0) & (a == 0), 0, b - 1))
    return grad * conj(b * (a if b == 2 else a ** (b - 1 if b else 0)))


def _exponent_rule(grad: Tensor, a: Any, b: Any) -> Tensor:
    base = astype(a, grad.dtype)
    return grad * conj(base**b * log(where(base == 0, 1, base)))


def _share(grad: Tensor, mine: Any, other: Any) -> Tensor:
    """Return `grad` where `mine` is the larger or is NaN, and half of it at a tie."""
    mine, other = _values(mine), _values(other)
    return where(mine < other, 0, where(mine == other, grad * 0.5, grad))


def _abs_rule(grad: Tensor, x: Tensor) -> Tensor:
    return grad * (x / where(x == 0, 1, abs(x)) if _is_complex(x) else sign(x))


def sign(x: Any) -> Tensor:
    """Return the sign of each real element, as a constant."""
    x = as_tensor(x)
    if _is_complex(x):
        raise TypeError("sign takes real numbers; use x / abs(x) for complex ones")
    return as_tensor(np.sign(x.data))


add = _binary("add", "", lambda g, a, b: g, lambda g, a, b: g, fresh=False)
subtract = _binary("subtract", "", lambda g, a, b: g, lambda g, a, b: -g)
multiply = _binary(
    "multiply", {"a": "b", "b": "a"}, lambda g, a, b: g * _bar(b), lambda g, a, b: g * _bar(a)
)
divide = _binary(
    "divide",
    {"a": "b", "b": "a b"},
    lambda g, a, b: g / _bar(b),
    lambda g, a, b: -g * conj(a / b / b),
)
power = _binary("power", "a b", _base_rule, _exponent_rule)
maximum = _binary("maximum", "a b", _share, lambda g, a, b: _share(g, b, a))
minimum = _binary("minimum", "a b", lambda g, a, b: _share(g, b, a), _share)

negative = _unary("negative", "", lambda g, _: -g)
reciprocal = _unary("reciprocal", "result", lambda g, y: -g * conj(y * y), lambda x: 1 / x)
square = _unary("square", "x", lambda g, x: g * conj(2 * x))
sqrt = _unary("sqrt", "result", lambda g, y: g / conj(2 * y))
exp = _unary("exp", "result", lambda g, y: g * conj(y))
expm1 = _unary("expm1", "x", lambda g, x: g * conj(exp(x)))
log = _unary("log", "x", lambda g, x: g / conj(x))
log1p = _unary("log1p", "x", lambda g, x: g / conj(1 + x))
sin = _unary("sin", "x", lambda g, x: g * conj(cos(x)))
cos: Unary = _unary("cos", "x", lambda g, x: -g * conj(sin(x)))
tanh = _unary("tanh", "result", lambda g, y: g * conj(1 - y * y))
tan = _unary("tan", "result", lambda g, y: g * conj(1 + y * y))
arctan = _unary("arctan", "x", lambda g, x: g / conj(1 + x * x))
sinh = _unary("sinh", "x", lambda g, x: g * conj(cosh(x)))
cosh: Unary = _unary("cosh", "x", lambda g, x: g * conj(sinh(x)))
abs = _unary("abs", "x", _abs_rule)
sigmoid = _unary("sigmoid", "result", lambda g, y: g * y * (1 - y), _sigmoid)
relu = _unary("relu", "result", lambda g, y: where(y <= 0, 0, g), lambda x: np.maximum(x, 0))

_conj = _unary("conj", "", lambda g, _: conj(g))
_real = _unary("real", "", lambda g, _: g)
_imag = _unary("imag", "", lambda g, _: g * 1j)
_copy = _unary("copy", "", lambda g, _: g, lambda x: x.copy(order="C"))


def conj(x: Any) -> Tensor:
    """Return the complex conjugate; a real Tensor is returned as it is."""
    tensor = as_tensor(x)
    return _conj(tensor) if _is_complex(tensor) else tensor


def real(x: Any) -> Tensor:
    """Return the real part; a real Tensor is returned as it is."""
    tensor = as_tensor(x)
    return _real(tensor) if _is_complex(tensor) else tensor


def imag(x: Any) -> Tensor:
    """Return the imaginary part."""
    tensor = as_tensor(x)
    return _imag(tensor if _is_complex(tensor) else tensor.detach())


def copy(x: Any) -> Tensor:
    """Return a C-contiguous copy through which gradients still flow."""
    return _copy(as_tensor(x))


# The walk casts the gradient back.
_astype = define("astype", lambda x, *, dtype: x.astype(dtype), lambda grad, _: grad, fresh=True)


def astype(x: Any, dtype: Any) -> Tensor:
    """Return `x` in another type, or `x` itself. A real type takes the real part."""
    tensor = as_tensor(x)
    if tensor.dtype == dtype:
        return tensor
    return _astype(tensor if np.dtype(dtype).kind in "cb" else real(tensor), dtype=dtype)


transfer = define(
    "transfer",
    lambda x, *, source, target: moved(x, target),
    lambda grad, call: grad.to(call.options["source"]),
    fresh=True,
)


def _choose(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, a, b)


def _where_rule(grad: Tensor, call: Call) -> tuple[Any, ...]:
    condition, (_, a, b) = call.inputs[0], call.needs
    return None, where(condition, grad, 0) if a else None, where(condition, 0, grad) if b else None


_where = define("where", _choose, _where_rule, "condition", broadcasts=True, fresh=True)


def where(condition: Any, a: Any, b: Any) -> Tensor:
    """Take each element from `a` where `condition` holds, and from `b` elsewhere.

    >>> where([True, False], Tensor([1.0, 2.0]), 0)
    Tensor([1., 0.])
    """
    return _where(condition, a, b)


def clip(x: Any, min: Any = None, max: Any = None) -> Tensor:
    """Limit the values to a range. A value on a limit keeps its gradient."""
    result = as_tensor(x)
    if min is not None:
        result = where(result < min, min, result)
    return result if max is None else where(result > max, max, result)


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Tensor:
    """Return `x` where it is positive, and `x * negative_slope` elsewhere."""
    tensor = as_tensor(x)
    return where(tensor > 0, tensor, tensor * negative_slope)
