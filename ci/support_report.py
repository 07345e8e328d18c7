"""Write reports/support.md: how far each kernel has been proved on each architecture."""

import json

from tabulate import tabulate

from fuzz import results
from fuzz.report import FOLDER, verdict
from gates.static import baseline_path
from gates.subjects import REPORTS, subjects
from gates.timing import Baseline
from harness.sources import source_digest
from narrowgemm.backend.targets import COMPUTE_UNITS

_TEXT = """\
# Where each kernel has run

`./dev test -s reports` writes this page from the kernel records, [the fuzzer's results](fuzz.md) and the gates'
baselines. *Hardware* and *emulated* mean that it ran there with every element checked. *Compiled* means that it has
only been compiled. A *stale* result is of source that has changed since.

{}
"""


def _proof(subject, arch):
    entry = results.read(FOLDER / f"{arch}.json").get(subject.kernel.name)
    if entry and entry["examples"]:
        stale = entry["digest"] != source_digest(subject.kernel.backend, arch)
        return entry["machine"] + f", {verdict(entry)}" * (verdict(entry) != "passed") + ", stale" * stale
    path = results.compiler_of(subject.kernel) and baseline_path(subject, arch)
    return "compiled" if path and path.exists() and str(subject) in json.loads(path.read_text()) else "no result"


def _timed(subject, arch):
    case = Baseline(arch).cases.get(str(subject))
    return case["gpu"] + ", stale" * (case["digest"] != source_digest(subject.kernel.backend, arch)) if case else "no"


def report():
    rows = [
        [arch, f"`{name}`", _proof(subject, arch), _timed(subject, arch)]
        for arch in COMPUTE_UNITS
        for name, subject in sorted({subject.kernel.name: subject for subject in subjects(arch)}.items())
    ]
    return _TEXT.format(tabulate(rows, ["Architecture", "Kernel", "Checked", "Timed"], tablefmt="github"))


if __name__ == "__main__":
    (REPORTS / "support.md").write_text(report())
