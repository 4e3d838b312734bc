"""Counts the parameters and the FLOPs of cards, and words them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from graphdsl.compiler.costs import by_primitive, declared_flops
from graphdsl.display.control_flow import ControlFlow
from graphdsl.display.diagram import Card
from graphdsl.display.markup import amount
from graphdsl.graph.records import Declaration, Source
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.index import (
    Index,
    Symbol,
    expand,
    factors,
    product,
    split_terms,
    substitute,
    total,
)
from graphdsl.ir.primitives import Graph
from graphdsl.ir.shapes import symbols_in
from graphdsl.ir.tensor import Tensor

_MOST_TERMS = 3


class Figures:
    """The parameters and FLOPs of the cards that `operator_cards` made from some declarations.

    A weight is counted once, for the first card that reads it. FLOPs are the cost model's, and are
    a formula in any symbols that `sizes` leaves open.
    """

    def __init__(
        self,
        declarations: Sequence[Declaration],
        outputs: Mapping[str, Tensor],
        cards: Sequence[Card],
        sizes: Sizes,
    ) -> None:
        inputs = tuple(
            x.buffer for role in ("input", "state") for x, _ in _sources(declarations, role)
        )
        flow = ControlFlow(declarations, outputs.values())
        self.counted = " and ".join(flow.assumptions)
        """What the FLOPs include of branches and loops, or ""."""
        inputs += tuple(y for x in flow.owners.values() for y in x.results.values())
        graph = Graph(inputs, (), tuple(y for x in declarations for y in x.primitives), ())
        flops = by_primitive(graph, declared_flops)
        self._flops = {
            card: substitute(flow.rounds(card.declaration) * total(counts), sizes)
            for card in cards
            if card.kind == "operator"
            and card.declaration
            and (counts := [flops[x] for x in card.declaration.primitives if flops.get(x, 0) != 0])
        }
        uncounted = {tensor for _, tensor in _sources(declarations, "weight")}
        self._parameters: Counter[Card] = Counter()
        for card in cards:
            used = card.declaration
            for tensor in (*used.operands, *used.results.values()) if used else ():
                if tensor in uncounted:
                    uncounted.remove(tensor)
                    self._parameters[card] += evaluate(product(tensor.shape), {})
        self._assumed = {x: x.likely for x in sorted(_awkward(self.flops(cards)), key=str)}

    def parameters(self, cards: Iterable[Card]) -> int:
        return sum(self._parameters[x] for x in cards)

    def flops(self, cards: Iterable[Card]) -> Index:
        counts = [self._flops[x] for x in cards if x in self._flops]
        return total(counts) if counts else 0

    def flops_text(self, cards: Iterable[Card]) -> str:
        """Word the FLOPs as a number or a short polynomial, such as "8.18 G·N", or "" for none."""
        if (flops := self.flops(cards)) == 0:
            return ""
        terms, constant = split_terms(expand(substitute(flops, {**self._assumed})))
        monomials = [(Counter(map(str, factors(term))), scale) for term, scale in terms.items()]
        monomials.sort(key=lambda x: (-x[0].total(), sorted(x[0].items())))
        written = ""
        for powers, scale in [*monomials, *[(Counter[str](), constant)] * bool(constant)]:
            names = (x if power == 1 else f"{x}^{power}" for x, power in sorted(powers.items()))
            written += " - " if scale < 0 else " + "
            written += "·".join([amount(abs(scale), "").rstrip(), *names])
        return written.removeprefix(" + ").lstrip()

    @property
    def assumptions(self) -> str:
        """The values that `flops_text` takes for symbols, such as "H = 128, W = 128", or ""."""
        return ", ".join(f"{symbol} = {value}" for symbol, value in self._assumed.items())


def _awkward(flops: Index) -> frozenset[Symbol]:
    """Return the symbols that keep a formula from being a short polynomial."""
    terms, _ = split_terms(expand(flops))
    rounded = symbols_in(x for term in terms for x in factors(term) if not isinstance(x, Symbol))
    terms, _ = split_terms(expand(substitute(flops, {x: x.likely for x in rounded})))
    return rounded if len(terms) <= _MOST_TERMS else symbols_in([flops])


def _sources(declarations: Sequence[Declaration], role: str) -> list[tuple[Source, Tensor]]:
    return [
        (x.subject, x.results[x.subject.name])
        for x in declarations
        if isinstance(x.subject, Source) and x.subject.role == role
    ]
