"""The rules along one axis: from its options and a length to a checked `Window`."""

from dataclasses import dataclass, replace

from convgrad.geometry.options import AXIS_LIMIT, check_limit
from convgrad.geometry.padding import SAME, AxisPadding, resolve_padding
from convgrad.geometry.window import Window, spread


@dataclass(frozen=True)
class Sliding:
    """The options of one spatial axis, before the input's length settles the padding."""

    letter: str
    kernel: int
    stride: int
    dilation: int
    input_dilation: int
    padding: AxisPadding
    mode: str

    def window(self, size: int) -> Window:
        """Return the window over an input of length `size`."""
        return self._checked(self._unchecked(size))

    def transposed_window(self, outputs: int, extra: int) -> Window:
        """Return a window with `outputs` outputs, over the usual input plus `extra` cells."""
        size = self._usual_size(outputs)
        if outputs and size + extra < 1:
            raise ValueError(
                f"padding {self.padding!r} leaves no output on axis {self.letter}: "
                f"the transposed convolution would have size {size + extra}"
            )
        before, after = self._padding(size)
        window = self._build(size + extra, before, after - extra * self.input_dilation)
        if window.output_size != outputs:
            raise ValueError(
                f"with input_dilation {self.input_dilation} and stride {self.stride}, no "
                f"convolution gives size {outputs} on axis {self.letter}, so it has no transpose"
            )
        return self._checked(window)

    def sized_window(self, outputs: int, size: int) -> Window:
        """Return the window that has `outputs` outputs over an input of length `size`."""
        usual = self._usual_size(outputs)
        window = self._unchecked(size)
        if window.output_size == outputs:
            return self._checked(window)
        # Past the stride, only the sizes that a dilated kernel makes customary are accepted.
        if 0 <= size - usual < self.dilation:
            return self.transposed_window(outputs, size - usual)
        raise ValueError(
            f"output_size {size} does not fit axis {self.letter}: convolving that size gives "
            f"{max(window.output_size, 0)}, but the input has {outputs}; "
            f"without output_size the result has {usual}"
        )

    def _usual_size(self, outputs: int) -> int:
        """Return the length that a transposed convolution has by default."""
        if outputs < 1:
            if self._unchecked(0).output_size:
                raise ValueError(
                    f"the input of conv_transpose is empty on axis {self.letter}, and with "
                    f"padding {self.padding!r} an empty signal's convolution is not"
                )
            return 0
        if self.padding in SAME:
            return (outputs * self.stride - 1) // self.input_dilation + 1
        covered = (outputs - 1) * self.stride + spread(self.kernel, self.dilation)
        # Only the "same" paddings depend on the size, so any size serves here.
        dilated = covered - sum(self._padding(1))
        return -(-(dilated - 1) // self.input_dilation) + 1

    def _padding(self, size: int) -> tuple[int, int]:
        dilated = spread(size, self.input_dilation)
        extent = spread(self.kernel, self.dilation)
        return resolve_padding(self.padding, dilated, extent, self.stride)

    def _unchecked(self, size: int) -> Window:
        return self._build(size, *self._padding(size))

    def _build(self, size: int, before: int, after: int) -> Window:
        steps = (self.stride, self.dilation, self.input_dilation)
        return Window(size, self.kernel, *steps, before, after, self.mode)

    def _checked(self, window: Window) -> Window:
        axis = f"axis {self.letter}"
        if max(window.extent, window.dilated_size, abs(window.padded_size)) > AXIS_LIMIT:
            check_limit(f"the kernel's extent (with dilation) on {axis}", window.extent)
            check_limit(f"the size (with input_dilation) on {axis}", window.dilated_size)
            check_limit(f"the size (with padding) on {axis}", window.padded_size)
        if self.mode != "zeros" and self.input_dilation > 1:
            raise ValueError(
                f"padding_mode {self.mode!r} cannot be combined with input_dilation "
                f"{self.input_dilation} on {axis}; only 'zeros' can"
            )
        if window.fits and not window.output_size:
            return replace(window, mode="zeros")  # No output reads the padding.
        if window.mode != "zeros" and window.size == 0:
            raise ValueError(f"padding_mode {self.mode!r} has nothing to repeat: {axis} is empty")
        if not window.fits:
            raise ValueError(
                f"the kernel is larger than the input on {axis}: it spans {window.extent} "
                f"({self.kernel} taps, dilation {self.dilation}), but the input spans "
                f"{window.padded_size} (size {window.size}, input_dilation {self.input_dilation}, "
                f"padding {(window.before, window.after)}); pad more or use a smaller kernel"
            )
        return window
