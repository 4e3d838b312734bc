"""Lifts bounds checks out of a contraction's hooks, so that an interior tile makes none.

A condition that is linear in the row and the column holds all over a tile if it holds at one
corner. A block tests those corners once, and then runs a copy of its code in which the hooks'
parameter `is_interior` is the constant 1, and the conditions are gone.
"""

import functools
from collections.abc import Mapping

from graphdsl.backends.cuda.codegen.hooks import Hooks
from graphdsl.backends.cuda.codegen.printer import Waived
from graphdsl.compiler.plan import tile_counts
from graphdsl.ir.index import Index, Symbolic, Variable, split_terms, total
from graphdsl.ir.primitives import TiledContract
from graphdsl.ir.scalar import Guard, Scalar
from graphdsl.ir.shapes import Conditions, unproven

IS_INTERIOR = Variable("is_interior", 2)


class Interior:
    """Collects the conditions that make a tile interior.

    `reaches` has the row and then the column. For each, it gives the distance from one tile to the
    next and the number of values in a tile. `part`, if given, takes all its values in every tile.
    """

    def __init__(
        self,
        contract: TiledContract,
        outer: Variable,
        reaches: Mapping[Variable, tuple[int, int]],
        part: Variable | None = None,
    ) -> None:
        self._outer, self._part = outer, part
        self._tile = tuple(map(Variable, ("down", "across"), tile_counts(contract)))
        self._ends: dict[Symbolic, tuple[Index, Index]] = {
            axis: (tile.index * step, tile.index * step + length - 1)
            for tile, (axis, (step, length)) in zip(self._tile, reaches.items(), strict=True)
        }
        self._corners: list[Index] = []

    def lift(self, conditions: Conditions) -> Conditions:
        """Return the conditions, changed so that the linear ones hold wherever `is_interior`."""
        return tuple(map(self._lifted, conditions))

    def lift_guards(self, value: Scalar) -> Scalar:
        @functools.cache
        def visit(node: Scalar) -> Scalar:
            indices = self.lift(node.indices) if isinstance(node, Guard) else node.indices
            return node.rebuild([visit(x) for x in node.operands], indices)

        return visit(value)

    def add_test(self, hooks: Hooks, name: str) -> None:
        """Add the hook that says whether a tile meets every condition that has been lifted."""
        hooks.predicate(name, unproven(self._corners), self._outer, *self._tile)

    def _lifted(self, condition: Index) -> Index:
        terms, constant = split_terms(condition)
        least: list[Index] = [constant]
        for term, scale in terms.items():
            if term in self._ends:
                least.append(self._ends[term][scale < 0] * scale)
            elif term.variables <= {self._outer}:
                least.append(term * scale)
            elif term.variables == {self._part} and not term.symbols:
                least.append(int(term.high if scale < 0 else term.low) * scale)
            else:
                return condition
        if self._ends.keys().isdisjoint(terms):
            return condition
        self._corners.append(total(least))
        return Waived(IS_INTERIOR, condition)
