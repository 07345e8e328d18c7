"""Quantize a safetensors checkpoint by a plan, one shard at a time."""

import argparse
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


def run(arguments: argparse.Namespace) -> None:
    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but torch finds no GPU; use --device cpu")
    try:
        plan = read_plan(read_json(arguments.plan))
    except TypeError as error:
        raise ValueError(str(error)) from None
    result = convert(arguments.source, arguments.destination, plan, device)
    before, after = (tqdm.format_sizeof(size, "B") for size in (result.bytes_before, result.bytes_after))
    print(f"Quantized {result.quantized} layers: {before} to {after}.")
    if result.left_alone:
        more = ", ..." * (len(result.left_alone) > 5)
        print(f"Left {len(result.left_alone)} unquantized: {', '.join(result.left_alone[:5])}{more}")
