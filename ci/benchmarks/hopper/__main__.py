"""Check and time our Hopper kernels beside their peers, and write reports/moe.md and reports/hopper.md.

The peers come from the PyPI packages vllm and humming-kernels. Each case is stored as soon as it is timed.
"""

import argparse
import math
import os
import re
import sys
import time
from dataclasses import replace
from pathlib import Path

from . import records, report, running, suites
from .job import OURS

REPORTS = Path(__file__).parents[3] / "reports"


def _flags():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hopper", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", type=re.compile, help="run only the cases whose labels match one, in this order")
    add("--list", action="store_true", help="print the cases' labels")
    add("--redraw", action="store_true", help="write the reports from the stored times, with no GPU")
    add("--resume", action="store_true", help="skip the cases that are stored for these kernels and this GPU")
    add("--compile-only", action="store_true", help="fill the compilers' caches and check results; time nothing")
    add("--contenders", type=re.compile, default="", help="only those whose names match")
    add("--workers", type=int, default=min(16, os.cpu_count()), help="processes that compile; 0 skips that stage")
    add("--side-by-side", type=int, default=3, help="jobs that wait to be timed; each may hold 24 GB of the GPU")
    add("--seconds", type=float, default=math.inf, help="stop after this long")
    add("--folder", type=Path, default=REPORTS)
    return parser.parse_args()


def selected(jobs, patterns, done=()):
    """Each job with just those of its cases that a pattern matches, and that are not `done`."""
    chosen, taken = [], set(done)
    for pattern in patterns or [re.compile("")]:
        for job in jobs:
            cases = [case for case in job.cases if pattern.search(job.label(case)) and job.label(case) not in taken]
            taken.update(map(job.label, cases))
            chosen += [replace(job, cases=tuple(cases))] * bool(cases)
    return chosen


def _measure(flags, jobs, stored):
    """Whether any contender of ours failed."""
    setup, failed, start = records.setup(), False, time.monotonic()
    done = [label for label, record in records.read(stored).items() if records.is_current(record, setup)]
    jobs = selected(jobs, flags.patterns, done if flags.resume else ())
    options = {"wanted": flags.contenders.search, "timed": not flags.compile_only, "seconds": flags.seconds}
    for record in running.run(jobs, workers=flags.workers, side_by_side=flags.side_by_side, **options):
        records.append(stored, record | setup)
        print(
            f"{time.monotonic() - start:.1f} s:", record["label"], record["times"], record["failures"] or "", flush=True
        )
        failed |= any(name.startswith(OURS) for name in record["failures"])
    return failed


def main():
    flags, jobs = _flags(), list(suites.jobs())
    stored = flags.folder / "hopper.jsonl"
    if not (chosen := selected(jobs, flags.patterns)):
        return "no case's label matches; --list alone prints them all"
    if flags.list:
        return print(*(job.label(case) for job in chosen for case in job.cases), sep="\n")
    flags.folder.mkdir(parents=True, exist_ok=True)
    failed = not flags.redraw and _measure(flags, jobs, stored)
    if not flags.compile_only:
        records.compact(stored)
        for name, text in report.pages(records.read(stored), jobs, records.digest()).items():
            (flags.folder / name).write_text(text)
    return failed


if __name__ == "__main__":
    sys.exit(main())
