"""Putting steps into the graph in place of their chains, and saying so for the report."""

from collections import Counter
from typing import Any

import torch

from convgrad.torch.compiler import effects, moves, steps
from convgrad.torch.compiler.chains import Found, Fusion, is_normed
from convgrad.torch.compiler.nodes import Node, example, hint, is_number, name_of
from convgrad.torch.compiler.products import Conv
from convgrad.torch.compiler.steps import Step


def unattached(*operands: Any) -> None:
    """What a step's node calls, until it is given to autograd or to a region."""


def _title(nodes: list[Node], step: Step, operands: list[Node | None]) -> str:
    def shape(node: Node) -> str:
        return str([size if isinstance(size, int) else hint(size) for size in example(node).shape])

    names = [
        name_of(node).replace("iadd", "add").replace("imul", "mul").strip("_") for node in nodes
    ]
    weight = f" * {shape(operands[2])}" if isinstance(step, Conv) else ""
    if count := nodes[0].meta.get("branches"):
        weight += f", from {count} branches"
    return " + ".join([f"{names[0]} {shape(operands[0])}{weight}", *names[1:]])


def _worthwhile(fusion: Fusion) -> list[Found]:
    """The chains, without the moves that PyTorch's own operations read."""

    def is_inside(node: Node) -> bool:
        return node in inside or (_serves_moves(node) and all(map(is_inside, node.users)))

    found, inside = [], set[Node]()
    for nodes, step, operands in reversed(list(fusion.chains())):
        leads_on = all(map(is_inside, nodes[-1].users))
        if isinstance(step, moves.Move) and not leads_on:
            fusion.left[nodes[0]] = "nothing to fuse with"
            continue
        inside.update(nodes if leads_on or not isinstance(step, steps.Permute) else ())
        found.append((nodes, step, operands))
    return found[::-1]


def _serves_moves(node: Node) -> bool:
    is_plain = node.op.startswith("call") and effects.is_known(node)
    return is_plain and (is_number(node) or name_of(node) in moves.SPLITS)


def _keeps(node: Node, operand: Node) -> bool:
    return "step" in node.meta and node.meta["step"].is_kept and operand not in node.args[:2]


def fuse(graph: Any, algorithm: str) -> list[tuple[str, str]]:
    """Put a step in place of each chain. Return the report's rows for one call of the graph."""
    fusion, rows = Fusion(graph, algorithm), []
    replaced, spared = dict[Node, Node](), set[Node]()
    for nodes, step, operands in _worthwhile(fusion):
        step.title = _title(nodes, step, operands)
        rows += [(step.title, "")] * (not isinstance(step, steps.Permute))
        with graph.inserting_after(nodes[-1]):
            new = graph.call_function(unattached, tuple(replaced.get(t, t) for t in operands))
        new.meta = {"example_value": example(nodes[-1]), "step": step}
        nodes[-1].replace_all_uses_with(new)
        replaced[nodes[-1]] = new
        for node in reversed(nodes):
            graph.erase_node(node)
    for node in reversed(graph.nodes):
        is_made = node.meta.get("is_derived")
        if not node.users and (_serves_moves(node) or is_normed(node)):
            fusion.left.pop(node, None)
            graph.erase_node(node)
        elif is_made and all(_keeps(user, node) or user in spared for user in node.users):
            spared.add(node)
    left = Counter(
        (name_of(node), reason)
        for node, reason in fusion.left.items()
        if torch.is_tensor(value := example(node)) and value.ndim and reason != "a view"
        if node not in spared
    )
    return rows + list(left.elements())
