"""Describes a graph to the view's scripts, as JSON.

A *scene* has a node for each card and group, the root first. Nodes refer to one another, and to
kernels, by position. Text in `markup` and `arrows` is escaped SVG, and all other text is plain.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphdsl.backends.interface import KernelInfo
from graphdsl.display.diagram import Card, operator_cards, type_text
from graphdsl.display.drawing import count_of, groups_to_open, lay_out
from graphdsl.display.figures import Figures
from graphdsl.display.folding import Group, Part, fold, label
from graphdsl.display.markup import colour_of, duration, plain, plain_lines, shorten
from graphdsl.display.pages import totals
from graphdsl.garbage import collecting_rarely
from graphdsl.graph.records import Declaration, Operator, Source
from graphdsl.ir.evaluation import Sizes
from graphdsl.ir.index import substitute
from graphdsl.ir.tensor import Tensor

Fact = tuple[str, str]

_LONGEST_VALUE = 400


@dataclass(frozen=True)
class Times:
    """Milliseconds, by the name of an operator and by that of a kernel."""

    operators: Mapping[str, float] = field(default_factory=dict)
    kernels: Mapping[str, float] = field(default_factory=dict)


class Scene:
    """A graph at some sizes, with any kernels and times, which `setting` describes."""

    @collecting_rarely()
    def __init__(
        self,
        declarations: Sequence[Declaration],
        outputs: Mapping[str, Tensor],
        sizes: Sizes,
        kernels: Sequence[KernelInfo],
        times: Times,
        setting: str,
    ) -> None:
        cards = operator_cards(declarations, outputs, sizes)
        self.root, self.kernels = fold(cards), kernels
        self.subtitle = "; ".join(filter(None, [totals(declarations), setting]))
        self._times, self._outputs = times, outputs
        self._at_sizes = functools.cache(lambda size: substitute(size, sizes))
        self._figures = Figures(declarations, outputs, cards, sizes)
        self._whole_time = sum(times.operators.values())
        self._names = {y: _named(x, name) for x in declarations for name, y in x.results.items()}
        self._numbers = {part: number for number, part in enumerate(_walk(self.root))}
        self._kernels_of: dict[str, list[int]] = defaultdict(list)
        for number, kernel in enumerate(kernels):
            for name in kernel.operators:
                self._kernels_of[name].append(number)

    @collecting_rarely()
    def to_json(self) -> str:
        nodes = [
            self._card(part) if isinstance(part, Card) else self._group(part)
            for part in self._numbers
        ]
        nodes[0] |= {"name": "The whole graph", "kind": plain(self.subtitle)}
        scene = {
            "nodes": nodes,
            "open": [self._numbers[x] for x in groups_to_open(self.root)],
            "kernels": [self._kernel(x) for x in self.kernels],
        }
        return json.dumps(scene, separators=(",", ":"), check_circular=False)

    def _card(self, card: Card) -> dict[str, Any]:
        node = self._node(card, card.name, card.kind, list(self._declared(card)))
        node["reads"] = [self._numbers[x] for x in card.reads]
        if card.kind == "operator" and (declaration := card.declaration):
            operator = declaration.subject
            assert isinstance(operator, Operator)
            node["kind"], node["location"] = operator.kind, plain(operator.location)
            node["path"] = plain(card.rows[0].path)
            node["code"] = plain_lines(declaration.source_line.expandtabs(4))
            node["kernels"] = self._kernels_of.get(card.name, [])
        return node

    def _group(self, group: Group) -> dict[str, Any]:
        operators = sum(x.kind == "operator" for x in group.cards)
        facts = [("Operators", f"{operators:,}")]
        name = ".".join(group.scope) if group.kind == "scope" else label(group)
        node = self._node(group, name, f"{group.kind} {count_of(group)}".strip(), facts)
        node["parts"] = [self._numbers[x] for x in group.parts]
        node["labels"] = [plain(label(x, group.scope)) for x in group.parts]
        node["isScope"] = group.kind == "scope" and bool(group.scope)
        if group.kind != "repeat":
            level = lay_out(group, tooltips=False)
            boxes = [
                {"x": x, "y": y, "width": box.width, "height": box.height, "markup": box.markup}
                | ({"node": self._numbers[box.part]} if box.part else {})
                for box, (x, y) in level.boxes
            ]
            size = {"width": level.width, "height": level.height}
            node["level"] = {**size, "boxes": boxes, "arrows": level.arrows}
        return node

    def _node(self, part: Part, name: str, kind: str, facts: list[Fact]) -> dict[str, Any]:
        if parameters := self._figures.parameters(part.cards):
            facts.append(("Parameters", f"{parameters:,}"))
        if flops := self._figures.flops_text(part.cards):
            assumed = self._figures.assumptions
            facts.append(("FLOPs", f"{flops} at {assumed}" if assumed else flops))
        operators, share = [x.name for x in part.cards if x.kind == "operator"], 0.0
        if self._whole_time and operators:
            spent = sum(self._times.operators.get(x, 0.0) for x in operators)
            share = spent / self._whole_time
            facts.append(("Time", f"{duration(spent)} ({share:.1%})"))
        shown = [[plain(key), plain(value)] for key, value in facts]
        return {"name": plain(name), "kind": kind, "facts": shown, "share": round(share, 4)}

    def _declared(self, card: Card) -> Iterator[Fact]:
        """Give the types and shapes of a card's operands and results, and then its attributes."""
        if card.kind == "output":
            yield "Shape", self._type(self._outputs[card.name])
            return
        assert card.declaration
        for key, x in card.declaration.passed:
            yield key, f"{self._type(x)} {self._names[x]}" if isinstance(x, Tensor) else str(x)
        for result in card.declaration.results.values():
            yield "Result" if card.kind == "operator" else "Shape", self._type(result)
        if isinstance(subject := card.declaration.subject, Operator):
            yield from ((x, shorten(str(y), _LONGEST_VALUE)) for x, y in subject.attributes.items())

    def _type(self, tensor: Tensor) -> str:
        shape = tuple(self._at_sizes(x) for x in tensor.shape)
        return type_text(tensor.dtype, shape)

    def _kernel(self, kernel: KernelInfo) -> dict[str, str]:
        spent = self._times.kernels.get(kernel.name)
        time = "" if spent is None else duration(spent)
        return {"name": kernel.name, "colour": colour_of(kernel.name), "time": time}


def _named(declaration: Declaration, result: str) -> str:
    """Return a result's name, or its value if it is a constant number, whose name says nothing."""
    source = declaration.subject
    if isinstance(source, Source) and source.array is not None and source.array.size == 1:
        return f"= {source.array.flat[0]!s}"
    return result


def _walk(part: Part) -> Iterator[Part]:
    yield part
    for inner in part.parts if isinstance(part, Group) else ():
        yield from _walk(inner)
