"""The plain training loop, and running a model over a data set."""

import math
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tqdm.auto import tqdm

from convgrad.autograd import Tensor, no_grad
from convgrad.nn import Module
from convgrad.nn.arguments import assign
from convgrad.optim import Optimizer
from convgrad.process import completely, uninterrupted
from convgrad.train import generators
from convgrad.train.batches import Batches, resumed_at_end

_bar_locks: dict[int, Any] = {}  # One for each process, so that a fork never inherits it held.


class _Bar(tqdm):  # type: ignore[misc]
    """A progress bar with no thread, and no finaliser in which Python would drop a Ctrl-C."""

    monitor_interval = 0
    __del__ = object.__init__  # It does nothing, and runs no Python code. `with` closes the bar.


def fit(
    model: Module,
    optimizer: Optimizer,
    batches: Iterable[Sequence[ArrayLike]],
    loss: Callable[[Tensor, Any], Tensor],
    *,
    epochs: int = 1,
    progress: bool | None = None,
) -> list[float]:
    """Train `model` on `(input, target)` batches, and return each epoch's mean loss per example.

    >>> from convgrad import nn, optim
    >>> x = np.linspace(-1, 1, 64, dtype=np.float32)[:, None]
    >>> model, batches = nn.Linear(1, 1), Batches(x, 3 * x + 1, batch_size=8)
    >>> optimizer = optim.SGD(model.parameters(), lr=0.2)
    >>> fit(model, optimizer, batches, nn.MSELoss(), epochs=10)[-1] < 1e-6
    True

    The model is put in training mode. `loss(output, target)` gives a batch's mean loss. One that is
    not finite raises `FloatingPointError` before the optimiser acts on it. The progress bar goes
    to standard error, by default only if that is a terminal.

    A step that is cut short, as by Ctrl-C, is taken back, so the run can be saved and resumed. An
    epoch that is resumed after its last batch has the mean NaN.
    """
    if not isinstance(epochs, int | np.integer) or epochs < 0:
        raise ValueError(f"epochs must be a count, but is {epochs!r}")
    model.train()
    device, means = _device(model), []
    rngs = [rng.bit_generator for rng in generators.of_layers(model).values()]
    owners = [module for module in model.modules() if module._buffer_names]
    undo: list[Callable[[], object]] = []  # What leads back to the end of the last whole step.

    def mark() -> None:
        undo[:] = [batches._bookmark()] if isinstance(batches, Batches) else []

    @uninterrupted
    def step() -> None:
        optimizer.step()
        mark()

    _Bar.set_lock(_bar_locks.setdefault(os.getpid(), threading.RLock()))
    hidden = None if progress is None else not progress
    try:
        for epoch in range(1, epochs + 1):
            total, examples = 0.0, 0
            title = f"epoch {epoch}/{epochs}" if epochs > 1 else None
            resumed_at_end.set(False)
            mark()
            with _Bar(batches, title, unit="batch", miniters=1, leave=False, disable=hidden) as bar:
                for number, batch in enumerate(bar, 1):
                    if len(batch) != 2:
                        raise ValueError(
                            f"a batch must be (input, target), but has {len(batch)} items"
                        )
                    undo += _before_forward(owners, rngs)
                    x = Tensor(batch[0], device=device)
                    optimizer.zero_grad()
                    value = loss(model(x), batch[1])
                    mean = float(value.item())
                    if not math.isfinite(mean):
                        raise FloatingPointError(
                            f"the loss is {mean} in batch {number} of epoch {epoch}: "
                            "check the data, or lower the learning rate"
                        )
                    value.backward()
                    step()
                    total, examples = total + mean * len(x), examples + len(x)
                    bar.set_postfix(loss=total / examples, refresh=False)
            if not examples and not resumed_at_end.get():
                raise ValueError(f"batches gave nothing in epoch {epoch}: it is empty, or used up")
            means.append(total / examples if examples else math.nan)
    except BaseException:
        completely(lambda: [action() for action in reversed(undo)])
        raise
    return means


def _before_forward(owners: list[Module], rngs: list[Any]) -> list[Callable[[], object]]:
    """The actions that take back what a forward pass does to buffers and generators."""
    undo: list[Callable[[], object]] = [partial(setattr, rng, "state", rng.state) for rng in rngs]
    for module in owners:
        for name in module._buffer_names:
            undo.append(partial(setattr, module, name, buffer := getattr(module, name)))
            if buffer is not None and buffer.data.flags.writeable:
                undo.append(partial(assign, buffer, buffer.data.copy()))
    return undo


def _device(model: Module) -> str:
    """Where the model takes its input: beside its first parameter or buffer."""
    return next((t.device for t in chain(model.parameters(), model.buffers())), "cpu")


@no_grad
def predict(model: Module, x: ArrayLike, *, batch_size: int = 256) -> NDArray[Any]:
    """The model's outputs for all of `x`, computed in batches, in evaluation mode, with no graph.

    >>> from convgrad import nn
    >>> predict(nn.Dropout(0.9), [[1.0], [2.0], [3.0]], batch_size=2).tolist()
    [[1.0], [2.0], [3.0]]

    Every layer is then put back in the mode that it had.
    """
    batches = Batches(x, batch_size=batch_size, shuffle=False)
    if not len(batches):
        raise ValueError("predict needs at least one example, but x is empty")
    modes = [(module, module.training) for module in model.modules()]
    try:
        device = _device(model)
        model.eval()
        return np.concatenate([model(Tensor(x, device=device)).numpy() for (x,) in batches])
    finally:
        for module, training in modes:
            module.training = training
