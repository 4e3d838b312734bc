"""Splits a reduction in two: partial states over parts of the data, and a merge of those.

The merge has a fixed order, so results do not depend on the number of threads.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphdsl.compiler.plan import AttentionKernel, Kernel, ReduceKernel, Store, result
from graphdsl.ir.index import Index, Symbolic, Variable, ceil_divide, low, minimum, substitute
from graphdsl.ir.primitives import Reduce
from graphdsl.ir.reducers import Merge, Partial, WeightedExponentials
from graphdsl.ir.scalar import Load, rewrite
from graphdsl.ir.shapes import axes_over, estimate, extents, inside, position, unproven, volume
from graphdsl.ir.tensor import FLOAT32, Tensor

_LONG = 16384
_RUN = 4096
"""A long reduction is cut into runs of about this length, for parallelism and for accuracy."""


def partial_tensors(reduce: Reduce, slots: Sequence[Index]) -> tuple[Tensor, ...]:
    """Return a tensor for each part of the reducer's state, with trailing axes `slots`."""
    name, shape = reduce.outputs[0].name, (*reduce.outputs[0].shape, *slots)
    state = reduce.reducer.start()
    return tuple(Tensor(f"{name}.partial{i}", shape, part.dtype) for i, part in enumerate(state))


def merge_of(reduce: Reduce, partials: Sequence[Tensor]) -> Reduce:
    """Return the reduction that merges `partials` into the outputs of `reduce`."""
    over = axes_over(partials[0].shape[len(reduce.axes) :], "r")
    values = tuple(Load(partial, position(reduce.axes + over)) for partial in partials)
    reducer = Merge(reduce.reducer.dtype, reduce.reducer)
    return Reduce(reduce.operator, reduce.outputs, values, over, reducer)


def split_reduction(reduce: Reduce) -> Iterator[Reduce]:
    """Yield reductions that together compute `reduce`, none of them long."""
    sizes = extents(reduce.over)
    if estimate(*sizes) < _LONG:
        yield reduce
        return
    cut = next(axis for axis in range(len(sizes)) if estimate(*sizes[axis + 1 :]) <= _RUN)
    length = _RUN // estimate(*sizes[cut + 1 :])
    partials = partial_tensors(reduce, (*sizes[:cut], ceil_divide(sizes[cut], length)))
    *outer, run = position(axes_over(partials[0].shape))[len(reduce.axes) :]
    over = axes_over((length, *sizes[cut + 1 :]), "r")
    along = run * length + over[0].index
    moved: dict[Symbolic, Index] = dict(
        zip(reduce.over, (*outer, along, *position(over[1:])), strict=True)
    )
    yield Reduce(
        reduce.operator,
        partials,
        tuple(rewrite(value, indices=moved) for value in reduce.values),
        over,
        Partial(reduce.reducer.dtype, reduce.reducer),
        unproven([*inside([along], [sizes[cut]]), *(substitute(x, moved) for x in reduce.where)]),
    )
    yield from split_reduction(merge_of(reduce, partials))


def split_keys(kernel: AttentionKernel) -> list[Kernel]:
    """Return an attention kernel, and one that merges its states if its keys are cut into parts.

    The number of parts may be symbolic, since one model takes a prompt and then single tokens. So
    both kernels have the epilogue. In a run with one part the first applies it, and the second has
    no rows, and the states take no memory.
    """
    attention = kernel.attention
    parts, (*outer, row, n) = attention.tile.parts, kernel.axes
    if parts == 1:
        return [kernel]
    rows = volume([row.extent, minimum(parts - 1, 1)])
    shape = (*extents(outer), rows, parts, n.extent)
    element = position((*outer, row, attention.part, n))
    states = [Load(Tensor(x.name, shape, FLOAT32), element) for x in attention.outputs]
    stores = [Store(x, result(i, FLOAT32), unproven([parts - 2])) for i, x in enumerate(states)]
    if low(parts) < 2:
        stores += [replace(x, where=(1 - parts, *x.where)) for x in kernel.stores]
    merged = Variable(row.name, rows)
    merge = ReduceKernel(
        kernel.operators,
        (*outer, merged, n),
        kernel.stores,
        (attention.part,),
        WeightedExponentials(FLOAT32),
        tuple(states),
        where=(),
        broadcast_stores=(),
        anchor=kernel.anchor,
    )
    return [replace(kernel, stores=tuple(stores)), merge.rewritten(indices={row: merged.index})]
