"""Tables and summaries of the benchmark's records."""

from collections.abc import Iterable
from statistics import geometric_mean

from convgrad.bench.measure import Record
from convgrad.bench.table import Report, duration, mebibytes, times

LEGEND = (
    "A step is the forward pass and both gradients. Ratio: the fastest peer's time over ours,\n"
    "each in its better layout. First: the same against PyTorch with both channels first.\n"
    "GFLOP/s and the floor count a direct convolution, so Winograd and FFT can pass the peak."
)
DEVICE_LEGEND = (
    "Timed with device events, with cuDNN's autotuning on and TF32 off for both sides.\n"
    "Ratio: PyTorch's time over ours, each in its better layout. First: both channels first."
)
OUTLIER = 10  # A larger ratio says more about a hole in the rival than about convgrad.


def mean_without_outliers(ratios: Iterable[float]) -> float | None:
    usual = [ratio for ratio in ratios if ratio <= OUTLIER]
    return geometric_mean(usual) if usual else None


def standing(ratios: list[tuple[str, float]]) -> str:
    """The means of some named ratios, and every loss.

    >>> standing([("a", 0.5), ("b", 8), ("c", 16)])
    'Geometric mean: 4.00x, or 2.00x without the 1 above 10x. Behind in 1 of 3: a (0.50x).'
    """
    values = [ratio for _, ratio in ratios]
    text = f"Geometric mean: {geometric_mean(values):.2f}x"
    if (usual := mean_without_outliers(values)) and max(values) > OUTLIER:
        text += (
            f", or {times(usual)} without the {sum(v > OUTLIER for v in values)} above {OUTLIER}x"
        )
    if losses := [f"{name} ({times(ratio)})" for name, ratio in ratios if ratio < 1]:
        return f"{text}. Behind in {len(losses)} of {len(values)}: {'; '.join(losses)}."
    return f"{text}. Behind in none of {len(values)}; the lowest is {times(min(values))}."


def _statistics(records: list[Record], key: str) -> Record | None:
    rated = [record for record in records if record[key] is not None]
    if not rated:
        return None
    worst = min(rated, key=lambda record: record[key])
    return {
        "layers": len(rated),
        "geometric_mean": geometric_mean(record[key] for record in rated),
        "mean_without_outliers": mean_without_outliers(record[key] for record in rated),
        "level_or_ahead": sum(record[key] >= 1 for record in rated) / len(rated),
        "minimum": worst[key],
        "worst": worst["name"],
    }


def summarise(records: list[Record]) -> list[Record]:
    """Statistics of both ratios for each family, and last for all layers."""
    families: dict[str, list[Record]] = {}
    for record in records:
        families.setdefault(record["family"], []).append(record)
    return [
        {"family": family, **{key: _statistics(members, key) for key in ("ratio", "first_ratio")}}
        for family, members in (*families.items(), ("all", records))
    ]


def _summary(records: list[Record]) -> Report:
    def cells(figures: Record | None, *titles: str) -> dict[str, str]:
        if not figures:
            return dict.fromkeys(titles, "-")
        mean, level = times(figures["geometric_mean"]), f"{figures['level_or_ahead']:.1%}"
        worst = f"{times(figures['minimum'])} {figures['worst']}"
        return dict(zip(titles, (mean, level, worst), strict=True))

    rows = [
        {"family": family["family"], "layers": str(family["ratio"]["layers"])}
        | cells(family["ratio"], "geometric mean", "at least 1x", "worst")
        | {f"mean of those up to {OUTLIER}x": times(family["ratio"]["mean_without_outliers"])}
        | cells(family["first_ratio"], "first: mean", "first: at least 1x", "first: worst")
        for family in summarise(records)
        if family["ratio"]
    ]
    return [rows] if rows else []


def _notes(record: Record) -> str:
    return "; ".join(f"{name} {note}" for name, note in record["notes"].items())


def checks(records: list[Record]) -> Report:
    """Whether the results that were timed are right."""
    if wrong := [record for record in records if record.get("wrong")]:
        return [
            f"WRONG RESULTS in {record['name']}, relative error "
            f"{record['error'] or float('nan'):.1e}: {record['flags']}"
            for record in wrong
        ]
    errors = [record["error"] for record in records if record["error"] is not None]
    if not errors:
        return ["Results were not checked: nothing else ran to compare them with."]
    return [
        f"Results agree in all {len(errors)} checked rows of {len(records)}; "
        f"the largest relative difference is {max(errors):.1e}."
    ]


def _costs(record: Record) -> dict[str, str]:
    return {
        "GFLOP/s": f"{record['gflops']:.1f}",
        "of peak": f"{record['share_of_peak']:.0%}",
        "over floor": times(record["over_floor"]),
        "floor": record["floor"],
        "peak MiB": mebibytes(record["peak_bytes"]),
    }


def comparison(records: list[Record], on_device: bool = False) -> Report:
    rows = [
        {
            "layer": record["name"],
            "algorithms": record["algorithms"],
            "channels": record["layout"],
            "step": duration(record["seconds"]),
            **({} if on_device else _costs(record)),
            "fastest peer": record["peer"] or "-",
            "its step": duration(record["peer_seconds"]),
            "ratio": times(record["ratio"]),
            "first": times(record["first_ratio"]),
            "notes": _notes(record),
        }
        for record in records
    ]
    summary = _summary(records) if len(records) > 1 else []
    return [rows, *summary, DEVICE_LEGEND if on_device else LEGEND, *checks(records)]


def _worst_ten(records: list[Record], key: str, title: str) -> Report:
    rated = sorted((each for each in records if each[key] is not None), key=lambda each: each[key])
    rows = []
    for record in rated[:10]:
        layout = "first" if key == "first_ratio" else record["layout"]
        rows.append(
            {
                "layer": record["name"],
                "ratio": times(record["ratio"]),
                "first": times(record["first_ratio"]),
                "step": duration(record["times"][f"convgrad/{layout}"]),
                "algorithms": record["algorithms_by_layout"][layout],
                "flags": record["flags"],
            }
        )
    return [title, rows] if rows else []


def sweep(records: list[Record]) -> Report:
    if not any(record["ratio"] for record in records):
        return comparison(records)
    return [
        *_summary(records),
        *_worst_ten(records, "ratio", "The worst layers, each side in its better layout:"),
        *_worst_ten(records, "first_ratio", "The worst layers with channels first:"),
        *(f"{each['name']}: {_notes(each)} ({each['flags']})" for each in records if each["notes"]),
        *checks(records),
    ]


def algorithms(records: list[Record]) -> Report:
    names = dict.fromkeys(name for each in records for name in (*each["times"], *each["skipped"]))
    rows = [
        {
            "layer": record["name"],
            "channels": record["layout"],
            "auto chose": record["algorithms"],
            "auto": duration(record["seconds"]),
            **{name: duration(record["times"].get(name)) for name in names},
            **{name: why for name, why in record["skipped"].items() if why == "slow"},
            "best forced": record["best"] or "-",
            "auto over best": times(record["over_best"]),
        }
        for record in records
    ]
    report: Report = [rows, "A dash: cannot serve. Slow: dropped after timing one example."]
    if rated := [record for record in records if record["over_best"] is not None]:
        worst = max(rated, key=lambda record: record["over_best"])
        close = sum(record["over_best"] <= 1.15 for record in rated)
        report.append(
            f"Auto is within 15% of the best forced step in {close} of {len(rated)} rows; "
            f"worst: {times(worst['over_best'])}, {worst['name']} with channels {worst['layout']}."
        )
    return [*report, *checks(records)]


def scaling(records: list[Record]) -> Report:
    rows = [
        {
            "layer": record["name"],
            "channels": record["layout"],
            "step": duration(record["base"]["seconds"]),
            "10x batch": times(record["batch"]["growth"]),
            "10x area": times(record["area"]["growth"]),
            "its arithmetic": times(record["area"]["work_growth"]),
            "scratch MiB": mebibytes(record["base"]["scratch_bytes"]),
            "at 10x batch": mebibytes(record["batch"]["scratch_bytes"]),
            "at 10x area": mebibytes(record["area"]["scratch_bytes"]),
        }
        for record in records
    ]
    cases = [(record, case) for record in records for case in ("base", "batch", "area")]
    steepest, case = max(cases, key=lambda pair: pair[0][pair[1]]["growth"])
    scratch = max(record[case]["scratch_bytes"] for record, case in cases)
    return [
        rows,
        f"Time grows at most {times(steepest[case]['growth'])} ({steepest['name']}, {case}); "
        f"scratch is at most {mebibytes(scratch)} MiB.",
    ]
