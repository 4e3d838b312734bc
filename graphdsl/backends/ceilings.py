"""Lets one job serve the many sizes that a stateful model passes through."""

import operator

from graphdsl.backends.interface import Call
from graphdsl.ir.evaluation import Formulas, Sizes


class Limits:
    """The most that each of a plan's formulas, such as a buffer's length, may be in a job's runs.

    Each has the larger of its values at the call's sizes and at its ceiling, since a formula need
    not grow with its symbols: a slice of a table is empty past the table's end.
    """

    def __init__(self, formulas: Formulas, call: Call) -> None:
        self.formulas = formulas
        both = formulas.values(call.sizes), formulas.values(call.ceiling.sizes)
        self._most = list(map(max, *both))
        self.sizes = formulas.solution(call.sizes, self._most)
        """What to build the job for: `evaluate` gives each formula's limit under these."""

    def values_within(self, sizes: Sizes) -> list[int] | None:
        """Return the formulas' values at these sizes, or None if one passes its limit."""
        values = self.formulas.values(sizes)
        return values if all(map(operator.le, values, self._most)) else None


def power_of_two(size: int) -> int:
    """Round up to a power of two."""
    return 1 << (size - 1).bit_length() if size else 0


def round_up(size: int) -> int:
    """Round up by at most a quarter, to one of four sizes between each two powers of two."""
    unit = max(power_of_two(size) // 8, 1)
    return -(-size // unit) * unit
