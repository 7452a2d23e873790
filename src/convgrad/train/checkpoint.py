"""Saving and restoring a training run. docs/training.md defines the format."""

import json
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from convgrad.nn import Module
from convgrad.optim import Optimizer
from convgrad.optim.lr_scheduler import Schedule
from convgrad.process import uninterrupted
from convgrad.train import files, generators
from convgrad.train.batches import Batches
from convgrad.train.files import Arrays

_RESERVED = "convgrad/"
_BUFFERS = _RESERVED + "optimizer/"
_REMAINING = _RESERVED + "batches/remaining"

# The form of a record. A list stands for any number of its item, and the key `str` for any key.
_FORM: dict[Any, Any] = {
    "generators": dict,
    "extra": dict,
    "optimizer": {"type": str, "groups": [{"params": [str]}], "steps": {str: int}},
    "scheduler": {"type": str, "state": dict},
    "batches": {
        "examples": int,
        "batch_size": int,
        "shuffle": object,
        "drop_last": object,
        "generator": dict,
    },
}


def save(
    path: str | os.PathLike[str],
    model: Module,
    optimizer: Optimizer | None = None,
    batches: Batches | None = None,
    *,
    scheduler: Schedule | None = None,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Write a checkpoint, replacing any file at `path` only once the new one is complete.

    >>> import tempfile
    >>> from convgrad import nn
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/run.safetensors", nn.Linear(3, 2), extra={"epoch": 5})
    ...     load(f"{folder}/run.safetensors", nn.Linear(3, 2))
    {'epoch': 5}

    With `optimizer` and `batches` it holds all that is needed to resume; pass `scheduler` too if
    there is one. `extra` is any JSON data.
    """
    _check_arguments(model, optimizer, batches, scheduler)
    try:
        json.dumps(dict(extra or {}))
    except TypeError as error:
        raise TypeError(f"extra must be a dict of JSON data: {error}") from None
    arrays = model.state_dict()
    if any(name.startswith(_RESERVED) for name in arrays):
        raise ValueError(f"names in the model may not start with {_RESERVED!r}")
    record: dict[str, Any] = {
        "generators": {
            name: generators.state_of(rng) for name, rng in generators.of_layers(model).items()
        },
        "extra": dict(extra or {}),
    }
    if optimizer is not None:
        record["optimizer"], buffers = _pack_optimizer(optimizer, model)
        arrays |= buffers
    if scheduler is not None:
        record["scheduler"] = {"type": type(scheduler).__name__, "state": scheduler.state_dict()}
    if batches is not None:
        record["batches"] = batches.state_dict()
        arrays[_REMAINING] = record["batches"].pop("remaining")
    files.write(Path(path), arrays, record)


def load(
    path: str | os.PathLike[str],
    model: Module,
    optimizer: Optimizer | None = None,
    batches: Batches | None = None,
    *,
    scheduler: Schedule | None = None,
) -> dict[str, Any]:
    """Restore, in place, the objects given, and return the checkpoint's `extra`.

    >>> import tempfile, numpy as np, safetensors.numpy
    >>> from convgrad import nn
    >>> model = nn.Linear(2, 1, bias=False)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     safetensors.numpy.save_file({"weight": np.ones((1, 2))}, f"{folder}/plain")
    ...     load(f"{folder}/plain", model)
    {}
    >>> model.weight.numpy().tolist()
    [[1.0, 1.0]]

    A safetensors file of a PyTorch `state_dict` loads too. A file that is damaged or does not fit
    raises `ValueError` with the cause, and nothing is changed. Ctrl-C leaves all restored, or none.
    """
    _check_arguments(model, optimizer, batches, scheduler)
    try:
        arrays, record = files.read(Path(path))
        _check_form(record, dict, "record")
        for name in sorted(_FORM.keys() & record.keys()):
            _check_form(record[name], _FORM[name], name)
        _restore(arrays, record, model, optimizer, batches, scheduler)
    except (ValueError, TypeError, OverflowError) as error:  # The last two for a saved option.
        raise ValueError(f"cannot load {path}: {error}") from None
    return dict(record.get("extra", {}))


def _check_form(value: Any, form: Any, name: str) -> None:
    """A right checksum does not show that the program that wrote the file kept to the format."""
    kind: Any = form if isinstance(form, type) else type(form)
    if not isinstance(value, kind):
        raise ValueError(f"it is damaged: {name} is {type(value).__name__}, not {kind.__name__}")
    if isinstance(form, list):
        for index, item in enumerate(value):
            _check_form(item, form[0], f"{name}[{index}]")
    elif isinstance(form, dict):
        for key, inner in (dict.fromkeys(value, form[str]) if str in form else form).items():
            if key not in value:
                raise ValueError(f"it is damaged: {name} lacks {key!r}")
            _check_form(value[key], inner, f"{name}[{key!r}]")


@uninterrupted
def _restore(
    arrays: Arrays,
    record: Mapping[str, Any],
    model: Module,
    optimizer: Optimizer | None,
    batches: Batches | None,
    scheduler: Schedule | None,
) -> None:
    for name, wanted in (("optimizer", optimizer), ("batches", batches), ("scheduler", scheduler)):
        if wanted is not None and name not in record:
            raise ValueError(f"it was saved without {name}; leave that argument out")
    weights = {name: array for name, array in arrays.items() if not name.startswith(_RESERVED)}
    states, rngs = record.get("generators", {}), generators.of_layers(model)
    before = model.state_dict()
    undo: list[Callable[[], object]] = [partial(model.load_state_dict, before)]
    undo += [
        partial(setattr, r.bit_generator, "state", r.bit_generator.state) for r in rngs.values()
    ]
    if optimizer is not None:
        undo.append(partial(optimizer.load_state_dict, optimizer.state_dict()))
    if scheduler is not None:
        undo.append(partial(scheduler.load_state_dict, scheduler.state_dict()))
    if batches is not None:
        undo.append(batches._bookmark())
    try:  # Each part checks its state before it takes it on.
        model.load_state_dict(weights)
        if optimizer is not None:
            _check_resumable(weights, before, states, rngs)
            saved = _unpack_optimizer(record["optimizer"], arrays, optimizer, model)
            optimizer.load_state_dict(saved)
        if scheduler is not None:
            if (kind := record["scheduler"]["type"]) != type(scheduler).__name__:
                raise ValueError(f"its scheduler is {kind}, not {type(scheduler).__name__}")
            scheduler.load_state_dict(record["scheduler"]["state"])
        for name in sorted(rngs.keys() & states.keys()):
            state = generators.checked(rngs[name], states[name], f"layer {name!r}")
            rngs[name].bit_generator.state = state
        if batches is not None:
            if _REMAINING not in arrays or arrays[_REMAINING].dtype.kind not in "iu":
                raise ValueError(f"it is damaged: it has no integer array {_REMAINING}")
            batches.load_state_dict({**record["batches"], "remaining": arrays[_REMAINING]})
    except BaseException:
        for action in undo:
            action()
        raise


def _check_arguments(model: object, optimizer: object, batches: object, scheduler: object) -> None:
    for name, value, kind in (
        ("model", model, Module),
        ("optimizer", optimizer, Optimizer),
        ("batches", batches, Batches),
    ):
        if not isinstance(value, kind) and (value is not None or kind is Module):
            raise TypeError(f"{name} must be a {kind.__name__}, but is {type(value).__name__}")
    if not isinstance(scheduler, Schedule | None):
        raise TypeError(
            f"scheduler must be from optim.lr_scheduler, not {type(scheduler).__name__}"
        )
    if scheduler is not None and scheduler.optimizer is not optimizer:
        raise ValueError("pass the scheduler's own optimizer with it, since that holds the rates")


def _check_resumable(
    saved: Arrays, own: Arrays, states: Mapping[str, Any], rngs: Mapping[str, Any]
) -> None:
    """Refuse the differences that are fine for inference but would change a resumed run's bits."""
    for name, array in own.items():
        if saved[name].dtype.name != array.dtype.name:
            raise ValueError(
                f"{name} is {saved[name].dtype} in the file but {array.dtype} in the model; "
                "load without the optimizer to convert it"
            )
    if states.keys() != rngs.keys():
        raise ValueError(
            f"the layers with generators are {list(states)} in the file "
            f"but {list(rngs)} in the model"
        )


def _group_names(optimizer: Optimizer, model: Module) -> list[list[str]]:
    """The model's names for the parameters in each of the optimiser's groups."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = [group["params"] for group in optimizer.param_groups]
    if any(id(parameter) not in names for group in groups for parameter in group):
        raise ValueError("the optimizer updates a parameter that is not in the model")
    return [[names[id(parameter)] for parameter in group] for group in groups]


def _pack_optimizer(optimizer: Optimizer, model: Module) -> tuple[dict[str, Any], Arrays]:
    saved, grouped = optimizer.state_dict(), _group_names(optimizer, model)
    names = [name for group in grouped for name in group]
    steps: dict[str, int] = {}
    buffers: Arrays = {}
    for position, state in saved["state"].items():
        steps[names[position]] = state.pop("step")
        buffers |= {f"{_BUFFERS}{names[position]}/{key}": array for key, array in state.items()}
    groups = [
        {**options, "params": group}
        for options, group in zip(saved["param_groups"], grouped, strict=True)
    ]
    return {"type": type(optimizer).__name__, "groups": groups, "steps": steps}, buffers


def _unpack_optimizer(
    record: Mapping[str, Any], arrays: Arrays, optimizer: Optimizer, model: Module
) -> dict[str, Any]:
    if record["type"] != type(optimizer).__name__:
        raise ValueError(f"its optimizer is {record['type']}, not {type(optimizer).__name__}")
    saved, own = [group["params"] for group in record["groups"]], _group_names(optimizer, model)
    if list(map(sorted, saved)) != list(map(sorted, own)):
        raise ValueError(f"its optimizer has the parameter groups {saved}, not {own}")
    if any(step >= 2**63 for step in record["steps"].values()):
        raise ValueError("it is damaged: a step count is past 2**63")
    names, steps = [name for group in own for name in group], record["steps"]
    state = {name: {"step": steps[name]} for name in names if name in steps}
    for key, array in arrays.items():
        if key.startswith(_BUFFERS):
            name, _, buffer = key.removeprefix(_BUFFERS).rpartition("/")
            if name not in state:
                raise ValueError(f"it is damaged: {key} has no step count")
            if array.dtype.kind != arrays[name].dtype.kind:
                raise ValueError(f"{key} is {array.dtype}, but {name} is {arrays[name].dtype}")
            state[name][buffer] = array
    positioned = {position: state[name] for position, name in enumerate(names) if name in state}
    return {"state": positioned, "param_groups": record["groups"]}
