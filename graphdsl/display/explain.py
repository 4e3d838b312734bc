"""Writes the text of `model.explain()`."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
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
from graphdsl.graph.schedule import Actions, Cut, Schedule, Stage
from graphdsl.ir.carry import Capacity, Carry
from graphdsl.ir.control import Branch, Measure, Repeat
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.index import Symbol, variables
from graphdsl.ir.shapes import abbreviated
from graphdsl.ir.tensor import Tensor


def explain(
    schedule: Schedule, programs: Mapping[Stage, Program], sizes: Sizes, states: Sequence[Tensor]
) -> str:
    """Describe the program of each stage, after an outline of the stages if there are several."""
    if not schedule.prelude:
        return _explain_program(programs[schedule.last], sizes, states)
    numbers = {stage: number for number, stage in enumerate(programs)}
    parts = ["\n".join(_outline((*schedule.prelude, schedule.last), numbers))]
    for stage, program in programs.items():
        own = {
            x: size
            for x, size in sizes.items()
            if Symbol(str(x)) in stage.symbols or isinstance(x, Capacity)
        }
        text = _explain_program(program, own, states if stage is schedule.last else ())
        parts.append(f"Stage {numbers[stage]}\n{textwrap.indent(text, '  ')}")
    return "\n\n".join(parts)


def _outline(actions: Actions, numbers: Mapping[Stage, int]) -> Iterator[str]:
    """Yield a line for each stage and for what the host does between them, indented as code."""

    def part(title: str, inner: Actions) -> Iterator[str]:
        lines = [f"  {x}" for x in _outline(inner, numbers)]
        yield from [title, *lines] if lines else [f"{title} nothing to compute"]

    for action in actions:
        match action:
            case Stage(is_formula=False):
                operators = dict.fromkeys(x.operator for x in action.graph.primitives if x.operator)
                yield f"stage {numbers[action]}: {counted(len(operators), 'operator')}"
            case Cut(control=Measure(symbols=[size])):
                yield f"{size} = the size from {action.operator}"
            case Cut(control=Branch()):
                yield from part(f"if {action.operator}:", action.parts[0])
                yield from part("else:", action.parts[1])
            case Cut(control=Repeat(count=count, conditions=conditions)):
                bounds = [f"{count} times"] * (count is not None) + [
                    "while its condition holds"
                ] * bool(conditions)
                yield from (
                    part(f"before the first round of {action.operator}:", action.parts[0])
                    if action.parts[0]
                    else ()
                )
                yield from part(f"repeat {action.operator} {' or '.join(bounds)}:", action.parts[1])


def _explain_program(program: Program, sizes: Sizes, states: Sequence[Tensor]) -> str:
    compiled = program.compiled
    if compiled is None:
        return "\n".join(f"  {x.name}: {x.source}" for x in program.kernels)
    plan = compiled.running
    work = sum(evaluate(flops(plan.kernels[number]), sizes) for number, _ in plan.launches(sizes))
    lines = [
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
