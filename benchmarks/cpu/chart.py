"""The table of speeds as a picture."""

import itertools
import math
from collections.abc import Iterator, Sequence

from benchmarks.cpu.tables import Figures
from graphdsl.display.markup import (
    BLUE,
    GREEN,
    GREY,
    MUTED,
    ORANGE,
    PURPLE,
    Picture,
    counted,
    tag,
    text,
)

_WIDTH, _LEFT, _RIGHT, _TOP = 800, 236, 740, 62
_BAR, _GAP = 16, 10


def draw(rows: Sequence[Figures], title: str) -> Picture:
    """A bar for each median, a line for its range, and a tick for each network's target."""
    networks = list(dict.fromkeys(row["network"] for row in rows))
    counts = list(dict.fromkeys(row["threads"] for row in rows))
    colours = dict(zip(counts, itertools.cycle((BLUE, ORANGE, GREEN, PURPLE))))
    halves = math.ceil(2 * max(max(1, row["target"], *row["ratios"]) for row in rows))
    unit, pitch = 2 * (_RIGHT - _LEFT) / halves, _BAR * len(counts) + _GAP
    bottom = _TOP + pitch * len(networks)

    parts = [text(title, 12, 20, font_weight="bold"), *_legend(colours)]
    for half in range(0, halves + 1, 1 + halves // 12):
        x = _LEFT + unit * half / 2
        opacity = 1 if half == 2 else 0.25
        parts.append(tag("path", d=f"M{x:.1f} {_TOP - 6}V{bottom}", stroke=GREY, opacity=opacity))
        parts.append(text(f"{half / 2:g}", x, bottom + 16, "middle", opacity=MUTED))
    for row in rows:
        top, place = _TOP + pitch * networks.index(row["network"]), counts.index(row["threads"])
        if place == 0:
            parts.append(text(row["network"], _LEFT - 10, top + (pitch - _GAP) / 2 + 4, "end"))
        parts.extend(_bar(row, top + _BAR * place, unit, colours[row["threads"]]))
    return Picture(title, _WIDTH, bottom + 28, "\n".join(parts))


def _bar(row: Figures, y: float, unit: float, colour: str) -> Iterator[str]:
    least, most = (_LEFT + unit * extreme(row["ratios"]) for extreme in (min, max))
    width = unit * row["ratio"]
    yield tag("rect", x=_LEFT, y=y + 1, width=width, height=_BAR - 2, fill=colour, opacity=0.7)
    yield _line(f"M{least:.1f} {y + _BAR / 2}H{most:.1f}", 1)
    yield _line(f"M{_LEFT + unit * row['target']:.1f} {y}v{_BAR}", 3)
    yield text(f"{row['ratio']:.2f}", _WIDTH - 12, y + _BAR - 4, "end")


def _legend(colours: dict[int, str]) -> Iterator[str]:
    x = _LEFT
    for threads, colour in colours.items():
        yield tag("rect", x=x, y=33, width=12, height=12, fill=colour, opacity=0.7)
        yield text(counted(threads, "thread"), x + 18, 43)
        x += 104
    yield _line(f"M{x} 39h12", 1) + text("range", x + 18, 43)
    yield _line(f"M{x + 86} 32v14", 3) + text("target", x + 96, 43)


def _line(path: str, width: float) -> str:
    return tag("path", d=path, stroke="currentColor", stroke_width=width)
