"""Rewrite the figures of README.md and docs/performance.md from docs/results/CPU/NAME.json.

A region runs from `<!-- results: NAME [VIEW] -->` to `<!-- end -->`, and shows that result for
each CPU that has it. benchmarks/record.py saves them. Run: python tools/tables.py [--check]
"""

import argparse
import json
import re
import sys
import textwrap
from pathlib import Path

from convgrad.bench import report
from convgrad.bench.table import duration, mebibytes, render, times

PAGES = ("README.md", "docs/performance.md")
REGION = re.compile(r"(<!-- results: ([\w-]+) ?(\w*) -->\n).*?(<!-- end -->)", re.DOTALL)
LIBRARIES = {
    "torch": "PyTorch",
    "jax": "JAX",
    "tensorflow": "TensorFlow",
    "onnxruntime": "ONNX Runtime",
    "cv2": "OpenCV",
}


def listed(names):
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def machine(result):
    cpu, threads = result["machine"]["CPU"].split()[0], result["machine"]["threads"]
    vectors = result["machine"]["vectors"].partition(",")[0]
    return (
        f"{cpu.replace('znver', 'AMD Zen ')} ({vectors}, {threads} thread{'s' * (threads != '1')})"
    )


def rated(result):
    return [layer for layer in result["layers"] if layer["ratio"]]


def standing(result):
    return report.standing([(layer["name"], layer["ratio"]) for layer in rated(result)])


def peers(result):
    """Those that were timed, whatever else was installed."""
    timed = {name.partition("/")[0] for layer in result["layers"] for name in layer["times"]}
    return {name: title for name, title in LIBRARIES.items() if name in timed}


def whole(result):
    return result["report"]


def sentences(result):
    return [part for part in result["report"] if isinstance(part, str)]


def families(result):
    rows = [
        {
            "family": family["family"],
            "layers": str(ratio["layers"]),
            "mean ratio": times(ratio["geometric_mean"]),
            "without ratios above 10": times(ratio["mean_without_outliers"]),
            "lowest ratio": times(ratio["minimum"]),
            "ratio, channels first": times((family["first_ratio"] or {}).get("geometric_mean")),
        }
        for family in result["summary"]
        if (ratio := family["ratio"])
    ]
    return [rows, f"Against {listed(peers(result).values())}. {standing(result)}"]


def layers(result):
    rows = [
        {
            "layer": layer["name"],
            "algorithms": layer["algorithms"],
            "step": duration(layer["seconds"]),
            "fastest peer": layer["peer"] or "-",
            "ratio": times(layer["ratio"]),
            "ratio, channels first": times(layer["first_ratio"]),
            "share of floor": f"{1 / layer['over_floor']:.0%}",
            "floor": layer["floor"],
            "peak MiB": mebibytes(layer["peak_bytes"]),
        }
        for layer in result["layers"]
    ]
    return [rows, standing(result), *result["skipped"]]


def limits(result):
    facts = result["machine"]
    versions = [f"{title} {facts[name]}" for name, title in peers(result).items()]
    return [
        f"It reached {facts['float32 peak']} in float32 and {facts['float64 peak']} in float64, "
        f"and copied {facts['copy bandwidth']}. Python {facts['Python']}, {listed(versions)}."
    ]


def headline(result):
    ratios = [layer["ratio"] for layer in rated(result)]
    means = {each["family"]: each["ratio"] for each in result["summary"] if each["ratio"]}
    overall, behind = means.pop("all"), sum(ratio < 1 for ratio in ratios)
    kinds = [f"{name} {times(each['geometric_mean'])}" for name, each in means.items()]
    return [
        f"On {machine(result)}, the forward pass and both gradients run "
        f"**{times(overall['geometric_mean'])}** as fast as the fastest of "
        f"{listed(peers(result).values())}. That is the geometric mean of {len(ratios)} layers, or "
        f"{times(overall['mean_without_outliers'])} without the ratios above 10. It is behind on "
        f"{behind or 'none'} of them, and the lowest is {times(overall['minimum'])}. "
        f"By family: {', '.join(kinds)}."
    ]


def verdict(result):
    return [f"On {machine(result)}. {text}" for text in sentences(result)]


VIEWS = {view.__name__: view for view in (whole, sentences, families, layers, limits)}
PROSE = {view.__name__: view for view in (headline, verdict)}  # these name the machine themselves


def shown(part):
    """Prose is wrapped, and a ratio below 1 is in bold."""
    if isinstance(part, str):
        return textwrap.fill(part, 100, break_on_hyphens=False, break_long_words=False)
    return [
        {
            title: re.sub(r"\b0\.\d+x", r"**\g<0>**", cell) if "ratio" in title else cell
            for title, cell in row.items()
        }
        for row in part
    ]


def caption(result):
    # Only a benchmark that uses one of these two has its version.
    facts, names = result["machine"], ("onnxruntime", "cv2")
    versions = "".join(f", {LIBRARIES[name]} {facts[name]}" for name in names if name in facts)
    return f"**{machine(result)}**{versions}: `{result['command']}`"


def region(root, name, view):
    parts = []
    for path in sorted(root.glob(f"docs/results/*/{name}.json")):
        result = json.loads(path.read_text("utf-8"))
        parts += PROSE[view](result) if view in PROSE else [caption(result), *VIEWS[view](result)]
    return render(list(map(shown, parts or ["Not measured."])), markdown=True)


def rewritten(root, page):
    def fill(match):
        start, name, view, end = match.groups()
        return f"{start}\n{region(root, name, view or 'whole')}\n{end}"

    return REGION.sub(fill, (root / page).read_text("utf-8"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a page would change")
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[1], help="a checkout")
    args = parser.parse_args()
    for page in PAGES:
        text = rewritten(args.root, page)
        if text != (args.root / page).read_text("utf-8"):
            if args.check:
                sys.exit(f"{page} differs from the saved results: run python tools/tables.py")
            (args.root / page).write_text(text, "utf-8")
    print("The pages match the saved results.")


if __name__ == "__main__":
    main()
