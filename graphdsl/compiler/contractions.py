"""The pass that brings each contraction to the one form that the kernel templates know.

That form has two windows, a tile, and a packed filter. The rewrites are exact: each leaves a view
with the old shape behind, which fusion then absorbs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphdsl.compiler.target import Target
from graphdsl.ir.index import Index, Variable, ceil_divide, variables
from graphdsl.ir.primitives import Contract, Graph, Map, Primitive, Reduce, Tile, Window
from graphdsl.ir.reducers import Total
from graphdsl.ir.scalar import Load, Scalar, at, guard
from graphdsl.ir.shapes import (
    Conditions,
    axes_over,
    estimate,
    extents,
    flatten,
    inside,
    position,
    symbols_in,
    unflatten,
    unproven,
    volume,
)
from graphdsl.ir.tensor import FLOAT16, FLOAT32, Tensor

_FEW_PIXELS = 64
"""Below this, the pictures of a batch share tiles where they can."""


def tile_contractions(graph: Graph, target: Target) -> Graph:
    primitives: list[Primitive] = []
    for primitive in graph.primitives:
        if not isinstance(primitive, Contract):
            primitives.append(primitive)
        elif _suits_tiles(primitive):
            primitives.extend(_tiled(primitive, target))
        else:
            primitives.extend(_as_reduction(primitive))
    return replace(graph, primitives=tuple(primitives))


def _suits_tiles(contract: Contract) -> bool:
    """Tiles pay by using each input for many channels, which a depthwise filter cannot."""
    channels = estimate(contract.n.extent)
    depthwise = channels == 1 or (contract.depth == 1 and channels < 4)
    empty = 0 in extents(contract.loops())
    return contract.output.dtype == FLOAT32 and not depthwise and not empty


def _as_reduction(contract: Contract) -> Iterator[Primitive]:
    summed = (*contract.taps, contract.k)
    outer = _used_by_filter(contract)
    # Vectors will run along K if there is one to speak of, and else across the groups.
    order = (*outer, contract.n, *summed) if contract.depth != 1 else (*summed, *outer, contract.n)
    filter = Tensor(f"{contract.output.name}.filter", extents(order), contract.filter.dtype)
    element = at(contract.filter, order, position(axes_over(filter.shape)))
    yield Map(contract.operator, (filter,), (element,))
    input = _input_under(contract, position(contract.pixels), position(contract.taps))
    value = input * Load(filter, position(order))
    where = _taps_in_use(contract, position(contract.taps))
    yield Reduce(contract.operator, contract.outputs, (value,), summed, Total(value.dtype), where)


def _tiled(original: Contract, target: Target) -> Iterator[Primitive]:
    contract, indices, tile = original, position(original.axes), None
    sizes = [window.size for window in original.windows]
    if len(sizes) <= 2 and not symbols_in(sizes) and not original.is_pointwise:
        contract, indices = _with_two_windows(original)
        tile = target.choose_tile(contract)
    if tile is None:
        contract, indices = _as_matrix_product(original)
        tile = target.choose_tile(contract)
        assert tile
    packing, first_element = _packed_filter(contract, tile)
    yield packing
    yield replace(contract, values=(contract.input, first_element), tile=tile)
    yield Map(original.operator, original.outputs, (Load(contract.output, indices),))


def _with_two_windows(old: Contract) -> tuple[Contract, tuple[Index, ...]]:
    """The contraction with rows of one pixel if it had none, and where its elements went."""
    added = 2 - len(old.windows)
    shape = (*extents(old.outer), *[1] * added, *extents(old.pixels), old.n.extent)
    new = _frame(old, shape, (Window(),) * added + old.windows, old.depth)
    values = (
        at(old.input, old.positions, position(new.positions[added:])),
        at(old.filter, (*old.taps, old.n), position((*new.taps[added:], new.n))),
    )
    indices = (*position(old.outer), *[0] * added, *position(old.pixels), old.n.index)
    return replace(new, values=values), indices


def _as_matrix_product(old: Contract) -> tuple[Contract, tuple[Index, ...]]:
    """The contraction with its taps folded into K and its pixels in one row."""
    kept: Sequence[Variable] = old.outer
    if estimate(*extents(old.pixels)) < _FEW_PIXELS:
        kept = _used_by_filter(old)
    merged = (*(axis for axis in old.outer if axis not in kept), *old.pixels)
    summed = (*old.taps, old.k)
    shape = (*extents(kept), 1, volume(extents(merged)), old.n.extent)
    new = _frame(old, shape, (Window(), Window()), volume(extents(summed)))

    input = _input_under(old, position(old.pixels), position(old.taps))
    input = guard(_taps_in_use(old, position(old.taps)), input, 0)
    axes = (*kept, *merged, *summed, old.n)
    now = (
        *position(new.outer),
        *unflatten(new.positions[1].index, extents(merged)),
        *unflatten(new.k.index, extents(summed)),
        new.n.index,
    )
    indices = (*position(kept), 0, flatten(position(merged), extents(merged)), old.n.index)
    return replace(new, values=(at(input, axes, now), at(old.filter, axes, now))), indices


def _packed_filter(contract: Contract, tile: Tile) -> tuple[Map, Load]:
    """The filter as `[outer, N blocks, K blocks, taps, K / run, N, run]`, padded with zeros."""
    outer = _used_by_filter(contract)
    blocks = ceil_divide(contract.n.extent, tile.channels), tile.depth_blocks(contract.depth)
    within = (*extents(contract.taps), tile.depth // tile.run, tile.channels, tile.run)
    shape = (*extents(outer), *blocks, *within)
    packed = Tensor(f"{contract.output.name}.filter", shape, FLOAT16 if tile.half else FLOAT32)
    *group, n_block, k_block, row, column, k_run, n, k = position(axes_over(shape))
    n, k = n_block * tile.channels + n, k_block * tile.depth + k_run * tile.run + k
    axes = (*outer, *contract.taps, contract.k, contract.n)
    element = at(contract.filter, axes, (*group, row, column, k, n))
    value = guard(inside((k, n), (contract.depth, contract.n.extent)), element, 0)
    first = Load(packed, (*position(outer), *[0] * (len(shape) - len(outer))))
    return Map(contract.operator, (packed,), (value,)), first


def _frame(old: Contract, shape: Sequence[Index], windows: Sequence[Window], k: Index) -> Contract:
    output = Tensor(old.output.name, tuple(shape), old.output.dtype)
    return Contract(old.operator, (output,), (), tuple(windows), k)


def _input_under(contract: Contract, pixels: Sequence[Index], taps: Sequence[Index]) -> Scalar:
    steps = zip(contract.windows, pixels, taps, strict=True)
    return at(
        contract.input, contract.positions, [i * w.stride + t * w.dilation for w, i, t in steps]
    )


def _taps_in_use(contract: Contract, taps: Sequence[Index]) -> Conditions:
    pairs = zip(contract.windows, taps, strict=True)
    return unproven(window.used - 1 - tap for window, tap in pairs if window.used is not None)


def _used_by_filter(contract: Contract) -> tuple[Variable, ...]:
    used = contract.filter.variables.union(*(variables(w.taps) for w in contract.windows))
    return tuple(axis for axis in contract.outer if axis in used)
