"""Loop versioning for padded accesses: one body for a picture's interior, and one for its border.

Padding puts a test or a clamp on every load. Along the lanes of a vector those become masks and
gathers, which cost ten times a plain load. So a vector is tested once, at its extremes, and if it
lies in the interior it takes a copy of the body that has none of them.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

from graphdsl.backends.cpu.codegen.emitter import Emitter
from graphdsl.ir.evaluation import evaluate
from graphdsl.ir.index import (
    Index,
    Maximum,
    Minimum,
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
from graphdsl.ir.shapes import Conditions, unproven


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
        guards = (x for x in nodes if isinstance(x, Guard) and isinstance(x.operands[1], Constant))
        tests = dict.fromkeys((*where, *(test for x in guards for test in x.indices)))
        self._assumed = frozenset(x for x in tests if self._require(x))

    def versions(self, emitter: Emitter) -> Iterator[None]:
        """Yield in the interior and then at the border, or once if `axis` meets no padding."""
        if not any(self._axis in variables(x) for x in self._bounds):
            yield
            return
        ends = ({self._axis: end(self._axis)} for end in (emitter.first_lane, emitter.last_lane))
        tests = unproven(substitute(x, end) for end in ends for x in self._bounds)
        margin = reduce(minimum, tests) if tests else 0
        if high(margin) >= 0:
            with emitter.where((margin,)), emitter.assuming(self._assumed, self._unclamped):
                yield
        if tests:
            with emitter.where((-1 - margin,)):
                yield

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
