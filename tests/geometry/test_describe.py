import itertools

import numpy as np
import pytest
from cases import random_case

from convgrad.geometry import Window, describe, describe_transposed


def window(size, kernel, **options):
    return describe((1, 1, size), (1, 1, kernel), **options).windows[0]


def test_defaults():
    conv = describe((2, 3, 8, 9), (4, 3, 3, 2))
    assert conv.windows == (Window(8, 3), Window(9, 2))
    assert (conv.batch, conv.in_channels, conv.out_channels, conv.groups) == (2, 3, 4, 1)
    assert conv.output_shape == (2, 4, 6, 8)
    assert str(conv) == "batch 2, channels 3->4, size 8x9, kernel 3x2"


def test_spellings_of_one_convolution_are_equal():
    first = describe((1, 8, 8, 3), (3, 3, 3, 4), padding="SAME", layout="nhwc")
    second = describe(
        np.array([1, 8, 8, 3]),
        [3, 3, 3, np.int8(4)],
        stride=np.int64(1),
        padding=np.ones((2, 2), int),
        dilation=[1, 1],
        padding_mode="Zeros",
        layout="NHWC",
        weight_layout="hwio",
    )
    assert first == second
    assert hash(first) == hash(second)


def test_axes_match_by_letter_and_options_follow_the_layout():
    conv = describe((10, 7, 3, 2), (4, 3, 2, 5), stride=(5, 1), layout="WHCN", weight_layout="OIHW")
    assert conv.windows == (Window(10, 5, stride=5), Window(7, 2))
    assert conv.data_axes == (3, 2, 0, 1)
    assert conv.weight_axes == (0, 1, 3, 2)
    assert conv.output_shape == (2, 6, 4, 2)


@pytest.mark.parametrize(
    ("padding", "expected"),
    [
        ("valid", (0, 0)),
        ("same", (1, 2)),
        ("same_lower", (2, 1)),
        ("full", (4, 4)),
        ("causal", (4, 0)),
        (2, (2, 2)),
        ([2], (2, 2)),
        ([(3, -1)], (3, -1)),
    ],
)
def test_padding_forms(padding, expected):
    found = window(10, 3, stride=2, dilation=2, padding=padding)
    assert (found.before, found.after) == expected


@pytest.mark.parametrize("name", ["same", "same_lower"])
def test_same_padding_agrees_with_jax(name):
    lax = pytest.importorskip("jax").lax
    for size, kernel, stride, dilation, spacing in itertools.product(range(1, 5), repeat=5):
        steps = {"stride": stride, "dilation": dilation, "input_dilation": spacing}
        found = window(size, kernel, padding=name, **steps)
        dilated, extent = (size - 1) * spacing + 1, (kernel - 1) * dilation + 1
        (expected,) = lax.padtype_to_pads([dilated], [extent], [stride], name.upper())
        assert (found.before, found.after) == tuple(expected)
        assert found.output_size == -(-dilated // stride)


def test_mode_is_dropped_where_nothing_is_padded():
    assert window(5, 1, padding=[(-1, 0)], padding_mode="reflect").mode == "zeros"
    assert window(5, 1, padding=[(-1, 1)], padding_mode="reflect").mode == "reflect"


@pytest.mark.parametrize("seed", range(200))
def test_shapes_survive_a_round_trip(seed):
    case = random_case(seed)
    conv = case.conv
    assert (conv.input_shape, conv.weight_shape) == (case.input_shape, case.weight_shape)
    sizes = [axis.size for axis in conv.windows]
    shapes = conv.output_shape, conv.weight_shape
    assert describe_transposed(*shapes, output_size=sizes, **case.options) == conv


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, 7),
        ({"stride": 2}, 11),
        ({"stride": 2, "padding": 1, "output_padding": 1}, 10),
        ({"stride": 2, "padding": 1, "output_size": 10}, 10),
        ({"stride": 2, "padding": "same"}, 10),
        ({"stride": 4, "padding": "same"}, 20),
        ({"stride": 2, "padding": "same", "output_size": 9}, 9),
        ({"padding": "causal"}, 5),
        ({"padding": "full"}, 3),
        ({"dilation": 2, "output_padding": 1}, 10),
        ({"dilation": 2, "output_size": 10}, 10),
        ({"input_dilation": 2}, 4),
    ],
)
def test_transposed_sizes(options, size):
    conv = describe_transposed((2, 4, 5), (4, 3, 3), groups=2, **options)
    assert conv.input_shape == (2, 6, size)
    assert conv.output_shape == (2, 4, 5)
