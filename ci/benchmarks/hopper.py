"""Measure every Hopper mode beside its peers, and write reports/hopper.md. It takes five minutes once compiled."""

import argparse
import datetime
import json
import sys
import traceback
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from tqdm import tqdm

from harness.sources import source_digest

from . import hopper_cases as cases
from . import hopper_measure as measure
from .hopper_plots import write_plots
from .hopper_regrets import boundaries, surveyed
from .hopper_report import report

REPORTS = Path(__file__).parents[2] / "reports"


def _jobs():
    return [
        *(partial(measure.gemms, row, shape) for row in cases.ROWS for shape in cases.SHAPES),
        *(partial(measure.quantizers, shape) for shape in cases.QUANTIZER_SHAPES),
        partial(measure.host_costs),
        *(partial(measure.gemms, row, shape) for row in cases.ROWS for shape in cases.UNSEEN_SHAPES),
        *(partial(measure.neighbours, *neighbour) for neighbour in cases.NEIGHBOURS),
        *(partial(boundaries, row, shape) for row, shape in surveyed()),
    ]


def _run():
    versions = {name: version(name) for name in ("torch", "triton", "humming-kernels")}
    date, source = str(datetime.date.today()), source_digest("gluon", "sm90")
    return {"card": torch.cuda.get_device_name(), "date": date, "source": source, "versions": versions}


def record(path):
    """A job that fails is recorded as such, and the others go on."""
    torch.manual_seed(0)
    with path.open("w", buffering=1) as file:

        def write(kind, fields):
            rounded = json.loads(json.dumps(fields), parse_float=lambda text: float(f"{float(text):.4g}"))
            print(json.dumps({"kind": kind} | rounded), file=file)

        write("run", _run())
        for job in tqdm(_jobs(), disable=None):
            try:
                for fields in job():
                    write(job.func.__name__, fields)
            except Exception as error:
                traceback.print_exc()
                write("failure", {"job": " ".join(map(str, (job.func.__name__, *job.args))), "error": repr(error)})
        write("end", {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--redraw", action="store_true", help="write the report from the stored times, with no card")
    parser.add_argument("--folder", type=Path, default=REPORTS)
    arguments = parser.parse_args()
    stored = arguments.folder / "hopper.jsonl"
    if not arguments.redraw:
        record(stored)
    records = [json.loads(line) for line in stored.read_text().splitlines()]
    (arguments.folder / "hopper.md").write_text(report(records, source_digest("gluon", "sm90")))
    write_plots([record for record in records if record["kind"] == "gemms"], arguments.folder / "hopper.png")
    return any(record["kind"] == "failure" for record in records)


if __name__ == "__main__":
    sys.exit(main())
