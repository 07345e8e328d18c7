"""Measure every Hopper mode beside its peers, and write reports/hopper.md.

Allow seven minutes once ours are compiled, and as many again for Humming's compiles, which reinstalling it discards.
"""

import argparse
import datetime
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from harness.sources import hopper_choice_digests, source_digest

from . import hopper_cases as cases
from . import hopper_log as log
from . import hopper_measure as measure
from .hopper_plots import write_plots
from .hopper_regrets import boundaries, surveyed
from .hopper_report import report

REPORTS = Path(__file__).parents[2] / "reports"


def _jobs():
    return [
        *(partial(measure.gemms, row, shape) for row in cases.ROWS for shape in cases.SHAPES),
        *(partial(measure.quantizers, shape) for shape in cases.QUANTIZER_SHAPES),
        *(partial(measure.host_costs, row) for row in cases.ROWS),
        *(partial(measure.gemms, row, shape) for row in cases.ROWS for shape in cases.UNSEEN_SHAPES),
        *(partial(measure.neighbours, *neighbour) for neighbour in cases.NEIGHBOURS),
        *(partial(boundaries, row, shape) for row, shape in surveyed()),
    ]


def _digests():
    return {"source": source_digest("gluon", "sm90"), "choices": hopper_choice_digests()}


def _run():
    versions = {name: version(name) for name in ("torch", "triton", "humming-kernels")}
    return {
        "card": torch.cuda.get_device_name(),
        "date": str(datetime.date.today()),
        **_digests(),
        "versions": versions,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--redraw", action="store_true", help="write the report from the stored times, with no card")
    how.add_argument("--resume", action="store_true", help="measure only what the stored run did not finish")
    parser.add_argument("--folder", type=Path, default=REPORTS)
    arguments = parser.parse_args()
    stored = arguments.folder / "hopper.jsonl"
    if not arguments.redraw:
        torch.manual_seed(0)
        log.record(stored, _run(), _jobs(), arguments.resume)
    records = log.read(stored)
    (arguments.folder / "hopper.md").write_text(report(records, **_digests()))
    write_plots([record for record in records if record["kind"] == "gemms"], arguments.folder / "hopper.png")
    return any(record["kind"] == "failure" for record in records)


if __name__ == "__main__":
    sys.exit(main())
