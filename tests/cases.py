"""Seeded random convolutions that cover every option, and arrays to run them on."""

from dataclasses import dataclass

import numpy as np

from convgrad.geometry import MODES, Kind, describe
from convgrad.geometry.parsing import parse

NAMED_PADDINGS = ("valid", "same", "same_lower", "full", "causal")


@dataclass(frozen=True)
class Case:
    seed: int
    input_shape: tuple
    weight_shape: tuple
    options: dict

    @property
    def conv(self):
        return describe(self.input_shape, self.weight_shape, **self.options)

    def arrays(self, dtype="float64", *, integers=False):
        """Return x, weight, bias and grad. On small integers, direct sums are exact."""
        rng = np.random.default_rng(self.seed)
        conv = self.conv
        shapes = self.input_shape, self.weight_shape, (conv.out_channels,), conv.output_shape
        return [random_array(rng, shape, dtype, integers=integers) for shape in shapes]


def random_array(rng, shape, dtype="float64", *, integers=False):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.integers(0, 2, shape).astype(dtype)
    if dtype.kind in "iu":
        return rng.integers(0 if dtype.kind == "u" else -3, 4, shape).astype(dtype)
    parts = rng.integers(-3, 4, (2, *shape)) if integers else rng.standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)


def random_case(seed, *, ranks=(1, 1, 2, 2, 2, 3, 4), wide=False, plain=False):
    """Return a valid convolution.

    `wide` draws channel counts that fill and overflow vector registers. `plain` keeps to what
    PyTorch's own layers offer: symmetric zero padding, no input dilation, channels first.
    """
    rng = np.random.default_rng(seed)
    while True:
        case = _draw(seed, rng, _pick(rng, ranks), wide, plain)
        try:
            _ = case.conv
        except ValueError as error:
            if "kernel is larger" not in str(error):
                raise
        else:
            return case


def _pick(rng, choices):
    return choices[rng.integers(len(choices))]


def _draw(seed, rng, rank, wide, plain):
    def per_axis(*choices):
        return tuple(_pick(rng, choices) for _ in range(rank))

    sizes = per_axis(*range(1, (40, 14, 7, 5)[rank - 1] + 1))
    kernel = per_axis(*range(1, (7, 4, 3, 2)[rank - 1] + 1))
    groups = _pick(rng, (1, 1, 1, 2, 3, 9))
    channels = (1, 5, 8, 13, 16, 17, 33) if wide and groups < 9 else (1, 1, 2, 3, 4)
    inputs, outputs = _pick(rng, channels), _pick(rng, channels)
    options = {"stride": per_axis(1, 1, 1, 1, 2, 2, 2, 3, 6), "dilation": per_axis(1, 1, 1, 2, 3)}
    options["groups"] = groups

    space = "TDHW"[-rank:]
    layout, weight_layout = f"NC{space}", f"OI{space}"
    if plain:
        options["padding"] = per_axis(0, 1, 2, 4)
    else:
        options["padding"] = _draw_padding(rng, rank)
        spacing = per_axis(1, 2, 2, 3, 5) if rng.random() < 0.3 else (1,) * rank
        modes = per_axis(*MODES) if rng.random() < 0.5 else ("zeros",) * rank
        options["input_dilation"] = spacing
        options["padding_mode"] = tuple(
            mode if step == 1 else "zeros" for mode, step in zip(modes, spacing, strict=True)
        )
        layout = _pick(rng, (layout, f"N{space}C", _shuffled(rng, layout)))
        weight_layout = _pick(rng, (weight_layout, f"{space}IO", _shuffled(rng, weight_layout)))
        options.update(layout=layout, weight_layout=weight_layout)

    order = [letter for letter in layout if letter in space]
    data = {"N": _pick(rng, (1, 2, 3)), "C": inputs * groups}
    data.update(zip(order, sizes, strict=True))
    weight = {"O": outputs * groups, "I": inputs}
    weight.update(zip(order, kernel, strict=True))
    return Case(seed, tuple(map(data.get, layout)), tuple(map(weight.get, weight_layout)), options)


def _draw_padding(rng, rank):
    form = rng.integers(4)
    if form == 0:
        return _pick(rng, NAMED_PADDINGS)
    if form == 1:
        return int(rng.integers(3))
    # The widest pads wrap around a small input several times.
    widest = (20, 9, 4, 2)[rank - 1] if form == 2 else 3
    return tuple(tuple(pair) for pair in rng.integers(-2, widest + 1, (rank, 2)).tolist())


def _shuffled(rng, letters):
    return "".join(rng.permutation(list(letters)))


def lookup(kind, input_shape, indices_shape, layout=None):
    """Return a GATHER or SCATTER for a pooling padded so that its output has that shape."""
    letters = layout or "NC" + "." * (len(input_shape) - 2)
    sizes = zip(letters, input_shape, indices_shape, strict=True)
    padding = [(0, wanted - size + 1) for letter, size, wanted in sizes if letter not in "NC"]
    shapes = input_shape if kind is Kind.GATHER else indices_shape, indices_shape
    options = {"window": 2, "stride": 1, "padding": padding, "layout": layout}
    return parse(kind, shapes, input_shape=input_shape, **options)


def assert_close(actual, expected, tolerance):
    """Require equal shapes, and a relative L2 error within `tolerance`."""
    assert actual.shape == expected.shape
    actual, expected = (np.asarray(a).astype(np.complex128).ravel() for a in (actual, expected))
    # The floor keeps a tiny result that happens to cancel from failing.
    scale = max(np.linalg.norm(expected), 1.0)
    assert np.linalg.norm(actual - expected) <= tolerance * scale


def assert_same(actual, expected):
    """Require equal shapes, types and values."""
    np.testing.assert_array_equal(actual, expected, strict=True)
