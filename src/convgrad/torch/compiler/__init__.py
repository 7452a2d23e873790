"""The back end of `torch.compile(model, backend="convgrad")`. PyTorch finds it by its entry point.

It rewrites the graph that PyTorch has captured, and runs the result eagerly:

    nodes             what a node's example tells
    calls, effects    what each node computes, and what it reads and writes
    constants         which values last from call to call
    branches          added convolutions of one input, as one
    chains, rewriting which nodes become one step, and that step in their place
    blocks            checkpoints and custom autograd functions
    layouts           where channels-last values have to get eager PyTorch's layout back
    steps             what a step computes, on arrays; `products` and `finishes` have more
    exchanged         products of a large weight with a few rows
    recordings        such work, replayed on tensors
    training, series  a step under autograd, and several as one
    regions, weights  consecutive steps without gradients, planned together on packed weights
    halves            GLU, and other products of two halves of the channels
    joins             `cat` along channels
    moves, formulas   what a region makes of reshapes and slices, and of arithmetic on cells
    links, bands      light convolutions in a row, cut into pieces that each stay on one core
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from convgrad.geometry.options import parse_general_algorithm
from convgrad.torch import needs
from convgrad.torch.compiler import blocks, effects, layouts, regions, rewriting, series, training
from convgrad.torch.compiler.nodes import name_of
from convgrad.torch.override import tally
from convgrad.torch.routes import Rows


def backend(
    module: Any, examples: Sequence[Any], options: dict[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """Compile a graph. The one option is "algorithm", as for `enable`; `mode` changes nothing."""
    options = dict(options or {})
    algorithm = parse_general_algorithm(options.pop("algorithm", "auto"))
    if options:
        raise ValueError(f"convgrad's one option is 'algorithm', but it got {list(options)}")
    return _compiled(module, algorithm) if needs.are_met("compiler") else module.forward


def _compiled(module: Any, algorithm: str) -> Callable[..., Any]:
    graph, rows = copy.deepcopy(module.graph), Rows()
    blocks.rewrite(module, graph, lambda body: _compiled(body, algorithm))
    unfused = copy.deepcopy(graph)
    original = functools.cache(lambda: fx.GraphModule(module, unfused).forward)  # seldom wanted
    if obstacle := next(filter(effects.is_obstacle, graph.nodes), None):
        rows.append(("a whole graph", f"it calls {name_of(obstacle)}"))
    else:
        rows += rewriting.fuse(graph, algorithm)
        layouts.restore(graph)
        regions.gather(graph)
        series.join(graph)
        training.attach(graph)
    for node in graph.find_nodes(op="placeholder"):
        node.target = node.name  # or each call would rename hundreds of weights
    fused = fx.GraphModule(module, graph).forward

    def run(*inputs: Any) -> Any:
        # These follow each of PyTorch's operations, and cannot see into a kernel of ours.
        if training.is_watched() or torch._C._is_tracing():
            tally().add("forward", "a whole graph", "under a transform, a mode or a tracer")
            return original()(*inputs)
        tally().add_graph(rows)
        return fused(*inputs)

    return run
