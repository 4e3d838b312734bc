"""Compares the cost model on the CPU with a plain timing loop."""

import argparse
import statistics
import sys
from collections.abc import Sequence

import numpy as np

import graphdsl as dml
from benchmarks.networks import SEEDED, SeededNetwork
from benchmarks.timing import print_heading, print_row, time_burst


def compare(network: SeededNetwork, threads: int, rounds: int) -> list[object]:
    model, input = (
        network.builder(dml.Device("cpu", threads=threads)).build(),
        np.ascontiguousarray(network.input()),
    )
    estimate = dml.CostModel().estimate(model)
    samples = []
    for _ in range(rounds):
        plain, cost = (
            time_burst(lambda: model(input)),
            dml.CostModel().profile_measure(model, input),
        )
        whole, parts = cost.get_whole_time_ms(), sum(x.time_ms for x in cost.operators)
        samples.append((plain, whole / plain, parts / whole, estimate.get_whole_time_ms() / plain))
    medians = (f"{statistics.median(column):.2f}" for column in zip(*samples, strict=True))
    return [network.title, threads, f"{estimate.flops / 1e9:.3g}", *medians]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.cost", description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=SEEDED, default=list(SEEDED))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(argv)
    ratios = "Whole / loop", "Operators / whole", "Estimate / loop"
    print_heading("Network", "Threads", "GFLOP", "Loop, ms", *ratios)
    for name in options.networks:
        for threads in options.threads:
            print_row(*compare(SEEDED[name], threads, max(options.rounds, 1)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
