"""The `narrowgemm` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import sys
from collections.abc import Sequence

from narrowgemm_reference import MismatchError

from . import bench, convert, gemm, info, layers, tune

_COMMANDS = {"info": info, "gemm": gemm, "convert": convert, "layers": layers, "bench": bench, "tune": tune}


def main(argv: Sequence[str] | None = None) -> int:
    """0 on success, 1 for a wrong result, 2 for bad input and 130 after an interrupt."""
    parser = argparse.ArgumentParser(prog="narrowgemm", description="Quantized matrix multiplication for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        _COMMANDS[arguments.command].run(arguments)
    except MismatchError as error:
        print(f"narrowgemm: wrong result: {error}", file=sys.stderr)
        return 1
    except (ValueError, OSError) as error:
        print(f"narrowgemm: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("narrowgemm: interrupted", file=sys.stderr)
        return 130
    return 0
