"""A reducer's state, held in registers."""

from collections.abc import Iterator, Sequence

from graphdsl.backends.cpu.emitter import Emitter
from graphdsl.backends.cpu.function import Value, literal, register_type
from graphdsl.ir.index import Variable, ceil_divide, minimum
from graphdsl.ir.reducers import Reducer
from graphdsl.ir.scalar import Constant, Scalar
from graphdsl.ir.shapes import Conditions
from graphdsl.ir.tensor import DType


class Accumulator:
    """Each lane reduces on its own."""

    def __init__(self, emitter: Emitter, reducer: Reducer, width: int) -> None:
        self._emitter, self._reducer, self._width = emitter, reducer, width
        start = [part for part in reducer.start() if isinstance(part, Constant)]
        self._dtypes = [part.dtype for part in start]
        values = (literal(part.value, register_type(part.dtype), width) for part in start)
        self._cells = [emitter.code.variable(value) for value in values]

    def state(self) -> list[Value]:
        return [cell.get() for cell in self._cells]

    def step(self, operands: Sequence[Scalar], where: Conditions) -> None:
        emitter = self._emitter
        with emitter.where(where):
            values = [(emitter.value(operand), operand.dtype) for operand in operands]
            old = self.state()
            new = emitter.formula(self._reducer.step, self._typed(old), values)
            for cell, after, before in zip(self._cells, new, old, strict=True):
                cell.set(emitter.masked(after, before))

    def absorb(self, other: "Accumulator") -> None:
        """Merge `other` into this accumulator, which has as many lanes, or else one."""
        state = self._narrowed(other.state(), self._width)
        for cell, value in zip(self._cells, self._merge(self.state(), state), strict=True):
            cell.set(value)

    def runs(self, axes: Sequence[Variable], length: int | None) -> Iterator["Accumulator"]:
        """Loop over `axes`, and yield the accumulator to step.

        Along a symbolic axis, that is a fresh one for each `length` steps.
        """
        if not axes:
            yield self
            return
        emitter, (axis, *inner) = self._emitter, axes
        if length is None or isinstance(axis.extent, int):
            with emitter.loop(axis):
                yield from self.runs(inner, length)
            return
        with emitter.loop(run := Variable(f"{axis}.run", ceil_divide(axis.extent, length))):
            part = Accumulator(emitter, self._reducer, self._width)
            with emitter.loop(axis, run * length, minimum((run + 1) * length, axis.extent)):
                yield from part.runs(inner, length)
            self.absorb(part)

    def results(self) -> list[Value]:
        return self._emitter.formula(self._reducer.finish, self._typed(self.state()))

    def across_lanes(self) -> list[Value]:
        """The results of all the lanes together."""
        return self._emitter.formula(
            self._reducer.finish, self._typed(self._narrowed(self.state(), 1))
        )

    def _narrowed(self, state: list[Value], width: int) -> list[Value]:
        pick = self._emitter.code.pick
        while (half := state[0].width // 2) >= width:
            halves = ([pick(part, range(at, at + half)) for part in state] for at in (0, half))
            state = self._merge(*halves)
        return state

    def _merge(self, a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        return self._emitter.formula(self._reducer.merge, self._typed(a), self._typed(b))

    def _typed(self, state: Sequence[Value]) -> list[tuple[Value, DType]]:
        return list(zip(state, self._dtypes, strict=True))
