"""CSV files as programs write them and as people save them from a spreadsheet."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

Value = TypeVar("Value")

_SEPARATORS = ",;\t|"
_LARGEST_BYTES = 50_000_000
_LARGEST_NUMBER = 2**31 - 1
_MOST_NAMED = 10
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.IGNORECASE)
_USUAL_GROUPING = {",": ",", ";": "."}  # spreadsheets separate by semicolons where the comma is the decimal mark


@dataclass(frozen=True)
class Line:
    """`cells` has every column of the file, by its name in lower case."""

    number: int
    cells: Mapping[str, str]
    separator: str = ","

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def whole(self, column: str, least: int = 1) -> int:
        text = self.text(column)
        readings = _whole_readings(text)
        values = set(readings.values())
        if len(values) > 1 and _USUAL_GROUPING.get(self.separator, "none") in text:
            values = {max(values)}
        if len(values) > 1:
            raise ValueError(f"{column} is {text!r}, which may be {min(values)} or {max(values)}; write only digits")
        if not values or not least <= min(values) <= _LARGEST_NUMBER:
            found = repr(text) if text else "empty"
            raise ValueError(f"{column} is {found}; use a whole number from {least} to {_LARGEST_NUMBER}, in digits")
        return values.pop()


def _whole_readings(text: str) -> dict[str, int]:
    """By decimal mark, for each mark under which the text is a whole number."""
    readings = {}
    for mark, grouping in (".,", ",."):
        grouped = rf"[1-9]\d{{0,2}}(?:[{grouping}'\u2019\s]\d{{3}}){{1,5}}"
        if found := re.fullmatch(rf"['+]?(\d{{1,18}}|{grouped})(?:[{mark}]0*)?", text):
            readings[mark] = int(re.sub(r"\D", "", found[1]))
    if (found := re.fullmatch(r"(\d)[.,](\d+)E\+(\d\d?)", text, re.IGNORECASE)) and len(found[2]) == int(found[3]):
        readings["E"] = int(found[1] + found[2])  # with fewer digits, a spreadsheet may have rounded it
    return readings


def _records(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader, number = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), 1
    for cells in reader:
        yield number, [cell.strip() for cell in cells]
        number = reader.line_num + 1


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.lower().lstrip("#\ufeff ")) for cell in cells]


def _below_header(text: str, required: Collection[str]) -> tuple[str, list[str], list[tuple[int, list[str]]]]:
    """The separator, the columns and the records under the first line that names all of `required`."""
    for separator in _SEPARATORS:
        records = _records(text, separator)
        for number, cells in records:
            names = _names(cells)
            if set(required) <= set(names):
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise ValueError(f"line {number} names the column {twice[0]} twice")
                return separator, names, list(records)
    raise ValueError(f"no line names the columns {', '.join(required)}; add such a line, and save it as CSV in UTF-8")


def _check_cells(cells: list[str], names: list[str], separator: str) -> None:
    width = max(index for index, name in enumerate(names, start=1) if name)
    if any(cells[len(names) :]):
        raise ValueError(f"it has {len(cells)} cells under {width} columns; quote any cell that holds {separator!r}")
    if any(separator in cell and "\n" in cell and cell.count(separator) >= width - 1 for cell in cells):
        raise ValueError("a quotation mark opens here and takes in the next lines; close or remove it")


def read_sheet(path: Path, required: Collection[str], parse: Callable[[Line], Value]) -> tuple[list[Value], list[str]]:
    """What `parse` makes of each row, and a complaint for each row that it refuses.

    Titles, empty rows, rows that start with #, rows of totals and repeats of the header are passed over.
    """
    try:
        if path.stat().st_size > _LARGEST_BYTES:
            raise ValueError(f"it is over {_LARGEST_BYTES // 10**6} MB, too large for a table")
        separator, names, records = _below_header(path.read_text("utf-8-sig", errors="replace"), required)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None
    values, complaints = [], []
    for number, cells in records:
        if not any(cells) or cells[0].startswith("#") or _names(cells) == names or any(map(_TOTAL.fullmatch, cells)):
            continue
        try:
            _check_cells(cells, names, separator)
            padded = zip(names, [*cells, *[""] * len(names)], strict=False)
            values.append(parse(Line(number, {name: cell for name, cell in padded if name}, separator)))
        except ValueError as error:
            complaints.append(f"{path}, line {number}: {error}")
    return values, complaints


def listed(complaints: list[str]) -> str:
    more = [f"and {len(complaints) - _MOST_NAMED} more"] * (len(complaints) > _MOST_NAMED)
    return "\n".join(complaints[:_MOST_NAMED] + more)
