"""Check and time shapes on this card, beside every installed peer."""

import argparse
import csv
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path

from tabulate import tabulate
from tqdm import tqdm

from narrowgemm_reference import MismatchError

from .._bench.baselines import Rivals
from .._bench.flags import add_case_flags, cases_from
from .._bench.machine import machine_for
from .._bench.peers import GEMM_PEERS
from .._bench.search import gpu_answers
from .._bench.timing import Sprint
from .._bench.workloads import Workload, Workloads

Result = dict[str, object]

_LAPS = 7
_OURS = "microseconds"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_case_flags(parser)
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True, help="time peers (the default)")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the results to this new CSV file")


def _described(workload: Workload) -> Result:
    case, choice = workload.case, workload.choice
    sizes = {"batch": case.batch, "m": case.m, "n": case.n or "", "k": case.k, "options": " ".join(case.options)}
    return {"activations": case.activations, "weights": case.weights, **sizes, "kernel": choice.kernel.name}


def _timed(workload: Workload, rivals: Rivals) -> Result:
    case, config, sprint = workload.case, workload.choice.config, Sprint[str]()
    theirs, refused = rivals.of(workload, workload.count)
    for name, reason in refused.items():
        tqdm.write(f"{case}: {name} refuses it: {reason}", file=sys.stderr)
    entrants = {_OURS: workload.checked_calls(config, workload.count)} | theirs
    for name, calls in entrants.items():
        sprint.enter(name, calls)
    laps = [sprint.lap(entrants, workload.rest) for _ in range(_LAPS)]
    workload.check(config)
    times = {name: statistics.median(lap[name] for lap in laps) for name in entrants}
    ours, operations = times.pop(_OURS), 2 * case.batch * case.m * case.n * case.k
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
        workloads, rivals = Workloads(machine, flags.preshuffle), Rivals(GEMM_PEERS if flags.peers else ())
        stack.callback(lambda: _show(results, flags.output) if results else None)
        for case in stack.enter_context(tqdm(cases, unit="case", mininterval=1, leave=False)):
            try:
                workload = workloads.of(case)
                if not machine.timed:
                    workload.checked_calls(workload.choice.config, 1)
                times = _timed(workload, rivals) if machine.timed else {}
                results.append(_described(workload) | times | {"config": str(workload.choice.config)})
            except (MismatchError, ValueError, RuntimeError) as error:
                if machine.timed and not gpu_answers():
                    raise OSError(f"{case}: the card faulted ({error})") from None
                wrong += isinstance(error, MismatchError)
                tqdm.write(f"{case.origin}{case}: {error}", file=sys.stderr)
    if wrong:
        raise MismatchError(f"{wrong} of {len(cases)} cases gave wrong results")
    if len(results) < len(cases):
        raise ValueError(f"{len(cases) - len(results)} of {len(cases)} cases could not be run")
    timing = "Times are microseconds on cold weights, and the ratio is the fastest peer's over ours."
    print(f"\n{machine.name}: every element is right. {timing if machine.timed else 'The emulator has no clock.'}")
