"""Check and time the Hopper configs on random cases, for `hopper_fit` to learn from.

Preparing a config takes the host longer than timing it takes the card, so several processes take turns on the card.
"""

import argparse
import json
import random
import time
import weakref
from contextlib import suppress
from pathlib import Path

import torch
from cuda.bindings import driver

from narrowgemm._bench.machine import machine_for
from narrowgemm._bench.timing import Sprint
from narrowgemm._bench.workloads import Workloads

from .hopper_draws import doubtful_cases, hopes

_LEADERS, _STRAGGLERS = 8, 2  # the configs that the present model has most hope for, and a sample of the others
_SURPRISE = 1.03


def _call_driver(function, *arguments):
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__} gave {status.name}")
    return results


class _QuietGraph:
    """torch's own capture launches kernels, which would disturb the process whose turn it is."""

    def __init__(self, calls, stream):
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with torch.cuda.stream(stream):
            _call_driver(driver.cuStreamBeginCapture, stream.cuda_stream, relaxed)
            for call in calls:
                call()
            (graph,) = _call_driver(driver.cuStreamEndCapture, stream.cuda_stream)
        (self._executable,) = _call_driver(driver.cuGraphInstantiate, graph, 0)
        _call_driver(driver.cuGraphDestroy, graph)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable)

    def upload(self):
        _call_driver(driver.cuGraphUpload, self._executable, torch.cuda.current_stream().cuda_stream)

    def replay(self):
        _call_driver(driver.cuGraphLaunch, self._executable, torch.cuda.current_stream().cuda_stream)


def _chosen(kernel, problem):
    """The leaders come first, in the model's order."""
    ranked, hope = kernel.configs(problem), hopes(problem, kernel.traits(problem))
    hopeful = sorted(ranked[1:], key=hope.get, reverse=True)
    leaders, others = hopeful[: _LEADERS - 1], hopeful[_LEADERS - 1 :]
    return [ranked[0], *sorted(leaders, key=ranked.index), *random.sample(others, min(_STRAGGLERS, len(others)))]


def _surprises(configs, times):
    """The configs that one ranked behind them clearly beat."""
    behind = [times[config] for config in configs]
    return [config for rank, config in enumerate(configs[:_LEADERS]) if times[config] > _SURPRISE * min(behind[rank:])]


def _times(case, workloads, stream, turn):
    """Another process can only add to a time, so a surprising one is taken again and the lesser counts."""
    with turn:
        workload = workloads.of(case)
        workload.calls(workload.choice.config, workload.count)  # makes the cold copies
        torch.cuda.synchronize()
    configs = _chosen(workload.choice.kernel, workload.choice.problem)
    calls = {config: workload.calls(config, workload.count) for config in configs}
    graphs = {config: _QuietGraph(calls[config][1:], stream) for config in configs}
    with turn:
        sprint = Sprint()
        for config, graph in graphs.items():
            graph.upload()
            workload.poison()
            calls[config][0]()
            workload.check(config)
            sprint.enter(config, calls[config], graph)
        times = sprint.lap(configs, workload.rest)
        if surprises := _surprises(configs, times):
            times |= {config: min(times[config], time) for config, time in sprint.lap(surprises, workload.rest).items()}
    return {str(config): float(f"{times[config]:.4g}") for config in configs}


def _work(index, seed, deadline, turn, path):
    with machine_for("sm90") as machine, path.open("a", buffering=1) as log:
        workloads, stream = Workloads(machine), torch.cuda.Stream()
        for case in doubtful_cases(f"{seed} {index}"):
            if time.time() > deadline:
                return
            with suppress(torch.OutOfMemoryError):  # several workers drew large weights at once
                record = {field: getattr(case, field) for field in ("activations", "weights", "m", "n", "k")}
                log.write(json.dumps(record | {"times": _times(case, workloads, stream, turn)}) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="gains a line of JSON for each case")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=4)
    options = parser.parse_args()
    turn = torch.multiprocessing.get_context("spawn").Lock()
    deadline = time.time() + options.seconds
    torch.multiprocessing.spawn(_work, (options.seed, deadline, turn, options.log), options.workers)
