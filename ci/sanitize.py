"""Launch every Hopper kernel at ragged sizes on exactly sized tensors, for compute-sanitizer to watch."""

import argparse

import torch

import narrowgemm as ng
from harness import random_operand
from harness.hopper import A4W4, MAIN_PAIRS
from narrowgemm.backend import journal, pin
from narrowgemm_formats import FORMATS
from narrowgemm_gluon.sm90.configs import Decode, Prefill
from narrowgemm_gluon.sm90.tiles import decode_tiles, prefill_tiles

N, K = 208, 1040


def tuned(pair):
    w = ng.prepare(random_operand(pair.w, (N, K), "cuda"), activations=pair.a)
    for tile in decode_tiles(pair.traits) + prefill_tiles(pair.traits):
        m = tile.columns + 3
        a, tiles = random_operand(pair.a, (m, K), "cuda"), tile.count(pair.problem(m, N, K))
        if tile in prefill_tiles(pair.traits):
            configs = [Prefill(tile, 2), Prefill(tile, 5, tiles)]
        else:
            configs = [Decode(tile, 1, 99), Decode(tile, 2, 1), Decode(tile, 3, 1, clustered=True)]
        for config in configs:
            with pin(pair.kernel.name, config):
                ng.gemm(a, w)


def portable():
    x = torch.randn(37, 294, device="cuda", dtype=torch.bfloat16)
    quantized = {format: ng.quantize(x, format) for format in FORMATS}
    with pin("triton.gemm"):
        for a, w in (("fp8_row", "mxfp4"), ("fp8_group128", "fp8_block128"), ("int8_row", "int8_tensor")):
            ng.gemm(quantized[a], quantized[w], bias=x[:, 0])


if __name__ == "__main__":
    jobs = {str(pair): (lambda pair=pair: tuned(pair)) for pair in (*MAIN_PAIRS, A4W4)} | {"portable": portable}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--share", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "COUNT"), help="run one share of the jobs"
    )
    index, count = parser.parse_args().share
    for name, job in list(jobs.items())[index::count]:
        with journal() as ran:
            job()
        torch.cuda.synchronize()
        print(f"{name}: {len(ran)} calls", flush=True)
