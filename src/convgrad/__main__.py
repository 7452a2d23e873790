"""`python -m convgrad` runs the command line."""

from convgrad.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
