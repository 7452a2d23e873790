"""`convgrad filter` from end to end. SciPy gives the values, and other libraries the files."""

import shlex
import struct
import sys
import wave
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage, signal
from scipy.io import loadmat, mmread, savemat, wavfile

from convgrad.cli import main, progress, slabs

RNG = np.random.default_rng(0)
GREY = RNG.integers(0, 256, (9, 11), np.uint8)
DEEP = RNG.integers(0, 2**16, (9, 11, 4), np.uint16)
COLOUR = (DEEP >> 8).astype(np.uint8)
# A filter that changes nothing, for tests of reading and writing.
COPY = "--maximum 1"


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(flags):
    try:
        return main(["filter", *shlex.split(flags)])
    except SystemExit as stop:
        return stop.code


def result(flags):
    assert run(f"{flags} -o y.npy") == 0
    return np.load("y.npy")


def picture(path):
    with Image.open(path) as image:
        return np.array(image)


def save_deep_png(path, pixels):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width, samples = pixels.shape
    head = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[samples], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = map(chunk, (b"IHDR" + head, b"IDAT" + rows, b"IEND"))
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


@pytest.mark.parametrize("mode", slabs.MODES)
@pytest.mark.parametrize("cells", [1, slabs.CELLS])
def test_filters_match_ndimage_in_slabs_or_whole(monkeypatch, mode, cells):
    monkeypatch.setattr(slabs, "CELLS", cells)
    np.save("x.npy", x := np.random.default_rng(1).normal(size=(40, 5)))
    kernel = np.array([[1, -2, 0.5], [3, 4, 0.25]])
    for flags, function, argument in (
        ("--kernel '1 -2 .5; 3 4 1/4'", ndimage.convolve, kernel),
        (f"--kernel '{kernel.tolist()}' --correlate", ndimage.correlate, kernel),
        (f"--kernel '{kernel.tolist()}' --normalize", ndimage.convolve, kernel / kernel.sum()),
        ("--gaussian 0.6,1.5", ndimage.gaussian_filter, (0.6, 1.5)),
        ("--box 4", ndimage.uniform_filter, 4),
        ("--maximum 2x3", ndimage.maximum_filter, (2, 3)),
        ("--minimum 3,2 --axes 1,0", ndimage.minimum_filter, (2, 3)),
    ):
        edges = f"--mode {mode}" + " --cval 0.5" * (mode == "constant")
        expected = function(x, argument, mode=mode, cval=0.5)
        assert_allclose(result(f"x.npy {flags} {edges}"), expected, atol=1e-12, strict=True)


@pytest.mark.parametrize("size", ["full", "valid"])
def test_sizes_match_signal(monkeypatch, size):
    monkeypatch.setattr(slabs, "CELLS", 1)
    np.save("x.npy", GREY)
    np.save("k.npy", kernel := np.array([[1, -2j, 5], [3, 4, 1j]]))
    for flags, expected in (
        ("--kernel k.npy", signal.convolve2d(GREY, kernel, size)),
        ("--kernel k.npy --correlate", signal.correlate(GREY, kernel, size)),
        ("--kernel k.npy --mode wrap", signal.convolve2d(GREY, kernel, size, "wrap")),
        ("--box 2,3", signal.convolve2d(GREY, np.full((2, 3), 1 / 6), size)),
    ):
        assert_allclose(result(f"x.npy {flags} --size {size}"), expected, atol=1e-9, strict=True)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(
    "pixels", [GREY, DEEP[..., 0], COLOUR[..., :2], COLOUR[..., :3], COLOUR], ids=np.shape
)
def test_images_keep_their_type_and_are_rounded(suffix, pixels):
    Image.fromarray(pixels).save(f"x.{suffix}", compression="tiff_lzw")
    assert run(f"x.{suffix} --box 3 -o y.{suffix}") == 0
    expected = np.rint(ndimage.uniform_filter(pixels.astype(float), 3, axes=(0, 1)))
    assert_array_equal(picture(f"y.{suffix}"), expected.astype(pixels.dtype), strict=True)


@pytest.mark.parametrize("samples", [2, 3, 4])
def test_deep_colour_keeps_16_bits(samples):
    save_deep_png("x.png", DEEP[..., :samples])
    assert run(f"x.png {COPY} -o y.png") == run(f"y.png {COPY} -o y.tif") == 0
    assert_array_equal(tifffile.imread("y.tif"), DEEP[..., :samples], strict=True)


@pytest.mark.parametrize("name", ["x.png", "x.tif"])
def test_palettes_and_masks(name):
    image = Image.fromarray(COLOUR[..., :3]).quantize(12)
    image.save(name)
    assert_array_equal(result(f"{name} {COPY}"), np.array(image.convert("RGB")), strict=True)
    Image.fromarray(GREY > 200).save(name)
    assert_array_equal(result(f"{name} {COPY}"), GREY > 200, strict=True)
    assert run(f"{name} --maximum 3 -o y.png") == 0
    assert_array_equal(picture("y.png"), 255 * ndimage.maximum_filter(GREY > 200, 3))


def test_white_at_zero_and_colour_planes():
    tifffile.imwrite("x.tif", GREY, photometric="miniswhite", metadata=None)
    assert_array_equal(result(f"x.tif {COPY}"), picture("x.tif"))
    planes = np.moveaxis(DEEP[..., :3], -1, 0)
    for metadata, expected in ((None, DEEP[..., :3]), ({}, planes)):
        options = {"photometric": "rgb", "planarconfig": "separate", "metadata": metadata}
        tifffile.imwrite("x.tif", planes, **options)
        assert run("x.tif --maximum 1,1 -o y.tif") == 0
        assert_array_equal(tifffile.imread("y.tif"), expected)
    # These planes may as well be pages.
    assert run("x.tif --maximum 3 -o y.tif") == 2
    assert_array_equal(result("x.tif --maximum 3,3,3"), ndimage.maximum_filter(planes, 3))


def test_an_opaque_image_stays_opaque():
    Image.fromarray(GREY).convert("RGBA").save("x.png")
    assert run("x.png --kernel=-1,1 --clip -o y.png") == 0
    edges = ndimage.convolve(GREY.astype(int), [[-1, 1]]).clip(0, 255)
    assert_array_equal(picture("y.png"), np.dstack([edges] * 3 + [np.full_like(edges, 255)]))


def test_volumes():
    volume = np.moveaxis(DEEP[..., :3], -1, 0).astype(np.float32)
    for page in volume:
        tifffile.imwrite("pages.tif", page, append=True)
    scale = {"axes": "ZYX", "spacing": 2.5, "unit": "um"}
    tifffile.imwrite("x.tif", volume, imagej=True, resolution=(4, 4), metadata=scale)
    for name in ("pages.tif", "x.tif"):
        for sizes, window in (("3", 3), ("3,3", (1, 3, 3))):
            assert run(f"{name} --maximum {sizes} -o y.tif") == 0
            expected = ndimage.maximum_filter(volume, window)
            assert_array_equal(tifffile.imread("y.tif"), expected, strict=True)
    with tifffile.TiffFile("y.tif") as file:
        assert (len(file.pages), file.pages[0].resolution) == (3, (4, 4))
        assert file.imagej_metadata["spacing"] == 2.5


@pytest.mark.parametrize("width", [1, 2, 3, 4])
@pytest.mark.parametrize("channels", [1, 2])
def test_sound_keeps_its_depth_and_rate(width, channels):
    def frames(samples):
        stored = (samples + 128 * (width == 1)).astype("<i4")
        return stored.reshape(-1, 1).view(np.uint8)[:, :width].tobytes()

    top = 2 ** (8 * width - 1)
    samples = np.random.default_rng(2).integers(-top, top, (30, channels))
    with wave.open("x.wav", "wb") as file:
        file.setparams((channels, width, 22050, 0, "NONE", ""))
        file.writeframes(frames(samples))
    assert run("x.wav --kernel 1,1,1 --normalize -o y.wav") == 0
    with wave.open("y.wav") as file:
        assert file.getparams()[:3] == (channels, width, 22050)
        expected = np.rint(ndimage.uniform_filter1d(samples.astype(float), 3, axis=0))
        assert file.readframes(30) == frames(expected)
    assert run(f"x.wav {COPY} --dtype float64 -o y.wav") == 0
    assert_array_equal(wavfile.read("y.wav")[1], samples.squeeze() / top)


def test_an_impulse_response_and_a_new_rate():
    wavfile.write("x.wav", 8000, x := np.float32([0.5, -0.25, 0, 0.125]))
    wavfile.write("k.wav", 8000, np.int16([2**14, 0, -(2**13)]))
    assert run("x.wav --kernel k.wav --size full -o y.wav") == 0
    assert_array_equal(
        wavfile.read("y.wav")[1], np.convolve(x, np.float32([0.5, 0, -0.25])), strict=True
    )
    Path("x.csv").write_text("1,-4,2")
    assert run(f"x.csv {COPY} --rate 100 --dtype int16 --rescale -o y.wav") == 0
    rate, samples = wavfile.read("y.wav")
    assert (rate, samples.tolist()) == (100, [8192, -32767, 16384])


def test_tables(capsys):
    Path("x.csv").write_text("Test 4\ntime;=a;b;site\n0,0;1;8;x\n0,5;4;2;y\n1,0;1;5;z\n")
    Path("k.csv").write_text("tap\n1\n1\n1\n")
    assert run("x.csv --kernel k.csv -o y.csv") == 0
    expected = "time,'=a,b,site\n0.0,6.0,18.0,x\n0.5,6.0,15.0,y\n1.0,6.0,12.0,z\n"
    assert Path("y.csv").read_text() == expected
    assert not capsys.readouterr().err
    assert run("x.csv --kernel 1,1,1 --columns b --size valid --dtype int16 -o y.tsv") == 0
    assert Path("y.tsv").read_text() == "b\n15\n"
    assert "columns (1, 2, 4) are left out" in capsys.readouterr().err


def test_matlab_and_matrix_market():
    savemat("x.mat", {"x": GREY[0] * 1j, "k": [[1.0], [1], [1]], "rate": 100})
    assert run("x.mat --variable x --kernel x.mat --kernel-variable k -o y.mat") == 0
    assert_allclose(loadmat("y.mat")["x"], [1j * ndimage.convolve(GREY[0] * 1.0, [1, 1, 1])])
    savemat("x.mat", {"mask": GREY > 99, "rate": 100, "note": "text"})
    assert_array_equal(result(f"x.mat {COPY}"), GREY > 99, strict=True)
    assert run(f"x.mat {COPY} -o y.mtx") == 0
    assert_array_equal(mmread("y.mtx", spmatrix=False).toarray(), GREY > 99)
    assert_array_equal(result(f"y.mtx {COPY}"), GREY > 99)


@pytest.mark.parametrize(
    ("values", "flags", "expected"),
    [
        ([-0.4, 1.6, 255.4], "--dtype uint8", [0, 2, 255]),
        ([-3, 7, 300], "--dtype uint8 --clip", [0, 7, 255]),
        ([-10, 0, 40], "--dtype uint8 --rescale", [0, 51, 255]),
        ([5, 5, 5], "--dtype uint8 --rescale", [0, 0, 0]),
        ([-10, 0, 40], "--dtype float32 --rescale", [-0.25, 0, 1]),
        ([1e300, -1e300, 0], "--dtype int64 --clip", [2**63 - 1024, -(2**63), 0]),
        ([1e300, np.inf, 0], "--dtype float32 --clip", [np.finfo("f4").max, np.inf, 0]),
    ],
)
def test_fitting_values_to_a_type(values, flags, expected):
    np.save("x.npy", values)
    assert result(f"x.npy {COPY} {flags}").tolist() == expected


@pytest.fixture
def samples():
    Image.fromarray(GREY).save("x.png")
    Image.fromarray(COLOUR[..., :3]).save("rgb.png")
    Image.fromarray(GREY).save("x.jpg")
    Image.fromarray(GREY).save("film.png", append_images=[Image.fromarray(~GREY)], save_all=True)
    tifffile.imwrite("film.tif", np.stack([GREY] * 5), imagej=True, metadata={"axes": "TYX"})
    wavfile.write("x.wav", 8000, np.full((9, 2), 30000, np.int16))
    wavfile.write("k.wav", 100, np.ones(3, np.int16))
    savemat("x.mat", {"a": GREY, "b": GREY})
    np.savetxt("x.csv", GREY, delimiter=",")
    arrays = {"unit": GREY / 255, "rgb": COLOUR, "line": [1.0, np.nan], "huge": [2**60 + 1, 0]}
    for name, array in arrays.items():
        np.save(name, array)


@pytest.mark.usefixtures("samples")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("x.png --kernel=-1,1", "but uint8 holds 0 to 255; pass --clip or --rescale, or write"),
        ("x.wav --kernel 1,1,1 -o y.wav", "from 90000 to 90000, but int16 holds -32768 to 32767"),
        (f"unit.npy {COPY}", "almost nothing; pass --rescale"),
        ("line.npy --kernel 1,1,1 --dtype int16 --clip -o y.npy", "NaN"),
        (f"huge.npy {COPY} -o y.npy", "2**53"),
        (f"x.png {COPY} --dtype float32", "uint8, uint16"),
        (f"film.tif {COPY}", "--axes"),
        (f"film.tif {COPY} --axes 1,2", "PNG holds one"),
        (f"film.png {COPY}", "animation"),
        (f"rgb.npy {COPY}", "--axes"),
        ("rgb.npy --kernel '1,2;3,4'", "--axes"),
        (f"x.csv {COPY}", "--axes"),
        ("x.csv --kernel 1,2,1", "--axes"),
        ("x.png --kernel '1,2;3,4' --axes 0", "does not fit"),
        (f"x.png {COPY} --axes 2", "counts from 0"),
        (f"x.png {COPY} --axes 1,-1", "twice"),
        (f"x.mat {COPY}", "--variable"),
        ("x.png --kernel x.mat", "--kernel-variable"),
        ("x.png --kernel rgb.png", "one channel"),
        ("x.wav --kernel k.wav", "resample"),
        ("x.png --kernel k.csv", "k.csv: No such file"),
        ("x.png --kernel '1,2;3'", "different lengths"),
        ("x.png --kernel '0,25 0,5 0,25'", "decimal commas"),
        ("x.png --kernel 1,-1 --normalize", "sum"),
        ("x.png --box 2.5", "whole numbers"),
        ("x.png --gaussian 99999999999", "more than"),
        ("x.png --box 10 --size valid", "leaves nothing"),
        ("x.png --box 3 --mode full", "use --size full"),
        ("x.png --box 3 --mode wrap --cval 1", "--mode constant"),
        ("x.png --box 3 --correlate", "needs --kernel"),
        ("x.png --box 3 --columns a", "for CSV"),
        (f"line.npy {COPY} -o y.wav", "--rate"),
        (f"x.wav {COPY} --rate 100 -o y.wav", "does not resample"),
        (f"rgb.png {COPY} -o y.csv", "two axes"),
        (f"x.jpg {COPY}", "JPEG"),
        (f"x.png {COPY} -o y.jpg", "must end in"),
        (f"x.png {COPY} -o x.png", "is an operand"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(capsys, flags, message):
    Path("y.png").write_text("old")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert run(f"-o y.png {flags}") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.usefixtures("samples")
@pytest.mark.parametrize("name", ["x.png", "film.tif", "pages.tif", "x.wav", "x.mat"])
def test_a_file_cut_short_is_refused_or_complete(capsys, name):
    Image.fromarray(GREY).save(
        "pages.tif", append_images=[Image.fromarray(GREY)] * 2, save_all=True
    )
    flags = f"{COPY} --axes 0" + " --variable b" * (name == "x.mat")
    whole, data = result(f"{name} {flags}"), Path(name).read_bytes()
    for length in range(20, len(data), len(data) // 25):
        Path("cut").write_bytes(data[:length])
        if run(f"cut {flags} -o y.npy") == 0:
            assert_array_equal(np.load("y.npy"), whole)
        else:
            assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.usefixtures("samples")
def test_progress_and_an_interruption(monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setattr(slabs, "_gather", interrupt)
    Path("y.png").write_text("old")
    assert run(f"x.png {COPY} -o y.png") == 130
    assert Path("y.png").read_text() == "old"
    assert "filtering:   0%" in capsys.readouterr().err


@pytest.mark.usefixtures("samples")
@pytest.mark.parametrize("flags", ["x.png -o y.npy", "x.wav -o y.npy", "unit.npy -o y.tif"])
def test_a_missing_library_names_the_extra(monkeypatch, capsys, flags):
    for name in ("imagecodecs", "soundfile", "tifffile"):
        monkeypatch.setitem(sys.modules, name, None)
    assert run(f"{flags} {COPY}") == 2
    assert "convgrad[files]" in capsys.readouterr().err


@pytest.mark.usefixtures("samples")
@pytest.mark.parametrize("name", ["x.png", "film.tif", "x.wav", "x.csv", "x.mat", "unit.npy"])
def test_run_points_here(capsys, name):
    assert main(["run", "forward", "--input", name, "--weight", name, "-o", "y.png"]) == 2
    assert "`convgrad filter`" in capsys.readouterr().err
