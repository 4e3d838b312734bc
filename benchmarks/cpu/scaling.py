"""Time and memory as the batch or the picture grows."""

import functools
import math
import statistics
from argparse import Namespace
from collections.abc import Iterator

import graphdsl as dml
from benchmarks.cpu.memory import growth
from benchmarks.cpu.tables import Row, Table
from benchmarks.networks import SEEDED, SeededNetwork
from benchmarks.timing import short_turns, spread, three_digits

_FACTORS = 1, 2, 5, 10
_SIDE = 224


def table(options: Namespace) -> Table:
    """Growth is linear if the figures for each unit of work stay at 1 or below."""
    columns = "Network", "Threads", "What grows", "Times", "ms", "Time for each (range)"
    return Table((*columns, "MB", "Memory for each"), _rows(options))


def _rows(options: Namespace) -> Iterator[Row]:
    for network in (SEEDED[name] for name in options.networks if name in SEEDED):
        for threads in options.threads:
            yield from _series(network, threads, "batch", options.rounds)
            if network.resizable:
                yield from _series(network, threads, "pixels", options.rounds)


def _series(network: SeededNetwork, threads: int, grown: str, rounds: int) -> Iterator[Row]:
    # Style transfer halves its sides twice.
    sides = [4 * round(_SIDE * math.sqrt(factor) / 4) for factor in _FACTORS]
    sizes = [(x, _SIDE) for x in _FACTORS] if grown == "batch" else [(1, x) for x in sides]
    device = dml.Device("cpu", threads=threads)
    runs = [(network.builder(device, *x).build(), {"input": network.input(*x)}) for x in sizes]
    times = short_turns([functools.partial(model.run, inputs) for model, inputs in runs], rounds)
    memory = [growth(model, inputs, threads) for model, inputs in runs]
    for (batch, side), spent, size in zip(sizes, times, memory, strict=True):
        work = batch * (side / _SIDE) ** 2
        each = [x / first / work for x, first in zip(spent, times[0], strict=True)]
        timed = three_digits(statistics.median(spent)), spread(each)
        weighed = f"{size / 1e6:.1f}", f"{size / memory[0] / work:.2f}"
        yield Row(
            [network.title, threads, grown, f"{work:.2g}", *timed, *weighed],
            {"network": network.title, "threads": threads, "grown": grown, "times": work}
            | {"milliseconds": spent, "bytes": size},
        )
