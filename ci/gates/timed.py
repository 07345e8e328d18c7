"""The timed gate. It needs a card, so pytest takes it only by name: `pytest ci/gates/timed.py --arch ARCH`."""

import pytest

from gates.card import require_card
from gates.subjects import subjects
from gates.timing import LAPS, Baseline, Contest
from narrowgemm._bench.machine import machine_for


class DeviceClock:
    """pytest-benchmark's timer. It advances by the device time of each lap."""

    __name__ = "device_time"
    seconds = 0.0

    def __call__(self):
        return self.seconds

    def run(self, lap):
        self.seconds += lap()


CLOCK = DeviceClock()


def pytest_generate_tests(metafunc):
    arch = metafunc.config.getoption("arch")
    require_card(arch)
    metafunc.parametrize("subject", subjects(arch, most=2), ids=str)


@pytest.mark.benchmark(timer=CLOCK)
def test_it_is_as_fast_as_its_baseline(benchmark, pytestconfig, subject):
    arch, recording, planted = map(pytestconfig.getoption, ("arch", "record", "plant"))
    baseline = Baseline(arch)
    if not recording:
        baseline.expected(subject)
    with machine_for(arch) as machine:
        contest = Contest(subject, machine, planted)
        benchmark.pedantic(CLOCK.run, (contest.lap,), rounds=LAPS)
        ratio = benchmark.extra_info["ratio"] = contest.ratio()
    if recording:
        baseline.record(subject, ratio, machine.name, contest.yardstick)
    baseline.judge(subject, ratio, machine.name)
