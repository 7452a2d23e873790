"""Point convolution against the dense one. tests/cpu/trials.py has it inside fences."""

import pickle

import numpy as np
import pytest
from cases import assert_close, assert_same
from cpu.fences import fenced_back_end, fenced_copy
from cpu.tester import planning_for, shuffled
from gathering.clouds import random_cloud

import convgrad as cg
from convgrad import points, reference
from convgrad.cpu.runtime import hosts
from convgrad.jit.threads import borrowing


def operands(rng, coordinates, pairs, inputs=3, outputs=5, dtype="float64"):
    shapes = (len(coordinates), inputs), (outputs, inputs, *pairs.kernel_size), (outputs,)
    shapes += ((len(pairs.coordinates), outputs),)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def step(pairs, x, weight, bias, grad, library=points):
    y, back = library.conv(x, weight, pairs, bias), library.conv_transpose(grad, weight, pairs)
    return y, back, *library.conv_backward(grad, x, weight, pairs)


def scattered(coordinates, features, shape):
    grid = np.zeros((2, features.shape[1], *shape))
    np.moveaxis(grid, 1, -1)[tuple(coordinates.T)] = features
    return grid


def gathered(coordinates, grid):
    return np.moveaxis(grid, 1, -1)[tuple(coordinates.T)]


def cube(count, seed=0):
    cells = np.random.default_rng(seed).permutation(2 * count)[:count]
    return np.stack(np.unravel_index(cells, (2, count // 400 + 1, 20, 20)), 1)


@pytest.mark.parametrize("seed", range(30))
def test_equals_the_dense_convolution(seed):
    rng = np.random.default_rng(seed)
    coordinates, kernel, options = random_cloud(rng, 400, ends=True)
    pairs = points.neighbours(coordinates, kernel, **options)
    plain = reference.points.neighbours(coordinates, kernel, **options)
    x, weight, bias, grad = arrays = operands(rng, coordinates, pairs)
    shape = options.pop("spatial_shape")
    if options.pop("submanifold", False):
        options["padding"], outputs = "same", coordinates
    else:
        counts = reference.conv(
            scattered(coordinates, np.ones((len(x), 1)), shape), np.ones((1, 1, *kernel)), **options
        )
        outputs = np.argwhere(counts[:, 0])
        assert len(pairs) == counts.sum()
    assert_same(pairs.coordinates, outputs)
    grid = scattered(coordinates, x, shape)
    y = reference.conv(grid, weight, bias, **options)
    assert pairs.spatial_shape == y.shape[2:]
    dense = reference.conv_backward(scattered(outputs, grad, y.shape[2:]), grid, weight, **options)
    dx = gathered(coordinates, dense.input)
    for found in (step(pairs, *arrays), step(plain, *arrays, reference.points)):
        for ours, expected in zip(found, (gathered(outputs, y), dx, dx, *dense[1:]), strict=True):
            assert_close(ours, expected, 1e-13)


@pytest.mark.parametrize("shift", [-6, -(2**40) * 6, 2**45 * 6])
def test_a_grid_without_ends_is_the_same_everywhere(shift):
    near, options = cube(500), {"stride": (1, 2, 3), "padding": 1}
    both = np.concatenate([np.add(near, [0, 600, 600, 600]), np.add(near, [0, *[shift] * 3])])
    both[500:, 0] += 2
    one, two = (points.neighbours(rows, 3, **options) for rows in (near, both))
    moved = np.add(one.coordinates, [2, shift, shift // 2, shift // 3])
    assert_same(two.coordinates[len(moved) :], moved)
    x, weight, _, _ = operands(np.random.default_rng(0), near, one)
    y = points.conv(x, weight, one)
    assert_same(points.conv(np.tile(x, (2, 1)), weight, two), np.tile(y, (2, 1)))


def test_a_search_in_many_pieces():
    coordinates = cube(30_000)
    pairs = points.neighbours(coordinates, (3, 1, 2), stride=(2, 1, 1), spatial_shape=(76, 20, 20))
    x, weight, _, _ = operands(np.random.default_rng(0), coordinates, pairs, 1, 1)
    y = reference.conv(scattered(coordinates, x, (76, 20, 20)), weight, stride=(2, 1, 1))
    assert_same(pairs.coordinates, np.argwhere(y[:, 0]))
    assert_close(points.conv(x, weight, pairs), gathered(pairs.coordinates, y), 1e-14)


def test_bits_follow_neither_threads_nor_strides_nor_wrt():
    coordinates = cube(9000)
    pairs = points.neighbours(coordinates, 3, submanifold=True)
    arrays = operands(np.random.default_rng(0), coordinates, pairs, 40, 48, "float32")
    expected = step(pairs, *arrays)
    for threads, order in ((1, "F"), (3, "C"), (64, "C")):
        with planning_for(None, shuffled()), borrowing(threads):
            again = points.neighbours(coordinates, 3, submanifold=True)
            found = step(again, *(np.asarray(a, order=order) for a in arrays))
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    x, weight, _, grad = arrays
    assert_same(points.conv_backward(grad, x, weight, pairs, wrt="weight").weight, expected[3])


def test_new_clouds_share_a_program_and_its_scratch(monkeypatch):
    scratch, weight = [], np.ones((16, 16, 3, 3, 3), "float32")
    run = hosts.Guest.run
    with planning_for(), borrowing(1):
        for count in (70_000, 140_000):
            pairs = points.neighbours(cube(count), 3, submanifold=True)
            x = np.broadcast_to(np.float32(1), (count, 16))
            with monkeypatch.context() as patch:
                patch.setattr(
                    hosts.Guest, "run", lambda *a: scratch.append(a[1].scratch_bytes) or run(*a)
                )
                if scratch:  # Writing another would fail.
                    patch.setattr("convgrad.cpu.runtime.plan.Program", None)
                points.conv_backward(x, x, weight, pairs, wrt=("input", "weight"))
    assert scratch[0] == scratch[1] < 4 << 20


def test_nan_reaches_only_its_neighbours():
    coordinates = cube(600)
    pairs = points.neighbours(coordinates, 3, submanifold=True)
    x, weight, _, _ = operands(np.random.default_rng(0), coordinates, pairs)
    x[0, 1] = np.nan
    near = (abs(coordinates - coordinates[0]) <= [0, 1, 1, 1]).all(1)
    assert_same(np.isnan(points.conv(x, weight, pairs)).any(1), near)


@pytest.mark.parametrize("at_end", [False, True])
def test_a_damaged_table_stays_in_bounds(at_end):
    rng, coordinates = np.random.default_rng(0), cube(600)
    pairs = points.neighbours(coordinates, 3, stride=2)
    arrays = [fenced_copy(a, at_end) for a in operands(rng, coordinates, pairs)]
    shapes = [each.shape for each in step(pairs, *arrays)]
    for most in (700, len(pairs) + 9, 2**31):
        pairs._table = fenced_copy(rng.integers(-most // 8, most, pairs._table.shape, "i4"), at_end)
        with fenced_back_end(at_end):
            assert [each.shape for each in step(pairs, *arrays)] == shapes


@pytest.mark.parametrize("options", [{"submanifold": True}, {"stride": 2, "spatial_shape": 9}])
def test_no_points(options):
    pairs = points.neighbours(np.empty((0, 4), int), 3, **options)
    y, back, dx, dw, db = step(pairs, *operands(np.random.default_rng(0), [], pairs))
    assert (pairs.coordinates.shape, y.shape, back.shape, dx.shape) == (
        (0, 4),
        (0, 5),
        *[(0, 3)] * 2,
    )
    assert_same(dw, np.zeros((5, 3, 3, 3, 3)))
    assert_same(db, np.zeros(5))


def test_points_that_no_window_holds():
    pairs = points.neighbours([[0, 1], [0, 3]], 1, stride=2)
    back = points.conv_transpose(np.ones((0, 4)), np.ones((4, 2, 1)), pairs, [5, 6])
    assert_same(back, np.array([[5.0, 6], [5, 6]]))


@pytest.mark.parametrize(
    ("types", "result"),
    [("u1 f4", "f4"), ("i4 i8", "f8"), ("f4 f8", "f8"), ("f2 f2", "f2"), (">f4 f4", "f4")],
)
def test_types_are_promoted(types, result):
    pairs = points.neighbours(np.array([[0, 1], [0, 2]], "f4"), 3, submanifold=True)
    x, weight = map(np.array, ([[1], [2]], [[[3, 4, 5]]]), types.split())
    assert_same(points.conv(x, weight, pairs), np.array([[14], [11]], result))


def test_pairs_outlive_their_coordinates_and_can_be_sent():
    coordinates = cube(50)
    pairs = points.neighbours(coordinates, 3, submanifold=True)
    x, weight, _, _ = operands(np.random.default_rng(0), coordinates, pairs)
    y, coordinates[:] = points.conv(x, weight, pairs), 0
    sent = pickle.loads(pickle.dumps(pairs))
    assert_same(sent.coordinates, cube(50))
    assert_same(points.conv(x, weight, sent), y)
    assert not pairs.coordinates.flags.writeable and not sent.coordinates.flags.writeable


@pytest.mark.parametrize("damage", [{"pairs": -20}, {"submanifold": True}, {"pairs": 7.0}, {}])
def test_pairs_whose_sizes_disagree_are_refused(damage):
    pairs = points.neighbours(coordinates := cube(600), 3, stride=2)
    x, weight, _, grad = operands(np.random.default_rng(0), coordinates, pairs)
    pairs._links = pairs._links._replace(**damage)
    pairs._table = pairs._table[: int(pairs._links.sides[1].end) - (not damage)]
    with pytest.raises(ValueError, match="the pairs are damaged"):
        points.conv_backward(grad, x, weight, pickle.loads(pickle.dumps(pairs, 0)))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([[0, 1], [0, 2], [0, 1]], {}, r"rows 0 and 2 are duplicates: both are \[0, 1\]"),
        ([[0, 1], [0, 2.5]], {}, r"be integers, but row 1 is \[0.0, 2.5\]"),
        ([[0, np.nan]], {}, "be integers"),
        ([[0, np.inf]], {}, r"2\*\*48"),
        (np.array([[0, 2**64 - 1]], "u8"), {}, r"2\*\*48"),
        ([[0, 1], [0, -1]], {"spatial_shape": 5}, "not be negative.* row 1"),
        ([[0, 5]], {"spatial_shape": 5}, r"spatial_shape \(5,\), but row 0"),
        ([[-1, 0]], {"spatial_shape": 5}, "not be negative"),
        ([[0, 0]], {"spatial_shape": (5, 5)}, "spatial_shape must be one value"),
        ([[0, 0]], {"spatial_shape": 2}, "kernel is larger"),
        ([0, 1], {}, "a row for each point"),
        ([[0] * 6], {}, "1 to 4 positions"),
        ([["0", "1"]], {}, "must hold integers"),
        ([[0, 0]], {"kernel_size": 2, "submanifold": True}, "odd kernel_size"),
        ([[0, 0]], {"stride": 2, "submanifold": True}, "stride 1"),
        ([[0, 0]], {"padding": 2, "submanifold": True}, "is centred"),
        ([[0, 0]], {"padding": "same", "stride": 2}, "needs a spatial_shape"),
        ([[0, 0, 0]], {"kernel_size": 200}, "too large"),
        ([[0, 0]], {"dilation": 2**48}, "extent"),
    ],
)
def test_bad_searches_are_refused(rows, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        points.neighbours(rows, **{"kernel_size": 3} | options)


def test_bad_operands_are_refused():
    pairs = points.neighbours([[0, 0], [0, 1]], 2, stride=2)
    x, weight, grad = np.ones((2, 3)), np.ones((4, 3, 2)), np.ones((1, 4))
    sparse = pytest.importorskip("scipy.sparse")
    calls = {
        r"features must have the shape \(2, 3\).*inputs": lambda: points.conv(x[:1], weight, pairs),
        r"shape \(1, 4\).*outputs": lambda: points.conv_transpose(x, weight, pairs),
        "grad must have": lambda: points.conv_backward(x, x, weight, pairs, wrt="bias"),
        r"the kernel \(2,\)": lambda: points.conv(x, weight[..., :1], pairs),
        r"bias must have shape \(3,\)": lambda: points.conv_transpose(grad, weight, pairs, [1] * 4),
        "a result of neighbours": lambda: points.conv(x, weight, None),
        "real numbers only": lambda: points.conv(x * 1j, weight, pairs),
        "wrt takes": lambda: points.conv_backward(grad, x, weight, pairs, wrt="features"),
        "does not take scipy.sparse": lambda: cg.points.conv(sparse.csr_array(x), weight, pairs),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
