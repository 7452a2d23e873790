"""One layer to benchmark, in the terms that every contestant understands."""

import math
from dataclasses import dataclass, replace

import numpy as np

Shape = tuple[int, ...]
PER_AXIS = ("size", "kernel", "stride", "padding", "dilation")


def spell(values: Shape) -> str:
    """
    >>> spell((56, 56))
    '56x56'
    """
    return "x".join(map(str, values))


@dataclass(frozen=True)
class Layer:
    """Channels and `size` describe the layer's own input, also when it is transposed."""

    name: str
    family: str
    dtype: str
    batch: int
    in_channels: int
    out_channels: int
    size: Shape
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    transposed: bool = False

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def output_size(self) -> Shape:
        axes = zip(self.size, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        if self.transposed:
            return tuple((n - 1) * s + d * (k - 1) + 1 - 2 * p for n, k, s, p, d in axes)
        return tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)

    @property
    def plain(self) -> "Layer":
        """This layer, or the convolution that it transposes: both have the same three passes."""
        if not self.transposed:
            return self
        return replace(
            self,
            in_channels=self.out_channels,
            out_channels=self.in_channels,
            size=self.output_size,
            transposed=False,
        )

    @property
    def input_shape(self) -> Shape:
        return (self.batch, self.in_channels, *self.size)

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.out_channels, *self.output_size)

    @property
    def weight_shape(self) -> Shape:
        plain = self.plain
        return (plain.out_channels, plain.in_channels // self.groups, *self.kernel)

    @property
    def step_flops(self) -> int:
        """Operations in three direct passes, whatever the algorithm really spends."""
        positions = self.batch * math.prod(self.plain.output_size)
        return 3 * 2 * positions * math.prod(self.weight_shape)

    @property
    def step_bytes(self) -> int:
        """The least traffic: x and w are read in both directions, the rest touched once."""
        x, w, y = map(math.prod, (self.input_shape, self.weight_shape, self.output_shape))
        return (3 * x + 3 * w + 2 * y) * np.dtype(self.dtype).itemsize

    def flags(self) -> str:
        """The `convgrad bench` flags that time this layer alone."""
        flags = [
            f"--batch {self.batch} --in-channels {self.in_channels}",
            f"--out-channels {self.out_channels} --size {spell(self.size)}",
            f"--kernel {spell(self.kernel)}",
        ]
        for option, default in (("stride", 1), ("padding", 0), ("dilation", 1)):
            values = getattr(self, option)
            if set(values) != {default}:
                flags.append(f"--{option} {spell(values[:1] if len(set(values)) == 1 else values)}")
        if self.groups > 1:
            flags.append(f"--groups {self.groups}")
        if self.dtype != "float32":
            flags.append(f"--dtype {self.dtype}")
        if self.transposed:
            flags.append("--transposed")
        return " ".join(flags)
