"""Launch every Hopper kernel at ragged sizes on exactly sized tensors, for compute-sanitizer to watch."""

import argparse
from functools import partial

import torch

import narrowgemm as ng
from harness import random_operand
from harness.hopper import A4W4, MAIN_PAIRS
from narrowgemm.backend import journal, pin
from narrowgemm_formats import FORMATS
from narrowgemm_gluon.sm90.configs import Decode, Prefill
from narrowgemm_gluon.sm90.grouped import persistent_tiles
from narrowgemm_gluon.sm90.tiles import decode_tiles, prefill_tiles

N, K, INNER = 208, 1040, 192


def dense(pair):
    w = ng.prepare(random_operand(pair.w, (N, K), "cuda"), activations=pair.a)
    for tile in decode_tiles(pair.traits) + prefill_tiles(pair.traits):
        m = tile.columns + 3
        a, tiles = random_operand(pair.a, (m, K), "cuda"), tile.count(pair.problem(m, N, K))
        if tile in prefill_tiles(pair.traits):
            configs = [Prefill(tile, 2), Prefill(tile, 5, tiles)]
            configs += [Prefill(tile, 4, tiles, multicast=True)] * tile.pairs_up(pair.problem(m, N, K))
        else:
            configs = [Decode(tile, 1, 99), Decode(tile, 2, 1), Decode(tile, 3, 1, clustered=True)]
        for config in configs:
            with pin(pair.kernel.name, config):
                ng.gemm(a, w)


def experts(pair):
    """Every persistent tile on sorted slots, some of them skipped, and then one token's unsorted ones."""
    stacks = random_operand(pair.w, (5, 2 * INNER, K), "cuda"), random_operand(pair.w, (5, K, INNER), "cuda")
    biases = {"gate_up_bias": torch.ones(5, 2 * INNER, device="cuda"), "down_bias": torch.ones(5, K, device="cuda")}
    layer = ng.prepare_experts(*stacks, activations=pair.a, gate=ng.Gate("silu"), **biases)
    x, ids = torch.randn(333, K, device="cuda", dtype=torch.bfloat16), torch.randint(-1, 6, (333, 3), device="cuda")
    for tile in persistent_tiles(pair.traits):
        with pin(pair.kernel.name, Prefill(tile, 3)):
            ng.moe(x, layer, ids, ids.float())
    ng.moe(x[:1].clone(), layer, ids[:1].clone(), ids[:1].float())


def portable():
    x = torch.randn(37, 294, device="cuda", dtype=torch.bfloat16)
    quantized = {name: ng.quantize(x, name) for name, format in FORMATS.items() if not format.global_scale}
    with pin("triton.gemm"):
        for a, w in (("fp8_row", "mxfp4"), ("fp8_group128", "fp8_block128"), ("int8_row", "int8_tensor")):
            ng.gemm(quantized[a], quantized[w], bias=x[:, 0])
    x = torch.randn(4099, 1056, device="cuda", dtype=torch.bfloat16)
    for format in ("fp8_row", "mxfp4"):
        ng.quantize(x, format, multiplier=x[0].clone(), hadamard=32)
        ng.quantize(x, format, norm=ng.Norm(x[0].clone()), residual=x.clone())
        ng.quantize(x, format, gate=ng.Gate("silu"))


if __name__ == "__main__":
    jobs = {f"dense {pair}": partial(dense, pair) for pair in (*MAIN_PAIRS, A4W4)}
    jobs |= {f"experts {pair}": partial(experts, pair) for pair in MAIN_PAIRS} | {"portable": portable}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=jobs, help=f"of {', '.join(jobs)}; default: all")
    for name in parser.parse_args().jobs:
        with journal() as ran:
            jobs[name]()
        torch.cuda.synchronize()
        print(f"{name}: {len(ran)} calls", flush=True)
