"""Quantize a model's linear layers, multiply, check every element against the reference, and time it."""

import argparse
import re
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from tabulate import tabulate
from tqdm import tqdm

from narrowgemm_formats import FORMATS, Format
from narrowgemm_reference import MismatchError

from .._bench.checks import check_near, values_of
from .._bench.timing import cold_copies, race
from .._ops.gemm import gemm
from .._ops.prepare import prepare
from .._ops.quantize import quantize
from .._tensor.qtensor import QTensor
from ..backend import journal
from ..testing import check_gemm, check_quantized
from .linear_weights import DEFAULT_MODEL, LinearWeight, download_default_model, find_linear_weights

_MOST_TOKENS = 1 << 17
_MOST_COPIES = 2048


def _token_counts(text: str) -> list[int]:
    counts = re.split(r"[,;\s]+", text.strip(",; "))
    if not all(count.isdecimal() and 1 <= int(count) <= _MOST_TOKENS for count in counts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of counts from 1 to {_MOST_TOKENS}, such as 1,16,333")
    return sorted({int(count) for count in counts})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, help=f"a safetensors file or folder (default: {DEFAULT_MODEL})")
    parser.add_argument("--tokens", type=_token_counts, default=[1, 16, 333], help="values of M (default: 1,16,333)")
    for flag, default in (("--activations", "fp8_row"), ("--weights", "mxfp4")):
        described = f"{', '.join(FORMATS)} (default: {default})"
        parser.add_argument(flag, type=str.lower, choices=FORMATS, default=default, metavar="FORMAT", help=described)
    parser.add_argument("--device", type=str.lower, choices=["cpu", "cuda"], help="default: the GPU if there is one")


@dataclass
class _Findings:
    """The worst over one shape's layers, at one M."""

    kernels: set[str] = field(default_factory=set)
    share_of_bound: float = 0.0
    quantization_error: float = 0.0


def _quantized(x: torch.Tensor, format: Format) -> QTensor:
    q = quantize(x, format)
    check_quantized(q, x)
    return q


def _check_layer(
    weight: torch.Tensor, w: QTensor, inputs: list[tuple[torch.Tensor, QTensor]], findings: list[_Findings]
) -> None:
    for (x, a), found in zip(inputs, findings, strict=True):
        with journal() as ran:
            y = gemm(a, w)
        unquantized = x.float() @ weight.float().T
        found.kernels.add(ran[0].kernel.name)
        found.share_of_bound = max(found.share_of_bound, check_gemm(y, a, w))
        check_near(y, values_of(a) @ values_of(w).T)
        found.quantization_error = max(found.quantization_error, float((y - unquantized).norm() / unquantized.norm()))


def _wall_microseconds(call: Callable[[], object]) -> float:
    call()
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)


def _quantize_and_multiply(x: torch.Tensor, format: Format, w: QTensor) -> torch.Tensor:
    return gemm(quantize(x, format), w)


def _times(weight: torch.Tensor, w: QTensor, x: torch.Tensor, a: QTensor) -> list[float]:
    """Microseconds for the GEMM, for it with the activations' quantizer, and for bf16."""
    ours, theirs = [w], [weight.bfloat16()]
    if x.is_cuda:
        ours = [w.map(torch.clone) for _ in range(cold_copies(w.nbytes, _MOST_COPIES))]
        theirs = [theirs[0].clone() for _ in range(cold_copies(theirs[0].nbytes, _MOST_COPIES))]
    contenders: dict[str, list[Callable[[], object]]] = {
        "gemm": [partial(gemm, a, copy) for copy in ours],
        "with quantize": [partial(_quantize_and_multiply, x, a.format, copy) for copy in ours],
        "bf16": [partial(torch.matmul, x, copy.T) for copy in theirs],
    }
    return (
        list(race(contenders, rounds=3).values())
        if x.is_cuda
        else [_wall_microseconds(c[0]) for c in contenders.values()]
    )


def _shape_rows(
    layers: list[LinearWeight], arguments: argparse.Namespace, device: str, done: Callable[[], object]
) -> list[list[str]]:
    n, k = layers[0].shape
    activations, generator = Format.of(arguments.activations), torch.Generator().manual_seed(0)
    xs = [torch.randn(m, k, generator=generator).to(device, torch.bfloat16) for m in arguments.tokens]
    inputs, findings = [(x, _quantized(x, activations)) for x in xs], [_Findings() for _ in xs]
    saved = 0
    for layer in layers:
        weight = layer.load().to(device)
        try:
            w = prepare(_quantized(weight, Format.of(arguments.weights)), activations=activations)
            _check_layer(weight, w, inputs, findings)
        except MismatchError as error:
            raise MismatchError(f"layer {layer.name!r}: {error}") from error
        saved += 2 * n * k - w.nbytes
        done()
    shape = [f"{n} x {k}", str(len(layers)), f"{saved / 1e6:.2f} MB ({saved / (2 * n * k * len(layers)):.0%})"]
    return [
        [
            *(shape if x is xs[0] else [""] * len(shape)),
            *(str(len(x)), ", ".join(sorted(found.kernels))),
            *(f"{found.share_of_bound:.2f}", f"{found.quantization_error:.1%}"),
            *(f"{microseconds:.1f}" for microseconds in _times(weight, w, x, a)),
        ]
        for (x, a), found in zip(inputs, findings, strict=True)
    ]


def run(arguments: argparse.Namespace) -> None:
    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but torch finds no GPU; use --device cpu")
    formats = [Format.of(arguments.activations), Format.of(arguments.weights)]
    layers, skipped = find_linear_weights(arguments.file or download_default_model(), formats)
    by_shape = defaultdict(list)
    for layer in layers:
        by_shape[layer.shape].append(layer)
    print(f"{str(arguments.file or DEFAULT_MODEL)!r}: {len(layers)} linear layers, {formats[0]} x {formats[1]}")
    for reason, count in skipped.items():
        print(f"Skipped {count} of its tensors: {reason}.")
    if device == "cuda":
        print(f"On {torch.cuda.get_device_name()}. Times are device time in CUDA graphs, on cold weights.")
    else:
        print("No GPU was used: the numpy reference ran on the CPU. Its times say nothing about the kernels.")
    with tqdm(total=len(layers), unit="layer", leave=False, disable=None) as progress:
        rows = [
            row
            for shape in sorted(by_shape)
            for row in _shape_rows(by_shape[shape], arguments, device, progress.update)
        ]
    headers = [
        "N x K",
        "layers",
        "saved",
        "M",
        "kernel",
        "error/bound",
        "vs unquantized",
        "gemm us",
        "+quantize us",
        "bf16 us",
    ]
    print(f"\n{tabulate(rows, headers, disable_numparse=True, stralign='right')}\n")
    print("Every element is within its bound; error/bound is the worst one's share of it.")
    print("'vs unquantized' is the worst layer's relative error on Gaussian inputs. 'saved' is against bf16.")
