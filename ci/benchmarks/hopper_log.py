"""The stored records of a benchmark, which a run that was cut short can go on with."""

import json
import traceback
from itertools import groupby, takewhile

from tqdm import tqdm


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def _subject(record):
    """What all the records of one job share, and those of the next do not."""
    return [record.get(field) for field in ("kind", "mode", "rows", "n", "k")]


def _finished(records, run):
    """The records of earlier runs, and of each job known to be whole."""
    runs = [record for record in records if record["kind"] == "run"]
    for field in ("card", "source", "choices", "versions"):
        if runs[0][field] != run[field]:
            raise SystemExit(f"cannot resume: the stored {field} is {runs[0][field]}, and here it is {run[field]}")
    sound = takewhile(lambda record: record["kind"] != "failure", (r for r in records if r["kind"] != "run"))
    return runs, [list(job) for _, job in groupby(sound, _subject)][:-1]


def record(path, run, jobs, resume=False):
    """A job that fails is recorded as such, and the others go on."""
    runs, finished = _finished(read(path), run) if resume else ([], [])
    with path.open("w", buffering=1) as file:

        def write(fields):
            rounded = json.loads(json.dumps(fields), parse_float=lambda text: float(f"{float(text):.4g}"))
            print(json.dumps(rounded), file=file)

        for fields in (*runs, {"kind": "run"} | run, *(fields for job in finished for fields in job)):
            write(fields)
        for job in tqdm(jobs[len(finished) :], disable=None):
            try:
                for fields in job():
                    write({"kind": job.func.__name__} | fields)
            except Exception as error:
                traceback.print_exc()
                name = " ".join(map(str, (job.func.__name__, *job.args)))
                write({"kind": "failure", "job": name, "error": repr(error)})
        write({"kind": "end"})
