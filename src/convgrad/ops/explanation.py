"""`explain`: what a convolution would run, and why."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Protocol, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from convgrad import geometry
from convgrad.geometry import Convolution, Ints, Modes, Padding, Shape


class Choice(Protocol):
    """What the back end chose for one pass."""

    @property
    def algorithm(self) -> str: ...

    @property
    def scratch_bytes(self) -> int: ...

    @property
    def declined(self) -> Mapping[str, str]:
        """Why each of the other algorithms was not chosen."""

    @property
    def program(self) -> str:
        """The buffers and stages, for people to read. Empty on a GPU."""


@dataclass(frozen=True, repr=False)
class Explanation:
    """The plans of a convolution's passes. Print it for a summary."""

    convolution: Convolution
    dtype: np.dtype[Any]
    forward: Choice
    grad_input: Choice
    grad_weight: Choice
    backward: Choice | None = None
    """Both gradients in one call of `conv_backward`. None on a GPU, where it runs the two above."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.convolution.output_shape

    def __repr__(self) -> str:
        lines = [f"{self.convolution}, {self.dtype}", f"output shape {self.output_shape}"]
        for name in ("forward", "grad_input", "grad_weight", "backward"):
            if (choice := getattr(self, name)) is None:
                continue
            lines.append(f"{name}: {choice.algorithm}, {choice.scratch_bytes:,} bytes of scratch")
            lines += [f"  | {line}" for line in choice.program.splitlines()]
            lines += [f"  not {other}: {reason}" for other, reason in choice.declined.items()]
        return "\n".join(lines)


def explain(
    input_shape: Shape,
    weight_shape: Shape,
    dtype: DTypeLike = "float32",
    *,
    device: str = "cpu",
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    input_dilation: Ints = 1,
    padding_mode: Modes = "zeros",
    groups: SupportsIndex = 1,
    layout: str | None = None,
    weight_layout: str | None = None,
    algorithm: str = "auto",
) -> Explanation:
    """Say which algorithm each pass of a convolution would use, without running it.

    >>> plan = explain((8, 3, 32, 32), (16, 3, 3, 3), stride=2, padding="same")
    >>> plan.output_shape
    (8, 16, 16, 16)

    `forward`, `grad_input`, `grad_weight` and `backward` each have `algorithm`, `scratch_bytes`,
    `program`, and `declined`, which says why the other algorithms were not chosen. The options are
    `conv`'s.
    With `device="cuda"` the plans are those for a GPU, whether or not there is one.
    """
    if not isinstance(device, str):
        raise TypeError(f"device must be the string 'cpu' or 'cuda', not {device!r}")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device.lower()):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    given = locals()
    options: Any = {name: given[name] for name in geometry.Options.__annotations__}
    conv = geometry.describe(input_shape, weight_shape, **options)
    result_type = _result_type(dtype)
    request = geometry.parse_algorithm(algorithm)
    if device.lower() == "cpu":
        from convgrad import cpu

        return Explanation(conv, result_type, *cpu.explain(conv, result_type, request))
    if find_spec("torch") is None:
        raise ValueError(f"device {device!r} needs PyTorch: pip install 'convgrad[gpu]'")
    from convgrad import gpu

    return Explanation(conv, result_type, *gpu.explain(conv, result_type.itemsize, request))


def _result_type(dtype: DTypeLike) -> np.dtype[Any]:
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    # Short codes keep their case, since "f" and "F" are different types.
    name = dtype.lower() if isinstance(dtype, str) and len(dtype) > 3 else dtype
    try:
        parsed = np.dtype(name)
    except TypeError:
        hint = "; NumPy knows it once ml_dtypes is imported" if name == "bfloat16" else ""
        raise TypeError(f"dtype must be a NumPy type like 'float32', not {dtype!r}{hint}") from None
    return geometry.result_type(dtype=parsed)
