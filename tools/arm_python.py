"""Set up an aarch64 Python that runs under qemu: `python tools/arm_python.py FOLDER`.

It unpacks Debian's arm64 Python and the aarch64 wheels of convgrad's dependencies into the folder,
and writes `FOLDER/python` to start it. It needs Debian 12 or later with `qemu-user-static`. It
does not need root, and leaves the system's packages and architectures alone.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
DEBIAN_PACKAGES = ("python3", "libstdc++6")
TEST_PACKAGES = ("ml_dtypes", "pytest")
OLDEST_GLIBC_MINOR = 17

# qemu cannot follow an `exec`, so `-0` makes this script the `sys.executable` of subprocesses.
LAUNCHER = """#!/bin/sh
export PYTHONHOME={root}/usr PYTHONPATH={packages}:{source}${{PYTHONPATH:+:$PYTHONPATH}}
exec {qemu} -L {root} -cpu "${{QEMU_CPU:-neoverse-n1}}" -0 {launcher} {root}/usr/bin/python3 "$@"
"""


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def unpack_debian(work: Path, root: Path) -> None:
    """Let a private apt, which believes in an empty arm64 system, download what Python needs."""
    for folder in ("lists/partial", "archives/partial"):
        (work / folder).mkdir(parents=True)
    (work / "status").touch()
    # A file, because only a file can clear the system's hooks, which would act on the system.
    settings = work / "apt.conf"
    settings.write_text(
        "#clear APT::Architectures;\n#clear APT::Update;\n#clear DPkg;\n"
        'APT::Architecture "arm64";\nAPT::Architectures { "arm64"; };\n'
        f'Dir::State "{work}";\nDir::State::status "{work}/status";\nDir::Cache "{work}";\n'
        'Debug::NoLocking "true";\n'
    )
    apt = ("apt-get", "-qq", "-c", settings)
    run(*apt, "update")
    run(*apt, "install", "--download-only", "--no-install-recommends", *DEBIAN_PACKAGES)
    for package in sorted(work.glob("archives/*.deb")):
        run("dpkg-deb", "--extract", package, root)
    if not (root / "lib").exists():  # from Debian 13 on, packages count on this link
        (root / "lib").symlink_to("usr/lib")


def write_launcher(launcher: Path, **paths: Path | str) -> None:
    quoted = {name: shlex.quote(str(path)) for name, path in paths.items()}
    launcher.write_text(LAUNCHER.format(launcher=shlex.quote(str(launcher)), **quoted))
    launcher.chmod(0o755)


def install_wheels(launcher: Path, packages: Path) -> None:
    """The host's pip does the work, since it is many times quicker than an emulated one."""
    question = "import os, sys; print(sys.version.split()[0], os.confstr('CS_GNU_LIBC_VERSION'))"
    version, _, glibc = subprocess.check_output([launcher, "-c", question], text=True).split()
    minors = range(OLDEST_GLIBC_MINOR, int(glibc.split(".")[1]) + 1)
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in minors)]
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    run(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"),
        *(f"--target={packages}", "--only-binary=:all:", f"--python-version={version}"),
        *(f"--platform={platform}_aarch64" for platform in platforms),
        *project["dependencies"],
        *TEST_PACKAGES,
    )


def main(folder: Path) -> None:
    qemu = shutil.which("qemu-aarch64-static") or shutil.which("qemu-aarch64")
    if not qemu or not shutil.which("apt-get"):
        sys.exit("this needs Debian's apt-get, and qemu: apt-get install qemu-user-static")
    work, root, packages = (folder / name for name in ("apt", "root", "packages"))
    for stale in (work, root, packages):
        shutil.rmtree(stale, ignore_errors=True)
    unpack_debian(work, root)
    shutil.rmtree(work)
    launcher = folder / "python"
    write_launcher(launcher, qemu=qemu, root=root, packages=packages, source=PROJECT / "src")
    install_wheels(launcher, packages)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder.resolve())
