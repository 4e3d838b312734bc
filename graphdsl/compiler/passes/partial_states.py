"""The pass that puts the fields of a side reduction's partial states side by side in one buffer.

A state of moments is then 16 neighbouring bytes. So a GPU can merge each channel's states in a
block of its own, with one load for each, where four buffers would take four sectors of memory.
"""

from dataclasses import replace

from graphdsl.compiler.plan import ContractKernel, Plan
from graphdsl.ir.scalar import Load
from graphdsl.ir.tensor import Tensor


def interleave_states(plan: Plan) -> Plan:
    """Return the plan with one buffer for each state whose fields can make one aligned vector."""
    places: dict[Tensor, tuple[Tensor, int, int]] = {}
    layouts = dict(plan.layouts)
    for side in (x for k in plan.kernels if isinstance(k, ContractKernel) for x in k.reductions):
        fields = [target.tensor for target in side.targets]
        first, count = fields[0], len(fields)
        if count in (2, 4) and all(x.dtype == first.dtype for x in fields):
            buffer = Tensor(first.name.removesuffix("0"), (first.shape[0] * count,), first.dtype)
            places |= {field: (buffer, count, number) for number, field in enumerate(fields)}
            layouts[buffer] = f"{layouts[first]}, {count} fields side by side"

    def moved(load: Load) -> Load:
        if load.tensor not in places:
            return load
        buffer, count, number = places[load.tensor]
        return Load(buffer, (load.indices[0] * count + number,))

    return replace(
        plan,
        kernels=tuple(x.rewritten(moved) if places.keys() & x.buffers else x for x in plan.kernels),
        layouts={buffer: words for buffer, words in layouts.items() if buffer not in places},
        results=tuple({x: moved(load) for x, load in found.items()} for found in plan.results),
    )
