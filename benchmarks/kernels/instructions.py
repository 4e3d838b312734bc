"""The instructions that a warp executes in each kernel, by phase."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from benchmarks.kernels.machine_code import MachineCode, inspect
from benchmarks.kernels.walk import ARCHITECTURE, walk
from benchmarks.timing import print_heading, print_row
from graphdsl.backends.cuda.codegen.hooks import KernelCode
from graphdsl.backends.cuda.executable import generate
from graphdsl.backends.cuda.simulator import SIMULATED_CARD
from graphdsl.compiler.plan import ContractKernel, Kernel, Plan, tile_counts
from graphdsl.ir.evaluation import Sizes, evaluate

PHASES = ("fetch", "prologue", "multiply", "epilogue", "statistics", "other")
_PHASE_OF_FUNCTION = {
    "Staging": "fetch",
    "fetch": "fetch",
    "input": "prologue",
    "apply_prologue": "prologue",
    "widen": "prologue",
    "TensorMicrokernel": "multiply",
    "multiply": "multiply",
    "write_sums": "epilogue",
    "run": "epilogue",
    "start": "statistics",
    "start_run": "statistics",
    "accumulate": "statistics",
    "end_run": "statistics",
    "reduce": "statistics",
}
"""An instruction belongs to the innermost of these functions that it was inlined from."""
_PHASE_IN_ATTENTION = {
    "fetch": "fetch",
    "complete": "fetch",
    "compute": "prologue",
    "visit_keys": "multiply",
    "apply_formula": "statistics",
    "weigh": "statistics",
    "take": "statistics",
    "give_back": "statistics",
    "write_states": "epilogue",
    "finish": "epilogue",
}
_PHASES_OF_KIND = {"contract": _PHASE_OF_FUNCTION, "attention": _PHASE_IN_ATTENTION}
_MOST_OUTER = 4
_SOME_ADDRESS = 2**40

LEGEND = """
Instructions are those that one warp executes in an interior block, found by following NVRTC's
machine code for sm_90. A network's row is the mean over the warps of its matrix kernels.
Fetch is the copies to shared memory and their addresses. Prologue is the arithmetic on the input,
with the loads of one that cannot be copied. Multiply is the rest of the main loop.
In attention, statistics are the scores and their softmax."""


@dataclass(frozen=True)
class Executed:
    """What a warp executes, as a mean over `warps` warps."""

    warps: int
    counts: Mapping[tuple[str, str], float]
    """By phase and by the instruction's name."""

    def count(self, phase: str | None = None, name: str | None = None) -> float:
        every = self.counts.items()
        return sum(n for (p, x), n in every if phase in (None, p) and name in (None, x))

    def per_hmma(self, phase: str | None = None) -> float:
        return self.count(phase) / self.count(name="HMMA")


@dataclass(frozen=True)
class Walked:
    """One kernel of a plan."""

    number: int
    kernel: Kernel
    blocks: int
    machine_code: MachineCode
    executed: Executed
    bounds_tests: float
    """The integer comparisons in the epilogue's loop over pixels, once the sums are ready."""


def walk_kernels(
    plan: Plan, numbers: Iterable[int] | None = None, sizes: Sizes | None = None
) -> list[Walked]:
    """Compile some of a plan's kernels, or else all, and count what each executes."""
    kernels = {x: plan.kernels[x] for x in numbers or range(len(plan.kernels))}
    io_buffers = {*plan.inputs, *plan.outputs}
    codes = {x: generate(kernel, io_buffers, SIMULATED_CARD) for x, kernel in kernels.items()}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sources = dict.fromkeys(code.text.source for code in codes.values())
        builds = {source: pool.submit(inspect, source, ARCHITECTURE) for source in sources}
    return [
        _walk_kernel(x, kernels[x], code, builds[code.text.source].result(), sizes or {})
        for x, code in codes.items()
    ]


def mean(walked: Sequence[Walked]) -> Executed:
    """Return the mean over every warp of these kernels."""
    warps, counts = sum(x.executed.warps for x in walked), Counter[tuple[str, str]]()
    for one in (x.executed for x in walked):
        counts.update({key: n * one.warps / warps for key, n in one.counts.items()})
    return Executed(warps, counts)


def table(plans: Iterable[tuple[str, str, Plan]], *, each: bool) -> None:
    """Print a row for each network and precision, and with `each` for every kernel."""
    titles = (*map(str.title, PHASES), "All", "HMMA", "Fetch for each HMMA", "All for each HMMA")
    print_heading("Network", "Precision", "Blocks", *titles)
    for title, precision, plan in plans:
        walked = walk_kernels(plan)
        some = [x for x in walked if x.kernel.kind in _PHASES_OF_KIND]
        print_row(title, precision, sum(x.blocks for x in some), *_cells(mean(some)))
        for one in walked if each else ():
            name = f"{one.number} {one.kernel.kind}"
            print_row(name, precision, one.blocks, *_cells(one.executed))
    print(LEGEND)


def _cells(executed: Executed) -> list[str]:
    products = executed.count(name="HMMA")
    counts = (*map(executed.count, PHASES), executed.count(), products)
    ratios = (f"{executed.per_hmma(x):.2f}" if products else "-" for x in ("fetch", None))
    return [*(f"{x:,.0f}" for x in counts), *ratios]


def _walk_kernel(
    number: int, kernel: Kernel, code: KernelCode, machine_code: MachineCode, sizes: Sizes
) -> Walked:
    blocks, threads = evaluate(code.blocks, sizes), code.text.threads
    arguments = [_SOME_ADDRESS] * len(kernel.buffers) + [sizes[x] for x in kernel.symbols]
    chosen = _interior_blocks(kernel, blocks, sizes)
    times = np.mean([walk(machine_code.instructions, threads, x, arguments) for x in chosen], 0)
    functions, phases = _functions_of_lines(code.text.source), _PHASES_OF_KIND.get(kernel.kind, {})
    counts, bounds_tests = Counter[tuple[str, str]](), 0.0
    for instruction, count in zip(machine_code.instructions, times, strict=True):
        callers = [functions[line - 1] for line in instruction.lines]
        phase = next((phases[x] for x in callers if x in phases), "other")
        # The clearing of the sums has no line of its own, and would count with what precedes it.
        if instruction.name == "CS2R" and phase in ("fetch", "prologue"):
            phase = "multiply"
        counts[phase, instruction.name] += count
        if (phase, instruction.name) == ("epilogue", "ISETP") and "finish_pixels" in callers:
            bounds_tests += count
        elif instruction.name == "BAR" and phase != "statistics":
            # The test of the whole tile may be moved above the barrier, with a pixel's line.
            bounds_tests = 0
    executed = Executed(blocks * threads // 32, +counts)
    return Walked(number, kernel, blocks, machine_code, executed, bounds_tests)


def _interior_blocks(kernel: Kernel, blocks: int, sizes: Sizes) -> list[int]:
    """Return the middle block, or a contraction's middle tile at its first few outer indices."""
    if not isinstance(kernel, ContractKernel):
        return [(blocks - 1) // 2]
    down, across, channel_blocks = (evaluate(x, sizes) for x in tile_counts(kernel.contract))
    middle = ((down - 1) // 2 * across + (across - 1) // 2) * channel_blocks
    return list(range(middle, blocks, down * across * channel_blocks))[:_MOST_OUTER]


def _functions_of_lines(source: str) -> list[str]:
    """Return the name of the function that each line lies in or follows."""
    names = [""]
    for line in source.split("\n"):
        head = re.search(r"(?:INLINE|__global__|__device__) .*?(\w+)\(", line)
        names.append(head[1] if head else names[-1])
    return names[1:]
