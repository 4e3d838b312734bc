"""How a state passes from one run to the next."""

from dataclasses import dataclass

from graphdsl.ir.index import Index, Shape, Symbol


class Capacity(Symbol):
    """A hidden symbol for the room that a growing state has. The runtime chooses its value."""


@dataclass(frozen=True)
class Carry:
    """Says where the next value of a state goes: by default, into a second buffer.

    A state that is never updated, or only appended to, stays in place. In the second case `axis`
    grows, and the strides come from `capacity` in place of its length, so that no element moves.
    """

    is_in_place: bool = False
    axis: int | None = None
    capacity: Index = 0

    def stored_shape(self, shape: Shape) -> Shape:
        """Return the shape of the row-major buffer that holds a value of this shape."""
        return tuple(self.capacity if axis == self.axis else x for axis, x in enumerate(shape))
