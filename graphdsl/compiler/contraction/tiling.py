"""The pass that replaces each `Contract` by a `TiledContract`, or else by a reduction.

The back end ranks the tiles of each form. The pass takes the best, adds a map that packs the filter
for it, and adds a view that restores the output's original shape, which fusion later absorbs.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from graphdsl.compiler.contraction.forms import (
    Candidate,
    candidates_for,
    input_under,
    longest_reductions,
    taps_in_use,
    used_by_filter,
)
from graphdsl.compiler.contraction.quantized_filters import packed_arrays, quantization_of
from graphdsl.compiler.contraction.sparsity import skippable_value
from graphdsl.compiler.contraction.winograd import channel_weights, transformed_filter
from graphdsl.compiler.passes.binding_time import varying_tensors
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
from graphdsl.ir.scalar import (
    Load,
    Scalar,
    at,
    call,
    cast,
    from_bits,
    guard,
    loads,
    select,
    to_bits,
)
from graphdsl.ir.shapes import axes_over, estimate, extents, inside, position
from graphdsl.ir.size_limits import is_large
from graphdsl.ir.tensor import FLOAT32, Tensor


class Ranking(NamedTuple):
    key: str
    """The digest that a tuned choice is filed under."""
    options: list[Option]

    @property
    def cycles(self) -> float:
        return self.options[0].cycles if self.options else math.inf


class Tiler:
    """Has the back end rank tiles, and keeps the record of what was chosen and what was refused.

    `choices` overrides the back end's ranking, which is how tuning takes effect.
    """

    def __init__(self, graph: Graph, target: Target, choices: Choices, cache: PlanCache) -> None:
        self._target, self._choices, self._cache = target, choices, cache
        self._longest = longest_reductions(graph)
        self._rankings: dict[str, list[Option]] = {}
        self.decisions: list[Decision] = []
        self.missed_fusions: list[str] = []

    def rank(
        self,
        original: Contract,
        forms: Sequence[Form],
        rank: Callable[[], list[Option]],
        *more: object,
    ) -> Ranking:
        """Return `rank()`, which is called once for equal contractions, forms and `more`."""
        if (key := _key(original, forms, self._target, more)) not in self._rankings:
            subject, identity = (original, forms, *more), self._target.identity
            self._rankings[key] = self._cache.get(subject, identity, rank, by_name=False)
        return Ranking(key, self._rankings[key])

    def candidates(self, contract: Contract) -> list[Candidate]:
        return candidates_for(contract, max(self._longest[x] for x in contract.outputs))

    def offer(self, contract: Contract) -> tuple[list[Candidate], Ranking]:
        """Return the forms that a contraction can take, and the ranking of their tiles."""
        candidates = self.candidates(contract)
        forms = [candidate.form for candidate in candidates]
        return candidates, self.rank(contract, forms, partial(self._target.rank, contract, forms))

    def cycles(self, contract: Contract) -> float:
        """Return the modelled time of a contraction with the best of its tiles."""
        return self.offer(contract)[1].cycles

    def choose(self, operator: str, ranking: Ranking) -> Option:
        key, options = ranking
        if key in self._choices:
            wanted = (x for x in options if x.name == self._choices[key])
        else:
            decisions = (Decision(operator, key, options, x) for x in options if x.packing)
            wanted = (x.chosen for x in decisions if x.packing in self._choices)
        chosen = next(wanted, options[0])
        self.decisions.append(Decision(operator, key, options, chosen))
        return chosen


def tile_contractions(graph: Graph, tiler: Tiler) -> Graph:
    """Return the graph with no `Contract` left."""
    primitives: list[Primitive] = []
    varying = varying_tensors(graph)
    for primitive in graph.primitives:
        if not isinstance(primitive, Contract):
            primitives.append(primitive)
        elif _uses_filter_once(primitive, varying):
            primitives.extend(as_reduction(primitive))
        elif suits_tiles(primitive) and (offer := tiler.offer(primitive))[1].options:
            candidates, ranking = offer
            chosen = tiler.choose(primitive.operator, ranking)
            primitives.extend(tiled(primitive, candidates[chosen.form], chosen.tile))
        else:
            primitives.extend(as_reduction(primitive))
    return replace(graph, primitives=tuple(primitives))


def _key(original: Contract, forms: Sequence[Form], target: Target, more: Sequence[object]) -> str:
    """Return a digest of all that decides a contraction's ranking, to file its choice under."""
    sizes = [extents(x.loops()) for x in (original, *forms)]
    likely = [estimate(size) for group in sizes for size in group]
    types = str(original.types), sorted({tensor.dtype.name for tensor in original.inputs})
    if quantization := quantization_of(original):
        more = (*more, quantization)
    text = repr(
        (target.identity, sizes, likely, original.windows, original.is_sparse, types, *more)
    )
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def suits_tiles(contract: Contract) -> bool:
    """Whether a contraction reuses each input for enough output channels.

    A depthwise convolution does not, and is faster as a reduction.
    """
    channels = estimate(contract.n.extent)
    depthwise = channels == 1 or (contract.depth == 1 and channels < 4)
    empty = 0 in extents(contract.loops())
    return not depthwise and not empty


def _uses_filter_once(contract: Contract, varying: set[Tensor]) -> bool:
    """Whether one row meets a large filter that each run would have to pack anew."""
    rows = (*contract.outer, *contract.pixels)
    shares = [x for x in rows if x.extent != 1 and x not in contract.filter.variables]
    is_given = any(x.tensor in varying for x in loads(contract.filter))
    return (
        is_given
        and not shares
        and contract.is_pointwise
        and len(contract.outputs) == 1
        and is_large(contract.depth, contract.n.extent)
    )


def suits_fusion(contract: Contract) -> bool:
    """Whether a contraction may share a kernel with another, which only float32 ones do."""
    return contract.types.sums == FLOAT32 and suits_tiles(contract)


def as_reduction(contract: Contract) -> Iterator[Primitive]:
    """Yield a map that reorders the filter, and a `Reduce` that sums the products."""
    reordering, value = products_of(contract)
    yield reordering
    summed, where = (*contract.taps, contract.k), taps_in_use(contract, position(contract.taps))
    yield Reduce(contract.operator, contract.outputs, (value,), summed, Total(value.dtype), where)


def products_of(contract: Contract) -> tuple[Map, Scalar]:
    """Return a map that reorders the filter, and the product at each of `contract.loops()`."""
    summed = (*contract.taps, contract.k)
    outer = used_by_filter(contract, contract.filter)
    # Vectors will run along K if there is one to speak of, and else across the groups.
    order = (*outer, contract.n, *summed) if contract.depth != 1 else (*summed, *outer, contract.n)
    filter = Tensor(f"{contract.output.name}.filter", extents(order), contract.filter.dtype)
    element = at(contract.filter, order, position(axes_over(filter.shape)))
    input = input_under(contract, position(contract.pixels), position(contract.taps))
    a, b = (cast(x, contract.types.sums) for x in (input, Load(filter, position(order))))
    return Map(contract.operator, (filter,), (element,)), a * b


def tiled(
    original: Contract, candidate: Candidate, tile: Tile, operators: tuple[str, ...] = ()
) -> Iterator[Primitive]:
    """Yield the filter's packing, the contraction, any split-K sum, and a view of the result."""
    operator, form, (input, filter) = original.operator, candidate.form, candidate.operands()

    def tensors_over(form: Form) -> tuple[Tensor, ...]:
        return tuple(
            Tensor(x.name, (*form.shape[:-1], x.shape[-1]), x.dtype) for x in original.outputs
        )

    results = outputs = tensors_over(form)
    adding = []
    if tile.split_k > 1:
        form, input, filter = _split_k(form, tile, input, filter)
        outputs, over = tensors_over(form), axes_over(extents(form.outer[-1:]), "r")
        *outer, row, column, channel = axes_over(results[0].shape)
        parts = tuple(Load(x, position((*outer, *over, row, column, channel))) for x in outputs)
        adding.append(Reduce(operator, results, parts, over, Total(tile.types.sums, len(parts))))
    if tile.quantization:
        packings, (packed, *parameters) = zip(
            *packed_arrays(original, form, tile, filter), strict=True
        )
        yield from packings
    else:
        (packing, packed), parameters = packed_filter(original, form, tile, filter), []
        yield packing
    contract = TiledContract(
        operator, outputs, (input, packed), form.windows, form.depth, tile, operators
    )
    if tile.winograd:
        weighing, weights = channel_weights(original, form, packed)
        transforming, transformed = transformed_filter(original, form, tile, packed)
        yield from weighing
        yield transforming
        contract = replace(contract, values=(input, packed, weights, transformed))
    elif tile.skips_zeros:
        floats = parameters[0] if parameters else packed
        checking, skippable = skippable_value(original, floats.tensor)
        yield checking
        contract = replace(contract, values=(input, packed, skippable))
    further = (*contract.filters[1:], *parameters)
    yield replace(contract, values=(input, packed, *further))
    yield from adding
    for output, result in zip(original.outputs, results, strict=True):
        n = axes_over(output.shape)[-1].index
        yield Map(operator, (output,), (Load(result, (*candidate.pixel, n)),))


def _split_k(old: Form, tile: Tile, input: Scalar, filter: Scalar) -> tuple[Form, Scalar, Scalar]:
    """Return the form and operands with K cut into parts, which become the last outer axis."""
    share = ceil_divide(tile.depth_blocks(old.depth), tile.split_k) * tile.depth
    parts = ceil_divide(old.depth, share)
    new = Form((*extents(old.outer), parts, *extents(old.pixels), old.n.extent), old.windows, share)
    k = new.outer[-1].index * share + new.k.index

    def moved(value: Scalar) -> Scalar:
        return guard([old.depth - 1 - k], at(value, (old.k, old.n), (k, new.n.index)), 0)

    return new, moved(input), moved(filter)


def packed_filter(original: Contract, form: Form, tile: Tile, filter: Scalar) -> tuple[Map, Load]:
    """Return the map that packs a filter in the order the kernel reads it, and its first element.

    The packed shape is `[outer, N blocks, K blocks, taps, K / run, N, run]`, padded with zeros.
    """
    outer = used_by_filter(form, filter)
    blocks = ceil_divide(form.n.extent, tile.channels), tile.depth_blocks(form.depth)
    within = (*extents(form.taps), tile.depth // tile.run, tile.channels, tile.run)
    shape = (*extents(outer), *blocks, *within)
    packed = Tensor(f"{original.outputs[0].name}.filter", shape, tile.filter_type)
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
