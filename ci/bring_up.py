"""Check, time and tune every kernel on this machine's GPU, and write one report: `python ci/bring_up.py`.

It runs in the current environment, which needs narrowgemm, pytest, pytest-benchmark and hypothesis. A stage that fails
does not stop the others, and a second run goes on after the last stage that ended. It writes only to its folder.
"""

import argparse
import csv
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from gates.subjects import GateError, subjects
from narrowgemm._bench.cases import Overrides, gather
from narrowgemm._bench.machine import present_target

ROOT = Path(__file__).parents[1]

_MOST_LINES = 300  # of a stage's output in the report
_ATTEMPTS = 5  # after a config faults the GPU, the tuner goes on in a new process


class Stage(NamedTuple):
    """`attached` names the file in the folder that the report holds whole."""

    title: str
    arguments: list
    attached: str | None = None
    attempts: int = 1


def write_cases(arch, shapes, path):
    """Every shape in every mode that a tuned kernel has, and each quantizer of those modes' activations."""
    modes = {(s.case.activations, s.case.weights, bool(s.case.top_k)) for s in subjects(arch, True) if s.kernel.rank}
    cases = [
        case
        for activations, weights, layer in sorted(modes)
        for case in gather(shapes, Overrides(activations=activations, weights=weights, quantize=not weights))
        if bool(case.top_k) == layer
    ]
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns := ("activations", "weights", "m", "n", "k", "experts", "top_k"))
        writer.writerows([getattr(case, column) or "" for column in columns] for case in cases)


def stages(arch, folder):
    jobs, cases = min(8, os.cpu_count()), folder / "cases.csv"
    gate = ["pytest", "-q", "ci/gates/timed.py", "--arch", arch, "--record", "--baselines", folder]
    return [
        Stage("The machine", ["narrowgemm", "info"]),
        Stage("Every kernel can be compiled", ["gates.gpu", arch]),
        Stage("The tests", ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu and not exhaustive"]),
        Stage("The fuzzer", ["fuzz", "--arch", arch, "--profile", "long", "--jobs", jobs, "--output", folder / "fuzz"]),
        Stage("The timed gate's first baseline", gate, f"{arch}.json"),
        Stage("Times before tuning", ["narrowgemm", "bench", cases, "--output", folder / "before.csv"], "before.csv"),
        Stage("Tuning", ["narrowgemm", "tune", cases], "tuned.csv", _ATTEMPTS),
        Stage("Times after tuning", ["narrowgemm", "bench", cases, "--output", folder / "after.csv"], "after.csv"),
    ]


def _fenced(text):
    """The user's home folder is left out, since the report is for sending."""
    text = text.replace(str(ROOT), ".").replace(f"{Path.home()}{os.sep}", "~/")
    return f"~~~~~~\n{text.strip()}\n~~~~~~"


def _run(stage, folder):
    """Its section of the report."""
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "ci")]))
    environment = os.environ | {"PYTHONPATH": paths, "NARROWGEMM_TABLE": str(folder / "tuned.csv"), "TQDM_DISABLE": "1"}
    command, start, lines = [sys.executable, "-m", *map(str, stage.arguments)], time.monotonic(), []
    if "--output" in command and stage.attached:  # from a run that was interrupted
        (folder / stage.attached).unlink(missing_ok=True)
    for _ in range(stage.attempts):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        done = subprocess.run(command, cwd=ROOT, env=environment, **options)
        lines += done.stdout.splitlines()
        if "run the command again" not in done.stdout:
            break
    verdict = f"FAILED with status {done.returncode}" if done.returncode else "passed"
    left_out = [f"({len(lines) - _MOST_LINES} earlier lines are left out)"] * (len(lines) > _MOST_LINES)
    parts = [f"## {stage.title}: {verdict}, {time.monotonic() - start:.0f} s"]
    parts.append(_fenced("\n".join(left_out + lines[-_MOST_LINES:])))
    if stage.attached and (folder / stage.attached).exists():
        parts += [f"### {stage.attached}", _fenced((folder / stage.attached).read_text())]
    return "\n\n".join(parts) + "\n"


def bring_up(arch, stages, folder):
    """Returns the titles of the stages that failed. The report is rewritten after each stage."""
    sections = []
    for number, stage in enumerate(stages, start=1):
        print(f"{number} of {len(stages)}: {stage.title}", file=sys.stderr, flush=True)
        if not (kept := folder / f"stage-{number}.md").exists():
            kept.write_text(_run(stage, folder))
        sections.append(kept.read_text())
        (folder / "report.md").write_text("\n".join([f"# narrowgemm on {arch}\n", *sections]))
    return [stage.title for stage, text in zip(stages, sections, strict=True) if "FAILED" in text.partition("\n")[0]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("bring-up"), help="default: %(default)s")
    parser.add_argument("--shapes", type=Path, nargs="+", default=sorted((ROOT / "shapes").glob("*.csv")))
    flags = parser.parse_args()
    if (arch := present_target()) is None:
        return "torch finds no GPU here"
    (folder := flags.folder.resolve()).mkdir(parents=True, exist_ok=True)
    try:
        write_cases(arch, flags.shapes, folder / "cases.csv")
    except GateError as error:  # the second stage puts it in the report
        print(error, file=sys.stderr)
    except (ValueError, OSError) as error:
        return str(error)
    failed = bring_up(arch, stages(arch, folder), folder)
    print(f"The report is {folder / 'report.md'}. Set NARROWGEMM_TABLE to {folder / 'tuned.csv'} to use the tuning.")
    return f"These stages failed: {'; '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
