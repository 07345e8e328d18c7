"""A benchmark that was cut short goes on from its last whole job, and its report says what is stale."""

from functools import partial

import pytest

from benchmarks import hopper_log as log
from benchmarks.hopper_report import notices
from harness.sources import hopper_choice_digests

RUN = {
    "card": "H100",
    "date": "2026-01-01",
    "source": "abc",
    "choices": {"table": "def"},
    "versions": {"torch": "2.11.0"},
}


def measured(path, ran, run=RUN, stop=None, error=KeyboardInterrupt, resume=False):
    def gemms(case):
        yield {"mode": case, "m": 1}
        if case == stop:
            raise error
        ran.append(case)
        yield {"mode": case, "m": 2}

    def boundaries(case):
        yield from gemms(case)

    stages = (gemms, "ab"), (boundaries, "cd"), (gemms, "ef")
    log.record(path, run, [partial(job, case) for job, cases in stages for case in cases], resume)


def stored(path):
    return [record.get("mode", record["kind"]) for record in log.read(path)]


@pytest.mark.parametrize(("stop", "again"), [("a", "abcdef"), ("b", "bcdef"), ("c", "cdef"), ("f", "f")])
def test_resuming_stores_every_case_once(stop, again, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        measured(tmp_path / "log", [], stop=stop)
    measured(tmp_path / "log", ran := [], RUN | {"date": "2026-01-02"}, resume=True)
    assert ran == list(again)
    assert stored(tmp_path / "log") == ["run", "run", *"aabbccddeeff", "end"]


@pytest.mark.parametrize(("stop", "again"), [(None, ""), ("d", "def")])
def test_resuming_an_ended_run_repeats_only_from_a_failure(stop, again, tmp_path):
    measured(tmp_path / "log", [], stop=stop, error=RuntimeError)
    measured(tmp_path / "log", ran := [], resume=True)
    assert ran == list(again)
    assert stored(tmp_path / "log") == ["run", "run", *"aabbccddeeff", "end"]


@pytest.mark.parametrize("field", ["card", "source", "choices", "versions"])
def test_times_from_another_setup_are_neither_mixed_in_nor_lost(field, tmp_path):
    measured(tmp_path / "log", [])
    with pytest.raises(SystemExit, match=f"the stored {field} is"):
        measured(tmp_path / "log", [], RUN | {field: "other"}, resume=True)
    assert stored(tmp_path / "log") == ["run", *"aabbccddeeff", "end"]


@pytest.mark.parametrize(("changed", "words"), [("table", "the tuned shapes"), ("model", "no tuned row")])
def test_other_choices_make_only_their_own_shapes_stale(changed, words):
    choices = hopper_choice_digests()
    records = [RUN | {"kind": "run", "choices": choices}, {"kind": "gemms", "mode": "any"}]
    assert notices([*records, {"kind": "end"}], RUN["source"], choices) == []
    (stopped,) = notices(records, RUN["source"], choices)
    assert "--resume" in stopped
    stale, stopped = notices(records, RUN["source"], choices | {changed: "other"})
    assert words in stale
    assert "--resume" not in stopped
