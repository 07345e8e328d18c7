"""Tuned tables: for particular shapes, the config that a card found fastest. See docs/tuning.md."""

import os
import warnings
from collections.abc import Hashable, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from .._csv import Line, listed, read_csv
from ..backend.problems import Problem, Signature
from ..backend.records import AnyKernel
from .registry import shipped_tables

VERSION = 1


class Key(NamedTuple):
    """All that a row must match but M. A quantizer's has its format under `activations`, no `weights` and N = 0."""

    target: str
    processors: int
    kernel: str
    activations: str
    weights: str
    layout: str
    options: str
    batch: int
    n: int
    k: int


class Row(NamedTuple):
    """It was timed at `m`, and serves from `least_m` up to that. Dispatch ignores `notes`, such as the times."""

    key: Key
    least_m: int
    m: int
    config: str
    notes: Mapping[str, str]

    def names(self, config: Hashable) -> bool:
        return str(config).lower() == self.config.lower()


COLUMNS = ("version", *Key._fields, "least_m", "m", "config")


def _in_lower_case(*cells: Any) -> Key:
    return Key._make([cell.lower() if isinstance(cell, str) else cell for cell in cells])


def _key_cells(kernel: AnyKernel, problem: Problem, signature: Signature) -> tuple[Any, ...]:
    return problem.target.name or "", problem.target.compute_units, kernel.name, *signature[:-1]


def key_of(kernel: AnyKernel, problem: Problem) -> tuple[Key, int]:
    """The key and M of a problem of a kind that is tuned, in the kernel's layouts."""
    signature = problem.signature
    assert signature is not None
    return _in_lower_case(*_key_cells(kernel, problem, signature)), signature.m


def _row(line: Line) -> Row:
    if line.whole("version") != VERSION:
        raise ValueError(f"its version is {line.text('version')}, and this release reads {VERSION}; upgrade narrowgemm")
    if absent := [column for column in COLUMNS if column not in line.cells]:
        raise ValueError(f"the table has no column {absent[0]}")
    if empty := [column for column in COLUMNS if not line.text(column) and column not in ("weights", "options")]:
        raise ValueError(f"{empty[0]} is empty")
    numbers = {"processors": 1, "batch": 1, "n": 0, "k": 1}
    cells = [line.whole(name, numbers[name]) if name in numbers else line.text(name) for name in Key._fields]
    notes = {column: text for column, text in line.cells.items() if column not in COLUMNS}
    least_m = line.whole("least_m")
    return Row(_in_lower_case(*cells), least_m, line.whole("m", least_m), line.text("config"), notes)


def read_table(path: Path) -> tuple[list[Row], list[str]]:
    """Its rows, and a complaint for each line that is not one."""
    return read_csv(path, ("version", "kernel", "config"), _row) if path.stat().st_size else ([], [])


def user_table() -> Path:
    configs = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    return Path(os.path.expanduser(os.environ.get("NARROWGEMM_TABLE") or f"{configs}/narrowgemm/tuned.csv"))


def _usable_rows(path: Path) -> list[Row]:
    """A table only ever makes a call faster, so a damaged one warns and does not fail the call."""
    try:
        rows, complaints = read_table(path)
    except (ValueError, OSError) as error:
        rows, complaints = [], [] if isinstance(error, FileNotFoundError) and path == user_table() else [str(error)]
    if complaints:
        warnings.warn(f"these tuned rows are not used:\n{listed(complaints)}", stacklevel=2)
    return rows


@cache
def _index() -> Mapping[Key, list[Row]]:
    """The user's rows come first, and within a table those of the least M, the later line ahead."""
    index: dict[Key, list[Row]] = {}
    for path in (user_table(), *shipped_tables()):
        for row in sorted(_usable_rows(path), key=lambda row: -row.m)[::-1]:
            index.setdefault(row.key, []).append(row)
    return index


@lru_cache(1024)
def _rows(*cells: Any) -> Sequence[Row]:
    return _index().get(_in_lower_case(*cells), ())


def forget_tables() -> None:
    _index.cache_clear()
    _rows.cache_clear()


def best_config(kernel: AnyKernel, problem: Any) -> Hashable:
    """A row only picks among the kernel's legal configs, so a stale one can change neither accuracy nor invariance."""
    configs: Sequence[Hashable] = kernel.configs(problem)
    if len(configs) > 1 and (signature := problem.signature):
        for row in _rows(*_key_cells(kernel, problem, signature)):
            for config in configs if row.least_m <= signature.m <= row.m else ():
                if row.names(config):
                    return config
    return configs[0]
