"""How well a classifier did."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def accuracy(predictions: ArrayLike, labels: ArrayLike) -> float:
    """The fraction of examples classified correctly.

    >>> accuracy([[0.1, 0.9], [0.8, 0.2]], [1, 1])
    0.5

    `predictions` are class numbers shaped like `labels`, or scores with the classes on axis 1.
    """
    predicted, true, _ = _classes(predictions, labels, None)
    if true.size == 0:
        raise ValueError("accuracy needs at least one example, but labels is empty")
    return float(np.mean(predicted == true))


def confusion_matrix(
    predictions: ArrayLike, labels: ArrayLike, *, num_classes: int | None = None
) -> NDArray[np.int64]:
    """Counts of examples, with a row for each true class and a column for each predicted one.

    >>> confusion_matrix([0, 1, 0], [0, 1, 1])
    array([[1, 0],
           [1, 1]])

    `predictions` are as for `accuracy`. `num_classes` defaults to the number of scores, or else to
    one more than the largest class seen.
    """
    predicted, true, count = _classes(predictions, labels, num_classes)
    cells = np.bincount(true * count + predicted, minlength=count * count)
    return cells.reshape(count, count).astype(np.int64, copy=False)


def _classes(
    predictions: ArrayLike, labels: ArrayLike, count: int | None
) -> tuple[NDArray[np.int64], NDArray[np.int64], int]:
    """The predicted and true classes as checked, flat arrays, and how many classes there are."""
    predicted, true = np.asarray(predictions), np.asarray(labels)
    if predicted.ndim > 1 and predicted.shape[:1] + predicted.shape[2:] == true.shape:
        if np.isnan(predicted).any():
            raise ValueError("predictions contain NaN, so no class has the highest score")
        count = predicted.shape[1] if count is None else count
        predicted = predicted.argmax(axis=1)
    if predicted.shape != true.shape:
        raise ValueError(
            f"predictions must have the shape of labels, {true.shape}, or hold scores with one "
            f"more axis, at position 1, but have shape {predicted.shape}"
        )
    predicted, true = _whole("predictions", predicted), _whole("labels", true)
    if count is None:
        count = 1 + int(max(predicted.max(initial=-1), true.max(initial=-1)))
    for name, classes in (("labels", true), ("predictions", predicted)):
        outside = classes[(classes < 0) | (classes >= count)]
        if outside.size:
            raise ValueError(f"{name} must lie between 0 and {count - 1}, but one is {outside[0]}")
    return predicted, true, count


def _whole(name: str, classes: NDArray[Any]) -> NDArray[np.int64]:
    if classes.size and classes.dtype.kind not in "biu":
        raise TypeError(f"{name} must be integer class numbers, but have type {classes.dtype}")
    return classes.astype(np.int64).ravel()
