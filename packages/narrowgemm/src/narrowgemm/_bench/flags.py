"""The flags by which `tune` and `bench` name their cases."""

import argparse
from pathlib import Path

from ..backend import kernels
from ..backend.targets import COMPUTE_UNITS
from .cases import OPTIONS, Case, Overrides, gather


def _size(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        advice = "; separate sizes by spaces, and name files before the flags" * (not text.lstrip("-").isdecimal())
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {2**31 - 1}{advice}")
    return int(text)


def _backend(text: str) -> str:
    names = sorted({kernel.backend for kernel in kernels()} - {"reference"})
    matching = [name for name in names if name.lower() == text.lower()]
    if not matching:
        raise argparse.ArgumentTypeError(f"{text!r} is not an installed GPU back end; use one of {', '.join(names)}")
    return matching[0]


def add_case_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="CSV", help="shapes, under the columns m, n and k; flags override them")
    for name in "mnk":
        add(f"-{name}", f"--{name}", nargs="+", type=_size, help=f"one or more values of {name.upper()}")
    add("-a", "--activations", default="", metavar="FORMAT", help="a format, or bfloat16, float16 or float32")
    add("-w", "--weights", default="", metavar="FORMAT")
    add("--quantize", action="store_true", help="the quantizer of each GEMM's activations, in place of the GEMM")
    add("--experts", nargs=1, type=_size, metavar="E", help="a grouped GEMM, whose M rows are dealt among E matrices")
    add("--top-k", nargs=1, type=_size, help="with --experts, a whole layer of M tokens, with H in -k and I in -n")
    for name, meaning in OPTIONS.items():
        add(f"--{name.replace('_', '-')}", action="store_true", help=meaning)
    add("--backend", type=_backend, help="force one back end, such as triton, gluon or flydsl")
    add("--preshuffle", action=argparse.BooleanOptionalAction, default=True, help="prepare weights (the default)")
    emulated = "an AMD one whose GPU is absent is emulated: checked, not timed"
    add("--target", type=str.lower, choices=list(COMPUTE_UNITS), help=emulated)


def cases_from(flags: argparse.Namespace) -> list[Case]:
    sizes = {name: getattr(flags, name) or () for name in (*"mnk", "experts", "top_k")}
    options = tuple(name for name in OPTIONS if getattr(flags, name))
    return gather(flags.files, Overrides(sizes, flags.activations, flags.weights, options, flags.quantize))
