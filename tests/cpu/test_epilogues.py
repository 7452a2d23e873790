"""Epilogues and packed weights, which the adapters reach through `cpu.plan`."""

from itertools import product

import numpy as np
import pytest
from cases import assert_close, assert_same, random_array
from cpu.fences import fenced_back_end, fenced_copy
from cpu.tester import TINY_CACHES, layer, machine_with, shuffled
from cpu.trials import ALGORITHMS

from convgrad import cpu, reference
from convgrad.geometry import Epilogue, Kind, Op
from convgrad.jit.threads import borrowing

every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)
both_kinds = pytest.mark.parametrize("kind", [Kind.CONV, Kind.TRANSPOSE], ids=lambda k: k.function)

ACTIVATIONS = {"": lambda y: y, "relu": lambda y: np.maximum(y, 0), "relu6": lambda y: y.clip(0, 6)}
LAYERS = {
    "whole vectors": ((2, 32, 9, 34), (32, 16, 3, 3), {"groups": 2}),
    "deep": ((1, 150, 6, 19), (146, 75, 3, 3), {"groups": 2, "padding": 1}),  # several runs a sum
    "strided": ((2, 6, 15, 22), (10, 3, 4, 4), {"groups": 2, "stride": 2}),
    "gaps": ((2, 6, 15, 22), (10, 3, 2, 4), {"groups": 2, "stride": (3, 1)}),
}


def operands_for(case, op, dtype):
    """The source, the weight, the bias or None, and then what else the epilogue takes."""
    rng = np.random.default_rng(1)
    x, weight, _, grad = case.arrays(dtype)
    bias, scale = random_array(rng, (2, *op.shape_of("bias")), dtype)
    residual = random_array(rng, op.shapes[0], dtype)
    extras = [scale] * op.epilogue.scale + [residual] * op.epilogue.residual
    return [
        x if op.kind is Kind.CONV else grad,
        weight,
        bias if op.epilogue.bias else None,
        *extras,
    ]


def definition(case, op, operands):
    source, weight, bias, *rest = (a if a is None else a.astype("f8") for a in operands)
    shape = [-1 if letter == "C" else 1 for letter in case.options["layout"]]
    with np.errstate(invalid="ignore"):
        if op.kind is Kind.CONV:
            y = reference.conv(source, weight, **case.options)
        else:
            y = reference.conv_grad_input(source, weight, case.input_shape, **case.options)
        y = y * rest[0].reshape(shape) if op.epilogue.scale else y
        y = y + bias.reshape(shape) if op.epilogue.bias else y
        return ACTIVATIONS[op.epilogue.activation](y + rest[-1] if op.epilogue.residual else y)


def run(op, operands, at_end=True, kept=None):
    operands = [a if a is None else fenced_copy(a, at_end) for a in operands]
    result = cpu.empty(op.shapes[0], operands[0].dtype)
    cpu.plan(op, *operands, result, kept=kept).run(*operands, result)
    return result


@every_algorithm
@both_kinds
@pytest.mark.parametrize("name", LAYERS)
def test_every_epilogue(name, kind, algorithm):
    flags = product(*[(False, True)] * 3)
    for number, (bias, scale, residual) in enumerate(flags, list(LAYERS).index(name)):
        # Activations, types and layouts take turns, since each combination is a kernel to compile.
        epilogue = Epilogue(bias, scale, residual, list(ACTIVATIONS)[(bias + 2 * scale) % 3])
        dtype, tolerance = ("float16", 2**-11) if number % 3 == 0 else ("float32", 1e-5)
        case, at_end = layer(*LAYERS[name], last=number % 4 < 2), number % 2 == 0
        op = Op(kind, case.conv, algorithm, epilogue=epilogue)
        operands = operands_for(case, op, dtype)
        with fenced_back_end(at_end) as guest:
            result = run(op, operands, at_end)
        assert not guest.doubts
        assert_close(result, definition(case, op, operands), tolerance)


@pytest.mark.parametrize(
    ("kind", "weight", "options"),
    [
        (Kind.CONV, (96, 96, 3, 3), {"padding": 1}),  # several runs a sum
        (Kind.CONV, (96, 1, 3, 3), {"groups": 96}),
        (Kind.TRANSPOSE, (96, 96, 3, 2), {"stride": (2, 3)}),  # phases, and gaps between them
    ],
)
@pytest.mark.parametrize("is_view", [False, True])
def test_a_residual_is_read_where_it_lies(kind, weight, options, is_view):
    case = layer((2, 96, 13, 11), weight, options, last=True)
    op = Op(kind, case.conv, "direct", epilogue=Epilogue(True, True, True, "relu"))
    operands = [fenced_copy(a, True) for a in operands_for(case, op, "float32")]
    if is_view:  # Its strides are then not the result's.
        operands[-1] = operands[-1][:, ::-1]
    with fenced_back_end(True):
        cpu.plan(op, *operands, result := cpu.empty(op.shapes[0], np.dtype("f4"))).run(
            *operands, result
        )
    assert_close(result, definition(case, op, operands), 1e-5)


@every_algorithm
@pytest.mark.parametrize("activation", ["relu", "relu6"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_activation_hides_no_value_that_is_not_finite(value, activation, algorithm):
    case = layer(*LAYERS["whole vectors"])
    op = Op(Kind.CONV, case.conv, algorithm, epilogue=Epilogue(True, activation=activation))
    operands = operands_for(case, op, "float32")
    operands[0][1, 3, 4, 5] = value
    with fenced_back_end(True):
        result, expected = run(op, operands), definition(case, op, operands)
    finite = np.isfinite(expected)
    assert_same(result[~finite], expected[~finite].astype("float32"))
    assert_close(result[finite], expected[finite], 1e-5)


@pytest.mark.parametrize(
    ("kind", "options", "dtype", "epilogue", "message"),
    [
        (Kind.CONV, {}, "float32", Epilogue(activation="sine"), "activation must be"),
        (Kind.CONV, {}, "complex64", Epilogue(scale=True), "no other epilogue"),
        (Kind.TRANSPOSE, {"padding_mode": "reflect"}, "f4", Epilogue(residual=True), "only a bias"),
    ],
)
def test_an_epilogue_that_cannot_be_done_is_refused(kind, options, dtype, epilogue, message):
    case = layer((1, 2, 9), (3, 2, 3), {"padding": 1, **options})
    op = Op(kind, case.conv, epilogue=epilogue)
    with fenced_back_end(True), pytest.raises((TypeError, ValueError), match=message):
        run(op, operands_for(case, op, dtype))


@every_algorithm
@both_kinds
@pytest.mark.parametrize("name", ["deep", "strided"])
def test_a_packed_weight_serves_any_sizes_and_threads(name, kind, algorithm):
    (_, channels, *space), weight_shape, options = LAYERS[name]
    epilogue, kept, constants = Epilogue(True, True), None, None
    with fenced_back_end(True, machine_with(caches=TINY_CACHES), shuffled()) as guest:
        for batch, more, threads in [(1, 0, 1), (3, 5, 7), (2, 11, 64), (1, 0, 1)]:
            case = layer((batch, channels, *(n + more for n in space)), weight_shape, options)
            op = Op(kind, case.conv, algorithm, epilogue=epilogue)
            source, *rest = operands_for(case, op, "float32")
            constants = constants or rest
            kept = kept or cpu.PackedWeight(None, *(fenced_copy(a, True) for a in constants))
            forms = dict(kept.forms)
            with borrowing(threads):
                result = run(op, [source, *constants], kept=kept)
            assert_close(result, definition(case, op, [source, *constants]), 1e-5)
        assert forms.keys() == kept.forms.keys(), "a form was made twice"
        assert not guest.doubts
        if algorithm not in ("winograd", "fft"):  # whose guards read the weight itself
            unread = np.full_like(constants[0], np.nan)
            with borrowing(threads):
                assert_same(run(op, [source, unread, *constants[1:]], kept=kept), result)
    assert forms or algorithm == "fft"
