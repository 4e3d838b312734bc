"""Builds the HTML and SVG of every display. All text from a graph passes through `escape`.

HTML takes the theme of the page that it is in. A picture is an SVG document of its own, with a
light and a dark theme, whose fills are translucent mid-tones that suit both.
"""

import base64
import functools
import html
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from graphdsl.errors import ArgumentError
from graphdsl.files import Format, as_path, saving

SVG = Format("an SVG picture", lambda file: ElementTree.parse(file).getroot().tag.endswith("svg"))

BLUE, ORANGE, GREEN, PURPLE, GREY = "#3b82e6", "#d9730d", "#1f9d63", "#a066e0", "#808891"
_ROSE = "#db5a8c"
TEAL = "#1a9ba8"
MUTED = 0.68
"""The opacity of text that matters less."""
FONT = "ui-monospace, Menlo, Consolas, 'DejaVu Sans Mono', monospace"
CHARACTER = 7.3
"""The width of a character of `FONT` at 12 pixels."""
TIMES = "\N{MULTIPLICATION SIGN}"

_TALLEST = 720
_TOOLTIP = re.compile("<path[^>]*><title>[^<]*</title></path>")
_SIDES = "left", "top", "width", "height"
_NUMBER = re.compile(r"-?\d+")
_OWN_THEME = (
    "<style>svg:root{color:#1f2328;background:#fff}"
    "@media(prefers-color-scheme:dark){svg:root{color:#e6edf3;background:#111}}</style>"
)


@dataclass(frozen=True, repr=False)
class Picture:
    """A drawing that shows itself in Jupyter."""

    title: str
    width: float
    height: float
    _body: str

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write an .svg file. A file of another format is replaced only with `overwrite`."""
        from graphdsl.graph.arguments import as_bool  # It imports NumPy, which --help must not.

        target = as_path(path, "the picture's file")
        if target.suffix.lower() != ".svg":
            raise ArgumentError(f"a picture is saved as SVG: end {str(target)!r} with .svg")
        with saving(target, SVG, overwrite=as_bool(overwrite, "overwrite")) as file:
            file.write(f"{self._repr_svg_()}\n".encode())

    def __repr__(self) -> str:
        return f"<Picture {self.title!r}>"

    def _repr_svg_(self) -> str:
        width, height = round(self.width), round(self.height)
        return tag(
            "svg", _OWN_THEME, self._body, xmlns="http://www.w3.org/2000/svg",
            width=width, height=height, viewBox=f"0 0 {width} {height}", font_family=FONT,
            font_size=12, fill="currentColor", role="img", aria_label=self.title,
        )  # fmt: skip

    def _repr_html_(self) -> str:
        return page(inline(self))


def plain(value: object) -> str:
    """Return a value as one line, with escapes in place of a terminal's control characters."""
    if (words := str(value)).isprintable():
        return words
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in words)


def plain_lines(value: object) -> str:
    return "\n".join(map(plain, str(value).split("\n")))


def escape(words: str) -> str:
    """Escape text for HTML or SVG. XML cannot hold control characters, so they become `\\x1b`."""
    return html.escape(words if words.isprintable() else plain_lines(words))


def tag(name: str, /, *children: str, **attributes: str | float | None) -> str:
    """Return an element. `children` are markup already, and `font_size=` gives `font-size=`."""
    written = "".join(
        [
            f' {key.replace("_", "-")}="{escape(x) if isinstance(x, str) else round(x, 2)}"'
            for key, x in attributes.items()
            if x is not None
        ]
    )
    if name == "img":  # HTML allows it no closing tag.
        return f"<{name}{written}/>"
    return f"<{name}{written}>{''.join(children)}</{name}>"


@functools.lru_cache(maxsize=1024, typed=True)  # A large graph repeats its shapes and details.
def text(
    words: str, x: float, y: float, anchor: str | None = None, **style: str | float | None
) -> str:
    return words and tag("text", escape(words), x=x, y=y, text_anchor=anchor, **style)


def tooltip(words: str, x: float, y: float, width: float, height: float) -> str:
    """Return an invisible rectangle that shows some words when the pointer rests on it."""
    outline = f"M{x:.0f} {y:.0f}h{width:.0f}v{height:.0f}H{x:.0f}Z"
    return words and tag("path", tag("title", escape(words)), d=outline, opacity=0)


def columns_of(words: str) -> int:
    """Return the columns that a line of text takes in a fixed-width font, once it is escaped."""
    if (shown := plain(words)).isascii():
        return len(shown)
    return len(shown) + sum(unicodedata.east_asian_width(x) in "WF" for x in shown if x > "\u10ff")


def width_of(words: str) -> float:
    return CHARACTER * columns_of(words)


def shorten(words: str, most: int) -> str:
    """Cut the middle out of text longer than `most`, since long names differ at their ends."""
    if len(words) <= most:
        return words
    return f"{words[: most // 2]}…{words[len(words) - (most - 1) // 2 :]}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def amount(value: float, unit: str) -> str:
    """Format a value with an SI prefix: `amount(1500, "B")` is "1.5 kB"."""
    for prefix in ("", "k", "M", "G", "T"):
        if value < 999.5 or prefix == "T":
            break
        value /= 1000
    return f"{value:.3g} {prefix}{unit}"


def duration(milliseconds: float) -> str:
    if milliseconds < 0.9995:
        return f"{milliseconds * 1000:.3g} µs"
    return f"{milliseconds:.3g} ms" if milliseconds < 999.5 else f"{milliseconds / 1000:.3g} s"


def page(*parts: str) -> str:
    """Wrap a cell's output. Its class keeps MathJax from reading dollars in names as formulas."""
    return tag("div", *parts, **{"class": "graphdsl tex2jax_ignore mathjax_ignore"})


def heading(title: str, summary: str) -> str:
    rest = tag("span", escape(summary), style=f"opacity:{MUTED};margin-left:.8em")
    return tag("div", tag("b", escape(title)), " ", rest, style="margin:4px 0 6px")


def note(words: str) -> str:
    return tag("div", escape(words), style=f"opacity:{MUTED};margin:4px 0;white-space:pre-line")


def scrolling(content: str) -> str:
    return tag("div", content, style=f"max-height:{_TALLEST}px;overflow:auto")


def inline(picture: Picture) -> str:
    """Embed a picture in HTML. It shrinks to fit the page, but scrolls before it is illegible.

    A page that does not trust its notebook strips SVG's tags and leaves their words, so the SVG is
    the URL of an image. An image has no tooltips, so empty elements that do are laid over it.
    """
    source, width = picture._repr_svg_(), round(picture.width)
    data = base64.b64encode(_TOOLTIP.sub("", source).encode()).decode()
    url = f"data:image/svg+xml;base64,{data}"
    style = "display:block;width:100%;height:auto;margin:0"
    parts = [tag("img", src=url, alt=picture.title, width=width, style=style)]
    for words, box in _tooltips(ElementTree.fromstring(source), 0, 0):
        sides = zip(_SIDES, box, (width, picture.height) * 2, strict=True)
        place = "".join(f";{side}:{x / whole:.1%}" for side, x, whole in sides)
        parts.append(tag("span", title=words, style=f"position:absolute{place}"))
    style = f"position:relative;max-width:{width}px;min-width:{width * 0.75:.0f}px"
    return tag("div", tag("div", *parts, style=style), style="overflow-x:auto")


def _tooltips(group: ElementTree.Element, x: float, y: float) -> Iterator[tuple[str, list[float]]]:
    """Give the words of each `tooltip` under an element, with its left, top, width and height."""
    for element in group:
        if (title := element.find("{*}title")) is not None:
            left, top, width, height = map(float, _NUMBER.findall(element.attrib["d"])[:4])
            yield title.text or "", [x + left, y + top, width, height]
        elif len(element):
            across, down = map(float, _NUMBER.findall(element.get("transform", "0 0")))
            yield from _tooltips(element, x + across, y + down)


def folded(label: str, content: str) -> str:
    summary = tag("summary", escape(label), style="cursor:pointer;margin:6px 0;display:list-item")
    return tag("details", summary, content)


def table(
    columns: Sequence[str], rows: Iterable[Sequence[str]], words: int, totals: Sequence[str] = ()
) -> str:
    """Return an HTML table, whose first `words` columns are aligned left and the others right."""

    def cell(name: str, place: int, value: str) -> str:
        indent = "&#160;" * 2 * (len(value) - len(value.lstrip(" ")))
        style = f"text-align:{'left' if place < words else 'right'}"
        return tag(name, indent, escape(value.lstrip(" ")), style=style)

    def line(name: str, values: Sequence[str]) -> str:
        return tag("tr", *(cell(name, place, value) for place, value in enumerate(values)))

    head = tag("thead", line("th", columns))
    body = tag("tbody", *(line("td", x) for x in rows), line("th", totals) if totals else "")
    return scrolling(tag("table", head, body, style="margin-left:0;table-layout:auto"))


def colour_of(kernel: str) -> str:
    """Return the colour for a kernel's name, by its kind, which is the same in every display."""
    colours = {"contract": BLUE, "attention": _ROSE, "reduce": ORANGE, "map": GREEN}
    return colours.get(kernel.rpartition(".")[2].split("_")[0], PURPLE)
