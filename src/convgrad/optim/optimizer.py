"""What all optimisers share: parameter groups, checked options, state and the walk over memory."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from convgrad.autograd import Tensor
from convgrad.autograd.devices import moved
from convgrad.autograd.memory import writes
from convgrad.autograd.precision import is_narrow, refined, wide
from convgrad.geometry import Array
from convgrad.process import completely, uninterrupted

Options = Mapping[str, Any]
Params = Iterable[Tensor] | Iterable[Mapping[str, Any]]

# A rule makes several passes. On blocks of this size only the first pass leaves the cache.
_BLOCK_BYTES = 1 << 16

# The buffer that holds a 16-bit weight in float32, so that small steps add up.
_UNROUNDED = "unrounded_weight"

_FLAGS = "nesterov", "amsgrad", "centered", "decoupled_weight_decay"
_AMOUNTS = (
    *("lr", "lr_decay", "weight_decay", "momentum", "dampening"),
    *("eps", "initial_accumulator_value"),
)
# Subclasses written for release 0.1 define and call the methods under these names.
_FORMER_NAMES = {"buffers": "_buffers", "update": "_update", "check_options": "_checked"}


class Optimizer:
    """The base of the optimisers. `param_groups` holds their options, which may change at any time.

    >>> from convgrad.autograd import Parameter
    >>> from convgrad.optim import SGD
    >>> weight, bias = Parameter([1.0]), Parameter([0.0])
    >>> optimizer = SGD([{"params": [weight]}, {"params": [bias], "lr": 0.5}], lr=0.25)
    >>> for group in optimizer.param_groups:
    ...     group["lr"] /= 2
    >>> [group["lr"] for group in optimizer.param_groups]
    [0.125, 0.25]

    A subclass passes its options to this constructor and defines `update`, and if need be
    `buffers` and `check_options`.
    """

    elementwise: bool = False
    """Whether `update` treats each element alone, so that it can be given real, cached pieces."""
    _counts_without_buffers = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        own = dict(vars(cls))
        if "update" in own and "elementwise" not in own:
            cls.elementwise = False  # The base's promise was for the base's rule.
        elif "_update" in own and "elementwise" not in own:
            cls.elementwise = True
        for name, former in _FORMER_NAMES.items():
            if (name in own) != (former in own):
                setattr(cls, former if name in own else name, own.get(name) or own[former])

    def __init__(self, params: Params, **defaults: Any) -> None:
        self.defaults = defaults
        self.defaults = self.check_options(defaults)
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
        unknown = sorted(group.keys() - self.defaults.keys() - {"params", "initial_lr"})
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
        self.param_groups.append({"params": params, **self._kept({**self.defaults, **group})})

    def _kept(self, group: Options) -> dict[str, Any]:
        """A group's checked options, and the rate from which a schedule started, if one did."""
        options = self.check_options(group)
        if "initial_lr" in group and "initial_lr" not in options:
            return {**options, "initial_lr": number("initial_lr", group["initial_lr"])}
        return options

    def zero_grad(self) -> None:
        """Set every parameter's gradient to None."""
        for parameter in self._parameters():
            parameter.zero_grad()

    @uninterrupted
    def step(self) -> None:
        """Update, in place, every parameter that has a gradient. Ctrl-C waits for the last."""
        checked = [(group["params"], self.check_options(group)) for group in self.param_groups]
        paired = ((parameter, options) for params, options in checked for parameter in params)
        work = []
        for position, (parameter, options) in enumerate(paired):
            if parameter.grad is not None:
                if not parameter.data.flags.writeable:
                    raise ValueError(f"parameter {position} is read-only, so nothing was updated")
                work.append((position, parameter, parameter.grad.data, options))
        for position, parameter, grad, options in work:  # Only now does anything change.
            writes.note(parameter.data)  # Graphs that saved the old values must now refuse to run.
            self._step_parameter(position, parameter.data, grad, options)

    def _step_parameter(self, position: int, weight: Array, grad: Array, options: Options) -> None:
        starts, narrow = dict(self.buffers(options)), is_narrow(weight.dtype)
        if any(name in ("step", _UNROUNDED) or "/" in name for name in starts):
            raise ValueError(
                f"a buffer cannot be named 'step' or {_UNROUNDED!r}, or hold a slash: {[*starts]}"
            )
        names, counts = list(starts), bool(starts) or self._counts_without_buffers
        if narrow:
            starts[_UNROUNDED] = 0
        state: dict[str, Any] = {"step": 0}
        if starts or counts:
            state = self._state.setdefault(position, state)
        for name, start in starts.items():
            if name not in state:
                paired = self.elementwise and weight.dtype.kind == "c"
                state[name] = np.full_like(wide(weight), complex(start, start) if paired else start)
            state[name] = moved(state[name], weight.device)  # It follows the parameter.
            if state[name].dtype != (dtype := np.float32 if narrow else weight.dtype):
                state[name] = state[name].astype(dtype)
        state["step"] += counts
        arrays = [grad, weight, *(state[name] for name in starts)]
        for slope, values, *kept in _blocks(arrays) if self.elementwise else [arrays]:
            exact = values
            if narrow:
                exact = kept.pop()
                exact[...] = refined(values, exact)  # Others may have changed the weight.
            buffers = dict(zip(names, kept, strict=True))
            self.update(exact, wide(slope), buffers, options, state["step"] or 1)
            if narrow:
                values[...] = exact

    def state_dict(self) -> dict[str, Any]:
        """A copy of the options and state, in which positions stand for the parameters."""
        groups, start = [], 0
        for group in self.param_groups:
            stop = start + len(group["params"])
            groups.append({**self._kept(group), "params": list(range(start, stop))})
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
        checked = [self._kept(group) for group in groups]
        parameters = dict(enumerate(self._parameters()))
        state = {}
        for position, entry in state_dict["state"].items():
            if position not in parameters:
                raise ValueError(f"there is state for parameter {position} of {len(parameters)}")
            state[position] = _copied(entry, parameters[position], position)

        def take() -> None:
            self._state = state
            for group, options in zip(self.param_groups, checked, strict=True):
                group.pop("initial_lr", None)
                group.update(options)

        completely(take)

    def buffers(self, options: Options) -> Mapping[str, float]:
        """The names and starting values of the arrays kept for each parameter; by default none."""
        return {}

    def update(
        self, weight: Array, grad: Array, buffers: Mapping[str, Array], options: Options, step: int
    ) -> None:
        """Change `weight` and `buffers` in place, and leave `grad` alone. `step` counts from 1."""
        raise NotImplementedError(f"{type(self).__name__} does not define update")

    def check_options(self, options: Options) -> dict[str, Any]:
        """Return a group's options as plain Python values, or raise if one is wrong."""
        return {name: _option(name, options[name]) for name in self.defaults}

    _buffers, _checked = buffers, check_options

    def _parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self.param_groups for parameter in group["params"])


def _listed(params: Any) -> list[Any]:
    if isinstance(params, Tensor | set | Mapping) or not isinstance(params, Iterable):
        raise TypeError(
            "params must be a sequence of Tensors, such as model.parameters(), "
            f"but is {type(params).__name__}"
        )
    return list(params)


def _option(name: str, value: Any) -> Any:
    """An option as a Python value: a NumPy float64 would promote float32 arithmetic."""
    if name in _FLAGS:
        return bool(value)
    if name in _AMOUNTS:
        return number(name, value)
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    # A checkpoint gives a tuple back as a list.
    return tuple(_option("", item) for item in value) if isinstance(value, list | tuple) else value


def number(name: str, value: Any, below: float = math.inf) -> float:
    """An option that may not be negative, as a float."""
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, but is {value!r}")
    if not 0 <= float(value) < below:
        raise ValueError(f"{name} must be at least 0 and below {below}, but is {value}")
    return float(value)


def _copied(entry: Mapping[str, Any], parameter: Tensor, position: int) -> dict[str, Any]:
    step = entry.get("step")
    if not isinstance(step, int | np.integer) or step < 0:
        raise ValueError(f"the saved step of parameter {position} must be a count, but is {step!r}")
    state: dict[str, Any] = {"step": int(step)}
    dtype = np.float32 if is_narrow(parameter.dtype) else parameter.dtype
    for name in entry.keys() - {"step"}:
        state[name] = np.array(entry[name], dtype)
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
