"""Times the CPU back end beside ONNX Runtime and OpenVINO: float32, NumPy arrays in and out."""

import argparse
import importlib.metadata
from collections.abc import Sequence
from pathlib import Path

from benchmarks.cpu import chart, filters, kernels, memory, resampling, scaling, speed
from benchmarks.cpu.cases import CASES
from benchmarks.cpu.peers import PEERS, TITLES, import_peer
from benchmarks.cpu.tables import parse_with_shared_options, report
from graphdsl.display.markup import SVG
from graphdsl.files import expect_replaceable
from models.command_line import command

_TABLES = {
    "speed": speed.table,
    "kernels": kernels.table,
    "memory": memory.table,
    "filters": filters.table,
    "resampling": resampling.table,
    "scaling": scaling.table,
}


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=_TABLES, default=["speed"])
    parser.add_argument("--networks", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the table of speeds")
    options = parse_with_shared_options(parser, argv)
    if options.chart and ("speed" not in options.tables or options.chart.suffix != ".svg"):
        parser.error("--chart needs the speed table, and a name that ends with .svg")
    return options


@command
def main(argv: Sequence[str] | None) -> None:
    options = _parse(argv)
    if options.chart:
        expect_replaceable(options.chart, SVG, overwrite=options.force)
    versions = {}
    for name in options.peers if "speed" in options.tables else []:
        import_peer(name)
        versions[name] = importlib.metadata.version(name)
    tables = report(_TABLES, options, versions)
    if options.chart:
        rivals = "the faster of " * (len(versions) > 1) + " and ".join(TITLES[x] for x in versions)
        picture = chart.draw(tables["speed"], f"graphdsl's speed over {rivals}")
        picture.save(options.chart, overwrite=options.force)
