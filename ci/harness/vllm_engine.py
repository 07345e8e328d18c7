"""Real vLLM engines on the CPU. Importing vLLM takes half a minute, so each engine is a fork of the tests' process."""

import gc
import importlib
import logging
import multiprocessing
import os
import pickle
import socket
import sys
import traceback
from pathlib import Path

import torch

import narrowgemm as ng

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",  # or vLLM disables Triton, which its CPU platform needs
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
ENGINE = {
    "quantization": "narrowgemm",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_model_len": 64,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 2,
    "max_logprobs": -1,
    "enable_prefix_caching": False,
    "kv_cache_memory_bytes": 1 << 24,
    "kernel_config": {"enable_jit_warmup": False},  # it would interpret every one of vLLM's Triton kernels
    "compilation_config": {"custom_ops": ["none"]},
}
PROMPT = [(7 * index * index + 3) % 64 for index in range(16)]

_IMPORTED_BY_EVERY_ENGINE = (
    "vllm.entrypoints.llm",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.attention.backends.cpu_attn",
    "vllm.model_executor.models.transformers",
    "vllm.model_executor.models.qwen3_moe",
    "transformers.models.llama.modeling_llama",
)
_SECONDS = 600


def prepare(folder):
    """Sets this process and its children up for a CPU, with the stand-ins installed as a plug-in in `folder`."""
    record = folder / "vllm_on_cpu-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm-on-cpu\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[vllm.general_plugins]\non_cpu = harness.vllm_on_cpu:register\n")
    sys.path.append(str(folder))
    paths = [str(folder), str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(ENVIRONMENT, PYTHONPATH=os.pathsep.join(paths), VLLM_CACHE_ROOT=str(folder / "cache"))
    torch.set_num_threads(1)  # OpenMP's threads would not survive a fork

    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.model_executor.models import registry
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    for name in _IMPORTED_BY_EVERY_ENGINE:
        importlib.import_module(name)
    get_quantization_config("fp8")
    registry._run_in_subprocess = lambda inspect: inspect()  # it would import vLLM again for each architecture


def compile_as_on_a_gpu(monkeypatch):
    """vLLM's CPU platform turns off its piecewise graphs, and with them every graph pass. This keeps them."""
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.platforms.cpu import CpuPlatform

    adapt = CpuPlatform.check_and_update_config

    def keeping_the_mode(config):
        compilation, mode = config.compilation_config, config.compilation_config.mode
        adapt(config)
        compilation.mode, compilation.compile_sizes, compilation.ir_enable_torch_wrap = mode, [], True

    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(keeping_the_mode))
    monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda *_: None)  # it is for vLLM's own C++ ops


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class EngineError(Exception):
    """Its text is the traceback in the engine's process."""


class Engine:
    """Inside an engine's process. `log` has the plug-in's messages."""

    def __init__(self, model, plan=None, kernels="any", **arguments):
        from vllm import LLM

        self.log = []
        logging.getLogger("vllm.narrowgemm").addFilter(lambda record: self.log.append(record.getMessage()) or True)
        options = {"narrowgemm": {"kernels": kernels} | ({} if plan is None else {"plan": plan})}
        self.llm = LLM(str(model), **ENGINE | {"additional_config": options} | arguments)
        (self.model,) = self.llm.apply_model(lambda model: model)

    def generate(self, **sampling):
        from vllm import SamplingParams

        parameters = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **sampling)
        return self.llm.generate({"prompt_token_ids": PROMPT}, parameters, use_tqdm=False)[0]

    def tokens(self):
        return list(self.generate(max_tokens=4).outputs[0].token_ids)

    def log_probabilities(self):
        """Of every token, after each of the prompt's but the last."""
        places = self.generate(max_tokens=1, prompt_logprobs=-1).prompt_logprobs[1:]
        return torch.tensor([[place[token].logprob for token in range(len(place))] for place in places])

    def built(self, make):
        """`make(quant_config)` by way of vLLM's loader, as if that module were the model."""
        from vllm.model_executor.model_loader.utils import initialize_model

        def model(vllm_config, prefix):
            return make(vllm_config.quant_config)

        model_class = type("Model", (), {"__new__": lambda _, **given: model(**given), "__init__": model})
        return initialize_model(self.llm.llm_engine.vllm_config, model_class=model_class)

    def ours(self):
        """The layers that narrowgemm serves."""
        methods = ((name, layer, getattr(layer, "quant_method", None)) for name, layer in self.model.named_modules())
        return {name: layer for name, layer, method in methods if type(method).__name__.startswith("Narrowgemm")}

    def weights(self):
        """The values of their weights, under vLLM's names; the experts' are under transformers'."""
        found = {}
        for name, layer in self.ours().items():
            (work, *_), experts = layer.quant_method.work(layer), name.removesuffix(".routed_experts")
            stacks = {"gate_up_proj": "gate_up", "down_proj": "down"} if experts != name else {}
            found |= {f"{experts}.{key}": getattr(work.experts, field) for key, field in stacks.items()} or {
                name: work.w
            }
        return {name: values(q) for name, q in found.items()}


def values(q):
    """As stored, with no transform undone."""
    return ng.dequantize(ng.QTensor(q.data, q.scale, q.format, q.layout, q._shape, q.zero_point, q.global_scale))


def _child(job, model, arguments, environment, pipe):
    gc.freeze()  # vLLM collects several times as it starts, which would take most of an engine's time
    try:
        os.environ.update(environment)
        pipe.send_bytes(pickle.dumps(job(Engine(model, **arguments))))
    except BaseException:
        pipe.send_bytes(pickle.dumps(EngineError(traceback.format_exc(limit=-5, chain=False))))
    finally:
        os._exit(0)


def run(job, model, *, ranks=1, environment=None, **arguments):
    """`job(engine)` in a new engine for `model`; with several tensor-parallel `ranks`, rank 0's result."""
    context, children, environments = multiprocessing.get_context("fork"), [], [environment or {}]
    if ranks > 1:
        arguments |= {"tensor_parallel_size": ranks, "distributed_executor_backend": "external_launcher", "seed": 0}
        world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
        environments = [environments[0] | world | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
    try:
        for each in environments:
            receiver, sender = context.Pipe(duplex=False)
            children.append((context.Process(target=_child, args=(job, model, arguments, each, sender)), receiver))
            children[-1][0].start()
            sender.close()
        results = []
        for _, receiver in children:
            assert receiver.poll(_SECONDS), "the engine hangs"
            results.append(pickle.loads(receiver.recv_bytes()))
            if isinstance(results[-1], EngineError):
                raise results[-1]
        return results[0]
    finally:
        for process, _ in children:
            process.kill()
            process.join()
