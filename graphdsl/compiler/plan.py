"""The plan that the compiler hands to a back end: kernels, and the buffers between them.

A kernel is built round an anchor, which is a contraction, attention, a reduction or nothing:

    loads -> prologue -> anchor -> epilogue -> stores, and side reductions

Prologues are inlined into the anchor's operands. The epilogue is inlined into the stored values,
which read the anchor's results through `result` slots. Once layouts are chosen, each tensor is a
flat buffer and each load has a single index, its offset.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from graphdsl.ir.carry import Carry
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.forking import cached_property
from graphdsl.ir.index import Index, Replacements, Step, Symbol, Variable, ceil_divide, substitute
from graphdsl.ir.primitives import Attention, Tile, TiledContract
from graphdsl.ir.reducers import Reducer
from graphdsl.ir.scalar import Assignment, Load, Lookup, Scalar, Slot, loads, rewrite, walk
from graphdsl.ir.shapes import Conditions, extents, symbols_in, unproven
from graphdsl.ir.tensor import DType, Tensor


def result(number: int, dtype: DType) -> Slot:
    """Return the placeholder through which an epilogue reads one of the anchor's results."""
    return Slot(f"result{number}", dtype)


@dataclass(frozen=True)
class Store:
    target: Load
    value: Scalar
    where: Conditions = ()
    """The store happens only where these hold. Elsewhere `value` must not be evaluated."""


@dataclass(frozen=True)
class SideReduction:
    """A reduction over pixels that a contraction does in its epilogue.

    Instance normalisation's moments are an example. Each tile stores the reducer's unfinished
    state, and a later kernel merges those.
    """

    reducer: Reducer
    values: tuple[Scalar, ...]
    where: Conditions
    targets: tuple[Load, ...]
    """Where each part of the state goes, indexed by the outer axes, `n` and `tile_number`."""


@dataclass(frozen=True, eq=False)
class BaseKernel:
    """What every kind of kernel has: a loop nest over `axes`, and the stores made at each point."""

    operators: tuple[str, ...]
    """The names of the user's operators that were fused into this kernel."""
    axes: tuple[Variable, ...]
    """The parallel loops, outermost first. Vectors run along the last."""
    stores: tuple[Store, ...]

    step: Step | None = field(default=None, kw_only=True)
    """The counter of the `Loop` that repeats this kernel and its neighbours, if there is one."""
    anchor: str = field(default="", kw_only=True)
    """The name of the operator that the contraction or reduction belongs to, if there is one."""

    kind: ClassVar[str]

    def targets(self) -> list[Load]:
        """Return every element that the kernel writes."""
        return [store.target for store in self.stores]

    def values(self) -> list[Scalar]:
        """Return every scalar expression that the kernel evaluates."""
        return [store.value for store in self.stores]

    def loops(self) -> tuple[Variable, ...]:
        return self.axes

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(load.tensor for load in loads(*self.values())))

    @cached_property
    def writes(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(target.tensor for target in self.targets()))

    @cached_property
    def checked(self) -> tuple[str, ...]:
        """The operators whose data-dependent indices this kernel checks, innermost lookup first."""
        lookups = (x for x in walk(*self.values()) if isinstance(x, Lookup) and x.checked)
        return tuple(dict.fromkeys(x.checked for x in sorted(lookups, key=lambda x: x.depth)))

    @cached_property
    def flags(self) -> Tensor:
        """A byte for each of `checked`, which the kernel sets if an index is out of range."""
        return Tensor("flags", (len(self.checked),), np.dtype(np.uint8))

    @cached_property
    def buffers(self) -> tuple[Tensor, ...]:
        """The buffers that the kernel takes as arguments, in order."""
        return (*dict.fromkeys(self.writes + self.reads), *[self.flags] * bool(self.checked))

    def flag_of(self, lookup: Lookup) -> Load:
        return Load(self.flags, (self.checked.index(lookup.checked),))

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The symbols that the kernel takes as arguments, in order, after its buffers."""
        found = symbols_in([*self.indices(), *extents(self.loops())])
        return tuple(sorted(found, key=lambda symbol: symbol.name))

    def indices(self) -> Iterator[Index]:
        """Yield every index expression and condition in the kernel."""
        for node in walk(*self.targets(), *self.values()):
            yield from node.indices
        for part in self._guarded_parts():
            yield from part.where

    def _guarded_parts(self) -> tuple[Any, ...]:
        return self.stores

    def rewritten(
        self,
        change: Callable[[Load], Scalar] = lambda load: load,
        indices: Replacements | None = None,
    ) -> Self:
        """Return this kernel with `scalar.rewrite` applied to every expression and target."""

        def visit(part: Any, name: str = "") -> Any:
            if name == "where":
                return unproven(substitute(condition, indices or {}) for condition in part)
            if isinstance(part, Scalar):
                return rewrite(part, change, indices)
            if isinstance(part, tuple):
                return tuple(map(visit, part))
            if is_dataclass(part) and isinstance(
                part, BaseKernel | Store | SideReduction | TiledContract | Attention
            ):
                return replace(
                    part, **{x.name: visit(getattr(part, x.name), x.name) for x in fields(part)}
                )
            return part

        rewritten: Self = visit(self)
        return rewritten


@dataclass(frozen=True, eq=False)
class MapKernel(BaseKernel):
    """An elementwise kernel. It has no anchor, so its stores are all that it does."""

    kind = "map"


@dataclass(frozen=True, eq=False)
class ReduceKernel(BaseKernel):
    """At each point of `axes`, reduces `operands` along `over` and then makes its stores."""

    over: tuple[Variable, ...]
    reducer: Reducer
    operands: tuple[Scalar, ...]
    where: Conditions
    broadcast_stores: tuple[Store, ...]
    """Stores that are made at each point of `over` once the results are known, as in softmax."""
    along_reduction: bool = False
    """Whether vectors run along the last of `over` instead of the last of `axes`."""

    kind = "reduce"

    @property
    def results(self) -> list[Slot]:
        finished = self.reducer.finish(self.reducer.start())
        return [result(number, value.dtype) for number, value in enumerate(finished)]

    def targets(self) -> list[Load]:
        return [store.target for store in self.stores + self.broadcast_stores]

    def values(self) -> list[Scalar]:
        return [*self.operands, *(store.value for store in self.stores + self.broadcast_stores)]

    def loops(self) -> tuple[Variable, ...]:
        return self.axes + self.over

    def _guarded_parts(self) -> tuple[Any, ...]:
        return (self, *self.stores, *self.broadcast_stores)


@dataclass(frozen=True, eq=False)
class UpdateKernel(BaseKernel):
    """At each point of `axes`, executes `statement` at each point of `over`, in order."""

    over: tuple[Variable, ...]
    statement: Scalar

    kind = "update"

    def targets(self) -> list[Load]:
        return [node.target for node in walk(self.statement) if isinstance(node, Assignment)]

    def values(self) -> list[Scalar]:
        return [self.statement]

    def loops(self) -> tuple[Variable, ...]:
        return self.axes + self.over


@dataclass(frozen=True, eq=False)
class ContractKernel(BaseKernel):
    """A convolution or matrix product. Its `axes` are the outer ones, a row, a column and `n`."""

    contract: TiledContract
    reductions: tuple[SideReduction, ...]

    kind = "contract"

    @property
    def tile(self) -> Tile:
        return self.contract.tile

    def targets(self) -> list[Load]:
        return super().targets() + [x for side in self.reductions for x in side.targets]

    def values(self) -> list[Scalar]:
        sides = [value for side in self.reductions for value in side.values]
        return [*self.contract.values, *super().values(), *sides]

    def loops(self) -> tuple[Variable, ...]:
        return (*self.axes, *self.contract.taps, self.contract.k)

    def _guarded_parts(self) -> tuple[Any, ...]:
        return self.stores + self.reductions


@dataclass(frozen=True, eq=False)
class AttentionKernel(BaseKernel):
    """Fused attention. Its `axes` are the outer ones, a row and `n`, and it has three results."""

    attention: Attention

    kind = "attention"

    def values(self) -> list[Scalar]:
        return [*self.attention.values, *super().values()]

    def loops(self) -> tuple[Variable, ...]:
        return self.attention.loops()

    def indices(self) -> Iterator[Index]:
        yield from super().indices()
        yield self.attention.tile.rows


@dataclass(frozen=True, eq=False)
class LoopKernel(BaseKernel):
    """A persistent kernel: at each point of `axes`, runs all of `body` for each step of a loop.

    Different points never touch an element that the loop writes. The kernels of the body use `axes`
    and `counter` beside their own variables.
    """

    counter: Step
    body: tuple[MapKernel | ReduceKernel, ...]

    kind = "loop"

    def targets(self) -> list[Load]:
        return [target for kernel in self.body for target in kernel.targets()]

    def values(self) -> list[Scalar]:
        return [value for kernel in self.body for value in kernel.values()]

    def loops(self) -> tuple[Variable, ...]:
        return (*self.axes, *(axis for kernel in self.body for axis in kernel.loops()))

    def indices(self) -> Iterator[Index]:
        yield self.counter.count
        for kernel in self.body:
            yield from kernel.indices()

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        found = symbols_in([*self.indices(), *extents(self.loops())]) - {self.counter}
        return tuple(sorted(found, key=lambda symbol: symbol.name))


Kernel: TypeAlias = (
    MapKernel | ReduceKernel | UpdateKernel | ContractKernel | AttentionKernel | LoopKernel
)


def tile_counts(contract: TiledContract) -> tuple[Index, Index, Index]:
    """Return how many tiles cover the rows, the columns and the output channels."""
    rows, columns = extents(contract.pixels)
    return (
        ceil_divide(rows, contract.tile.rows),
        ceil_divide(columns, contract.tile.columns),
        ceil_divide(contract.n.extent, contract.tile.channels),
    )


def tile_number(contract: TiledContract) -> Variable:
    """Return the variable that numbers the tiles of one picture in row-major order."""
    down, across, _ = tile_counts(contract)
    return Variable("tile", down * across)


@dataclass(frozen=True)
class Plan:
    """Kernels in the order in which they run, and the buffers that enter and leave them.

    Any other buffer is a temporary, and lives in the arena.
    """

    inputs: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    kernels: tuple[Kernel, ...]
    layouts: Mapping[Tensor, str]
    """A description of each buffer's type and layout, for `explain`."""
    missed_fusions: tuple[str, ...]
    """A sentence for each fusion that was considered and not made, for `explain`."""
    results: tuple[Mapping[Tensor, Load], ...]
    """For each kernel, maps each tensor that it stores to its elements' place in a buffer."""
    fingerprints: tuple[str, ...] = ()
    """For each finished kernel, a digest that is equal for kernels with the same code."""
    pipelines: tuple[range, ...] = ()
    """The ranges of kernels that the CPU may interleave as row pipelines."""
    carries: tuple[Carry, ...] = ()
    """As in `Graph`. A state that stays in place is one buffer, among both inputs and outputs."""

    @cached_property
    def call_buffers(self) -> tuple[Tensor, ...]:
        """The inputs and then the outputs that a caller passes, which leaves out the states."""
        count = len(self.carries)
        return tuple(x for side in (self.inputs, self.outputs) for x in side[: len(side) - count])

    @cached_property
    def io_buffers(self) -> tuple[Tensor, ...]:
        """The buffers that may move between runs: `call_buffers`, the states and their updates."""
        count = len(self.carries)
        states = (x for side in (self.inputs, self.outputs) for x in side[len(side) - count :])
        return (*self.call_buffers, *states)

    @cached_property
    def launch_groups(self) -> tuple[tuple[int, ...], ...]:
        """The kernels' numbers, grouped by loop: (0,), (1, 2), (3,) if a loop repeats 1 and 2."""
        runs = itertools.groupby(enumerate(self.kernels), lambda item: item[1].step or item[0])
        return tuple(tuple(number for number, _ in run) for _, run in runs)

    def launches(self, sizes: Sizes) -> Iterator[tuple[int, Sizes]]:
        """Yield the kernel's number and the symbols' values for each launch of one run."""
        for group in self.launch_groups:
            step = self.kernels[group[0]].step
            for count in range(evaluate(step.count, sizes) if step else 1):
                now = {**sizes, step: count} if step else sizes
                yield from ((number, now) for number in group)

    @cached_property
    def temporaries(self) -> tuple[Tensor, ...]:
        written = (buffer for kernel in self.kernels for buffer in kernel.writes)
        outputs = set(self.outputs)
        return tuple(dict.fromkeys(buffer for buffer in written if buffer not in outputs))
