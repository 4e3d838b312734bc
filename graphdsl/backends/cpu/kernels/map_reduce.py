"""The templates for maps, updates and reductions, which stream through memory once."""

import contextlib
from functools import partial

from graphdsl.backends.cpu.codegen.accumulator import Accumulator
from graphdsl.backends.cpu.codegen.borders import Interior
from graphdsl.backends.cpu.codegen.emitter import Emitter
from graphdsl.backends.cpu.codegen.function import LINE_BYTES
from graphdsl.backends.cpu.codegen.loops import KernelCode, Partition, masked_rest, nested, vectors
from graphdsl.backends.cpu.codegen.machine import Machine
from graphdsl.backends.cpu.contraction.prefetching import is_streamed
from graphdsl.backends.cpu.kernels.two_pass import suits_two_passes, two_pass_code
from graphdsl.backends.cpu.kernels.vector_shapes import (
    can_mask,
    map_width,
    reduce_width,
    update_width,
)
from graphdsl.backends.cpu.kernels.windows import is_windowed, window_code
from graphdsl.compiler.plan import Kernel, MapKernel, ReduceKernel, UpdateKernel
from graphdsl.ir.index import Variable, as_extent, substitute
from graphdsl.ir.primitives import previous
from graphdsl.ir.scalar import Load, Lookup, constant, loads, split_break, walk
from graphdsl.ir.shapes import estimate, extents, likely_step

_MISS_CYCLES, _LINE_ELEMENTS, _CACHED_ELEMENTS = 40, 8, 8192
_ROWS_AHEAD = 48


def map_code(kernel: MapKernel, machine: Machine) -> KernelCode:
    width, masks = map_width(kernel, machine), can_mask(kernel, kernel.axes[-1], machine)
    is_interleaved = _is_interleaved(kernel, machine.lanes)
    width = machine.lanes if is_interleaved else width
    partition = Partition(kernel.axes, width, _cycles(kernel), is_interleaved, masks=masks)
    write = partial(_write_map, kernel, machine, partition)
    return KernelCode(write, partition.bands, partition.cycles, least_cycles=_cycles(kernel))


def update_code(kernel: UpdateKernel, machine: Machine) -> KernelCode:
    cycles = estimate(*extents(kernel.over)) * _cycles(kernel)
    masks = can_mask(kernel, kernel.axes[-1], machine)
    partition = Partition(kernel.axes, update_width(kernel, machine), cycles, masks=masks)
    write = partial(_write_update, kernel, machine, partition)
    return KernelCode(write, partition.bands, partition.cycles)


def reduce_code(kernel: ReduceKernel, machine: Machine) -> KernelCode:
    """Return a reduction's code, from the window or two-pass template where one applies."""
    is_plain = not kernel.along_reduction and not kernel.broadcast_stores
    is_interleaved = is_plain and _is_interleaved(kernel, machine.lanes)
    if is_windowed(kernel) and not is_interleaved:
        return window_code(kernel, machine)
    if suits_two_passes(kernel):
        return two_pass_code(kernel, machine, _cycles(kernel))
    width = reduce_width(kernel, machine)
    outer, inner = (1, width) if kernel.along_reduction else (width, 1)
    steps = estimate(*extents(kernel.over)) // inner + 1
    waits = _MISS_CYCLES * machine.lanes * _far_apart_loads(kernel)
    cycles = steps * (_cycles(kernel) * width // machine.lanes + waits)
    masks = can_mask(kernel, kernel.axes[-1], machine)
    partition = Partition(kernel.axes, outer, cycles, is_interleaved, masks=masks)
    return KernelCode(
        partial(_write_reduce, kernel, machine, partition, inner), partition.bands, partition.cycles
    )


def _write_map(kernel: MapKernel, machine: Machine, partition: Partition) -> str:
    emitter = Emitter(kernel, machine)
    interior = Interior(
        kernel.values(), (), partition.vector_axis, kernel.axes, partition.inner_axes
    )
    for _ in partition.visit(emitter, kernel.stores, kernel.values() if kernel.symbols else ()):
        for _ in interior.versions(emitter):
            emitter.store(kernel.stores)
    return emitter.code.text()


def _write_update(kernel: UpdateKernel, machine: Machine, partition: Partition) -> str:
    emitter, dtype = Emitter(kernel, machine), kernel.statement.dtype
    indexed = kernel.values() if kernel.symbols else ()
    statement, breaks = split_break(kernel.statement)
    for _ in partition.visit(emitter, indexed=indexed):
        carried = emitter.code.variable(emitter.value(constant(0, dtype)))
        with emitter.hoisting_indices(indexed), contextlib.ExitStack() as loops:
            for axis in kernel.over:
                loops.enter_context(emitter.loop(axis))
            with emitter.knowing({previous(dtype): carried.get()}):
                ends = [emitter.value(x) for x in breaks]
                carried.set(emitter.value(statement))
            for depth, end in enumerate(ends):
                emitter.code.leave(end, len(ends) - depth)
    return emitter.code.text()


def _write_reduce(kernel: ReduceKernel, machine: Machine, partition: Partition, inner: int) -> str:
    """Return the LLVM IR of a reduction. `inner` is the vector width along the reduced axis."""
    emitter = Emitter(kernel, machine)
    masks = can_mask(kernel, kernel.over[-1], machine)
    taps = (*partition.inner_axes, *kernel.over)
    interior = Interior(kernel.operands, kernel.where, partition.vector_axis, kernel.axes, taps)
    for _ in partition.visit(emitter):
        total = Accumulator(emitter, kernel.reducer, emitter.width)
        with emitter.hoisting_lookups(() if kernel.where else kernel.operands, *kernel.over):
            if kernel.along_reduction:
                # Of the parts of a split reduction, only the last need mask its vectors.
                for _ in interior.versions(emitter, any_axis=True) if kernel.where else [None]:
                    _reduce_along_lanes(emitter, kernel, total, inner, masks)
            else:
                for _ in interior.versions(emitter):
                    for run in total.runs(kernel.over, unroll=True):
                        _prefetch_rows(emitter, kernel)
                        run.step(kernel.operands, kernel.where)
        with emitter.knowing(dict(zip(kernel.results, total.results(), strict=True))):
            emitter.store(kernel.stores)
            for _ in nested(emitter, kernel.over[:-1]) if kernel.broadcast_stores else ():
                last = kernel.over[-1]
                row = vectors(emitter, last, inner, masks=masks)
                for _ in row if inner > 1 else nested(emitter, [last]):
                    emitter.store(kernel.broadcast_stores)
    return emitter.code.text()


def _reduce_along_lanes(
    emitter: Emitter, kernel: ReduceKernel, total: Accumulator, width: int, masks: bool
) -> None:
    """Reduce whole vectors of the last reduced axis, and then the rest, into `total`."""
    *outer, axis = kernel.over
    while width > estimate(axis.extent):
        width //= 2
    block = Variable(f"{axis}.vector", as_extent(axis.extent) // width)
    wide = Accumulator(emitter, kernel.reducer, width)
    for run in wide.runs([*outer, block]):
        with emitter.lanes(axis, block * width, width):
            run.step(kernel.operands, kernel.where)
    if as_extent(axis.extent) % width != 0 and masks:
        for run in wide.runs(outer):
            for _ in masked_rest(emitter, axis, width):
                run.step(kernel.operands, kernel.where)
    elif as_extent(axis.extent) % width != 0:
        for run in total.runs(outer):
            with emitter.loop(axis, block.extent * width):
                run.step(kernel.operands, kernel.where)
    total.absorb(wide.state())


def _prefetch_rows(emitter: Emitter, kernel: ReduceKernel) -> None:
    """Prefetch further down the columns of a large matrix. The hardware does not cross pages."""
    row, column = kernel.over[-1], kernel.axes[-1]
    for load in loads(*kernel.operands) if estimate(row.extent) > 4 * _ROWS_AHEAD else ():
        (offset,), itemsize = load.indices, load.tensor.dtype.itemsize
        is_far = likely_step(offset, row) * itemsize >= 1024 and likely_step(offset, column) == 1
        if is_far and load.variables <= set(kernel.loops()) and estimate(is_streamed(load)) > 1:
            ahead = emitter.first_lane(substitute(offset, {row: row + _ROWS_AHEAD}))
            for lane in range(0, emitter.width, LINE_BYTES // itemsize):
                emitter.code.prefetch(emitter.address(Load(load.tensor, (ahead + lane,))))


def _is_interleaved(kernel: Kernel, lanes: int) -> bool:
    """Whether the last axis is a few channels, which lie side by side in every access by pixel."""
    *others, channel = kernel.axes
    if not others or not isinstance(channel.extent, int) or not 1 < channel.extent < min(lanes, 5):
        return False
    nodes = list(walk(*kernel.targets(), *kernel.values()))
    offsets = (x.indices[0] for x in nodes if isinstance(x, Load) and others[-1] in x.variables)
    steps = {(likely_step(x, others[-1]), likely_step(x, channel)) for x in offsets}
    return steps == {(channel.extent, 1)} and not any(isinstance(x, Lookup) for x in nodes)


def _far_apart_loads(kernel: ReduceKernel) -> int:
    """Count the loads in a step that are likely to miss the cache in every lane.

    They make an item take far longer than its instructions suggest, and the runtime relies on an
    item's estimated time to check for Ctrl-C often enough.
    """
    axis = (kernel.over if kernel.along_reduction else kernel.axes)[-1]
    large = (x for x in loads(*kernel.operands) if estimate(*x.tensor.shape) > _CACHED_ELEMENTS)
    return sum(likely_step(x.indices[0], axis) >= _LINE_ELEMENTS for x in large)


def _cycles(kernel: Kernel) -> int:
    """Return a rough count of the cycles for one vector, from the size of the expressions."""
    return 1 + sum(1 for _ in walk(*kernel.values())) // 2
