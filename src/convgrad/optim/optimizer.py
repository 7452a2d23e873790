"""What all optimisers share: parameter groups, checked options, state and the walk over memory."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from convgrad.autograd import Tensor
from convgrad.autograd.devices import moved
from convgrad.autograd.memory import writes
from convgrad.geometry import Array

Options = Mapping[str, Any]
Params = Iterable[Tensor] | Iterable[Mapping[str, Any]]

# A rule makes several passes. On blocks of this size only the first pass leaves the cache.
_BLOCK_BYTES = 1 << 16


class Optimizer(ABC):
    """The base of the optimisers. `param_groups` holds their options, which may change at any time.

    >>> from convgrad.autograd import Parameter
    >>> from convgrad.optim import SGD
    >>> weight, bias = Parameter([1.0]), Parameter([0.0])
    >>> optimizer = SGD([{"params": [weight]}, {"params": [bias], "lr": 0.5}], lr=0.25)
    >>> for group in optimizer.param_groups:
    ...     group["lr"] /= 2
    >>> [group["lr"] for group in optimizer.param_groups]
    [0.125, 0.25]
    """

    def __init__(self, params: Params, **defaults: Any) -> None:
        self.defaults = defaults
        self.defaults = self._checked(defaults)
        self.param_groups: list[dict[str, Any]] = []
        self._state: dict[int, dict[str, Any]] = {}  # By a parameter's position in the groups.
        entries = _listed(params)
        if not entries:
            raise ValueError("params is empty; an iterator over parameters can be used only once")
        for group in entries if isinstance(entries[0], Mapping) else [{"params": entries}]:
            self.add_param_group(group)

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Also optimise `group["params"]`. The group's other keys override the options."""
        if not isinstance(group, Mapping) or "params" not in group:
            raise TypeError('a parameter group must be a dict with the key "params"')
        unknown = sorted(group.keys() - self.defaults.keys() - {"params"})
        if unknown:
            raise ValueError(
                f"{type(self).__name__} has no option {unknown[0]!r}; it has {list(self.defaults)}"
            )
        params = group["params"]
        params = [params] if isinstance(params, Tensor) else _listed(params)
        seen = {id(parameter) for parameter in self._parameters()}
        for parameter in params:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"params must hold Tensors, but one is {type(parameter).__name__}")
            if not parameter.is_leaf:
                raise ValueError("params must be leaves, but one was computed from other Tensors")
            if id(parameter) in seen:
                raise ValueError(f"a parameter of shape {parameter.shape} is given more than once")
            seen.add(id(parameter))
        self.param_groups.append({"params": params, **self._checked({**self.defaults, **group})})

    def zero_grad(self) -> None:
        """Set every parameter's gradient to None."""
        for parameter in self._parameters():
            parameter.zero_grad()

    def step(self) -> None:
        """Update, in place, every parameter that has a gradient."""
        checked = [self._checked(group) for group in self.param_groups]  # Before anything changes.
        for position, (parameter, options) in enumerate(self._paired(checked)):
            if parameter.grad is None:
                continue
            buffers = self._buffers(options)
            state: dict[str, Any] = {"step": 0}
            if buffers:
                state = self._state.setdefault(position, state)
            for name, start in buffers.items():
                if name not in state:
                    state[name] = _filled(parameter.data, start)
                state[name] = moved(state[name], parameter.device)  # It follows the parameter.
            state["step"] += 1
            arrays = [parameter.grad.data, parameter.data, *(state[name] for name in buffers)]
            writes.note(parameter.data)  # Graphs that saved the old values must now refuse to run.
            for grad, weight, *blocks in _blocks(arrays):
                named = dict(zip(buffers, blocks, strict=True))
                self._update(weight, grad, named, options, state["step"])

    def state_dict(self) -> dict[str, Any]:
        """A copy of the options and state, in which positions stand for the parameters."""
        groups, start = [], 0
        for group in self.param_groups:
            stop = start + len(group["params"])
            groups.append({**self._checked(group), "params": list(range(start, stop))})
            start = stop
        state = {
            position: {k: v if k == "step" else moved(v, "cpu").copy() for k, v in entry.items()}
            for position, entry in self._state.items()
        }
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on the result of `state_dict`. If it does not fit, raise and change nothing."""
        groups = state_dict["param_groups"]
        saved, own = ([len(g["params"]) for g in side] for side in (groups, self.param_groups))
        if saved != own:
            raise ValueError(f"the saved groups have {saved} parameters, but these have {own}")
        for group in groups:
            missing = sorted(self.defaults.keys() - group.keys())
            if missing:
                raise ValueError(
                    f"the saved options lack {missing}, which {type(self).__name__} has"
                )
        checked = [self._checked(group) for group in groups]
        parameters = dict(enumerate(self._parameters()))
        state = {}
        for position, entry in state_dict["state"].items():
            if position not in parameters:
                raise ValueError(f"there is state for parameter {position} of {len(parameters)}")
            state[position] = _copied(entry, parameters[position], position)
        self._state = state
        for group, options in zip(self.param_groups, checked, strict=True):
            group.update(options)

    @abstractmethod
    def _buffers(self, options: Options) -> Mapping[str, float]:
        """The names and starting values of the arrays kept for each parameter."""

    @abstractmethod
    def _update(
        self, weight: Array, grad: Array, buffers: Mapping[str, Array], options: Options, step: int
    ) -> None:
        """Apply the rule, in place, to one block of real numbers. `step` counts from 1."""

    def _checked(self, options: Options) -> dict[str, Any]:
        return {name: _option(name, options[name]) for name in self.defaults}

    def _parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self.param_groups for parameter in group["params"])

    def _paired(self, checked: Sequence[Options]) -> Iterator[tuple[Tensor, Options]]:
        for group, options in zip(self.param_groups, checked, strict=True):
            yield from ((parameter, options) for parameter in group["params"])


def _listed(params: Any) -> list[Any]:
    if isinstance(params, Tensor | set | Mapping) or not isinstance(params, Iterable):
        raise TypeError(
            "params must be a sequence of Tensors, such as model.parameters(), "
            f"but is {type(params).__name__}"
        )
    return list(params)


def _option(name: str, value: Any) -> Any:
    """An option as a Python value: a NumPy float64 would promote float32 arithmetic."""
    if name in ("nesterov", "amsgrad", "centered", "decoupled_weight_decay"):
        return bool(value)
    if name == "betas":
        if np.shape(value) != (2,):
            raise ValueError(f"betas must be a pair of numbers, but is {value!r}")
        return tuple(_number("each of betas", beta, below=1) for beta in value)
    return _number(name, value, below=1 if name == "alpha" else math.inf)


def _number(name: str, value: Any, below: float) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, but is {value!r}")
    if not 0 <= float(value) < below:
        raise ValueError(f"{name} must be at least 0 and below {below}, but is {value}")
    return float(value)


def _filled(like: Array, value: float) -> Array:
    return np.full_like(like, complex(value, value) if like.dtype.kind == "c" else value)


def _copied(entry: Mapping[str, Any], parameter: Tensor, position: int) -> dict[str, Any]:
    step = entry.get("step")
    if not isinstance(step, int | np.integer) or step < 0:
        raise ValueError(f"the saved step of parameter {position} must be a count, but is {step!r}")
    state: dict[str, Any] = {"step": int(step)}
    for name in entry.keys() - {"step"}:
        state[name] = np.array(entry[name], parameter.dtype)
        if state[name].shape != parameter.shape:
            raise ValueError(
                f"the saved {name} of parameter {position} has shape {state[name].shape}, "
                f"but the parameter has shape {parameter.shape}"
            )
    return state


def _blocks(arrays: Sequence[Array]) -> Iterator[Sequence[Array]]:
    """Matching pieces of equally shaped arrays. All but the first array's may be written to."""
    if arrays[1].dtype.kind == "c":  # A complex weight is two real ones, as in PyTorch.
        yield from _blocks([array.real for array in arrays])
        yield from _blocks([array.imag for array in arrays])
    elif arrays[1].device != "cpu":
        yield arrays
    elif arrays[1].nbytes <= _BLOCK_BYTES:
        yield [np.atleast_1d(array) for array in arrays]
    else:
        access: Any = [["readonly"]] + [["readwrite"]] * (len(arrays) - 1)
        size = _BLOCK_BYTES // arrays[1].itemsize
        with np.nditer(arrays, ["external_loop", "buffered"], access, buffersize=size) as blocks:
            yield from blocks
