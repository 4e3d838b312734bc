"""Tensors stacked along a new axis, which is how a sequence of unknown length is held."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphdsl.graph.arguments import as_axis
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression


class Earlier:
    """In a loop's body, stands for the items that one carried sequence has as the round starts."""


@dataclass(frozen=True, eq=False)
class Stacked:
    """Any number of a sequence's items, which have one shape and lie along the first axis."""

    rows: Expression

    def joined(self, axis: int) -> Expression:
        """Return the items side by side along one of their own axes."""
        count, *shape = self.rows.shape
        axis = as_axis(axis, len(shape))
        shape[axis] *= count
        return moved(self.rows, 0, axis).reshape(shape)


def as_rows(items: Sequence[Expression | Stacked]) -> Expression:
    """Return all the items of a sequence along a new first axis."""
    parts = [x.rows if isinstance(x, Stacked) else x[None] for x in items]
    return dml.join(parts, 0) if len(parts) > 1 else parts[0]


def stack(parts: Sequence[Expression], axis: int) -> Expression:
    """Put tensors side by side along a new axis."""
    axis = as_axis(axis, parts[0].ndim + 1)
    return dml.join([x.reshape([*x.shape[:axis], 1, *x.shape[axis:]]) for x in parts], axis)


def moved(x: Expression, source: int, destination: int) -> Expression:
    """Return `x` with one axis moved to another place."""
    order = list(range(x.ndim))
    order.insert(as_axis(destination, x.ndim), order.pop(as_axis(source, x.ndim)))
    return x if order == sorted(order) else dml.transpose(x, order)
