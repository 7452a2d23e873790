"""The table of operations and their rules, and the recording of calls."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from convgrad.autograd.devices import moved
from convgrad.autograd.memory import recorded_writes, tick, writes
from convgrad.autograd.mode import recording
from convgrad.autograd.residence import shared_device
from convgrad.autograd.tensor import Hook, Tensor, as_array, wrap

Rule = Callable[[Tensor, "Call"], Any]
R = TypeVar("R", bound=Rule)

RULES: dict[str, "Operation"] = {}
"""Every operation that has a rule, under its module's name and its own."""

# Python numbers stay as they are, so that they do not widen float32.
_SCALARS = frozenset({int, float, bool, complex, type(None)})


def _copied(items: list[Any]) -> list[Any]:
    return [_copied(item) if type(item) is list else item for item in items]


class Call:
    """One recorded call, as its rule sees it.

    Attributes:
        needs: For each input, whether its gradient is wanted.
        inputs: The saved inputs, as Tensors or Python numbers; None where one was not saved.
        shapes: The shape of each input, saved or not.
        options: The keyword arguments of the call.
        extras: As Tensors, the arrays that the forward function returned after its result.
    """

    __slots__ = (
        *("extras", "inputs", "needs", "options", "shapes"),
        *("_dtype", "_dtypes", "_freed", "_hooks", "_operation", "_parents", "_result", "_time"),
    )

    def __init__(
        self,
        operation: "Operation",
        inputs: tuple[Any, ...],
        arrays: list[Any],
        options: dict[str, Any],
        result: Any,
        extras: tuple[Tensor, ...],
    ) -> None:
        parents: list[Call | Tensor | None] = []
        for value in inputs:
            tracked = isinstance(value, Tensor) and value._requires_grad
            parents.append((value._call or value) if tracked else None)
        self._parents = parents
        self.needs = needs = tuple([parent is not None for parent in parents])
        kept, keeps_result = operation._saved(needs)
        self.inputs: list[Any] = [None] * len(inputs)
        for i in kept:
            as_given = isinstance(inputs[i], Tensor) or type(inputs[i]) in _SCALARS
            self.inputs[i] = inputs[i] if as_given else wrap(arrays[i])
        self.shapes: list[tuple[int, ...]] = [getattr(array, "shape", ()) for array in arrays]
        self._dtypes = [getattr(array, "dtype", None) for array in arrays]
        self._dtype = result.dtype
        # The array and not its Tensor, which would make a cycle and delay freeing.
        self._result = result if keeps_result else None
        self._operation, self.options, self.extras = operation, options, extras
        self._hooks: list[Hook] | None = None
        self._freed = False
        self._time = tick()

    def __repr__(self) -> str:
        return f"<call of {self._operation._name}>"

    @property
    def result(self) -> Tensor:
        """The call's result, if the rule asked to save it."""
        if self._result is None:
            raise RuntimeError(f"the rule of {self._operation._name} reads 'result' but omits it")
        return wrap(self._result, self)

    def _check(self) -> None:
        """Raise unless the rule can run and would see the values of the forward call."""
        name = self._operation._name
        if self._operation._rule is None:
            raise NotImplementedError(f"{name} has no gradient rule; add one with @{name}.rule()")
        if self._freed:
            raise RuntimeError(
                f"the graph through {name} was freed by an earlier backward pass; "
                "pass retain_graph=True to that pass to use the graph again"
            )
        saved = [value._data for value in (*self.inputs, *self.extras) if isinstance(value, Tensor)]
        saved += [value for value in self.options.values() if isinstance(value, np.ndarray)]
        for array in (*saved, self._result):
            if array is not None and writes.since(array, self._time):
                raise RuntimeError(
                    f"a value of shape {array.shape} that {name} saved for its gradient has "
                    "since been changed in place; change a copy, or differentiate first"
                )

    def _free(self) -> None:
        self.inputs, self.extras, self.options, self._result = [], (), {}, None
        self._freed = True


class Operation:
    """A function of arrays that takes Tensors and records its calls. See `operation`."""

    def __init__(self, forward: Callable[..., Any], name: str | None = None) -> None:
        functools.update_wrapper(self, forward, updated=())
        self._forward = forward
        self._name = name or getattr(forward, "__name__", repr(forward)).lstrip("_")
        self._rule: Rule | None = None
        self._reads: dict[int | None, set[int]] | None = None
        self._plans: dict[tuple[bool, ...], tuple[list[int], bool]] = {}
        self._broadcasts = self._fresh = False

    def __repr__(self) -> str:
        return f"<operation {self._name}>"

    def __call__(self, /, *inputs: Any, **options: Any) -> Any:
        """Run the forward function on the inputs' arrays, and record the call if need be."""
        arrays, tracked, remote = [], False, False
        for value in inputs:
            if isinstance(value, Tensor):
                arrays.append(value._data)
                remote = remote or type(value._data) is not np.ndarray
                tracked = tracked or value._requires_grad
                if recorded_writes and recording.get():
                    value._check_history(self._name)
            else:
                arrays.append(value if type(value) in _SCALARS else as_array(value))
        if remote:
            arrays = self._together(inputs, arrays)
        for key, value in options.items():
            if isinstance(value, Tensor):
                raise TypeError(f"{self._name} takes Tensors by position, but got one as {key}=")
            if type(value) is list:  # The caller may change it before the rule reads it.
                options[key] = _copied(value)
        result = self._forward(*arrays, **options)
        extras: tuple[Tensor, ...] = ()
        if several := type(result) is tuple:
            result, extras = result[0], tuple([wrap(as_array(extra)) for extra in result[1:]])
        if type(result) is not np.ndarray:
            result = as_array(result)
        call = None
        if tracked and recording.get() and result.dtype.kind not in "biu":
            call = Call(self, inputs, arrays, options, result, extras)
        return (wrap(result, call), *extras) if several else wrap(result, call)

    def _together(self, inputs: tuple[Any, ...], arrays: list[Any]) -> list[Any]:
        """Bring plain arrays and constant scalars to the GPU that the other inputs must be on."""
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        fixed = [t._data for t in tensors if t.ndim or t._requires_grad or t.device != "cpu"]
        device = shared_device(self._name, fixed)
        return [array if type(array) in _SCALARS else moved(array, device) for array in arrays]

    def rule(
        self,
        *,
        saves: str | Mapping[str, str] | None = None,
        broadcasts: bool = False,
        fresh: bool = False,
    ) -> Callable[[R], R]:
        """Return a decorator that enters `rule(grad, call)` in the table for this operation.

        The rule gets the result's gradient and the `Call`. It returns a tuple of one gradient for
        each input (or just the gradient, for a single input), with None for zero or unwanted ones.
        It must not change `grad`. A rule written in Tensor operations has derivatives of every
        order; it may return plain arrays while `is_grad_enabled()` is false.

        Args:
            saves: What the rule reads, as the forward function's parameter names and "result",
                separated by spaces. A mapping says it for each input's gradient, as in
                `{"x": "weight", "weight": "x"}`. By default everything is saved.
            broadcasts: Sum each gradient over the axes along which its input was broadcast.
            fresh: Promise that the gradients overlap neither each other nor any array but
                `grad`, so that they can be kept and added to without a copy.
        """
        reads = None if saves is None else self._positions(saves)

        def enter(rule: R) -> R:
            self._rule, self._reads, self._broadcasts, self._fresh = rule, reads, broadcasts, fresh
            self._plans.clear()
            RULES[f"{rule.__module__}.{self._name}"] = self
            return rule

        return enter

    def _positions(self, saves: str | Mapping[str, str]) -> dict[int | None, set[int]]:
        """Turn names into positions. The result is -1, and the key None means any input."""
        parameters = inspect.signature(self._forward).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]

        def position(name: str) -> int:
            if name != "result" and name not in names:
                raise ValueError(
                    f"saves names {name!r}, but the inputs of {self._name} are {names}"
                )
            return -1 if name == "result" else names.index(name)

        if isinstance(saves, str):
            return {None: set(map(position, saves.split()))}
        return {position(key): set(map(position, read.split())) for key, read in saves.items()}

    def _saved(self, needs: tuple[bool, ...]) -> tuple[list[int], bool]:
        """Return which inputs to save for these gradients, and whether to save the result."""
        if needs not in self._plans:
            read = set(range(-1, len(needs)))
            if self._reads is not None:
                keys = [None, *(i for i, need in enumerate(needs) if need)]
                read &= {i for key in keys for i in self._reads.get(key, ())}
            self._plans[needs] = sorted(read - {-1}), -1 in read
        return self._plans[needs]


def operation(forward: Callable[..., Any]) -> Operation:
    """Make a function of arrays into an operation on Tensors, ready to be given a rule.

    >>> @operation
    ... def cube(x, *, scale=1.0):
    ...     return scale * x**3
    >>> @cube.rule(saves="x")
    ... def cube_rule(grad, call):
    ...     (x,) = call.inputs
    ...     return grad * 3 * call.options.get("scale", 1.0) * x**2
    >>> x = Tensor(2.0, requires_grad=True)
    >>> cube(x, scale=0.5).backward()
    >>> x.grad
    Tensor(6.)

    Positional arguments are the inputs: Tensors and lists arrive as arrays, while Python numbers
    and None arrive unchanged. Keyword arguments are options, which have no gradient. If the
    function returns a tuple, so does the operation: the first item is the result, and the rest
    are constants that the rule finds in `call.extras`.
    """
    return Operation(forward)


def define(
    name: str, forward: Callable[..., Any], rule: Rule, saves: Any = "", **flags: bool
) -> Callable[..., Tensor]:
    """Make an operation and give it its rule. The rest is as for `Operation.rule`."""
    defined = Operation(forward, name)
    defined.rule(saves=saves, **flags)(rule)
    return defined
