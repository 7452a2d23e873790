"""Run benchmarks, save their results in docs/results/CPU, and rewrite the manual's tables.

Use a quiet machine. Flags that are quoted with a name join its command, or replace its own.
Run: python benchmarks/record.py [NAME ...], as in: suite blurs "sweep --seed 4"
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from convgrad import jit

ROOT = Path(__file__).parents[1]
COMMANDS = {
    "suite": "convgrad bench --rounds 3 --chart docs/speed.png",
    "prepared": "python benchmarks/prepared.py",
    "blurs": "python benchmarks/blurs.py",
    "separable": "python benchmarks/separable.py",
    "stencils": "python benchmarks/jax_stencil.py",
    "signals": "python benchmarks/signals.py",
    "filters": "python benchmarks/filters.py",
    "corners": "convgrad bench benchmarks/corners.csv",
    "changing-sizes": "python benchmarks/changing_sizes.py",
    "guard": "python benchmarks/guard.py",
    "pooling": "python benchmarks/pooling.py",
    "sweep": "convgrad bench --sweep 200 --seed 3 --rounds 2",
    "many-cores": "python benchmarks/many_cores.py",
    "startup": "python benchmarks/startup.py",
    "per-example": "python benchmarks/per_example.py",
    "opacus": "python benchmarks/private_steps.py",
    "sparse": "python benchmarks/sparse_input.py",
    "points": "python benchmarks/points.py",
    "points-growth": "python benchmarks/points.py --growth",
    "deformable": "python benchmarks/deformable.py",
    "training": "python benchmarks/training.py",
    "torch-models": "python benchmarks/torch_models.py",
    "other-models": "python benchmarks/torch_models.py --others --skip Inductor memory drift",
    "dask": "python benchmarks/dask_scale.py",
    "scaling": "convgrad bench --scaling --rounds 1",
}


def with_flags(command: str, flags: str) -> str:
    """The manual prints this command, so a flag that is given again stands in it once."""
    for flag in re.findall(r"--[\w-]+", flags):
        command = re.sub(rf" {flag} \S+", "", command)
    return f"{command} {flags}".strip()


def record(command: str, path: Path) -> bool:
    """A run that fails, or finds a wrong result, leaves the saved result as it was."""
    program, *flags = shlex.split(command)
    flags = [*flags, "--save"] if program == "python" else ["-m", program, *flags, "--json"]
    with tempfile.TemporaryDirectory() as folder:
        fresh = Path(folder, "result.json")
        if subprocess.run([sys.executable, *flags, fresh], cwd=ROOT).returncode:
            return False
        if not fresh.exists():
            print("It saved nothing: a benchmark must end with common.report.", file=sys.stderr)
            return False
        result = {"command": command} | json.loads(fresh.read_text("utf-8"))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(result) + "\n", "utf-8")
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(COMMANDS), help="default: all")
    parser.add_argument("--list", action="store_true", help="print the names and their commands")
    args = parser.parse_args()
    chosen = [text.partition(" ") for text in args.names]
    if unknown := [name for name, _, _ in chosen if name not in COMMANDS]:
        parser.error(f"no benchmark is named {unknown[0]!r}; --list shows them")
    failed = []
    for name, _, flags in chosen:
        command = with_flags(COMMANDS[name], flags)
        print(f"{name:<15} {command}", flush=True)
        if not args.list:
            start = time.perf_counter()
            if not record(command, ROOT / "docs/results" / jit.host().cpu / f"{name}.json"):
                failed.append(name)
            subprocess.run([sys.executable, ROOT / "tools/tables.py"], check=True)
            print(f"{name} took {time.perf_counter() - start:.0f} s\n", flush=True)
    if failed:
        sys.exit(f"Failed, so not saved: {', '.join(failed)}")


if __name__ == "__main__":
    main()
