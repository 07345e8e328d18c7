"""The timed gate. It needs a GPU, so pytest takes it only by name: `pytest ci/gates/timed.py --arch ARCH`."""

import pytest

from gates.gpu import require_gpu
from gates.subjects import subjects
from gates.timing import REPETITIONS, Baseline, Comparison
from narrowgemm._bench.machine import machine_for


class DeviceClock:
    """pytest-benchmark's timer. It advances by the device time of each repetition."""

    __name__ = "device_time"
    seconds = 0.0

    def __call__(self):
        return self.seconds

    def run(self, repetition):
        self.seconds += repetition()


CLOCK = DeviceClock()


def pytest_generate_tests(metafunc):
    arch = metafunc.config.getoption("arch")
    require_gpu(arch)
    metafunc.parametrize("subject", subjects(arch, thorough=True), ids=str)


@pytest.mark.benchmark(timer=CLOCK)
def test_it_is_as_fast_as_its_baseline(benchmark, pytestconfig, subject):
    arch, recording, planted = map(pytestconfig.getoption, ("arch", "record", "plant"))
    baseline = Baseline(arch, pytestconfig.getoption("baselines"))
    if not recording:
        baseline.expected(subject)
    with machine_for(arch) as machine:
        comparison = Comparison(subject, machine, planted)
        benchmark.pedantic(CLOCK.run, (comparison.repetition,), rounds=REPETITIONS)
        ratio = benchmark.extra_info["ratio"] = comparison.ratio()
    if recording:
        baseline.record(subject, ratio, machine.name, comparison.yardstick)
    baseline.judge(subject, ratio, machine.name)
