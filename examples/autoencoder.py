"""Squeeze each digit into 16 numbers, and draw it again with transposed convolutions."""

import common
import numpy as np
from matplotlib.figure import Figure

from convgrad import nn, optim, train

CODE = 16
SHOWN = 12


class Decoder(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.expand = nn.Linear(CODE, 32 * 7 * 7, rng=rng)
        self.draw = nn.Sequential(
            nn.ReLU(),
            nn.ConvTranspose2d(32, 16, 4, stride=2, padding=1, rng=rng),
            nn.ReLU(),
            nn.ConvTranspose2d(16, 1, 4, stride=2, padding=1, rng=rng),
        )

    def forward(self, code):
        return self.draw(self.expand(code).reshape(-1, 32, 7, 7))


def main():
    args = common.parser(__doc__, "autoencoder", epochs=8).parse_args()
    (training, _), (held_out, _) = common.digits(args.limit)
    rng = np.random.default_rng(args.seed)
    encoder = nn.Sequential(
        nn.Conv2d(1, 16, 4, stride=2, padding=1, rng=rng),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, stride=2, padding=1, rng=rng),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, CODE, rng=rng),
    )
    decoder = Decoder(rng)
    model = nn.Sequential(encoder, decoder)
    optimizer = optim.Adam(model.parameters(), lr=3e-3)
    batches = train.Batches(training, training, batch_size=32, rng=rng)
    train.fit(model, optimizer, batches, nn.MSELoss(), epochs=args.epochs)

    codes = train.predict(encoder, held_out)
    redrawn = train.predict(decoder, codes)
    error = np.mean(np.square(redrawn - held_out))
    baseline = np.mean(np.square(training.mean(axis=0) - held_out))
    print(f"Held-out squared error: {error:.4f}, against {baseline:.4f} for the average digit")

    walk = train.predict(decoder, np.linspace(codes[0], codes[-1], SHOWN, dtype=np.float32))
    rows = {
        "Held-out digits": held_out[:SHOWN],
        f"Redrawn from {CODE} numbers each": redrawn[:SHOWN],
        "A straight line between two codes": walk,
    }
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, (title, images) in zip(figure.subplots(3), rows.items(), strict=True):
        common.show_row(axes, images, title, vmin=0, vmax=1)
    common.save_figure(figure, args.output)


if __name__ == "__main__":
    main()
