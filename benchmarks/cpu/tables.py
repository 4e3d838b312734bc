"""A table whose rows are printed as they are measured."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.timing import print_heading, print_row

Figures = Mapping[str, Any]


@dataclass(frozen=True)
class Row:
    cells: Sequence[object]
    figures: Figures
    """The same, unrounded and by name, for JSON."""


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Iterable[Row]

    def show(self) -> list[Figures]:
        print_heading(*self.columns)
        figures = []
        for row in self.rows:
            print_row(*row.cells)
            figures.append(row.figures)
        return figures


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"
