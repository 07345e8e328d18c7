"""`warm_up`, on a back end whose launches only say, in files, which process compiled and ran them."""

import os
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import narrowgemm as ng
from narrowgemm._dispatch import running, select
from narrowgemm._ops.library import forget_calls
from narrowgemm.backend import CombineKernel, GemmKernel, Plan, QuantizeKernel, RouteKernel


@dataclass(frozen=True)
class Noting:
    folder: Path
    code_key: str

    def note(self, event):
        with (self.folder / event).open("a") as log:
            log.write(f"{self.code_key} {os.getpid()}\n")

    def compile(self, target):
        assert target == "sm90"
        self.note("compiled")

    def __call__(self, tensors):
        self.note("ran")


def noting_kernel(base, folder, code_key):
    class Kernel(base):
        name, backend, rank = base.__name__, "noting", 100
        features = frozenset({"bias", "gate", "offsets", "gather", "slots", "static"})

        def rejects(self, problem):
            return None

        def configs(self, problem):
            return [None]

        def accumulator(self, problem, config):
            return "float32"

        def plan(self, problem, config):
            return Plan((Noting(folder, code_key(problem)),))

    return Kernel()


def gemm_code(problem):
    """One variant is needed at a single M, which no sample would find."""
    size = "odd-one" if problem.m == 277 else "small" if problem.m <= 64 else "large"
    wide = ["float32"] * (problem.out.dtype == torch.float32)
    return "-".join(["gemm", f"n{problem.n}", size, *wide, *sorted(problem.features)])


@pytest.fixture
def notes(tmp_path, monkeypatch):
    codes = {
        GemmKernel: gemm_code,
        QuantizeKernel: lambda problem: f"quantize-{problem.x.dtype}{'-static' * problem.static}",
        RouteKernel: lambda problem: f"route-{problem.slots.ids.dtype}",
        CombineKernel: lambda problem: f"combine-{problem.weights.dtype}-{problem.sorted}",
    }
    kernels = [noting_kernel(base, tmp_path, code) for base, code in codes.items()]
    monkeypatch.setattr(select, "kernels", lambda: kernels)
    monkeypatch.setattr(running, "check_runnable", lambda *_: None)

    def read(event):
        """And forget them."""
        path = tmp_path / event
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return [(code, int(process)) for code, process in map(str.split, lines)]

    yield read
    forget_calls()


def weight(*shape):
    return ng.QTensor.from_parts(torch.zeros(shape, dtype=torch.int8), torch.ones(shape[:-1]), "int8_row")


def check(notes, serve, max_tokens):
    """Workers compiled each kernel once, this process loaded it, and serving needs exactly those."""
    compiled, loaded = notes("compiled"), {code for code, _ in notes("ran")}
    assert os.getpid() not in {process for _, process in compiled}
    assert sorted(code for code, _ in compiled) == sorted(loaded)
    with torch.no_grad():
        for tokens in range(1, max_tokens + 1):
            serve(tokens)
    assert {code for code, _ in notes("ran")} == loaded
    return loaded


def test_a_weight(notes):
    w, bias = weight(8, 32), torch.zeros(8)
    with ng.use(target="sm90"):
        ng.warm_up(w, activations="int8_row", dtype=torch.float16, max_tokens=300, bias=bias)
        loaded = check(notes, lambda m: ng.gemm(ng.quantize(torch.zeros(m, 32).half(), "int8_row"), w, bias=bias), 300)
    assert loaded == {"quantize-torch.float16", *(f"gemm-n8-{size}-bias" for size in ("small", "large", "odd-one"))}


def test_a_model_with_repeated_layers(notes):
    layers = [ng.nn.Linear(weight(*shape), activations="int8_row") for shape in [(16, 32), (32, 16)] * 3]
    model = torch.nn.Sequential(*layers)
    with ng.use(target="sm90"):
        ng.warm_up(model, max_tokens=70)
        assert len(check(notes, lambda m: model(torch.zeros(1, m, 32, dtype=torch.bfloat16)), 70)) == 5


def test_a_shard_along_k(notes, monkeypatch):
    for name, result in {"get_rank": 0, "get_world_size": 2, "all_reduce": None}.items():
        monkeypatch.setattr(torch.distributed, name, lambda *_, result=result, **__: result)
    with ng.use(target="sm90"):
        whole = ng.nn.Linear(weight(8, 64), torch.zeros(8, dtype=torch.bfloat16), activations="int8_row")
        layer = ng.nn.RowParallelLinear(whole)
        ng.warm_up(layer, max_tokens=5)
        assert "gemm-n8-small-float32" in check(notes, lambda m: layer(torch.zeros(m, 32, dtype=torch.bfloat16)), 5)


def test_a_models_experts_take_top_k_from_its_config(notes):
    model = torch.nn.Module()
    model.experts = ng.nn.Experts(weight(4, 32, 32), weight(4, 32, 16), gate=ng.Gate("silu"))
    with pytest.raises(ValueError, match="top_k is None"):
        ng.warm_up(model)
    model.config = SimpleNamespace(num_experts_per_tok=2)

    def serve(tokens):
        x, ids = torch.zeros(tokens, 32, dtype=torch.bfloat16), torch.zeros(tokens, 2, dtype=torch.int64)
        for dtype in (torch.float32, torch.bfloat16):
            model.experts(x, ids, torch.zeros(tokens, 2, dtype=dtype))

    with ng.use(target="sm90"):
        ng.warm_up(model, max_tokens=40)
        check(notes, serve, 40)


def test_experts_with_either_type_of_routing_weights(notes):
    experts = ng.prepare_experts(weight(4, 32, 32), weight(4, 32, 16), activations="int8_row", gate=ng.Gate("silu"))

    def serve(tokens):
        x, ids = torch.zeros(tokens, 32, dtype=torch.bfloat16), torch.zeros(tokens, 2, dtype=torch.int32)
        for dtype in (torch.float32, torch.bfloat16):
            ng.moe(x, experts, ids, torch.zeros(tokens, 2, dtype=dtype))

    with ng.use(target="sm90"):
        ng.warm_up(experts, top_k=2, max_tokens=40, id_dtype=torch.int32)
        assert "route-torch.int32" in check(notes, serve, 40)


def test_a_kernel_that_fails_in_a_worker_is_left_to_this_process(notes, monkeypatch):
    monkeypatch.setattr(Noting, "compile", lambda self, target: os._exit(1))
    with ng.use(target="sm90"):
        ng.warm_up(weight(8, 32), activations=torch.bfloat16, max_tokens=65)
    assert {code for code, _ in notes("ran")} == {"gemm-n8-small", "gemm-n8-large"}


def test_on_the_cpu_nothing_runs():
    with ng.backend.journal() as ran:
        ng.warm_up(weight(8, 32), activations="int8_row")
    assert not ran


@pytest.mark.parametrize(
    ("subject", "options", "error", "message"),
    [
        (torch.zeros(8, 32), {}, TypeError, "w is a Tensor"),
        (weight(8, 32), {}, TypeError, "needs activations"),
        (weight(8, 32), {"activations": "int8_row", "max_tokens": 0}, ValueError, "max_tokens is 0"),
        (weight(8, 32), {"activations": "int8_row", "bias": torch.zeros(7)}, ValueError, r"bias has shape \[7\]"),
        (weight(8, 32).to("meta"), {"activations": "int8_row"}, ValueError, "meta device"),
        (torch.nn.Linear(32, 8), {}, ValueError, "no quantized layer"),
        (torch.nn.Linear(32, 8), {"activations": "fp8_row"}, TypeError, "has its own"),
    ],
)
def test_bad_arguments(subject, options, error, message):
    with pytest.raises(error, match=message):
        ng.warm_up(subject, **options)
