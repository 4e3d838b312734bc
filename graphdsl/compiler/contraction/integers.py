"""The pass that turns products of narrow integers into products of bytes, summed in int32.

Dot-product instructions multiply plain bytes, but a quantised operand is a byte less a zero point.
Where a zero point is the same for every term of a sum, it can be taken out:

    sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b - zb) - zb * sum(a)

The filter's column sums are made when weights are bound, and the corrections join the epilogue.
Padding holds `za`, so that it still adds nothing. An instruction that wants the other signedness
gets the byte with its top bit flipped, and a zero point that is moved by 128. All of this holds
modulo 2**32, so the results are the same bit for bit, even where they wrap.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphdsl.compiler.contraction.forms import input_under, taps_in_use, used_by_filter
from graphdsl.compiler.contraction.tiling import suits_tiles
from graphdsl.compiler.target import Target
from graphdsl.ir.index import Variable, variables
from graphdsl.ir.primitives import Contract, Graph, Map, Primitive, Reduce, each_element
from graphdsl.ir.reducers import Total, highest, lowest
from graphdsl.ir.scalar import (
    Constant,
    Guard,
    Load,
    Scalar,
    at,
    call,
    cast,
    constant,
    folded_cast,
    guard,
    is_call,
)
from graphdsl.ir.shapes import axes_over, extents, position
from graphdsl.ir.tensor import INT32, DType, Tensor, is_byte

_ZERO = constant(0, INT32)


class _Quantised(NamedTuple):
    """An int32 operand that equals `byte` less `zero`."""

    byte: Scalar
    zero: Scalar


def multiply_bytes(graph: Graph, target: Target) -> Graph:
    """Return the graph with bytes as the operands of each contraction that can have them.

    Any other contraction of narrow integers is summed in int32, and then wraps to its own type.
    """
    maps = {x.output: x for x in graph.primitives if isinstance(x, Map)}
    primitives: list[Primitive] = []
    for x in graph.primitives:
        if not isinstance(x, Contract) or x.output.dtype.kind not in "iu" or not suits_tiles(x):
            primitives.append(x)
        elif x.output.dtype.itemsize < INT32.itemsize:
            primitives.extend(_wrapping(x, target))
        else:
            primitives.extend(_without_zero_points(x, maps, target) or [x])
    return replace(graph, primitives=tuple(primitives))


def _wrapping(old: Contract, target: Target) -> Iterator[Primitive]:
    """Yield int32 sums and their low bits, to which an operand's signedness makes no difference."""
    dtype = old.output.dtype
    types = target.byte_types(dtype, dtype) if dtype.itemsize == 1 else None
    input, filter = map(cast, old.values, types or (INT32, INT32))
    sums = Tensor(f"{old.output.name}.sums", old.output.shape, INT32)
    yield replace(old, outputs=(sums,), values=(input, filter))
    yield Map(old.operator, old.outputs, (cast(each_element(sums), dtype),))


def _without_zero_points(
    old: Contract, maps: Mapping[Tensor, Map], target: Target
) -> list[Primitive] | None:
    """Return a contraction of bytes and its corrections, or None if it has no such form."""
    if old.output.dtype != INT32:
        return None
    a, b = _as_quantised(old.input, maps), _as_quantised(old.filter, maps)
    sliding = (x for x, window in zip(old.positions, old.windows, strict=True) if window.size != 1)
    summed = {old.k, *old.taps, *sliding}
    if a is None or b is None or summed & (a.zero.variables | b.zero.variables):
        return None
    if (types := target.byte_types(a.byte.dtype, b.byte.dtype)) is None:
        return None
    a, b = _with_type(a, types[0]), _with_type(b, types[1])
    sums = Tensor(f"{old.output.name}.sums", old.output.shape, INT32)
    before: list[Primitive] = []

    def if_used(term: Scalar) -> Scalar:
        """A phase of a transposed convolution may not use all the taps."""
        return guard(taps_in_use(old, position(old.taps)), term, 0)

    def stored(name: str, axes: Sequence[Variable], term: Scalar, *over: Variable) -> Load:
        """Add a tensor that holds `term`, summed over any axes in `over`, and load from it."""
        tensor = Tensor(f"{old.output.name}.{name}", extents(axes), INT32)
        values = (at(term, axes, position(axes_over(tensor.shape))),)
        before.append(
            Reduce(old.operator, (tensor,), values, over, Total(INT32))
            if over
            else Map(old.operator, (tensor,), values)
        )
        return Load(tensor, position(axes))

    def under_window(input: Scalar) -> Scalar:
        moved = replace(old, values=(input, b.zero))
        return input_under(moved, position(old.pixels), position(old.taps))

    new = replace(old, outputs=(sums,), values=(a.byte, if_used(b.byte)))
    value: Scalar = each_element(sums)
    if a.zero is not _ZERO:
        columns = (*used_by_filter(old, term := if_used(cast(b.byte, INT32) - b.zero)), old.n)
        zero = under_window(a.zero)
        excess = zero * stored("columns", columns, term, *old.taps, old.k)
        value -= stored("excess", columns, excess) if zero.variables <= {*columns} else excess
    if b.zero is not _ZERO:
        if old.is_pointwise:
            term, over = cast(a.byte, INT32), [old.k]
        else:  # Windows overlap, so the channels are summed first, once for each position.
            term = stored("depths", (*old.outer, *old.positions), cast(a.byte, INT32), old.k)
            over = [*old.taps]
        value -= b.zero * stored("rows", old.axes[:-1], if_used(under_window(term)), *over)
    return [*before, new, Map(old.operator, old.outputs, (value,))]


def _as_quantised(value: Scalar, maps: Mapping[Tensor, Map]) -> _Quantised | None:
    """Return an int32 as a byte less a zero point, if it is one, with any zero padding."""
    value = _through_maps(value, maps)
    if is_call(value, "cast") and is_byte(value.operands[0].dtype):
        return _Quantised(value.operands[0], _ZERO)
    if is_call(value, "subtract"):
        whole, zero = _as_quantised(value.operands[0], maps), _through_maps(value.operands[1], maps)
        return _Quantised(whole.byte, folded_cast(zero)) if whole and whole.zero is _ZERO else None
    if isinstance(value, Guard) and value.operands[1] is _ZERO:
        inside = _as_quantised(value.operands[0], maps)
        if inside is None or (padding := _as_byte(inside.zero, inside.byte.dtype)) is None:
            return None
        # The zero point is read outside the guard too, so it must not need the guard's protection.
        if all(variables(x).isdisjoint(inside.zero.variables) for x in value.indices):
            return _Quantised(guard(value.indices, inside.byte, padding), inside.zero)
    return None


def _through_maps(value: Scalar, maps: Mapping[Tensor, Map]) -> Scalar:
    while isinstance(value, Load) and value.tensor in maps:
        value = at(maps[value.tensor].value, maps[value.tensor].axes, value.indices)
    return value


def _as_byte(zero: Scalar, dtype: DType) -> Scalar | None:
    """Return a zero point as a byte of type `dtype`, or None if it might not fit in one."""
    if isinstance(zero, Constant):
        fits = lowest(dtype) <= zero.value <= highest(dtype)
        return constant(zero.value, dtype) if fits else None
    return zero.operands[0] if is_call(zero, "cast") and zero.operands[0].dtype == dtype else None


def _with_type(operand: _Quantised, dtype: DType) -> _Quantised:
    """Return the same numbers, with bytes of type `dtype`."""
    byte, zero = operand
    if byte.dtype == dtype:
        return operand
    shift = lowest(dtype) - lowest(byte.dtype)
    cancels = zero is constant(-shift, INT32)
    return _Quantised(_flipped(byte, dtype), _ZERO if cancels else zero + shift)


def _flipped(byte: Scalar, dtype: DType) -> Scalar:
    """Flip the top bit. Padding stays outermost, where the templates look for it."""
    if isinstance(byte, Guard):
        return guard(byte.indices, *(_flipped(x, dtype) for x in byte.operands))
    if isinstance(byte, Constant):
        return constant(byte.value + lowest(dtype) - lowest(byte.dtype), dtype)
    return cast(call("xor", byte, lowest(byte.dtype) or 128), dtype)
