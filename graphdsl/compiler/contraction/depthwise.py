"""The pass that tiles depthwise convolutions, and fuses each with a contraction beside it.

It tries three things in turn, and takes the first that the target's model finds quicker than a
`Reduce` with kernels of their own for the neighbours:

1. The producer, usually a pointwise convolution, is computed for the halo of each tile. A block of
   its output channels is a block of the depthwise channels, so only products in the halo repeat.
2. A small window is summed in the prologue of the pointwise consumer. Each block of the consumer's
   output channels sums it again, so this pays only where those are few.
3. The convolution is tiled alone, which pays for a large window.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from graphdsl.compiler.contraction.forms import folded_operands, used_by_filter, with_two_windows
from graphdsl.compiler.contraction.neighbours import Neighbours
from graphdsl.compiler.contraction.quantized_filters import quantization_of
from graphdsl.compiler.contraction.tiling import (
    Ranking,
    Tiler,
    packed_filter,
    products_of,
    suits_fusion,
    tiled,
)
from graphdsl.compiler.fusion.epilogues import DEEPEST_INDEX, DEEPEST_VALUE
from graphdsl.compiler.passes.binding_time import early_tensors
from graphdsl.compiler.target import FusionModel
from graphdsl.ir.index import Variable, depth, variables
from graphdsl.ir.primitives import (
    Contract,
    DepthwiseTile,
    Form,
    Graph,
    Map,
    Primitive,
    TiledDepthwise,
    Window,
)
from graphdsl.ir.scalar import InnerProduct, Load, Scalar, at, guard, loads, rewrite, walk
from graphdsl.ir.shapes import estimate, extents, inside, position, symbols_in, volume
from graphdsl.ir.tensor import FLOAT32, Tensor

_MOST_TAPS = 1024
"""A tile's sums are not taken in runs, so a longer one would be less accurate than a `Reduce`."""
_MOST_UNROLLED_TAPS = 9


class _CannotFuse(Exception):
    """Raised with the reason why a depthwise convolution and its neighbour stay apart."""


@dataclass(frozen=True)
class _Depthwise:
    """A depthwise convolution, and its operands in a form that has the groups as its N."""

    original: Contract
    form: Form
    input: Scalar
    filter: Scalar

    @classmethod
    def of(cls, old: Primitive) -> "_Depthwise | None":
        """Return the form of `old`, or None unless it is a depthwise convolution that has one."""
        if not isinstance(old, Contract) or not old.outer or (old.depth, old.n.extent) != (1, 1):
            return None
        sizes = extents(old.taps)
        is_plain = len(sizes) <= 2 and all(x.used is None for x in old.windows)
        if not is_plain or symbols_in(sizes) or not 1 < estimate(*sizes) <= _MOST_TAPS:
            return None
        # The phases of a transposed convolution would take the place of its groups.
        if old.output.dtype != FLOAT32 or 0 in old.output.shape or len(old.outer) != 2:
            return None
        candidate = with_two_windows(old)
        batch, groups, rows, columns, _ = candidate.form.shape
        form = Form((batch, rows, columns, groups), candidate.form.windows, 1)
        input, filter = (at(x, old.outer[1:], [form.n.index]) for x in candidate.operands())
        return cls(old, form, input, filter)

    def tiled(self, tile: DepthwiseTile, operators: tuple[str, ...] = ()) -> Iterator[Primitive]:
        """Yield the filter's packing, the convolution, and a view of it in the original shape."""
        old, form = self.original, self.form
        packing, filter = packed_filter(old, form, tile, self.filter)
        output = Tensor(old.output.name, form.shape, FLOAT32)
        yield packing
        yield TiledDepthwise(
            old.operator, (output,), (self.input, filter), form.windows, 1, tile, operators
        )
        (batch, group), pixel = position(old.outer), (0, *position(old.pixels))[-2:]
        yield Map(old.operator, old.outputs, (Load(output, (batch, *pixel, group)),))


def tile_depthwise(graph: Graph, tiler: Tiler, model: FusionModel) -> Graph:
    """Return the graph with each depthwise convolution tiled or fused, where that is quicker."""
    found = [depthwise for x in graph.primitives if (depthwise := _Depthwise.of(x))]
    if not found:
        return graph
    planner = _Planner(graph, tiler, model)
    for depthwise in found:
        planner.plan(depthwise)
    primitives = (new for old in graph.primitives for new in planner.replacements.get(old, [old]))
    return replace(graph, primitives=tuple(primitives))


class _Planner:
    """Decides for one depthwise convolution after another. No contraction is fused twice."""

    def __init__(self, graph: Graph, tiler: Tiler, model: FusionModel) -> None:
        self._graph, self._tiler, self._model = graph, tiler, model
        self._neighbours, self._early = Neighbours(graph), early_tensors(graph)
        self.replacements: dict[Primitive, Sequence[Primitive]] = {}

    def plan(self, depthwise: _Depthwise) -> None:
        """Record what replaces `depthwise` and any neighbour, unless it is best as a `Reduce`."""
        old, tiler = depthwise.original, self._tiler
        if old.output in self._early:
            return
        tiles, reducing = self._rank(depthwise, None), self._model.reduction_cycles(depthwise.form)
        alone, refusals = min(tiles.cycles, reducing), []
        sides = (
            ("after", self._neighbours.before(old)[::-1], self._fuse_producer),
            ("into", self._neighbours.after(old), self._fuse_consumer),
        )
        for side, neighbours, fuse in sides:
            if neighbour := next(filter(self._is_free_contraction, neighbours), None):
                assert isinstance(neighbour, Contract)
                try:
                    fuse(depthwise, neighbour, alone + tiler.cycles(neighbour))
                    return
                except _CannotFuse as reason:
                    refusals.append(
                        f"{old.operator} is not fused {side} {neighbour.operator}: {reason}"
                    )
        tiler.missed_fusions += refusals
        if tiles.cycles < reducing:
            tile = tiler.choose(old.operator, tiles).tile
            assert isinstance(tile, DepthwiseTile)
            self.replacements[old] = list(depthwise.tiled(tile))

    def _is_free_contraction(self, x: Primitive) -> bool:
        is_taken = x in self.replacements or self._early.issuperset(x.outputs)
        return isinstance(x, Contract) and suits_fusion(x) and not is_taken

    def _rank(self, depthwise: _Depthwise, producer: Contract | None) -> Ranking:
        rank = functools.partial(self._model.rank_depthwise, depthwise.form, producer)
        return self._tiler.rank(
            producer or depthwise.original, [depthwise.form], rank, depthwise.form.windows
        )

    def _fuse_producer(self, depthwise: _Depthwise, producer: Contract, apart: float) -> None:
        """Make `producer` a part of the input, or raise unless that takes under `apart` cycles."""
        form, maps = depthwise.form, self._path(producer, depthwise.original)
        input = _inlined(depthwise.input, maps)
        load = _only_load(input, producer)
        *pixel, channel = load.indices
        is_shared = not used_by_filter(producer, producer.filter)
        picks_pixel = all(variables(x) <= {*form.outer, *form.positions} for x in pixel)
        if not is_shared or not picks_pixel or not variables(channel) <= {form.n}:
            raise _CannotFuse("a channel of its input is not one column of a single filter")
        if quantization_of(producer):
            raise _CannotFuse(f"the weights of {producer.operator} would not stay narrow")
        ranking = self._rank(depthwise, producer)
        _require_gain(ranking, apart)

        tile = self._tiler.choose(depthwise.original.operator, ranking).tile
        assert isinstance(tile, DepthwiseTile) and tile.producer
        k = Variable("k", volume(extents((*producer.taps, producer.k))))
        element = dict(zip(producer.axes, load.indices, strict=True))
        operand, filter = folded_operands(producer, element, k)
        *_, channels = shape = producer.output.shape
        matrix = Form(form.shape, (Window(), Window()), k.extent)
        filter = guard(inside([channel], [channels]), filter, 0)
        packing, packed = packed_filter(producer, matrix, tile.producer, filter)
        # Unlike the load that it replaces, this is evaluated in the padding too.
        sums = InnerProduct(k, guard(inside(pixel, shape[:-1]), operand, 0), packed)
        fused = replace(depthwise, input=_replaced(input, load, sums))
        operators = tuple(x.operator for x in (producer, *maps))
        self.replacements |= dict.fromkeys([producer, *maps], ())
        self.replacements[depthwise.original] = [packing, *fused.tiled(tile, operators)]

    def _fuse_consumer(self, depthwise: _Depthwise, consumer: Contract, apart: float) -> None:
        """Unroll the window into the input of `consumer`, or raise unless that beats `apart`."""
        old, taps = depthwise.original, estimate(*extents(depthwise.form.taps))
        if not consumer.is_pointwise:
            raise _CannotFuse("that is not pointwise")
        if taps > _MOST_UNROLLED_TAPS:
            raise _CannotFuse("its window is too large for a prologue")
        maps, (reordering, term) = self._path(old, consumer), products_of(old)
        places = product(*(range(estimate(tap.extent)) for tap in old.taps))
        sums = functools.reduce(operator.add, (at(term, old.taps, place) for place in places))
        input = _inlined(consumer.input, [Map(old.operator, old.outputs, (sums,)), *maps])
        fused = replace(consumer, values=(input, consumer.filter))
        candidates = self._tiler.candidates(fused)
        forms = [candidate.form for candidate in candidates]
        rank = functools.partial(self._model.rank_consumer, consumer, forms, taps)
        ranking = self._tiler.rank(consumer, forms, rank, taps)
        _require_gain(ranking, apart)

        chosen = self._tiler.choose(consumer.operator, ranking)
        operators = tuple(x.operator for x in (old, *maps))
        self.replacements |= dict.fromkeys([old, *maps], ())
        self.replacements[consumer] = [
            reordering,
            *tiled(fused, candidates[chosen.form], chosen.tile, operators),
        ]

    def _path(self, start: Contract, end: Contract) -> list[Map]:
        """Return the maps between two contractions, or raise if their results have to be stored."""
        maps = self._neighbours.between(start, end)
        tensors = {x.output for x in (start, *maps)}
        if other := self._neighbours.other_reader(tensors, {*maps, end}):
            raise _CannotFuse(f"{other} needs the result of {start.operator} too")
        if any(load.tensor in tensors for load in loads(end.filter)):
            raise _CannotFuse(f"the filter of {end.operator} needs the result of {start.operator}")
        if self._graph.loop_steps.get(start.output) != self._graph.loop_steps.get(end.output):
            raise _CannotFuse("only one of them is in a loop")
        return maps


def _require_gain(fused: Ranking, apart: float) -> None:
    if not fused.options:
        raise _CannotFuse("no tile holds its window")
    if fused.cycles >= apart:
        raise _CannotFuse(f"that would take {fused.cycles:,.0f} cycles, against {apart:,.0f}")


def _inlined(value: Scalar, maps: Sequence[Map]) -> Scalar:
    """Return `value` with `maps` computed in place of its loads from them.

    Each may be read at only one element, so that none is computed twice.
    """
    for map in reversed(maps):
        load = _only_load(value, map)
        value = _replaced(value, load, at(map.value, map.axes, load.indices))
        indices = (index for node in walk(value) for index in node.indices)
        if value.depth > DEEPEST_VALUE or any(depth(x) > DEEPEST_INDEX for x in indices):
            raise _CannotFuse("the prologue is long enough")
    return value


def _only_load(value: Scalar, source: Primitive) -> Load:
    found = [load for load in loads(value) if load.tensor is source.output]
    if len(found) != 1:
        raise _CannotFuse(f"{len(found)} elements of {source.operator} are read at a time")
    return found[0]


def _replaced(value: Scalar, load: Load, by: Scalar) -> Scalar:
    return rewrite(value, lambda x: by if x is load else x)
