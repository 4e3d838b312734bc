"""Writes the HTML that Jupyter shows for an expression, a builder and a model."""

import math
from collections.abc import Mapping, Sequence

from graphdsl.display.diagram import Card, ancestors, operator_cards
from graphdsl.display.drawing import draw
from graphdsl.display.folding import Group, fold
from graphdsl.display.markup import counted, heading, inline, note, page, table
from graphdsl.graph.operator_graph import Network, OperatorGraph
from graphdsl.graph.records import Declaration, Operator, Source
from graphdsl.ir.shapes import describe, estimate
from graphdsl.ir.tensor import Tensor

INSTALL = 'run in graphdsl\'s source folder: pip install ".[notebook]"'

_MOST_ANCESTORS = 12


def expression_page(graph: OperatorGraph, tensor: Tensor) -> str:
    """Draw the last few operators that lead to a tensor, with none folded away."""
    cards = operator_cards(ancestors(graph, [tensor]), {})
    name, earlier = graph.name_of(tensor), len(cards) - _MOST_ANCESTORS
    return page(
        heading(name, f"{tensor.dtype}{describe(tensor.shape)}"),
        note(f"Not drawn: {counted(earlier, 'earlier step')}.") if earlier > 0 else "",
        _graph(Group("run", (), cards[-_MOST_ANCESTORS:]), f"What leads to {name}"),
    )


def builder_page(graph: OperatorGraph, outputs: Mapping[str, Tensor]) -> str:
    declarations = shown_declarations(graph, outputs)
    cards = operator_cards(declarations, outputs)
    replaced = [x.subject.name for x in declarations if not _is_current(graph, x)]
    return page(
        heading("GraphBuilder", totals(declarations)),
        *(note(f"{x!r} has been declared again: rerun what follows it.") for x in replaced[:1]),
        _graph(fold(cards), "The graph's operators", "builder") if cards else "",
    )


def model_page(network: Network, count: int, cards: Sequence[Card], setting: str) -> str:
    return page(
        heading(
            f"Model of {counted(count, 'kernel')}", f"{totals(network.declarations)}; {setting}"
        ),
        _graph(fold(cards), "The model's kernels", "model"),
    )


def shown_declarations(graph: OperatorGraph, outputs: Mapping[str, Tensor]) -> list[Declaration]:
    """Return what the outputs depend on or, if none is marked yet, all that could be built."""
    return ancestors(graph, outputs.values()) if outputs else _buildable(graph)


def totals(declarations: Sequence[Declaration]) -> str:
    """Return a line such as "3 operators, 432 parameters"."""
    subjects = [x.subject for x in declarations]
    operators = sum(isinstance(x, Operator) for x in subjects)
    weights = (x for x in subjects if isinstance(x, Source) and x.role == "weight")
    parameters = sum(estimate(math.prod(x.desc.sizes)) for x in weights)
    return f"{counted(operators, 'operator')}, {counted(parameters, 'parameter')}"


def _graph(root: Group, title: str, subject: str = "") -> str:
    try:
        picture = draw(root, title)
    except ImportError:
        rows = (
            [card.name if card.kind == "kernel" else "", x.path, x.detail, x.shape]
            for card in root.cards
            for x in card.rows
        )
        listed = table(["Kernel", "Name", "", "Shape"], rows, words=4)
        return listed + note(f"To see this as a graph, {INSTALL}")
    is_folded = any(isinstance(x, Group) for x in root.parts)
    return inline(picture) + note(f"dml.view({subject}) opens and closes groups.") * is_folded


def _buildable(graph: OperatorGraph) -> list[Declaration]:
    """Return the declarations that depend on nothing that has been declared again.

    Running a notebook's cell twice leaves behind operators that read its old inputs and weights.
    """
    names = [x.name for role in ("input", "state") for x in graph.sources(role)]
    names += [x.name for x in graph.operators()]
    buildable: dict[Declaration, None] = {}
    for declaration in ancestors(graph, filter(None, map(graph.find, names))):
        definers = (x for x in map(graph.definer_of, declaration.symbols) if x is not declaration)
        operands = [*map(graph.declaration_of, declaration.operands), *filter(None, definers)]
        if _is_current(graph, declaration) and all(x in buildable for x in operands):
            buildable[declaration] = None
    return list(buildable)


def _is_current(graph: OperatorGraph, declaration: Declaration) -> bool:
    return all(graph.find(name) is tensor for name, tensor in declaration.results.items())
