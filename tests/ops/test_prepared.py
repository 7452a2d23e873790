"""`cg.prepare`: filters, their adjoints, operators and streams."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import assert_close, assert_same, random_array, random_case
from scipy.signal import lfilter
from scipy.sparse.linalg import lsqr

import convgrad as cg
from convgrad import reference
from convgrad.cpu import ALGORITHM_NAMES

TOLERANCES = {"float32": 1e-5, "float64": 1e-13, "complex64": 1e-5, "float16": 2e-3}
rng = np.random.default_rng(0)


@pytest.mark.parametrize("seed", range(24))
def test_a_filter_and_its_adjoint_agree_with_the_reference(seed):
    case, dtype = random_case(seed, wide=seed % 2 == 1), list(TOLERANCES)[seed // 2 % 4]
    x, weight, bias, grad = case.arrays(dtype)
    prepared = cg.prepare(weight, bias, **case.options)
    assert_close(prepared(x), reference.conv(x, weight, bias, **case.options), TOLERANCES[dtype])
    dx = reference.conv_grad_input(grad, weight, x.shape, **case.options)
    assert_close(prepared.grad_input(grad, x.shape), dx, TOLERANCES[dtype])


@pytest.mark.parametrize("algorithm", ALGORITHM_NAMES)
def test_one_filter_serves_many_sizes_and_types(algorithm):
    weight, bias = random_array(rng, (48, 40, 3, 3), "float32"), random_array(rng, (48,), "float32")
    options = {"padding": "same", "groups": 2}
    prepared = cg.prepare(weight, bias, algorithm=algorithm, **options)
    for size, dtype in [(7, "float32"), (30, "float32"), (8, "float64"), (7, "uint8")]:
        x = random_array(rng, (1, 80, size, size + 1), dtype)
        y, expected = prepared(x), reference.conv(x, weight, bias, **options)
        assert y.dtype == expected.dtype
        assert_close(y, expected, TOLERANCES[y.dtype.name])


def test_changing_the_weight_or_the_options_afterwards_changes_nothing():
    x, weight, bias = np.ones((1, 1, 6)), np.ones((1, 1, 3)), np.ones(1)
    prepared = cg.prepare(weight, bias, stride=(stride := [2]))
    weight[...], bias[...], stride[0] = 0, 0, 1
    assert_same(prepared(x), np.full((1, 1, 2), 4.0))


def test_filters_of_one_layer_keep_their_own_weights():
    x = np.ones((1, 32, 9, 9), "float32")
    filters = [cg.prepare(np.full((32, 32, 3, 3), n, "float32")) for n in (1, 2, 3)]
    for n, prepared in [*enumerate(filters, 1)] * 2:
        assert_close(prepared(x), np.full((1, 32, 7, 7), 288 * n, "float32"), 1e-5)


def test_a_nan_reaches_only_its_own_windows():
    x, weight = np.ones((1, 32, 12, 12), "float32"), np.ones((32, 32, 3, 3), "float32")
    x[0, 3, 5, 5] = np.nan
    y = cg.prepare(weight, algorithm="winograd")(x)
    assert_same(np.isnan(y), np.isnan(reference.conv(x, weight)))


def test_out_is_filled_and_checked():
    prepared, x, out = cg.prepare(np.ones((1, 1, 2))), np.ones((1, 1, 4)), np.empty((1, 1, 3))
    assert prepared(x, out) is out and (out == 2).all()
    assert prepared.grad_input(out, x.shape, x) is x and x.tolist() == [[[2, 4, 4, 2]]]
    with pytest.raises(ValueError, match="out must have the result's shape"):
        prepared(x, np.empty((1, 1, 4)))


def test_it_is_pickled_and_safe_from_many_threads():
    weight = random_array(rng, (24, 24, 3, 3), "float32")
    inputs = [random_array(rng, (1, 24, 5 + n % 7, 30), "float32") for n in range(40)]
    first = cg.prepare(weight, padding=1)
    expected = list(map(first, inputs))
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(pickle.loads(pickle.dumps(first)), inputs)
    for result, same in zip(results, expected, strict=True):
        assert_same(result, same)


def test_the_packed_forms_go_with_the_filter():
    prepared = cg.prepare(np.ones((16, 16, 3), "float32"))
    prepared(np.ones((1, 16, 50), "float32"))
    forms = [weakref.ref(form) for form in prepared._packed.forms.values()]
    del prepared
    gc.collect()
    assert forms and not any(form() is not None for form in forms)


def test_other_kinds_of_array_are_differentiable():
    torch = pytest.importorskip("torch")
    prepared = cg.prepare(torch.tensor([[[1.0, 2.0]]], requires_grad=True))
    for x in (
        torch.ones(1, 1, 3, requires_grad=True),
        cg.Tensor(np.ones((1, 1, 3)), requires_grad=True),
    ):
        prepared(x).sum().backward()
        assert np.asarray(x.grad).tolist() == [[[1, 3, 2]]]


@pytest.mark.parametrize(
    ("weight", "bias", "options", "message"),
    [
        (np.ones((3, 3)), None, {}, "bare kernel"),
        (np.ones((2, 1, 3)), np.ones(3), {}, r"bias must have shape \(2,\)"),
        (np.ones((3, 1, 3)), None, {"groups": 2}, "groups=2 must divide"),
        (np.ones((1, 1, 3)), None, {"stride": 0}, "stride must be at least 1"),
        (np.ones((1, 1, 3)), None, {"strides": 2}, "unknown option 'strides'"),
        (np.ones((1, 1, 3)), None, {"algorithm": "quick"}, "algorithm must be one of"),
        (np.array([[["a"]]]), None, {}, "convert text to numbers"),
    ],
)
def test_a_bad_filter_is_refused_at_once(weight, bias, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cg.prepare(weight, bias, **options)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_the_operator_is_the_matrix_of_the_filter_without_its_bias(dtype):
    weight, shape = random_array(rng, (3, 2, 3, 2), dtype), (1, 2, 5, 4)
    options = {"padding": 1, "padding_mode": "reflect", "stride": (2, 1)}
    operator = cg.prepare(weight, np.ones(3), **options).operator(shape)
    columns = [
        reference.conv(unit.reshape(shape), weight, **options).ravel() for unit in np.eye(40)
    ]
    matrix = np.stack(columns, axis=1)
    assert (operator.shape, operator.dtype) == (matrix.shape, dtype)
    assert_close(operator @ np.eye(40), matrix, 1e-13)
    assert_close(operator.H @ np.eye(len(matrix)), matrix.conj().T, 1e-13)


@pytest.mark.parametrize("sequence", [list, np.array])
def test_the_operator_takes_any_sequence_as_a_shape(sequence):
    operator = cg.prepare([[[-1.0, 1.0]]]).operator(sequence([1, 1, 3]))
    assert (operator @ [1.0, 2.0, 4.0]).tolist() == [1, 2]


def test_lsqr_undoes_a_blur():
    blur = cg.prepare([[[[0.1, 1.0, 0.2]]]], padding="same").operator((1, 1, 8, 9))
    image = rng.standard_normal(72)
    assert_close(lsqr(blur, blur @ image, atol=1e-14, btol=1e-14)[0], image, 1e-10)


def test_a_stream_is_scipys_fir_filter():
    taps, signal = rng.standard_normal(33), rng.standard_normal(1024)
    stream, block = (
        cg.prepare(taps[None, None, ::-1], padding="causal").stream(),
        np.empty((1, 1, 256)),
    )
    results = []
    for part in signal.reshape(-1, 256):
        block[0, 0] = part  # one buffer, used again as a sound card's would be
        results.append(stream(block))
    assert_close(np.concatenate(results, -1)[0, 0], lfilter(taps, [1], signal), 1e-13)


@pytest.mark.parametrize("seed", range(30))
def test_the_blocks_of_a_stream_join_into_the_whole_signal(seed):
    draw = np.random.default_rng(seed)
    options = {
        name: int(draw.choice([1, 1, 2, 5])) for name in ("stride", "dilation", "input_dilation")
    }
    options["padding"] = ["causal", "causal", "valid", [(7, 0)], [(-3, 0)]][seed % 5]
    time = 1 + seed % 2
    options |= {"layout": ["NWC", "NCW"][seed % 2], "weight_layout": "OIW"}
    weight, bias = random_array(draw, (3, 2, draw.integers(1, 6)), "float64"), np.arange(3.0)
    signal = np.moveaxis(random_array(draw, (2, 2, 60), "float64"), 2, time)
    stream = cg.prepare(weight, bias, **options).stream()
    blocks = np.split(signal, np.sort(draw.integers(0, 61, 9)), time)
    joined = np.concatenate([stream(block) for block in blocks], time)
    assert_close(joined, reference.conv(signal, weight, bias, **options), 1e-13)


@pytest.mark.parametrize(
    ("taps", "length", "options"),
    [
        (1, 4, {}),
        (5, 6, {"stride": 3}),
        (5, 4, {"stride": 3}),
        (2, 10, {"stride": 5}),
        (5, 3, {"input_dilation": 2, "stride": 3}),
        (40, 4, {"algorithm": "fft"}),  # whole numbers, so that each run leads to another
        (5, 3000, {}),
    ],
)
def test_blocks_of_one_length_join_too_and_a_copy_goes_its_own_way(taps, length, options):
    weight, signal = (np.round(9 * rng.standard_normal((2, 2, n))) for n in (taps, 12 * length))
    prepared = cg.prepare(weight, padding="causal", **options)
    blocks = np.split(signal, length * np.array([1, 2, 3, 4, 5, 7, 8, 9, 10, 11]), -1)
    stream, wanted = prepared.stream(), prepared(signal)
    first = [stream(block) for block in blocks[:4]]
    for each in (stream, copy.copy(stream), pickle.loads(pickle.dumps(stream))):
        assert_same(np.concatenate([*first, *map(each, blocks[4:])], -1), wanted)
    with pytest.raises(TypeError, match="float32 block does not continue"):
        stream(blocks[0].astype("f4"))


@pytest.mark.parametrize("mode", ["reflect", "circular", "replicate"])
def test_an_unused_padding_mode_does_not_refuse_a_short_block(mode):
    stream = cg.prepare(np.ones((1, 1, 2)), padding="valid", padding_mode=mode).stream()
    assert stream([[[1.0]]]).shape == (1, 1, 0)
    assert stream([[[2.0, 4.0]]]).tolist() == [[[3, 6]]]


def test_a_bad_block_is_refused_and_the_stream_goes_on():
    stream = cg.prepare(np.ones((1, 1, 2)), padding="causal").stream()
    for bad, message in [(np.ones(4), "bare signal"), (np.ones((1, 2, 4)), "2 channels")]:
        with pytest.raises(ValueError, match=message):
            stream(bad)
    assert stream([[[1.0, 2.0]]]).tolist() == [[[1, 3]]]
    with pytest.raises(ValueError, match="does not continue this stream"):
        stream(np.ones((2, 1, 4)))
    assert stream([[[4.0]]]).tolist() == [[[6]]]


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 1, 3, 3), {"padding": "causal"}, "1-D"),
        ((1, 1, 3), {"padding": "same"}, "no end to pad"),
        ((1, 1, 3), {"padding": "causal", "padding_mode": "reflect"}, "starts from zeros"),
    ],
)
def test_a_filter_that_looks_ahead_has_no_stream(shape, options, message):
    with pytest.raises(ValueError, match=message):
        cg.prepare(np.ones(shape), **options).stream()


def test_a_pytorch_weight_that_numpy_cannot_read():
    torch, narrow = pytest.importorskip("torch"), pytest.importorskip("ml_dtypes").bfloat16
    weight = torch.tensor([[[1.0, 2.0]]], dtype=torch.bfloat16, requires_grad=True)
    y = cg.prepare(weight, weight[0, 0, :1])(np.ones((1, 1, 3), narrow))
    assert y.dtype == narrow and y.tolist() == [[[4, 4]]]
    assert cg.prepare(torch.tensor([[[1j]]]).conj())([[[2.0]]]).tolist() == [[[-2j]]]
    with pytest.raises(TypeError, match="weight"):
        cg.prepare(torch.ones(1, 1, 2).to_sparse())


def test_a_stream_refuses_to_drop_a_gradient_or_to_change_its_type():
    stream = cg.prepare(np.ones((1, 1, 2), "f4"), padding="causal").stream()
    block = np.ones((1, 1, 2), "f4")
    assert stream(block).tolist() == [[[1, 2]]]
    with pytest.raises(TypeError, match="passes no gradient"):
        stream(cg.Tensor(block, requires_grad=True))
    with pytest.raises(TypeError, match="float64 block does not continue this stream of float32"):
        stream(block.astype("f8"))
    assert_same(stream(block), np.full_like(block, 2))


def test_the_plans_of_a_filter_are_bounded_in_bytes():
    prepared = cg.prepare(np.ones((1, 1, 1 << 15), "f4"), algorithm="rows")
    for length in range(200):
        prepared(np.zeros((1, 1, (1 << 15) + length), "f4"))
    held = [call.nbytes for call in prepared._calls._entries.values()]
    assert sum(held) <= 32 << 20 < 200 * min(held)
