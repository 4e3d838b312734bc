"""Loop versioning for padded accesses: one body for a picture's interior, and one for its border.

Padding puts a test or a clamp on every load. Along the lanes of a vector those become masks and
gathers, which cost ten times a plain load. So a vector is tested once, at its extremes, and if it
lies in the interior it takes a copy of the body that has none of them. A position that wraps round,
as in a tiling or a reshape, is treated alike: a vector is interior if it does not meet the wrap.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

from graphdsl.backends.cpu.codegen.emitter import Emitter
from graphdsl.ir.evaluation import evaluate
from graphdsl.ir.index import (
    Index,
    Maximum,
    Minimum,
    Quotient,
    Remainder,
    Symbolic,
    Variable,
    high,
    minimum,
    split_terms,
    substitute,
    symbols,
    variables,
)
from graphdsl.ir.scalar import Constant, Guard, Load, Scalar, walk
from graphdsl.ir.shapes import Conditions, estimate, unproven


class Interior:
    """The region in which `values` read no padding, and the conditions `where` hold.

    `axis` runs along the lanes, if there are any. The loops over it and over `outer` are outside
    the test, and those over `inner`, such as a window's taps, are inside it.
    """

    def __init__(
        self,
        values: Iterable[Scalar],
        where: Conditions,
        axis: Variable,
        outer: Sequence[Variable],
        inner: Sequence[Variable] = (),
    ) -> None:
        self._axis, self._inner = axis, inner
        self._known = {axis, *outer, *inner}
        self._bounds: list[Index] = []
        self._unclamped: dict[Symbolic, Index] = {}
        nodes = list(walk(*values))
        for load in (x for x in nodes if isinstance(x, Load)):
            self._unclamp(load.indices[0])
        offsets = (substitute(x.indices[0], self._unclamped) for x in nodes if isinstance(x, Load))
        self._wraps = list(dict.fromkeys(y for x in offsets for y in self._divisions(x)))
        guards = (x for x in nodes if isinstance(x, Guard) and isinstance(x.operands[1], Constant))
        tests = dict.fromkeys((*where, *(test for x in guards for test in x.indices)))
        self._assumed = frozenset(x for x in tests if self._require(x))

    def versions(self, emitter: Emitter, *, any_axis: bool = False) -> Iterator[None]:
        """Yield in the interior and then at the border, or once if `axis` meets no padding.

        With `any_axis`, there are two versions whichever axis meets it.
        """
        first, last = emitter.first_lane(self._axis), emitter.last_lane(self._axis)
        wraps = self._uneven_wraps(emitter) if emitter.width > 1 else []
        if not wraps and not any(any_axis or self._axis in variables(x) for x in self._bounds):
            yield
            return
        bounds = [substitute(x, {self._axis: end}) for end in (first, last) for x in self._bounds]
        simplified = dict(self._unclamped)
        for node in wraps:
            start, period = substitute(node.operands[0], {self._axis: first}), node.operands[1]
            bounds.append(period - emitter.width - start % period)
            is_place = isinstance(node, Remainder)
            simplified[node] = (
                start % period + (self._axis - first) if is_place else start // period
            )
        tests = unproven(bounds)
        margin = reduce(minimum, tests) if tests else 0
        if high(margin) >= 0:
            with emitter.where((margin,)), emitter.assuming(self._assumed, simplified):
                yield
        if tests:
            with emitter.where((-1 - margin,)):
                yield

    def _uneven_wraps(self, emitter: Emitter) -> list[Quotient | Remainder]:
        """Return the long wraps that may fall inside a vector, if its lanes step along the axis."""
        if emitter.last_lane(self._axis) - emitter.first_lane(self._axis) != emitter.width - 1:
            return []
        return [
            x
            for x in self._wraps
            if estimate(x.operands[1]) >= 2 * emitter.width
            and emitter.last_lane(x) - emitter.first_lane(x) not in (0, emitter.width - 1)
        ]

    def _divisions(self, index: Index) -> Iterator[Quotient | Remainder]:
        """Yield the divisions of `axis`, plus anything else, by a size."""
        if isinstance(index, int) or self._axis not in index.variables:
            return
        if isinstance(index, Quotient | Remainder):
            dividend, period = index.operands
            others = variables(dividend - self._axis)
            if not variables(period) and others <= self._known - {self._axis, *self._inner}:
                yield index
        for operand in index.operands:
            yield from self._divisions(operand)

    def _unclamp(self, index: Index) -> None:
        """Replace each minimum or maximum along the lanes by the operand that the middle takes."""
        if isinstance(index, int) or self._axis not in index.variables or index in self._unclamped:
            return
        for operand in index.operands:
            self._unclamp(operand)
        if isinstance(index, Minimum | Maximum):
            a, b = (substitute(x, self._unclamped) for x in index.operands)
            lead = b - a if isinstance(index, Minimum) else a - b
            taken, lead = (a, lead) if _at_middle(lead) >= 0 else (b, -lead)
            if self._require(lead):
                self._unclamped[index] = taken

    def _require(self, condition: Index) -> bool:
        """Bound the interior by `condition`, if it is affine and holds in the middle."""
        terms, used = split_terms(condition)[0], variables(condition)
        moving = {self._axis, *self._inner}
        is_affine = all(term in moving or moving.isdisjoint(term.variables) for term in terms)
        if not is_affine or not used <= self._known or _at_middle(condition) < 0:
            return False
        worst = {x: x.extent - 1 if terms[x] < 0 else 0 for x in self._inner if x in terms}
        self._bounds.append(substitute(condition, worst))
        return True


def _at_middle(index: Index) -> int:
    """Return the value of `index` in the middle of every loop, at the likely sizes."""
    middle = substitute(index, {x: _at_middle(x.extent) // 2 for x in variables(index)})
    return evaluate(middle, {x: x.likely for x in symbols(middle)})
