"""Checks the conditions on a run's sizes, before anything is allocated for them."""

from graphdsl.errors import ShapeError
from graphdsl.graph.schedule import Check
from graphdsl.ir.evaluation import Formulas, Sizes, Solution, evaluate
from graphdsl.ir.index import Index, maximum, symbols
from graphdsl.ir.shapes import describe, symbols_in, volume


class SizeChecks:
    """A `Check`, compiled. `excess` says what is wrong with a tensor of over `most` elements."""

    def __init__(self, check: Check, most: int, excess: str) -> None:
        self._most, self._excess = most, excess
        self._messages: dict[Index, str] = {}
        for requirement in check.requirements:
            for condition in requirement.conditions:
                self._messages.setdefault(condition, requirement.message)
        made = {x.shape: each.operator for each in check.primitives for x in each.outputs}
        # An empty axis counts as 1, since offsets are still made from the others.
        self._volumes = {
            volume(maximum(size, 1) for size in shape): (shape, name)
            for shape, name in made.items()
            if symbols_in(shape)
        }
        self._formulas = Formulas([*self._messages, *(most - x for x in self._volumes)])
        self._may_hold = all(x >= 0 for x in self._messages if isinstance(x, int))

    def __call__(self, sizes: Sizes) -> None:
        """Raise for the first condition that fails. Those that need other symbols are skipped."""
        formulas = self._formulas
        if self._may_hold and formulas.fits(sizes) and min(formulas.values(sizes), default=0) >= 0:
            return
        sizes = Solution(sizes)
        for condition, message in self._messages.items():
            is_decided = isinstance(condition, int) or condition.symbols <= sizes.keys()
            if is_decided and evaluate(condition, sizes) < 0:
                raise ShapeError(f"{message}{_when(sizes)}")
        for count, (shape, operator) in self._volumes.items():
            if symbols(count) <= sizes.keys() and evaluate(count, sizes) > self._most:
                tensor = f"a tensor {describe(shape)} that {self._excess}"
                raise ShapeError(f"{operator!r} makes {tensor}{_when(sizes)}")


def describe_sizes(sizes: Sizes) -> str:
    return ", ".join(f"{symbol} = {size}" for symbol, size in sizes.items())


def _when(sizes: Sizes) -> str:
    return f", when {describe_sizes(sizes)}" if sizes else ""
