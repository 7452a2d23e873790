"""The input gradient that reads a large weight in place."""

import numpy as np
import pytest
from cases import assert_close
from cpu.fences import fenced_back_end, fenced_copy
from cpu.tester import shuffled

import convgrad as cg
from convgrad import reference
from convgrad.jit.threads import borrowing

RNG = np.random.default_rng(0)
LAST = {"layout": "NHWC", "weight_layout": "OHWI"}
# The input's shape, the weight's, and the options.
LAYERS = {
    "image": ((3, 9, 6, 7), (180, 9, 6, 7), {"stride": 2}),
    "many filters": ((1, 261, 1, 1), (601, 261, 1, 1), {}),
    "channels last": ((16, 5, 3, 21), (270, 5, 3, 21), LAST),
    "mixed layouts": ((2, 3, 3, 40), (190, 40, 3, 3), LAST | {"weight_layout": "OIHW"}),
}
VIEWS = [
    lambda a: a,
    np.asfortranarray,
    lambda a: np.flip(np.flip(a).copy()),
    lambda a: np.stack([a, a], -1)[..., 0],
]


def operands(name, dtype):
    shape, weight_shape, options = LAYERS[name]
    weight = RNG.standard_normal(weight_shape).astype(dtype)
    y = cg.explain(shape, weight_shape, **options).output_shape
    return RNG.standard_normal(y).astype(dtype), weight, shape, options


@pytest.mark.parametrize("name", LAYERS)
def test_the_weight_is_not_packed(name):
    _, weight, shape, options = operands(name, "float32")
    with borrowing(1):
        found = cg.explain(shape, weight.shape, **options).grad_input
    assert found.algorithm == "rows" and found.scratch_bytes < weight.nbytes


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", LAYERS)
def test_strides_and_threads_change_no_bit(name, dtype):
    grad, weight, shape, options = operands(name, dtype)
    expected = reference.conv_grad_input(grad.astype(float), weight, shape, **options)
    first = cg.conv_grad_input(grad, weight, shape, **options)
    assert_close(first, expected, 1e-5 if dtype == "float32" else 1e-13)
    with fenced_back_end(True, parallel_for=shuffled()) as guest:
        for threads, view in enumerate(VIEWS, 1):
            arrays = [view(fenced_copy(array, guest.at_end)) for array in (grad, weight)]
            with borrowing(threads):
                assert cg.conv_grad_input(*arrays, shape, **options).tobytes() == first.tobytes()
            guest.turn()


@pytest.mark.parametrize(("first", "second"), ["ef", "fe", "ee", "ib", "Ff"])
def test_other_types_and_a_transpose_with_a_bias(first, second):
    grad, weight, shape, options = operands("many filters", "float32")
    arrays, bias = ((3 * grad).astype(first), (3 * weight).astype(second)), RNG.random(shape[1])
    for given in (arrays, (*arrays, bias)):
        found, expected = (each.conv_transpose(*given, **options) for each in (cg, reference))
        assert found.dtype == expected.dtype
        assert_close(found, expected, 1e-3 if found.dtype == np.float16 else 1e-5)
