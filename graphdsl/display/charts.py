"""Draws the cost model's charts: time by kernel, and the roofline."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from graphdsl.display import markup
from graphdsl.display.markup import (
    GREY,
    MUTED,
    amount,
    colour_of,
    duration,
    shorten,
    tag,
    text,
    tooltip,
)
from graphdsl.display.markup import Picture as Picture

_WIDTH = 800
_MOST_BARS = 20
_LEFT, _RIGHT, _TOP, _BOTTOM = 104, _WIDTH - 24, 60, 380
"""The edges of the roofline's plot."""

Scale = Callable[[float], float]


@dataclass(frozen=True)
class Bar:
    """One kernel's figures."""

    label: str
    detail: str
    milliseconds: float
    flops: int
    bytes: int

    def __str__(self) -> str:
        figures = f"{duration(self.milliseconds)}, {amount(self.flops, 'FLOP')}"
        return f"{self.label}: {self.detail}\n{figures}, {amount(self.bytes, 'B')}"


def time_chart(bars: Sequence[Bar], title: str) -> Picture:
    """Draw a bar for each kernel's time, slowest first."""
    drawn, height = _bars(bars, top=34)
    return _titled(title, height, drawn)


def cost_page(bars: Sequence[Bar], title: str, summary: str) -> str:
    drawn, height = _bars(bars, top=4)
    rows = (
        [x.label, x.detail, duration(x.milliseconds), amount(x.flops, "FLOP"), amount(x.bytes, "B")]
        for x in bars
    )
    table = markup.table(["Kernel", "Operators", "Time", "Work", "Traffic"], rows, words=2)
    return markup.page(
        markup.heading(title, ""),
        markup.note(summary),
        markup.inline(Picture(title, _WIDTH, height, drawn)),
        markup.folded("Every kernel, in order", table),
    )


def roofline_chart(
    bars: Sequence[Bar], title: str, flops_per_second: float, bytes_per_second: float
) -> Picture:
    """Draw each kernel's speed against its FLOPs per byte, under the device's two peak rates."""
    points = {
        x: (x.flops / x.bytes, x.flops / x.milliseconds * 1000)
        for x in sorted(bars, key=lambda x: -x.milliseconds)
        if min(x.flops, x.bytes, x.milliseconds) > 0
    }
    ridge = flops_per_second / bytes_per_second
    across = _decades([ridge / 10, ridge * 10, *(x for x, _ in points.values())])
    lowest = across[0] * bytes_per_second
    up = _decades([lowest, flops_per_second * 1.2, *(y for _, y in points.values())])
    x_of, y_of = _scale(across, _LEFT, _RIGHT), _scale(up, _BOTTOM, _TOP)

    start, corner = (_LEFT, y_of(lowest)), (x_of(ridge), y_of(flops_per_second))
    slope = math.degrees(math.atan2(corner[1] - start[1], corner[0] - start[0]))
    roof = f"M{start[0]} {start[1]:.1f}L{corner[0]:.1f} {corner[1]:.1f}H{_RIGHT}"
    turned = f"translate({start[0]} {start[1]:.1f}) rotate({slope:.1f})"
    parts = [
        *_grid(across, up, x_of, y_of),
        tag("path", d=f"{roof}V{_BOTTOM}H{_LEFT}Z", fill=GREY, fill_opacity=0.08),
        tag("path", d=roof, fill="none", stroke="currentColor", stroke_width=1.5),
        text(f"memory: {amount(bytes_per_second, 'B/s')}", 16, -8, transform=turned),
        text(f"compute: {amount(flops_per_second, 'FLOP/s')}", _RIGHT - 4, corner[1] - 8, "end"),
        *_legend(list(points)),
    ]
    slowest = max((x.milliseconds for x in points), default=0)
    for bar, (x, y) in points.items():
        colour, radius = colour_of(bar.label), max(3, 11 * math.sqrt(bar.milliseconds / slowest))
        style = {"fill": colour, "stroke": colour}
        dot = {"cx": x_of(x), "cy": y_of(y), "r": radius, "fill_opacity": 0.45}
        parts.append(tag("circle", **dot, **style))
        parts.append(tooltip(str(bar), x_of(x) - radius, y_of(y) - radius, 2 * radius, 2 * radius))
    return _titled(title, _BOTTOM + 52, "".join(parts))


def _bars(bars: Sequence[Bar], top: int) -> tuple[str, int]:
    """Return the bars' SVG and its height. Beyond `_MOST_BARS`, the rest share one last line."""
    ranked = sorted(bars, key=lambda x: -x.milliseconds)
    shown, rest = ranked[:_MOST_BARS], ranked[_MOST_BARS:]
    whole = sum(x.milliseconds for x in bars) or 1
    names = 18 + max((markup.width_of(shorten(x.label, 20)) for x in shown), default=0)
    left, longest = 420, _WIDTH - 420 - 130
    parts, y = [], top
    for bar in shown:
        length = max(1, longest * bar.milliseconds / (shown[0].milliseconds or 1))
        detail = _first_names(bar.detail, int((left - names - 10) / markup.CHARACTER))
        row = [
            text(shorten(bar.label, 20), 8, y + 12),
            text(detail, names, y + 12, opacity=MUTED),
            tag("rect", x=left, y=y, width=length, height=16, rx=2, fill=colour_of(bar.label)),
            text(_share(bar.milliseconds, whole), left + length + 8, y + 12),
        ]
        parts += [*row, tooltip(str(bar), 0, y - 3, _WIDTH, 22)]
        y += 22
    if rest:
        others = _share(sum(x.milliseconds for x in rest), whole)
        parts.append(text(f"and {len(rest):,} more: {others}", 8, y + 12, opacity=MUTED))
        y += 22
    return "".join(parts), y + 4


def _first_names(names: str, most: int) -> str:
    """Shorten a list of names to `most` characters, as in "conv, relu +3"."""
    if len(names) <= most or ", " not in names:
        return shorten(names, most)
    kept = names[: most - 3].rpartition(", ")[0] or names.partition(", ")[0]
    return f"{shorten(kept, most - 4)} +{names.count(', ') - kept.count(', ')}"


def _grid(across: Sequence[float], up: Sequence[float], x_of: Scale, y_of: Scale) -> Iterator[str]:
    for value in across:
        yield tag("path", d=f"M{x_of(value):.1f} {_TOP}V{_BOTTOM}", stroke=GREY, opacity=0.3)
        yield text(f"{value:g}", x_of(value), _BOTTOM + 18, "middle", opacity=MUTED)
    for value in up:
        yield tag("path", d=f"M{_LEFT} {y_of(value):.1f}H{_RIGHT}", stroke=GREY, opacity=0.3)
        yield text(amount(value, "FLOP/s"), _LEFT - 8, y_of(value) + 4, "end", opacity=MUTED)
    yield text("FLOPs for each byte moved", (_LEFT + _RIGHT) / 2, _BOTTOM + 40, "middle")


def _legend(bars: Sequence[Bar]) -> Iterator[str]:
    x: float = _LEFT
    kinds = {colour_of(bar.label): shorten(bar.label.split("_")[0], 12) for bar in bars}
    for colour, kind in kinds.items():
        yield tag("circle", cx=x + 5, cy=_TOP - 18, r=5, fill=colour)
        yield text(kind, x + 15, _TOP - 14)
        x += 32 + markup.width_of(kind)
    yield text("a dot's area is its kernel's time", _RIGHT, _TOP - 14, "end", opacity=MUTED)


def _decades(values: Sequence[float]) -> list[float]:
    """Return the consecutive powers of ten that enclose some values."""
    low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    return [10.0**power for power in range(low, high + 1)]


def _scale(decades: Sequence[float], start: float, end: float) -> Scale:
    """Return the logarithmic map from values to the pixels between `start` and `end`."""
    step = (end - start) / (len(decades) - 1)
    return lambda value: start + step * math.log10(value / decades[0])


def _titled(title: str, height: float, body: str) -> Picture:
    """Put a title over a chart, widened to fit it, since the title says how times were taken."""
    width = max(_WIDTH, markup.width_of(title) + 16)
    return Picture(title, width, height, text(title, 8, 18, font_weight="bold") + body)


def _share(milliseconds: float, whole: float) -> str:
    return f"{duration(milliseconds)} ({milliseconds / whole:.0%})"
