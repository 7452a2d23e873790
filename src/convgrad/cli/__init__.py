"""The `convgrad` command."""

import argparse
import io
import sys
from collections.abc import Sequence

from convgrad.cli import bench, info


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status: 1 for wrong results, 2 for bad input."""
    parser = argparse.ArgumentParser(prog="convgrad", description="Inspect and time convgrad.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the CPU, threads, cache and optional packages")
    bench.add_arguments(commands.add_parser("bench", help="time layers beside PyTorch and JAX"))
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A layer's name must not cost a finished run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return info.run() if args.command == "info" else bench.run(args)
    except (ValueError, OSError, MemoryError) as error:
        print(f"convgrad: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("convgrad: interrupted", file=sys.stderr)
        return 130
