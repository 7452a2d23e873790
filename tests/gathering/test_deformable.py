"""Deformable convolution. tests/cpu/trials.py compares it with the reference, inside fences."""

import numpy as np
import pytest
from cases import assert_close, assert_same
from cpu.fences import fenced_back_end, fenced_copy
from cpu.tester import planning_for, shuffled
from gathering.clouds import random_deformable

import convgrad as cg
from convgrad import reference
from convgrad.cpu.runtime import hosts
from convgrad.jit.threads import borrowing


def step(library, x, offset, mask, weight, bias, grad, **options):
    y = library.deform_conv(x, offset, weight, bias, mask=mask, **options)
    return y, *library.deform_conv_backward(grad, x, offset, weight, mask=mask, **options)


def layer(batch, channels, outputs, height, width, dtype="float64"):
    """The operands of a 3x3 layer with padding 1."""
    shapes = [(batch, n, height, width) for n in (channels, 18, 9, outputs)]
    shapes[3:3] = (outputs, channels, 3, 3), (outputs,)
    return [np.random.default_rng(n).standard_normal(s).astype(dtype) for n, s in enumerate(shapes)]


def by_grid_sample(torch, x, offset, mask, weight, bias, stride, padding, dilation, groups):
    """The same from PyTorch's own bilinear sampling, on an image with a margin of zeros."""
    batch, channels, *sizes = x.shape
    kernel, space = weight.shape[2:], offset.shape[2:]
    moves = offset.reshape(-1, *kernel, 2, *space)
    taps, cells = np.indices(kernel)[..., None, None], np.indices(space)
    grid = []
    for a in (1, 0):
        plain = torch.tensor(cells[a] * stride[a] - padding[a] + taps[a] * dilation[a])
        grid.append((plain + moves[:, :, :, a] + 1) * 2 / (sizes[a] + 1) - 1)
    images = torch.nn.functional.pad(x.reshape(len(moves), -1, *sizes), (1, 1, 1, 1))
    grid = torch.stack(grid, -1).flatten(1, 3)
    samples = torch.nn.functional.grid_sample(images, grid, align_corners=True)
    samples = samples * mask.reshape(len(moves), 1, -1, space[1])
    columns = samples.reshape(batch, channels * kernel.numel(), *space)
    return torch.conv2d(columns, weight.flatten(1)[..., None, None], bias, groups=groups)


@pytest.mark.parametrize("oracle", ["grid_sample", "torchvision"])
@pytest.mark.parametrize("seed", range(10))
def test_equals_pytorch(seed, oracle):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(seed)
    arrays, options = random_deformable(rng, 2, 7, 9, 4, 3)
    if oracle == "grid_sample":  # Its rounding would choose either slope at a whole offset.
        arrays[1] += 0.01
    x, offset, mask, weight, bias = leaves = [
        torch.tensor(a, requires_grad=True) for a in arrays[:5]
    ]
    if oracle == "torchvision":
        function = pytest.importorskip("torchvision").ops.deform_conv2d
        y = function(x, offset, weight, bias, *list(options.values())[:3], mask)
    else:
        y = by_grid_sample(torch, *leaves, **options)
    expected = y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(arrays[5]))
    for library in (cg, reference):
        for ours, theirs in zip(step(library, *arrays, **options), expected, strict=True):
            assert_close(ours, theirs.numpy(), 1e-12)


def test_without_offsets_it_is_the_plain_convolution():
    x, offset, _, weight, bias, grad = (a.round() for a in layer(2, 4, 3, 6, 7))
    y, dx, _, dmask, dw, db = step(cg, x, 0 * offset, None, weight, bias, grad, padding="same")
    assert dmask is None
    expected = (
        reference.conv(x, weight, bias, padding=1),
        *reference.conv_backward(grad, x, weight, padding=1),
    )
    for pair in zip((y, dx, dw, db), expected, strict=True):
        assert_same(*pair)


def test_a_sample_one_cell_before_the_image_has_a_slope():
    offset = np.array([-1.0, 0]).reshape(1, 2, 1, 1)
    found = cg.deform_conv_backward([[[[1.0]]]], [[[[7.0]]]], offset, [[[[1.0]]]])
    assert found.offset.ravel().tolist() == [7, 0]


@pytest.mark.parametrize("in_image", [False, True])
def test_wild_offsets_sample_nothing_and_nan_stays_in_its_cell(in_image, monkeypatch):
    if in_image:  # No window fits.
        monkeypatch.setattr("convgrad.cpu.gathering.boxes._WINDOW_BYTES", 64)
    arrays = layer(2, 4, 3, 5, 6)
    arrays[1][0, :, 0] = [np.inf, -np.inf, 1e300, -1e300, 2.0**31, -(2.0**32)]
    arrays[1][1, 3, 2, 2] = np.nan
    expected = step(reference, *arrays, padding=1)
    for at_end in (False, True):
        with fenced_back_end(at_end):
            y, dx, *_ = found = step(cg, *(fenced_copy(a, at_end) for a in arrays), padding=1)
        assert (arrays[4] == y[0, :, 0].T).all() and np.isfinite(dx).all()
        assert np.argwhere(np.isnan(y).any(1)).tolist() == [[1, 2, 2]]
        for pair in zip(found, expected, strict=True):
            np.testing.assert_allclose(*pair, atol=1e-12)


def test_bits_follow_neither_threads_nor_strides_nor_wrt():
    x, offset, mask, weight, _, grad = arrays = layer(3, 32, 24, 19, 23, "float32")
    expected = step(cg, *arrays, padding=1)
    for threads, order in ((1, "F"), (3, "C"), (64, "C")):
        with planning_for(None, shuffled()), borrowing(threads):
            found = step(cg, *(np.asarray(a, order=order) for a in arrays), padding=1)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    alone = cg.deform_conv_backward(grad, x, offset, weight, mask=mask, wrt="weight", padding=1)
    assert_same(alone.weight, expected[4])
    assert [each is None for each in alone] == [True, True, True, False, True]


@pytest.mark.parametrize(("channels", "groups", "outputs"), [(3, 3, 3), (70, 70, 70), (12, 4, 8)])
def test_narrow_groups(channels, groups, outputs, monkeypatch):
    """They share vectors, and those may have lanes to spare. Depthwise ones need no tile."""
    x, offset, mask, weight, _, grad = arrays = layer(2, channels, outputs, 9, 35, "float32")
    arrays[3] = weight = weight[:, : channels // groups]
    x[0, 1, 4, 4], options = np.nan, {"padding": 1, "groups": groups}
    found = step(cg, *arrays, **options)
    for ours, expected in zip(found, step(reference, *arrays, **options), strict=True):
        assert_same(np.isnan(ours), np.isnan(expected))
        assert_close(np.nan_to_num(ours), np.nan_to_num(expected), 1e-5)
    alone = cg.deform_conv_backward(grad, x, offset, weight, mask=mask, wrt="weight", **options)
    assert_same(alone.weight, found[4])
    monkeypatch.setattr("convgrad.cpu.gathering.boxes._WINDOW_BYTES", 64)  # No window fits.
    with fenced_back_end(True), borrowing(3):
        y, *others = step(cg, *(fenced_copy(a, True) for a in arrays), **options)
    assert_same(y, found[0])
    for pair in zip(others, found[1:], strict=True):
        assert_close(*map(np.nan_to_num, pair), 1e-5)


def test_scratch_has_a_cap_whatever_the_image(monkeypatch):
    scratch = []
    monkeypatch.setattr(
        hosts.Guest, "run", lambda _, ready, *a: scratch.append(ready.scratch_bytes) or 0
    )
    with planning_for(), borrowing(2):
        for batch, side in ((500, 16), (40, 110), (2, 250), (1, 900)):
            shapes = [(batch, n, side, side) for n in (64, 18, 9, 16)]
            shapes[3:3] = (16, 64, 3, 3), (16,)
            step(cg, *(np.broadcast_to(np.float32(0), shape) for shape in shapes), padding=1)
    assert 0 < max(scratch) < 28 << 20


@pytest.mark.parametrize("shape", [(0, 4, 3, 5, 5), (2, 0, 3, 5, 5), (2, 4, 0, 5, 5)])
def test_empty_operands(shape):
    arrays = layer(*shape)
    for pair in zip(step(cg, *arrays, padding=1), step(reference, *arrays, padding=1), strict=True):
        np.testing.assert_allclose(*pair, strict=True)


def test_bad_calls_are_refused():
    x, offset, mask, weight, _, grad = layer(1, 4, 3, 5, 5)
    calls = {
        r"offset must have the shape \(1, 18, 3, 3\)": lambda: cg.deform_conv(x, offset, weight),
        "2 \\* 9 taps": lambda: cg.deform_conv(x, offset[:, :17], weight, padding=1),
        "divide the input's 4": lambda: cg.deform_conv(x, offset.repeat(3, 1), weight, padding=1),
        "mask must have": lambda: cg.deform_conv(x, offset, weight, mask=offset, padding=1),
        "x must have 4 axes": lambda: cg.deform_conv(x[0], offset, weight),
        "has 2 channels": lambda: cg.deform_conv(x[:, :2], offset, weight),
        r"at most 2\*\*30": lambda: cg.deform_conv(x, offset, weight, stride=2**31),
        "offset must be an array": lambda: cg.deform_conv(x, None, weight),
        "mask is complex": lambda: cg.deform_conv(x, offset, weight, mask=mask * 1j, padding=1),
        "grad must have": lambda: cg.deform_conv_backward(x, x, offset, weight, padding=1),
        "wrt takes": lambda: cg.deform_conv_backward(grad, x, offset, weight, wrt="x"),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
