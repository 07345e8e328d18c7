"""A kernel's device time as a ratio to a yardstick's, and the verdict on it against a baseline."""

import json
import math
import statistics
from datetime import UTC, datetime
from importlib.metadata import version

from harness.sources import source_digest
from narrowgemm._bench.baselines import Rivals
from narrowgemm._bench.peers import Bf16
from narrowgemm._bench.timing import Sprint
from narrowgemm._bench.workloads import Workloads
from narrowgemm.backend import pin

from .subjects import REPORTS, GateError

LAPS = 21
_CALLS = 10
_TOLERANCE = 1.05
_MOST_DOUBT = 1.03
_MOST_LAPS = 5 * LAPS


class Contest:
    """With `planted`, the kernel's graph holds that share of extra calls that are not counted."""

    def __init__(self, subject, machine, planted=0.0):
        with pin(subject.kernel.name):
            self._workload = workload = Workloads(machine).of(subject.case)
        assert workload.choice.kernel is subject.kernel
        extra = round(planted * _CALLS)
        ((self.yardstick, theirs),) = Rivals((Bf16,)).of(workload, 1 + _CALLS)[0].items()
        self._sprint, self._uncounted, self.ratios = Sprint(), 1 + extra / _CALLS, []
        self._sprint.enter("ours", workload.checked_calls(workload.choice.config, 1 + _CALLS + extra))
        self._sprint.enter("yardstick", theirs)
        workload.poison()

    def lap(self):
        """The kernel's seconds per call."""
        times = self._sprint.lap(["ours", "yardstick"], rest=_CALLS * self._workload.rest)
        ours = times["ours"] * self._uncounted
        self.ratios.append(ours / times["yardstick"])
        return ours / 1e6

    def _doubt(self):
        """The ends of the median's 95% confidence interval, one over the other."""
        ordered = sorted(self.ratios)
        outside = max(0, int(len(ordered) / 2 - math.sqrt(len(ordered))))
        return ordered[-1 - outside] / ordered[outside]

    def ratio(self):
        while self._doubt() > _MOST_DOUBT and len(self.ratios) < _MOST_LAPS:
            self.lap()
        self._workload.check(self._workload.choice.config)
        if self._doubt() > _MOST_DOUBT:
            raise GateError(
                f"too noisy to judge: after {len(self.ratios)} laps the ratio is uncertain by {self._doubt() - 1:.1%}"
            )
        return statistics.median(self.ratios)


class Baseline:
    def __init__(self, arch, folder=REPORTS / "timed"):
        self.arch, self.path = arch, folder / f"{arch}.json"
        self.cases = json.loads(self.path.read_text())["cases"] if self.path.exists() else {}

    def expected(self, subject):
        if str(subject) not in self.cases:
            command = f'./dev test -s "timed_gate({self.arch})" -- --record'
            raise GateError(f"{self.arch} has no baseline for {subject}; record one with: {command}")
        return self.cases[str(subject)]

    def judge(self, subject, ratio, card):
        expected = self.expected(subject)
        if expected["card"] != card:
            raise GateError(f"the baseline is from {expected['card']}, and this card is {card}")
        if ratio > _TOLERANCE * expected["ratio"]:
            raise GateError(f"{subject} is {ratio / expected['ratio'] - 1:.1%} slower than its baseline")

    def record(self, subject, ratio, card, yardstick):
        self.cases[str(subject)] = {
            "ratio": float(f"{ratio:.4g}"),
            "yardstick": yardstick,
            "card": card,
            "torch": version("torch"),
            "date": datetime.now(UTC).date().isoformat(),
            "digest": source_digest(subject.kernel.backend, self.arch),
        }
        self.path.parent.mkdir(exist_ok=True)
        self.path.write_text(json.dumps({"data": "Gaussian", "cases": self.cases}, indent=1, sort_keys=True) + "\n")
