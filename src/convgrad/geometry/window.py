"""How a kernel slides along one axis."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MODES = ("zeros", "circular", "reflect", "symmetric", "replicate")
NUMPY_MODES: dict[str, Any] = {
    "circular": "wrap",
    "reflect": "reflect",
    "symmetric": "symmetric",
    "replicate": "edge",
}
"""What `numpy.pad` calls the modes that copy cells."""


def spread(cells: int, dilation: int) -> int:
    """Return the length that `cells` cells cover when they stand `dilation` apart."""
    return (cells - 1) * dilation + 1 if cells else 0


class Copy(NamedTuple):
    """`length` places that show the input's cells from `first` on, `step` (1, 0 or -1) apart."""

    first: int
    length: int
    step: int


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
    extent: int = field(init=False, compare=False, repr=False)
    """The length that the dilated kernel covers."""
    dilated_size: int = field(init=False, compare=False, repr=False)
    """The input's length once zeros stand between its cells."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "extent", spread(self.kernel, self.dilation))
        object.__setattr__(self, "dilated_size", spread(self.size, self.input_dilation))
        # Without padding the mode has no effect, and equal problems should compare equal.
        if self.before <= 0 and self.after <= 0:
            object.__setattr__(self, "mode", "zeros")

    @property
    def padded_size(self) -> int:
        """The input's length after dilation, padding and cropping."""
        return self.dilated_size + self.before + self.after

    @property
    def output_size(self) -> int:
        """The number of places where the kernel fits."""
        return (self.padded_size - self.extent) // self.stride + 1

    @property
    def fits(self) -> bool:
        """Whether the kernel fits. An empty input may have an output whose length is exactly 0."""
        return self.output_size > 0 or self.size == self.output_size == 0 <= self.padded_size

    def span(self, outputs: range) -> range:
        """The places that a run of outputs reads. They are negative in the padding before."""
        start = outputs.start * self.stride - self.before
        return range(start, start + (len(outputs) - 1) * self.stride + self.extent)

    def copies(self, places: range) -> Iterator[Copy]:
        """Split places into stretches that each show a slice of the input."""
        place, size = places.start, self.size
        period = {"reflect": 2 * size - 2, "symmetric": 2 * size}.get(self.mode, size)
        while place < places.stop:
            if size == 1 or (self.mode == "replicate" and place >= size):
                copy = Copy(size - 1, places.stop - place, 0)
            elif self.mode == "replicate" and place < 0:
                copy = Copy(0, -place, 0)
            elif (phase := place % period) < size:
                copy = Copy(phase, size - phase, 1)
            else:
                copy = Copy(period - phase - (self.mode == "symmetric"), period - phase, -1)
            yield copy._replace(length=min(copy.length, places.stop - place))
            place += copy.length
