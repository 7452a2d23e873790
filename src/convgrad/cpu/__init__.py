"""The CPU back end: a planner, its algorithms and the kernels that they share."""

from convgrad.cpu.memory import empty
from convgrad.cpu.peak import peak_gflops
from convgrad.cpu.planner import ALGORITHM_NAMES
from convgrad.cpu.plans import Plan, plan
from convgrad.cpu.report import explain

__all__ = ["ALGORITHM_NAMES", "Plan", "empty", "explain", "peak_gflops", "plan"]
