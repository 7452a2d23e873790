# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"
"""Triton kernels for plain convolutions with three spatial axes; `launch` adds any that lack.

Triton reads parameter annotations itself, so only compile-time constants have one. A `*_size` is
(N, C, D, H, W) and a `*_step` holds the matching strides. `WINDOW` is (kernel, stride, dilation,
padding), each with a value per axis. One program owns each sum, so there are no atomics.
"""

import triton
import triton.language as tl

# Sums over positions are taken in blocks of this many steps, so that rounding does not pile up.
BLOCK = tl.constexpr(32)


@triton.jit
def _unravel(index, depth, height, width):
    """Split a row-major index into what leads (example or channel) and three coordinates."""
    row = index // width
    plane = row // height
    return plane // depth, plane % depth, row % height, index % width


@triton.jit
def _offset(step, n, c, d, h, w):
    # A view's strides may be far larger than its number of elements.
    space = d.to(tl.int64) * step[2] + h.to(tl.int64) * step[3] + w.to(tl.int64) * step[4]
    return n.to(tl.int64) * step[0] + c.to(tl.int64) * step[1] + space


@triton.jit
def _meet(place, tap, size, WINDOW: tl.constexpr, AXIS: tl.constexpr, BACK: tl.constexpr):
    """Return the input cell that an output meets through a tap (`BACK`: the reverse), if real."""
    stride: tl.constexpr = WINDOW[1][AXIS]
    shift = tap * WINDOW[2][AXIS] - WINDOW[3][AXIS]
    if BACK:
        start = place - shift
        cell = start // stride
        real = (start >= 0) & (start % stride == 0) & (cell < size)
    else:
        cell = place * stride + shift
        real = (cell >= 0) & (cell < size)
    return cell, real


@triton.jit
def _load_grad(grad, size, step, position, channel, live):
    n, d, h, w = _unravel(position, size[2], size[3], size[4])
    return tl.load(grad + _offset(step, n, channel, d, h, w), live, 0.0)


@triton.jit
def _load_patch(x, size, step, grad_size, position, first, column, live, WINDOW: tl.constexpr):
    """Load the im2col matrix of the group whose channels start at `first`."""
    n, d, h, w = _unravel(position, grad_size[2], grad_size[3], grad_size[4])
    c, kd, kh, kw = _unravel(column, WINDOW[0][0], WINDOW[0][1], WINDOW[0][2])
    sd, real_d = _meet(d, kd, size[2], WINDOW, 0, False)
    sh, real_h = _meet(h, kh, size[3], WINDOW, 1, False)
    sw, real_w = _meet(w, kw, size[4], WINDOW, 2, False)
    real = live & real_d & real_h & real_w
    return tl.load(x + _offset(step, n, first + c, sd, sh, sw), real, 0.0)


@triton.jit
def slide(
    source,
    weight,
    target,
    source_size,
    source_step,
    target_size,
    target_step,
    WINDOW: tl.constexpr,
    SOURCES: tl.constexpr,
    TARGETS: tl.constexpr,
    BACK: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SUM: tl.constexpr,
):
    """The forward pass, or with `BACK` the input gradient, on a tile of positions and channels.

    A group has `SOURCES` and `TARGETS` channels. The weight is a contiguous
    (source in its group, *kernel, target channel).
    """
    channels = target_size[1]
    blocks = tl.cdiv(channels, CHANNELS)
    channel = (tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    position = (tl.program_id(0) // blocks * POSITIONS + tl.arange(0, POSITIONS))[:, None]
    n, d, h, w = _unravel(position, target_size[2], target_size[3], target_size[4])
    live = (n < target_size[0]) & (channel < channels)
    first = channel // TARGETS * SOURCES
    total = tl.zeros((POSITIONS, CHANNELS), SUM)
    for row in range(SOURCES * WINDOW[0][0] * WINDOW[0][1]):
        plane = row // WINDOW[0][1]
        c = first + plane // WINDOW[0][0]
        sd, real_d = _meet(d, plane % WINDOW[0][0], source_size[2], WINDOW, 0, BACK)
        sh, real_h = _meet(h, row % WINDOW[0][1], source_size[3], WINDOW, 1, BACK)
        part = tl.zeros((POSITIONS, CHANNELS), SUM)
        for kw in range(WINDOW[0][2]):
            sw, real_w = _meet(w, kw, source_size[4], WINDOW, 2, BACK)
            real = live & real_d & real_h & real_w
            cells = tl.load(source + _offset(source_step, n, c, sd, sh, sw), real, 0.0)
            taps = weight + (row * WINDOW[0][2] + kw) * channels + channel
            product = cells.to(SUM) * tl.load(taps, channel < channels, 0.0).to(SUM)
            # An infinite weight must not reach the cells that a stride skips.
            part += tl.where(real, product, 0.0)
        total += part
    tl.store(target + _offset(target_step, n, channel, d, h, w), total, live)


@triton.jit
def narrow_weight(
    grad,
    x,
    partial,
    grad_size,
    grad_step,
    x_size,
    x_step,
    share,
    WINDOW: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SUM: tl.constexpr,
):
    """The weight gradient over `share` positions, into a contiguous (shares, *weight shape)."""
    columns: tl.constexpr = INPUTS * WINDOW[0][0] * WINDOW[0][1] * WINDOW[0][2]
    blocks, channels = tl.cdiv(columns, COLUMNS), grad_size[1]
    column = (tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS))[:, None, None]
    channel = (tl.program_id(0) // blocks * CHANNELS + tl.arange(0, CHANNELS))[None, None, :]
    first = channel // OUTPUTS * INPUTS
    begin = tl.program_id(1) * share
    end = tl.minimum(begin + share, grad_size[0] * grad_size[2] * grad_size[3] * grad_size[4])
    total = tl.zeros((COLUMNS, 1, CHANNELS), SUM)
    for block in range(begin, end, BLOCK * POSITIONS):
        part = tl.zeros((COLUMNS, POSITIONS, CHANNELS), SUM)
        for start in range(block, tl.minimum(block + BLOCK * POSITIONS, end), POSITIONS):
            position = (start + tl.arange(0, POSITIONS))[None, :, None]
            live = (position < end) & (channel < channels)
            grads = _load_grad(grad, grad_size, grad_step, position, channel, live)
            wanted = live & (column < columns)
            cells = _load_patch(
                x, x_size, x_step, grad_size, position, first, column, wanted, WINDOW
            )
            part += grads.to(SUM) * cells.to(SUM)
        total += tl.sum(part, 1, keep_dims=True)
    place = (tl.program_id(1).to(tl.int64) * channels + channel) * columns + column
    tl.store(partial + place, total, (channel < channels) & (column < columns))


@triton.jit
def tiled_weight(
    grad,
    x,
    target,
    grad_size,
    grad_step,
    x_size,
    x_step,
    WINDOW: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SUM: tl.constexpr,
    PRECISION: tl.constexpr,
    NORM: tl.constexpr,
):
    """One tile of one group's weight gradient, as a matrix product over the positions.

    With `NORM` the tile never leaves the registers: only its norm is stored.
    """
    columns: tl.constexpr = INPUTS * WINDOW[0][0] * WINDOW[0][1] * WINDOW[0][2]
    across, down = tl.cdiv(columns, COLUMNS), tl.cdiv(OUTPUTS, CHANNELS)
    program = tl.program_id(0)
    group = program // (across * down)
    column = (program % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    output = (program // across % down * CHANNELS + tl.arange(0, CHANNELS))[:, None]
    channel, first = group * OUTPUTS + output, group * INPUTS
    end = grad_size[0] * grad_size[2] * grad_size[3] * grad_size[4]
    total = tl.zeros((CHANNELS, COLUMNS), SUM)
    for block in range(0, end, BLOCK * POSITIONS):
        part = tl.zeros((CHANNELS, COLUMNS), SUM)
        for start in range(block, tl.minimum(block + BLOCK * POSITIONS, end), POSITIONS):
            position = start + tl.arange(0, POSITIONS)
            live = (position[None, :] < end) & (output < OUTPUTS)
            grads = _load_grad(grad, grad_size, grad_step, position[None, :], channel, live)
            rows = position[:, None]
            wanted = (rows < end) & (column < columns)
            cells = _load_patch(x, x_size, x_step, grad_size, rows, first, column, wanted, WINDOW)
            part = tl.dot(grads, cells, part, input_precision=PRECISION, out_dtype=SUM)
        total += part
    inside = (output < OUTPUTS) & (column < columns)
    if NORM:
        # Divided by the largest cell, the squares neither overflow nor vanish.
        sizes = tl.where(inside, tl.abs(total), 0.0)
        peak = tl.max(sizes)
        scale = tl.where((peak > 0) & (peak < float("inf")), peak, 1.0)
        sizes = sizes / scale
        tl.store(target + program, tl.sqrt(tl.sum(sizes * sizes)) * scale)
    else:
        tl.store(target + channel * columns + column, total, inside)
