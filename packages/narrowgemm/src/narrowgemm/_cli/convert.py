"""Quantize a safetensors checkpoint by a plan, one layer at a time."""

import argparse
import signal
import sys
from pathlib import Path

import torch
from tqdm import tqdm

from .._checkpoints.convert import convert
from .._checkpoints.documents import read_json
from ..nn._plan import read_plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="a safetensors file, or a checkpoint's folder")
    parser.add_argument("destination", type=Path, help="a new folder, or a new file that ends in .safetensors")
    example = '{"lm_head": null, "*": ["fp8_row", "mxfp4"]}'
    parser.add_argument("--plan", type=Path, required=True, help=f"a JSON file such as {example}")
    parser.add_argument("--device", type=str.lower, choices=["cpu", "cuda"], help="default: the GPU if there is one")
    way = parser.add_mutually_exclusive_group()
    way.add_argument("--trust-remote-code", action="store_true", help="run the model's code in the source folder")
    way.add_argument("--by-name", action="store_true", help="tell layers by their tensors' names, without the model")


def _list(what: str, names: list[str]) -> None:
    if names:
        print(f"{what.format(len(names))}: {', '.join(names[:5])}{', ...' * (len(names) > 5)}")


def run(arguments: argparse.Namespace) -> None:
    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but torch finds no GPU; use --device cpu")
    try:
        plan = read_plan(read_json(arguments.plan))
    except TypeError as error:
        raise ValueError(str(error)) from None
    options = {"by_name": arguments.by_name, "trust_remote_code": arguments.trust_remote_code}
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinding removes partial files
    try:
        result = convert(arguments.source, arguments.destination, plan, device, **options)
    finally:
        signal.signal(signal.SIGTERM, usual)
    before, after = (tqdm.format_sizeof(size, "B") for size in (result.bytes_before, result.bytes_after))
    print(f"Quantized {result.quantized} layers: {before} to {after}.")
    _list("Left {} unquantized", result.left_alone)
    _list("Did not copy these, which hold other weights or are linked folders", result.skipped)
