"""`convgrad bench`: choose the layers, measure them, and write the results."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

import convgrad as cg
from convgrad.bench import chart, floor, measure, reader, report
from convgrad.bench.layer import Layer
from convgrad.bench.operands import LAYOUTS
from convgrad.bench.remote import PEERS, PeerProcess
from convgrad.bench.sweep import sweep_layers
from convgrad.bench.table import Report, render
from convgrad.bench.timing import Pace
from convgrad.cli import info
from convgrad.cpu.conv import planner

SWEEP_PACE = Pace(rounds=2, turn=0.02, pause=0.015)  # Many small layers, so short turns.


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, got {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a positive number of seconds, got {text!r}")


def _names(text: str) -> list[str]:
    return [name.strip().lower() for name in text.split(",") if name.strip()]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Time forward pass and both gradients beside PyTorch, JAX and TensorFlow."
    add = parser.add_argument_group("which layers (default: the built-in suite)").add_argument
    add("file", nargs="?", type=Path, help=f"a CSV file with columns {', '.join(reader.COLUMNS)}")
    add("--sweep", type=_count, metavar="N", help="N random layers, against PyTorch")
    add("--seed", type=int, default=0, help="the sweep's seed (default 0)")
    add("--only", type=_names, action="extend", metavar="A,B", help="these layers or families")
    add("--list", action="store_true", help="print the layers without timing them")

    add = parser.add_argument_group("one layer (per-axis values are written 56x56)").add_argument
    for column in reader.COLUMNS:
        if column not in ("name", "family", "transposed"):
            text = f"default {reader.DEFAULTS[column]}" if column in reader.DEFAULTS else "required"
            add(f"--{column.replace('_', '-')}", help=text)
    add("--transposed", action="store_const", const="yes", help="a transposed convolution")

    group = parser.add_argument_group("what to measure")
    add = group.add_mutually_exclusive_group().add_argument
    add("--algorithms", action="store_true", help="force each algorithm and compare with auto")
    add("--scaling", action="store_true", help="ten times the batch, and ten times the area")
    add = group.add_argument
    add("--device", default="cpu", type=str.lower, choices=("cpu", "cuda"))
    add("--per-example", action="store_true", help="with cuda: only per-example weight gradients")
    add("--algorithm", default="auto", type=str.lower, help="a name that convgrad.explain prints")
    add("--layout", choices=LAYOUTS, help="only channels first or last (default: both)")
    add("--peers", type=_names, metavar="A,B", help=f"{', '.join(PEERS)} or none")
    add("--threads", type=_count, metavar="N", help="for every contestant (default: all cores)")
    add("--rounds", type=_count, metavar="N", help="turns for each (default 3; 2 in a sweep)")
    add("--time-limit", type=_seconds, default=20.0, metavar="S", help="for a peer's step (20 s)")

    add = parser.add_argument_group("where to save the results").add_argument
    add("--json", type=Path, metavar="FILE", help="every measurement")
    add("--markdown", type=Path, metavar="FILE", help="the tables")
    add("--chart", type=Path, metavar="FILE", help="the ratios, as .png, .svg or .pdf")


def _choose_layers(args: argparse.Namespace) -> list[Layer]:
    cells = {name: text for name in reader.COLUMNS if (text := getattr(args, name, None))}
    if sum(map(bool, (cells, args.file, args.sweep))) > 1:
        raise ValueError("give only one of: a file, --sweep, or the flags of one layer")
    if cells:
        layers = [reader.parse_layer(cells)]
    elif args.sweep:
        layers = sweep_layers(args.sweep, args.seed)
    else:
        layers = reader.read_layers(args.file) if args.file else reader.suite()
    if not args.only:
        return layers

    def labels(layer: Layer) -> set[str]:
        return {layer.name.lower(), layer.family.lower()}

    if unknown := set(args.only).difference(*map(labels, layers)):
        families = ", ".join(dict.fromkeys(layer.family for layer in layers))
        raise ValueError(
            f"--only: no layer or family is named {min(unknown)!r}; "
            f"the families are {families}, and --list shows the layers"
        )
    return [layer for layer in layers if labels(layer).intersection(args.only)]


def _wanted_peers(args: argparse.Namespace) -> tuple[str, ...]:
    if args.algorithms or args.scaling or args.peers == ["none"]:
        return ()
    if args.peers is None:
        return ("torch",) if args.sweep or args.device == "cuda" else tuple(PEERS)
    for peer in args.peers:
        if peer not in PEERS:
            raise ValueError(
                f"--peers takes any of {', '.join(PEERS)}, or none alone; got {peer!r}"
            )
        if not find_spec(peer):
            raise ValueError(f"--peers: {peer} is not installed")
    return tuple(args.peers)


def _check_device(args: argparse.Namespace) -> None:
    if args.device == "cpu":
        planner.check_name(args.algorithm)
        if args.per_example:
            raise ValueError("--per-example needs --device cuda")
    elif (
        args.algorithms
        or args.scaling
        or args.chart
        or {"jax", "tensorflow"} & {*(args.peers or ())}
    ):
        raise ValueError(
            "--algorithms, --scaling, --chart, JAX and TensorFlow are only for the CPU"
        )
    elif not find_spec("torch"):
        raise ValueError("--device cuda needs PyTorch: pip install 'convgrad[gpu]'")


def _prepare_outputs(args: argparse.Namespace, peers: tuple[str, ...]) -> None:
    """Fail now rather than after minutes of timing."""
    if args.chart:
        if not peers:
            raise ValueError("--chart draws ratios to a peer, and this run has no peer")
        if not find_spec("matplotlib"):
            raise ValueError("--chart needs matplotlib: pip install 'convgrad[bench]'")
        if args.chart.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--chart must end in .png, .svg or .pdf, got {args.chart.name!r}")
    for path in filter(None, (args.json, args.markdown, args.chart)):
        if path.is_dir():
            raise ValueError(f"{path} is a folder; give the name of a file")
        if args.file and path.exists() and path.samefile(args.file):
            raise ValueError(f"{path} holds the layers; save the results under another name")
        path.parent.mkdir(parents=True, exist_ok=True)


def _limits(layers: list[Layer]) -> Iterator[tuple[str, str]]:
    threads = cg.get_num_threads()
    for dtype in sorted({layer.dtype for layer in layers}):
        yield f"{dtype} peak", f"{floor.peak_gflops(dtype, threads):.0f} GFLOP/s"
    yield "copy bandwidth", f"{floor.copy_bandwidth(threads) / 1e9:.1f} GB/s"


def _with_progress(layers: list[Layer]) -> Iterator[Layer]:
    # A log keeps every redraw, so it gets few, and none from a short run.
    live = sys.stderr.isatty()
    wait = 0 if live else 30
    with tqdm(layers, unit="layer", leave=not live, delay=wait, mininterval=wait) as bar:
        for layer in bar:
            bar.set_description(layer.name, refresh=live)
            yield layer


def run(args: argparse.Namespace) -> int:
    layers = _choose_layers(args)
    if args.list:
        for layer in layers:
            print(f"{layer.name:<17} {layer.family:<14} {layer.flags()}")
        return 0
    _check_device(args)
    wanted = _wanted_peers(args)
    peers = tuple(filter(find_spec, wanted))
    _prepare_outputs(args, peers)
    if args.threads:
        cg.set_num_threads(args.threads)

    measure_layer: Callable[[Layer, measure.Setup], list[measure.Record]]
    tabulate: Callable[[list[measure.Record]], Report]
    gpu: dict[str, str] = {}
    if args.device == "cuda":
        from convgrad.bench import device

        gpu = device.describe(args.algorithm)
        measure_layer = partial(device.compare, per_example=args.per_example)
        tabulate = partial(report.comparison, on_device=True)
    elif args.algorithms:
        measure_layer, tabulate = measure.algorithms, report.algorithms
    elif args.scaling:
        measure_layer, tabulate = measure.scaling, report.scaling
    else:
        measure_layer, tabulate = measure.compare, report.sweep if args.sweep else report.comparison
    comparing = measure_layer is measure.compare
    pace = SWEEP_PACE if args.sweep else Pace()
    pace = replace(pace, rounds=args.rounds or pace.rounds)
    machine = info.describe() | (dict(_limits(layers)) if comparing else gpu)

    records: list[measure.Record] = []
    skipped: list[str] = []
    with ExitStack() as stack:
        processes = {
            peer: stack.enter_context(closing(PeerProcess(cg.get_num_threads(), args.time_limit)))
            for peer in PEERS
            if peer in peers
        }
        layouts = (args.layout,) if args.layout else LAYOUTS
        setup = measure.Setup(pace, layouts, args.algorithm, processes)
        for layer in _with_progress(layers):
            try:
                records += measure_layer(layer, setup)
            except (ValueError, MemoryError) as error:
                # Too large, or beyond a forced algorithm: the other layers are still worth having.
                skipped.append(f"Skipped {layer.name}: {error}")
    if not records:
        raise ValueError(f"no layer could be timed. {skipped[0]}")

    shown = (*gpu, "CPU", "threads", *peers, "float32 peak", "float64 peak", "copy bandwidth")
    heading = "; ".join(f"{key}: {machine[key]}" for key in shown if key in machine)
    parts: Report = [heading, *tabulate(records), *skipped]
    if missing := [peer for peer in wanted if peer not in peers]:
        parts.append(f"Not installed, so skipped: {', '.join(missing)}.")
    print(render(parts), end="")
    if args.markdown:
        args.markdown.write_text(render(parts, markdown=True), encoding="utf-8")
    if args.json:
        saved: measure.Record = {"machine": machine, "layers": records, "skipped": skipped}
        saved["report"] = parts[1:]
        if comparing or gpu:
            saved["summary"] = report.summarise(records)
        args.json.write_text(json.dumps(saved, indent=1) + "\n", encoding="utf-8")
    if args.chart:
        chart.draw(records, machine, args.chart)
    return int(any(record.get("wrong") for record in records))
