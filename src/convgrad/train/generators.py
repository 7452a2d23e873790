"""The state of NumPy's random generators as plain JSON data."""

from __future__ import annotations

import copy
import json
from typing import Any

import numpy as np


def state_of(rng: np.random.Generator) -> Any:
    return json.loads(json.dumps(rng.bit_generator.state, default=lambda value: value.tolist()))


def restore(rng: np.random.Generator, state: Any, owner: str) -> None:
    """Give `rng` a saved state. It is tried on a copy first, so a refusal changes nothing."""
    try:
        copy.deepcopy(rng.bit_generator).state = state
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise ValueError(f"the saved generator does not fit that of {owner}: {error}") from None
    rng.bit_generator.state = state
