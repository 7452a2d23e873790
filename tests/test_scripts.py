"""Every tool and benchmark runs, on tiny sizes. Nothing here depends on how fast they run."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted(
    path.relative_to(ROOT).as_posix()
    for folder in ("benchmarks", "tools")
    for path in (ROOT / folder).glob("*.py")
    if path.stem not in ("common", "networks", "trained_layers")  # modules of the scripts
)


class Run(NamedTuple):
    flags: str
    output: str  # a pattern for the end of what the script prints
    status: int = 0


ONCE = "--shrink 64 --rounds 1"
MEAN = r"Geometric mean.*: \d+\.\d\d"
RUNS = {
    "benchmarks/against_checkout.py": Run(f"tiny --other '{ROOT}' {ONCE} --seconds 0", MEAN),
    "benchmarks/changing_sizes.py": Run(f"FIR 'adaptive max' {ONCE}", MEAN),
    "benchmarks/guard.py": Run(
        f"--layer resnet-56 --other '{ROOT}' {ONCE} --seconds 0",
        r"(?s)geometric mean.*\dx.*Highest: \d.*Highest: \d.*SciPy",
    ),
    "benchmarks/many_cores.py": Run(f"cifar-32 {ONCE}", r"Simulated.*64 cores \d"),
    "benchmarks/prepared.py": Run(f"'3x3, 64 on 56' {ONCE} --seconds 0", r"on 56 .*\d%"),
    "benchmarks/blurs.py": Run(f"'1024², kernel 15²' {ONCE} --seconds 0", MEAN),
    "benchmarks/separable.py": Run(f"'1024², 5 taps' {ONCE} --seconds 0", MEAN),
    "benchmarks/signals.py": Run(f"'FIR 32' 'resample 1/3' {ONCE} --seconds 0", MEAN),
    "benchmarks/filters.py": Run(
        f"'Gaussian 1' 'Gaussian 5x5' 160/147 {ONCE} --seconds 0", "calls"
    ),
    "benchmarks/record.py": Run("--list", "suite +convgrad bench"),
    "benchmarks/dask_scale.py": Run(f"'32 channels, by space' {ONCE} --workers 1", "tasks per"),
    "benchmarks/jax_stencil.py": Run(
        f"'5-point, 128², float64' 'learned 9, 4096' {ONCE} --seconds 0", MEAN
    ),
    "benchmarks/per_example.py": Run(f"pointwise {ONCE} --seconds 0", MEAN),
    "benchmarks/pooling.py": Run(f"'1-D, 4 stride 4' '13x13 stride 1' {ONCE} --seconds 0", MEAN),
    "benchmarks/points.py": Run(f"'down 3, 32 to 64' search {ONCE} --seconds 0", MEAN),
    "benchmarks/deformable.py": Run(f"'16 on 64²' {ONCE} --seconds 0", r"16 on 64² +\| +\d"),
    "benchmarks/private_steps.py": Run(f"small {ONCE} --seconds 0", f"{MEAN}|skipped: opacus"),
    "benchmarks/sparse_input.py": Run(f"mnist-1 {ONCE}", r"\| mnist-1 +\| +\d"),
    "benchmarks/startup.py": Run("tiny --rounds 1", r"tiny +\| +\d.*s \| +\d"),
    "benchmarks/torch_models.py": Run(
        f"U-Net {ONCE} --seconds 0 --skip Inductor 'ONNX Runtime' memory drift", MEAN
    ),
    "benchmarks/training.py": Run(f"LeNet {ONCE} --seconds 0", r"LeNet +\| PyTorch NHWC \| +\d"),
    "tools/fit_costs.py": Run("--layers 1 --shrink 64 --seconds 0", r'"step": \d'),
    "tools/tables.py": Run("--check", "match the saved results"),
    "tools/train_through_adapters.py": Run("", r"jax .*: loss \d"),
    "tools/check_install.py": Run("git --python empty-python", "(?s)LLVM.*passed: git"),
    # These get as far as their first download.
    "tools/arm_python.py": Run("arm", "No matching distribution", status=1),
    "tools/check_versions.py": Run("oldest --folder new", "(?s)create.*failed: oldest", status=1),
}
# In place of the programs that would download packages, or run what was downloaded.
STAND_INS = {
    "apt-get": "mkdir -p arm/root",
    # For `-m venv FOLDER`: an environment that is this one, with a pip that does nothing.
    "empty-python": f"""mkdir -p "$3/bin" && cd "$3/bin"
        printf '#!/bin/sh\\n' > pip
        printf '#!/bin/sh\\nexec "%s" "$@"\\n' "{sys.executable}" > python
        printf '#!/bin/sh\\nexec python -m convgrad "$@"\\n' > convgrad
        chmod +x *""",
    "micromamba": "exit 1",
    "qemu-aarch64-static": "echo 3.11.2 glibc 2.36",
}
# Importing PyTorch takes longer than these do, so they share the tests' own process.
INSIDE = {
    "deformable",
    "points",
    "changing_sizes",
    "per_example",
    "pooling",
    "private_steps",
    "torch_models",
    "training",
}


@pytest.fixture
def offline(tmp_path):
    """The variables of a process that finds no package index."""
    for name, command in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{command}\n")
        (tmp_path / name).chmod(0o755)
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    return kept | {"PATH": path, "PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull}


def run_inside(path, flags, monkeypatch):
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    monkeypatch.setattr(sys, "argv", [str(path), *flags])
    monkeypatch.syspath_prepend(path.parent)
    # The examples have a `common` too. This has the end of the test put back what was there.
    monkeypatch.setitem(sys.modules, "common", None)
    del sys.modules["common"]
    try:
        runpy.run_path(str(path), run_name="__main__")
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("script", SCRIPTS)
def test_runs(script, offline, tmp_path, monkeypatch, capsys):
    assert script in RUNS, "give the script a line in RUNS, with flags that make it quick"
    if script == "tools/check_install.py" and not (ROOT / ".git").exists():
        pytest.skip("it installs the last commit")
    flags, output, status = RUNS[script]
    if Path(script).stem in INSIDE:
        run_inside(ROOT / script, shlex.split(flags), monkeypatch)
        printed = capsys.readouterr().out
    else:
        command = [sys.executable, ROOT / script, *shlex.split(flags)]
        done = subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, text=True)
        printed = done.stdout + done.stderr
        assert done.returncode == status, printed
    assert re.search(output, printed), printed


def test_what_the_install_check_reads_from_the_project():
    tool = runpy.run_path(str(ROOT / "tools/check_install.py"))
    assert all(re.fullmatch(r"[\w-]+==[\d.]+(;.*)?", pin) for pin in tool["floors"](ROOT))
    assert "cg.conv(" in tool["first_example"](ROOT)
    for path in tool["CORE_TESTS"]:
        assert (ROOT / path.removeprefix("--ignore=")).exists(), path
