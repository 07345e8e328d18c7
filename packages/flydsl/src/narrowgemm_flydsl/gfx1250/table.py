"""The configs chosen for particular shapes of A8W8."""

import csv
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

PATH = Path(__file__).with_name("a8w8.csv")
Shape = tuple[int, int, int]


class Row(NamedTuple):
    """`config` is as `str` spells one. `source` is "modelled", or "timed" once a card has chosen it."""

    config: str
    source: str


@cache
def read() -> dict[Shape, Row]:
    _, *lines = csv.reader(PATH.read_text().splitlines())
    return {(int(m), int(n), int(k)): Row(*row) for m, n, k, *row in lines}


def update(rows: Mapping[Shape, Row]) -> None:
    lines = [("m", "n", "k", *Row._fields), *((*shape, *row) for shape, row in {**read(), **rows}.items())]
    with PATH.open("w") as file:
        csv.writer(file, lineterminator="\n").writerows(lines)
    read.cache_clear()
