"""Generates the hooks through which staging.cuh brings a contraction's input into shared memory.

Where it can, the prologue is split into a plain load, which the skeleton does with `cp.async`, and
the remaining arithmetic, which it applies in place once the copy has arrived.
"""

from graphdsl.backends.cuda.codegen.geometry import CudaTile
from graphdsl.backends.cuda.codegen.hooks import Hooks, vector_width
from graphdsl.backends.cuda.codegen.interior import IS_INTERIOR, Interior
from graphdsl.backends.cuda.codegen.printer import is_aligned
from graphdsl.backends.cuda.codegen.raw_loads import (
    is_zero_padded,
    linear_part,
    raw_slot,
    take_load,
)
from graphdsl.backends.cuda.codegen.syntax import widened
from graphdsl.compiler.plan import tile_counts
from graphdsl.ir.index import Index, Replacements, Variable
from graphdsl.ir.primitives import TiledContract
from graphdsl.ir.scalar import guard, rewrite
from graphdsl.ir.shapes import estimate, extents, inside


def describe_prologue(
    hooks: Hooks, contract: TiledContract, tile: CudaTile, outer: Variable, indices: Replacements
) -> None:
    """Add the hooks that copy and compute the input, which is zero past the picture and past K."""
    width, lane = tile.packet, Variable("lane", tile.packet)
    (down, across), (tiles_down, tiles_across, _) = contract.windows, tile_counts(contract)
    row = Variable("row", down.span(tiles_down * tile.rows))
    column = Variable("column", across.span(tiles_across * tile.columns))
    packet = Variable("packet", tile.depth_blocks(contract.depth) * tile.packets)
    first = packet.index * width
    axes = (*contract.positions, contract.k)
    moved = {**indices, **dict(zip(axes, (row, column, first + lane), strict=True))}
    is_whole = vector_width(contract.k, width) == width
    within = inside((row, column, first if is_whole else first + lane), extents(axes))
    value = guard(within, rewrite(contract.input, indices=moved), 0)

    copy, rest = take_load(
        value, lane, lambda x: x.tensor.dtype == tile.operand_type and is_aligned(x, lane)
    )
    hooks.constants(COPIES=bool(copy), TRANSFORMS=not is_zero_padded(rest))
    reaches = {
        row: (tile.rows * down.stride, estimate(down.span(tile.rows))),
        column: (tile.columns * across.stride, estimate(across.span(tile.columns))),
    }
    interior, place = Interior(contract, outer, reaches), (outer, row, column, packet)
    if copy:
        with hooks.function("const Operand* source()", *place, width=width) as code:
            code.line(f"return {code.first_address(copy.load)};")
        hooks.predicate("has_source", interior.lift(copy.where), *place, IS_INTERIOR)
        _describe_distance(hooks, copy.load.indices[0], (row, column, packet))
    if not is_zero_padded(rest):
        head = f"Vector<Operand, {width}> input(const Vector<Operand, {width}>& raw)"
        rest = interior.lift_guards(rest) if copy else rest
        with hooks.function(head, *place, IS_INTERIOR, width=width) as code:
            code.know(raw_slot(tile.operand_type), widened("raw[lane]", tile.operand_type))
            code.line(f"return {code.vector(rest, tile.operand_type)};")
    interior.add_test(hooks, "has_interior_input")


def _describe_distance(hooks: Hooks, offset: Index, axes: tuple[Variable, ...]) -> None:
    """Add the hook that says how far a source moves with those of `axes` that it is linear in."""
    linear, distance = linear_part(offset, axes)
    *pixels, packet = axes
    hooks.constants(IS_LINEAR_IN_PIXELS=linear >= set(pixels), IS_LINEAR_IN_DEPTH=packet in linear)
    with hooks.function("Index distance()", *axes) as code:
        code.line(f"return {code.index(distance)};")
