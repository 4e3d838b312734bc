"""The template for depthwise convolutions and poolings: reductions over a small sliding window.

Several neighbouring results are computed at once, so that they share their loads.
"""

import itertools
from functools import partial
from typing import NamedTuple

from graphdsl.backends.cpu.codegen.accumulator import Accumulator
from graphdsl.backends.cpu.codegen.borders import Interior
from graphdsl.backends.cpu.codegen.emitter import Emitter
from graphdsl.backends.cpu.codegen.loops import Bands, KernelCode, each_item, nested, vectors
from graphdsl.backends.cpu.codegen.machine import Machine
from graphdsl.backends.cpu.contraction.prefetching import is_streamed
from graphdsl.compiler.plan import ReduceKernel
from graphdsl.ir.index import Index, Variable, as_extent, high, substitute, variables
from graphdsl.ir.scalar import Load, Scalar, at, loads, rewrite, walk
from graphdsl.ir.shapes import Conditions, estimate, extents, likely_step, unproven, volume

_FEWEST_NEIGHBOURS, _MOST_NEIGHBOURS = 4, 7
_MOST_UNROLLED_STEPS = 21
_FEWEST_ROWS = 4
"""A row is a work item, so fewer would leave threads idle."""
_MOST_TAPS, _MOST_NODES = 49, 40


def is_windowed(kernel: ReduceKernel) -> bool:
    """Whether a reduction slides a small window along pixels, with channels in the lanes."""
    taps = volume(extents(kernel.over))
    is_small = isinstance(taps, int) and 1 < taps <= _MOST_TAPS
    has_rows = estimate(*extents(kernel.axes[:-2])) >= _FEWEST_ROWS
    if not is_small or not has_rows or kernel.along_reduction or kernel.broadcast_stores:
        return False
    is_short = sum(1 for _ in walk(*kernel.values())) <= _MOST_NODES
    loops = kernel.axes[-2], kernel.over[-1], kernel.axes[-1]
    steps = ([likely_step(load.indices[0], x) for x in loops] for load in loads(*kernel.operands))
    return is_short and any(min(column, tap) > lane for column, tap, lane in steps)


def window_code(kernel: ReduceKernel, machine: Machine) -> KernelCode:
    """Return the code for a windowed reduction. Each work item is one row of results."""
    cycles = estimate(*extents(kernel.axes[-2:] + kernel.over)) // machine.lanes + 1
    rows = Bands(kernel.axes[:-3], kernel.axes[-3], 1)
    return KernelCode(partial(_write, kernel, machine), rows, cycles)


def _write(kernel: ReduceKernel, machine: Machine) -> str:
    emitter, width = Emitter(kernel, machine), as_extent(kernel.axes[-2].extent)
    most = _MOST_NEIGHBOURS if len(kernel.reducer.start()) == 1 else _FEWEST_NEIGHBOURS
    count = min(range(_FEWEST_NEIGHBOURS, most + 1), key=lambda x: -(-estimate(width) // x))
    group, rest = Variable("group", width // count), width % count
    # What is left of a row of known width is one more group, and otherwise single columns.
    last, last_count = (
        (Variable("rest", 1), rest) if isinstance(rest, int) else (Variable("rest", rest), 1)
    )
    for _ in each_item(emitter, kernel.axes[:-2]):
        for loop, first, size in (group, 0, count), (last, group.extent * count, last_count):
            if loop.extent != 0 and size:
                with emitter.loop(loop):
                    columns = [first + loop.index * size + i for i in range(size)]
                    _neighbours(emitter, kernel, loop, columns, machine.lanes)
    return emitter.code.text()


class _Step(NamedTuple):
    """One tap of a row of the window, for one of the neighbours."""

    neighbour: int
    operands: list[Scalar]
    where: Conditions


def _neighbours(
    emitter: Emitter, kernel: ReduceKernel, loop: Variable, columns: list[Index], lanes: int
) -> None:
    """Emit the results at several `columns` together, which are in terms of `loop`.

    Expressions are hash-consed, so a load that two of them share is emitted once.
    """
    (column, channel), tap = kernel.axes[-2:], kernel.over[-1]
    along = [x for x in kernel.where if variables(x) & {column, tap}]
    across = tuple(x for x in kernel.where if x not in along)
    steps = []
    for (neighbour, x), number in itertools.product(
        enumerate(columns), range(estimate(tap.extent))
    ):
        place = {column: x, tap: number}
        operands = [rewrite(operand, indices=place) for operand in kernel.operands]
        steps.append(_Step(neighbour, operands, unproven(substitute(y, place) for y in along)))
    interior = Interior(
        (x for step in steps for x in step.operands),
        (*across, *(x for step in steps for x in step.where)),
        loop,
        kernel.axes[:-2],
        kernel.over[:-1],
    )
    is_all_border = high(loop.extent) <= 2  # A second copy would only slow the build.
    for _ in [None] if is_all_border else interior.versions(emitter):
        for _ in vectors(emitter, channel, lanes):
            _prefetch_next_row(emitter, kernel, columns)
            totals = [Accumulator(emitter, kernel.reducer, emitter.width) for _ in columns]
            for _ in nested(emitter, kernel.over[:-1], unroll=len(steps) <= _MOST_UNROLLED_STEPS):
                with emitter.where(across):  # A row in the padding is tested only once.
                    # Emitted outside the steps' own scopes, so that later steps can reuse them.
                    emitter.values([x for step in steps if not step.where for x in step.operands])
                    for step in steps:
                        totals[step.neighbour].step(step.operands, step.where)
            emitter.hoist_loads(kernel.stores, column)
            for x, total in zip(columns, totals, strict=True):
                with emitter.knowing(dict(zip(kernel.results, total.results(), strict=True))):
                    emitter.bind(column, x)
                    emitter.store(kernel.stores)


def _prefetch_next_row(emitter: Emitter, kernel: ReduceKernel, columns: list[Index]) -> None:
    """Prefetch what the results one row down will touch, which the hardware does not foresee."""
    row, column = kernel.axes[-3:-1]
    every_tap = itertools.product(*(range(estimate(tap.extent)) for tap in kernel.over))
    places = [(x, *taps) for taps in every_tap for x in columns]
    for access in (*loads(*kernel.operands), *kernel.targets()):
        if high(is_streamed(access)) >= 0 and row in access.variables <= set(kernel.loops()):
            here, below = (
                dict.fromkeys(at(access, (row, column, *kernel.over), (y, *x)) for x in places)
                for y in (row, row + 1)
            )
            with emitter.where((is_streamed(access),)):
                for load in (x for x in below if isinstance(x, Load) and x not in here):
                    first = Load(load.tensor, (emitter.first_lane(load.indices[0]),))
                    emitter.code.prefetch(emitter.address(first))
