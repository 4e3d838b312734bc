"""The hooks for map.cuh and reduce.cuh."""

from collections.abc import Set

from graphdsl.backends.cuda.driver import Card
from graphdsl.backends.cuda.hooks import Hooks, KernelCode, States, numbered, vector_width
from graphdsl.backends.cuda.printer import Printer
from graphdsl.backends.cuda.syntax import type_name
from graphdsl.compiler.plan import Kernel, ReduceKernel, UpdateKernel, result
from graphdsl.ir.index import ceil_divide
from graphdsl.ir.shapes import estimate
from graphdsl.ir.tensor import Tensor

_THREADS = 256
_THREADS_TO_FILL = 1024
"""About this many threads on each multiprocessor hide the latency of memory."""


def map_code(kernel: Kernel, movable: Set[Tensor]) -> KernelCode:
    narrowest = min(buffer.dtype.itemsize for buffer in kernel.writes)
    width = vector_width(kernel.axes[-1], 8 if narrowest < 4 else 4)
    item, indices = numbered("item", kernel.axes, width)
    hooks = Hooks(kernel, movable)
    hooks.sizes(items=item.extent)
    with hooks.function("void compute()", item, width=width) as code:
        code.store(kernel.rewritten(indices=indices).stores)
    text = hooks.text("map", ["map"], "run_map", _THREADS, 0)
    return KernelCode(text, ceil_divide(item.extent, _THREADS))


def update_code(kernel: UpdateKernel, movable: Set[Tensor]) -> KernelCode:
    """One thread makes all the steps of an item, which keeps them in order."""
    (item, kept), (step, ordered) = numbered("item", kernel.axes), numbered("step", kernel.over)
    hooks = Hooks(kernel, movable)
    hooks.sizes(items=item.extent, steps=step.extent)
    with hooks.function("void compute()", item) as code:
        code.know(step, "step")
        with code.block("for (Index step = 0; step < steps(); ++step)"):
            code.value(kernel.rewritten(indices=kept | ordered).statement)
    text = hooks.text("update", ["map"], "run_map", _THREADS, 0)
    return KernelCode(text, ceil_divide(item.extent, _THREADS))


def reduce_code(kernel: ReduceKernel, movable: Set[Tensor], card: Card) -> KernelCode:
    along = kernel.along_reduction
    width = vector_width((kernel.over if along else kernel.axes)[-1], 4)
    results = 1 if along else width
    item, kept = numbered("item", kernel.axes, results)
    step, reduced = numbered("step", kernel.over, width if along else 1)
    team = _team_size(estimate(item.extent), estimate(step.extent), along, card)
    moved = kernel.rewritten(indices=kept | reduced)

    hooks = Hooks(kernel, movable)
    hooks.constants(WIDTH=width, TEAM=team, ALONG_REDUCTION=along, SWEEPS=bool(kernel.sweeps))
    hooks.constants(RUN_LENGTH=kernel.run_length or 0)
    hooks.sizes(items=item.extent, steps=step.extent)
    states = States(hooks, [kernel.reducer])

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

    with hooks.function("void accumulate(State* states)", item, step, width=width) as code:
        states.step(code, 0, moved.operands, moved.where)
    with hooks.function("void finish(const State* states)", item, width=results) as code:
        finish(code)
        code.store(moved.stores)
    if kernel.sweeps:
        with hooks.function("void sweep(const State* states)", item, step, width=width) as code:
            finish(code)
            code.store(moved.sweeps)
    shared = _THREADS * results * states.size if team > 1 else 0
    text = hooks.text("reduce", ["merge", "reduce"], "run_reduce", _THREADS, shared)
    return KernelCode(text, ceil_divide(item.extent, _THREADS // team))


def _team_size(items: int, steps: int, along_reduction: bool, card: Card) -> int:
    """More threads share an item while the card has room and each keeps a few steps."""
    team = 1
    while team < _THREADS:
        coalesces = along_reduction and team < 32 and 2 * team <= steps
        fills = items * team < card.multiprocessors * _THREADS_TO_FILL and 16 * team <= steps
        if not coalesces and not fills:
            break
        team *= 2
    return team
