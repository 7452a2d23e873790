"""Native code from Python: a kernel language, its compiler and cache, and a thread pool."""

from convgrad.jit.cache import cache_dir
from convgrad.jit.compiler import Kernel, kernel, llvm_version
from convgrad.jit.target import Target, host
from convgrad.jit.threads import get_num_threads, set_num_threads

__all__ = [
    "Kernel",
    "Target",
    "cache_dir",
    "get_num_threads",
    "host",
    "kernel",
    "llvm_version",
    "set_num_threads",
]
