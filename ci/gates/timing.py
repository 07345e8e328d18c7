"""A kernel's device time as a ratio to a yardstick's, and the verdict on it against a baseline."""

import json
import math
import statistics
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from itertools import cycle, islice

import torch

from harness.sources import source_digest
from narrowgemm._bench.baselines import COPY, Baselines
from narrowgemm._bench.checks import gaussian_operand
from narrowgemm._bench.peers import Bf16
from narrowgemm._bench.timing import ColdTimer
from narrowgemm._bench.workloads import Workloads
from narrowgemm.backend import journal, pin

from .subjects import REPORTS, GateError

REPETITIONS = 21
_CALLS = 10
_TOLERANCE = 1.05
_MOST_DOUBT = 1.03
_MOST_REPETITIONS = 5 * REPETITIONS


def _yardstick(workload, machine):
    """A copy for a quantizer, and otherwise a bf16 matmul of as many operations."""
    case = workload.case
    if not case.weights:
        return COPY, Baselines(()).of(workload, 1 + _CALLS)[0][COPY]
    w = gaussian_operand("fp8_row", (case.n * (3 * case.top_k or 1), case.k), machine.device, seed=0)
    calls = Bf16(w, "bfloat16").calls(gaussian_operand(torch.bfloat16, (case.m, case.k), machine.device, 1), 1 + _CALLS)
    return Bf16.name, list(islice(cycle(calls), 1 + _CALLS))


class Comparison:
    """With `planted`, the kernel's graph holds that share of extra calls that are not counted."""

    def __init__(self, subject, machine, planted=0.0):
        extra, self._pinned = round(planted * _CALLS), partial(pin, subject.kernel.name)
        self._timer, self._uncounted, self.ratios = ColdTimer(), 1 + extra / _CALLS, []
        with self._pinned(), journal() as ran:
            self._workload = workload = Workloads(machine).of(subject.case)
            self._timer.enter("ours", workload.checked_calls(workload.choice.config, 1 + _CALLS + extra))
        assert subject.kernel in {choice.kernel for choice in ran}
        self.yardstick, theirs = _yardstick(workload, machine)
        self._timer.enter("yardstick", theirs)
        workload.poison()

    def repetition(self):
        """The kernel's seconds per call."""
        with self._pinned():
            times = self._timer.repetition(["ours", "yardstick"], rest=_CALLS * self._workload.rest)
        ours = times["ours"] * self._uncounted
        self.ratios.append(ours / times["yardstick"])
        return ours / 1e6

    def _doubt(self):
        """The ends of the median's 95% confidence interval, one over the other."""
        ordered = sorted(self.ratios)
        outside = max(0, int(len(ordered) / 2 - math.sqrt(len(ordered))))
        return ordered[-1 - outside] / ordered[outside]

    def ratio(self):
        while self._doubt() > _MOST_DOUBT and len(self.ratios) < _MOST_REPETITIONS:
            self.repetition()
        self._workload.check(self._workload.choice.config)
        if self._doubt() > _MOST_DOUBT:
            raise GateError(
                f"too noisy to judge: after {len(self.ratios)} rounds the ratio is unsure by {self._doubt() - 1:.1%}"
            )
        return statistics.median(self.ratios)


class Baseline:
    def __init__(self, arch, folder=None):
        self.arch, self.path = arch, (folder or REPORTS / "timed") / f"{arch}.json"
        self.cases = json.loads(self.path.read_text())["cases"] if self.path.exists() else {}

    def expected(self, subject):
        if str(subject) not in self.cases:
            command = f'./dev test -s "timed_gate({self.arch})" -- --record'
            raise GateError(f"{self.arch} has no baseline for {subject}; record one with: {command}")
        return self.cases[str(subject)]

    def judge(self, subject, ratio, gpu):
        expected = self.expected(subject)
        if expected["gpu"] != gpu:
            raise GateError(f"the baseline is from {expected['gpu']}, and this GPU is {gpu}")
        if ratio > _TOLERANCE * expected["ratio"]:
            raise GateError(f"{subject} is {ratio / expected['ratio'] - 1:.1%} slower than its baseline")

    def record(self, subject, ratio, gpu, yardstick):
        self.cases[str(subject)] = {
            "ratio": float(f"{ratio:.4g}"),
            "yardstick": yardstick,
            "gpu": gpu,
            "torch": version("torch"),
            "date": datetime.now(UTC).date().isoformat(),
            "digest": source_digest(subject.kernel.backend, self.arch),
        }
        self.path.parent.mkdir(exist_ok=True)
        self.path.write_text(json.dumps({"data": "Gaussian", "cases": self.cases}, indent=1, sort_keys=True) + "\n")
