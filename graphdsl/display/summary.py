"""`builder.summary()`: a table of shapes, parameters and FLOPs by scope."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from graphdsl.display import markup
from graphdsl.display.diagram import Card, operator_cards
from graphdsl.display.drawing import count_of
from graphdsl.display.figures import Figures
from graphdsl.display.folding import Group, Part, fold, label
from graphdsl.errors import ArgumentError, ShapeError
from graphdsl.graph.arguments import as_integer
from graphdsl.graph.records import Declaration, ScopePath, Source
from graphdsl.ir.evaluation import Sizes
from graphdsl.ir.index import Index, Symbol, high, substitute
from graphdsl.ir.shapes import symbols_in
from graphdsl.ir.tensor import Tensor

_COLUMNS = "Name", "", "Shape", "Parameters", "FLOPs"
_WORDS = 3
"""The columns before this one are aligned left."""


@dataclass(frozen=True, repr=False)
class Summary:
    """A graph's totals. It prints as a table by scope, and is one in a notebook."""

    parameters: int
    """The elements of all its weights."""
    flops: Index
    """Twice the multiply-adds of a run: a number, or a formula in the symbols with no value."""
    _rows: Sequence[Sequence[str]] = field(compare=False)
    _note: str = field(compare=False)

    def __repr__(self) -> str:
        rows = [[markup.plain(cell) for cell in row] for row in (_COLUMNS, *self._rows)]
        widths = [max(map(markup.columns_of, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(_padded(row, widths)).rstrip() for row in rows]
        rule = "-" * (sum(widths) + 2 * len(widths) - 2)
        return "\n".join([lines[0], rule, *lines[1:-1], rule, lines[-1], self._note]).rstrip()

    def _repr_html_(self) -> str:
        table = markup.table(_COLUMNS, self._rows[:-1], _WORDS, totals=self._rows[-1])
        return markup.page(table, markup.note(self._note) if self._note else "")


def summarize(
    declarations: Sequence[Declaration],
    outputs: Mapping[str, Tensor],
    depth: int,
    given: Mapping[str, object],
) -> Summary:
    """Return the summary of some declarations, to `depth` levels and with symbols as `given`."""
    sizes = _checked(given, declarations)
    cards = operator_cards(declarations, outputs, sizes)
    figures, root = Figures(declarations, outputs, cards, sizes), fold(cards, only_scopes=True)
    # A scope round the whole network says nothing of it, so it is not one of the levels.
    body = [x for x in root.parts if x.kind not in ("input", "output")]
    depth += len(body) == 1 and body[0].kind == "scope"

    def counts(cards: Sequence[Card]) -> list[str]:
        parameters = figures.parameters(cards)
        return [f"{parameters:,}" if parameters else "", figures.flops_text(cards)]

    def rows(copies: Sequence[Part], outer: ScopePath, level: int) -> Iterator[list[str]]:
        """Give one line for a part's `copies` in all a repeat's blocks, and then its parts'."""
        part, cards = copies[0], [card for x in copies for card in x.cards]
        shape = part.cards[-1].rows[-1].shape
        yield ["  " * level + label(part, outer), _kind(part), shape, *counts(cards)]
        if isinstance(part, Group) and level + 1 < depth:
            blocks = [block for x in copies if isinstance(x, Group) for block in x.blocks]
            for inner in zip(*(block.parts for block in blocks), strict=True):
                yield from rows(inner, blocks[0].scope, level + 1)

    table = [row for part in root.parts for row in rows([part], (), 0)]
    operators = markup.counted(sum(x.kind == "operator" for x in cards), "operator")
    table.append(["Total", operators, "", *(x or "0" for x in counts(cards))])
    assumed = figures.assumptions
    note = assumed and f"FLOPs are for {assumed}. To choose: summary({assumed.replace(' = ', '=')})"
    if figures.counted and figures.flops(cards) != 0:
        note = f"FLOPs are for {figures.counted}.\n{note}".rstrip()
    return Summary(figures.parameters(cards), figures.flops(cards), table, note)


def _checked(given: Mapping[str, object], declarations: Sequence[Declaration]) -> Sizes:
    """Return the sizes by symbol, unless one is unknown or they break an operator's condition."""
    shapes = (size for x in declarations for y in x.results.values() for size in y.shape)
    known = sorted(symbol.name for symbol in symbols_in(shapes))
    if unknown := [name for name in given if name not in known]:
        raise ArgumentError(f"the graph's symbols are {known}, and not {unknown}")
    sizes: Sizes = {Symbol(name): as_integer(value, name, 0) for name, value in given.items()}
    for requirement in (x for each in declarations for x in each.requirements if sizes):
        if any(high(substitute(x, sizes)) < 0 for x in requirement.conditions):
            values = ", ".join(f"{symbol} = {value}" for symbol, value in sizes.items())
            raise ShapeError(f"with {values}, {requirement.message}")
    return sizes


def _kind(part: Part) -> str:
    if isinstance(part, Group):
        return count_of(part)
    if part.kind == "input" and part.declaration and isinstance(part.declaration.subject, Source):
        return part.declaration.subject.role
    return part.kind if part.kind != "operator" else part.rows[0].detail.partition("[")[0].strip()


def _padded(row: Sequence[str], widths: Sequence[int]) -> Iterator[str]:
    for place, (cell, width) in enumerate(zip(row, widths, strict=True)):
        space = " " * (width - markup.columns_of(cell))
        yield cell + space if place < _WORDS else space + cell
