"""`convgrad run` from end to end, against the plain NumPy reference."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.io import mmread, mmwrite
from scipy.sparse import coo_array

from convgrad import reference
from convgrad.cli import main

# Flags, the same as keywords, the two shapes, and the axes of the examples and the filters.
CASES = [
    (
        "--stride 2 --padding 1,0",
        {"stride": 2, "padding": (1, 0)},
        ((2, 3, 6, 5), (4, 3, 3, 2), 0, 0),
    ),
    (
        "--layout nhwc --groups 2 --dilation 2x1 --padding same,1:2 --padding-mode reflect,zeros",
        {
            "layout": "NHWC",
            "groups": 2,
            "dilation": (2, 1),
            "padding": ("same", (1, 2)),
            "padding_mode": ("reflect", "zeros"),
        },
        ((3, 5, 4, 4), (2, 3, 2, 6), 0, 3),
    ),
    (
        "--layout WCN --weight-layout IOW --input-dilation 2 --padding=-1:2 --algorithm auto",
        {"layout": "WCN", "weight_layout": "IOW", "input_dilation": 2, "padding": [(-1, 2)]},
        ((7, 2, 3), (2, 4, 3), 2, 1),
    ),
]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(flags):
    try:
        return main(["run", *flags.split()])
    except SystemExit as stop:
        return stop.code


def rows(array, axis):
    return np.stack([part.ravel() for part in np.split(array, array.shape[axis], axis)])


@pytest.mark.parametrize("form", ["npy", "array", "coordinate"])
@pytest.mark.parametrize(("flags", "options", "shapes"), CASES)
def test_every_pass(form, flags, options, shapes):
    input_shape, weight_shape, batch_axis, filter_axis = shapes
    rng = np.random.default_rng(0)
    suffix = "npy" if form == "npy" else "mtx"

    def operand(name, shape, axis):
        array = rng.integers(-9, 10, shape) * (rng.random(shape) < 0.5) / 4
        if form == "npy":
            np.save(f"{name}.npy", array)
        else:
            matrix = rows(array, axis)
            mmwrite(f"{name}.mtx", matrix if form == "array" else coo_array(matrix))
        return array

    def check(which, operands, expected, axis):
        named = " ".join(f"--{name} {name}.{suffix}" for name in operands.split())
        for name, shape in (("input", input_shape), ("weight", weight_shape)):
            if form != "npy" or name not in operands:
                named += f" --{name}-shape {','.join(map(str, shape))}"
        assert run(f"{which} {named} {flags} -o out.{suffix}") == 0
        result = (
            np.load("out.npy") if form == "npy" else mmread("out.mtx", spmatrix=False).toarray()
        )
        expected = expected if form == "npy" else rows(expected, axis)
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-12, strict=True)

    x = operand("input", input_shape, batch_axis)
    weight = operand("weight", weight_shape, filter_axis)
    y = reference.conv(x, weight, operand("bias", weight_shape[filter_axis], 0), **options)
    grad = operand("grad", y.shape, batch_axis)
    check("forward", "input weight bias", y, batch_axis)
    dx = reference.conv_grad_input(grad, weight, input_shape, **options)
    check("grad-input", "grad weight", dx, batch_axis)
    dw = reference.conv_grad_weight(grad, x, weight_shape, **options)
    check("grad-weight", "grad input", dw, filter_axis)


def test_coordinate_files_stay_sparse():
    side = 10**6  # Dense, either file would take 8 TB.
    for name, value in (("x", 3.0), ("g", 0.5)):
        mmwrite(f"{name}.mtx", coo_array(([value], ([0], [5 * side + 7])), shape=(1, side**2)))
    shapes = f"--input-shape 1,1,{side},{side} --weight-shape 1,1,3,3 --padding 1"
    assert run(f"grad-weight --input x.mtx --grad g.mtx {shapes} -o dw.npy") == 0
    assert_array_equal(np.load("dw.npy"), [[[[0, 0, 0], [0, 1.5, 0], [0, 0, 0]]]])


FORWARD = "forward --input x.npy --weight w.npy"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("forward --input x.npy", "forward needs --weight"),
        ("forward --input nothing.npy --weight w.npy", "nothing.npy: No such file"),
        ("forward --input m.mtx --weight w.npy", "--input-shape N,C,H,W"),
        ("forward --input m.mtx --weight w.npy --input-shape 2,1,4,4", "2 x 16 as a matrix; it"),
        ("grad-input --grad x.npy --weight w.npy", "grad-input needs --input-shape"),
        ("grad-weight --grad x.npy --input x.npy --weight-shape 3,1,2,2", "(2, 3, 3, 3)"),
        (f"{FORWARD} --grad x.npy", "does not read --grad"),
        (f"{FORWARD} --input-shape 2,1,2,8", "--input x.npy has shape (2, 1, 4, 4)"),
        (f"{FORWARD} --input-shape 2,16", "3 to 6 axes"),
        (f"{FORWARD} --bias m.mtx", "each of the 3 output channels"),
        (f"{FORWARD} --bias complex.npy", "imaginary"),
        (f"{FORWARD} --stride 0", "stride must be at least 1"),
        (f"{FORWARD} --stride 1.5", "whole numbers"),
        (f"{FORWARD} --padding 1,1,2,2", "BEFORE:AFTER"),
        (f"{FORWARD} --padding wide", "'wide'"),
        (f"{FORWARD} --algorithm magic", "'magic'"),
        (f"{FORWARD} -o y.csv", "must end in"),
        (f"{FORWARD} -o x.npy", "is an operand"),
        (f"{FORWARD} -o y.npy/z.npy", "y.npy is a file, not a folder"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(capsys, flags, message):
    np.save("x.npy", np.ones((2, 1, 4, 4)))
    np.save("w.npy", np.ones((3, 1, 2, 2)))
    np.save("complex.npy", np.ones(3, complex))
    mmwrite("m.mtx", np.ones((16, 2)))
    Path("y.npy").write_text("old")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert run(f"-o y.npy {flags}") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(("dtype", "value"), [("float16", 1e5), ("float32", -1e39)])
def test_a_bias_too_large_for_the_result(tmp_path, monkeypatch, capsys, dtype, value):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.ones((2, 1, 1), dtype))
    np.save("b.npy", [np.inf, value])
    command = "run forward --input x.npy --weight x.npy --bias b.npy -o y.npy"
    assert main(command.split()) == 2
    assert f"b.npy: value 2, {value:g}, is too large for {dtype}" in capsys.readouterr().err
    assert not (tmp_path / "y.npy").exists()
