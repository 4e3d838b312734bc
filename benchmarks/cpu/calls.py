"""The cost of calling a graph of one operator, which is nearly all Python's."""

import functools
import statistics
from argparse import Namespace
from collections.abc import Iterator

import numpy as np

import graphdsl as dml
from benchmarks.cpu.tables import Row, Table, verdict
from benchmarks.timing import Task, check, short_turns, spread

_TARGET_MICROSECONDS = 10


def table(options: Namespace) -> Table:
    return Table(("Call", "Threads", "Microseconds (range)", "Target", "Verdict"), _rows(options))


def _rows(options: Namespace) -> Iterator[Row]:
    for threads in options.threads:
        ways = _ways(threads)
        for way, times in zip(ways, short_turns(list(ways.values()), options.rounds), strict=True):
            microseconds = [1000 * x for x in times]
            met = statistics.median(microseconds) < _TARGET_MICROSECONDS
            yield Row(
                [f"`{way}`", threads, spread(microseconds), _TARGET_MICROSECONDS, verdict(met)],
                {"call": way, "threads": threads, "microseconds": microseconds, "met": met},
            )


def _ways(threads: int) -> dict[str, Task]:
    builder = dml.GraphBuilder(dml.Device("cpu", threads=threads))
    builder.output("y", dml.activation_relu(builder.input("x", [16])))
    model, x = builder.build(), np.linspace(-1, 1, 16, dtype=np.float32)
    check("ReLU", model(x), np.maximum(x, 0), "NumPy")
    context = model.create_context()
    return {
        "model(x)": functools.partial(model, x),
        "model(x, out=y)": functools.partial(model, x, out=np.empty_like(x)),
        "model.run(inputs)": functools.partial(model.run, {"x": x}),
        "context(x)": functools.partial(context, x),
        "context.run(inputs)": functools.partial(context.run, {"x": x}),
    }
