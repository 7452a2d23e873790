"""Judge convolutions of hostile data, element by element, against the defining sum.

For many more layers than the tests take: python tests/hostile.py FIRST_SEED COUNT [ALGORITHM ...]
"""

import sys
import zlib
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from cases import random_array
from hostile_data import KINDS, Data

import convgrad as cg
from convgrad.cache import Remembered
from convgrad.geometry import MODES, describe
from convgrad.reference import definition

ALGORITHMS = ("winograd", "fft", "auto", "direct")
EPSILON = {32: 1e-3, 64: 1e-10}


@dataclass(frozen=True, eq=False)
class Layer:
    """Shapes and arrays here have their channels first, whatever the layout of the calls."""

    dtype: str
    input_shape: tuple
    weight_shape: tuple
    options: dict = field(default_factory=dict)
    last: bool = False
    bias: bool = False
    prepared: bool = False

    @Remembered
    def conv(self):
        return describe(self.input_shape, self.weight_shape, **self.options)

    def laid(self, array):
        return np.ascontiguousarray(np.moveaxis(array, 1, -1)) if self.last else array

    def unlaid(self, array):
        return np.moveaxis(array, -1, 1) if self.last else array

    def keywords(self, algorithm):
        space = "DHW"[2 - len(self.input_shape) :]
        layout = f"N{space}C" if self.last else f"NC{space}"
        layouts = {"layout": layout, "weight_layout": f"OI{space}"}
        return self.options | layouts | {"algorithm": algorithm}

    def forward(self, algorithm, x, weight, bias=None):
        options = self.keywords(algorithm)
        if self.prepared:
            return self.unlaid(cg.prepare(weight, bias, **options)(self.laid(x)))
        return self.unlaid(cg.conv(self.laid(x), weight, bias, **options))

    def grad_input(self, algorithm, grad, weight):
        options, shape = self.keywords(algorithm), self.laid(np.empty(self.input_shape)).shape
        if self.prepared:
            return self.unlaid(cg.prepare(weight, **options).grad_input(self.laid(grad), shape))
        return self.unlaid(cg.conv_grad_input(self.laid(grad), weight, shape, **options))

    def grad_weight(self, algorithm, grad, x, **extra):
        options = self.keywords(algorithm) | extra
        return cg.conv_grad_weight(self.laid(grad), self.laid(x), self.weight_shape, **options)

    def backward(self, algorithm, grad, x, weight):
        """Both gradients, which one call may compute in another way than two."""
        options = self.keywords(algorithm)
        dx, dw, _ = cg.conv_backward(self.laid(grad), self.laid(x), weight, **options)
        return self.unlaid(dx), dw


def operands(layer, kind, backward=False, seed=0):
    """Return the input, or the output gradient if `backward`, and the weight."""
    rng = np.random.default_rng([seed, zlib.crc32(kind.encode()), backward])
    wide = np.result_type(layer.dtype, np.float64)
    source = random_array(rng, layer.conv.output_shape if backward else layer.input_shape, wide)
    weight = random_array(rng, layer.weight_shape, wide)
    groups = layer.conv.groups
    x = source.reshape(len(source), groups, -1, *source.shape[2:])
    w = weight.reshape(groups, -1, *weight.shape[1:])
    KINDS[kind](Data(rng, x, w.swapaxes(1, 2) if backward else w, np.finfo(layer.dtype)))
    with np.errstate(over="ignore"):  # two outliers in one cell make an infinity
        return source.astype(layer.dtype), weight.astype(layer.dtype)


def is_whole(array):
    return bool(np.all(np.isfinite(array) & (array == np.round(array))))


class Exact:
    """One of the defining sums of `a` and `b`, in a wider type, and what it allows a result."""

    def __init__(self, function, conv, a, b, bias=None):
        self.info = np.finfo(np.result_type(a, b))
        wide = np.result_type(a, b, np.float64 if self.info.bits == 32 else np.longdouble)
        self._count = lambda: function(conv, (a != 0) * 1.0, (b != 0) * 1.0)
        a, b = a.astype(wide), b.astype(wide)
        with np.errstate(all="ignore"):
            self.value = function(conv, a, b if function is definition.forward else b.conj())
            self.size = function(conv, abs(a).astype(float), abs(b).astype(float))
            # A NaN weight may or may not count where it meets a padding zero.
            self.optional = np.zeros(self.value.shape, bool)
            if np.isnan(b).any():
                reached = function(conv, np.ones(a.shape), np.isnan(b) * 1.0)
                self.optional |= reached.any(axis=(0, *range(2, a.ndim)), keepdims=True)
        self.whole = is_whole(a) and is_whole(b)
        if bias is not None:
            column = bias.reshape(-1, *[1] * (a.ndim - 2))
            self.value, self.size = self.value + column, self.size + abs(column)

    @Remembered
    def underflow(self):
        """Each product of a direct sum may lose half of the smallest denormal."""
        products = self._count() * (4 if self.value.dtype.kind == "c" else 1)
        return np.ceil(products / 2) * float(self.info.smallest_subnormal)

    def fault(self, result):
        """Say what is wrong with `result`, or return None."""
        assert result.shape == self.value.shape
        finite = np.isfinite(self.value)
        if result.dtype.kind == "c":
            wrong = np.isfinite(result) != finite
        else:
            alike = (result == self.value) | (np.isnan(result) & np.isnan(self.value))
            wrong = np.where(finite, ~np.isfinite(result), ~alike)
        wrong &= ~(self.optional & finite)
        if wrong.any():
            return self._describe("not finite in the same way", wrong, result)
        with np.errstate(all="ignore"):
            error = np.where(finite & np.isfinite(result), abs(result - self.value), 0)
            allowed = EPSILON[self.info.bits] * np.where(finite, self.size, 0)
            if (error > allowed).any() and (wrong := error > allowed + self.underflow).any():
                worst = (error / (allowed + self.underflow))[wrong].max()
                return self._describe(f"up to {worst:.3g} times the bound", wrong, result)
        wrong = self.whole & (self.size < 2.0 ** (self.info.nmant + 1)) & (error != 0)
        return self._describe("whole but not exact", wrong, result) if wrong.any() else None

    def _describe(self, what, wrong, result):
        at = tuple(np.argwhere(wrong)[0].tolist())
        first = f"{result[at]} for {self.value[at]:.17g}, of magnitudes {self.size[at]:.3g}"
        return f"{wrong.sum()} of {wrong.size} are {what}; {at} is {first}"


class Trial:
    """One kind of data, in the forward pass and the input gradient of one layer."""

    def __init__(self, layer, kind, seed=0):
        self.layer, self.kind = layer, kind
        rng, conv = np.random.default_rng(seed), layer.conv
        bias = rng.integers(-1, 2, conv.out_channels).astype(layer.dtype) if layer.bias else None
        self.forward = *operands(layer, kind, False, seed), bias
        self.backward = operands(layer, kind, True, seed)
        self.x = random_array(rng, layer.input_shape, layer.dtype)
        self.y = Exact(definition.forward, conv, *self.forward)
        self.dx = Exact(definition.grad_input, conv, *self.backward)

    def results(self, algorithm):
        layer, (grad, weight) = self.layer, self.backward
        yield "forward", self.y, layer.forward(algorithm, *self.forward)
        yield "grad_input", self.dx, layer.grad_input(algorithm, grad, weight)
        if not layer.prepared:
            yield "backward", self.dx, layer.backward(algorithm, grad, self.x, weight)[0]

    def faults(self, algorithm):
        found = ((name, exact.fault(result)) for name, exact, result in self.results(algorithm))
        return [f"{self.kind}, {name}: {fault}" for name, fault in found if fault]


def random_layer(seed):
    """Return a layer small enough for the defining sums to take a second or two in all."""
    rng = np.random.default_rng(seed)
    while True:
        layer = _draw(rng)
        if np.prod(layer.conv.output_shape) * np.prod(layer.weight_shape[1:]) < 200_000:
            return layer


def _draw(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rank, groups = pick(1, 2, 2, 3), pick(1, 1, 1, 2, 9)
    kernel = [pick(*((2, 3, 4, 7, 15, 40), (1, 2, 3, 3, 3, 5, 7), (1, 2, 3, 3))[rank - 1])]
    kernel += [pick(kernel[0], kernel[0], 3) for _ in range(rank - 1)]
    steps = [pick(1, 2, 2, 3) for _ in range(rank)]
    options = {"groups": groups, "padding": pick("valid", "same", "same", "full", "causal")}
    if step := pick(None, None, None, "stride", "dilation", "input_dilation"):
        options[step] = steps
    if step != "input_dilation":
        options["padding_mode"] = pick("zeros", "zeros", "zeros", *MODES)
    sizes = [3 * taps + int(rng.integers((300, 20, 5)[rank - 1])) for taps in kernel]
    inputs, outputs = (pick(1, 2) if groups == 9 else pick(1, 2, 3, 8, 17) for _ in range(2))
    shapes = (pick(1, 2, 3), groups * inputs, *sizes), (groups * outputs, inputs, *kernel)
    dtype = pick(*["float32"] * 4, "float64", "float64", "complex64", "complex128")
    return Layer(dtype, *shapes, options, *(bool(rng.random() < p) for p in (0.5, 0.25, 0.25)))


def main(first, count, *algorithms):
    tried, failed = Counter(), Counter()
    for seed in range(int(first), int(first) + int(count)):
        layer = random_layer(seed)
        trials = [Trial(layer, kind, seed) for kind in KINDS]
        for algorithm in algorithms or ALGORITHMS:
            try:
                found = [trial.faults(algorithm) for trial in trials]
            except ValueError as error:
                if "cannot serve" not in str(error):
                    raise
                continue
            tried[algorithm] += len(found)
            failed[algorithm] += sum(map(bool, found))
            if lines := [line for faults in found for line in faults]:
                print(f"seed {seed}, {algorithm}, {layer}", *lines, sep="\n  ", flush=True)
    for algorithm in tried:
        print(f"{algorithm}: {failed[algorithm]} of {tried[algorithm]} trials failed")
    return int(failed.total() > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 2 else __doc__)
