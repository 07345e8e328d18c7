"""The measurements behind the Hopper report. Each function yields plain records."""

import itertools
import time
from dataclasses import replace
from functools import partial

import torch

import narrowgemm as ng
from narrowgemm._bench.device_check import check_on_device
from narrowgemm._bench.peers import REFUSALS, ScaledMm, values_of
from narrowgemm._bench.timing import cold_copies, race
from narrowgemm.backend import journal, pin
from narrowgemm.testing import check_quantized
from narrowgemm_formats import FORMATS

from . import hopper_cases as cases


class Ours:
    """One prepared weight in cold copies."""

    def __init__(self, weight, a_kind, w_kind):
        self.a_kind, self.weight = a_kind, weight
        self.plain = ng.quantize(weight, w_kind)
        w = ng.prepare(self.plain, activations=a_kind)
        self.copies = [replace(w, data=w.data.clone(), scale=w.scale.clone()) for _ in range(cold_copies(w.nbytes))]

    def activations(self, m):
        x = torch.randn(m, self.weight.shape[1], device="cuda", dtype=torch.bfloat16)
        return x.to(self.a_kind) if isinstance(self.a_kind, torch.dtype) else ng.quantize(x, self.a_kind)

    def choice(self, a):
        with journal() as ran:
            ng.gemm(a, self.copies[0])
        assert ran[0].kernel.backend == "gluon", f"{ran[0].kernel.name} ran"
        return ran[0]

    def calls(self, a, choice, config):
        def call(w):
            with pin(choice.kernel.name, config):
                return ng.gemm(a, w)

        return [partial(call, w) for w in self.copies]

    def checked_calls(self, a):
        """Default dispatch over the copies, once every element of its result has been checked."""
        calls = [partial(ng.gemm, a, w) for w in self.copies]
        check_on_device(calls[-1](), a, self.plain, ng.explain(a, self.copies[0]).accumulator)
        return calls


def _timed(rivals, m, n, k, rounds=3):
    """A graph holds at most about 2 ms of work, and the card rests as long as the graph heats it."""
    microseconds = 2 * m * n * k / 1e9
    most = max(1, int(2000 / max(microseconds, 1)))
    rivals = {name: (calls * -(-8 // len(calls)))[:most] for name, calls in rivals.items()}
    return race(rivals, rounds=rounds, rest=0.0 if m <= 64 else 0.004 + 4e-6 * microseconds)


def _peer_calls(peers, a, refusals):
    rivals = {}
    for peer in peers:
        try:
            rivals[peer.name] = peer.checked_calls(a)
        except REFUSALS as error:
            refusals[peer.name] = repr(error)[:120]
    return rivals


def _core_extras(ours, peers, a, choice):
    """Without dependent launch, the peer with its own, and on the largest shape torch's fp8 kernels."""
    extras = {"ours without overlap": ours.calls(a, choice, replace(choice.config, overlap=False))}
    extras["Humming with use_pdl"] = peers[0].calls(a, use_pdl=True)
    if tuple(ours.weight.shape) == cases.CORE_SHAPES[0] and a.shape[0] <= 16:
        for kind, fast in itertools.product(("fp8_tensor", "fp8_row"), (False, True)):
            activations = ng.quantize(values_of(a), kind)
            extras[f"torch {kind}{' fast' * fast}"] = ScaledMm(ours.weight, kind, kind).calls(activations, fast)
    return extras


def gemms(row, shape):
    weight, peers, absent = torch.randn(shape, device="cuda", dtype=torch.bfloat16), [], {}
    ours = Ours(weight, row.a, row.w)
    for peer in row.peers:
        try:
            peers.append(peer(weight, *row.formats))
        except REFUSALS as error:
            absent[peer.name] = repr(error)[:120]
    for m in cases.tokens_for(shape):
        a, refusals = ours.activations(m), dict(absent)
        choice, calls = ours.choice(a), ours.checked_calls(a)
        rivals = _peer_calls(peers, a, refusals)
        is_core = row is cases.A8W4 and shape in cases.CORE_SHAPES and m <= max(cases.PREFILL)
        extras = _core_extras(ours, peers, a, choice) if is_core else {}
        times = _timed({"ours": calls} | rivals | extras, m, *shape)
        yield {
            "mode": str(row), "m": m, "n": shape[0], "k": shape[1], "ours": times["ours"],
            "peers": {name: times[name] for name in rivals}, "extras": {name: times[name] for name in extras},
            "refused": refusals, "config": str(choice.config),
            "operand_bytes": choice.kernel.mode(choice.problem).right_bytes,
            "moved": a.nbytes + ours.plain.nbytes + 2 * m * shape[0], "scratch": sum(choice.plan.scratch.values()),
            "size": ours.copies[0].nbytes / ours.plain.nbytes,
        }  # fmt: skip


def neighbours(a_kind, w_kind, row, shape=(4096, 4096)):
    weight = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    modes = {"ours": Ours(weight, a_kind, w_kind), "neighbour": Ours(weight, row.a, row.w)}
    for m in (16, 256, 4096):
        rivals = {}
        for name, mode in modes.items():
            a = mode.activations(m)
            mode.choice(a)
            rivals[name] = mode.checked_calls(a)
        yield {"mode": str(row._replace(a=a_kind, w=w_kind)), "beside": str(row), "m": m} | _timed(rivals, m, *shape)


def quantizers(shape):
    xs = [
        torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(cold_copies(2 * shape[0] * shape[1], 64))
    ]
    formats = [name for name, format in FORMATS.items() if format.block[0] == 1]
    rivals = {name: [partial(ng.quantize, x, name) for x in xs] for name in formats}
    times = race(rivals | {"copy": [partial(torch.empty_like(x).copy_, x) for x in xs]}, rounds=5)
    for name in formats:
        q = rivals[name][0]()
        check_quantized(ng.QTensor.from_parts(q.data[-16:], q.scale[-16:], name), xs[0][-16:])
        share = (xs[0].nbytes + q.nbytes) / times[name] / (2 * xs[0].nbytes / times["copy"])
        yield {"format": name, "rows": shape[0], "k": shape[1], "time": times[name], "share": share}


def _host_microseconds(call, count=200):
    samples = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        samples.append(1e6 * (time.perf_counter() - start) / count)
    return sorted(samples)[len(samples) // 2]


def host_costs(row, shape=(4096, 4096)):
    weight = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    ours, yardstick = Ours(weight, row.a, row.w), ScaledMm(weight, "fp8_row", "fp8_row")
    for m in (16, 256):
        a = ours.activations(m)
        theirs = yardstick.calls(ng.quantize(values_of(a), "fp8_row"))[0]
        times = [_host_microseconds(call) for call in (partial(ng.gemm, a, ours.copies[0]), theirs)]
        yield {"mode": str(row), "m": m, "ours": times[0], "torch": times[1]}
