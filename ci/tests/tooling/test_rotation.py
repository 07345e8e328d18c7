"""The sample of exhaustive tests that each commit runs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = """
import time, pytest

@pytest.mark.parametrize("number", range(40))
def test_quick(number):
    time.sleep(0.1)

@pytest.mark.skipif(True, reason="needs a GPU")
def test_on_a_gpu():
    assert False
"""


@pytest.fixture
def sample(tmp_path):
    def run(suite, commit):
        (tmp_path / "test_suite.py").write_text(suite)
        flags = ["-p", "rotation", "--rotate", "0.5", "--commit", commit, "-v", "-p", "no:cacheprovider"]
        paths = {"PYTHONPATH": str(Path(__file__).parents[2] / "harness"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [sys.executable, "-m", "pytest", *flags]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | paths, capture_output=True, text=True, timeout=50)
        return done.returncode, re.findall(r"::(\S+) (PASSED|SKIPPED|FAILED)", done.stdout)

    return run


def test_each_commit_runs_its_own_few_tests(sample):
    (status, first), (_, again), (_, other) = (sample(SUITE, commit) for commit in "aab")
    assert (status, first[0][1], first[-1]) == (0, "PASSED", ("test_on_a_gpu", "SKIPPED"))
    assert sum(outcome == "PASSED" for _, outcome in first) <= 5
    assert [name for name, _ in first] == [name for name, _ in again] != [name for name, _ in other]


@pytest.mark.parametrize(("body", "status", "outcome"), [("time.sleep(99)", 0, "SKIPPED"), ("assert 0", 1, "FAILED")])
def test_a_long_test_is_abandoned_and_a_wrong_one_fails(sample, body, status, outcome):
    assert sample(f"import time\ndef test_one():\n    {body}\n", "a") == (status, [("test_one", outcome)])
