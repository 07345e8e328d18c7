"""The plug-in against stock vLLM in the real engine, with its default compilation and CUDA graphs. It needs a GPU.

    PYTHONPATH=ci python -m benchmarks.vllm_engine [llama qwen gpt-oss] [--layers N] [--csv FILE]

Each model has a real one's shape and random weights. Each engine runs alone in a process of its own, from empty compile
caches. A ratio is the fastest stock engine's time over ours. Decode is the time of one step after 128-token prompts,
and prefill that of one prompt; each is the median of five calls of `generate`.
"""

import argparse
import csv
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from tabulate import tabulate

BATCHES, PROMPTS, STEPS, REPETITIONS = (1, 16, 128), (600, 1024, 4096), 64, 5


class Contender(NamedTuple):
    quantization: str | None
    plan: dict | None = None


class Model(NamedTuple):
    config: dict
    stock: dict[str, Contender]
    ours: dict[str, Contender]


def _config(architecture, kind, layers, hidden, heads, kv_heads, head, vocabulary, **more):
    return {
        "architectures": [architecture],
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head,
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
        "dtype": "bfloat16",
        **more,
    }


_BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MODELS = {
    "llama": Model(
        _config("LlamaForCausalLM", "llama", 32, 4096, 32, 8, 128, 128256, intermediate_size=14336),
        {"stock fp8 by tensor": Contender("fp8_per_tensor"), "stock fp8 by row": Contender("fp8_per_channel")},
        {"fp8 by row": Contender("narrowgemm"), "fp8 x MXFP4": Contender("narrowgemm", {"*": ["fp8_row", "mxfp4"]})},
    ),
    "qwen": Model(
        _config("Qwen3MoeForCausalLM", "qwen3_moe", 48, 2048, 32, 4, 128, 151936, moe_intermediate_size=768)
        | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
        | {"quantization_config": _BLOCK_FP8 | {"ignored_layers": [f"model.layers.{n}.mlp.gate" for n in range(48)]}},
        {"stock": Contender(None)},
        {"block fp8": Contender("narrowgemm")},
    ),
    "gpt-oss": Model(
        _config("GptOssForCausalLM", "gpt_oss", 24, 2880, 64, 8, 64, 201088, intermediate_size=2880)
        | {"num_local_experts": 32, "num_experts_per_tok": 4, "quantization_config": {"quant_method": "mxfp4"}},
        {"stock": Contender(None)},
        {"bf16 x MXFP4": Contender("narrowgemm"), "fp8 x MXFP4": Contender("narrowgemm", {"*": ["fp8_row", "mxfp4"]})},
    ),
}


@torch.no_grad()
def draw(tensor, name):
    """vLLM's own dummies are near zero, which saves the GPU power and sends every token to the same experts."""
    if tensor.dtype == torch.uint8:
        tensor.random_(*((119, 122) if "scale" in name else (0, 256)))
    elif "scale" in name:
        tensor.fill_(0.02 / 64 if "weight" in name else 1.0)
    elif tensor.is_floating_point() and tensor.ndim == 1:
        tensor.fill_(float(name == "weight"))
    elif tensor.is_floating_point():
        tensor.copy_(torch.randn_like(tensor, dtype=torch.bfloat16) * (64 if tensor.element_size() == 1 else 0.02))


def start(folder, contender, **arguments):
    from vllm import LLM
    from vllm.model_executor.model_loader import dummy_loader

    dummy_loader.initialize_single_dummy_weight = draw
    usual = {"max_model_len": 8192, "max_num_batched_tokens": 8192, "max_num_seqs": max(BATCHES)}
    usual |= {"additional_config": {"narrowgemm": {"plan": contender.plan}}, "enable_prefix_caching": False}
    arguments = {"load_format": "dummy", "skip_tokenizer_init": True} | usual | arguments
    return LLM(str(folder), quantization=contender.quantization, **arguments)


def milliseconds(llm, batch, prompt, new_tokens):
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": torch.randint(1000, (prompt,)).tolist()} for _ in range(batch)]
    sampling, times = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False), []
    for _ in range(1 + REPETITIONS):
        begun = time.perf_counter()
        llm.generate(prompts, sampling, use_tqdm=False)
        times.append((time.perf_counter() - begun) * 1e3)
    return statistics.median(times[1:])


def step_times(llm):
    times = {
        f"decode {batch}": (milliseconds(llm, batch, 128, 8 + STEPS) - milliseconds(llm, batch, 128, 8)) / STEPS
        for batch in BATCHES
    }
    return times | {f"prefill {prompt}": milliseconds(llm, 1, prompt, 1) for prompt in PROMPTS}


def measure(config, contender):
    """The seconds to start, and each step's milliseconds."""
    with tempfile.TemporaryDirectory() as folder:
        caches = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
        os.environ.update({name: f"{folder}/{name}" for name in caches})
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
        Path(folder, "config.json").write_text(json.dumps(config))
        import vllm.entrypoints.llm  # noqa: F401

        begun = time.perf_counter()
        llm = start(folder, contender)
        return time.perf_counter() - begun, step_times(llm)


def rows_of(name, layers):
    model, results = MODELS[name], {}
    config = model.config | ({"num_hidden_layers": layers} if layers else {})
    for label, contender in (model.stock | model.ours).items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[label] = process.submit(measure, config, contender).result()
    for label, (seconds, times) in results.items():
        row = {"model": name, "layers": config["num_hidden_layers"], "engine": label, "start, s": seconds}
        row[f"tokens/s at {max(BATCHES)}"] = max(BATCHES) / times[f"decode {max(BATCHES)}"] * 1e3
        for step, ours in times.items():
            row |= {f"{step}, ms": ours, f"{step}, ratio": min(results[each][1][step] for each in model.stock) / ours}
        yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; default: all")
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    parser.add_argument("--csv", type=Path, help="where to write the table too")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - MODELS.keys():
        parser.error(f"there is no model {unknown.pop()!r}; use {', '.join(MODELS)}")
    rows = [row for name in arguments.models or MODELS for row in rows_of(name, arguments.layers)]
    print(torch.cuda.get_device_name(), tabulate(rows, "keys", "github", floatfmt=".2f"), sep="\n\n")
    if arguments.csv:
        with arguments.csv.open("w", newline="") as file:
            table = csv.DictWriter(file, rows[0])
            table.writeheader()
            table.writerows(rows)


if __name__ == "__main__":
    main()
