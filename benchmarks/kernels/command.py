"""Counts what the samples' CUDA kernels do, from NVRTC and the simulator. Needs no GPU."""

import argparse
import sys
from collections.abc import Iterator, Sequence

import graphdsl as dml
from benchmarks.gpu.cases import NETWORKS
from benchmarks.kernels import fusion, instructions, targets, traffic
from benchmarks.kernels.audit import plan_of
from graphdsl.compiler.plan import Plan

PRECISIONS = ("float16", "tf32", "float32")
_TABLES = ("targets", "fusion", "instructions", "traffic")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=_TABLES, default=_TABLES)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--batch", type=int, default=1, help="the targets have their own")
    parser.add_argument("--sample", type=int, default=4, help="blocks to simulate of each launch")
    parser.add_argument("--each", action="store_true", help="add a row for every kernel")
    parser.add_argument("--misses", action="store_true", help="list the lines that fall short")
    options = parser.parse_args(argv)
    print("Nothing here ran on a GPU. The kernels are those of one run, planned for an H100.")
    try:
        for table in options.tables:
            print()
            if table == "targets":
                targets.table(options.networks, options.precisions)
            elif table == "fusion":
                fusion.table(options.networks)
            elif table == "instructions":
                instructions.table(_plans(options), each=options.each)
            else:
                sample = max(options.sample, 1)
                traffic.table(_plans(options), sample, each=options.each, misses=options.misses)
    except dml.GraphDSLError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _plans(options: argparse.Namespace) -> Iterator[tuple[str, str, Plan]]:
    for network in (NETWORKS[name] for name in options.networks):
        builder = network.builder("reference", options.batch)
        for precision in options.precisions:
            yield network.title, precision, plan_of(builder, precision)
