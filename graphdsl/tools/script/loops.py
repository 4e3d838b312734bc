"""Recognises the loops that `dml.scan` and `dml.while_loop` can declare."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from graphdsl.graph.operator_graph import Network
from graphdsl.graph.records import Declaration, Operator, Source
from graphdsl.ir.control import Repeat
from graphdsl.ir.tensor import Tensor
from graphdsl.tools.script.names import is_automatic


@dataclass(frozen=True)
class Scan:
    takes: list[Declaration]
    """The operators that take each round's slices from `xs`, which the script leaves to `scan`."""

    @property
    def xs(self) -> list[Tensor]:
        return [x.operands[0] for x in self.takes]


@dataclass(frozen=True)
class While:
    """A loop whose two conditions are one function, of the first values and of the next."""

    first: set[Declaration] = field(default_factory=set)
    later: set[Declaration] = field(default_factory=set)
    parameters: dict[Tensor, int] = field(default_factory=dict)
    """The next values that `later` reads, each with its place among those that are carried."""


def recognise_loops(network: Network) -> Mapping[Repeat, Scan | While]:
    """Return the form of each loop that has one. The others need `dml.loop`."""
    ends = [(x, y) for x in network.declarations for y in x.controls if isinstance(y, Repeat)]
    recogniser = _Recogniser(network) if ends else None
    forms = {loop: recogniser and recogniser.form(end, loop) for end, loop in ends}
    return {loop: form for loop, form in forms.items() if form}


class _Recogniser:
    def __init__(self, network: Network) -> None:
        self._declarations, self._results = network.declarations, set(network.results.values())
        self._places = {x: place for place, x in enumerate(network.declarations)}
        self._makers = {y: x for x in network.declarations for y in x.results.values()}
        self._readers = defaultdict[Tensor, set[Declaration]](set)
        for x in network.declarations:
            for operand in x.operands:
                self._readers[operand].add(x)

    def form(self, end: Declaration, loop: Repeat) -> Scan | While | None:
        index = loop.entry.outputs[0]
        if index in (*loop.following, *loop.rows):
            return None
        readers = sorted(self._readers[index] - {end}, key=self._places.__getitem__)
        if not loop.conditions:
            return self._scan(end, loop, readers)
        return None if readers or loop.rows or loop.count is not None else self._while(end, loop)

    def _scan(self, end: Declaration, loop: Repeat, readers: list[Declaration]) -> Scan | None:
        start = self._makers[loop.entry.outputs[0]]
        inside: set[object] = {*start.results.values(), *start.defined_sizes}
        for x in self._declarations[self._places[start] : self._places[end]]:
            if not inside.isdisjoint([*x.operands, *x.symbols]):
                inside.update(x.results.values(), x.defined_sizes)

        def is_slice(x: Declaration) -> bool:
            operator, whole = x.subject, x.operands[0]
            return (
                isinstance(operator, Operator)
                and (operator.kind, operator.attributes) == _SLICING
                and is_automatic(operator.name)
                and whole not in inside
                and whole.shape[:1] == (loop.count,)
            )

        return Scan(readers) if all(map(is_slice, readers)) else None

    def _while(self, end: Declaration, loop: Repeat) -> While | None:
        carried = list(zip(loop.entry.initial, loop.following, strict=True))
        form, partners, pending = While(), dict[Tensor, Tensor](), [loop.conditions]
        while pending:
            a, b = pending.pop()
            if b in partners:
                if partners[b] is not a:
                    return None
                continue
            partners[b], first, later = a, self._makers.get(a), self._makers.get(b)
            if not first or not later:
                return None
            if (a, b) in carried and isinstance(later.subject, Operator):
                form.parameters[b] = carried.index((a, b))
            elif a is not b and not _are_equal_constants(first.subject, later.subject):
                if _outline(first, a) != _outline(later, b) or not _is_plain(first, later):
                    return None
                form.first.add(first)
                form.later.add(later)
                pending += zip(first.operands, later.operands, strict=True)
        # The function replaces both copies, so nothing else may read them.
        kept = {*self._results, *loop.following}
        for side in (form.first, form.later):
            for result in (y for x in side for y in x.results.values()):
                if result in kept or not self._readers[result] <= {*side, end}:
                    return None
        return form


_SLICING = "take", {"axis": 0, "out_of_range": "clamp"}


def _outline(declaration: Declaration, result: Tensor) -> object:
    """Return all that a script says of an operator's result, but for its operands' names."""
    operator = declaration.subject
    passed = [(key, x.dtype if isinstance(x, Tensor) else x) for key, x in declaration.passed]
    place = list(declaration.results.values()).index(result)
    return isinstance(operator, Operator) and (operator.kind, operator.attributes, passed, place)


def _is_plain(*declarations: Declaration) -> bool:
    """Whether these are operators that a function which is called twice may declare."""
    return all(
        isinstance(x.subject, Operator) and is_automatic(x.subject.name) and not x.controls
        for x in declarations
    )


def _are_equal_constants(a: Source | Operator, b: Source | Operator) -> bool:
    arrays = [x.array for x in (a, b) if isinstance(x, Source) and x.role == "constant"]
    contents = {(x.dtype, np.shape(x), x.tobytes()) for x in arrays if x is not None}
    return len(arrays) == 2 and len(contents) == 1
