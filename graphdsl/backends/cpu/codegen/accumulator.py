"""Emits a reduction's loops, with the reducer's state in vector registers."""

from collections.abc import Iterator, Sequence

from graphdsl.backends.cpu.codegen.emitter import Emitter
from graphdsl.backends.cpu.codegen.function import Value, literal, register_type
from graphdsl.backends.cpu.codegen.loops import nested
from graphdsl.ir.index import Index, Variable, ceil_divide, high, minimum
from graphdsl.ir.reducers import VALUES_IN_RUN, Reducer
from graphdsl.ir.scalar import Constant, Scalar
from graphdsl.ir.shapes import Conditions, estimate, extents, volume
from graphdsl.ir.tensor import DType

_FEW_STEPS = 8
"""A loop that is likely to be this short gets a second version, with no runs."""


class Accumulator:
    """The state of `width` independent reductions, one in each lane."""

    def __init__(self, emitter: Emitter, reducer: Reducer, width: int) -> None:
        self._emitter, self._reducer, self._width = emitter, reducer, width
        start = [part for part in reducer.start() if isinstance(part, Constant)]
        self._dtypes = [part.dtype for part in start]
        values = (literal(part.value, register_type(part.dtype), width) for part in start)
        self._cells = [emitter.code.variable(value) for value in values]

    def state(self) -> list[Value]:
        return [cell.get() for cell in self._cells]

    def step(self, operands: Sequence[Scalar], where: Conditions) -> None:
        """Emit one step of the reducer on `operands`, in the lanes for which `where` holds."""
        emitter = self._emitter
        with emitter.where(where):
            values = [(emitter.value(operand), operand.dtype) for operand in operands]
            old = self.state()
            new = emitter.formula(self._reducer.step, self._typed(old), values)
            for cell, after, before in zip(self._cells, new, old, strict=True):
                cell.set(emitter.masked(after, before))

    def absorb(self, state: list[Value]) -> None:
        """Merge a `state` into this accumulator, which has either as many lanes or only one."""
        state = self._narrowed(state, self._width)
        for cell, value in zip(self._cells, self._merge(self.state(), state), strict=True):
            cell.set(value)

    def runs(self, axes: Sequence[Variable], *, unroll: bool = False) -> Iterator["Accumulator"]:
        """Emit loops over `axes`, and yield the accumulator that their body should step.

        To bound rounding error, a long loop is blocked into runs, and those into longer runs. Each
        run has an accumulator of its own, which is merged into its parent when the run ends.
        """
        inner = high(volume(extents(axes[1:])))
        if high(volume(extents(axes))) <= 2 * VALUES_IN_RUN:
            for _ in nested(self._emitter, axes, unroll=unroll):
                yield self
            return
        length = int(max(VALUES_IN_RUN // inner, 1))
        lengths = [x for x in (length * VALUES_IN_RUN, length) if x < high(axes[0].extent)]
        spare = length - axes[0].extent
        # Starting the runs would cost more than the few steps of a window of symbolic size.
        is_short = estimate(axes[0].extent) <= min(length, _FEW_STEPS) < high(axes[0].extent)
        if is_short:
            with self._emitter.where((spare,)):
                yield from self._runs(axes, 0, axes[0].extent, [])
        with self._emitter.where((-1 - spare,) if is_short else ()):
            yield from self._runs(axes, 0, axes[0].extent, lengths)

    def _runs(
        self, axes: Sequence[Variable], start: Index, stop: Index, lengths: Sequence[int]
    ) -> Iterator["Accumulator"]:
        """Loop over `start` to `stop` of the first axis, blocked by each of `lengths` in turn."""
        emitter, axis = self._emitter, axes[0]
        if not lengths:
            with emitter.loop(axis, start, stop):
                yield from self.runs(axes[1:])
            return
        length, *shorter = lengths
        run = Variable(f"{axis}.run{length}", ceil_divide(axis.extent, length))
        with emitter.loop(run, start // length, ceil_divide(stop, length)):
            part = Accumulator(emitter, self._reducer, self._width)
            yield from part._runs(axes, run * length, minimum((run + 1) * length, stop), shorter)
            self.absorb(part.state())

    def results(self) -> list[Value]:
        """Return the finished results of each lane, as vectors."""
        return self._emitter.formula(self._reducer.finish, self._typed(self.state()))

    def across_lanes(self) -> list[Value]:
        """Merge all the lanes, and return the finished results as scalars."""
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
