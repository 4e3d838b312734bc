"""Gives each temporary buffer an offset in one block of memory, by lifetime."""

from collections.abc import Mapping
from dataclasses import dataclass

from graphdsl.compiler.plan import Plan
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.tensor import Tensor

ALIGNMENT = 256


@dataclass(frozen=True)
class Arena:
    offsets: Mapping[Tensor, int]
    size: int


def byte_size(buffer: Tensor, sizes: Sizes) -> int:
    return evaluate(buffer.shape[0], sizes) * buffer.dtype.itemsize


def place_buffers(plan: Plan, sizes: Sizes) -> Arena:
    """Each buffer takes the lowest gap that is free from its first kernel to its last.

    A loop counts as one kernel, since its first runs again after its last.
    """
    uses = [[x for number in run for x in plan.kernels[number].buffers] for run in plan.stretches]
    last_use = {buffer: used for used in uses for buffer in used}
    temporaries = set(plan.temporaries)
    offsets: dict[Tensor, int] = {}
    live: dict[Tensor, tuple[int, int]] = {}
    peak = 0
    for used in uses:
        for buffer in used:
            if buffer in temporaries and buffer not in offsets:
                size = -(-byte_size(buffer, sizes) // ALIGNMENT) * ALIGNMENT
                start = 0
                for begin, end in sorted(live.values()):
                    if begin - start >= size:
                        break
                    start = max(start, end)
                offsets[buffer], live[buffer] = start, (start, start + size)
                peak = max(peak, start + size)
        for buffer in used:
            if last_use[buffer] is used:
                live.pop(buffer, None)
    return Arena(offsets, peak)
