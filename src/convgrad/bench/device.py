"""`convgrad bench --device cuda`: both contestants on a GPU, timed with device events."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

import convgrad as cg
from convgrad.bench.layer import Layer
from convgrad.bench.measure import Record, Setup, about, disagreement, standings, verdict
from convgrad.bench.operands import Arrays, from_layout, make_operands
from convgrad.bench.ours import Ours
from convgrad.bench.timing import race
from convgrad.bench.torch_peer import TorchPeer
from convgrad.gpu import cudnn, planner

DEVICE = "cuda"


def describe(algorithm: str) -> dict[str, str]:
    """Name the device, or say why the benchmark cannot run."""
    if not torch.cuda.is_available():
        raise ValueError(f"--device cuda: PyTorch {torch.__version__} sees no CUDA device")
    planner.check_name(algorithm)
    return {
        "GPU": torch.cuda.get_device_name(),
        "cuDNN": str(torch.backends.cudnn.version()),
        "TF32": "on" if cudnn.tf32_allowed() else "off",
    }


def time_turn(step: Callable[[], object], seconds: float) -> float:
    """The median time of a step, over several runs of steps that are queued back to back."""

    def timed(count: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(count):
            step()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / count

    timed(1)  # Compiles and autotunes.
    count = max(1, int(seconds / 5 / max(timed(1), 1e-6)))
    return statistics.median(timed(count) for _ in range(5))


@contextmanager
def _tuned() -> Iterator[None]:
    """Turn cuDNN's autotuning on, and give PyTorch the precision that convgrad would take."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        with cudnn.settings(direct=False):
            yield
    except torch.OutOfMemoryError:
        raise MemoryError("it does not fit in the device's memory") from None
    finally:
        torch.backends.cudnn.benchmark = before


class _Ours(Ours):
    device = "cuda"

    def __init__(self, layer: Layer, operands: Arrays, layout: str, algorithm: str) -> None:
        super().__init__(layer, operands, layout, algorithm)
        x, weight, grad = (torch.from_numpy(array).to(DEVICE) for array in self.operands)
        self.operands = x, weight, grad

    def results(self) -> Arrays:
        y, dw, dx = (each.cpu().numpy() for each in self.step())
        return from_layout((y, dw, dx), self.layout)

    def turn(self, seconds: float, best_peer: float) -> float:
        return time_turn(self.step, seconds)


class _Peer(TorchPeer):
    def turn(self, seconds: float, best_peer: float) -> float:
        return time_turn(self.step, seconds)


class _OursPerExample(_Ours):
    def step(self) -> Any:
        x, weight, grad = self.operands
        data = (x, grad) if self.layer.transposed else (grad, x)
        return cg.conv_grad_weight(*data, weight.shape, per_example=True, **self.options)

    def results(self) -> Any:
        each = self.step()
        if self.layout == "last":
            each = each.movedim((-1, -2), (1, 2))
        return (each.flatten().cpu().numpy(),)

    def algorithms(self) -> str:
        return planner.CUDNN if self.algorithm == "auto" else self.algorithm


class _PeerPerExample(_Peer):
    def step(self) -> Any:
        x, weight, grad = self.tensors

        def one(example: Any, its_grad: Any) -> Any:
            wanted = False, True, False
            return self.backward(
                its_grad[None], example[None], weight, None, *self.options, wanted
            )[1]

        return torch.vmap(one)(x, grad)

    def results(self) -> Any:
        return (self.step().flatten().cpu().numpy(),)


def compare(layer: Layer, setup: Setup, per_example: bool = False) -> list[Record]:
    """Race convgrad against PyTorch, each in its better layout."""
    our_kind, peer_kind = (_OursPerExample, _PeerPerExample) if per_example else (_Ours, _Peer)
    operands = make_operands(layer)
    with _tuned():
        ours = [our_kind(layer, operands, layout, setup.algorithm) for layout in setup.layouts]
        peers = [peer_kind(layer, operands, each, DEVICE) for each in setup.layouts if setup.peers]
        error = disagreement(ours, peers)
        race(ours, peers, setup.pace)
    best = min(ours, key=lambda each: each.seconds)
    return [about(layer) | standings(best, ours, peers) | verdict(layer, error)]
