"""The plug-in against stock vLLM in the real engine, with its default compilation and CUDA graphs. It needs a GPU.

    PYTHONPATH=ci python -m benchmarks.vllm_engine [llama qwen gpt-oss] [--together] [--layers N] [--csv FILE]

Each model has a real one's shape and random weights. Each engine starts from empty compile caches, and is timed while
the others idle. Its core has a process apart from its front end, as in a server.

A ratio is the fastest stock engine's time over ours. Decode is the time of one step after 128-token prompts, and
prefill that of one prompt; each is a median over rounds of all engines. A server seldom meets the same length twice, so
prefill is also timed at new lengths: within our CUDA graphs, and past them. The plug-in widens vLLM's default graphs,
so Llama is timed with each side in the other's too.
"""

import argparse
import csv
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from tabulate import tabulate

BATCHES, PROMPTS, STEPS = (1, 16, 128), (600, 1024, 4096), 48
NEW_PROMPTS = (1025, 2561)  # each the first of a run of lengths
ROUNDS, PREFILL_REPETITIONS = 3, 5
KV_CACHE_BYTES = 4 << 30


class Contender(NamedTuple):
    quantization: str | None
    plan: dict | None = None
    compilation: dict | None = None


class Model(NamedTuple):
    """If it is `padded` by stock vLLM, the engines' random weights differ. `controls` have other CUDA graphs."""

    config: dict
    stock: dict[str, Contender]
    ours: dict[str, Contender]
    controls: Mapping[str, Contender] = {}
    padded: bool = False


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
_MXFP4 = {"*": ["fp8_row", "mxfp4"]}
_STOCK_GRAPHS = {"max_prefill_cudagraph_capture_tokens": 512}
_OUR_GRAPHS = {"prefill_cudagraph_capture_token_sizes": [64, 128, 640, 1024, 1152]}  # those that the prompts reach
MODELS = {
    "llama": Model(
        _config("LlamaForCausalLM", "llama", 32, 4096, 32, 8, 128, 128256, intermediate_size=14336),
        {"stock fp8 by tensor": Contender("fp8_per_tensor"), "stock fp8 by row": Contender("fp8_per_channel")},
        {"fp8 by row": Contender("narrowgemm"), "fp8 x MXFP4": Contender("narrowgemm", _MXFP4)},
        {
            "fp8 by row, in stock's graphs": Contender("narrowgemm", None, _STOCK_GRAPHS),
            "stock fp8 by tensor, in our graphs": Contender("fp8_per_tensor", None, _OUR_GRAPHS),
        },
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
        {"bf16 x MXFP4": Contender("narrowgemm"), "fp8 x MXFP4": Contender("narrowgemm", _MXFP4)},
        padded=True,
    ),
}


_drawn = Counter()  # tensors, by their shapes


@torch.no_grad()
def draw(tensor, name):
    """vLLM's own dummies are near zero, which saves the GPU power and sends every token to the same experts.

    Every engine gets the same weights, and each of its layers gets different ones.
    """
    _drawn[tensor.shape] += 1
    torch.manual_seed(hash((*tensor.shape, _drawn[tensor.shape])))
    if tensor.dtype == torch.uint8:
        tensor.random_(*((119, 122) if "scale" in name else (0, 256)))
    elif "scale" in name:
        tensor.fill_(0.02 / 64 if "weight" in name else 1.0)
    elif tensor.is_floating_point() and tensor.ndim == 1:
        tensor.fill_(float(name == "weight"))
    elif tensor.is_floating_point():
        tensor.copy_(torch.randn_like(tensor, dtype=torch.bfloat16) * (64 if tensor.element_size() == 1 else 0.02))


class RandomWeights:
    """A worker extension, which vLLM imports in the process that loads the model."""

    def init_worker_extension(self):
        from vllm.model_executor.model_loader import dummy_loader

        dummy_loader.initialize_single_dummy_weight = draw


def start(model, contender, **arguments):
    from vllm import LLM

    usual = {"max_model_len": 8192, "max_num_batched_tokens": 8192, "max_num_seqs": max(BATCHES)}
    usual |= {"additional_config": {"narrowgemm": {"plan": contender.plan}}, "enable_prefix_caching": False}
    usual |= {"kv_cache_memory_bytes": KV_CACHE_BYTES, "gpu_memory_utilization": 0.05}
    usual |= {"compilation_config": contender.compilation, "worker_extension_cls": f"{__spec__.name}.RandomWeights"}
    return LLM(str(model), quantization=contender.quantization, skip_tokenizer_init=True, **usual | arguments)


def _prompts(batch, length):
    generator = torch.Generator().manual_seed(length)
    return [{"prompt_token_ids": row} for row in torch.randint(1000, (batch, length), generator=generator).tolist()]


def milliseconds(llm, batch, prompt, new_tokens, repetitions):
    """The scheduler waits until the whole batch has arrived, so that every run takes the same steps."""
    from vllm import SamplingParams

    sampling, times = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False), []
    for prompts in [_prompts(batch, prompt)] * repetitions:
        llm.sleep(level=0)
        llm.enqueue(prompts, sampling, use_tqdm=False)
        begun = time.perf_counter()
        llm.wake_up(["scheduling"])
        llm.wait_for_completion(use_tqdm=False)
        times.append((time.perf_counter() - begun) * 1e3)
    return statistics.median(times)


def step_times(llm, turn):
    times = {}
    for batch in BATCHES:
        short, long = (milliseconds(llm, batch, 128, count, 1) for count in (8, 8 + STEPS))
        times[f"decode {batch}"] = (long - short) / STEPS
    times |= {f"prefill {prompt}": milliseconds(llm, 1, prompt, 1, PREFILL_REPETITIONS) for prompt in PROMPTS}
    for first in NEW_PROMPTS:
        new = [first + turn + ROUNDS * each for each in range(PREFILL_REPETITIONS)]
        times[f"prefill new {first}"] = statistics.median(milliseconds(llm, 1, prompt, 1, 1) for prompt in new)
    return times


def log_probabilities(llm):
    """Of a prompt's own tokens: one that is short enough for every engine's CUDA graphs, and a longer one."""
    from vllm import SamplingParams

    sampling = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False)
    answers = [llm.generate(_prompts(1, length), sampling, use_tqdm=False)[0] for length in (64, PROMPTS[0])]
    return [entry.logprob for answer in answers for token in answer.prompt_logprobs[1:] for entry in token.values()]


_llm = None  # in a front end's process


def _start_here(folder, model, contender):
    global _llm
    caches = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    os.environ.update({name: f"{folder}/{name}" for name in caches})
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    import vllm.entrypoints.llm  # noqa: F401

    begun = time.perf_counter()
    if isinstance(model, dict):
        Path(folder, "config.json").write_text(json.dumps(model))
        _llm = start(folder, contender, load_format="dummy")
    else:
        _llm = start(model, contender)
    return time.perf_counter() - begun


def _stop_here():
    """A pool's process would wait for the engine's core for ever."""
    _llm.llm_engine.engine_core.shutdown()


def _ask_here(function):
    return function(_llm)


class Engine:
    """Of a named checkpoint, or of a config with random weights. `started` is the future of its seconds to start."""

    def __init__(self, stack, model, contender):
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self._process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        stack.callback(self._process.submit, _stop_here)
        self.started = self._process.submit(_start_here, folder, model, contender)

    def ask(self, function):
        return self._process.submit(_ask_here, function).result()


def started(stack, name, layers, together):
    """A model's engines by label. If they start `together`, they may still be starting."""
    model, engines = MODELS[name], {}
    for label, contender in {**model.stock, **model.ours, **model.controls}.items():
        engines[label] = Engine(stack, model.config | {"num_hidden_layers": layers}, contender)
        wait([engines[label].started], timeout=0 if together else None)
    return engines


def rows_of(name, layers, engines):
    """`agreement` is the correlation of an engine's log-probabilities with the first one's."""
    model, starts = MODELS[name], {label: engine.started.result() for label, engine in engines.items()}
    scores = {label: engine.ask(log_probabilities) for label, engine in engines.items()}
    turns = [partial(step_times, turn=turn) for turn in range(ROUNDS)]
    rounds = [{label: engine.ask(turn) for label, engine in engines.items()} for turn in turns]
    times = {
        label: {step: statistics.median(each[label][step] for each in rounds) for step in steps}
        for label, steps in rounds[0].items()
    }
    for label, own in times.items():
        first = next(iter(model.ours if model.padded and label in model.ours else model.stock))
        row = {"model": name, "layers": layers, "engine": label, "start, s": starts[label]}
        row["agreement"] = statistics.correlation(scores[label], scores[first])
        row[f"tokens/s at {max(BATCHES)}"] = max(BATCHES) / own[f"decode {max(BATCHES)}"] * 1e3
        for step, ours in own.items():
            row |= {f"{step}, ms": ours, f"{step}, ratio": min(times[each][step] for each in model.stock) / ours}
        yield {column: round(value, 3) if isinstance(value, float) else value for column, value in row.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; default: all")
    parser.add_argument("--together", action="store_true", help="start a model's engines at once, sharing the cores")
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    parser.add_argument("--csv", type=Path, help="where to write the table too")
    arguments, rows = parser.parse_args(), []
    if unknown := set(arguments.models) - MODELS.keys():
        parser.error(f"there is no model {unknown.pop()!r}; use {', '.join(MODELS)}")
    for name in arguments.models or MODELS:
        with ExitStack() as stack:
            layers = arguments.layers or MODELS[name].config["num_hidden_layers"]
            rows += rows_of(name, layers, started(stack, name, layers, arguments.together))
    print(torch.cuda.get_device_name(), tabulate(rows, "keys", "github", floatfmt=".2f"), sep="\n\n")
    if arguments.csv:
        with arguments.csv.open("w", newline="") as file:
            table = csv.DictWriter(file, rows[0])
            table.writeheader()
            table.writerows(rows)


if __name__ == "__main__":
    main()
