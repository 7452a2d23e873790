"""Every public name, signature and command-line flag is a promise, pinned in public_interface.txt.

`python tests/test_public_interface.py` adds new names and new optional parameters to that file.
It refuses to drop or change anything: breaking a promise takes an edit by hand.
"""

import argparse
import enum
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import pytest

import convgrad as cg
from convgrad import cli

PINNED = Path(__file__).with_name("public_interface.txt")
COMMAND = "command line"
SECTIONS = [
    "convgrad",
    "convgrad.autograd",
    "convgrad.compat",
    "convgrad.compat.arrayfire",
    "convgrad.compat.nets",
    "convgrad.compat.ngraph",
    "convgrad.compat.systemds",
    "convgrad.compat.tensorflow",
    "convgrad.jax",
    "convgrad.ndimage",
    "convgrad.nn",
    "convgrad.nn.functional",
    "convgrad.nn.init",
    "convgrad.nn.utils",
    "convgrad.optim",
    "convgrad.optim.lr_scheduler",
    "convgrad.points",
    "convgrad.reference",
    "convgrad.reference.points",
    "convgrad.signal",
    "convgrad.torch",
    "convgrad.train",
    COMMAND,
]
# Only convgrad makes these, so their constructors are no promise.
RECEIVED = {"Call", "Operation", "Pairs", "Report", "Route"}
# Covered by the class's own line, or added by Python differently in each version.
IMPLICIT = {"__init__", "__new__", "__repr__", "__getnewargs__", "__replace__", "__annotate_func__"}


def signature(function) -> str:
    """Names, kinds and defaults. Annotations are left out, as they may be reworded freely."""
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "convgrad"


def members(kind: type, listed: list[type]) -> Iterator[str]:
    """What a class has, except what it inherits from a class that has lines of its own."""
    inherited = {base for other in listed for base in other.__mro__}
    owners = [base for base in kind.__mro__ if is_ours(base) and base not in inherited]
    for name in {name for base in owners for name in (*vars(base), *inspect.get_annotations(base))}:
        value = getattr(kind, name, None)
        special = name.startswith("__") and name not in IMPLICIT and inspect.isfunction(value)
        if special or not name.startswith("_"):
            yield name + (signature(value) if inspect.isroutine(value) else "")


def describe_class(name: str, kind: type, public: dict[type, str]) -> Iterator[str]:
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{key} = {item.value}" for key, item in kind.__members__.items())
        return
    bases = [base for base in kind.__mro__[1:] if base in public]
    yield name if name in RECEIVED else name + signature(kind)
    yield from (f"{name} extends {public[base]}" for base in bases)
    yield from (f"{name}.{member}" for member in members(kind, bases))


def exports(module: str) -> dict[str, object]:
    loaded = importlib.import_module(module)
    return {name: getattr(loaded, name) for name in loaded.__all__}


def describe_module(module: str) -> Iterator[str]:
    # A class that two modules export is described under the later one here.
    public = {
        value: f"{home}.{name}"
        for home in ("convgrad.nn", module, "convgrad.autograd")
        for name, value in exports(home).items()
        if inspect.isclass(value)
    }
    for name, value in exports(module).items():
        if inspect.ismodule(value):
            assert value.__name__ in SECTIONS, "a public module needs a section of its own"
        if not inspect.isclass(value):
            yield name + (signature(value) if callable(value) else "")
        elif public[value] == f"{module}.{name}":
            yield from describe_class(name, value, public)
        else:
            yield f"{name} is {public[value]}"


def describe_parser(parser: argparse.ArgumentParser) -> Iterator[str]:
    yield parser.prog
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from describe_parser(child)
        elif not isinstance(action, argparse._HelpAction):
            for flag in action.option_strings or [f"<{action.dest}>"]:
                value = "" if action.nargs == 0 else f" VALUE, default {action.default!r}"
                yield f"{parser.prog} {flag}{' VALUE, required' if action.required else value}"
                yield from (f"{parser.prog} {flag} {choice}" for choice in action.choices or ())


def describe_command() -> Iterator[str]:
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    )
    with stop as parse_args, pytest.raises(SystemExit):
        cli.main([])
    return describe_parser(parse_args.call_args.args[0])


def current(section: str) -> set[str]:
    return set(describe_command() if section == COMMAND else describe_module(section))


def pinned() -> dict[str, set[str]]:
    parts = re.split(r"^\[(.+)\]$", PINNED.read_text("utf-8"), flags=re.MULTILINE)[1:]
    sections = zip(parts[::2], parts[1::2], strict=True)
    return {name: set(text.strip().splitlines()) for name, text in sections}


def parameters(line: str) -> tuple[list[str], set[str]]:
    """A line's positional parameters, and the rest, which have no order."""
    items = re.split(r", (?![^(]*\))", line.partition("(")[2][:-1])  # but not inside a tuple
    items = [item for item in items if item]
    star = next((i for i, item in enumerate(items) if item.startswith("*")), len(items))
    return items[:star], set(items[star:]) - {"*"}


def keeps(new: str, old: str) -> bool:
    """Whether every call that `old` allows means the same under `new`."""
    name, bracket, _ = old.partition("(")
    if not bracket or not new.startswith(name + bracket):
        return new == old
    (positions, keywords), (old_positions, old_keywords) = parameters(new), parameters(old)
    later = positions[len(old_positions) :]
    return (
        positions[: len(old_positions)] == old_positions
        and keywords >= old_keywords
        and all("=" in item for item in (*later, *(keywords - old_keywords)))
        and not (later and any(re.match(r"\*\w", item) for item in old_keywords))
    )


def broken(old: set[str], new: set[str]) -> list[str]:
    return sorted(line for line in old - new if not any(keeps(other, line) for other in new))


@pytest.mark.parametrize("section", SECTIONS)
def test_the_interface_is_as_pinned(section):
    if section in ("convgrad.jax", "convgrad.torch"):
        pytest.importorskip(section.removeprefix("convgrad."))
    old, new = pinned().get(section, set()), current(section)
    assert not broken(old, new), "these promises were removed or changed"
    assert new == old, "if the additions should last, run python tests/test_public_interface.py"


def test_no_pinned_section_goes_unchecked():
    assert list(pinned()) == SECTIONS


def test_results_keep_their_fields():
    x = [[[1.0, 2.0]]]
    assert cg.conv_backward(x, x, [[[1.0]]])._fields == ("input", "weight", "bias")
    plan = cg.explain((1, 1, 2), (1, 1, 1))
    assert plan.output_shape == (1, 1, 2)
    for choice in (plan.forward, plan.grad_input, plan.grad_weight):
        assert choice.algorithm not in choice.declined
        assert choice.scratch_bytes >= 0


@pytest.mark.parametrize(
    ("old", "new", "kept"),
    [
        ("f()", "f(*, a=1)", True),
        ("f(x, *, a=(1, 2))", "f(x, y=0, *, b=3, a=(1, 2))", True),
        ("f(x, *, a=(1, 2))", "f(x, *, a=(1, 3))", False),
        ("f(x, *, a=1)", "f(x)", False),
        ("f(x, y=1)", "f(x, z=0, y=1)", False),
        ("f(x, y=1)", "f(x, *, y=1)", False),
        ("f(x)", "f(x, *, a)", False),
        ("f(x)", "f(y)", False),
        ("f(x)", "g(x)", False),
        ("f(*arrays)", "f(x=0, *arrays)", False),
        ("T.shape", "T.shape()", False),
    ],
)
def test_only_optional_parameters_count_as_additions(old, new, kept):
    assert broken({old}, {new}) == ([] if kept else [old])


def pin_additions() -> None:
    new = {section: current(section) for section in SECTIONS}
    lost = [
        f"  {section}: {line}"
        for section, old in pinned().items()
        for line in broken(old, new.get(section, set()))
    ]
    if lost:
        sys.exit("\n".join(["These promises were removed or changed:", *lost]))
    blocks = ("\n".join([f"[{section}]", *sorted(lines), ""]) for section, lines in new.items())
    PINNED.write_text("\n".join(blocks), "utf-8")


if __name__ == "__main__":
    pin_additions()
