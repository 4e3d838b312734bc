"""Chooses how wide a streaming kernel's vectors are, and how it takes the end of a row."""

from graphdsl.backends.cpu.codegen.emitter import WIDEST_SHUFFLED_STEP
from graphdsl.backends.cpu.codegen.machine import Machine
from graphdsl.compiler.plan import Kernel, MapKernel, ReduceKernel, UpdateKernel
from graphdsl.ir.index import Index, Variable, substitute, variables
from graphdsl.ir.scalar import (
    Break,
    Call,
    Guard,
    IndexValue,
    Load,
    Lookup,
    Scalar,
    loads,
    narrow_type_of,
    walk,
)
from graphdsl.ir.shapes import estimate, extents, likely_step

_CHAINS = 4
"""How many vectors a light reduction takes at once, to hide the latency of its steps."""
_LIGHT = 8
"""The most nodes that the operands of a light reduction have."""


def map_width(kernel: MapKernel, machine: Machine) -> int:
    """Return a map's number of lanes, which is more for narrow types, or 1 for scalar code."""
    nodes, axis = list(walk(*kernel.values())), kernel.axes[-1]
    steps = [likely_step(x.indices[0], axis) for x in nodes if isinstance(x, Load)]
    is_copy = not any(isinstance(x, Call | Lookup) for x in nodes)
    if is_copy and min(steps, default=0) > WIDEST_SHUFFLED_STEP:
        return 1  # Vectors would just make a strided copy slow to compile.
    is_long = isinstance(axis.extent, int) and axis.extent >= 16 * machine.lanes
    if (is_long and _is_dense(kernel, axis, (-1, 1))) or _masks_any_length(kernel, axis, machine):
        is_narrow = is_copy and all(map(narrow_type_of, kernel.values()))
        sizes = [x.dtype.itemsize for x in (kernel.writes if is_narrow else nodes)]
        return 4 * machine.lanes // min(max(sizes), 4)
    return machine.lanes


def reduce_width(kernel: ReduceKernel, machine: Machine) -> int:
    """Return the lanes of a reduction's vectors, along whichever axis they run."""
    axis, nodes = (
        (kernel.over if kernel.along_reduction else kernel.axes)[-1],
        [*walk(*kernel.operands)],
    )
    is_light = len(kernel.reducer.start()) == 1 and len(nodes) <= _LIGHT
    if not is_light or kernel.broadcast_stores or not _is_dense(kernel, axis):
        return machine.lanes
    width = _CHAINS * machine.lanes
    is_long = estimate(axis.extent) >= 8 * width and estimate(*extents(kernel.over)) >= width
    are_bytes = all(x.dtype.itemsize == 1 for x in nodes)
    return (
        width
        if is_long or (are_bytes and _masks_any_length(kernel, axis, machine))
        else machine.lanes
    )


def update_width(kernel: UpdateKernel, machine: Machine) -> int:
    """Return 1 if an update's lanes would be stored one by one, which scalar code does faster.

    So does one whose items leave their loops at different steps.
    """
    last, lookups = kernel.axes[-1], (x for x in walk(kernel.statement) if isinstance(x, Lookup))
    moved = {x.variable for x in lookups if last in x.operands[0].variables}
    scatters = any(
        likely_step(x.indices[0], last) != 1 or x.variables & moved for x in kernel.targets()
    )
    return 1 if scatters or isinstance(kernel.statement, Break) else machine.lanes


def can_mask(kernel: Kernel, axis: Variable, machine: Machine) -> bool:
    """Whether a masked vector along `axis` would take one instruction for each access."""
    accesses = (x for x in (*kernel.targets(), *loads(*kernel.values())) if axis in x.variables)
    return _is_dense(kernel, axis) and all(machine.masks(x.tensor.dtype.itemsize) for x in accesses)


def _masks_any_length(kernel: Kernel, axis: Variable, machine: Machine) -> bool:
    return not isinstance(axis.extent, int) and can_mask(kernel, axis, machine)


def _is_dense(kernel: Kernel, axis: Variable, steps: tuple[int, ...] = (1,)) -> bool:
    """Whether each access that moves along `axis` does so by one of `steps`, and is no gather."""

    def is_even(node: Scalar) -> bool:
        if isinstance(node, Lookup):
            return axis not in node.operands[0].variables
        if isinstance(node, Guard):
            return not any(axis in variables(x) for x in node.indices)
        return not isinstance(node, Load | IndexValue) or _step(node.indices[0], axis) in (
            0,
            *steps,
        )

    return all(map(is_even, walk(*kernel.targets(), *kernel.values())))


def _step(index: Index, axis: Variable) -> Index:
    return substitute(index, {axis: axis + 1}) - index
