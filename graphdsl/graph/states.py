"""States: tensors that a context keeps from one run to the next."""

from dataclasses import dataclass

from graphdsl.errors import ArgumentTypeError, ShapeError
from graphdsl.graph.records import Requirement, Source
from graphdsl.ir.index import Symbolic, expand, high
from graphdsl.ir.shapes import describe, unproven
from graphdsl.ir.tensor import Array, Tensor


@dataclass(frozen=True)
class State:
    """A source that each run reads, and the tensor that takes its place for the next run."""

    source: Source
    update: Tensor
    """The source's own tensor, if the state is never updated."""

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def is_updated(self) -> bool:
        return self.update is not self.source.buffer

    def requirement(self) -> Requirement:
        """Return what the sizes must satisfy for the update to fit. Raise if it never can."""
        state, update = self.source.buffer, self.update
        if update.dtype != state.dtype:
            raise ArgumentTypeError(
                f"the state {self.name!r} is {state.dtype}, but its update is {update.dtype}; use "
                f".astype('{state.dtype}'), on the new part if it is joined to the state"
            )
        message = (
            f"the state {self.name!r} is {describe(state.shape)}, but its update is "
            f"{describe(update.shape)}; only a symbolic axis can change its length"
        )
        gaps = [b - a for a, b in zip(state.shape, update.shape, strict=False) if type(a) is int]
        conditions = unproven(expand(x) for gap in gaps for x in (gap, -gap))
        if len(state.shape) != len(update.shape) or any(high(x) < 0 for x in conditions):
            raise ShapeError(message)
        return Requirement(conditions, message)


def update_name(state: str) -> str:
    """Return what a state's update is called where it is shown, or exported, as an output."""
    return f"{state}.next"


def expect_initial_fits(state: Tensor, initial: Array) -> None:
    """Raise unless the array has the state's last sizes, where those are known."""
    pairs = zip(reversed(state.shape), reversed(initial.shape), strict=False)
    if initial.ndim > len(state.shape) or not all(
        isinstance(size, Symbolic) or size == given for size, given in pairs
    ):
        raise ShapeError(
            f"the state {state.name!r} is {describe(state.shape)}, but its initial value is "
            f"{describe(initial.shape)}"
        )
