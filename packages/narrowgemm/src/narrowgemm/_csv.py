"""CSV files as programs write them and as people save them from a spreadsheet."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

Value = TypeVar("Value")

_SEPARATORS = ",;\t|"
_LARGEST_BYTES = 50_000_000
_LARGEST_NUMBER = 2**31 - 1
_MOST_NAMED = 10
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/A|#{3,}")
_RULE = re.compile(r"(---+|:-+:?|-+:)?")  # the cells under a Markdown table's header
_NUMBERED = re.compile(r"#\s?\d+\b")
_USUAL_GROUPING = {",": ",", ";": "."}  # spreadsheets separate by semicolons where the comma is the decimal mark


@dataclass(frozen=True)
class Line:
    """`cells` has every column of the file, by its name in lower case."""

    number: int
    cells: Mapping[str, str]
    separator: str = ","

    def text(self, column: str) -> str:
        """Any run of white space reads as one space, so that a pasted no-break space changes nothing."""
        return " ".join(self.cells.get(column, "").split())

    def whole(self, column: str, least: int = 1) -> int:
        if column not in self.cells:
            raise ValueError(f"the file has no column {column}")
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
    if found := re.fullmatch(r"(\d)(?:[.,](\d+))?E\+(\d\d?)", text, re.IGNORECASE):
        digits, places = found[1] + (found[2] or ""), 1 + int(found[3])
        if len(digits) >= places and not digits[places:].strip("0"):  # with fewer, a spreadsheet may have rounded it
            readings["E"] = int(digits[:places])
    return readings


class _Record(NamedTuple):
    """It fills the lines from `number` to `last`, which count from 1."""

    number: int
    last: int
    cells: list[str]


def _records(lines: list[str], separator: str) -> Iterator[_Record]:
    """A line that starts with # is read alone, so that a quotation mark in a comment cannot take in the next rows."""
    read = 0
    while read < len(lines):
        end = read + 1 if lines[read].lstrip().startswith("#") else len(lines)
        reader = csv.reader(map(lines.__getitem__, range(read, end)), delimiter=separator, skipinitialspace=True)
        cells = [cell.strip() for cell in next(reader)]
        yield _Record(read + 1, read + reader.line_num, cells)
        read += reader.line_num


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.lower().lstrip("#\ufeff ")) for cell in cells]


def _table(lines: list[str], is_header: Callable[[set[str]], bool]) -> tuple[str, list[_Record]] | None:
    """The separator, and the records from the header on. A comment is the header unless another comes next."""
    for separator in _SEPARATORS:
        records = _records(lines, separator)
        for header in records:
            if is_header(set(_names(header.cells))):
                end = header.number - 1
                while end < len(lines) and lines[end].lstrip()[:1] in ("#", ""):
                    end += 1
                if end >= header.number and _table(lines[end : end + 1], is_header):
                    return _table(["\n"] * end + lines[end:], is_header)
                return separator, [header, *records]
    return None


class _File:
    """The records under the header, as `read_csv` finds it. The columns in `numeric` hold no labels."""

    def __init__(
        self, path: Path, required: Collection[str], numeric: Collection[str] = (), textual: Collection[str] = ()
    ) -> None:
        self.lines = list(io.StringIO(path.read_bytes().decode("utf-8", "surrogateescape"), newline=""))
        self._numeric = {*required, *numeric}
        unmarked = [line.removeprefix("\ufeff") for line in self.lines]
        known = (*required, *numeric, *textual)
        table = _table(unmarked, lambda names: names.issuperset(required) and not names.isdisjoint(known))
        if table is None:
            columns = f"the columns {', '.join(required)}" if required else f"any of the columns {', '.join(known)}"
            raise ValueError(f"no line names {columns}; add such a line, and save it as CSV in UTF-8")
        self.separator, (header, *self._records) = table
        self.names = _names(header.cells)
        if twice := [name for name, count in Counter(self.names).items() if name and count > 1]:
            raise ValueError(f"line {header.number} names the column {twice[0]} twice")

    def padded(self, record: _Record) -> list[str]:
        return record.cells + [""] * (len(self.names) - len(record.cells))

    def line(self, record: _Record) -> Line:
        cells = {name: cell for name, cell in zip(self.names, self.padded(record), strict=False) if name}
        return Line(record.number, cells, self.separator)

    def _is_comment(self, cells: list[str]) -> bool:
        """A row may start with the label #2, or a cell that went wrong such as #REF!."""
        labelled = self.names[0] not in self._numeric and _NUMBERED.match(cells[0])
        is_row = any(cells[1:]) and (labelled or _SPREADSHEET_ERROR.fullmatch(cells[0]))
        return cells[0].startswith(("#", "```")) and not is_row

    def rows(self) -> Iterator[_Record]:
        """A row that is labelled as a total is one only if it lacks a number, or adds up the rows above it."""
        columns = [name for name in self.names if name in self._numeric]
        total, subtotal = Counter[str](), Counter[str]()
        for record in self._records:
            blank = all(map(_RULE.fullmatch, record.cells))
            if blank or self._is_comment(record.cells) or _names(record.cells) == self.names:
                continue
            line, numbers = self.line(record), Counter[str]()
            for name in columns:
                with suppress(ValueError):
                    numbers[name] = line.whole(name)
            lacking = any(not line.text(name) or _TOTAL.fullmatch(line.text(name)) for name in columns if total[name])
            if any(map(_TOTAL.fullmatch, record.cells)) and total and (lacking or numbers in (total, subtotal)):
                subtotal.clear()
            else:
                total.update(numbers)
                subtotal.update(numbers)
                yield record

    def check_cells(self, cells: list[str]) -> None:
        width, separator = max(index for index, name in enumerate(self.names, start=1) if name), self.separator
        if any(cells[len(self.names) :]):
            raise ValueError(
                f"it has {len(cells)} cells under {width} columns; quote any cell that holds {separator!r}"
            )
        for name, pair in zip(self.names[1:], map(separator.join, pairwise(cells)), strict=False):
            if name in self._numeric and re.fullmatch(r"[1-9]\d{0,2},0\d\d", pair):
                raise ValueError(f"{pair} fills two cells, but looks like one number; write only digits")
        if any(separator in cell and {*cell} & {*"\r\n"} and cell.count(separator) >= width - 1 for cell in cells):
            raise ValueError("a quotation mark opens here and takes in the next lines; close or remove it")


def read_csv(
    path: Path,
    required: Collection[str],
    parse: Callable[[Line], Value],
    numeric: Collection[str] = (),
    textual: Collection[str] = (),
) -> tuple[list[Value], list[str]]:
    """What `parse` makes of each row, and a complaint for each row that it refuses.

    Titles, empty rows, comments, rows of totals and repeats of the header are passed over. `numeric` and `textual`
    name the other columns that `parse` reads. The header is the first line that names all of `required` or, if nothing
    is required, any of those.
    """
    try:
        if path.stat().st_size > _LARGEST_BYTES:
            raise ValueError(f"it is over {_LARGEST_BYTES // 10**6} MB, too large for a table")
        file = _File(path, required, numeric, textual)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None
    values, complaints = [], []
    for record in file.rows():
        try:
            file.check_cells(record.cells)
            values.append(parse(file.line(record)))
        except ValueError as error:
            complaints.append(f"{path}, line {record.number}: {error}")
    return values, complaints


def edited(
    path: Path,
    required: Collection[str],
    changed: Mapping[int, Mapping[str, object]],
    added: Iterable[Mapping[str, object]],
) -> bytes:
    """The file with new cells in the `changed` rows, which count from 0, and the `added` rows at its end.

    Every other line keeps its bytes. A cell of a column that the file lacks is left out.
    """
    file = _File(path, required)
    lines, ending = file.lines, file.lines[0].removeprefix(file.lines[0].rstrip("\r\n")) or "\n"

    def written(new: Mapping[str, object], old: list[str]) -> str:
        cells = [new.get(name, cell) for name, cell in zip(file.names, old, strict=False)]
        csv.writer(text := io.StringIO(), delimiter=file.separator, lineterminator="\r\n").writerow(cells)
        return text.getvalue().removesuffix("\r\n") + ending

    if not lines[-1].endswith(("\r", "\n")):
        lines[-1] += ending
    for index, record in enumerate(file.rows()):
        if index in changed:
            spare = [""] * (record.last - record.number)
            lines[record.number - 1 : record.last] = [written(changed[index], file.padded(record)), *spare]
    lines += [written(row, [""] * len(file.names)) for row in added]
    return "".join(lines).encode("utf-8", "surrogateescape")


def listed(complaints: list[str]) -> str:
    more = [f"and {len(complaints) - _MOST_NAMED} more"] * (len(complaints) > _MOST_NAMED)
    return "\n".join(complaints[:_MOST_NAMED] + more)
