"""Reading and writing arrays: real writers' output, damaged files and failed writes."""

import bz2
import gzip
import io
import os
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.io import mmread, mmwrite
from scipy.sparse import coo_array, issparse

from convgrad.cli import files, market

BANNER = "%%MatrixMarket matrix "
REAL = BANNER + "coordinate real general\n"
SAMPLE = REAL + "% a comment\n2 3 3\n1 1 .5\n2 2 -1.25e-20\n1 3 3e9\n"
VALUES = [[0.5, 0, 3e9], [0, -1.25e-20, 0]]


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "a").write_bytes(data.encode() if isinstance(data, str) else data)
        array = files.read(tmp_path / "a", **options)
        return array.toarray() if issparse(array) else array

    return read


def saved(write, array, **options):
    stream = io.BytesIO()
    write(stream, array, **options)
    return stream.getvalue()


@pytest.mark.parametrize("form", [np.asarray, coo_array])
@pytest.mark.parametrize("dtype", [float, complex, int])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
def test_what_scipy_writes(read, form, dtype, symmetry):
    real, imaginary = np.random.default_rng(0).normal(0, 9, (2, 4, 4))
    a = real + 1j * imaginary if dtype is complex else real.astype(dtype)
    a = {
        "general": a[:3],
        "symmetric": a + a.T,
        "skew-symmetric": a - a.T,
        "hermitian": a + a.conj().T,
    }[symmetry]
    assert_array_equal(read(saved(mmwrite, form(a), symmetry=symmetry)), a)


@pytest.mark.parametrize(
    "data",
    [
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\n", "\r"),
        SAMPLE.replace("\n", " \n\n  "),
        SAMPLE.replace(" ", "\t"),
        SAMPLE.upper(),
        "\n" + SAMPLE.lower() + "% the end",
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("comment", "café").encode("latin-1"),
        b"\xef\xbb\xbf" + SAMPLE.replace("comment", "café").encode("latin-1"),
        SAMPLE.replace("comment", "\N{IDEOGRAPHIC FULL STOP}").encode("shift-jis"),
        SAMPLE.replace("\n1 3 3e9", "\n% late\n1.0 3e0 +3e9"),
        gzip.compress(SAMPLE.encode("utf-8-sig"), mtime=0),
        bz2.compress(SAMPLE.encode()),
    ],
)
def test_spellings(read, data):
    assert_array_equal(read(data), VALUES)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (BANNER + "coordinate pattern symmetric\n2 2 2\n1 1\n2 1\n", [[1, 1], [1, 0]]),
        (BANNER + "coordinate pattern general\n1 2 0\n", [[0, 0]]),
        (BANNER + "coordinate integer symmetric\n2 2 1\n1 2 7\n", [[0, 7], [7, 0]]),
        (REAL + "1 2 0\n0 0 0\n", [[0, 0]]),
        (REAL + "1 2 2\n0 0 0\n", [[0, 0]]),
        (REAL + "1 3 3\n1 1 1.0E-20\n1 2 NaN\n1 3 -Infinity\n", [[1e-20, np.nan, -np.inf]]),
        (REAL + "1 1 2\n1 1 2\n1 1 3\n", [[5]]),
    ],
)
def test_quirks(read, text, expected):
    assert_array_equal(read(text), expected)


def test_systemds_overcount(read, capsys):
    assert_array_equal(read(REAL + "2 2 3\n1 2 20.0\n2 1 1.0E-5\n"), [[0, 20], [1e-5, 0]])
    assert "calls for 3 entries, but there are 2" in capsys.readouterr().err
    assert_array_equal(read(REAL + "2 2 4\n1 2 20.0\n"), [[0, 20], [0, 0]])
    lost_row = REAL + "2 2 2\n1 2 20.0\n"
    with pytest.raises(ValueError, match="--allow-short"):
        read(lost_row)
    assert_array_equal(read(lost_row, allow_short=True), [[0, 20], [0, 0]])
    with pytest.raises(ValueError, match="cut off"):
        read(REAL + "2 2 4\n1 1 1.0\n1 2 2.0\n2 1 3.0\n")
    with pytest.raises(ValueError, match="cut off"):
        read(REAL + "1 9 4\n1 2 1.0\n1 4 2.0\n")


def test_a_missing_last_line_break(read, capsys):
    assert_array_equal(read(SAMPLE.rstrip()), VALUES)
    assert "last entry, '1 3 3e9'" in capsys.readouterr().err
    assert_array_equal(read(SAMPLE.rstrip(), allow_short=True), VALUES)
    assert_array_equal(read(REAL + "1 2 0"), [[0, 0]])
    assert not capsys.readouterr().err
    matrix = np.random.default_rng(3).normal(size=(4, 5))
    for form in (np.asarray, coo_array):
        data = saved(mmwrite, form(matrix)).rstrip()
        assert_array_equal(read(data), matrix)
        with pytest.raises(ValueError, match="last number looks cut off"):
            read(data[:-9])


@pytest.mark.parametrize(
    "data",
    [
        SAMPLE.encode(),
        gzip.compress(SAMPLE.encode(), mtime=0),
        bz2.compress(SAMPLE.encode()),
        saved(mmwrite, np.array(VALUES)),
        saved(mmwrite, coo_array(np.array(VALUES))),
        saved(np.save, VALUES),
        (REAL + "3 12 3\n1 1 1.25\n2 11 2.5E-12\n3 12 10.75\n").encode(),
    ],
    ids=["R", "gzip", "bzip2", "array", "coordinate", "npy", "SystemDS"],
)
def test_every_truncation_is_refused(read, data):
    # Text that is cut within its last number may read as a whole file with no last line break.
    last_number = len(data.split()[-1]) if data.startswith(b"%%") else 0
    for length in range(len(data) - last_number):
        with pytest.raises(ValueError, match=r"cut off|empty|MatrixMarket|line"):
            read(data[:length])


def test_damaged_text_is_refused_or_read_as_written():
    rng = np.random.default_rng(1)
    accepted = 0
    for _ in range(1500):
        data = bytearray(SAMPLE.encode())
        data[rng.integers(SAMPLE.index("2 3 3"), len(data))] = rng.choice(list(b"0139.,-e x%\n\0"))
        try:
            matrix = market.parse(bytes(data), False, print).toarray()
        except ValueError:
            continue
        lines = [line.split() for line in data.decode().splitlines() if line.strip()]
        size, *entries = (line for line in lines if not line[0].startswith("%"))
        expected = np.zeros((int(size[0]), int(size[1])))
        for row, column, value in entries:
            expected[int(row) - 1, int(column) - 1] += float(value)
        assert len(entries) == int(size[2])
        assert_array_equal(matrix, expected)
        accepted += 1
    assert accepted > 100


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (SAMPLE + "2 1 4\n", "calls for 3 entries, but there are 4"),
        (SAMPLE.replace(".5", "0,5"), "line 4: .*point for decimals"),
        (SAMPLE.replace(".5", "5%"), "line 4: expected 3 numbers"),
        (SAMPLE.replace("3e9", "3 9"), "line 6: expected 3 numbers"),
        (SAMPLE.replace("2 2 -", "3 2 -"), "line 5: expected a row from 1 to 2"),
        (SAMPLE.replace("2 2 -", "2 0 -"), "line 5: .*column from 1 to 3"),
        (SAMPLE.replace("2 2 -", "1.5 2 -"), "line 5: expected a row"),
        (SAMPLE.replace("2 2 -", "nan 2 -"), "line 5: expected a row"),
        (SAMPLE.replace("real", "pattern"), "line 4: expected 2 numbers"),
        (SAMPLE.replace("general", "symmetric"), "must be square"),
        (SAMPLE.replace("real", "float"), "'float' in place of real"),
        (REAL + f"{10**30} 1 0\n", "must not pass"),
        (REAL + f"2 2 {10**14}\n1 1 1\n", "cut off"),
        (BANNER + f"array real symmetric\n{10**9} {10**9}\n1\n", "cut off"),
        (BANNER + "array real general\n2 2\n1 2\n3 4\n", "line 3: expected 1 number,"),
        (BANNER + "coordinate real symmetric\n2 2 2\n2 1 1\n1 2 1\n", "line 4: .*one triangle"),
        (BANNER + "coordinate real skew-symmetric\n2 2 1\n1 1 1\n", "zeros on its diagonal"),
        ("1,2\n3,4\n", "neither"),
        (pickle.dumps([1.0]), "pickle"),
        (saved(np.save, np.array([{}])), "pickled"),
        (saved(np.save, np.array(["1"])), "convert text"),
        (saved(np.save, VALUES) * 2, "more than that array"),
        (saved(np.save, VALUES).replace(b"3), }" + b" " * 12, b"3000000000000), }"), "cut off"),
        (saved(np.savez, VALUES), "archive"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_refusals(read, data, message):
    with pytest.raises(ValueError, match=message):
        read(data)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("real", "1E310", "too large for float64"),
        ("real", "-2e308", "too large for float64"),
        ("complex", "Inf 1e999", "too large for float64"),
        ("integer", "9" * 400, "too large for float64"),
        ("real", "1e308", "R writes 1e308 for NA"),
        ("real", "-1e308", "R writes -1e308"),
        ("complex", "1e308 0", "R writes"),
        ("integer", 2**53 + 1, "cannot hold this integer"),
        ("unsigned-integer", 2**64 - 1, "cannot hold this integer"),
    ],
)
def test_numbers_that_a_file_cannot_hold(read, field, value, message):
    one = "1 0" if field == "complex" else "1"
    for text in (
        f"coordinate {field} general\n2 1 2\n1 1 {one}\n% note\n2 1 {value}\n",
        f"array {field} general\n2 1\n{one}\n\n{value}\n",
    ):
        with pytest.raises(ValueError, match=f"line 5: .*{message}"):
            read(BANNER + text)


@pytest.mark.parametrize("tiny", ["1e-400", "-.2E-323", "0." + "0" * 330 + "1"])
def test_a_number_that_rounds_to_zero_gets_one_warning(tiny):
    text, said = f"{BANNER}array real general\n4 1\n0.0e-400\n5e-324\n{tiny}\n{tiny}\n", []
    assert market.parse(text.encode(), False, said.append).ravel().tolist() == [0, 5e-324, 0, 0]
    assert len(said) == 1 and said[0].startswith("line 5") and "too small" in said[0]


def test_large_numbers_that_are_meant(read):
    text = BANNER + "array real general\n5 1\n1E308\n1e+308\n-inf\n9007199254740993\n0e-400\n"
    assert read(text).ravel().tolist() == [1e308, 1e308, -np.inf, 2**53, 0]
    text = BANNER + f"array integer general\n2 1\n{2**53}\n{-(2**63)}\n"
    assert read(text).ravel().tolist() == [2**53, -(2**63)]


@pytest.mark.parametrize("dtype", [">f8", "<f2", "u1", "?", "c8"])
def test_npy(read, dtype):
    array = np.asfortranarray(np.arange(24).reshape(2, 3, 4).astype(dtype))
    assert_array_equal(read(saved(np.save, array)), array, strict=True)


@pytest.mark.parametrize("name", ["y.mtx", "new/y.mtx.gz"])
@pytest.mark.parametrize(
    "matrix",
    [
        np.array([[0.1 + 0.2, 5e-324, -1.7976931348623157e308], [np.nan, -np.inf, 0]]),
        np.random.default_rng(2).normal(size=(70, 70)),
        np.array([[1e308, -1e308]]),
        np.float32([[0.1, 1 / 3]]),
        np.array([[1 / 3 + 2j]]),
        np.array([[0.0, 1], [-1, 0]]),
        np.zeros((2, 3)),
    ],
)
def test_matrices_are_written_exactly(tmp_path, name, matrix):
    files.write(tmp_path / name, matrix, 0)
    assert_array_equal(mmread(tmp_path / name, spmatrix=False).toarray(), matrix)
    assert_array_equal(files.read(tmp_path / name).toarray(), matrix)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    (tmp_path / "y.npy").write_text("old")
    with pytest.raises(ValueError, match=r"y\.npy: No space"):
        files.write(tmp_path / "y.npy", np.ones(3), 0)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_replacing_keeps_links_and_permissions(tmp_path):
    (tmp_path / "y.npy").touch(0o600)
    (tmp_path / "link.npy").symlink_to("y.npy")
    files.write(tmp_path / "link.npy", np.ones(3), 0)
    assert_array_equal(np.load(tmp_path / "y.npy"), np.ones(3))
    assert (tmp_path / "y.npy").stat().st_mode & 0o777 == 0o600
