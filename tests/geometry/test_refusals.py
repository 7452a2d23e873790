import pytest

from convgrad.geometry import describe, describe_transposed

INPUT, WEIGHT = (2, 4, 8, 8), (6, 4, 3, 3)


@pytest.mark.parametrize(
    ("input_shape", "weight_shape", "options", "message"),
    [
        ((8, 8), (3, 3), {}, r"3 to 6 axes.*\[None, None\]"),
        ((1,) * 7, (1,) * 7, {}, "3 to 6 axes"),
        ((4, 8, 8), WEIGHT, {}, "same number of axes.*batch axis"),
        ((2, 5, 8, 8), WEIGHT, {}, "5 channels.*expects 4"),
        ((2, 8, 8, 4), WEIGHT, {}, "channels last, pass layout='NHWC'"),
        ((2, 8, 8, 4), (3, 3, 4, 6), {}, "channels last, pass layout='NHWC'"),
        ((2, 8, 8, 4), WEIGHT, {"layout": "NHWC"}, "pass weight_layout='OIHW'"),
        (INPUT, (3, 3, 4, 6), {"layout": "NHWC"}, "channels first, pass layout='NCHW'"),
        (INPUT, (4, 1, 3, 3), {}, "groups=4 would fit"),
        (INPUT, (5, 2, 3, 3), {"groups": 2}, "groups=2 must divide.* 5 output"),
        (INPUT, (6, 1, 3, 3), {"groups": 3}, "groups=3 must also divide"),
        (INPUT, (6, 4, 0, 3), {}, "kernel needs a tap"),
        ((2, 4, -8, 8), WEIGHT, {}, "input_shape must be at least 0"),
        ((1, 1, 4, 4), (1, 1, 3, 3), {"dilation": 2, "stride": 2}, "spans 5.*spans 4"),
        ((1, 1, 5), (1, 1, 3), {"padding": (1, 2)}, r"\[\(1, 2\)\]"),
        ((1, 1, 0), (1, 1, 1), {"padding": 1, "padding_mode": "circular"}, "empty"),
        ((2**20, 1, 2**20, 2**20), (1, 1, 1, 1), {}, "input shape.*too large"),
    ],
)
def test_bad_shapes(input_shape, weight_shape, options, message):
    with pytest.raises(ValueError, match=message):
        describe(input_shape, weight_shape, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 0}, "stride must be at least 1, not 0"),
        ({"dilation": (1, -1)}, "dilation must be at least 1, not -1"),
        ({"input_dilation": 0}, "input_dilation must be at least 1"),
        ({"groups": 0}, "groups must be at least 1"),
        ({"stride": (1, 1, 1)}, "stride.*2 spatial axes.*has 3"),
        ({"padding": (1, 2, 3, 4)}, r"\[\(1, 2\), \(3, 4\)\]"),
        ({"padding": [(1, 2, 3), 0]}, "pair"),
        ({"padding": "half"}, "padding.*'half'"),
        ({"padding": -3}, "kernel is larger"),
        ({"padding_mode": "wrap"}, "did you mean 'circular'"),
        ({"padding_mode": "periodic"}, "did you mean 'circular'"),
        ({"padding_mode": "nearest"}, "did you mean 'replicate'"),
        ({"padding_mode": "mirror"}, "did you mean 'reflect'"),
        ({"padding": "circular"}, "did you mean padding='same', padding_mode='circular'"),
        ({"padding": (1, "edge")}, "did you mean padding='same', padding_mode='replicate'"),
        ({"padding_mode": "reflect", "input_dilation": 2}, "cannot be combined"),
        ({"layout": "NCW"}, "layout must use each letter of 'NCHW'"),
        ({"layout": "NCHH"}, "layout must use each letter"),
        ({"weight_layout": "NCHW"}, "weight_layout must use each letter of 'OIHW'"),
        ({"stride": 2**63}, "stride is too large"),
        ({"padding": 2**62}, "padding is too large"),
        ({"padding": 2**40}, "output shape.*too large"),
        ({"dilation": 2**48, "padding": "same"}, "extent.*too large"),
        ({"input_dilation": 2**47}, "input_dilation.*too large"),
    ],
)
def test_bad_option_values(options, message):
    with pytest.raises(ValueError, match=message):
        describe(INPUT, WEIGHT, **options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stride", 1.0),
        ("stride", True),
        ("stride", None),
        ("dilation", "1"),
        ("padding", [(1, 1.0), 0]),
        ("padding_mode", 0),
        ("groups", (1,)),
        ("layout", 1),
        ("strides", 1),
    ],
)
def test_bad_option_types(name, value):
    with pytest.raises(TypeError, match=name):
        describe(INPUT, WEIGHT, **{name: value})


@pytest.mark.parametrize(
    ("input_shape", "options", "message"),
    [
        ((1, 3, 5), {}, "3 channels.*expects 4"),
        ((1, 4, 0), {}, "empty"),
        ((1, 4, 5), {"padding": 4}, "leaves no output"),
        ((1, 4, 5), {"output_padding": -1}, "output_padding must be at least 0"),
        ((1, 4, 5), {"output_size": 9}, "output_size 9 does not fit"),
        ((1, 4, 5), {"output_size": 8, "output_padding": 1}, "not both"),
        ((1, 4, 4), {"input_dilation": 2}, "no transpose"),
    ],
)
def test_bad_transposes(input_shape, options, message):
    with pytest.raises(ValueError, match=message):
        describe_transposed(input_shape, (4, 3, 3), **options)
