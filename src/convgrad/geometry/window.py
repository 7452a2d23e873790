"""How a kernel slides along one axis."""

from dataclasses import dataclass

MODES = ("zeros", "circular", "reflect", "symmetric", "replicate")


def spread(cells: int, dilation: int) -> int:
    """Return the length that `cells` cells cover when they stand `dilation` apart."""
    return (cells - 1) * dilation + 1 if cells else 0


@dataclass(frozen=True)
class Window:
    """One spatial axis of a convolution.

    The input is dilated, then padded, then cropped where `before` or `after` is negative.
    Output `o` and tap `k` read input cell `(o*stride + k*dilation - before) / input_dilation`
    if that is a whole number inside the input; `mode` says what lies outside.
    """

    size: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    input_dilation: int = 1
    before: int = 0
    after: int = 0
    mode: str = "zeros"

    def __post_init__(self) -> None:
        # Without padding the mode has no effect, and equal problems should compare equal.
        if self.before <= 0 and self.after <= 0:
            object.__setattr__(self, "mode", "zeros")

    @property
    def extent(self) -> int:
        """The length that the dilated kernel covers."""
        return spread(self.kernel, self.dilation)

    @property
    def dilated_size(self) -> int:
        """The input's length once zeros stand between its cells."""
        return spread(self.size, self.input_dilation)

    @property
    def padded_size(self) -> int:
        """The input's length after dilation, padding and cropping."""
        return self.dilated_size + self.before + self.after

    @property
    def output_size(self) -> int:
        """The number of places where the kernel fits."""
        return (self.padded_size - self.extent) // self.stride + 1
