"""Generates the hooks for map.cuh and reduce.cuh, which compute maps, updates and reductions."""

from collections.abc import Callable
from dataclasses import replace

from graphdsl.backends.cuda.codegen.hooks import (
    Hooks,
    Indirect,
    KernelCode,
    linearize,
    vector_width,
    widest_vector,
)
from graphdsl.backends.cuda.codegen.printer import Printer
from graphdsl.backends.cuda.codegen.states import States, first_field
from graphdsl.backends.cuda.codegen.syntax import type_name
from graphdsl.backends.cuda.runtime.driver import Card
from graphdsl.compiler.plan import MapKernel, ReduceKernel, UpdateKernel, result
from graphdsl.ir.index import Index, Variable, ceil_divide, high, product
from graphdsl.ir.primitives import previous
from graphdsl.ir.reducers import VALUES_IN_RUN, Merge, Partial, WeightedExponentials
from graphdsl.ir.scalar import split_break
from graphdsl.ir.shapes import estimate, unproven

_THREADS = 256
_THREADS_TO_FILL = 1024
"""About this many threads on each multiprocessor hide the latency of memory."""
_PARTS_AT_ONCE = 16
"""The threads that share the merging of one result of attention, if its keys are in many parts."""
LARGEST_WINDOW = 25
"""A window of up to this many taps is unrolled."""


def map_code(kernel: MapKernel, indirect: Indirect) -> KernelCode:
    hooks = Hooks(kernel, indirect)
    blocks = describe_map(hooks, kernel, _THREADS, widest_vector(kernel.writes))
    return hooks.code("map", ["map"], "run_map", blocks, _THREADS, 0)


def describe_map(hooks: Hooks, kernel: MapKernel, threads: int, most: int) -> Index:
    """Add a map's hooks, with a thread for each vector of up to `most` lanes. Return its blocks.

    A map with a single loop uses full vectors whatever its length, and one more thread for the
    rest.
    """
    last = kernel.axes[-1]
    width = (
        most if len(kernel.axes) == 1 and estimate(last.extent) > most else vector_width(last, most)
    )
    item, indices = linearize("item", kernel.axes, width)
    has_rest = vector_width(last, most) < width
    items = ceil_divide(last.extent, width) if has_rest else item.extent
    number = Variable("item", items)
    hooks.sizes(items=items)
    with hooks.function("void compute()", number, width=width) as code:
        with code.where(unproven([item.extent - 1 - number] * has_rest)):
            code.know(item, "item")
            code.store(kernel.rewritten(indices=indices).stores if item.extent != 0 else ())
        if has_rest:
            rest = kernel.rewritten(indices={last: item.extent * width + code.lane})
            within = (last.extent - 1 - item.extent * width - code.lane, number - item.extent)
            code.store([replace(x, where=x.where + within) for x in rest.stores])
    return ceil_divide(items, threads)


def update_code(kernel: UpdateKernel, indirect: Indirect) -> KernelCode:
    """Return an update's code. One thread makes all the steps of an item, so they stay in order."""
    (item, kept), (step, ordered) = linearize("item", kernel.axes), linearize("step", kernel.over)
    statement, breaks = split_break(kernel.rewritten(indices=kept | ordered).statement)
    hooks = Hooks(kernel, indirect)
    hooks.sizes(items=item.extent, steps=step.extent)
    with hooks.function("void compute()", item) as code:
        code.know(step, "step")
        code.know(previous(statement.dtype), "previous")
        code.line(f"[[maybe_unused]] {type_name(statement.dtype)} previous = 0;")
        with code.block("for (Index step = 0; step < steps(); ++step)"):
            ends = [code.value(x) for x in breaks]
            code.line(f"previous = {code.value(statement)};")
            for depth, end in enumerate(ends):
                # The loops are flattened, so one is left by going to its last step.
                span = product(x.extent for x in kernel.over[depth:])
                with code.block(f"if ({end})"):
                    code.line(f"step = {code.index(step // span * span + span - 1)};")
                    code.line("continue;")
    return hooks.code("update", ["map"], "run_map", ceil_divide(item.extent, _THREADS), _THREADS, 0)


def reduce_code(kernel: ReduceKernel, indirect: Indirect, card: Card) -> KernelCode:
    hooks = Hooks(kernel, indirect)
    blocks, shared = describe_reduce(hooks, kernel, card, _THREADS, team_size)
    return hooks.code("reduce", ["merge", "reduce"], "run_reduce", blocks, _THREADS, shared)


def describe_reduce(
    hooks: Hooks,
    kernel: ReduceKernel,
    card: Card,
    threads: int,
    choose_team: Callable[[int, int, bool, Card], int],
) -> tuple[Index, int]:
    """Add a reduction's hooks, and return its blocks and the shared bytes of each."""
    along = kernel.along_reduction
    width = vector_width(
        (kernel.over if along else kernel.axes)[-1], widest_vector(kernel.writes + kernel.reads)
    )
    while not along and threads * width * 8 * len(kernel.reducer.start()) >= card.shared_bytes:
        width //= 2
    is_merge = isinstance(kernel.reducer, Merge)
    if is_merge and first_field(kernel.operands) is not None:  # Each state is a vector already.
        width = 1
    results = 1 if along else width
    item, kept = linearize("item", kernel.axes, results)
    step, reduced = linearize("step", kernel.over, width if along else 1)
    steps = estimate(step.extent)
    team = choose_team(estimate(item.extent), steps, along, card)
    if merges_keys := isinstance(kernel.reducer, WeightedExponentials):
        # It has work only on a long cache, which need not be the likely one.
        steps = int(min(high(step.extent), _PARTS_AT_ONCE))
    # A merge has little to read and its successor waits for it, so it spreads over every
    # multiprocessor even if that leaves a thread a single step.
    while (is_merge or merges_keys) and team < min(threads, steps):
        if estimate(item.extent) * team >= card.multiprocessors * threads:
            break
        team *= 2
    moved = kernel.rewritten(indices=kept | reduced)

    hooks.constants(
        WIDTH=width, TEAM=team, ALONG_REDUCTION=along, BROADCASTS=bool(kernel.broadcast_stores)
    )
    is_window = team == 1 and isinstance(step.extent, int) and step.extent <= LARGEST_WINDOW
    hooks.constants(
        RUN_LENGTH=VALUES_IN_RUN,
        RUN_LEVELS=sum(high(step.extent) > 2 * team * VALUES_IN_RUN**x for x in (1, 2)),
        WINDOW=estimate(step.extent) if is_window and step.extent else 0,
    )
    hooks.sizes(items=item.extent, steps=step.extent)
    states = States(hooks, [kernel.reducer], is_wide=is_merge)

    def finish(code: Printer) -> None:
        """Turn the states into the results that the epilogue reads."""
        parts = kernel.reducer.finish(states.read(code, 0, "states[lane]"))
        for number, part in enumerate(parts):
            name = f"result{number}"
            code.line(f"Vector<{type_name(part.dtype)}, {results}> {name};")
            code.know(result(number, part.dtype), f"{name}[{'0' if along else 'lane'}]")
        with code.block(f"for (int lane = 0; lane < {results}; ++lane)"):
            for number, part in enumerate(parts):
                code.line(f"result{number}[lane] = {code.value(part)};")

    # A reducer may have a cheaper form for a few elements, as a row of a layer's normalisation is.
    each = -(-int(min(high(step.extent), 2**62)) // team)
    is_short = along and each > 0 and not isinstance(kernel.reducer.for_run(each * width), Partial)
    hooks.constants(SHORT_STEPS=each if is_short else 0)
    if is_short:
        runs = states.add_runs(each * width)
        with hooks.function("void accumulate(Run& run)", item, step, width=width) as code:
            runs.step(code, 0, moved.operands, moved.where, "run")
    else:
        with hooks.function("void accumulate(State* states)", item, step, width=width) as code:
            states.step(code, 0, moved.operands, moved.where)
    with hooks.function("void finish(const State* states)", item, width=results) as code:
        finish(code)
        code.store(moved.stores)
    if kernel.broadcast_stores:
        with hooks.function("void broadcast(const State* states)", item, step, width=width) as code:
            finish(code)
            code.store(moved.broadcast_stores)
    # Neighbours within a warp merge in registers.
    shared = states.shared_bytes(threads, results) if team > (32 if along else 1) else 0
    return ceil_divide(item.extent, threads // team), shared


def team_size(items: int, steps: int, along_reduction: bool, card: Card) -> int:
    """Return how many threads share one item of a reduction.

    The team grows until its loads coalesce and the GPU is full, while each thread has enough steps.
    """
    team = 1
    while team < _THREADS:
        coalesces = along_reduction and team < 32 and 2 * team <= steps
        fills = items * team < card.multiprocessors * _THREADS_TO_FILL and 16 * team <= steps
        if not coalesces and not fills:
            break
        team *= 2
    return team
