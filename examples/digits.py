"""Train a convolutional network to read handwritten digits, from 4,000 MNIST images."""

import time

import common
import numpy as np
from matplotlib.figure import Figure

from convgrad import nn, optim, train


def network(width, rng):
    """Two convolutions and two dense layers, for 28x28 images of ten classes."""
    return nn.Sequential(
        nn.Conv2d(1, width, 3, padding=1, bias=False, rng=rng),
        nn.BatchNorm2d(width),
        nn.MaxPool2d(2),  # Pooling first gives the same result, and leaves ReLU a quarter to do.
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, 3, padding=1, bias=False, rng=rng),
        nn.BatchNorm2d(2 * width),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(2 * width * 7 * 7, 128, rng=rng),
        nn.ReLU(),
        nn.Dropout(0.2, rng=rng),
        nn.Linear(128, 10, rng=rng),
    )


def classify(training, held_out, names, args, width, batch_size):
    """Train on one set, report on the other after each epoch, and plot the result."""
    rng = np.random.default_rng(args.seed)
    model = network(width, rng).to(args.device)
    optimizer = optim.AdamW(model.parameters())
    batches = train.Batches(*training, batch_size=batch_size, rng=rng)
    images, labels = held_out
    print(f"Training on {len(training[1]):,} images, with {len(labels):,} held out.")

    start, accuracies = time.perf_counter(), []
    for epoch in range(args.epochs):
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 + np.cos(np.pi * epoch / args.epochs))
        (loss,) = train.fit(model, optimizer, batches, nn.CrossEntropyLoss())
        scores = train.predict(model, images)
        accuracies.append(train.accuracy(scores, labels))
        print(
            f"Epoch {epoch + 1}: loss {loss:.3f}, held-out accuracy {accuracies[-1]:.1%} "
            f"({time.perf_counter() - start:.1f} s)"
        )
    common.save_figure(plot(accuracies, scores, images, labels, names), args.output)


def plot(accuracies, scores, images, labels, names):
    figure = Figure(figsize=(13.5, 4.6), layout="constrained")
    left, middle, right = figure.subfigures(1, 3)

    axes = left.subplots()
    axes.plot(range(1, len(accuracies) + 1), 100 * np.array(accuracies), "o-")
    axes.set(title=f"Held-out accuracy: {accuracies[-1]:.1%}", xlabel="epoch", ylabel="%")
    axes.locator_params("x", integer=True)

    axes = middle.subplots()
    counts = train.confusion_matrix(scores, labels)
    axes.imshow(np.log1p(counts), cmap="Blues", vmax=1.6 * np.log1p(counts.max()))
    for row, column in np.argwhere(counts):
        axes.text(column, row, counts[row, column], ha="center", va="center", size=8)
    axes.set_xticks(range(10), names, rotation=90 if len(names[0]) > 1 else 0)
    axes.set_yticks(range(10), names)
    axes.set(title="Confusion matrix", xlabel="predicted", ylabel="true")

    right.suptitle("Some mistakes (true: predicted)")
    guesses = scores.argmax(axis=1)
    cells = right.subplots(3, 4).ravel()
    for axes in cells:
        axes.set_axis_off()
    for axes, index in zip(cells, np.flatnonzero(guesses != labels), strict=False):
        axes.imshow(images[index, 0], cmap="gray")
        axes.set_title(f"{names[labels[index]]}: {names[guesses[index]]}", size=9)
    return figure


def main():
    args = common.parser(__doc__, "digits", epochs=6, devices=True).parse_args()
    classify(*common.digits(args.limit), list("0123456789"), args, width=16, batch_size=32)


if __name__ == "__main__":
    main()
