"""`convgrad info`: the facts that a bug report or a benchmark needs."""

import platform
from contextlib import suppress
from importlib import metadata

import convgrad as cg
from convgrad import jit

OPTIONAL = ("torch", "jax", "tensorflow", "ml_dtypes", "matplotlib", "scikit-image")


def version(package: str) -> str:
    """Read from the package's metadata, since importing PyTorch or JAX takes seconds."""
    for name in (package, f"{package}-cpu"):  # TensorFlow has both names.
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return "not installed"


def describe() -> dict[str, str]:
    host = jit.host()
    return {
        "convgrad": version("convgrad"),
        "Python": platform.python_version(),
        "NumPy": version("numpy"),
        "CPU": f"{host.cpu} ({host.triple})",
        "vectors": f"{host.isa}, {host.registers} registers of {8 * host.vector_bytes} bits",
        "threads": str(cg.get_num_threads()),
        "LLVM": f"{jit.llvm_version()} (llvmlite {version('llvmlite')})",
        **{package: version(package) for package in OPTIONAL},
    }


def _cache() -> str:
    folder = jit.cache_dir()
    sizes = []
    for path in folder.rglob("*"):
        with suppress(OSError):  # Another process may be evicting files.
            if path.is_file():
                sizes.append(path.stat().st_size)
    return f"{folder} ({len(sizes)} files, {sum(sizes) / 2**20:.1f} MiB)"


def run() -> int:
    for label, value in {**describe(), "cache": _cache()}.items():
        print(f"{label:<14}{value}")
    return 0
