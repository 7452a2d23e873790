"""The `convgrad` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from convgrad import __version__
from convgrad.cli import bench, filtering, info, run


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Keep to one line: the usage would bury the cause."""
        self.exit(2, f"{self.prog}: {message}; see --help\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status: 1 for wrong results, 2 for bad input."""
    parser = _Parser(prog="convgrad", description="Run, inspect and time convolutions.")
    parser.add_argument("--version", action="version", version=f"convgrad {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    filtering.add_arguments(commands.add_parser("filter", help="filter an image, volume or signal"))
    run.add_arguments(commands.add_parser("run", help="compute a convolution or gradient of files"))
    commands.add_parser("info", help="show the CPU, threads, cache and optional packages")
    bench.add_arguments(commands.add_parser("bench", help="time layers beside other libraries"))
    try:
        try:
            args = parser.parse_args(argv)
            if isinstance(sys.stdout, io.TextIOWrapper):  # A name must not cost a finished run.
                sys.stdout.reconfigure(errors="backslashreplace")
            if args.command == "info":
                return info.run()
            return {"filter": filtering.run, "run": run.run, "bench": bench.run}[args.command](args)
        finally:
            print(end="", flush=True)  # Here, a failure can still be handled.
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # what a shell reports for other programs
    except (ValueError, OSError, MemoryError) as error:
        # Python's own MemoryError has no message.
        print(f"convgrad: {str(error) or 'out of memory'}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("convgrad: interrupted", file=sys.stderr)
        return 130
