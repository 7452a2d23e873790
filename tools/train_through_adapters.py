"""Train a small model in PyTorch and in JAX, and check that convgrad did the convolutions.

Each must also reach the loss that the framework reaches alone. Run it with `python -W error`.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

import convgrad.jax
import convgrad.torch

STEPS, RATE = 20, 1.0

_rng = np.random.default_rng(0)
IMAGES = _rng.standard_normal((8, 8, 16, 16), "float32")
TARGETS = np.roll(IMAGES, 1, 3)[..., 2:-2, 2:-2]
WEIGHTS = list(_rng.standard_normal((2, 8, 8, 3, 3), "float32") / 16)


def train_torch() -> list[float]:
    first, second = weights = [torch.tensor(weight, requires_grad=True) for weight in WEIGHTS]
    optimizer, losses = torch.optim.SGD(weights, RATE), []
    for _ in range(STEPS):
        y = torch.conv2d(torch.conv2d(torch.tensor(IMAGES), first).tanh(), second)
        loss = (y - torch.tensor(TARGETS)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def train_jax(conv: Callable[..., Any]) -> tuple[list[float], str]:
    """Return the losses, and the program of a step."""

    def loss(weights: list[Any]) -> Any:
        hidden = jax.numpy.tanh(conv(IMAGES, weights[0], (1, 1), "VALID"))
        return ((conv(hidden, weights[1], (1, 1), "VALID") - TARGETS) ** 2).mean()

    step, weights, losses = jax.jit(jax.value_and_grad(loss)), WEIGHTS, []
    for _ in range(STEPS):
        value, slopes = step(weights)
        weights = [weight - RATE * slope for weight, slope in zip(weights, slopes, strict=True)]
        losses.append(float(value))
    return losses, step.lower(weights).as_text()


def compare(framework: Any, ours: list[float], theirs: list[float]) -> None:
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    assert ours[-1] < ours[0] / 2, ours
    print(f"{framework.__name__} {framework.__version__}: loss {ours[0]:.4f} to {ours[-1]:.4f}")


def main() -> None:
    with convgrad.torch.enabled():
        losses = train_torch()
    report = convgrad.torch.report()
    assert (report.calls("convgrad"), report.calls("pytorch")) == (4 * STEPS, 0), str(report)
    compare(torch, losses, train_torch())

    losses, program = train_jax(convgrad.jax.conv_general_dilated)
    assert "@convgrad" in program and "stablehlo.convolution" not in program
    compare(jax, losses, train_jax(jax.lax.conv_general_dilated)[0])


if __name__ == "__main__":
    main()
