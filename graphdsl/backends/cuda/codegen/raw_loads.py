"""Splits a prologue into its main load and the arithmetic on that.

A skeleton can then start many loads before it has to wait for any of them.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphdsl.ir.index import Index, Variable, factors, split_terms, total, variables
from graphdsl.ir.scalar import Call, Guard, Load, Scalar, Slot, constant
from graphdsl.ir.shapes import Conditions, estimate, extents
from graphdsl.ir.tensor import DType, computed_as


def raw_slot(dtype: DType) -> Slot:
    """Return the placeholder for a raw load from a tensor of `dtype`."""
    return Slot("raw", computed_as(dtype))


@dataclass(frozen=True)
class RawLoad:
    """A load that a prologue makes for all its lanes, wherever these conditions hold."""

    load: Load
    where: Conditions


def take_load(
    value: Scalar, lane: Variable, is_wanted: Callable[[Load], bool]
) -> tuple[RawLoad | None, Scalar]:
    """Return the largest of the wanted loads, and `value` with `raw_slot` in its place."""
    found: list[RawLoad] = []

    @functools.cache
    def visit(node: Scalar, where: Conditions, taken: RawLoad | None) -> Scalar:
        if isinstance(node, Load) and is_wanted(node):
            found.append(RawLoad(node, where))
            return raw_slot(node.dtype) if found[-1] == taken else node
        if isinstance(node, Guard) and not any(lane in variables(x) for x in node.indices):
            inner, outside = node.operands
            return node.rebuild([visit(inner, where + node.indices, taken), outside], node.indices)
        if isinstance(node, Call):
            return node.rebuild([visit(x, where, taken) for x in node.operands], ())
        return node

    visit(value, (), None)
    largest = max(found, key=lambda x: estimate(*extents(x.load.variables)), default=None)
    return largest, visit(value, (), largest)


def linear_part(offset: Index, axes: Sequence[Variable]) -> tuple[set[Variable], Index]:
    """Return those of `axes` that an offset is linear in, and the sum of their terms.

    It is linear in an axis if each term that has the axis is the axis times a size.
    """
    terms, linear = split_terms(offset)[0], set(axes)
    for term in terms:
        moving = [x for x in factors(term) if x.variables & set(axes)]
        if len(moving) != 1 or moving[0] not in axes:
            linear -= term.variables
    return linear, total(term * scale for term, scale in terms.items() if term.variables & linear)


def is_zero_padded(value: Scalar) -> bool:
    """Whether a prologue is only the raw load with zero padding, which `cp.async` supplies."""
    while isinstance(value, Guard) and value.operands[1] is constant(0, value.dtype):
        value = value.operands[0]
    return value is raw_slot(value.dtype)
