"""The CPU time that `narrowgemm.load` takes for a file of many small tensors, beside safetensors itself.

`python -m benchmarks.loading`, from ci/. It exits with 1 if ours takes more than three times as long.
"""

import argparse
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import narrowgemm as ng

LIMIT = 3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=40_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    q, worst = ng.quantize(torch.randn(8, 32), "fp8_row"), 0.0
    layers = [f"model.layers.{number}.proj.weight" for number in range(arguments.tensors // 2)]
    config = '{"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 32]}}'
    with tempfile.TemporaryDirectory() as scratch:
        files = {kind: Path(scratch, kind, "model.safetensors") for kind in ("floats", "ours", "a peer's")}
        for file in files.values():
            file.parent.mkdir()
        save_file({name + end: torch.ones(8, 32) for name in layers for end in ("", "2")}, files["floats"])
        ng.save(dict.fromkeys(layers, q), files["ours"])
        parts = {"": q.data, "_scale_inv": q.scale}
        save_file({name + end: part.clone() for name in layers for end, part in parts.items()}, files["a peer's"])
        files["a peer's"].with_name("config.json").write_text(config)
        for kind, file in files.items():
            theirs, ours = (
                min(timeit.repeat(partial(load, file), "gc.enable()", time.process_time, arguments.repeats, 1))
                for load in (load_file, ng.load)
            )
            print(f"{kind:9} safetensors {theirs:.2f} s, narrowgemm {ours:.2f} s: {ours / theirs:.2f} times")
            worst = max(worst, ours / theirs)
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
