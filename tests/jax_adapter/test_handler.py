"""XLA runs a program without Python, once Python has run it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import convgrad as cg
from convgrad.ops import dense

jax = pytest.importorskip("jax")


@pytest.fixture
def asked(monkeypatch):
    """Lists the calls that came to Python."""
    calls, fill = [], dense.fill
    monkeypatch.setattr(dense, "fill", lambda *a: calls.append(a[0]) or fill(*a))
    return calls


def weights():
    rng = np.random.default_rng(0)
    plain = rng.standard_normal((1, 1, 9, 9), "float32")
    line = rng.standard_normal(9, "float32")
    return plain, np.outer(line, line)[None, None], plain * np.eye(9, dtype="float32")


def test_each_kind_of_weight_comes_to_python_once(asked):
    x = np.random.default_rng(1).standard_normal((1, 1, 131, 137), "float32")
    function = jax.jit(cg.conv)
    for turn in range(3):
        for weight in weights():
            np.testing.assert_array_equal(function(x, weight), cg.conv(x, weight))
        assert len(asked) == 3, turn


def test_a_new_count_of_threads_is_followed(asked, request):
    before, x = cg.get_num_threads(), np.ones((3, 5, 67), "float32")
    request.addfinalizer(lambda: cg.set_num_threads(before))
    function = jax.jit(lambda x: cg.avg_pool(x, 3))
    for threads, calls in [(1, 1), (1, 1), (3, 2), (3, 2)]:
        cg.set_num_threads(threads)
        np.testing.assert_array_equal(function(x), np.ones((3, 5, 22)))
        assert len(asked) == calls


def test_bad_data_after_good_is_mended():
    rng = np.random.default_rng(0)
    x, grad = (rng.standard_normal((4, 32, 25, 25), "float32") for _ in "xg")

    def gradient(grad, x):
        return cg.conv_grad_weight(grad, x, (32, 32, 3, 3), padding=1, algorithm="winograd")

    function = jax.jit(gradient)
    for value in (1, np.nan, 2):
        x[0, 3, 0, 0] = value
        np.testing.assert_array_equal(function(grad, x), gradient(grad, x))


def test_many_callers_at_once():
    rng = np.random.default_rng(0)
    weight, function = rng.standard_normal((8, 8, 3, 3), "float32"), jax.jit(cg.conv)
    inputs = [rng.standard_normal((2, 8, 20 + 30 * (n % 3), 40), "float32") for n in range(120)]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda x: np.asarray(function(x, weight)), inputs)
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result, cg.conv(x, weight))


def test_a_program_from_the_persistent_cache(tmp_path):
    source = f"""
import jax, convgrad as cg
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
x = jax.numpy.ones((1, 1, 9))
print(jax.jit(lambda x: cg.conv(x, x[..., :4]).sum())(x))
"""
    counts = []
    for _ in range(2):
        assert subprocess.check_output([sys.executable, "-c", source], text=True) == "24.0\n"
        counts.append(len(list(tmp_path.iterdir())))
    assert 0 < counts[0] == counts[1]


def test_the_process_ends_while_a_first_call_is_on_its_way():
    source = """
import jax, jax.numpy as jnp, convgrad as cg
jax.jit(lambda a: cg.conv((a @ a)[None, None], jnp.ones((1, 1, 3, 3))))(jnp.ones((1500, 1500)))
"""
    subprocess.run([sys.executable, "-c", source], check=True, timeout=120)


def test_a_long_loop_of_short_calls_lets_python_see_to_signals(asked):
    x, weight = np.ones((1, 1, 11), "float32"), np.ones((1, 1, 1), "float32")
    function = jax.jit(lambda x: jax.lax.fori_loop(0, 350_000, lambda _, u: cg.conv(u, weight), x))
    np.testing.assert_array_equal(function(x), x)
    assert 3 <= len(asked) <= 10
