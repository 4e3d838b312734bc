"""The template for softmax and normalisation along rows that fit in cache.

It reads each row twice, as a `TwoPassReducer` allows. Each pass is a plain maximum or sum, which is
cheaper than merging the states of the one-pass form. The row is kept in scratch, so that neither
its prologue nor an exponential is computed twice.
"""

import contextlib
from collections.abc import Iterator
from functools import partial

from graphdsl.backends.cpu.codegen.accumulator import Accumulator
from graphdsl.backends.cpu.codegen.emitter import Emitter
from graphdsl.backends.cpu.codegen.function import Value
from graphdsl.backends.cpu.codegen.loops import KernelCode, Partition
from graphdsl.backends.cpu.codegen.machine import Machine
from graphdsl.compiler.plan import ReduceKernel
from graphdsl.ir.index import Index, Variable, as_extent, ceil_divide
from graphdsl.ir.reducers import Total, TwoPassReducer
from graphdsl.ir.scalar import Load, Scalar, Slot, at, guard, number, walk
from graphdsl.ir.shapes import estimate
from graphdsl.ir.tensor import FLOAT32

_LONGEST_ROW = 16384


def suits_two_passes(kernel: ReduceKernel) -> bool:
    is_row = kernel.along_reduction and len(kernel.over) == 1 and not kernel.where
    is_pivoted = isinstance(kernel.reducer, TwoPassReducer) and kernel.reducer.dtype == FLOAT32
    return is_row and is_pivoted and estimate(kernel.over[0].extent) <= _LONGEST_ROW


def two_pass_code(kernel: ReduceKernel, machine: Machine, cycles_per_vector: int) -> KernelCode:
    length, width = kernel.over[0].extent, machine.lanes
    if estimate(length) >= 8 * width:
        width *= 2  # Two independent chains of sums hide each other's latency.
    partition = Partition(
        kernel.axes, 1, (estimate(length) // machine.lanes + 1) * cycles_per_vector
    )
    scratch = 4 * width * ceil_divide(length, width)
    return KernelCode(
        partial(_write, kernel, machine, partition, width),
        partition.bands,
        partition.cycles,
        scratch,
    )


def _write(kernel: ReduceKernel, machine: Machine, partition: Partition, width: int) -> str:
    emitter, reducer, (value,) = Emitter(kernel, machine), kernel.reducer, kernel.operands
    assert isinstance(reducer, TwoPassReducer)
    length = as_extent(kernel.over[0].extent)
    count = number(length, FLOAT32)
    leading, first, pivot = (Slot(name, FLOAT32) for name in ("leading", "first", "pivot"))
    first_term = reducer.first_term(value, leading)
    head = guard([length - 1], at(value, kernel.over, [0]), 0)
    terms = reducer.terms(value, pivot)
    sums = [Slot(f"sum{place}", FLOAT32) for place in range(len(terms))]
    results = reducer.from_sums(pivot, sums, count)
    # Where the pivot is also a result, a broadcast store may need the same term again.
    again = reducer.terms(value, kernel.results[0])[0]
    is_reused = results[0] is pivot and again in walk(*(x.value for x in kernel.broadcast_stores))
    is_kept = not isinstance(value, Load)

    for _ in partition.visit(emitter):
        row = _Row(emitter, kernel, width)
        with emitter.knowing({} if first_term is value else {leading: emitter.value(head)}):
            finding = Accumulator(emitter, reducer.first_pass(), width)
            for total in row.reduce(finding, kept=None):
                if is_kept:
                    row.keep(value)
                total.step([first_term], ())
            with emitter.knowing({first: finding.across_lanes()[0]}):
                found = emitter.value(reducer.pivot(first, leading, count))

        with emitter.knowing({pivot: found}):
            adding = Accumulator(emitter, Total(FLOAT32, len(terms)), width)
            for total in row.reduce(adding, kept=value if is_kept else None):
                if is_reused:
                    row.keep(terms[0])
                total.step(terms, ())
            with emitter.knowing(dict(zip(sums, adding.across_lanes(), strict=True))):
                finished = emitter.values(results)

        with emitter.knowing(dict(zip(kernel.results, finished, strict=True))):
            emitter.store(kernel.stores)
            if kernel.broadcast_stores:
                for _ in row.visit(kept=again if is_reused else value if is_kept else None):
                    emitter.store(kernel.broadcast_stores)
    return emitter.code.text()


class _Row:
    """Emits passes over a row in vectors, the last of which is masked.

    `keep` saves an expression's values in scratch. A later pass names that expression as `kept`,
    and then loads it instead of computing it.
    """

    def __init__(self, emitter: Emitter, kernel: ReduceKernel, width: int) -> None:
        self._emitter, self._axis, self._width = emitter, kernel.over[0], width
        self._vector = Variable("vector", as_extent(self._axis.extent) // width)

    def reduce(self, total: Accumulator, kept: Scalar | None) -> Iterator[Accumulator]:
        for run in total.runs([self._vector]):
            with self._at(self._vector, kept):
                yield run
        for _ in self._last(kept):
            yield total

    def visit(self, kept: Scalar | None) -> Iterator[None]:
        with self._emitter.loop(self._vector), self._at(self._vector, kept):
            yield
        yield from self._last(kept)

    def keep(self, node: Scalar) -> None:
        self._emitter.code.store(self._emitter.value(node), self._place())

    def _last(self, kept: Scalar | None) -> Iterator[None]:
        length = as_extent(self._axis.extent)
        if (rest := length % self._width) != 0:
            with (
                self._emitter.where((rest - 1,)),
                self._at(self._vector.extent, kept),
                self._emitter.where((length - 1 - self._axis,)),
            ):
                yield

    @contextlib.contextmanager
    def _at(self, vector: Index, kept: Scalar | None) -> Iterator[None]:
        emitter = self._emitter
        with emitter.lanes(self._axis, vector * self._width, self._width):
            known: dict[Scalar, Value] = {}
            if kept is not None:
                known[kept] = emitter.code.load(self._place(), "float", self._width)
            with emitter.knowing(known):
                yield

    def _place(self) -> Value:
        return self._emitter.scratch(self._emitter.first_lane(self._axis))
