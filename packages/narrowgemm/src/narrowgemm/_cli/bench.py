"""Check and time shapes on this GPU, beside every installed peer."""

import argparse
import csv
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path

from tabulate import tabulate
from tqdm import tqdm

from narrowgemm_reference import MismatchError

from .._bench.baselines import Baselines
from .._bench.flags import add_case_flags, cases_from
from .._bench.machine import machine_for
from .._bench.search import gpu_answers
from .._bench.timing import ColdTimer
from .._bench.workloads import Layer, Workload, Workloads

Result = dict[str, object]

_REPETITIONS = 7
_OURS = "microseconds"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_case_flags(parser)
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True, help="time peers (the default)")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the results to this new CSV file")


def _described(workload: Workload) -> Result:
    case = workload.case
    sizes = {"batch": case.batch, "m": case.m, "n": case.n or "", "k": case.k, "options": " ".join(case.options)}
    routing = {"experts": case.experts or "", "top_k": case.top_k or ""}
    choices = workload.choices if isinstance(workload, Layer) else [workload.choice]
    kernel = {"kernel": " ".join(dict.fromkeys(choice.kernel.name for choice in choices))}
    config = {"config": " then ".join(str(choice.config) for choice in choices)}
    return {"activations": case.activations, "weights": case.weights, **sizes, **routing, **kernel, **config}


def _timed(workload: Workload, baselines: Baselines) -> Result:
    case, config, timer = workload.case, workload.choice.config, ColdTimer[str]()
    theirs, refused = baselines.of(workload, workload.count)
    for name, reason in refused.items():
        tqdm.write(f"{case}: {name} refuses it: {reason}", file=sys.stderr)
    contenders = {_OURS: workload.checked_calls(config, workload.count)} | theirs
    for name, calls in contenders.items():
        timer.enter(name, calls)
    repetitions = [timer.repetition(contenders, workload.rest) for _ in range(_REPETITIONS)]
    workload.check(config)
    times = {name: statistics.median(repetition[name] for repetition in repetitions) for name in contenders}
    ours, operations = times.pop(_OURS), workload.operations
    rates = {"TFLOPS": round(operations / ours / 1e6, 1) if case.n else "", "GB/s": round(workload.nbytes / ours / 1e3)}
    ratio = {"ratio": round(min(times.values()) / ours, 2)} if times else {}
    return {_OURS: round(ours, 2)} | rates | ratio | {name: round(time, 2) for name, time in times.items()}


def _show(results: list[Result], output: Path | None) -> None:
    columns = list(dict.fromkeys(name for result in results for name in result))
    telling = [name for name in columns if name in "mnk" or any(row.get(name) not in ("", 1) for row in results)]
    shown = [name for name in telling if name != "config"]
    print(tabulate([[row.get(name, "") for name in shown] for row in results], shown, disable_numparse=True))
    if output:
        with output.open("x", newline="") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(results)


def run(flags: argparse.Namespace) -> None:
    cases, wrong = cases_from(flags), 0
    results: list[Result] = []
    if flags.output and (flags.output.exists() or not flags.output.parent.is_dir()):
        raise ValueError(f"--output is {flags.output}; name a file that does not exist, in a folder that does")
    with ExitStack() as stack:
        machine = stack.enter_context(machine_for(flags.target, flags.backend))
        workloads, baselines = Workloads(machine, flags.preshuffle), Baselines() if flags.peers else Baselines(())
        stack.callback(lambda: _show(results, flags.output) if results else None)
        for case in stack.enter_context(tqdm(cases, unit="case", mininterval=1, leave=False)):
            try:
                workload = workloads.of(case)
                if not machine.timed:
                    workload.checked_calls(workload.choice.config, 1)
                times = _timed(workload, baselines) if machine.timed else {}
                results.append(_described(workload) | times)
            except (MismatchError, ValueError, RuntimeError) as error:
                if machine.timed and not gpu_answers():
                    raise OSError(f"{case}: the GPU faulted ({error})") from None
                wrong += isinstance(error, MismatchError)
                tqdm.write(f"{case.origin}{case}: {error}", file=sys.stderr)
    if wrong:
        raise MismatchError(f"{wrong} of {len(cases)} cases gave wrong results")
    if len(results) < len(cases):
        raise ValueError(f"{len(cases) - len(results)} of {len(cases)} cases could not be run")
    timing = "Times are microseconds on cold weights, and the ratio is the fastest peer's over ours."
    print(f"\n{machine.name}: every element is right. {timing if machine.timed else 'The emulator has no clock.'}")
