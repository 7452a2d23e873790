"""Make a digit classifier harder to fool by penalising the gradient of its loss to the pixels.

The penalty holds a gradient, so training on it differentiates the convolutions twice. Two networks
start from the same weights and see the same batches, one with the penalty and one without. Each is
then shown digits whose every pixel has been nudged in the direction that raises its loss.
"""

import common
import numpy as np
from matplotlib.figure import Figure

from convgrad import nn, optim, train
from convgrad.autograd import Tensor, grad

PENALTY = 1.0
NUDGES = [0, 0.05, 0.1, 0.15, 0.2]
SHOWN = 8

summed_loss = nn.CrossEntropyLoss(reduction="sum")


def trained(images, labels, penalty, args):
    rng = np.random.default_rng(args.seed)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, padding=2, rng=rng),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1, rng=rng),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 10, rng=rng),
    )
    optimizer = optim.Adam(model.parameters(), lr=3e-3)
    batches = train.Batches(images, labels, batch_size=32, rng=rng)
    for _ in range(args.epochs):
        for pixels, targets in batches:
            x = Tensor(pixels, requires_grad=penalty > 0)
            loss = summed_loss(model(x), targets)
            if penalty:
                (slope,) = grad(loss, [x], create_graph=True)
                loss = loss + penalty * (slope * slope).sum()
            optimizer.zero_grad()
            (loss / len(targets)).backward()
            optimizer.step()
    return model


def main():
    args = common.parser(__doc__, "gradient_penalty", epochs=6).parse_args()
    training, (images, labels) = common.digits(args.limit)
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    panels = figure.subplot_mosaic([["curve", row] for row in ("digits", "Plain", "Penalised")])
    common.show_row(panels["digits"], images[:SHOWN], "Held-out digits")

    for name, penalty in (("Plain", 0), ("Penalised", PENALTY)):
        model = trained(*training, penalty, args)
        x = Tensor(images, requires_grad=True)
        slopes = grad(summed_loss(model(x), labels), [x])[0].numpy()
        nudged = (np.clip(images + nudge * np.sign(slopes), 0, 1) for nudge in NUDGES)
        accuracies = [train.accuracy(train.predict(model, batch), labels) for batch in nudged]
        print(
            f"{name}: squared gradient {np.square(slopes).sum() / len(slopes):.3f}, held-out "
            f"accuracy {accuracies[0]:.1%}, and {accuracies[-1]:.1%} when nudged by {NUDGES[-1]}"
        )
        panels["curve"].plot(NUDGES, 100 * np.array(accuracies), "o-", label=name)
        largest = np.abs(slopes[:SHOWN]).max(axis=(1, 2, 3), keepdims=True)
        scaled = slopes[:SHOWN] / np.maximum(largest, 1e-30)
        common.show_row(panels[name], scaled, f"{name}: gradients", cmap="RdBu", vmin=-1, vmax=1)

    panels["curve"].set(xlabel="nudge to each pixel", ylabel="held-out accuracy (%)")
    panels["curve"].legend()
    common.save_figure(figure, args.output)


if __name__ == "__main__":
    main()
