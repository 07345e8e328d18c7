"""Tables of the results. `PYTHONPATH=ci python -m fuzz.report` rewrites reports/fuzz.md from reports/fuzz/."""

from pathlib import Path

from tabulate import tabulate

from harness.sources import source_digest
from narrowgemm.backend.targets import COMPUTE_UNITS

from . import results

FOLDER = Path(__file__).parents[2] / "reports" / "fuzz"

_INTRODUCTION = """# Fuzzing

`PYTHONPATH=ci python -m fuzz.report` writes this page from the files in `fuzz/`, which come from
`PYTHONPATH=ci python -m fuzz --arch ARCH --profile long`. [Testing](../docs/testing.md) describes the method.

An example is a distinct call that launched the kernel and passed every check. Empty calls, which have a size of zero
and launch nothing, are counted apart. A config is a tile with K whole or split. A stale result is of older source.
`moe` is the whole experts layer, on the kernels that dispatch picks. An incomplete run found no failure, but took only
some of the variants (`--variants`) or ran out of time, and so did not reach every config.
"""


def verdict(entry):
    if entry["failures"]:
        return f"{len(entry['failures'])} FAILED"
    missed = entry["profile"] == "long" and entry["configs_reached"] != entry["configs"]
    return "incomplete" if missed or entry["variants_finished"] < entry["variants"] else "passed"


def table(arch, entries):
    counts = ("examples", "routed_examples", "empty_examples", "variants")
    rows = [
        [
            f"`{name}`",
            *(entry[count] for count in counts),
            f"{len(entry['configs_reached'])} of {len(entry['configs'])}",
            len(entry["formats"]),
            verdict(entry) + ", stale" * (entry["digest"] != source_digest(entry["backend"], arch)),
        ]
        for name, entry in entries.items()
    ]
    total = ["All", *(sum(entry[count] for entry in entries.values()) for count in counts)]
    headers = ["Kernel", "Examples", "With a routing", "Empty", "Variants", "Configs reached", "Format pairs", "Result"]
    return tabulate([*rows, total], headers, tablefmt="github")


def _section(arch):
    entries = results.read(FOLDER / f"{arch}.json")
    if not entries:
        return f"## {arch}\n\nNo run is recorded.\n"

    def every(key):
        return " and ".join(sorted({str(entry[key]) for entry in entries.values() if entry[key] is not None}))

    where = f"On hardware: {every('gpu')}" if every("gpu") else "Emulated"
    method = f"{where}, with {every('compiler')}. Profile {every('profile')}, seed {every('seed')}, {every('date')}."
    return f"## {arch}\n\n{method}\n\n{table(arch, entries)}\n"


if __name__ == "__main__":
    FOLDER.with_suffix(".md").write_text("\n".join([_INTRODUCTION, *map(_section, COMPUTE_UNITS)]))
