"""The state of NumPy's random generators as plain JSON data."""

import copy
import json
from typing import Any

import numpy as np

from convgrad.nn import Module


def state_of(rng: np.random.Generator) -> Any:
    return json.loads(json.dumps(rng.bit_generator.state, default=lambda value: value.tolist()))


def of_layers(model: Module) -> dict[str, np.random.Generator]:
    found = {name: getattr(module, "rng", None) for name, module in model.named_modules()}
    return {name: rng for name, rng in found.items() if isinstance(rng, np.random.Generator)}


def checked(rng: np.random.Generator, state: Any, owner: str) -> Any:
    """Return a saved state, once a copy of `rng` has taken it."""
    try:
        copy.deepcopy(rng.bit_generator).state = state
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise ValueError(f"the saved generator does not fit that of {owner}: {error}") from None
    return state
