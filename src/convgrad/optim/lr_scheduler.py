"""Schedules of the learning rate, with PyTorch's names and arithmetic."""

import math
from collections.abc import Mapping
from typing import Any

from convgrad.geometry.options import parse_int
from convgrad.optim.optimizer import Optimizer, number
from convgrad.process import completely

__all__ = ["CosineAnnealingLR", "StepLR"]


class Schedule:
    """Each rate follows from the one before, so schedules combine and a rate set by hand holds."""

    def __init__(self, optimizer: Optimizer, last_epoch: int, **settings: Any) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be an Optimizer, but is {type(optimizer).__name__}")
        if "lr" not in optimizer.defaults:
            raise ValueError(f"{type(optimizer).__name__} has no option 'lr' to schedule")
        self._settings = tuple(settings)
        vars(self).update(self._checked(settings))
        self.optimizer, groups = optimizer, optimizer.param_groups
        self.last_epoch = parse_int("last_epoch", last_epoch, -1)
        if self.last_epoch >= 0 and any("initial_lr" not in group for group in groups):
            raise ValueError(
                f"last_epoch={last_epoch} resumes a schedule, but a parameter group has no "
                "'initial_lr'; load the optimizer's state first"
            )
        self.base_lrs = [number("lr", g.setdefault("initial_lr", g["lr"])) for g in groups]
        self._step_count = 0
        self.step()

    def _checked(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    def _next(self, rate: float, base: float, epoch: int) -> float:
        raise NotImplementedError

    def step(self) -> None:
        """Move on by one epoch, and set each group's rate."""
        groups, epoch = self.optimizer.param_groups, self.last_epoch + 1
        # A group that was added since starts from the rate that it has now.
        bases = self.base_lrs + [number("lr", g["lr"]) for g in groups[len(self.base_lrs) :]]
        rates = [
            self._next(number("lr", group["lr"]), base, epoch)
            for group, base in zip(groups, bases, strict=True)
        ]
        count = self._step_count + 1

        def take() -> None:
            self.last_epoch, self._step_count = epoch, count
            self.base_lrs, self._last_lr = bases, rates
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate

        completely(take)

    def get_last_lr(self) -> list[float]:
        """The rate that the last step gave each group."""
        return list(self._last_lr)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings and the place. The rates in force belong to the optimiser."""
        state = {name: getattr(self, name) for name in (*self._settings, *_COUNTS)}
        return state | {name: list(getattr(self, name)) for name in _RATES}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on the result of `state_dict`. If it does not fit, raise and change nothing."""
        if missing := [name for name in self.state_dict() if name not in state_dict]:
            raise ValueError(f"the saved schedule lacks {missing}, which {type(self).__name__} has")
        state = self._checked(state_dict)
        state |= {name: parse_int(name, state_dict[name], 0) for name in _COUNTS}
        groups = len(self.optimizer.param_groups)
        for name in _RATES:
            rates = state_dict[name]
            if not isinstance(rates, list | tuple) or not 0 < len(rates) <= groups:
                raise ValueError(f"the saved {name} is {rates!r}, but there are {groups} groups")
            state[name] = [number(f"each of {name}", rate) for rate in rates]
        vars(self).update(state)


_COUNTS = "last_epoch", "_step_count"
_RATES = "base_lrs", "_last_lr"


class StepLR(Schedule):
    """Multiply the rate by `gamma` every `step_size` epochs.

    >>> from convgrad.autograd import Parameter
    >>> from convgrad.optim import SGD
    >>> scheduler = StepLR(SGD([Parameter([1.0])], lr=1.0), step_size=1, gamma=0.5)
    >>> scheduler.step()
    >>> scheduler.get_last_lr()
    [0.5]
    """

    step_size: int
    gamma: float

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, last_epoch, step_size=step_size, gamma=gamma)

    def _checked(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "step_size": parse_int("step_size", settings["step_size"], 1),
            "gamma": number("gamma", settings["gamma"]),
        }

    def _next(self, rate: float, base: float, epoch: int) -> float:
        return rate * self.gamma if epoch and epoch % self.step_size == 0 else rate


class CosineAnnealingLR(Schedule):
    """Lower the rate to `eta_min` along half a cosine of `T_max` epochs. Then it rises again."""

    T_max: int
    eta_min: float

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, last_epoch, T_max=T_max, eta_min=eta_min)

    def _checked(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "T_max": parse_int("T_max", settings["T_max"], 1),
            "eta_min": number("eta_min", settings["eta_min"]),
        }

    def _next(self, rate: float, base: float, epoch: int) -> float:
        if not self._step_count:
            return rate
        now, before = ((1 + math.cos(math.pi * n / self.T_max)) / 2 for n in (epoch, epoch - 1))
        if not before:  # No ratio leads away from the bottom.
            return rate + (base - self.eta_min) * now
        return now / before * (rate - self.eta_min) + self.eta_min
