"""Turns a graph into cards, the boxes that `folding` groups and `drawing` draws."""

import functools
import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from graphdsl.display.control_flow import ControlFlow
from graphdsl.display.markup import TIMES, shorten
from graphdsl.graph.operator_graph import OperatorGraph
from graphdsl.graph.records import Declaration, Operator, Role, ScopePath, Source, name_prefix
from graphdsl.graph.states import update_name
from graphdsl.ir.evaluation import Sizes
from graphdsl.ir.index import Index, substitute
from graphdsl.ir.shapes import describe, estimate
from graphdsl.ir.tensor import DType, Tensor

_LONGEST_SIZE = 22
_QUANTIZED = re.compile("quantize|_integer$")

Result = tuple["Card", int]
"""A card, and the position of a tensor among those that it gives."""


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
    operands: Sequence[Result] = field(default=(), repr=False)
    """What it takes from other cards, in order."""
    scope: ScopePath = ()
    declaration: Declaration | None = field(default=None, repr=False)
    """That of an operator, or of the tensor that enters or leaves."""

    @functools.cached_property
    def reads(self) -> Sequence["Card"]:
        return list(dict.fromkeys(card for card, _ in self.operands))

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
            definers = filter(None, map(graph.definer_of, declaration.symbols))
            pending += (y for x in definers for y in x.results.values())
    return graph.in_order(found)


def operator_cards(
    declarations: Sequence[Declaration], outputs: Mapping[str, Tensor], fixed: Sizes | None = None
) -> list[Card]:
    """Return a card for each input, operator and output. Weights appear on their readers' cards."""
    writer, cards = CardWriter(declarations, outputs, fixed), []
    results: dict[Tensor, Result] = {}
    for declaration, scope in _beside_readers(declarations, writer.flow):
        subject = declaration.subject
        if isinstance(subject, Operator):
            sized = (next(iter(x.results.values())) for x in writer.flow.size_givers(declaration))
            reads = [results[x] for x in (*declaration.operands, *sized) if x in results]
            rows, structure = [writer.row(declaration)], writer.structure(declaration)
            cards.append(Card("operator", subject.name, rows, structure, reads, scope, declaration))
        elif subject.varies or len(declarations) == 1:
            tensor = declaration.results[subject.name]
            cards.append(writer.terminal(subject.role, subject.name, tensor))
        else:
            continue
        results |= {x: (cards[-1], place) for place, x in enumerate(declaration.results.values())}
    for name, tensor in outputs.items():
        reads = [results[tensor]] if tensor in results else []
        cards.append(writer.terminal("output", name, tensor, reads))
    return with_updates_early(cards)


def with_updates_early(cards: Sequence[Card]) -> list[Card]:
    """Move each update in a scope to just after what it reads, so that the scope ends as before."""
    places = {card: place for place, card in enumerate(cards)}
    for card in (x for x in cards if x.kind == "output" and x.scope and x.reads):
        places[card] = max(places[x] for x in card.reads)
    return sorted(cards, key=places.__getitem__)


def _beside_readers(
    declarations: Sequence[Declaration], flow: ControlFlow
) -> list[tuple[Declaration, ScopePath]]:
    """Return declarations in the order to draw them, each with the scope to draw it in.

    Exporters often cast or dequantize all the weights first, in no scope. So work that needs no
    input and has one reader moves to just before that reader, and with no scope takes the reader's.
    """
    varying: set[Tensor] = set()
    readers: dict[Tensor, set[Declaration]] = defaultdict(set)
    for x in declarations:
        is_input = isinstance(x.subject, Source) and x.subject.varies
        for operand in (operands := x.operands):
            readers[operand].add(x)
        if is_input or x.controls or not varying.isdisjoint(operands):
            varying.update(x.results.values())
    places = {x: place for place, x in enumerate(declarations)}
    scopes = {x: flow.scope_of(x) for x in declarations}
    for x in reversed(declarations):
        if varying.isdisjoint(results := x.results.values()):
            found = set[Declaration]().union(*(readers[result] for result in results))
            if len(found) == 1:
                (reader,) = found
                places[x], scopes[x] = places[reader], scopes[x] or scopes[reader]
    return [(x, scopes[x]) for x in sorted(declarations, key=places.__getitem__)]


class CardWriter:
    """Writes the text on cards, with the values of `fixed` in place of their symbols."""

    def __init__(
        self,
        declarations: Sequence[Declaration],
        outputs: Mapping[str, Tensor],
        fixed: Sizes | None,
    ) -> None:
        self._fixed, self.flow = fixed or {}, ControlFlow(declarations, outputs.values())
        self._used = {*outputs.values(), *(y for x in declarations for y in x.operands)}
        self._declaration_of = {y: x for x in declarations for y in x.results.values()}
        self._shapes: dict[Sequence[Index], str] = {}
        self._weights: dict[Tensor, str] = {}
        self._sources: dict[Tensor, Hashable] = {}
        self._state_scopes: dict[tuple[str, str], ScopePath] = {}
        for x in declarations:
            if isinstance(state := x.subject, Source) and state.role == "state":
                keys = ("state", state.name), ("output", update_name(state.name))
                self._state_scopes |= dict.fromkeys(keys, state.scope)
            if isinstance(x.subject, Source) and not x.subject.varies:
                self._sources |= dict.fromkeys(x.results.values(), _contents(x.subject))
            is_weight = isinstance(x.subject, Source) and x.subject.role == "weight"
            if is_weight or (
                x.operands and not x.controls and all(y in self._weights for y in x.operands)
            ):
                self._weights |= {tensor: name for name, tensor in x.results.items()}

    def terminal(
        self,
        role: Role | Literal["output"],
        name: str,
        tensor: Tensor,
        reads: Sequence[Result] = (),
    ) -> Card:
        """Return the card for a tensor that enters or leaves.

        A state is drawn as an input and its update as an output, but both lie in the state's scope.
        """
        kind = "input" if role == "state" else role
        detail = str(tensor.dtype) + " state" * (role == "state")
        row = Row(name, detail, self._shape(tensor.shape), f"{role} {name}")
        structure = role, tensor.dtype, tensor.shape
        scope = self._state_scopes.get((role, name), ())
        return Card(kind, name, [row], structure, reads, scope, self._declaration_of.get(tensor))

    def row(self, declaration: Declaration) -> Row:
        """Return an operator's line. Of several results, it has the first that is used."""
        subject, results = declaration.subject, list(declaration.results.values())
        assert isinstance(subject, Operator)
        result = next((x for x in results if x in self._used), results[0])
        weights = [x for x in declaration.operands if x in self._weights]
        own = _path(subject).removeprefix(name_prefix(subject.scope))
        path = name_prefix(self.flow.scope_of(declaration)) + own
        details = [] if subject.kind in path.rpartition(".")[2] else [subject.kind]
        if filters := [x for x in weights if len(x.shape) > 1]:
            largest = max(filters, key=lambda x: estimate(math.prod(x.shape)))
            details.append(f"[{self._shape(largest.shape)}]")
        types = dict.fromkeys(type_text(x.dtype, x.shape) for x in results)
        lines = [
            f"{subject} gives {', '.join(types)}",
            *(f"{self._weights[x]}: {self._shape(x.shape)}" for x in weights),
            *(shorten(f"{key} = {value}", 80) for key, value in subject.attributes.items()),
        ]
        is_size = subject.kind == "size_from"
        shape = str(declaration.defined_sizes[0]) if is_size else self._shape(result.shape)
        return Row(path, " ".join(details), shape, "\n".join(lines))

    def structure(self, declaration: Declaration) -> Hashable:
        """Return all that sets an operator apart, except for its wiring and its weights' values."""
        subject = declaration.subject
        assert isinstance(subject, Operator)
        # An imported file's quantized filters, biases and zero points are constants.
        sources = {} if _QUANTIZED.search(subject.kind) else self._sources
        operands = tuple(
            (parameter, (x.dtype, x.shape, sources.get(x)) if isinstance(x, Tensor) else x)
            for parameter, x in declaration.passed
        )
        results = tuple((x.dtype, x.shape) for x in declaration.results.values())
        return subject.kind, repr(subject.attributes), operands, results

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


def _contents(source: Source) -> Hashable:
    """Return what stands for a source's values: a constant's digest, or the same for any weight."""
    if source.array is None:
        return source.role
    return hashlib.sha256(source.array.tobytes()).digest()
