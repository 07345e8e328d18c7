"""Running jobs in other processes: first each contender alone and in parallel, to compile, then whole jobs, to time."""

import fcntl
import gc
import math
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from tempfile import NamedTemporaryFile

import torch

from harness.workers import Lost, Workers
from narrowgemm._bench.search import described, gpu_answers

_PATIENCE_SECONDS = 180


def _attempt(failures, name, function, *arguments):
    """After a fault on the GPU this process is of no more use, so only that is let through."""
    try:
        return function(*arguments)
    except Exception as error:
        if not gpu_answers():
            raise
        failures[name] = " ".join(described(error).split())[:200]
        return None


def _each_case(job, names):
    """Each case, with the checked calls of the contenders that run it, and the reasons of those that failed."""
    unbuilt, builders = {}, job.contenders()
    built = {name: _attempt(unbuilt, name, builders[name]) for name in names}
    for case in job.cases:
        failures = dict(unbuilt)
        calls = {name: _attempt(failures, name, run, case) for name, run in built.items() if run}
        yield case, {name: own for name, own in calls.items() if own}, failures


def _compile(job, name, tell):
    for case, _, failures in _each_case(job, [name]):
        tell(f"{job.label(case)}: {name}: {failures[name]}" if failures else None)


@contextmanager
def _holding(lock, mode):
    with open(lock) as file:
        fcntl.flock(file, mode)
        yield
        torch.cuda.synchronize()


def _measure(lock, job, names, tell):
    """Several jobs are built and checked side by side, but one that is being timed has the GPU to itself."""
    with _holding(lock, fcntl.LOCK_SH):
        cases = list(_each_case(job, names))
        facts = [job.facts(case) for case in job.cases]
    with _holding(lock, fcntl.LOCK_EX):
        for (case, calls, failures), known in zip(cases, facts, strict=True):
            times = job.times(case, calls) if calls else {}
            about = {"suite": job.suite, "mode": str(job.mode), "subject": job.subject, **case._asdict()}
            rounded = {name: float(f"{time:.4g}") for name, time in times.items()}
            tell({"label": job.label(case), **about, "times": rounded, "failures": failures, **known})


def _task(stage, job, contenders, tell):
    """The job is copied so that its tensors die with this call, and the next worker finds their memory free."""
    with torch.no_grad():
        stage(replace(job), contenders, tell)
    gc.collect()
    torch.cuda.empty_cache()
    return True


def _healthy(result):
    return not isinstance(result, Lost)


def _say(text):
    print(text, file=sys.stderr, flush=True)


def run(jobs, *, workers, wanted, side_by_side=1, timed=True, seconds=math.inf):
    """Yields a record for each case that is timed. `wanted` tells from its name whether a contender takes part.

    With no `workers` nothing is compiled beforehand. A contender that crashes or hangs while alone is not timed.
    """
    pool, start, lost = Workers(workers, _PATIENCE_SECONDS, _healthy), time.monotonic(), defaultdict(dict)
    names = {job: list(filter(wanted, job.contenders())) for job in jobs}
    alone = [(_task, _compile, job, name) for job in jobs for name in names[job]] if workers else []
    finished = 0
    for (_, _, job, name), message in pool.run(alone, deadline=start + seconds):
        if isinstance(message, Lost):
            lost[job][name] = message.reason.strip().splitlines()[-1][:200]
            _say(f"{job.label(job.cases[0])}: {name} was lost: {message.reason[-1500:]}")
        elif isinstance(message, str):
            _say(message)
        finished += message is True
    _say(f"{finished} of {len(alone)} contenders compiled and ran in {time.monotonic() - start:.0f} s")
    with NamedTemporaryFile() as lock:
        measure = partial(_measure, lock.name)
        together = [(_task, measure, job, [name for name in names[job] if name not in lost[job]]) for job in jobs]
        for (_, _, job, _), message in pool.run(together if timed else [], side_by_side, start + seconds):
            if isinstance(message, Lost):
                _say(f"{job.label(job.cases[0])} was lost: {message.reason[-1500:]}")
            elif isinstance(message, dict):
                yield message | {"failures": message["failures"] | lost[job]}
    pool.close()
    _say(f"{time.monotonic() - start:.0f} s in all")
