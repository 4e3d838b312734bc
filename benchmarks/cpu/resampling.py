"""Antialiased `resample` beside Pillow's `resize`, which has only one thread."""

import functools
import itertools
import statistics
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

import graphdsl as dml
from benchmarks.cpu.tables import Row, Table, verdict
from benchmarks.timing import check, short_turns, spread, three_digits
from models.weights import Array

_TARGET = 1.0
_SOURCE = 1080, 1920
_RESULTS = (810, 1440), (224, 224), (54, 96)
_FILTERS = {
    dml.InterpolationMode.LINEAR: Image.Resampling.BILINEAR,
    dml.InterpolationMode.CUBIC: Image.Resampling.BICUBIC,
}


@dataclass(frozen=True)
class Layout:
    """How three channels lie in memory, and the mode in which Pillow does the same work."""

    title: str
    dtype: str
    is_planar: bool
    mode: str

    def shape(self, sizes: Sequence[Any]) -> list[Any]:
        return [3, *sizes] if self.is_planar else [*sizes, 3]

    def pictures(self, array: Array) -> list[Image.Image]:
        return [Image.fromarray(x) for x in (array if self.is_planar else [array])]


LAYOUTS = (
    Layout("Channels-last uint8", "uint8", False, "RGB"),
    Layout("Planar uint8", "uint8", True, "L"),
    Layout("Planar float32", "float32", True, "F"),
)


def table(options: Namespace) -> Table:
    """A speed ratio is Pillow's time over graphdsl's. Converting to its images is not counted."""
    times = "graphdsl, ms", "At symbolic sizes, ms", "Pillow, ms"
    ratios = "Speed ratio (range)", "At symbolic sizes"
    columns = "1920x1080 picture", "Pillow's mode", "Filter", "Result", *times, *ratios, "Verdict"
    cases = itertools.product(LAYOUTS, _FILTERS, _RESULTS)
    return Table(columns, (_row(*case, options.rounds) for case in cases))


def _row(layout: Layout, mode: dml.InterpolationMode, result: tuple[int, int], rounds: int) -> Row:
    # Pillow clips and rounds bytes between its passes, which mid-greys keep to one level's error.
    array = np.random.default_rng(0).uniform(64, 192, layout.shape(_SOURCE)).astype(layout.dtype)
    pictures, size = layout.pictures(array), f"{result[1]}x{result[0]}"

    def pillow() -> list[Image.Image]:
        return [picture.resize(result[::-1], _FILTERS[mode]) for picture in pictures]

    calls = [_resizer(layout, mode, array, result, symbolic=x) for x in (False, True)]
    expected = np.array(pillow(), np.float32)
    for call in calls:
        ours = call().reshape(expected.shape)
        if layout.dtype == "uint8":
            ours = np.where(abs(ours - expected) <= 1, expected, ours)
        check(layout.title, ours, expected, "Pillow")
    times = short_turns([*calls, pillow], rounds)
    ratios = [[theirs / x for x, theirs in zip(own, times[2], strict=True)] for own in times[:2]]
    met = min(map(statistics.median, ratios)) >= _TARGET
    names = {"picture": layout.title, "mode": layout.mode, "filter": mode.name.lower(), "to": size}
    medians = (three_digits(statistics.median(x)) for x in times)
    return Row(
        [*names.values(), *medians, *map(spread, ratios), verdict(met)],
        names
        | {"milliseconds": dict(zip(("fixed", "symbolic", "pillow"), times, strict=True))}
        | {"target": _TARGET, "met": met},
    )


def _resizer(
    layout: Layout,
    mode: dml.InterpolationMode,
    array: Array,
    result: tuple[int, int],
    *,
    symbolic: bool,
) -> Callable[[], Array]:
    """Return a call that resizes `array`. If `symbolic`, its model takes a picture of any size."""
    builder = dml.GraphBuilder(dml.Device("cpu", threads=1))
    x = builder.input("x", layout.shape(("H", "W") if symbolic else _SOURCE), layout.dtype)
    like_pillow = {"antialiased": True, "exclude_outside": True, "cubic_coefficient": -0.5}
    builder.output("y", dml.resample(x, layout.shape(result), mode, **like_pillow))
    return functools.partial(builder.build(), array)
