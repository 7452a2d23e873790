"""Losses. `reduction` is "mean", "sum" or "none"."""

from typing import Any

import numpy as np

from convgrad import autograd
from convgrad.autograd import Tensor, as_tensor
from convgrad.autograd.precision import rounded, wide
from convgrad.autograd.tensor import beside
from convgrad.geometry import Array
from convgrad.geometry.options import parse_int
from convgrad.nn.activations import softplus
from convgrad.nn.arguments import Input, fraction, one_of
from convgrad.nn.fused import label_losses
from convgrad.nn.module import Module


def _check_labels(labels: Array, classes: int) -> None:
    if labels.dtype.kind not in "iu":
        raise TypeError(f"class labels must be integers, not {labels.dtype}")
    if (wrong := labels[(labels < 0) | (labels >= classes)]).size:
        raise ValueError(f"class labels must be from 0 to {classes - 1}, but one is {wrong[0]}")


def one_hot(labels: Input, num_classes: int = -1) -> Any:
    """Add a last axis that is 1 at each label and 0 elsewhere, as int64.

    >>> one_hot([2, 0])
    array([[0, 0, 1],
           [1, 0, 0]])

    By default the classes run up to the largest label. A Tensor gives a Tensor.
    """
    array, classes = as_tensor(labels).numpy(), parse_int("num_classes", num_classes, -1)
    if classes == -1:
        classes = int(array.max(initial=0)) + 1
    _check_labels(array, classes)
    result = (array[..., None] == np.arange(classes)).astype(np.int64)
    return Tensor(result, device=labels.device) if isinstance(labels, Tensor) else result


class _Loss(Module):
    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = one_of("reduction", reduction, ("mean", "sum", "none"))

    def _reduce(self, losses: Tensor, count: float, dtype: np.dtype[Any]) -> Tensor:
        """Losses on inputs of a 16-bit `dtype` are taken in float32, and rounded only here."""
        if self.reduction != "none":
            losses = losses.sum() if self.reduction == "sum" else losses.sum() / (count or np.nan)
        return rounded(losses, dtype)


class _PairedLoss(_Loss):
    def _each(self, x: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Input, target: Input) -> Tensor:
        x, target = beside(x, target), beside(target, x)
        if x.shape != target.shape:  # broadcasting (n, 1) against (n,) would be silently wrong
            raise ValueError(
                f"the input's shape {x.shape} differs from the target's {target.shape}"
            )
        if target.dtype.kind in "biu" and x.dtype.kind in "fV":  # bfloat16 is of kind V.
            target = target.astype(x.dtype)
        dtype = np.add.resolve_dtypes((x.dtype, target.dtype, None))[-1]
        return self._reduce(self._each(wide(x), wide(target)), x.size, dtype)


class MSELoss(_PairedLoss):
    """The squared difference between an input and a target of the same shape.

    >>> MSELoss()([1.0, 2.0], [1.0, 5.0]).item()
    4.5
    """

    def _each(self, x: Tensor, target: Tensor) -> Tensor:
        difference = x - target
        return difference * difference


class L1Loss(_PairedLoss):
    """The absolute difference between an input and a target of the same shape."""

    def _each(self, x: Tensor, target: Tensor) -> Tensor:
        return autograd.abs(x - target)


class BCEWithLogitsLoss(_PairedLoss):
    """Binary cross-entropy between logits, however large, and probabilities."""

    def _each(self, x: Tensor, target: Tensor) -> Tensor:
        return autograd.add((1 - target) * softplus(x), target * softplus(-x))


class _ClassLoss(_Loss):
    weight: Tensor | None

    def __init__(
        self, weight: Input | None = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)
        self.ignore_index = parse_int("ignore_index", ignore_index)

    def _class_weights(self, x: Tensor) -> Array:
        if x.ndim == 0 or x.shape[1] == 0:
            raise ValueError(f"the logits need an axis of classes, but their shape is {x.shape}")
        weight = np.ones(x.shape[1]) if self.weight is None else self.weight.numpy()
        if weight.shape != x.shape[1:2]:
            raise ValueError(f"weight must have the shape {x.shape[1:2]}, not {weight.shape}")
        return weight.astype(x.dtype)

    def _labels(self, target: Tensor, classes: int) -> tuple[Array, Array]:
        """The labels, with 0 in place of those that are ignored, and which of them count."""
        labels = target.numpy()  # They are checked on the host, wherever the logits are.
        counted = labels != self.ignore_index
        labels = np.where(counted, labels, 0)
        _check_labels(labels, classes)
        return labels, counted


class NLLLoss(_ClassLoss):
    """Minus the log-probabilities (batch, classes, *space) at integer labels (batch, *space).

    >>> NLLLoss()([[-0.5, -2.0]], [1]).item()
    2.0

    `weight` and `ignore_index` are as in `CrossEntropyLoss`.
    """

    def forward(self, x: Input, target: Input) -> Tensor:
        x, target = as_tensor(x), as_tensor(target)
        if x.ndim == 1:
            return self.forward(x[None], target if target.ndim else target[None]).reshape(())
        dtype, x = x.dtype, wide(x)
        x = x.astype(np.result_type(x.dtype, 1.0))
        weight = self._class_weights(x)
        if target.shape != (x.shape[0], *x.shape[2:]):
            raise ValueError(
                f"for an input of shape {x.shape} the target must hold labels of shape "
                f"{(x.shape[0], *x.shape[2:])}, but its shape is {target.shape}"
            )
        labels, counted = self._labels(target, x.shape[1])
        grid: Any = np.indices(labels.shape, sparse=True)
        losses = autograd.where(counted, -x[grid[0], labels, *grid[1:]], 0.0) * weight[labels]
        return self._reduce(losses, float(weight[labels[counted]].sum(dtype=float)), dtype)


class CrossEntropyLoss(_ClassLoss):
    """Cross-entropy of logits (batch, classes, *space), however large.

    >>> CrossEntropyLoss()([[1000.0, 0.0]], [1]).item()
    1000.0

    The target holds integer labels (batch, *space), or probabilities in the logits' shape.
    `weight` has one factor for each class, and labels equal to `ignore_index` do not count.
    """

    def __init__(
        self,
        weight: Input | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, ignore_index=ignore_index, reduction=reduction)
        self.label_smoothing = fraction("label_smoothing", label_smoothing)

    def forward(self, x: Input, target: Input) -> Tensor:
        x, given, target = as_tensor(x), target, as_tensor(target)
        if x.ndim == 1:
            loss = self.forward(x[None], beside(given, x)[None])
            return loss.reshape(())
        dtype, x = x.dtype, wide(x)
        x = x.astype(np.result_type(x.dtype, 1.0))
        weight = self._class_weights(x)
        classes, smoothing = x.shape[1], self.label_smoothing
        if target.shape == x.shape:
            shares = beside(given, x).astype(x.dtype) * (1 - smoothing) + smoothing / classes
            return self._reduce(_soft_losses(x, shares, weight), x.size // classes, dtype)
        if target.shape != (x.shape[0], *x.shape[2:]):
            raise ValueError(
                f"for logits of shape {x.shape} the target must hold labels of shape "
                f"{(x.shape[0], *x.shape[2:])} or probabilities, but its shape is {target.shape}"
            )
        labels, counted = self._labels(target, classes)
        losses, _ = label_losses(x, labels=labels)
        if self.weight is not None:
            losses = losses * weight[labels]
        if smoothing:
            losses = losses * (1 - smoothing) + _soft_losses(x, smoothing / classes, weight)
        if not counted.all():
            losses = autograd.where(counted, losses, 0.0)
        return self._reduce(losses, float(weight[labels[counted]].sum(dtype=float)), dtype)


def _soft_losses(x: Tensor, shares: Tensor | float, weight: Array) -> Tensor:
    scores = autograd.log_softmax(x, 1) * -weight.reshape(-1, *[1] * (x.ndim - 2))
    return (scores * shares).sum(1)
