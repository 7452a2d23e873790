"""Forecast a neuron's membrane potential with a recurrent network.

The recording is the one that Matplotlib ships. The network reads it one sample at a time and says
what the potential will be a few samples later. It trains on short windows from the first three
quarters, then runs over the rest in one piece.
"""

import common
import numpy as np
from matplotlib import cbook
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view

from convgrad import nn, optim, train

AHEAD = 4
WINDOW = 40
SHOWN = 600


class Forecaster(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.rnn = nn.RNN(1, 32, batch_first=True, output_size=1, rng=rng)

    def forward(self, x):
        change, _ = self.rnn(x)
        return x + change


def main():
    args = common.parser(__doc__, "rnn", epochs=20).parse_args()
    trace = np.fromfile(cbook.get_sample_data("membrane.dat", asfileobj=False), "<f4")
    split = len(trace) * 3 // 4
    trace = (trace - trace[:split].mean()) / trace[:split].std()
    rng = np.random.default_rng(args.seed)
    windows = sliding_window_view(trace[:split], WINDOW + AHEAD)[::5, :, None]
    windows = rng.permutation(windows)[: args.limit]

    model = Forecaster(rng)
    optimizer = optim.Adam(model.parameters(), lr=5e-3)
    batches = train.Batches(windows[:, :-AHEAD], windows[:, AHEAD:], batch_size=64, rng=rng)
    train.fit(model, optimizer, batches, nn.MSELoss(), epochs=args.epochs)

    present, future = trace[split:-AHEAD], trace[split + AHEAD :]
    forecast = train.predict(model, present[None, :, None])[0, :, 0]
    error, baseline = (np.mean(np.square(guess - future)) for guess in (forecast, present))
    print(f"Held-out squared error: {error:.4f}, against {baseline:.4f} for the last value seen")

    figure = Figure(figsize=(12, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(future[:SHOWN], color="black", label="recorded")
    axes.plot(present[:SHOWN], color="silver", label="last value seen", zorder=1)
    axes.plot(forecast[:SHOWN], color="tab:red", label=f"forecast from {AHEAD} samples before")
    axes.set(xlabel="held-out sample", ylabel="membrane potential (standardised)")
    figure.legend(loc="outside upper center", ncols=3)
    common.save_figure(figure, args.output)


if __name__ == "__main__":
    main()
