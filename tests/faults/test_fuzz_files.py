"""Damaged data files give the values that they spell out, or a ValueError."""

import bz2
import gzip
import io
import math
import struct

import numpy as np
import pytest
from faults.fuzzing import attempt, damage, fuzz

from convgrad import train
from convgrad.bench import reader
from convgrad.cli import files

IDX_TYPES = {8: "B", 9: "b", 11: "h", 12: "i", 13: "f", 14: "d"}
NUMBERS = [b"0", b"1", b"2", b"-", b".", b"e", b"1e999", b"nan", b"inf", b"9" * 14, b"9" * 5000]
WORDS = [*NUMBERS, b" ", b"\n", b"\r", b"\t", b"\x0c", b"\x1c", b"%", b",", b"_", b"\xc2\xa0"]


@pytest.fixture
def holding(tmp_path):
    def write(data):
        path = tmp_path / "data"
        path.unlink(missing_ok=True)  # some file systems flush a file that is overwritten
        path.write_bytes(data)
        return path

    return write


def idx_values(data):
    """The shape and the values, or None if `data` breaks the format."""
    try:
        zeros, code, rank = struct.unpack_from(">HBB", data)
        shape = struct.unpack_from(f">{rank}I", data, 4)
        values = struct.unpack(f">{math.prod(shape)}{IDX_TYPES[code]}", data[4 + 4 * rank :])
        return None if zeros else np.array(values, IDX_TYPES[code]).reshape(shape)
    except (struct.error, KeyError, ValueError):
        return None


@pytest.mark.filterwarnings("error")
def test_idx(holding):
    def check(rng):
        code, shape = rng.choice(list(IDX_TYPES)), rng.choices(range(4), k=rng.randrange(4))
        data = struct.pack(f">HBB{len(shape)}I", 0, code, len(shape), *shape)
        data += rng.randbytes(math.prod(shape) * struct.calcsize(IDX_TYPES[code]))
        data = damage(rng, data) if rng.random() < 0.8 else data
        whole = stored = gzip.compress(data, mtime=0) if rng.random() < 0.4 else data
        if whole != data and rng.random() < 0.5:
            stored = damage(rng, whole)
        result, expected = attempt(train.read_idx, holding(stored)), idx_values(data)
        if stored == whole:
            assert (result is None) == (expected is None)
        if result is not None:
            assert result.shape == expected.shape
            with np.errstate(invalid="ignore"):  # signalling NaNs
                assert np.array_equal(result, expected, equal_nan=True)
        return result is not None

    fuzz(check, 1000)


def market_text(rng):
    form = rng.choice(["coordinate", "array"])
    field = rng.choice(["real", "integer", "complex", "pattern"])
    symmetry = rng.choice(["general", "general", "symmetric", "skew-symmetric", "hermitian"])
    rows = rng.randrange(4)
    columns = rng.randrange(4) if symmetry == "general" else rows
    places = market_places(rows, columns, symmetry)
    sizes = f"{rows} {columns}"
    if form == "coordinate":
        places = rng.sample(places, rng.randint(0, len(places)))
        sizes += f" {len(places)}"
    lines = [f"%%MatrixMarket matrix {form} {field} {symmetry}", "% note", sizes]
    for row, column in places:
        place = [row + 1, column + 1] if form == "coordinate" else []
        value = rng.choices([-3, 0, 7, 12.5], k={"complex": 2, "pattern": 0}.get(field, 1))
        lines.append(" ".join(map(str, place + value)))
    return "\n".join([*lines, ""]).encode()


def market_places(rows, columns, symmetry):
    lowest = {"general": -columns, "skew-symmetric": 1}.get(symmetry, 0)
    return [(r, c) for c in range(columns if rows else 0) for r in range(rows) if r - c >= lowest]


def market_values(data):
    """The shape and the entries of an accepted file, read word by word."""
    text = data.decode(errors="replace").replace("\r", "\n").removesuffix("\x1a")
    banner, *lines = (line.split() for line in text.lstrip().split("\n"))
    form, field, symmetry = (word.lower() for word in banner[-3:])
    sizes, *lines = ([*map(float, line)] for line in lines if line and line[0][0] != "%")
    shape = int(sizes[0]), int(sizes[1])
    if form == "array":
        places = market_places(*shape, symmetry)
        lines = [[r + 1, c + 1, *line] for (r, c), line in zip(places, lines, strict=True)]
    entries = []
    for row, column, *parts in [] if lines == [[0, 0, 0]] else lines:
        value = 1 if field == "pattern" else complex(*parts)
        entries.append((row - 1, column - 1, value))
        if symmetry != "general" and row != column:
            mirrored = {"skew-symmetric": -value, "hermitian": value.conjugate()}
            entries.append((column - 1, row - 1, mirrored.get(symmetry, value)))
    return shape, entries


@pytest.mark.filterwarnings("error")
def test_matrix_market(holding):
    def listed(entries):
        return sorted((int(r), int(c), str(complex(value) + 0)) for r, c, value in entries)

    def check(rng):
        data = market_text(rng)
        start = rng.choice([0, data.index(b"\n"), data.index(b"note"), len(data)])
        data = data[:start] + damage(rng, data[start:], WORDS)
        result = attempt(files.read, holding(data), rng.random() < 0.3)
        if result is None:
            return False
        shape, entries = market_values(data)
        assert result.shape == shape
        if isinstance(result, np.ndarray):
            found = [(r, c, result[r, c]) for r, c in np.argwhere(result)]
            entries = [entry for entry in entries if entry[2]]
        else:
            found = zip(*result.coords, result.data, strict=True)
        assert listed(found) == listed(entries)
        return True

    fuzz(check, 1500)


def test_compressed_matrix_market(holding):
    text = b"%%MatrixMarket matrix array real general\n2 1\n3\n4\n"

    def check(rng):
        data = damage(rng, rng.choice([gzip.compress(text, mtime=0), bz2.compress(text)]))
        result = attempt(files.read, holding(data))
        assert result is None or result.tolist() == [[3], [4]]
        return result is not None

    fuzz(check, 300)


@pytest.mark.filterwarnings("ignore")  # NumPy warns of old spellings in a header
def test_npy(holding):
    words = [*NUMBERS, b"(", b")", b"[", b"'", b"\\", b",", b"True", b"L", b"O", b"(" * 300]

    def check(rng):
        shape, dtype = rng.choices(range(4), k=rng.randrange(4)), rng.choice(["<f4", ">i2", "?"])
        stream = io.BytesIO()
        np.save(stream, np.arange(math.prod(shape)).astype(dtype).reshape(shape).T)
        data = stream.getvalue()
        end = data.index(b"}")
        data = damage(rng, data[:end], words).ljust(end + 8)[: end + 8] + data[end + 8 :]
        data = data if b"}" in data else data[: end + 7] + b"}" + data[end + 8 :]
        result = attempt(files.read, holding(data))
        if result is not None:
            expected = np.load(io.BytesIO(data))
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            assert result.tobytes() == expected.tobytes()
        return result is not None

    fuzz(check, 1000)


@pytest.mark.parametrize(("old", "new"), [(b"Y\1\0", b"Y\1\7"), (b"1, 1), }   ", b"True, 1), }")])
def test_npy_headers_that_look_almost_right(old, new, holding):
    stream = io.BytesIO()
    np.save(stream, np.ones((1, 1)))
    with pytest.raises(ValueError, match="damaged"):
        files.read(holding(stream.getvalue().replace(old, new)))


def test_layer_tables(holding):
    text = b"in_channels,out_channels,size,kernel,stride,groups,transposed\n4,8,9x9,3,2,2,no\n"
    words = [*WORDS, b"x", b'"', b";", b"#", "\N{ARABIC-INDIC DIGIT THREE}".encode()]

    def check(rng):
        layers = attempt(reader.read_layers, holding(damage(rng, text, words)))
        for layer in layers or []:
            assert min(*layer.output_size, *layer.kernel, *layer.stride, layer.groups) >= 1
            assert layer.in_channels % layer.groups == layer.out_channels % layer.groups == 0
        return layers is not None

    fuzz(check, 500)
