"""The CPU back end: a planner, its algorithms and the kernels that they share."""

from convgrad.cpu.bias import prepare_grad_bias
from convgrad.cpu.calls import (
    prepare_forward,
    prepare_grad_weight,
    prepare_gradients,
    prepare_transposed,
)
from convgrad.cpu.memory import empty
from convgrad.cpu.peak import peak_gflops
from convgrad.cpu.planner import ALGORITHM_NAMES
from convgrad.cpu.plans import Plan, plan
from convgrad.cpu.report import explain

__all__ = [
    "ALGORITHM_NAMES",
    "Plan",
    "empty",
    "explain",
    "peak_gflops",
    "plan",
    "prepare_forward",
    "prepare_grad_bias",
    "prepare_grad_weight",
    "prepare_gradients",
    "prepare_transposed",
]
