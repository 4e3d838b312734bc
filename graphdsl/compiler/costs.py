"""Counts the arithmetic and the memory traffic of primitives and kernels."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import assert_never

from graphdsl.compiler.contraction.winograd import PIECE, pieces
from graphdsl.compiler.passes.arena import byte_size
from graphdsl.compiler.passes.binding_time import varying_tensors
from graphdsl.compiler.plan import (
    AttentionKernel,
    ContractKernel,
    Kernel,
    LoopKernel,
    MapKernel,
    ReduceKernel,
    UpdateKernel,
)
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.functions import MATHS
from graphdsl.ir.index import Index, Variable, product, substitute, total, variables
from graphdsl.ir.primitives import (
    Attention,
    Contract,
    Contraction,
    Graph,
    Primitive,
    Reduce,
    TiledDepthwise,
)
from graphdsl.ir.scalar import Call, InnerProduct, Load, Lookup, Scalar, is_call, loads, walk
from graphdsl.ir.shapes import estimate, extents, likely_step

_TRANSFORM_OPERATIONS = 7
"""The operations for each point of a Winograd transform: about five, a load and a store."""
_MATHS_OPERATIONS = 16
"""The operations of a polynomial such as `exp`."""
_WIDEST_DENSE_STEP = 4
_SOFTMAX_OPERATIONS = 12
"""The operations for each score: a maximum, an exponential and a sum."""


def products(contract: Contraction) -> Index:
    """Return a contraction's FLOPs by the direct method, at two for each multiply-add.

    The zeros that a transposed convolution inserts in theory are not counted.
    """
    taps: Index = product(window.taps for window in contract.windows)
    phases = variables(taps)
    for axis in phases:
        taps = total(substitute(taps, {axis: value}) for value in range(estimate(axis.extent)))
    return 2 * taps * contract.depth * product(x.extent for x in contract.axes if x not in phases)


def other_operations(primitive: Primitive) -> Index:
    """Return a primitive's scalar operations and reduction steps, or 0 for a contraction."""
    if isinstance(primitive, Contraction):
        return 0
    each = _operations(*primitive.values) + isinstance(primitive, Reduce)
    return each * product(extents(primitive.loops()))


def by_primitive(graph: Graph, count: Callable[[Primitive], Index]) -> dict[Primitive, Index]:
    """Return a count, such as `declared_flops`, over one run, for each primitive that it runs."""
    varying, steps = varying_tensors(graph), graph.loop_steps
    return {
        x: (step.count if (step := steps.get(x.outputs[0])) else 1) * count(x)
        for x in graph.primitives
        if x.outputs[0] in varying
    }


def by_operator(graph: Graph, count: Callable[[Primitive], Index]) -> dict[str, Index]:
    """Add up `by_primitive` for each operator."""
    parts = defaultdict(list)
    for primitive, amount in by_primitive(graph, count).items():
        parts[primitive.operator].append(amount)
    return {name: total(counts) for name, counts in parts.items()}


def declared_flops(primitive: Primitive) -> Index:
    """Return the FLOPs of a contraction that no pass has changed, or 0 for any other primitive."""
    return products(primitive) if isinstance(primitive, Contract) else 0


def flops(kernel: Kernel) -> Index:
    """Return a kernel's nominal FLOPs: those of its products, or else its scalar operations."""
    stores = _operations(*(store.value for store in kernel.stores)) * product(extents(kernel.axes))
    match kernel:
        case MapKernel():
            return stores
        case ReduceKernel():
            each = (
                _operations(*kernel.operands)
                + 1
                + _operations(*(x.value for x in kernel.broadcast_stores))
            )
            return stores + each * product(extents(kernel.loops()))
        case AttentionKernel(attention=attention):
            scores = product(extents((*attention.outer, attention.row, attention.j)))
            return 2 * scores * (attention.depth + attention.n.extent)
        case UpdateKernel():
            return _operations(kernel.statement) * product(extents(kernel.loops()))
        case ContractKernel(contract=TiledDepthwise(producer=InnerProduct(k=k)) as contract):
            inputs = product(extents((*contract.outer, *contract.positions, contract.n)))
            return products(contract) + 2 * k.extent * inputs
        case ContractKernel():
            return products(kernel.contract)
        case LoopKernel():
            repeats = kernel.counter.count * product(extents(kernel.axes))
            return repeats * total(map(flops, kernel.body))
        case _:
            assert_never(kernel)


def executed_flops(kernel: Kernel, sizes: Sizes, speedups: Mapping[str, float]) -> float:
    """Return the arithmetic that a kernel really does, for comparison with peak FLOP/s.

    Unlike `flops`, this counts epilogues and what Winograd's method saves. An operation that is not
    a multiply-add counts as two, because it takes as long as one. Products of a type in `speedups`
    count for that much less.
    """
    direct = evaluate(flops(kernel), sizes)
    if isinstance(kernel, AttentionKernel):
        return _attention_flops(kernel.attention, direct, sizes)
    if not isinstance(kernel, ContractKernel):
        maths = sum(is_call(x, *MATHS) for x in walk(*kernel.values())) * _MATHS_OPERATIONS
        is_streaming = not isinstance(kernel, LoopKernel)
        return 2 * (
            direct + is_streaming * maths * evaluate(product(extents(kernel.loops())), sizes)
        )
    contract, results = kernel.contract, evaluate(product(extents(kernel.axes)), sizes)
    epilogue = 2 * results * _operations(*kernel.values()[1:])
    if not (size := kernel.tile.winograd):
        types = kernel.tile.types
        return direct / speedups.get("bytes" if types.are_bytes else types.sums.name, 1) + epilogue
    points = ((size + PIECE - 1) / size) ** 2
    multiplying = (
        direct * points * math.prod(pieces(contract.form)) / estimate(*extents(contract.taps))
    )
    inputs = results * estimate(contract.depth) / estimate(contract.n.extent)
    return multiplying + 2 * _TRANSFORM_OPERATIONS * points * (inputs + results) + epilogue


def _attention_flops(attention: Attention, nominal: int, sizes: Sizes) -> float:
    """Count the softmax too, but only for as many keys as the middle row sees."""
    middle = dict(sizes)
    middle.update((x, evaluate(x.extent, sizes) // 2) for x in attention.axes)
    ranges = (
        evaluate(attention.end - attention.begin, {**middle, attention.part: part})
        for part in range(evaluate(attention.tile.parts, sizes))
    )
    seen = sum(max(keys, 0) for keys in ranges) / max(evaluate(attention.length, sizes), 1)
    softmax = _operations(attention.score) + _SOFTMAX_OPERATIONS
    return nominal * seen * (1 + softmax / (attention.depth + estimate(attention.n.extent)))


def serial_stages(kernel: Kernel, sizes: Sizes) -> int:
    """Return how many stages a persistent kernel or an update takes in turn, or 0 for any other."""
    if isinstance(kernel, UpdateKernel) and evaluate(product(extents(kernel.axes)), sizes):
        return evaluate(product(extents(kernel.over)), sizes)
    if not isinstance(kernel, LoopKernel):
        return 0
    return evaluate(kernel.counter.count, sizes) * len(kernel.body)


def scattered_accesses(kernel: Kernel, sizes: Sizes) -> int:
    """Return how many loads and stores a streaming kernel makes one by one, and not as vectors."""
    if not isinstance(kernel, MapKernel | ReduceKernel | UpdateKernel):
        return 0
    is_along = isinstance(kernel, ReduceKernel) and kernel.along_reduction
    axis = (kernel.loops() if is_along else kernel.axes)[-1]
    lookups = (x for x in walk(*kernel.values()) if isinstance(x, Lookup))
    moved = {axis}
    for lookup in sorted(lookups, key=lambda x: -x.depth):
        moved |= {lookup.variable} if moved & lookup.operands[0].variables else set()

    def is_scattered(x: Load) -> bool:
        if isinstance(kernel, UpdateKernel) and axis.extent == 1:
            return x.tensor in kernel.writes
        return (
            bool(x.variables & moved - {axis})
            or likely_step(x.indices[0], axis) > _WIDEST_DENSE_STEP
        )

    stores = kernel.stores if isinstance(kernel, ReduceKernel) else ()
    accesses = {*kernel.targets(), *loads(*kernel.values())} - {x.target for x in stores}
    return sum(map(is_scattered, accesses)) * evaluate(product(extents(kernel.loops())), sizes)


def bytes_moved(kernel: Kernel, sizes: Sizes) -> int:
    """Return a kernel's memory traffic, assuming that each element it touches moves once."""
    if isinstance(kernel, LoopKernel):  # That is once in each kernel of each step.
        each_step = sum(bytes_moved(x, sizes) for x in kernel.body)
        return evaluate(kernel.counter.count, sizes) * each_step
    touched = dict.fromkeys(kernel.buffers, 0)
    lookups = {x.variable: x for x in walk(*kernel.values()) if isinstance(x, Lookup)}

    def loops_behind(node: Scalar) -> set[Variable]:
        """A gather reads a row for each of its indices, and not each row of its table."""
        found = (
            loops_behind(lookups[x].operands[0]) if x in lookups else {x} for x in node.variables
        )
        return set[Variable]().union(*found)

    for access in (*kernel.targets(), *loads(*kernel.values())):
        count = evaluate(product(extents(loops_behind(access))), sizes)
        touched[access.tensor] += count * access.tensor.dtype.itemsize
    if isinstance(kernel, ContractKernel):
        filters = kernel.contract.filters
        for filter in filters[-1:] if kernel.tile.winograd else filters:
            touched[filter.tensor] = byte_size(filter.tensor, sizes)
    return sum(min(count, byte_size(buffer, sizes)) for buffer, count in touched.items())


def _operations(*values: Scalar) -> int:
    return sum(isinstance(node, Call) for node in walk(*values))
