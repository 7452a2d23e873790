"""Layers from CSV files, flags and the random sweep."""

import pytest

from convgrad.bench.reader import parse_csv, parse_layer, suite
from convgrad.bench.sweep import MAX_STEP_FLOPS, random_layers, sweep_layers

PLAIN = "name,in_channels,out_channels,size,kernel,stride\na,3,8,9x7,3,2\nb,4,4,20,5,\n"


def test_defaults_and_broadcasting():
    a, b = parse_csv(PLAIN.encode())
    assert (a.input_shape, a.weight_shape) == ((1, 3, 9, 7), (8, 3, 3, 3))
    assert a.output_shape == (1, 8, 4, 3)
    assert a.step_flops == 3 * 2 * (4 * 3) * (8 * 3 * 3 * 3)
    assert (b.stride, b.dtype, b.transposed) == ((1,), "float32", False)


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.replace("\n", "\n\n,,,\n").encode(),
        PLAIN.replace(",", ";").encode(),
        PLAIN.replace(",", "\t").encode(),
        PLAIN.replace(",", " , ").encode(),
        PLAIN.replace("in_channels", "In Channels").replace(",8,", ",8.0,").encode(),
        PLAIN.replace(",20,", ",2.0E+01,").encode(),
        ("My layers\n# a comment\n" + PLAIN).encode(),
    ],
)
def test_files_as_spreadsheets_save_them(data):
    assert parse_csv(data) == parse_csv(PLAIN.encode())


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["€", "Größe", "Œuvre"])
def test_names_keep_their_letters(name, encoding):
    assert parse_csv(PLAIN.replace("\nb,", f"\n{name},").encode(encoding))[1].name == name


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (PLAIN, "", "no header row"),
        ("stride", "strides", "unknown column 'strides'; did you mean 'stride'"),
        ("stride", "size", "'size' appears twice"),
        ("kernel", "remark", "lacks kernel"),
        ("3,2\n", "3,0\n", "line 2: stride must be"),
        ("3,2\n", "3,2,1\n", "line 2: 7 cells"),
        (",20,", ",16.000,", "line 3: size must be plain digits"),
        (",20,5", ",20,5x5", "line 3: kernel has 2 axes but size has 1"),
        (",20,", ",2.05E+01,", "line 3: size must be plain digits"),
        (",20,", ",1E310,", "line 3: size must be plain digits"),
        (",20,", f",{2**64},", "line 3: size must be plain digits"),
        (",20,", ",4,", "line 3: .* leaves no output"),
    ],
)
def test_errors_name_the_cause(old, new, message):
    with pytest.raises(ValueError, match=message):
        parse_csv(PLAIN.replace(old, new).encode())


def test_transposed_shapes():
    cells = {"in_channels": "6", "out_channels": "4", "size": "5", "kernel": "4", "stride": "2"}
    layer = parse_layer(cells | {"padding": "1", "groups": "2", "transposed": "Yes"})
    assert (layer.weight_shape, layer.output_shape) == ((6, 2, 4), (1, 4, 10))
    assert layer.plain.output_shape == layer.input_shape


def test_suite_names_are_unique():
    names = [layer.name for layer in suite()]
    assert len(set(names)) == len(names) >= 34


def test_a_sweep_goes_to_extremes():
    layers = sweep_layers(200, seed=1)
    assert layers[:20] == sweep_layers(20, seed=1)
    odd = [layer for layer in layers if layer.family == "odd"]
    assert any(layer.kernel == layer.size for layer in odd)
    assert any(layer.groups > 1000 for layer in odd)
    assert any(layer.stride[0] > 30 for layer in odd)
    assert any(min(layer.size) < 4 and max(layer.size) > 100 for layer in odd)
    assert all(0 < layer.step_flops <= MAX_STEP_FLOPS for layer in odd)


def test_sweep_is_seeded_varied_and_affordable():
    layers = random_layers(200, seed=1)
    assert layers[:20] == random_layers(20, seed=1) != random_layers(20, seed=2)
    assert len({(layer.rank, layer.family) for layer in layers}) == 3 * 4
    assert all(0 < layer.step_flops <= MAX_STEP_FLOPS for layer in layers)
