"""Check the adapters on the oldest supported PyTorch and JAX, and on the newest.

    python tools/check_versions.py                  # both, each in a new environment
    python tools/check_versions.py oldest --reuse   # in the environment of an earlier run

Each check makes sure that installing the extras would replace no framework, trains a model in each
framework with warnings as errors, and runs the adapters' tests. It needs `micromamba`, conda-forge
and a package index. The newest PyTorch takes several GB until conda-forge has a CPU build of it.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CHECKS = ("oldest", "newest")
OLDEST_TORCH, OLDEST_JAX = "2.9", "0.6.2"
PYTHONS = {"oldest": "3.11", "newest": "3.13"}
FRAMEWORKS = {"torch", "triton", "jax", "jaxlib", "numpy", "ml-dtypes"}
TESTS = ("tests/torch_adapter", "tests/jax_adapter", "tests/gathering", "tests/filters")
CONDA = ("--quiet", "--override-channels", "--channel", "conda-forge")


def run(*command: str | Path, capture: bool = False, stdin: str = "") -> str:
    print("+", shlex.join(map(str, command)), flush=True)
    output = subprocess.PIPE if capture else None
    return subprocess.run(
        command, cwd=ROOT, check=True, text=True, input=stdin, stdout=output
    ).stdout


def newest_torch(folder: Path) -> str:
    command = folder / "bin/uv", "pip", "compile", "--python", folder / "bin/python"
    quiet = "--quiet", "--no-deps", "--no-header", "--no-annotate"
    return run(*command, *quiet, "-", capture=True, stdin="torch").strip().removeprefix("torch==")


def has_cpu_build(version: str) -> bool:
    found = run("micromamba", "search", *CONDA, "--json", "pytorch-cpu", capture=True)
    return any(package["version"] == version for package in json.loads(found)["result"]["pkgs"])


def build(name: str, folder: Path) -> None:
    """Install the frameworks first, as a user who already has them did."""
    if (folder / "conda-meta").is_dir():
        shutil.rmtree(folder)
    conda = "--yes", *CONDA, "--prefix", folder
    run("micromamba", "create", *conda, f"python={PYTHONS[name]}", "pip", "uv")
    install = folder / "bin/uv", "pip", "install", "--quiet", "--python", folder / "bin/python"
    torch = OLDEST_TORCH if name == "oldest" else newest_torch(folder)
    if name == "oldest" or has_cpu_build(torch):
        run("micromamba", "install", *conda, f"pytorch-cpu={torch}")
    else:
        run(*install, f"torch=={torch}")
    run(*install, *([f"jax=={OLDEST_JAX}"] if name == "oldest" else ["jax", "flax"]))


def check_extras(python: Path) -> None:
    def names(packages: list[dict[str, str]]) -> set[str]:
        return {package["name"].lower().replace("_", "-") for package in packages}

    pip = python, "-m", "pip", "--disable-pip-version-check"
    present = json.loads(run(*pip, "list", "--format=json", capture=True))
    dry_run = "install", "--dry-run", "--quiet", "--report=-", "--editable=.[torch,jax,gpu,dask]"
    planned = json.loads(run(*pip, *dry_run, capture=True))["install"]
    if replaced := FRAMEWORKS & names(present) & names([item["metadata"] for item in planned]):
        sys.exit(f"installing the extras would replace {', '.join(sorted(replaced))}")


def check(name: str, folder: Path, reuse: bool) -> None:
    python = folder / "bin/python"
    if not (reuse and python.exists()):
        build(name, folder)
    check_extras(python)
    packages = "--editable=.[torch,jax]", "pytest", "expecttest"
    run(folder / "bin/uv", "pip", "install", "--quiet", "--python", python, *packages)
    run(python, "-W", "error", "tools/train_through_adapters.py")
    run(python, "-m", "pytest", "-q", "-rs", *TESTS)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="default: both")
    parser.add_argument("--folder", type=Path, default=ROOT / ".venv-versions")
    parser.add_argument("--reuse", action="store_true", help="keep environments that exist")
    args = parser.parse_args()
    checks = args.checks or CHECKS
    if not set(checks) <= set(CHECKS):
        parser.error(f"the checks are {', '.join(CHECKS)}")
    if not shutil.which("micromamba"):
        parser.error("cannot find micromamba, which supplies the Pythons and PyTorch's CPU builds")
    for name in checks:
        try:
            check(name, args.folder.resolve() / name, args.reuse)
        except subprocess.CalledProcessError:
            sys.exit(f"failed: {name}")
    print("passed:", ", ".join(checks))


if __name__ == "__main__":
    main()
