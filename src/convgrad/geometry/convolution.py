"""The frozen description that a convolution and its gradients share."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from convgrad.geometry.layout import Axes, declared_order
from convgrad.geometry.window import Window


@dataclass(frozen=True)
class Convolution:
    """A convolution with every option resolved. `describe` builds and checks one.

    `x.transpose(data_axes)` is (N, C, *space), for the output too, and
    `weight.transpose(weight_axes)` is (O, I, *space). Both follow the order of `windows`.
    """

    batch: int
    in_channels: int
    out_channels: int
    groups: int
    windows: tuple[Window, ...]
    data_axes: Axes
    weight_axes: Axes
    # The shapes in their declared layouts.
    input_shape: tuple[int, ...] = field(init=False, compare=False, repr=False)
    weight_shape: tuple[int, ...] = field(init=False, compare=False, repr=False)
    output_shape: tuple[int, ...] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        x, y = [self.batch, self.in_channels], [self.batch, self.out_channels]
        weight = [self.out_channels, self.in_channels // self.groups]
        for window in self.windows:
            x.append(window.size)
            y.append(window.output_size)
            weight.append(window.kernel)
        object.__setattr__(self, "input_shape", declared_order(x, self.data_axes))
        object.__setattr__(self, "weight_shape", declared_order(weight, self.weight_axes))
        object.__setattr__(self, "output_shape", declared_order(y, self.data_axes))

    def __str__(self) -> str:
        windows = self.windows
        parts = [
            f"batch {self.batch}",
            f"channels {self.in_channels}->{self.out_channels}",
            f"size {_crossed(window.size for window in windows)}",
            f"kernel {_crossed(window.kernel for window in windows)}",
        ]
        for name in ("stride", "dilation", "input_dilation"):
            steps = [getattr(window, name) for window in windows]
            if any(step != 1 for step in steps):
                parts.append(f"{name} {_crossed(steps)}")
        if any(window.before or window.after for window in windows):
            parts.append(f"padding {_crossed(f'({w.before},{w.after})' for w in windows)}")
        if any(window.mode != "zeros" for window in windows):
            parts.append("/".join(window.mode for window in windows))
        if self.groups != 1:
            parts.append(f"groups {self.groups}")
        if self.data_axes[1] == len(windows) + 1:
            parts.append("channels last")
        return ", ".join(parts)


def _crossed(values: Iterable[object]) -> str:
    return "x".join(map(str, values))
