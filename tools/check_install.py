"""Check that the last commit installs and runs as a user would get it.

    python tools/check_install.py                    # all three checks
    python tools/check_install.py wheel --tests --python python3.15

Each check fills a new environment outside the checkout, with no extras and no compiler on PATH,
then runs the README's first example and `convgrad info`. It needs git and a package index.

    wheel    from a built wheel, with the newest dependencies
    git      from a git URL, with the newest dependencies
    oldest   from the wheel, with every dependency at its floor; also runs the core tests.
             Use the oldest supported Python, since old releases have no wheels for new ones.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CHECKS = ("wheel", "git", "oldest")
# The tests that need no large optional package.
CORE_TESTS = (
    *(f"tests/{name}" for name in ("geometry", "reference", "jit", "cpu", "ops", "autograd")),
    *(f"tests/cli/test_{name}.py" for name in ("files", "run")),
    "tests/bench/test_reader.py",
    "tests/compat",
    "tests/train/test_loop.py",
    "tests/test_public_interface.py",
    "--ignore=tests/ops/test_per_example.py",
)


def run(*command: str | Path, cwd: Path, env: dict[str, str] | None = None) -> None:
    print("+", shlex.join(map(str, command)), flush=True)
    subprocess.run(command, cwd=cwd, env=env, check=True)


class Environment:
    """A new virtual environment with an empty kernel cache, and only git beside it on PATH."""

    def __init__(self, folder: Path, python: str) -> None:
        run(python, "-m", "venv", folder, cwd=folder.parent)
        self.folder, self.bin = folder, folder / "bin"
        (self.bin / "git").symlink_to(shutil.which("git"))
        dropped = ("CC", "CXX", "PYTHONPATH")
        self.variables = {name: text for name, text in os.environ.items() if name not in dropped}
        self.variables |= {"PATH": str(self.bin), "CONVGRAD_CACHE_DIR": str(folder / "kernels")}

    def run(self, program: str, *arguments: str | Path, cwd: Path | None = None) -> None:
        run(self.bin / program, *arguments, cwd=cwd or self.folder, env=self.variables)

    def install(self, *requirements: str | Path) -> None:
        self.run("pip", "install", "--quiet", "--no-compile", "--only-binary=:all:", *requirements)


def floors(source: Path) -> list[str]:
    """Each dependency, pinned to the oldest release that pyproject.toml allows."""
    project = tomllib.loads((source / "pyproject.toml").read_text("utf-8"))["project"]
    for requirement in project["dependencies"]:
        if ">=" not in requirement:
            sys.exit(f"pyproject.toml gives no floor for {requirement}")
    return [requirement.replace(">=", "==") for requirement in project["dependencies"]]


def first_example(source: Path) -> str:
    match = re.search(
        r"^```python\n(.*?)^```", (source / "README.md").read_text("utf-8"), re.M | re.S
    )
    if not match:
        sys.exit("README.md has no Python example")
    return match[1]


def check(name: str, source: Path, python: str, tests: bool) -> None:
    environment = Environment(source.parent / name, python)
    if name == "git":
        environment.install(f"git+{ROOT.as_uri()}")
    else:
        environment.run("pip", "wheel", "--quiet", "--no-deps", source)
        (wheel,) = environment.folder.glob("convgrad-*-py3-none-any.whl")
        environment.install(wheel, *(floors(source) if name == "oldest" else ()))
    environment.run("pip", "freeze")

    (environment.folder / "example.py").write_text(first_example(source), "utf-8")
    environment.run("python", "-W", "error", "example.py")
    environment.run("convgrad", "info")
    environment.run("convgrad", "bench", "--list", "--only", "3x3")  # reads the packaged suite
    environment.run("python", "-c", "from convgrad import compat, nn, optim, train")

    if tests or name == "oldest":
        # Naming the floors again keeps pip from lifting them to suit the test tools.
        environment.install("pytest", "ml_dtypes", *(floors(source) if name == "oldest" else ()))
        environment.run("pytest", "-q", *CORE_TESTS, cwd=source)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="default: all")
    parser.add_argument("--python", default=sys.executable, help="the interpreter to install for")
    parser.add_argument("--tests", action="store_true", help="run the core tests in every check")
    args = parser.parse_args()
    checks = list(dict.fromkeys(args.checks or CHECKS))
    if not set(checks) <= set(CHECKS):
        parser.error(f"the checks are {', '.join(CHECKS)}")
    python = shutil.which(args.python)
    if not python:
        parser.error(f"cannot find {args.python}")

    with tempfile.TemporaryDirectory(prefix="convgrad-install-") as folder:
        source = Path(folder) / "source"
        run("git", "clone", "--quiet", ROOT, source, cwd=ROOT)
        for name in checks:
            try:
                check(name, source, os.path.abspath(python), args.tests)
            except subprocess.CalledProcessError:
                sys.exit(f"failed: {name}")
    print("passed:", ", ".join(checks))


if __name__ == "__main__":
    main()
