"""The Hopper benchmark selects, resumes, outlives a contender's failure, and reports only what it measured."""

import os
import re
from dataclasses import dataclass

import pytest
import torch

from benchmarks.hopper import records, report, running, suites
from benchmarks.hopper.__main__ import selected
from benchmarks.hopper.job import OURS, Case, Job, Mode

SETUP = {"gpu": "NVIDIA H200", "libraries": "torch 2.11.0", "digest": "abc", "date": "2026-01-01"}


@dataclass(frozen=True)
class Flaky(Job):
    subject = "peers that fail"

    def contenders(self):
        def refuses_two(case):
            assert case.m != 2, "M is 2"
            return [1]

        return {OURS: lambda: lambda case: [1], "refuses": lambda: refuses_two, "crashes": lambda: os._exit(9)}

    def facts(self, case):
        return {}

    def times(self, case, calls):
        return dict.fromkeys(calls, 1.0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a spawned worker cannot import this file")
def test_a_peer_that_refuses_or_crashes_costs_only_its_own_times(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    one, two = running.run([Flaky("suite", Mode("a", "w"), (Case(1), Case(2)))], workers=1, wanted=bool)
    assert (list(one["times"]), list(two["times"])) == ([OURS, "refuses"], [OURS])
    assert "exit code 9" in one["failures"]["crashes"]
    assert "M is 2" in two["failures"]["refuses"]


def labels(*patterns, done=()):
    jobs = selected(list(suites.jobs()), list(map(re.compile, patterns)), done)
    return [job.label(case) for job in jobs for case in job.cases]


def test_patterns_give_the_order_and_each_case_runs_once():
    every, chosen = labels(), labels("^block.*M=1$", "^block")
    assert len(every) == len(set(every)) == sum(len(job.cases) for job in suites.jobs())
    assert [label.rpartition("=")[2] for label in chosen] == ["1", "1", "16", "4096", "16", "4096"]
    assert labels("^block", done=chosen[1:]) == chosen[:1]


def test_a_later_time_replaces_an_earlier_one_and_half_a_line_costs_nothing(tmp_path):
    records.append(path := tmp_path / "times.jsonl", {"label": "a", "times": {OURS: 1}})
    path.write_text(path.read_text() + '{"label": "b", "times": {"ours": 2}')
    records.append(path, last := {"label": "a", "times": {OURS: 3}} | SETUP)
    records.compact(path)
    assert (records.read(path), path.read_text().count("\n")) == ({"a": last}, 1)
    assert [records.is_current(last, SETUP | {name: "other"}) for name in SETUP] == [False, False, False, True]


def test_a_page_shows_losses_gaps_and_staleness():
    def record(model, ours):
        about = {"suite": "experts", "mode": "fp8_row x mxfp4", "subject": model, "variant": "uniform", "m": 1}
        times = {"times": {OURS: ours, "Humming": 20, "Mega MoE": 30}, "failures": {}}
        return about | times | {"bytes": 43e6, "operations": 1, "scratch": 1e6} | SETUP

    found = {"Qwen3-30B": 40, "gpt-oss-120b": 2.5}
    stored = {f"experts, fp8_row x mxfp4, {name}, uniform, M=1": record(name, us) for name, us in found.items()}
    current, stale = (report.pages(stored, list(suites.jobs()), digest)["moe.md"] for digest in ("abc", "def"))
    assert "2.00 (1.5), 2 of 3 cases" in current
    assert "**0.50** (0.85): Qwen3-30B at 1" in current
    assert ("have changed" in current, "have changed since 2 of" in stale) == (False, True)


def test_a_default_time_never_stands_in_for_one_with_fast_accum():
    about = {"suite": "4-bit dense", "mode": "bfloat16 x nvfp4", "subject": "6144x4096", "variant": "", "m": 4096}
    record = about | {"times": {OURS: 10, "Humming": 20}, "failures": {}, "bytes": 1, "operations": 1} | SETUP
    page = report.pages({"4-bit dense, bfloat16 x nvfp4, 6144x4096, M=4096": record}, list(suites.jobs()), "abc")
    row = next(line for line in page["hopper.md"].splitlines() if line.startswith("| bfloat16 x nvfp4"))
    assert [cell.strip() for cell in row.split("|")[-3:-1]] == ["2.00 (1), 1 of 9 cases", "not measured"]
