"""Fuzz every registered kernel of one architecture, on its GPU if that is here and else in the emulator."""

import argparse
import sys
from pathlib import Path

from narrowgemm.backend.targets import COMPUTE_UNITS

from .campaign import Options, run
from .checking import CannotFuzzError
from .report import FOLDER, table, verdict


def positive(text):
    if int(text) < 1:
        raise ValueError
    return int(text)


def parsed():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--arch", choices=COMPUTE_UNITS, required=True)
    parser.add_argument("--profile", choices=("short", "long"), default="short")
    parser.add_argument("--kernels", nargs="+", metavar="GLOB", help="only these; others keep their recorded results")
    parser.add_argument("--seed", type=int, help="picks the variants and the examples (default: 0)")
    parser.add_argument("--examples", type=positive, help="for each variant, in place of the profile's number")
    parser.add_argument("--variants", type=positive, help="the most for each kernel")
    parser.add_argument("--routed", action="store_true", help="only the calls that have a routing")
    parser.add_argument("--seconds", type=float, help="stop after this long, and report what was done")
    parser.add_argument("--jobs", type=positive, help="worker processes (default: 1)")
    parser.add_argument("--shrink-seconds", type=float, help="for each failure (default: 60)")
    parser.add_argument("--patience", type=positive, help="seconds after which an example has hung (default: 600)")
    parser.add_argument("--output", type=Path, help="folder for ARCH.json (default for the long profile: reports/fuzz)")
    given = vars(parser.parse_args())
    return Options(**{"output": FOLDER if given["profile"] == "long" else None} | given)


options = parsed()
try:
    entries = run(options)
except CannotFuzzError as error:
    sys.exit(f"cannot fuzz {options.arch}: {error}")
print(table(options.arch, entries))
sys.exit(any(verdict(entry) != "passed" for entry in entries.values()))
