"""The rules for which float32 tensors must not be stored as float16, and which lose nothing by it.

`choose_layouts` applies them. Between the two, it stores as half what stems from a contraction.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from graphdsl.compiler.plan import AttentionKernel, ContractKernel, Kernel, MapKernel, ReduceKernel
from graphdsl.ir.index import variables
from graphdsl.ir.primitives import DepthwiseTile
from graphdsl.ir.reducers import FirstLargest, Largest, Moments, Total
from graphdsl.ir.scalar import Call, Guard, Load, Scalar, loads
from graphdsl.ir.shapes import estimate, extents
from graphdsl.ir.tensor import FLOAT16, Tensor


def unsafe_in_half(kernel: Kernel) -> Iterator[Tensor]:
    """Yield the tensors that might overflow float16, or meet their own unrounded maximum.

    What a statistic is taken from is among them. That covers attention's scores and their masks,
    which may be -1e9, and a transformer's residual stream, which grows from block to block.
    """
    if isinstance(kernel, ReduceKernel):
        yield from (x.tensor for x in loads(*kernel.operands) if not slides(kernel, x))
    if isinstance(kernel, AttentionKernel):
        yield from (x.tensor for x in loads(kernel.attention.score))
    sides = kernel.reductions if isinstance(kernel, ContractKernel) else ()
    has_extreme = any(not isinstance(side.reducer, Total | Moments) for side in sides)
    for store in kernel.stores:
        value = store.value
        function = value.function if isinstance(value, Call) else ""
        is_square = function == "multiply" and value.operands[0] is value.operands[1]
        if has_extreme or is_square or function in ("exp", "pow"):
            yield store.target.tensor


def slides(kernel: ReduceKernel, load: Load) -> bool:
    """Whether `load` is a sliding window, as in pooling, so that the result is no statistic.

    A group of channels and a run of a long reduction are indexed like windows too. Their reducers
    tell them apart.
    """
    if not isinstance(kernel.reducer, Total | Largest | FirstLargest):
        return False
    used = [variables(index) for index in load.indices]
    return any(not x.isdisjoint(kernel.axes) and not x.isdisjoint(kernel.over) for x in used)


@dataclass
class _Uses:
    """How kernels read one buffer."""

    is_operand: bool = False
    """Whether all of it is rounded to half somewhere, so that it has to fit in any case."""
    in_epilogues: bool = False
    """Whether the epilogue of a contraction or a reduction reads it."""
    elsewhere: bool = False
    """Whether it is read in any other way that does not round it to half at once."""


def half_operands(kernels: Sequence[Kernel], root_of: Callable[[Tensor], Tensor]) -> set[Tensor]:
    """Return the buffers that may be half because contractions round them to half anyway.

    If nothing else reads one, as with attention's probabilities, no result changes. A normalised
    tensor may also be read by epilogues, as it is by the residual connection after a post-norm
    block. `root_of` gives the buffer that a tensor is a part of.
    """
    uses: defaultdict[Tensor, _Uses] = defaultdict(_Uses)
    normalized: set[Tensor] = set()
    for kernel in kernels:
        epilogue = [store.value for store in kernel.stores]
        rounded, others = _rounded_and_other_operands(kernel)
        for load in loads(*rounded):
            root = root_of(load.tensor)
            uses[root].is_operand |= estimate(*extents(load.variables)) >= estimate(*root.shape)
        for load in loads(*epilogue) if not isinstance(kernel, MapKernel) else ():
            uses[root_of(load.tensor)].in_epilogues = True
        for load in loads(*others):
            uses[root_of(load.tensor)].elsewhere = True
        if isinstance(kernel, ReduceKernel) and isinstance(kernel.reducer, Total | Moments):
            normalized.update(store.target.tensor for store in kernel.broadcast_stores)
    return {
        root
        for root, use in uses.items()
        if not use.elsewhere and (not use.in_epilogues or (use.is_operand and root in normalized))
    }


def rounded_operands(kernel: Kernel) -> list[Load]:
    """Return the loads that a kernel's products round to half, with no arithmetic before that."""
    if isinstance(kernel, ContractKernel):
        tile = kernel.tile
        tile = tile.producer or tile if isinstance(tile, DepthwiseTile) else tile
        precision, operands = tile.operands, [kernel.contract.staged()[-1][0]]
    elif isinstance(kernel, AttentionKernel):
        x = kernel.attention
        precision, operands = x.tile.operands, [x.query, x.key, x.value]
    else:
        return []
    return loads(*filter(_only_moves, operands)) if precision == "float16" else []


def _rounded_and_other_operands(kernel: Kernel) -> tuple[list[Scalar], list[Scalar]]:
    """Return the values that a kernel only moves and rounds to half, and the rest.

    An anchor's epilogue is in neither.
    """
    if isinstance(kernel, ContractKernel | AttentionKernel):
        rounded = rounded_operands(kernel)
        if isinstance(kernel, ContractKernel):
            sides = (value for side in kernel.reductions for value in side.values)
            operands = loads(*kernel.contract.values, *sides)
        else:
            operands = loads(*kernel.attention.values)
        return [*rounded], [load for load in operands if load not in rounded]
    if isinstance(kernel, ReduceKernel):
        return [], [*kernel.operands, *(store.value for store in kernel.broadcast_stores)]
    packs = all(x.dtype == FLOAT16 for x in kernel.writes) and all(
        map(_only_moves, kernel.values())
    )
    return (kernel.values(), []) if packs else ([], kernel.values())


def _only_moves(value: Scalar) -> bool:
    """Whether `value` is a load, with any padding."""
    if isinstance(value, Guard):
        return all(map(_only_moves, value.operands))
    return not value.operands
