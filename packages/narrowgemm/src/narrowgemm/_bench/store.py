"""Adding rows to a tuned table, so that neither an interrupt nor another tuner loses any."""

import os
import shutil
import time
from pathlib import Path

from filelock import FileLock

from .._csv import edited, listed
from .._dispatch.tables import COLUMNS, VERSION, Key, Row, read_table
from .._ops.library import forget_calls

_SECONDS_BETWEEN_SAVES = 3
_TILE_ROWS = 16
_REQUIRED = ("version", "kernel", "config")


def least_m(m: int) -> int:
    """The least M that a winner at `m` serves. Down to it a config has nearly the same work, and never more."""
    return m + 1 - max(1, m // 8, min(m // 2, _TILE_ROWS))


def forget_choices() -> None:
    """Make this process's next calls read the tables again."""
    forget_calls()


def _by_place(rows: list[Row]) -> dict[tuple[Key, int], Row]:
    return {(row.key, row.m): row for row in rows}


def _cells(row: Row) -> dict[str, object]:
    return dict(zip(COLUMNS, [VERSION, *row.key, row.least_m, row.m, row.config], strict=True)) | dict(row.notes)


class Store:
    """Beside the table, a file ending in .faulted lists the configs that cost a run its GPU."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._faulted = self._beside("faulted")
        self.rows, self._new, self._saved_at = _by_place(self._read()), dict[tuple[Key, int], Row](), time.monotonic()
        self._faults = self._faulted.read_text().splitlines() if self._faulted.exists() else []

    def _beside(self, ending: str) -> Path:
        return self.path.with_name(f"{self.path.name}.{ending}")

    def _read(self) -> list[Row]:
        rows, complaints = read_table(self.path) if self.path.exists() else ([], [])
        if complaints:
            raise ValueError(f"the table is left as it is; mend or delete these rows:\n{listed(complaints)}")
        return rows

    def check_writable(self) -> None:
        if self.path.exists() and not self.path.is_file():
            raise ValueError(f"{self.path} is not a plain file; name a CSV file as the table")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._beside("lock").touch()

    def add(self, row: Row) -> None:
        self._new[row.key, row.m] = row
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        """A row that is tuned again is changed where it stands, and new rows go last. All else is kept."""
        if not self._new:
            return
        with FileLock(self._beside("lock")):
            rows, draft = self._read(), self._beside("new")
            self.rows = _by_place(rows)
            changed = {
                i: _cells(self._new[row.key, row.m]) for i, row in enumerate(rows) if (row.key, row.m) in self._new
            }
            added = [_cells(row) for place, row in self._new.items() if place not in self.rows]
            if not (exists := self.path.exists() and self.path.stat().st_size):
                draft.write_text(",".join(added[0]) + "\n")
            content = edited(self.path if exists else draft, _REQUIRED, changed, added)
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if self.path.exists():
                shutil.copymode(self.path, draft)
            draft.replace(self.path)
        self.rows |= self._new
        self._new, self._saved_at = {}, time.monotonic()

    def faulted(self, key: Key, m: int) -> list[str]:
        start = f"{(*key, m)} "
        return [line.removeprefix(start) for line in self._faults if line.startswith(start)]

    def note_fault(self, key: Key, m: int, config: str) -> None:
        with self._faulted.open("a") as file:
            print((*key, m), config, file=file)
