"""Classic image filters at symbolic sizes, beside the same filters at fixed sizes."""

import functools
import itertools
import statistics
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np

import graphdsl as dml
from benchmarks.cpu.tables import Row, Table, verdict
from benchmarks.timing import check, short_turns, spread, three_digits
from models.weights import Array

_TARGET = 1.2
_SIZES = 721, 1283
"""Odd, so that no row is a whole number of vectors."""
_LAYOUTS = {"One channel": (1, False), "Three planes": (3, False), "Channels-last": (3, True)}
_SOBEL = np.outer([1, 2, 1], [1, 0, -1])
_GAUSSIAN = np.array([[1, 6, 15, 20, 15, 6, 1]]) / 64


def _filtered(x: dml.Expression, kernel: Array) -> dml.Expression:
    channels, padding = x.shape[1], [side // 2 for side in kernel.shape]
    assert isinstance(channels, int)
    filter = np.tile(kernel.astype(np.float32), (channels, 1, 1, 1))
    return dml.convolution(
        x, filter, group_count=channels, start_padding=padding, end_padding=padding
    )


_FILTERS: dict[str, Callable[[dml.Expression], dml.Expression]] = {
    "Sobel": lambda x: dml.sqrt(_filtered(x, _SOBEL) ** 2 + _filtered(x, _SOBEL.T) ** 2),
    "Separable blur, 7 taps": lambda x: _filtered(_filtered(x, _GAUSSIAN), _GAUSSIAN.T),
    "Dilation, 3x3": lambda x: (
        dml.max_pooling(x, [3, 3], strides=[1, 1], start_padding=[1, 1], end_padding=[1, 1]).values
    ),
}


def table(options: Namespace) -> Table:
    """The ratio is the time at symbolic sizes over that at fixed ones, so less is better."""
    times = "Fixed sizes, ms", "Symbolic sizes, ms"
    columns = f"Filter, on {_SIZES[1]}x{_SIZES[0]}", "Picture", "Threads", *times
    cases = itertools.product(_FILTERS, _LAYOUTS, options.threads)
    rows = (_row(name, layout, threads, options.rounds) for name, layout, threads in cases)
    return Table((*columns, "Ratio (range)", "Verdict"), rows)


def _row(name: str, layout: str, threads: int, rounds: int) -> Row:
    channels, is_last = _LAYOUTS[layout]

    def shape(*sizes: Any) -> list[Any]:
        return [1, *sizes, channels] if is_last else [1, channels, *sizes]

    def call_at(*sizes: Any) -> Callable[[], Array]:
        builder = dml.GraphBuilder(dml.Device("cpu", threads=threads))
        x = builder.input("x", shape(*sizes))
        y = _FILTERS[name](x.transpose(0, 3, 1, 2) if is_last else x)
        builder.output("y", y.transpose(0, 2, 3, 1) if is_last else y)
        return functools.partial(builder.build(), picture)

    picture = np.random.default_rng(0).random(shape(*_SIZES), np.float32)
    fixed, symbolic = call_at(*_SIZES), call_at("H", "W")
    check(name, symbolic(), fixed(), "the model with fixed sizes")
    times = short_turns([fixed, symbolic], rounds)
    ratios = [slow / fast for fast, slow in zip(*times, strict=True)]
    met = statistics.median(ratios) <= _TARGET
    medians = (three_digits(statistics.median(x)) for x in times)
    return Row(
        [name, layout, threads, *medians, spread(ratios), verdict(met)],
        {"filter": name, "picture": layout, "threads": threads, "target": _TARGET, "met": met}
        | {"milliseconds": dict(zip(("fixed", "symbolic"), times, strict=True))},
    )
