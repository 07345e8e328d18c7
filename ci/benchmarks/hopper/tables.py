"""Turning stored cases into ratios, and ratios into Markdown tables. Bold marks a missed target."""

from statistics import geometric_mean
from typing import NamedTuple

from tabulate import tabulate

from .job import OURS

ABSENT = "not measured"

_COPY_BYTES_PER_MICROSECOND = {"H100": 3.03e6, "H200": 4.3e6}
_OPERATIONS_PER_MICROSECOND = 1979e6  # the data sheets' dense 8-bit rate


def table(rows, *headers):
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)


def peers_of(record):
    return {name: time for name, time in record["times"].items() if not name.startswith(OURS)}


def ratio(record, ours=OURS):
    """The best peer's time over ours. A variant of ours that sat out this case counts as the default."""
    times, peers = record["times"], peers_of(record)
    return min(peers.values()) / times.get(ours, times[OURS]) if peers and OURS in times else None


def floor(record):
    """The least microseconds that memory or the matrix units allow."""
    rate = next((rate for gpu, rate in _COPY_BYTES_PER_MICROSECOND.items() if gpu in record["gpu"]), None)
    return rate and max(record["bytes"] / rate, record["operations"] / _OPERATIONS_PER_MICROSECOND)


def number(value, digits=2):
    return "" if value is None else f"{value:.{digits}f}"


def against(value, least=None, most=None):
    if value is None:
        return ABSENT
    target = least or most
    met = target is None or (value >= least if least else value <= most)
    return (f"{value:.2f}" if met else f"**{value:.2f}**") + (f" ({target:.3g})" if target else "")


class Cases(NamedTuple):
    """Some of the cases that the suites define, each with its job, and the records of all that were measured."""

    defined: list
    stored: dict

    def where(self, suite=None, mode=None, subjects=None, tokens=None, variant=None):
        return self._replace(
            defined=[
                (job, case)
                for job, case in self.defined
                if suite in (None, job.suite) and mode in (None, job.mode) and variant in (None, case.variant)
                if (subjects is None or job.subject in subjects) and (tokens is None or case.m in tokens)
            ]
        )

    @property
    def records(self):
        return [self.stored[label] for job, case in self.defined if (label := job.label(case)) in self.stored]

    def values(self, measure):
        return [value for value in map(measure, self.records) if value is not None]

    def mean(self, measure=ratio):
        return geometric_mean(values) if (values := self.values(measure)) else None

    def cell(self, measure=ratio, **target):
        """The mean against its target. It says so if only some of the cases count."""
        counted = len(self.values(measure))
        partial = f", {counted} of {len(self.defined)} cases" if 0 < counted < len(self.defined) else ""
        return against(self.mean(measure), **target) + partial

    def worst(self, least=None):
        record = min((record for record in self.records if ratio(record)), key=ratio, default=None)
        return f"{against(ratio(record), least)}: {record['subject']} at {record['m']}" if record else ""


def every_case(cases, rows="M"):
    """A table for each mode. A peer's or a variant's cell is empty where it did not run."""
    parts = []
    for mode in dict.fromkeys(record["mode"] for record in cases.records):
        records = [record for record in cases.records if record["mode"] == mode]
        names = list(dict.fromkeys(name for record in records for name in record["times"]))
        scratch = any(record.get("scratch") for record in records)
        lines = [
            [
                *(", ".join(filter(None, (record["subject"], record["variant"]))), record["m"]),
                *(number(record["times"].get(name), 1) for name in names),
                *(number(ratio(record)), number(floor(record), 1)),
                *[number(record.get("scratch") and record["scratch"] / 1e6)] * scratch,
            ]
            for record in records
        ]
        parts += [f"#### {mode}", table(lines, "Case", rows, *names, "Ratio", "Floor", *["Scratch, MB"] * scratch)]
    return parts


def provenance(cases, digest):
    """Where and when the cases were timed, which are stale, and who failed."""
    records, runs, failures = cases.records, {}, {}
    for record in records:
        runs.setdefault((record["gpu"], record["libraries"], record["date"]), []).append(record)
        for name, reason in record["failures"].items():
            failures.setdefault((record["mode"], name, record["subject"]), []).append((record["m"], reason))
    text = " ".join(f"{len(own)} cases: {gpu}, {libraries}, {date}." for (gpu, libraries, date), own in runs.items())
    text = f"Measured on hardware. {text}" if records else "**Not measured.**"
    if records and len(records) < len(cases.defined):
        text += f" **{len(cases.defined) - len(records)} of {len(cases.defined)} cases are not measured.**"
    if stale := sum(record["digest"] != digest for record in records):
        text += f" **The kernels or their tables have changed since {stale} of these cases were timed.**"
    lines = [
        f"- {name} did not run {mode} on {subject} at {', '.join(dict.fromkeys(str(m) for m, _ in found))}: "
        f"`{found[0][1].replace('`', '')[:110]}`"
        for (mode, name, subject), found in failures.items()
    ]
    return [text, *["\n".join(lines)] * bool(lines)]
