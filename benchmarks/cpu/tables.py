"""Tables whose rows are printed as they are measured, and the report that holds them."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.timing import print_heading, print_row
from graphdsl.backends.cpu.codegen.machine import host
from graphdsl.files import expect_replaceable, json_format, saving

Figures = Mapping[str, Any]

_REPORT = json_format("a report of this benchmark", "cpu")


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


def parse_with_shared_options(parser: ArgumentParser, argv: Sequence[str] | None) -> Namespace:
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7, help="bursts for each engine")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every round's figures")
    parser.add_argument("-f", "--force", action="store_true", help="replace another kind of file")
    options = parser.parse_args(argv)
    if min(options.rounds, *options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    return options


def report(
    tables: Mapping[str, Callable[[Namespace], Table]],
    options: Namespace,
    versions: Mapping[str, str],
) -> dict[str, list[Figures]]:
    """Print the tables that `options` chooses, save them if it says to, and return their rows."""
    if options.json:
        expect_replaceable(options.json, _REPORT, overwrite=options.force)
    figures: dict[str, list[Figures]] = {}
    for name in options.tables:
        if figures:
            print()
        figures[name] = tables[name](options).show()
    if options.json:
        with saving(options.json, _REPORT, overwrite=options.force) as file:
            document = {"cpu": host().cpu, "versions": versions, **figures}
            file.write(json.dumps(document, indent=1).encode())
    return figures
