"""The three measurements. Each turns a layer into records that JSON can hold."""

import math
import timeit
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import convgrad as cg
from convgrad import cpu
from convgrad.bench.floor import floor, peak_gflops
from convgrad.bench.layer import Layer
from convgrad.bench.operands import LAYOUTS, Arrays, make_operands, relative_error
from convgrad.bench.ours import Ours
from convgrad.bench.remote import PeerProcess, RemotePeer
from convgrad.bench.timing import Contestant, NoResultError, Pace, race

Record = dict[str, Any]
# Looser than convgrad's own accuracy, since the peer's rounding is in the difference too.
TOLERANCE = {"float32": 2e-4, "float64": 1e-11}
# Channels last is JAX's quicker layout, and may let the other be cut off early.
PEER_LAYOUTS = {"jax": ("last", "first"), "tensorflow": ("last",)}


@dataclass(frozen=True)
class Setup:
    pace: Pace
    layouts: tuple[str, ...]
    algorithm: str
    peers: dict[str, PeerProcess]


def about(layer: Layer) -> Record:
    return asdict(layer) | {"flags": layer.flags()}


def verdict(layer: Layer, error: float | None) -> Record:
    wrong = error is not None and error > TOLERANCE[layer.dtype]
    return {"error": None if error == math.inf else error, "wrong": wrong}


def disagreement(ours: Sequence[Ours], peers: Sequence[Contestant]) -> float | None:
    """Our largest error against the first peer that can give results."""
    results = [each.results() for each in ours]
    for peer in (each for each in peers if not each.note):
        try:
            expected = peer.results()
            return max(relative_error(each, expected) for each in results)
        except NoResultError as error:
            peer.note = str(error)
    return None


def standings(best: Ours, ours: Sequence[Ours], peers: Sequence[Contestant]) -> Record:
    """The times and ratios after a race, in which `best` was the fastest of ours."""
    timed = [peer for peer in peers if peer.seconds < math.inf]
    rival = min(timed, key=lambda each: each.seconds, default=None)
    times = {each.name: each.seconds for each in (*ours, *timed)}
    first = times["torch/first"] / times["convgrad/first"] if "torch/first" in times else None
    return {
        "layout": best.layout,
        "algorithms": best.algorithms(),
        "algorithms_by_layout": {each.layout: each.algorithms() for each in ours},
        "seconds": best.seconds,
        "times": times,
        "peer": rival.name if rival else None,
        "peer_seconds": rival.seconds if rival else None,
        "ratio": rival.seconds / best.seconds if rival else None,
        "first_ratio": first,
        "notes": {peer.name: peer.note for peer in peers if peer.note},
    }


def compare(layer: Layer, setup: Setup) -> list[Record]:
    """Race convgrad against the peers, each in its better layout."""
    operands = make_operands(layer)
    ours = [Ours(layer, operands, layout, setup.algorithm) for layout in setup.layouts]
    peers = [
        RemotePeer(library, layer, layout, process)
        for library, process in setup.peers.items()
        for layout in PEER_LAYOUTS.get(library, LAYOUTS)
        if layout in setup.layouts
    ]
    error = disagreement(ours, peers)
    race(ours, peers, setup.pace)

    best = min(ours, key=lambda each: each.seconds)
    threads = cg.get_num_threads()
    gflops = layer.step_flops / best.seconds / 1e9
    least, limit = floor(layer, threads)
    record = {
        "gflops": gflops,
        "share_of_peak": gflops / peak_gflops(layer.dtype, threads),
        "scratch_bytes": max(each.scratch_bytes() for each in ours),
        "peak_bytes": best.peak_bytes(),
        "over_floor": best.seconds / least,
        "floor": limit,
    }
    return [about(layer) | standings(best, ours, peers) | record | verdict(layer, error)]


def _looks_hopeless(layer: Layer, layout: str, algorithm: str, auto_seconds: float) -> bool:
    """Judge from one example, since a badly matched algorithm can take minutes on the batch."""
    single = replace(layer, batch=1)
    probe = Ours(single, make_operands(single), layout, algorithm)
    try:
        probe.step()
    except ValueError:
        return False  # It may still serve the whole batch.
    # Fixed costs inflate this estimate, hence the wide margin.
    return timeit.timeit(probe.step, number=1) * layer.batch > max(1.0, 10 * auto_seconds)


def _force_each(layer: Layer, operands: Arrays, layout: str, pace: Pace) -> Record:
    auto = Ours(layer, operands, layout, "auto")
    expected = auto.results()
    estimate = auto.turn(0.0, math.inf)
    forced, skipped, errors = [], {}, []
    for algorithm in cpu.ALGORITHM_NAMES:
        # The operands are shared, so that no contestant gains from a luckier address.
        contestant = Ours(layer, operands, layout, algorithm)
        contestant.operands = auto.operands
        try:
            contestant.algorithms()
            if _looks_hopeless(layer, layout, algorithm, estimate):
                skipped[algorithm] = "slow"
                continue
            errors.append(relative_error(contestant.results(), expected))
        except ValueError:
            skipped[algorithm] = "cannot serve"
        else:
            forced.append(contestant)
    race([auto], forced, pace)
    best = min(forced, key=lambda each: each.seconds, default=None)
    record = {
        "layout": layout,
        "algorithms": auto.algorithms(),
        "seconds": auto.seconds,
        "times": {each.algorithm: each.seconds for each in forced},
        "skipped": skipped,
        "best": best.algorithm if best else None,
        "over_best": auto.seconds / best.seconds if best else None,
    }
    return about(layer) | record | verdict(layer, max(errors, default=None))


def algorithms(layer: Layer, setup: Setup) -> list[Record]:
    """Race the planner's choice against every algorithm that can be forced."""
    operands = make_operands(layer)
    return [_force_each(layer, operands, layout, setup.pace) for layout in setup.layouts]


def scaling(layer: Layer, setup: Setup) -> list[Record]:
    """Time the layer as it is, with ten times the batch, and with ten times the area."""
    cases = {
        "base": layer,
        "batch": replace(layer, batch=10 * layer.batch),
        "area": replace(layer, size=(10 * layer.size[0], *layer.size[1:])),
    }
    records: dict[str, Record] = {
        layout: about(layer) | {"layout": layout} for layout in setup.layouts
    }
    for label, case in cases.items():
        operands = make_operands(case)
        for layout, record in records.items():
            # One at a time: the larger cases take gigabytes.
            ours = Ours(case, operands, layout, setup.algorithm)
            ours.step()
            race([ours], [], setup.pace)
            base = record["base"]["seconds"] if "base" in record else ours.seconds
            record[label] = {
                "algorithms": ours.algorithms(),
                "seconds": ours.seconds,
                "growth": ours.seconds / base,
                "work_growth": case.step_flops / layer.step_flops,
                "scratch_bytes": ours.scratch_bytes(),
            }
            del ours
    return list(records.values())
