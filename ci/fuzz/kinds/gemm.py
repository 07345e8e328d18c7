"""GEMMs: dense, batched, grouped and masked, and those that `moe` makes."""

import math
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import torch

import narrowgemm as ng
import narrowgemm_reference as reference
from harness.usages import FLOATS, gemm_usages
from narrowgemm._ops.gemm import gemm_call
from narrowgemm._tensor.arrays import NUMPY_TYPES, to_numpy, to_reference
from narrowgemm.backend import Slots, TileScheduler, View
from narrowgemm.backend.targets import COMPUTE_UNITS
from narrowgemm.testing import expect_gemm

from .. import routings
from ..arena import OUTPUT_ARRANGEMENTS, room_for, twin
from ..operands import USUAL, Operand, Stored
from ..values import GEMM_SPECIALS, GEMM_VALUES, gemm_operand, has_wide_range
from .base import ELEMENTS, GATES, Call, Case, grains, near

_PUBLIC = ("dense", "offsets", "counts")
_SPLIT_LENGTHS = (1024, 1536, 3072)  # records split only a long K
_LONG_K = 1 << 16  # long enough for every config to be split
_MOST_PROBED = 40  # pairs of formats under each schedule or gate, beside all pairs of the plain GEMM


@dataclass(frozen=True, kw_only=True)
class GemmCase(Case):
    """`batched` names the operands that have the batch. With `out_data` None, the call allocates its result.

    Under a `schedule` of `harness.problems`, `batch` counts experts, and a row of `a` serves `top_k` of `out`.
    `edge` is the count of rows round which the routing "tile edges" draws.
    """

    n: int = 1
    a: Stored
    w: Stored
    batched: str = "aw"
    bias: Stored | None = None
    activation: str | None = None
    gate: str | None = None
    out: str = "bfloat16"
    out_data: str | None = None
    fast_accum: bool = False
    schedule: str = "dense"
    top_k: int = 1
    index: str = "int32"
    mapped: bool = False
    edge: int = 16

    weight = 2

    @staticmethod
    def is_routed(key):
        return key.schedule != "dense"

    @staticmethod
    def probes(kernel, arch):
        for way, usages in groupby(gemm_usages(kernel, arch), lambda usage: (usage.schedule, usage.gated)):
            usages = list(usages)
            step = 1 if way == ("dense", False) else (len(usages) // _MOST_PROBED) | 1
            for usage in usages[::step]:
                options = {"k": _LONG_K, "fast_accum": "fast_accum" in kernel.features}
                yield usage, [usage.problem(arch, m, **options) for m in (257, 4097)]

    @staticmethod
    def drawn(choose, kernel, tile, key):
        """It draws only features that the kernel declares, and for `moe`'s problems only what `moe` asks for."""

        def declared(feature, options):
            return choose(options) if feature in kernel.features else options[0]

        formats = [ng.Format.of(kind) for kind in (key.a, key.w) if kind not in FLOATS]
        integers = len(formats) == 2 and all(f.element == "int8" and not f.zero_point for f in formats)
        public, raw = key.schedule in _PUBLIC, integers and not key.gated and not choose(range(4))
        raw, plain_end = raw and public, key.gated or not public
        return GemmCase(
            kernel=kernel.name,
            tile=tile,
            a=Stored.drawn(choose, key.a, key.a_layout)._replace(global_scale="tensor"),
            w=Stored.drawn(choose, key.w, key.w_layout),
            bias=None if raw else declared("bias", [None, Stored.drawn(choose, choose(FLOATS))]),
            activation=None if raw or plain_end else declared("activation", [None] * 3 + list(reference.ACTIVATIONS)),
            gate=choose(["silu", "gpt-oss", *GATES]) if key.gated else None,
            out="int32" if raw else key.a if key.a in FLOATS and not public else choose(FLOATS),
            out_data=choose([None, None, *USUAL, *OUTPUT_ARRANGEMENTS]) if public else "dense",
            fast_accum=declared("fast_accum", [False, True]),
            schedule=key.schedule,
            routing=None if key.schedule == "dense" else "uniform",
            top_k=choose([1, 2, 3, 8]) if key.schedule in ("gather", "slots") else 1,
            index=choose(["int32", "int64"]) if public or key.schedule == "slots" else "int32",
            mapped=key.schedule == "slots" and choose([False, True]),
        )

    @property
    def work(self):
        return super().work * self.n

    @property
    def roomy(self):
        return min(self.m, self.n) > 2 and self.k > 128 and (self.batch > 1 or not self.routing)

    @property
    def formats(self):
        return f"{self.a.kind} x {self.w.kind}"

    @property
    def _per_byte(self):
        return max(self.a.per_byte, self.w.per_byte)

    def resized(self, choose, edges, arch):
        routed, sorts = bool(self.routing), self.schedule in ("offsets", "sorted", "gather")
        batch = choose([self.batch, self.batch, 1, 2, 3, 5, 9] if routed else [1, 1, 1, self.batch, 2, 3])
        most = 12 if self.schedule == "slots" else max((4 if sorts else 2) * edges.m, 64) // (1 if sorts else batch)
        m = near(choose, [4] if self.schedule == "slots" else [edges.m] * 4 + [16, 128], most, [1] * 5 + [16])
        m += -m % self.top_k
        pairs = 2 if self.gate else 1
        n = near(choose, [edges.n, edges.n, 64, 16], 2 * edges.n // min(batch, 2), grains(self.n, 16 * pairs, pairs))
        longest = min((2 * edges.depth + 1) * edges.k * self._per_byte, choose(ELEMENTS) // (batch * (m + n)))
        longest = max(longest, self.split * choose(_SPLIT_LENGTHS))
        k = near(choose, [edges.k] * 3 + [128], longest, grains(self.k, 32, self._per_byte))
        units = choose([self.compute_units, COMPUTE_UNITS[arch], COMPUTE_UNITS[arch], 2, 3, 5, 7, 12])
        sizes = {"batch": batch, "m": m, "n": n, "k": k, "compute_units": units, "pick": choose(range(4))}
        if routed:
            return replace(self, edge=edges.m, **sizes)
        return replace(self, batched=choose([self.batched, "aw", "w", "a"]), **sizes)

    def refilled(self, choose):
        senseless = [routings.SENSELESS] * (self.schedule in _PUBLIC)
        routing = self.routing and choose([*routings.ROUTINGS, *senseless])
        special = choose([None] * 2 * len(GEMM_SPECIALS) + list(GEMM_SPECIALS))
        return replace(super().refilled(choose), values=choose(GEMM_VALUES), special=special, routing=routing)

    def emptied(self, choose):
        """Tiled layouts need not hold such a tensor."""
        plain = {"a": self.a._replace(layout="plain"), "w": self.w._replace(layout="plain")}
        size = choose(["m", "n", "k", *["batch"] * (not self.routing)])
        return replace(self, **plain, **{size: 0}) if self.schedule in _PUBLIC else self

    def narrowed(self):
        return [replace(self, n=2 if self.gate else 1, k=k) for k in (self._per_byte, 16, 32, 64, 128)]

    def call(self):
        return _GemmCall(self)


class _GemmCall(Call):
    def __init__(self, case):
        super().__init__(case)
        arena, schedule, self.dtype, self.gate = (
            self.arena,
            case.schedule,
            getattr(torch, case.out),
            GATES.get(case.gate),
        )
        a_batch, w_batch = (case.leading if name in case.batched else () for name in "aw")
        if case.routing:
            a_batch, w_batch = (case.batch,) * (schedule == "counts"), (case.batch,)
        self.shape = (*(a_batch if case.routing else case.leading), case.m, case.n // 2 if case.gate else case.n)
        self.a = Operand(arena, case.a, (*a_batch, case.m // case.top_k, case.k))
        self.w = Operand(arena, case.w, (*w_batch, case.n, case.k))
        self.bias = case.bias and Operand(arena, case.bias, (*w_batch, case.n))
        lengths = {
            "counts": case.batch * (schedule == "counts"),
            "offsets": case.batch * (schedule in ("offsets", "sorted", "gather")),
            "gather": case.m * (schedule == "gather"),
            "ids": case.m * (schedule == "slots"),
            "expert_map": routings.map_length(case.batch) * case.mapped,
        }
        self.indices = {name: arena.add(getattr(torch, case.index), (size,)) for name, size in lengths.items() if size}
        self.outputs = [arena.add(self.dtype, self.shape, case.out_data)] if case.out_data else []
        self.spare_bytes = 2 * room_for(max(math.prod(self.shape), case.m, case.n, case.m * case.n) * 4)

    def _arguments(self, buffer):
        case, public = self.case, self.case.schedule in _PUBLIC
        options = {"activation": case.activation, "gate": self.gate, "out_dtype": self.dtype}
        options |= {"bias": self.bias and self.bias.on(buffer), "fast_accum": case.fast_accum}
        options |= {name: slot.on(buffer) for name, slot in self.indices.items() if public}
        options["out"] = self.outputs[0].on(buffer) if self.outputs and public else None
        return (self.a.on(buffer), self.w.on(buffer)), options

    def choices(self, arch):
        return super().choices(arch) if self.a.fits() and self.w.fits() else ()

    def problem(self, settings):
        case, buffer = self.case, self.blank()
        operands, options = self._arguments(buffer)
        if case.schedule in _PUBLIC:
            return gemm_call(*operands, **options).problem(settings)
        grouped = gemm_call(*operands, offsets=torch.empty(case.batch, dtype=torch.int32), **options).problem(settings)
        views = {name: View.of(slot.on(buffer), ()) for name, slot in self.indices.items()}
        if case.schedule == "slots":
            scheduler = TileScheduler(slots=Slots(views["ids"], views.get("expert_map"), case.top_k), typical_rows=1)
        else:
            scheduler = TileScheduler(**views, typical_rows=-(-case.m // case.batch))
        return replace(grouped, m=case.m, out=View.dense(self.dtype, (1, *self.shape)), scheduler=scheduler)

    def _routed(self, random):
        """The indices, and the rows of `a` that no matrix meets."""
        case, rows = self.case, np.arange(self.a.shape[-2])
        if case.schedule == "counts":
            counts = routings.counts(random, case.routing, case.m, case.batch, case.edge)
            return {"counts": counts}, rows >= counts[:, None]
        shape = (len(rows), case.top_k)
        slots = routings.slots(random, case.routing, shape, case.batch, case.edge, case.mapped, case.index)
        offsets, gather, positions = reference.route(slots.local, case.batch)
        if case.routing == routings.SENSELESS:
            offsets = routings.senseless(random, case.m, case.batch)
        unused = (slots.local < 0).all(1) if case.schedule in ("gather", "slots") else rows >= offsets[-1]
        indices = {"offsets": offsets, "gather": gather, "positions": positions}
        return indices | {"ids": slots.ids.ravel(), "expert_map": slots.expert_map}, unused

    def write(self, buffer):
        case, random = self.case, np.random.default_rng(self.case.seed)
        side = (-1) ** case.seed * (has_wide_range(case.a.kind) and has_wide_range(case.w.kind))
        special, _, where = (case.special or "").partition(" in ")

        def filled(operand, side=0, special=None):
            return operand.write(buffer, gemm_operand(random, operand.kind, operand.shape, case.values, side, special))

        a, w = filled(self.a, side, where == "a" and special), filled(self.w, -side, where == "w" and special)
        indices, unused = self._routed(random) if case.routing else ({}, None)
        for name, slot in self.indices.items():
            slot.write(buffer, torch.from_numpy(indices[name].astype(case.index)))
        if "gather" in self.indices:  # its entries past the last offset are unspecified
            self.indices["gather"].on(buffer)[indices["offsets"][-1] :] = 2**31 - 1
        if case.routing:
            self.a.poison_rows(buffer, unused)
        return a, w, self.bias and filled(self.bias), indices

    def run(self, buffer, choices):
        if self.case.schedule in _PUBLIC:
            operands, options = self._arguments(buffer)
            return ng.gemm(*operands, **options)
        inputs = self.a.named("a") | self.w.named("w") | (self.bias.named("bias") if self.bias else {}) | self.indices
        self.launch(choices[0], buffer, inputs, {"out": self.outputs[0]})
        return self.outputs[0].on(buffer)

    def check(self, result, buffer, inputs, choices):
        """Small whole numbers add exactly in any accumulator, so they are held to float64's bound."""
        (a, w, bias, indices), case, found = inputs, self.case, to_numpy(twin(result, buffer))
        if case.routing == routings.SENSELESS:
            return
        exact = case.values == "exact" or not choices
        accumulator = "float64" if exact else choices[0].kernel.accumulator(choices[0].problem, choices[0].config)
        options = {"accumulator": accumulator, "activation": case.activation, "gate": self.gate}
        if case.schedule in _PUBLIC:
            given = {name: torch.from_numpy(indices[name]) for name in self.indices}
            expect_gemm(a, w, out_dtype=self.dtype, bias=bias, **options, **given).check(found)
            return
        offsets, positions = indices["offsets"], indices["positions"]
        gather = None if case.schedule == "sorted" else indices["gather"]
        options |= {"bias": None if bias is None else to_numpy(bias), "out_dtype": NUMPY_TYPES[self.dtype]}
        expected = reference.expect(to_reference(a), to_reference(w), offsets=offsets, gather=gather, **options)
        written = np.flatnonzero(positions >= 0) if case.schedule == "slots" else np.arange(offsets[-1])
        places = positions[written] if case.schedule == "slots" else written
        replace(expected, value=expected.value[places], bound=expected.bound[places]).check(found[written])
