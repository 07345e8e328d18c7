"""One quantizer, with any fused steps."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

import narrowgemm as ng
from narrowgemm_reference import MismatchError

from ..._dispatch.select import choose
from ..._dispatch.settings import current_settings
from ..._ops.quantize import quantize_call
from ..._tensor.dtypes import as_bytes
from ...testing import check_quantized
from ..cases import HADAMARD, Case
from ..checks import gaussian
from ..experts import GATE
from ..machine import Machine
from ..timing import Call
from .base import Tensors, Workload

_DISTINCT_ROWS = 383  # a prime, so that no tile's height hides a misplaced row
_GLOBAL_SCALE = 2.0**-8


class Quantize(Workload):
    """Rows repeat where their scales allow it, so that the numpy reference need only encode a few."""

    def __init__(self, case: Case, machine: Machine) -> None:
        self.case, self.format, device = case, ng.Format.of(case.activations), machine.device
        self._distinct = min(case.m, _DISTINCT_ROWS) if self.format.block[0] in (1, None) else case.m
        self._order = torch.arange(case.m, device=device) % self._distinct
        shape = (*[case.batch] * (case.batch > 1), self._distinct, case.k * (2 if "gate" in case.options else 1))
        x, gain = gaussian(shape, device, seed=1).index_select(-2, self._order), 1 + gaussian([case.k], device, 2) / 8
        steps = {"norm": ng.Norm(gain), "gate": GATE, "multiplier": gain, "hadamard": HADAMARD}
        self._steps: dict[str, Any] = {name: step for name, step in steps.items() if name in case.options}
        self._steps["global_scale"] = torch.tensor([_GLOBAL_SCALE], device=device) if self.format.global_scale else None
        self._call = quantize_call(
            x, self.format, residual=x.clone() if "residual" in case.options else None, **self._steps
        )
        self._copies, self._verified = [(self._call, self._call.unwritten(device))], list[torch.Tensor]()
        self.nbytes = x.nbytes * (3 if "residual" in case.options else 1) + self._copies[0][1].nbytes
        self.choice = choose(self._call.problem(current_settings()), current_settings())

    def x(self, copy: int) -> torch.Tensor:
        return self.tensors(copy)[0]["x"]

    def tensors(self, copy: int) -> tuple[Tensors, Tensors]:
        while len(self._copies) <= copy:
            x = self._call.x.clone()
            call = self._call._replace(x=x, residual=None if self._call.residual is None else x.clone())
            self._copies.append((call, call.unwritten(x.device)))
        call, q = self._copies[copy]
        inputs = {name: getattr(call, name) for name in ("x", "global_scale", "norm_weight", "multiplier")}
        outputs = {"data": q.data, "scale": q.scale, "zero_point": q.zero_point, "residual": call.residual}
        read, written = ({name: t for name, t in named.items() if t is not None} for named in (inputs, outputs))
        return read, written

    def poison(self) -> None:
        super().poison()
        if self._call.residual is not None:
            self._call.residual.copy_(self._call.x)

    def checked_calls(self, config: Hashable, count: int) -> list[Call]:
        calls = super().checked_calls(config, count)
        if self._call.residual is not None and not torch.equal(self._call.residual, 2 * self._call.x):
            raise MismatchError("the residual is not the sum")
        return calls

    def check(self, config: Hashable) -> None:
        """With a residual, what is quantized is the sum that the last call left there."""
        q, x = self._copies[0][1], self._call.x if self._call.residual is None else self._call.residual
        by_row = ("data", "scale", "zero_point") if self.format.block[0] == 1 else ("data",)
        firsts: dict[str, Any] = {}
        for name, part in q.parts.items():
            if name in by_row:
                firsts[name] = part[..., : self._distinct, :]
                if wrong := int((as_bytes(part) != as_bytes(firsts[name]).index_select(-2, self._order)).sum()):
                    raise MismatchError(f"{wrong} of {part.numel()} entries of {name} differ from an equal row's")
        q, x = replace(q, **firsts), x[..., : self._distinct, :]
        found = [as_bytes(part).clone() for part in (x, *q.parts.values())]
        if not self._verified or not all(map(torch.equal, found, self._verified)):
            check_quantized(q, x, **self._steps)
            self._verified = found
