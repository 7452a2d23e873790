"""NumPy's own functions, called on Tensors."""

from typing import Any

import numpy as np

from convgrad.autograd.memory import writes
from convgrad.autograd.mode import is_grad_enabled
from convgrad.autograd.tensor import FUNCTIONS, Tensor, unwrapped

_WRITERS = frozenset({"copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"})


def from_numpy(function: Any, name: str, args: Any, options: dict[str, Any]) -> Any:
    """Serve a NumPy function: ours of that name, or else NumPy's if no gradient is lost."""
    name = {"absolute": "abs", "conjugate": "conj"}.get(name, name)
    if name in FUNCTIONS and "out" not in options:
        return FUNCTIONS[name](*args, **options)
    tensors: list[Tensor] = []
    written: list[Tensor] = []
    writing = name in _WRITERS or name.endswith(".at")
    unwrapped(args[:1] if writing else options.get("out"), written)
    if written:
        raise TypeError(f"numpy's {name} cannot write into a Tensor; assign to it instead")
    args, options = unwrapped(args, tensors), {k: unwrapped(v, tensors) for k, v in options.items()}
    tracked = is_grad_enabled() and any(t.requires_grad for t in tensors) and "_like" not in name
    if tracked and (writing or options.get("out") is not None):
        raise TypeError(f"numpy's {name} into an array would lose gradients; pass tensor.data")
    targets = args[0] if writing and args else options.get("out")
    for target in targets if isinstance(targets, tuple) else [targets]:
        if isinstance(target, np.ndarray):
            writes.note_span(target)
    result = function(*args, **options)
    parts = result if isinstance(result, list | tuple) else [result]
    if tracked and any(_kind(part) in "fcV" for part in parts):  # bfloat16 is of kind V.
        raise TypeError(f"numpy's {name} has no gradient rule; pass tensor.data to go without")
    return result


def _kind(value: Any) -> str:
    return str((value if hasattr(value, "dtype") else np.asarray(value)).dtype.kind)
