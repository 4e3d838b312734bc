"""The pass that replaces each `Contract` by a `TiledContract`, or else by a reduction.

The back end ranks the tiles of each form. The pass takes the best, adds a map that packs the filter
for it, and adds a view that restores the output's original shape, which fusion later absorbs.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from graphdsl.compiler.contraction.forms import (
    Candidate,
    candidates_for,
    input_under,
    longest_reductions,
    taps_in_use,
    used_by_filter,
)
from graphdsl.compiler.contraction.sparsity import mark_sparse_inputs, skippable_value
from graphdsl.compiler.contraction.winograd import channel_weights, transformed_filter
from graphdsl.compiler.plan_cache import PlanCache
from graphdsl.compiler.target import Choices, Decision, Option, Target
from graphdsl.ir.index import ceil_divide
from graphdsl.ir.primitives import (
    Contract,
    Form,
    Graph,
    Map,
    Primitive,
    Reduce,
    Tile,
    TiledContract,
)
from graphdsl.ir.reducers import Total
from graphdsl.ir.scalar import Load, Scalar, at, call, from_bits, guard, select, to_bits
from graphdsl.ir.shapes import axes_over, estimate, extents, inside, position
from graphdsl.ir.tensor import FLOAT32, Tensor


def tile_contractions(
    graph: Graph, target: Target, choices: Choices, cache: PlanCache
) -> tuple[Graph, tuple[Decision, ...]]:
    """Return the tiled graph, and a record of the options for each contraction.

    `choices` overrides the back end's ranking, which is how tuning takes effect.
    """
    primitives: list[Primitive] = []
    decisions: list[Decision] = []
    longest = longest_reductions(graph)
    rankings: dict[str, list[Option]] = {}
    for primitive in mark_sparse_inputs(graph).primitives:
        if not isinstance(primitive, Contract):
            primitives.append(primitive)
        elif _suits_tiles(primitive):
            candidates = candidates_for(primitive, longest[primitive.output])
            forms = [candidate.form for candidate in candidates]
            if (key := _key(primitive, forms, target)) not in rankings:
                rank = partial(target.rank, primitive, forms)
                rankings[key] = cache.get((primitive, forms), target.identity, rank, by_name=False)
            options = rankings[key]
            named = (x for x in options if x.name == choices[key]) if key in choices else iter(())
            chosen = next(named, options[0])
            decisions.append(Decision(primitive.operator, key, options, chosen))
            primitives.extend(_tiled(primitive, candidates[chosen.form], chosen.tile))
        else:
            primitives.extend(_as_reduction(primitive))
    return replace(graph, primitives=tuple(primitives)), tuple(decisions)


def _key(original: Contract, forms: Sequence[Form], target: Target) -> str:
    """Return a digest of all that decides a contraction's ranking, to file its choice under."""
    sizes = [extents(x.loops()) for x in (original, *forms)]
    likely = [estimate(size) for group in sizes for size in group]
    types = sorted({tensor.dtype.name for tensor in original.inputs})
    text = repr((target.identity, sizes, likely, original.windows, original.is_sparse, types))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _suits_tiles(contract: Contract) -> bool:
    """Whether a contraction is float32 and reuses each input for enough output channels.

    A depthwise convolution does not, and is faster as a reduction.
    """
    channels = estimate(contract.n.extent)
    depthwise = channels == 1 or (contract.depth == 1 and channels < 4)
    empty = 0 in extents(contract.loops())
    return contract.output.dtype == FLOAT32 and not depthwise and not empty


def _as_reduction(contract: Contract) -> Iterator[Primitive]:
    """Yield a map that reorders the filter, and a `Reduce` that sums the products."""
    summed = (*contract.taps, contract.k)
    outer = used_by_filter(contract, contract.filter)
    # Vectors will run along K if there is one to speak of, and else across the groups.
    order = (*outer, contract.n, *summed) if contract.depth != 1 else (*summed, *outer, contract.n)
    filter = Tensor(f"{contract.output.name}.filter", extents(order), contract.filter.dtype)
    element = at(contract.filter, order, position(axes_over(filter.shape)))
    yield Map(contract.operator, (filter,), (element,))
    input = input_under(contract, position(contract.pixels), position(contract.taps))
    value = input * Load(filter, position(order))
    where = taps_in_use(contract, position(contract.taps))
    yield Reduce(contract.operator, contract.outputs, (value,), summed, Total(value.dtype), where)


def _tiled(original: Contract, candidate: Candidate, tile: Tile) -> Iterator[Primitive]:
    """Yield the filter's packing, the contraction, any split-K sum, and a view of the result."""
    operator, name = original.operator, original.output.name
    form, (input, filter) = candidate.form, candidate.operands()
    result = output = Tensor(name, form.shape, FLOAT32)
    adding = []
    if tile.split_k > 1:
        unsplit, (form, input, filter) = form, _split_k(form, tile, input, filter)
        output, over = Tensor(name, form.shape, FLOAT32), axes_over(extents(form.outer[-1:]), "r")
        part = Load(output, position((*unsplit.outer, *over, *unsplit.pixels, unsplit.n)))
        adding.append(Reduce(operator, (result,), (part,), over, Total(FLOAT32)))
    packing, packed = _packed_filter(original, form, tile, filter)
    yield packing
    contract = TiledContract(operator, (output,), (input, packed), form.windows, form.depth, tile)
    if tile.winograd:
        weighing, weights = channel_weights(original, form, packed)
        transforming, transformed = transformed_filter(original, form, tile, packed)
        yield from weighing
        yield transforming
        contract = replace(contract, values=(input, packed, weights, transformed))
    elif tile.skips_zeros:
        checking, skippable = skippable_value(original, packed.tensor)
        yield checking
        contract = replace(contract, values=(input, packed, skippable))
    yield contract
    yield from adding
    yield Map(operator, original.outputs, (Load(result, candidate.indices),))


def _split_k(old: Form, tile: Tile, input: Scalar, filter: Scalar) -> tuple[Form, Scalar, Scalar]:
    """Return the form and operands with K cut into parts, which become the last outer axis."""
    share = ceil_divide(tile.depth_blocks(old.depth), tile.split_k) * tile.depth
    parts = ceil_divide(old.depth, share)
    new = Form((*extents(old.outer), parts, *extents(old.pixels), old.n.extent), old.windows, share)
    k = new.outer[-1].index * share + new.k.index

    def moved(value: Scalar) -> Scalar:
        return guard([old.depth - 1 - k], at(value, (old.k, old.n), (k, new.n.index)), 0)

    return new, moved(input), moved(filter)


def _packed_filter(original: Contract, form: Form, tile: Tile, filter: Scalar) -> tuple[Map, Load]:
    """Return the map that packs a filter in the order the kernel reads it, and its first element.

    The packed shape is `[outer, N blocks, K blocks, taps, K / run, N, run]`, padded with zeros.
    """
    outer = used_by_filter(form, filter)
    blocks = ceil_divide(form.n.extent, tile.channels), tile.depth_blocks(form.depth)
    within = (*extents(form.taps), tile.depth // tile.run, tile.channels, tile.run)
    shape = (*extents(outer), *blocks, *within)
    packed = Tensor(f"{original.output.name}.filter", shape, tile.operand_type)
    *group, n_block, k_block, row, column, k_run, n, k = position(axes_over(shape))
    n, k = n_block * tile.channels + n, k_block * tile.depth + k_run * tile.run + k
    element = at(filter, (*outer, *form.taps, form.k, form.n), (*group, row, column, k, n))
    element = _rounded_to_tf32(element) if tile.operands == "tf32" else element
    value = guard(inside((k, n), (form.depth, form.n.extent)), element, 0)
    first = Load(packed, (*position(outer), *[0] * (len(shape) - len(outer))))
    return Map(original.operator, (packed,), (value,)), first


def _rounded_to_tf32(value: Scalar) -> Scalar:
    rounded = from_bits(call("and", to_bits(value, FLOAT32) + 0x1000, 0xFFFF_E000), FLOAT32)
    return select(call("equal", value, value), rounded, math.nan)
