"""Find the fastest config for each shape on this GPU, and store it in the table that dispatch reads."""

import argparse
import json
import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from narrowgemm_reference import MismatchError

from .._bench.flags import add_case_flags, cases_from
from .._bench.machine import machine_for
from .._bench.search import GpuLostError, Outcome, gpu_answers, search
from .._bench.store import Store, forget_choices, least_m
from .._bench.workloads import Workload, Workloads
from .._dispatch.tables import Key, Row, key_of, user_table

_FASTER, _CONFIRMED, _KEPT, _CHECKED, _FAILED = "faster", "already fastest", "tuned before", "checked", "failed"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_case_flags(parser)
    parser.add_argument("--table", type=Path, help="default: $NARROWGEMM_TABLE, or ~/.config/narrowgemm/tuned.csv")
    parser.add_argument("--again", action="store_true", help="also tune the cases that the table already has")
    parser.add_argument("--log", type=Path, metavar="FILE", help="append each case's times as a line of JSON")


def _row(key: Key, m: int, outcome: Outcome) -> Row:
    """A row that only confirms the kernel's own guess says nothing about any other M."""
    assert outcome.best is not None
    assert outcome.guess is not None
    times = outcome.times | outcome.finals
    notes = {"microseconds": f"{times[outcome.best]:.2f}", "untuned_microseconds": f"{times[outcome.guess]:.2f}"}
    return Row(key, m if outcome.best == outcome.guess else least_m(m), m, outcome.best, notes)


class _Tuner:
    def __init__(self, store: Store, timed: bool, again: bool, log: TextIO | None) -> None:
        self.store, self.timed, self.again, self.log, self.wrong = store, timed, again, log, 0

    def _is_tuned(self, workload: Workload, key: Key, m: int) -> bool:
        row, choice = self.store.rows.get((key, m)), workload.choice
        return row is not None and any(map(row.names, choice.kernel.configs(choice.problem)))

    def tune(self, workload: Workload) -> str:
        case, (key, m) = workload.case, key_of(workload.choice.kernel, workload.choice.problem)
        if self.timed and not self.again and self._is_tuned(workload, key, m):
            return _KEPT
        try:
            outcome = search(workload, self.timed, self.store.faulted(key, m))
        except GpuLostError as lost:
            self.store.note_fault(key, m, lost.config)
            advice = "run the command again to go on without it"
            raise OSError(f"{case}: {key.kernel} faulted with {lost.config} ({lost}); {advice}") from None
        self.wrong += len(outcome.wrong)
        for config, reason in (outcome.failed | outcome.wrong).items():
            tqdm.write(f"{case}: {key.kernel} is not timed with {config}: {reason}", file=sys.stderr)
        if self.log:
            print(json.dumps(key._asdict() | {"m": m} | asdict(outcome)), file=self.log, flush=True)
        if not outcome.checked:
            raise ValueError(f"no config of {key.kernel} works")
        if not self.timed:
            tqdm.write(f"{case}: {len(outcome.checked)} configs of {key.kernel} are correct")
            return _CHECKED
        self.store.add(_row(key, m, outcome))
        return _CONFIRMED if outcome.best == outcome.guess else _FASTER


def run(flags: argparse.Namespace) -> None:
    cases, store, tally = cases_from(flags), Store(flags.table or user_table()), Counter[str]()
    if flags.log and flags.log.resolve() in (store.path, *(path.resolve() for path in flags.files)):
        raise ValueError(f"--log is {flags.log}, which is the table or a file of shapes; name another file")
    with ExitStack() as stack:
        machine = stack.enter_context(machine_for(flags.target, flags.backend))
        if machine.timed:
            store.check_writable()
        log = stack.enter_context(flags.log.open("a")) if flags.log else None
        tuner, workloads = _Tuner(store, machine.timed, flags.again, log), Workloads(machine, flags.preshuffle)
        stack.callback(forget_choices)
        stack.callback(store.save)
        for case in stack.enter_context(tqdm(cases, unit="case", mininterval=1, leave=False)):
            try:
                tally.update(map(tuner.tune, workloads.tunable(case)))
            except (ValueError, RuntimeError) as error:
                if machine.timed and not gpu_answers():
                    raise OSError(f"{case}: the GPU faulted ({error}); run the command again to go on") from None
                tqdm.write(f"{case.origin}{case}: {error}", file=sys.stderr)
                tally[_FAILED] += 1
    print(f"{machine.name}: " + ", ".join(f"{count} {what}" for what, count in tally.items()))
    if not machine.timed:
        print("The emulator has no clock, so nothing was timed or stored.")
    elif not store.path.exists():
        print("Nothing was stored.")
    elif store.path == user_table().resolve():
        print(f"The table is {store.path}. Programs read it from their next start.")
    else:
        print(f"The table is {store.path}. Set NARROWGEMM_TABLE to that for programs to read it.")
    if tuner.wrong:
        raise MismatchError(f"{tuner.wrong} configs gave wrong results, and none of them was stored")
    if tally[_FAILED]:
        raise ValueError(f"{tally[_FAILED]} of {len(cases)} cases could not be tuned")
