"""The speed ratios as a picture."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any

from convgrad.bench.measure import Record
from convgrad.bench.table import times

MAX_BARS = 60  # More layers than this are drawn as a sorted curve.


def _bars(axes: Any, records: list[Record]) -> None:
    families = list(dict.fromkeys(record["family"] for record in records))
    records = sorted(records, key=lambda record: families.index(record["family"]))
    for index, family in enumerate(families):
        rows = [row for row, record in enumerate(records) if record["family"] == family]
        ratios = [records[row]["ratio"] for row in rows]
        label = f"{family}: {times(geometric_mean(ratios))}"
        # Bars start at 1, so a layer that is behind points left.
        widths = [ratio - 1 for ratio in ratios]
        axes.barh(rows, widths, left=1, height=0.72, color=f"C{index % 10}", label=label)
    for row, record in enumerate(records):
        axes.annotate(
            times(record["ratio"]),
            (max(record["ratio"], 1), row),
            xytext=(4, 0),
            textcoords="offset points",
            va="center",
            fontsize=8,
        )
    axes.set_yticks(range(len(records)), [record["name"] for record in records], fontsize=9)
    axes.set_ylim(len(records) - 0.4, -0.6)
    axes.figure.legend(title="geometric mean", loc="outside right center", frameon=False)


def _curve(axes: Any, records: list[Record]) -> None:
    ratios = sorted(record["ratio"] for record in records)
    axes.plot(ratios, [100 * (index + 1) / len(ratios) for index in range(len(ratios))], ".")
    axes.set_ylabel("% of layers at or below this ratio")


def draw(records: list[Record], machine: dict[str, str], path: Path) -> None:
    from matplotlib.figure import Figure

    records = [record for record in records if record["ratio"] is not None]
    if not records:
        raise ValueError("no chart: no peer finished a layer, so there are no ratios to draw")
    few = len(records) <= MAX_BARS
    figure = Figure(figsize=(9, 1.6 + 0.23 * len(records) if few else 5), layout="constrained")
    axes = figure.add_subplot()
    (_bars if few else _curve)(axes, records)

    ratios = [record["ratio"] for record in records]
    low, high = min(0.9, 0.9 * min(ratios)), 1.6 * max(*ratios, 1.5)
    ticks = [m * 10.0**e for e in range(-3, 5) for m in (1, 2, 5) if low <= m * 10.0**e <= high]
    axes.set_xscale("log")
    axes.set_xlim(low, high)
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x", color="0.9")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("fastest peer's time over convgrad's, forward pass and both gradients")
    axes.set_title(
        f"Geometric mean {times(geometric_mean(ratios))}\n"
        f"{machine['CPU']}, threads: {machine['threads']}",
        loc="left",
        fontsize=11,
    )
    figure.savefig(path, dpi=130)
