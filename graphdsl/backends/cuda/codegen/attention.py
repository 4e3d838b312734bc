"""Generates the hooks for attention.cuh, which computes fused attention."""

import functools
import math
from collections.abc import Mapping
from dataclasses import astuple, replace

from graphdsl.backends.cuda.codegen.attention_tiling import CudaAttentionTile, column_blocks
from graphdsl.backends.cuda.codegen.hooks import (
    Hooks,
    Indirect,
    KernelCode,
    linearize,
    vector_width,
    widest_vector,
)
from graphdsl.backends.cuda.codegen.printer import is_aligned
from graphdsl.backends.cuda.codegen.raw_loads import (
    is_zero_padded,
    linear_part,
    raw_slot,
    take_load,
)
from graphdsl.backends.cuda.codegen.syntax import type_name, widened
from graphdsl.compiler.attention.visibility import hiding_tests
from graphdsl.compiler.passes.loops import is_denser_along
from graphdsl.compiler.plan import AttentionKernel, result
from graphdsl.ir.index import (
    Index,
    Quotient,
    Variable,
    ceil_divide,
    high,
    split_terms,
    substitute,
    total,
    variables,
)
from graphdsl.ir.primitives import PRODUCT, Attention
from graphdsl.ir.reducers import PRODUCTS_IN_RUN
from graphdsl.ir.scalar import Scalar, call, guard, loads, replaced, rewrite, select
from graphdsl.ir.shapes import estimate, inside, unproven, volume
from graphdsl.ir.tensor import FLOAT16, FLOAT32

_SKELETONS = ["attention_tiling", "attention_products", "online_softmax", "attention"]
_PRODUCTS = {"float16": "HalfProducts", "tf32": "Tf32Products", "float32": "FloatProducts"}
_KEYS_IN_ROUNDING = {"float16": 16, "tf32": 8, "float32": 1}
"""Tensor cores add up an instruction's products before they round."""
_HEADS_AT_ONCE = 16


def attention_code(kernel: AttentionKernel, indirect: Indirect) -> KernelCode:
    tile, hooks = kernel.attention.tile, Hooks(kernel, indirect)
    assert isinstance(tile, CudaAttentionTile)
    outer, indices = linearize("outer", kernel.attention.outer)
    row = Variable("row", kernel.attention.row.extent)
    kernel = kernel.rewritten(indices=indices | {kernel.attention.row: row.index})
    attention, tiles = kernel.attention, ceil_divide(row.extent, tile.rows)

    hooks.sizes(outers=outer.extent, rows=row.extent, tiles=tiles, parts=tile.parts)
    _describe_tiling(hooks, attention, tile, outer, row)
    _describe_operand(hooks, "Query", attention.query, tile, outer, row, attention.k)
    _describe_operand(hooks, "Key", attention.key, tile, outer, attention.j, attention.k)
    _describe_operand(hooks, "Value", attention.value, tile, outer, attention.j, attention.n)
    _describe_scores(hooks, attention, outer, row)
    _describe_epilogue(hooks, kernel, tile, outer, row)

    run, shared = f"run_attention<{_PRODUCTS[tile.operands]}>", tile.shared_bytes(attention.depth)
    blocks = volume([outer.extent, tiles, tile.parts, column_blocks(attention, tile)])
    return hooks.code("attention", _SKELETONS, run, blocks, tile.threads, shared, resident=2)


def _describe_tiling(
    hooks: Hooks, attention: Attention, tile: CudaAttentionTile, outer: Variable, row: Variable
) -> None:
    hooks.add(f"using Operand = {type_name(FLOAT16 if tile.operands == 'float16' else FLOAT32)};")
    for name, blocking in (("ManyRows", tile.many_rows), ("FewRows", tile.few_rows)):
        hooks.add(f"using {name} = Blocking<{', '.join(map(str, astuple(blocking)))}>;")
    run = PRODUCTS_IN_RUN * _KEYS_IN_ROUNDING[tile.operands]
    hooks.constants(TILE_ROWS=estimate(tile.rows), FILLS_ROWS=_divides(tile, row.extent))
    hooks.constants(COLUMNS=tile.columns, COLUMN_BLOCKS=column_blocks(attention, tile))
    hooks.constants(SUMS_PITCH=tile.sums_pitch, IS_TF32=tile.operands == "tf32")
    hooks.constants(HEADS_AT_ONCE=_HEADS_AT_ONCE if row in variables(attention.end) else 1)
    hooks.constants(RUN_KEYS=run if high(attention.length) > 2 * run else 0)
    for name, bound in (("begin", attention.begin), ("end", attention.end)):
        with hooks.function(f"Index {name}()", outer, attention.part, row) as code:
            code.line(f"return {code.index(bound)};")


def _divides(tile: CudaAttentionTile, rows: Index) -> bool:
    return rows % tile.rows == 0 and tile.few_rows == tile.many_rows


def _describe_operand(
    hooks: Hooks,
    role: str,
    operand: Scalar,
    tile: CudaAttentionTile,
    outer: Variable,
    lines: Variable,
    along: Variable,
) -> None:
    """Add the struct `role`, and the hooks that it selects, which `Staged` copies and computes by.

    The operand has a line for each of `lines`, and is zero past the end of `along`. As with a
    contraction's prologue, a plain load in it is copied, and the rest is then applied in place.
    """
    width, dtype = tile.packet, FLOAT16 if tile.operands == "float16" else FLOAT32
    length = estimate(along.extent)
    packets = tile.packets(tile.columns if role == "Value" else length)
    packet = Variable("packet", -(-length // (packets * width)) * packets)
    line, lane, first = (
        Variable("line", lines.extent),
        Variable("lane", width),
        packet.index * width,
    )
    within = inside([first if length % width == 0 else first + lane], [length])
    value = guard(within, rewrite(operand, indices={lines: line.index, along: first + lane}), 0)
    copy, rest = take_load(value, lane, lambda x: x.tensor.dtype == dtype and is_aligned(x, lane))
    linear, distance = linear_part(copy.load.indices[0] if copy else 0, (line, packet))

    with hooks.struct(role):
        hooks.constants(PACKETS=packets, COPIES=bool(copy), COMPUTES=not is_zero_padded(rest))
        hooks.constants(ALONG_LINES=is_denser_along(loads(operand), lines, along))
        hooks.constants(IS_LINEAR=linear == {line, packet}, IS_SHORT=len(loads(rest)) <= 1)
    place = outer, line, packet
    if copy:
        with hooks.function(f"const Operand* source({role})", *place, width=width) as code:
            code.line(f"return {code.first_address(copy.load)};")
        with hooks.function(f"Index distance({role})", line, packet) as code:
            code.line(f"return {code.index(distance)};")
        hooks.predicate("has_source", copy.where, *place, tag=role)
    if not is_zero_padded(rest):
        vector = f"Vector<Operand, {width}>"
        head = f"{vector} operand({role}, const {vector}& raw)"
        with hooks.function(head, *place, width=width) as code:
            code.know(raw_slot(dtype), widened("raw[lane]", dtype))
            code.line(f"return {code.vector(rest, dtype)};")


def _describe_scores(hooks: Hooks, attention: Attention, outer: Variable, row: Variable) -> None:
    """Add the hook for any score, and a quicker one for a pair in a tile that no position hides."""
    j = attention.j
    with hooks.function("float score(float product)", outer, row, j) as code:
        code.know(PRODUCT, "product")
        code.line(f"return {code.value(attention.score)};")

    corners = {
        x: (Variable(f"first_{x}", x.extent), Variable(f"last_{x}", x.extent)) for x in (row, j)
    }
    passed: dict[Scalar, Scalar] = {}
    margins: list[Index] = []
    for test, (conditions, outcome) in hiding_tests(attention.score).items():
        least = [y for x in conditions if (y := _least(x, corners, outer)) is not None]
        if len(least) == len(conditions):
            passed[test] = outcome
            margins += least
    hooks.predicate("sees_all", unproven(margins), outer, *corners[row], *corners[j])
    score = _assuming(attention.score, passed)

    # A pair starts an even number of keys after `begin`, so its mask may be one aligned load.
    step = 2 if attention.begin % 2 == 0 else 1
    pair = Variable("pair", (j.extent + step - 2) // step)
    head = "Vector<float, 2> visible_scores(Index key, const Vector<float, 2>& products)"
    with hooks.function(head, outer, row, width=2) as code:
        code.know(PRODUCT, "products[lane]")
        code.know(pair, f"(key >> {step - 1})")
        moved = rewrite(score, indices={j: pair.index * step + code.lane})
        code.line(f"return {code.vector(moved, FLOAT32)};")


def _least(
    condition: Index, corners: Mapping[Variable, tuple[Variable, Variable]], outer: Variable
) -> Index | None:
    """Return the least that a condition is between the corners of a tile, or None if unknown."""
    terms, constant = split_terms(condition)
    least: list[Index] = [constant]
    for term, scale in terms.items():
        # Grouped heads divide the row by a number, which keeps it rising.
        is_divided = isinstance(term, Quotient) and isinstance(term.operands[1], int)
        axis = term.operands[0] if is_divided else term
        if isinstance(axis, Variable) and axis in corners:
            least.append(substitute(term, {axis: corners[axis][scale < 0]}) * scale)
        elif term.variables <= {outer}:
            least.append(term * scale)
        else:
            return None
    return total(least)


def _describe_epilogue(
    hooks: Hooks, kernel: AttentionKernel, tile: CudaAttentionTile, outer: Variable, row: Variable
) -> None:
    n = kernel.attention.n
    width = vector_width(n, widest_vector(kernel.writes))
    vector = Variable("vector", n.extent // width)
    hooks.constants(WIDTH=width, FILLS_COLUMNS=n.extent % tile.columns == 0)
    hooks.constants(STORES_ALONG_ROWS=is_denser_along(kernel.targets(), row, n))
    hooks.sizes(vectors=vector.extent)
    head = "void epilogue(float largest, float total, const Vector<float, WIDTH>& sums)"
    with hooks.function(head, outer, kernel.attention.part, row, vector, width=width) as code:
        for number, name in enumerate(("largest", "total", "sums[lane]")):
            code.know(result(number, FLOAT32), name)
        moved = kernel.rewritten(indices={n: vector.index * width + code.lane.index})
        code.store([replace(x, value=_with_reciprocal(x.value)) for x in moved.stores])


def _with_reciprocal(value: Scalar) -> Scalar:
    """Return an epilogue that divides once for a whole vector.

    A total is 0, NaN, or between 1 and the number of keys, so its reciprocal loses nothing.
    """
    sum, total = result(2, FLOAT32), result(1, FLOAT32)
    divisors = total, select(call("equal", total, 0), math.nan, total)
    return replaced(value, {sum / x: sum * (1 / x) for x in divisors})


def _assuming(score: Scalar, outcomes: Mapping[Scalar, Scalar]) -> Scalar:
    """Return a score with each test replaced by its outcome, which may hold more tests."""

    @functools.cache
    def visit(node: Scalar) -> Scalar:
        if node in outcomes:
            return visit(outcomes[node])
        return node.rebuild([visit(x) for x in node.operands], node.indices)

    return visit(score)
