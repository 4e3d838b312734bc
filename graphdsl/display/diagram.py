"""Turns a graph or a plan into cards, the boxes that `folding` groups and `drawing` draws."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from graphdsl.backends.interface import KernelInfo
from graphdsl.compiler.plan import Plan
from graphdsl.display.markup import TIMES, shorten
from graphdsl.graph.operator_graph import Network, OperatorGraph
from graphdsl.graph.records import Declaration, Operator, ScopePath, Source, name_prefix
from graphdsl.ir.evaluation import Sizes
from graphdsl.ir.index import Index, substitute
from graphdsl.ir.shapes import describe, estimate
from graphdsl.ir.tensor import DType, Tensor

_MOST_ROWS = 8
_LONGEST_SIZE = 22


@dataclass(frozen=True)
class Row:
    """One line of a card."""

    path: str
    """A name with all its scopes before it. A drawing leaves out those of the frames around it."""
    detail: str = ""
    shape: str = ""
    tooltip: str = ""


@dataclass(frozen=True, eq=False)
class Card:
    """A box for an operator, a kernel with its operators, or a tensor that enters or leaves."""

    kind: Literal["operator", "kernel", "input", "weight", "constant", "output"]
    name: str
    rows: Sequence[Row]
    structure: Hashable
    """Equal for two cards that do the same work, whatever their names and their weights' values."""
    reads: Sequence["Card"] = field(default=(), repr=False)
    scope: ScopePath = ()
    declaration: Declaration | None = field(default=None, repr=False)
    """That of an operator, or of the tensor that enters or leaves."""

    @property
    def cards(self) -> Sequence["Card"]:
        """Just this card, so that it can stand wherever a group of them can."""
        return (self,)


def ancestors(graph: OperatorGraph, tensors: Iterable[Tensor]) -> list[Declaration]:
    """Return the declarations that some tensors depend on, in the order that they were made.

    That includes any whose name has since been declared again.
    """
    found: set[Declaration] = set()
    pending = list(tensors)
    while pending:
        if (declaration := graph.declaration_of(pending.pop())) not in found:
            found.add(declaration)
            pending += declaration.operands
    return graph.in_order(found)


def operator_cards(
    declarations: Sequence[Declaration], outputs: Mapping[str, Tensor], fixed: Sizes | None = None
) -> list[Card]:
    """Return a card for each input, operator and output. Weights appear on their readers' cards."""
    writer, cards = _Writer(declarations, fixed), []
    card_of: dict[Tensor, Card] = {}
    for declaration, scope in _beside_readers(declarations):
        subject = declaration.subject
        if isinstance(subject, Operator):
            reads = _distinct(card_of[x] for x in declaration.operands if x in card_of)
            rows, structure = [writer.row(declaration)], _structure(declaration)
            cards.append(Card("operator", subject.name, rows, structure, reads, scope, declaration))
        elif subject.role == "input" or len(declarations) == 1:
            tensor = declaration.results[subject.name]
            cards.append(writer.terminal(subject.role, subject.name, tensor))
        else:
            continue
        card_of |= dict.fromkeys(declaration.results.values(), cards[-1])
    for name, tensor in outputs.items():
        reads = [card_of[tensor]] if tensor in card_of else []
        cards.append(writer.terminal("output", name, tensor, reads))
    return cards


def kernel_cards(
    network: Network, plan: Plan, kernels: Sequence[KernelInfo], fixed: Sizes
) -> list[Card]:
    """Return a card for each input, kernel and output, joined by the buffers between them.

    A kernel may span several scopes. It belongs to its anchor's, or else to its last operator's.
    """
    writer, cards = _Writer(network.declarations, fixed), []
    declared = {x.subject.name: x for x in network.declarations}
    order = {name: place for place, name in enumerate(declared)}
    writers: dict[Tensor, list[Card]] = defaultdict(list)
    for tensor, buffer in zip(network.graph.inputs, plan.inputs, strict=True):
        cards.append(writer.terminal("input", tensor.name, tensor))
        writers[buffer].append(cards[-1])
    for info, kernel in zip(kernels, plan.kernels, strict=True):
        names = sorted((x for x in info.operators if x in order), key=order.__getitem__)
        rows = [writer.row(declared[x]) for x in names] or [Row("a copy")]
        if len(hidden := rows[_MOST_ROWS - 2 : -1]) > 1:
            listed = "\n".join(x.path for x in hidden)
            rows[_MOST_ROWS - 2 : -1] = [Row("…", f"{len(hidden):,} more", "", listed)]
        reads = _distinct(card for buffer in kernel.reads for card in writers[buffer])
        structure = kernel.kind, tuple(_structure(declared[x]) for x in names)
        main = kernel.anchor if kernel.anchor in names else names[-1] if names else None
        scope = declared[main].subject.scope if main else reads[-1].scope if reads else ()
        cards.append(Card("kernel", info.name, rows, structure, reads, scope))
        for buffer in kernel.writes:
            writers[buffer].append(cards[-1])
    for (name, tensor), buffer in zip(network.outputs.items(), plan.outputs, strict=True):
        cards.append(writer.terminal("output", name, tensor, writers[buffer]))
    return cards


def _beside_readers(declarations: Sequence[Declaration]) -> list[tuple[Declaration, ScopePath]]:
    """Return declarations in the order to draw them, each with the scope to draw it in.

    Exporters often cast or dequantize all the weights first, in no scope. So work that needs no
    input and has one reader moves to just before that reader, and with no scope takes the reader's.
    """
    varying: set[Tensor] = set()
    readers: dict[Tensor, set[Declaration]] = defaultdict(set)
    for x in declarations:
        is_input = isinstance(x.subject, Source) and x.subject.role == "input"
        for operand in (operands := x.operands):
            readers[operand].add(x)
        if is_input or not varying.isdisjoint(operands):
            varying.update(x.results.values())
    places = {x: place for place, x in enumerate(declarations)}
    scopes = {x: x.subject.scope for x in declarations}
    for x in reversed(declarations):
        if varying.isdisjoint(results := x.results.values()):
            found = set[Declaration]().union(*(readers[result] for result in results))
            if len(found) == 1:
                (reader,) = found
                places[x], scopes[x] = places[reader], scopes[x] or scopes[reader]
    return [(x, scopes[x]) for x in sorted(declarations, key=places.__getitem__)]


class _Writer:
    """Writes the text on cards, with the values of `fixed` in place of their symbols."""

    def __init__(self, declarations: Sequence[Declaration], fixed: Sizes | None) -> None:
        self._fixed = fixed or {}
        self._declaration_of = {y: x for x in declarations for y in x.results.values()}
        self._shapes: dict[Sequence[Index], str] = {}
        self._weights: dict[Tensor, str] = {}
        for x in declarations:
            is_weight = isinstance(x.subject, Source) and x.subject.role == "weight"
            if is_weight or (x.operands and all(y in self._weights for y in x.operands)):
                self._weights |= {tensor: name for name, tensor in x.results.items()}

    def terminal(
        self,
        kind: Literal["input", "weight", "constant", "output"],
        name: str,
        tensor: Tensor,
        reads: Sequence[Card] = (),
    ) -> Card:
        row = Row(name, str(tensor.dtype), self._shape(tensor.shape), f"{kind} {name}")
        structure = kind, tensor.dtype, tensor.shape
        return Card(kind, name, [row], structure, reads, (), self._declaration_of.get(tensor))

    def row(self, declaration: Declaration) -> Row:
        subject, result = declaration.subject, next(iter(declaration.results.values()))
        assert isinstance(subject, Operator)
        weights = [x for x in declaration.operands if x in self._weights]
        path = _path(subject)
        details = [] if subject.kind in path.rpartition(".")[2] else [subject.kind]
        if filters := [x for x in weights if len(x.shape) > 1]:
            largest = max(filters, key=lambda x: estimate(math.prod(x.shape)))
            details.append(f"[{self._shape(largest.shape)}]")
        lines = [
            f"{subject} gives {type_text(result.dtype, result.shape)}",
            *(f"{self._weights[x]}: {self._shape(x.shape)}" for x in weights),
            *(shorten(f"{key} = {value}", 80) for key, value in subject.attributes.items()),
        ]
        return Row(path, " ".join(details), self._shape(result.shape), "\n".join(lines))

    def _shape(self, shape: Sequence[Index]) -> str:
        if shape not in self._shapes:
            sizes = (str(substitute(size, self._fixed)).replace(" ", "") for size in shape)
            # Part of a formula would read as another formula.
            written = (x if x.isidentifier() or x.isdigit() else f"({x})" for x in sizes)
            written = (x if len(x) <= _LONGEST_SIZE else "…" for x in written)
            self._shapes[shape] = TIMES.join(written) or "scalar"
        return self._shapes[shape]


@functools.lru_cache(maxsize=256)
def type_text(dtype: DType, shape: tuple[Index, ...]) -> str:
    """Return a tensor's type and shape in full, as in "float32[N, 3]"."""
    return f"{dtype}{describe(shape)}"


def _path(operator: Operator) -> str:
    """Put an operator's scopes before its name. An imported one lacks them, or has folders."""
    prefix = name_prefix(operator.scope)
    if operator.name.startswith(prefix) and not operator.name.startswith("/"):
        return operator.name
    return prefix + (operator.name.rpartition("/")[2] or operator.name)


def _structure(declaration: Declaration) -> Hashable:
    subject, tensors = declaration.subject, (*declaration.operands, *declaration.results.values())
    assert isinstance(subject, Operator)
    return subject.kind, repr(subject.attributes), *((x.dtype, x.shape) for x in tensors)


def _distinct(cards: Iterable[Card]) -> list[Card]:
    return list(dict.fromkeys(cards))
