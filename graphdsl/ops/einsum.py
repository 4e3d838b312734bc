"""Einstein summation, as a chain of matrix products."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphdsl.errors import ArgumentError, ShapeError
from graphdsl.ir.index import Index
from graphdsl.ir.primitives import Window
from graphdsl.ir.reducers import Total
from graphdsl.ir.scalar import Scalar
from graphdsl.ir.shapes import describe, flatten, unflatten, volume
from graphdsl.ir.tensor import DType, Tensor, computed_as
from graphdsl.ops.core.expression import Expression
from graphdsl.ops.core.lowering import (
    Indices,
    broadcast_size,
    contract,
    map_over,
    read,
    reduce_over,
)
from graphdsl.ops.core.operator import operator
from graphdsl.ops.core.promotion import number_type
from graphdsl.ops.core.registry import public

Labels: TypeAlias = Sequence[str]
"""A letter for each axis. The axes under an ellipsis are labelled "-1", "-2" and so on."""

Place: TypeAlias = Mapping[str, Index]


def _with_loose_operands(declare: Callable[..., Expression]) -> Callable[..., Expression]:
    """Give NumPy's `einsum(equation, a, b)` form to an operator that takes a list of operands."""

    def einsum(equation: str, *operands: Any, name: str | None = None) -> Expression:
        return declare(equation, operands, name=name)

    einsum.__doc__, einsum.__qualname__ = declare.__doc__, declare.__qualname__
    return public(einsum)


@_with_loose_operands
@operator
def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """A sum of products in NumPy's notation, such as `einsum("bij,bjk->bik", a, b)`.

    Operands are multiplied from left to right, and each axis is summed as early as it can be.
    Integers keep their type, as in `matmul`.
    """
    inputs, output = _parse(equation, operands)
    contractor = _Contractor(_sizes(inputs, operands), number_type(*(x.dtype for x in operands)))
    factors = list(map(contractor.factor, inputs, operands))
    result = factors.pop(0)
    while factors:
        factor = factors.pop(0)
        needed = set(output).union(*(x.labels for x in factors))
        result = contractor.multiply(result, factor, needed)
    result = contractor.sum_down_to(result, set(output))
    shape = contractor.shape(output)
    return map_over(shape, contractor.dtype, lambda at: result.at(_place(output, at)))


@dataclass(frozen=True)
class _Factor:
    """An operand or a partial product: its labels, and its element for an index of each label."""

    labels: Labels
    at: Callable[[Place], Scalar]


@dataclass(frozen=True)
class _Contractor:
    """Multiplies and sums factors, given the size of each label."""

    sizes: Place
    dtype: DType

    def shape(self, labels: Labels) -> Indices:
        return _indices(labels, self.sizes)

    def factor(self, labels: Labels, tensor: Tensor) -> _Factor:
        varying = [x for x, size in zip(labels, tensor.shape, strict=True) if size != 1]
        return _Factor(
            list(dict.fromkeys(varying)),
            lambda place: read(tensor, [place.get(x, 0) for x in labels], self.dtype),
        )

    def sum_down_to(self, factor: _Factor, needed: set[str]) -> _Factor:
        """Sum a factor over every label that is not `needed`."""
        kept = [x for x in factor.labels if x in needed]
        summed = [x for x in factor.labels if x not in needed]
        if not summed:
            return factor
        (sums,) = reduce_over(
            self.shape(kept),
            self.shape(summed),
            Total(computed_as(self.dtype)),
            lambda at, within: factor.at(_place(kept + summed, at + within)),
        )
        return self.factor(kept, sums)

    def multiply(self, a: _Factor, b: _Factor, needed: set[str]) -> _Factor:
        """Multiply two factors, and sum over every label that is not `needed` later."""
        a, b = self.sum_down_to(a, needed | {*b.labels}), self.sum_down_to(b, needed | {*a.labels})
        batch = [x for x in a.labels if x in b.labels and x in needed]
        summed = [x for x in a.labels if x not in needed]
        rows = [x for x in a.labels if x not in b.labels]
        columns = [x for x in b.labels if x not in a.labels]
        if not summed:
            return _Factor(batch + rows + columns, lambda place: a.at(place) * b.at(place))

        def spread(labels: Labels, offset: Index) -> Indices:
            return unflatten(offset, self.shape(labels))

        def left(outer: Indices, row: Indices, k: Index) -> Scalar:
            indices = outer + spread(rows, row[0]) + spread(summed, k)
            return a.at(_place(batch + rows + summed, indices))

        def right(outer: Indices, _: Indices, k: Index, n: Index) -> Scalar:
            indices = outer + spread(summed, k) + spread(columns, n)
            return b.at(_place(batch + summed + columns, indices))

        def element(place: Place) -> Scalar:
            matrix = (flatten(_indices(x, place), self.shape(x)) for x in (rows, columns))
            return read(sums, (*_indices(batch, place), *matrix))

        height, width, depth = (volume(self.shape(x)) for x in (rows, columns, summed))
        shape = (*self.shape(batch), height, width)
        sums = contract(shape, self.dtype, lambda _: [Window()], depth, left, right)
        return _Factor(batch + rows + columns, element)


def _place(labels: Labels, indices: Indices) -> Place:
    return dict(zip(labels, indices, strict=True))


def _indices(labels: Labels, place: Place) -> Indices:
    return tuple(place[label] for label in labels)


def _sizes(inputs: Sequence[Labels], operands: Sequence[Tensor]) -> Place:
    """Return the size of each label. An axis of size 1 broadcasts."""
    sizes: dict[str, Index] = {}
    for labels, operand in zip(inputs, operands, strict=True):
        for label, size in zip(labels, operand.shape, strict=True):
            known = sizes.setdefault(label, size)
            axis = repr(label) if label.isalpha() else "an axis under the ellipsis"
            message = f"{axis} has the sizes {known} and {size}"
            sizes[label] = broadcast_size(known, size, message)
    return sizes


def _parse(equation: Any, operands: Sequence[Tensor]) -> tuple[list[Labels], Labels]:
    """Return the labels of each operand, and those of the result."""
    term = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"
    text = equation.replace(" ", "") if isinstance(equation, str) else "?"
    if not re.fullmatch(f"{term}(,{term})*(->{term})?", text):
        raise ArgumentError(f'{equation!r} is not an equation like "...ij,jk->...ik"')
    left, arrow, right = text.partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise ArgumentError(f"{equation!r} has {len(terms)} terms for {len(operands)} operands")
    inputs = list(map(_labels, terms, operands))
    uses = Counter(label for labels in inputs for label in labels)
    hidden = sorted((label for label in uses if not label.isalpha()), key=int)
    if not arrow:
        return inputs, hidden + sorted(x for x in uses if x.isalpha() and uses[x] == 1)
    before, dots, after = right.partition("...")
    output = [*before, *(hidden if dots else []), *after]
    if len(set(output)) != len(output) or not set(output) <= set(uses):
        raise ArgumentError(f"the result of {equation!r} repeats a letter, or has a new one")
    return inputs, output


def _labels(term: str, operand: Tensor) -> Labels:
    before, dots, after = term.partition("...")
    hidden = len(operand.shape) - len(before + after)
    if hidden < 0 or (hidden and not dots):
        raise ShapeError(f"the term {term!r} does not fit the operand {describe(operand.shape)}")
    return [*before, *map(str, range(-hidden, 0)), *after]
