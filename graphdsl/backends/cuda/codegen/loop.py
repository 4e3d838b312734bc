"""Generates the hooks for loop.cuh, which runs all the kernels of a loop in one launch."""

from graphdsl.backends.cuda.codegen.hooks import (
    Hooks,
    Indirect,
    KernelCode,
    linearize,
    widest_vector,
)
from graphdsl.backends.cuda.codegen.map_reduce import describe_map, describe_reduce
from graphdsl.backends.cuda.runtime.driver import Card
from graphdsl.compiler.plan import LoopKernel, MapKernel
from graphdsl.ir.shapes import estimate, extents

_THREADS = 512
"""The most that leave each thread 128 registers."""
_SHORTEST_TEAM = 8
"""This many threads' vectors fill a line of the cache."""


def loop_code(kernel: LoopKernel, indirect: Indirect, card: Card) -> KernelCode:
    """Return a loop's code, with a block for each slice and a struct of hooks for each kernel."""
    hooks, (slice, indices) = Hooks(kernel, indirect), linearize("slice", kernel.axes)
    hooks.counters(slice=slice, iteration=kernel.counter)
    hooks.sizes(iterations=kernel.counter.count)
    names, most_shared = list[str](), 0
    for stage in kernel.rewritten(indices=indices).body:
        names.append(f"Stage{len(names)}")
        with hooks.subclass(names[-1]):
            if isinstance(stage, MapKernel):
                # The next kernel waits for this one, so vectors must not leave threads idle.
                width = widest_vector(stage.writes)
                while width > 1 and estimate(*extents(stage.axes)) < width * _THREADS:
                    width //= 2
                blocks, shared = describe_map(hooks, stage, _THREADS, width), 0
            else:
                blocks, shared = describe_reduce(hooks, stage, card, _THREADS, _team_size)
            hooks.constants(REDUCES=not isinstance(stage, MapKernel), USES_SHARED_MEMORY=shared > 0)
            hooks.sizes(blocks=blocks)
        most_shared = max(most_shared, shared)
    run, skeletons = f"run_loop<{', '.join(names)}>", ["map", "merge", "reduce", "loop"]
    return hooks.code("loop", skeletons, run, slice.extent, _THREADS, most_shared)


def _team_size(items: int, steps: int, along_reduction: bool, card: Card) -> int:
    """Return the threads that share an item: enough to coalesce their loads and to fill a block."""
    team, least = 1, _SHORTEST_TEAM if along_reduction else 1
    while 2 * team <= steps and (team < least or 2 * team * items <= _THREADS):
        team *= 2
    return team
