"""Times the CPU back end beside ONNX Runtime and OpenVINO: float32, NumPy arrays in and out."""

import argparse
import importlib.metadata
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import graphdsl as dml
from benchmarks.cpu import chart, filters, kernels, memory, resampling, scaling, speed
from benchmarks.cpu.cases import CASES
from benchmarks.cpu.peers import PEERS, TITLES, import_peer
from benchmarks.cpu.tables import Figures
from graphdsl.backends.cpu.runtime.machine import host
from graphdsl.display.markup import SVG
from graphdsl.files import expect_replaceable, json_format, saving

_TABLES = {
    "speed": speed.table,
    "kernels": kernels.table,
    "memory": memory.table,
    "filters": filters.table,
    "resampling": resampling.table,
    "scaling": scaling.table,
}
_REPORT = json_format("a report of this benchmark", "cpu")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _run(_parse(argv))
    except dml.GraphDSLError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=_TABLES, default=["speed"])
    parser.add_argument("--networks", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7, help="bursts for each engine")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every round's figures")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the table of speeds")
    parser.add_argument("-f", "--force", action="store_true", help="replace another kind of file")
    options = parser.parse_args(argv)
    if min(options.rounds, *options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    if options.chart and ("speed" not in options.tables or options.chart.suffix != ".svg"):
        parser.error("--chart needs the speed table, and a name that ends with .svg")
    return options


def _run(options: argparse.Namespace) -> None:
    for path, kind in ((options.json, _REPORT), (options.chart, SVG)):
        if path:
            expect_replaceable(path, kind, overwrite=options.force)
    versions = {}
    for name in options.peers if "speed" in options.tables else []:
        import_peer(name)
        versions[name] = importlib.metadata.version(name)
    tables: dict[str, list[Figures]] = {}
    for name in options.tables:
        if tables:
            print()
        tables[name] = _TABLES[name](options).show()
    if options.json:
        with saving(options.json, _REPORT, overwrite=options.force) as file:
            report = {"cpu": host().cpu, "versions": versions, **tables}
            file.write(json.dumps(report, indent=1).encode())
    if options.chart:
        rivals = "the faster of " * (len(versions) > 1) + " and ".join(TITLES[x] for x in versions)
        picture = chart.draw(tables["speed"], f"graphdsl's speed over {rivals}")
        picture.save(options.chart, overwrite=options.force)
