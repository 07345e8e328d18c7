"""A pytest plug-in, `-p harness.rotation --rotate SECONDS`: run as many of the selected tests as fit in that time.

Their order comes from the commit, so each commit samples other tests, and the same commit starts with the same ones.
"""

import hashlib
import signal
import subprocess
import time

import pytest

_MOST_TESTS = 500
_OVERRUN = 1.5  # a test that is still running at this multiple of the time is abandoned


def pytest_addoption(parser):
    parser.addoption("--rotate", type=float, metavar="SECONDS", required=True, help="the time for the sample")
    parser.addoption("--commit", help="take the sample of this commit (default: HEAD)")


def _commit(config):
    asked = subprocess.run(["git", "rev-parse", "HEAD"], cwd=config.rootpath, capture_output=True, text=True)
    return config.getoption("commit") or asked.stdout.strip()


def _is_skipped(item):
    return any(mark.args[0] is True for mark in item.iter_markers("skipif"))


def pytest_report_header(config):
    return f"the sample of --commit {_commit(config)}"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Tests that would only be skipped, such as for want of a GPU, go last."""
    commit = _commit(config)
    items.sort(key=lambda item: (_is_skipped(item), hashlib.sha256(f"{commit} {item.nodeid}".encode()).digest()))
    config.hook.pytest_deselected(items=items[_MOST_TESTS:])
    del items[_MOST_TESTS:]
    config.sample_started = time.monotonic()


def _seconds_left(config, multiple=1.0):
    return config.sample_started + multiple * config.getoption("rotate") - time.monotonic()


def _out_of_time(*_):
    pytest.skip("the sample's time is spent")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if _seconds_left(item.config) <= 0:
        _out_of_time()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    before = signal.signal(signal.SIGALRM, _out_of_time)
    signal.setitimer(signal.ITIMER_REAL, max(_seconds_left(item.config, _OVERRUN), 1e-3))
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
