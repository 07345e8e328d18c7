"""The stored times: a line of JSON for each case. A later line for the same case takes the earlier one's place."""

import datetime
import json
from contextlib import suppress
from importlib.metadata import distributions

import torch

from harness.sources import source_digest

from .job import OURS

_LIBRARIES = ("torch", "triton", "vllm", "humming-kernels")


def read(path):
    """By label. A run that was killed may have left half a line."""
    records = {}
    for line in path.read_text().splitlines() if path.exists() else []:
        with suppress(json.JSONDecodeError):
            record = json.loads(line)
            records[record["label"]] = record
    return records


def append(path, record):
    cut_short = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
    with path.open("a") as file:
        print("\n" * cut_short + json.dumps(record), file=file)


def compact(path):
    spare = path.with_suffix(".new")
    spare.write_text("".join(json.dumps(record) + "\n" for record in read(path).values()))
    spare.replace(path)


def digest():
    return source_digest("gluon", "sm90", tables=True)


def setup():
    """What is stored with every case of a run."""
    versions = {name: found.version for name in _LIBRARIES for found in list(distributions(name=name))[:1]}
    libraries = ", ".join(f"{name} {version}" for name, version in versions.items())
    today = str(datetime.date.today())
    return {"gpu": torch.cuda.get_device_name(), "libraries": libraries, "digest": digest(), "date": today}


def is_current(record, setup):
    """Whether ours was timed with these kernels, on this GPU and with these libraries."""
    return OURS in record["times"] and all(record[field] == setup[field] for field in ("gpu", "libraries", "digest"))
