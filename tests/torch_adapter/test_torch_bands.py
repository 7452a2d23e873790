"""Chains of light convolutions, which the compiler cuts into pieces for each core."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from cpu.fences import fenced_back_end  # noqa: E402
from cpu.tester import TINY_CACHES, machine_with  # noqa: E402
from torch import nn  # noqa: E402

from convgrad.torch.compiler import bands  # noqa: E402


@pytest.fixture(autouse=True)
def cuts(monkeypatch):
    """The pieces of each chain that has been cut."""
    found, cut_up, threads = [], bands.cut_up, torch.get_num_threads()

    def noting(*arguments):
        for length, cut in cut_up(*arguments):
            found.extend([cut] * bool(cut))
            yield length, cut

    torch.compiler.reset()
    monkeypatch.setattr(bands, "cut_up", noting)
    yield found
    torch.set_num_threads(threads)


class Block(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        return y + x if y.shape == x.shape else y


class Squeeze(nn.Sequential):
    def forward(self, x):
        return super().forward(x.mean(tuple(range(2, x.ndim)), keepdim=True)) * x


def block(rank, narrow, wide, is_gated=False, group=1, **options):
    conv, norm = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "BatchNorm"))
    layers = [conv(narrow, wide, 1, bias=False), norm(wide), nn.ReLU6()]
    layers += [conv(wide, wide, groups=wide // group, **options), nn.SiLU()]
    layers += [Squeeze(conv(wide, wide, 1), nn.Sigmoid())] * is_gated + [conv(wide, narrow, 1)]
    layers[1].running_mean.normal_()
    return Block(*layers)


def random_model(seed, group=1):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rank, narrow = rng.choice((1, 2, 2, 2, 3)), rng.choice((8, 13, 16))
    layers = [getattr(nn, f"Conv{rank}d")(3, narrow, 3, padding=1)]
    for _ in range(rng.randint(1, 3)):
        kernel = [rng.choice((1, 2, 3, 3, 3, 5)) for _ in range(rank)]
        dilation = [rng.choice((1, 1, 1, 2)) for _ in kernel]
        padding = [k // 2 * d for k, d in zip(kernel, dilation, strict=True)]
        options = {"stride": rng.choice((1, 1, 2, 3)), "padding": padding, "dilation": dilation}
        wide = rng.choice((24, 43, 144))
        options |= {"kernel_size": kernel, "group": group}
        layers.append(block(rank, narrow, wide - wide % group, seed % 2 == 1, **options))
    sizes = [rng.randint(1, (900, 60, 14)[rank - 1]) for _ in range(rank)]
    return nn.Sequential(*layers).eval(), torch.randn(rng.choice((1, 1, 3)), 3, *sizes)


@pytest.mark.parametrize(("seed", "group"), list(enumerate([1] * 8 + [2, 4, 8, 8])))
@torch.no_grad()
def test_any_cut_gives_the_same_bits(seed, group, cuts):
    model, x = random_model(seed, group)
    results = []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        torch.compiler.reset()
        with fenced_back_end(threads == 2, machine=machine_with(caches=TINY_CACHES)):
            results.append(torch.compile(model, backend="convgrad")(x))
    torch.testing.assert_close(results[0], model(x), rtol=1e-5, atol=1e-5)
    assert all(torch.equal(result, results[0]) for result in results)
    assert cuts


@pytest.mark.parametrize(("wide", "group"), [(392, 1), (376, 8)])
@pytest.mark.parametrize(("size", "is_sliced"), [(56, False), (5, True)])
@torch.no_grad()
def test_bands_and_slices_follow_the_weights(size, is_sliced, wide, group, cuts):
    torch.set_num_threads(2)
    model = block(2, 64, wide, group=group, kernel_size=5, padding=2).double().eval()
    x, compiled = torch.randn(1, 64, size, size).double(), torch.compile(model, backend="convgrad")
    for _ in range(2):
        torch.testing.assert_close(compiled(x), model(x))
        for parameter in model.parameters():
            parameter.mul_(-1.5)
    (cut,) = cuts
    assert len(cut) > 1
    assert (len({channels for _, channels in cut}) > 1) == is_sliced


@torch.no_grad()
def test_a_nan_reaches_the_same_cells_as_in_pytorch():
    model, x = block(2, 16, 96, kernel_size=3, padding=1).eval(), torch.randn(2, 16, 40, 40)
    x[1, 3, 20, 0] = np.nan
    assert torch.equal(torch.compile(model, backend="convgrad")(x).isnan(), model(x).isnan())


@torch.no_grad()
def test_a_result_with_another_user_is_kept_whole():
    layers = block(2, 16, 96, kernel_size=3, padding=1).eval()

    def both(x):
        wide = layers[2](layers[1](layers[0](x)))
        return wide, layers[5](layers[3](wide))

    x = torch.randn(1, 16, 40, 40)
    torch.testing.assert_close(torch.compile(both, backend="convgrad")(x), both(x))


@torch.no_grad()
def test_dynamic_shapes_keep_a_chain_for_callers_on_several_threads(cuts):
    model = block(2, 16, 96, kernel_size=3, padding=1).eval()
    compiled = torch.no_grad()(torch.compile(model, backend="convgrad", dynamic=True))
    inputs = [torch.randn(1, 16, size, 50) for size in (40, 41, 47)] * 4
    compiled(inputs[0])
    assert cuts
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(compiled, inputs), strict=True):
            torch.testing.assert_close(result, model(x))


@torch.no_grad()
def test_a_large_image_gets_thin_bands(cuts):
    torch.set_num_threads(2)
    model = block(2, 8, 96, kernel_size=3, padding=1).eval()
    torch.compile(model, backend="convgrad")(torch.randn(1, 8, 360, 640))
    assert max(stop - first for cut in cuts for (first, stop), _ in cut) <= 16


@torch.no_grad()
def test_a_gate_joins_the_layer_after_it(cuts):
    torch.set_num_threads(2)
    model, x = block(2, 16, 96, True, kernel_size=3, padding=1).eval(), torch.randn(3, 16, 40, 40)
    torch.testing.assert_close(torch.compile(model, backend="convgrad")(x), model(x))
    assert len(cuts) == 2
