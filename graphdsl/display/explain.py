"""Writes the text of `model.explain()`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import assert_never

from graphdsl.backends.interface import KernelInfo, Program
from graphdsl.compiler.costs import bytes_moved, flops
from graphdsl.compiler.passes.arena import place_buffers
from graphdsl.compiler.plan import (
    AttentionKernel,
    ContractKernel,
    Kernel,
    LoopKernel,
    MapKernel,
    Plan,
    ReduceKernel,
    UpdateKernel,
)
from graphdsl.display.markup import amount, counted
from graphdsl.ir.carry import Capacity, Carry
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.index import variables
from graphdsl.ir.shapes import abbreviated
from graphdsl.ir.tensor import Tensor


def explain(program: Program, heading: str, sizes: Sizes, states: Sequence[Tensor]) -> str:
    compiled = program.compiled
    if compiled is None:
        return "\n".join([heading, *(f"  {x.name}: {x.source}" for x in program.kernels)])
    plan = compiled.running
    work = sum(evaluate(flops(plan.kernels[number]), sizes) for number, _ in plan.launches(sizes))
    lines = [
        heading,
        f"{counted(len(plan.kernels), 'kernel')} a run, {amount(work, 'FLOP')}; "
        f"an arena of {amount(place_buffers(plan, sizes).size, 'B')}; "
        f"{counted(len(compiled.binding.kernels), 'kernel')} when weights are bound",
    ]
    if shown := [f"{x} = {size}" for x, size in sizes.items() if not isinstance(x, Capacity)]:
        lines.append(f"Figures are for {', '.join(shown)}")
    readers = {x: program.kernels[x + 1].name for pipeline in plan.pipelines for x in pipeline[:-1]}
    for number, (info, kernel) in enumerate(zip(program.kernels, plan.kernels, strict=True)):
        lines += ["", *_kernel_lines(plan, info, kernel, sizes)]
        if number in readers:
            lines.append(
                f"  pipelined with {readers[number]}, where a thread's share outgrows its cache"
            )
    if states:
        lines += ["", "State:", *map(_state_line, states, plan.carries)]
    if plan.missed_fusions:
        lines += ["", "Not fused:", *(f"  {refusal}" for refusal in plan.missed_fusions)]
    return "\n".join(lines)


def _state_line(state: Tensor, carry: Carry) -> str:
    if carry.axis is None:
        how = "never updated" if carry.is_in_place else "written whole at each run"
    else:
        room = carry.capacity if isinstance(carry.capacity, int) else "more as it is needed"
        how = f"appended to in place along axis {carry.axis}, with room for {room}"
    return f"  {state}, {how}"


def _kernel_lines(plan: Plan, info: KernelInfo, kernel: Kernel, sizes: Sizes) -> Iterator[str]:
    yield f"{info.name}: {', '.join(info.operators) or 'a copy'}"
    work, traffic = evaluate(flops(kernel), sizes), bytes_moved(kernel, sizes)
    yield f"  cost    {amount(work, 'FLOP')}, {amount(traffic, 'B')}"
    yield f"  tile    {_tiling(kernel, sizes)}"
    if kernel.step:
        yield f"  repeats {kernel.step.count} times, with its neighbours"
    for buffer in kernel.writes:
        yield f"  writes  {buffer.name}: {plan.layouts[buffer]}"


def _tiling(kernel: Kernel, sizes: Sizes) -> str:
    match kernel:
        case ContractKernel():
            sides = "".join(f"; partial {side.reducer} for each tile" for side in kernel.reductions)
            return f"{kernel.tile}{sides}"
        case AttentionKernel(attention=attention):
            rows, parts = (evaluate(x, sizes) for x in (attention.tile.rows, attention.tile.parts))
            skips = attention.row in variables(attention.begin) | variables(attention.end)
            skipping = "; keys that their position hides are skipped" * skips
            return f"{replace(attention.tile, rows=rows, parts=parts)}{skipping}"
        case ReduceKernel():
            over = " x ".join(abbreviated(axis.extent) for axis in kernel.over)
            vectors = "the reduction" if kernel.along_reduction else "the results"
            return f"{kernel.reducer} of {over} values, in vectors along {vectors}"
        case MapKernel() | UpdateKernel():
            return f"vectors along rows of {kernel.axes[-1].extent}"
        case LoopKernel(body=body):
            slices = " x ".join(abbreviated(axis.extent) for axis in kernel.axes)
            blocks = f"{slices} blocks that each take" if slices else "1 block that takes"
            steps = f"{abbreviated(kernel.counter.count)} steps of {counted(len(body), 'stage')}"
            stages = "".join(f"\n    {x.kind}: {_tiling(x, sizes)}" for x in body)
            return f"persistent, with {blocks} {steps}{stages}"
        case _:
            assert_never(kernel)
