"""Finds the weights that can be read back from their packed copies, and so need not be kept."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from graphdsl.compiler.fusion.inversion import invert
from graphdsl.compiler.passes.binding_time import early_tensors
from graphdsl.ir.index import never_negative, substitute
from graphdsl.ir.primitives import Graph, Map, Primitive, TiledContract
from graphdsl.ir.scalar import Guard, Load, Lookup, Scalar, at, loads, walk
from graphdsl.ir.shapes import Conditions, axes_over, position
from graphdsl.ir.size_limits import is_large
from graphdsl.ir.tensor import FLOAT32, Tensor, computed_as, is_byte


@dataclass(frozen=True)
class Unpacking:
    """How to get a weight back, bit for bit, from one of the running graph's weights."""

    weight: int
    """Its place among the model's weights."""
    packed: int
    """The place of its copy among the running graph's weights."""
    graph: Graph
    """From the copy, which is this graph's only weight, to the weight."""


def find_unpackings(
    weights: Sequence[Tensor], binding: Graph, running: Graph
) -> Iterator[Unpacking]:
    """Yield one for each large one of `weights` that runs read only through a rearranged copy."""
    producers = {x.output: x for x in binding.primitives if isinstance(x, Map)}
    read_by_runs = set(running.weights)
    wanted = {x: place for place, x in enumerate(weights) if x not in read_by_runs}
    for place, packed in enumerate(running.weights):
        for steps in _ways_back(packed, producers):
            if (weight := steps[-1].output) in wanted:
                yield Unpacking(wanted.pop(weight), place, Graph((), (packed,), steps, (weight,)))


def gather_from_packed(graph: Graph) -> Graph:
    """Point each gather from a table at the packed filter that holds that table, if there is one.

    A language model's tied embeddings are such a table. Runs then need only the packed copy, and
    a gather reads too little for its strides to matter.
    """
    early = early_tensors(graph)
    gathers = {
        x: tables
        for x in graph.primitives
        if isinstance(x, Map) and x.output not in early and (tables := tables_of(x) & early)
    }
    producers = {x.output: x for x in graph.primitives if isinstance(x, Map) and x.output in early}
    tiled = (x for x in graph.primitives if isinstance(x, TiledContract))
    filters = (y.tensor for x in tiled for y in (x.filters if x.tile.quantization else [x.filter]))
    ways = {x[-1].output: x for each in filters if gathers for x in _ways_back(each, producers)}
    changed = [x for x, tables in gathers.items() if tables & ways.keys()]
    if not changed:
        return graph

    def from_packed(load: Load) -> Scalar:
        for step in reversed(ways.get(load.tensor, ())):
            moved = at(step.value, step.axes, load.indices)
            assert isinstance(moved, Load)
            load = moved
        return load

    replacements: dict[Primitive, Primitive] = {x: x.with_loads(from_packed) for x in changed}
    # The packing has to come before the gather.
    ordered = sorted(graph.primitives, key=lambda x: not early.issuperset(x.outputs))
    return replace(graph, primitives=tuple(replacements.get(x, x) for x in ordered))


def tables_of(gather: Map) -> set[Tensor]:
    """Return the tensors that a map reads at positions which come from data."""
    lookups = (x for x in walk(gather.value) if isinstance(x, Lookup))
    return {load.tensor for lookup in lookups for load in loads(lookup.operands[1])}


def _ways_back(copy: Tensor, producers: Mapping[Tensor, Map]) -> Iterator[tuple[Map, ...]]:
    """Yield the maps that lead from a copy to each tensor that it provably holds the whole of."""
    if copy not in producers:
        return
    for load, taken, avoided in _branches(producers[copy].value):
        if step := _undo(producers[copy], load, taken, avoided):
            yield (step,)
            yield from ((step, *rest) for rest in _ways_back(step.output, producers))


def _branches(value: Scalar) -> Iterator[tuple[Load, Conditions, tuple[Conditions, ...]]]:
    """Yield each load under guards, with the conditions that lead to it and those that must fail.

    Padding has one such load, and the joined filter of siblings has one for each.
    """
    if isinstance(value, Load):
        yield value, (), ()
    elif isinstance(value, Guard):
        inside, outside = map(_branches, value.operands)
        yield from ((x, taken + value.indices, avoided) for x, taken, avoided in inside)
        yield from ((x, taken, (*avoided, value.indices)) for x, taken, avoided in outside)


def _undo(copy: Map, load: Load, taken: Conditions, avoided: Sequence[Conditions]) -> Map | None:
    """Return the map from a copy to what `load` reads, or None unless the copy has all of that.

    For `copy[i, j] = w[j, i] if j < 5 else 0`, and a `w` of 5 rows, this gives
    `w[a, b] = copy[b, a]`.
    """
    source = load.tensor
    is_filter = computed_as(source.dtype) == FLOAT32 or is_byte(source.dtype)
    is_exact = source.dtype == copy.output.dtype and is_filter
    if not is_exact or not is_large(*source.shape):
        return None
    inverse = invert(copy.axes, load.indices, position(axes_over(source.shape)))
    if not inverse or inverse.where:
        return None
    place = dict(zip(copy.axes, inverse.position, strict=True))
    holds = all(never_negative(substitute(x, place)) for x in taken)
    fails = all(any(never_negative(-1 - substitute(x, place)) for x in each) for each in avoided)
    if not holds or not fails:
        return None
    return Map(copy.operator, (source,), (Load(copy.output, inverse.position),))
