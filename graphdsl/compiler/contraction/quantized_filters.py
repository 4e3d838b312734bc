"""Recognises a filter that is `(code - zero point) * scale` of stored integers, and packs it so.

A code is a byte, or half of one: `byte & 15` or `byte >> 4`. The steps of K are cut into groups
that share a scale and a zero point. For one block of channels, and each tap, the arrays are:

    codes    [K / 8, N, 4]      of 4 bits: each channel's word holds eight steps, the first lowest
             [K / run, N, run]  of 8 bits, for the tile's `run`
    scales   [K / group, N]     and likewise the zero points, unless they are one known number

Two neighbours along K that share a byte in the weight share it here too. Packing then only moves
bytes, so `passes/unpacking.py` can undo it, and the weight itself need not be kept.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from graphdsl.compiler.contraction.forms import used_by_filter
from graphdsl.ir.index import Variable, ceil_divide
from graphdsl.ir.primitives import Contract, Form, Map, Quantization, Tile
from graphdsl.ir.scalar import (
    Constant,
    Guard,
    Load,
    Scalar,
    at,
    call,
    constant,
    folded_cast,
    guard,
    is_call,
    narrow_type_of,
)
from graphdsl.ir.shapes import axes_over, extents, inside, position
from graphdsl.ir.tensor import FLOAT32, DType, Tensor, is_byte

_INT8: DType = np.dtype(np.int8)
_UINT8: DType = np.dtype(np.uint8)
_GROUPS = 128, 64, 32, 16, 8
"""A scale that serves more steps is repeated, which also keeps each partial sum short."""


class _Factors(NamedTuple):
    """The parts of `(code - zero) * scale`. The code is an 8-bit integer, and the rest floats."""

    code: Scalar
    zero: Scalar
    scale: Scalar


def is_dequantized(value: Scalar) -> bool:
    """Whether `value` is `(code - zero point) * scale`, wherever it is not zero padding."""
    found = [_factors(x) for x in _alternatives(value)]
    return bool(found) and all(found)


def quantization_of(contract: Contract) -> Quantization | None:
    """Return the format that a float contraction's filter can stay in, or None if it has none."""
    filter, depth = contract.filter, contract.depth
    if not is_dequantized(filter) or not isinstance(depth, int):
        return None
    parts = [x for x in map(_factors, _alternatives(filter)) if x]
    if len(types := {x.code.dtype for x in parts}) > 1:
        return None
    scale, zero = _each(filter, lambda x: x.scale), _each(filter, lambda x: x.zero)
    groups = [
        x for x in _GROUPS if _is_shared(contract, scale, x) and _is_shared(contract, zero, x)
    ]
    if not groups:
        return None
    first, *others = {x.zero for x in parts}
    known = first.value if isinstance(first, Constant) and not others else None
    is_known = known in range(-128, 256)
    zero_types = {_uncast(x.zero).dtype for x in parts}
    is_nibbles = depth % 2 == 0 and all(_is_nibble(x.code) for x in parts)
    return Quantization(
        codes=types.pop(),
        bits=4 if is_nibbles else 8,
        group=groups[0],
        scales=narrow_type_of(scale) or FLOAT32,
        zeros=None if is_known else zero_types.pop() if len(zero_types) == 1 else FLOAT32,
        zero=int(known) if known and is_known else 0,
    )


def packed_arrays(
    original: Contract, form: Form, tile: Tile, filter: Scalar
) -> Iterator[tuple[Map, Load]]:
    """Yield the packing of the codes, the scales and any zero points, with its first element."""
    format, outer = tile.quantization, used_by_filter(form, filter)
    assert format is not None
    blocks = *extents(outer), ceil_divide(form.n.extent, tile.channels), *extents(form.taps)
    depth = tile.depth_blocks(form.depth) * tile.depth

    def packed(
        name: str, dtype: DType, part: Callable[[_Factors], Scalar], steps: int, length: int = 1
    ) -> tuple[Map, Load]:
        """Pack `length` elements for each channel and each run of `steps` steps."""
        shape = (*blocks, ceil_divide(depth, steps), tile.channels, length)
        tensor = Tensor(f"{original.outputs[0].name}.{name}", shape, dtype)
        *group, block, row, column, run, channel, place = position(axes_over(shape))
        k, n = run * steps + place * (steps // length), block * tile.channels + channel
        axes = (*outer, *form.taps, form.k, form.n)
        element = at(_each(filter, part), axes, (*group, row, column, k, n))
        value = guard(inside((k, n), (form.depth, form.n.extent)), element, 0)
        first = Load(tensor, (*position(outer), *[0] * (len(shape) - len(outer))))
        return Map(original.operator, (tensor,), (value,)), first

    if format.bits == 4:
        yield packed("filter", _UINT8, partial(_two_codes, form.k), 8, 4)
    else:
        yield packed("filter", format.codes, lambda x: x.code, tile.run, tile.run)
    yield packed("scales", format.scales, lambda x: x.scale, format.group)
    if (zeros := format.zeros) is not None:
        is_wide = zeros == FLOAT32
        yield packed("zeros", zeros, lambda x: x.zero if is_wide else _uncast(x.zero), format.group)


def _alternatives(filter: Scalar) -> Iterator[Scalar]:
    """Yield what the guards at a filter's root choose between, other than zero padding."""
    if isinstance(filter, Guard):
        for operand in filter.operands:
            yield from _alternatives(operand)
    elif filter is not constant(0, FLOAT32):
        yield filter


def _each(filter: Scalar, part: Callable[[_Factors], Scalar]) -> Scalar:
    """Return one part of each of a filter's alternatives, under the same guards."""

    def visit(node: Scalar) -> Scalar | None:
        if not isinstance(node, Guard):
            return part(factors) if (factors := _factors(node)) else None
        chosen, other = map(visit, node.operands)
        if chosen is None and other is None:
            return None
        return guard(node.indices, 0 if chosen is None else chosen, 0 if other is None else other)

    return constant(0, FLOAT32) if (result := visit(filter)) is None else result


def _factors(value: Scalar) -> _Factors | None:
    if value.dtype != FLOAT32 or not is_call(value, "multiply"):
        return None
    for centred, scale in (value.operands, value.operands[::-1]):
        number, zero = _difference(centred)
        if (code := _uncast(number)) is number:
            continue
        zero = folded_cast(zero)
        # A signed 4-bit number is its code less 8.
        unsigned, offset = _difference(code)
        if offset is constant(8, _INT8) and _is_nibble(nibble := _uncast(unsigned)):
            moved = constant(zero.value + 8, FLOAT32) if isinstance(zero, Constant) else zero + 8
            return _Factors(nibble, moved, scale)
        return _Factors(code, zero, scale)
    return None


def _difference(value: Scalar) -> tuple[Scalar, Scalar]:
    if is_call(value, "subtract"):
        return value.operands[0], value.operands[1]
    return value, constant(0, value.dtype)


def _uncast(value: Scalar) -> Scalar:
    """Return the 8-bit integer that `value` is a cast of, or else `value`."""
    source = value.operands[0] if is_call(value, "cast") else value
    return source if is_byte(source.dtype) else value


def _is_nibble(code: Scalar) -> bool:
    if isinstance(code, Guard):
        return all(map(_is_nibble, code.operands))
    return _byte_of(code, "and", 15) is not None or _byte_of(code, "shift_right", 4) is not None


def _byte_of(code: Scalar, function: str, number: int) -> Scalar | None:
    """Return the unsigned `byte` for which `code` is `function(byte, number)`, if there is one."""
    matches = is_call(code, function) and code.operands[1] is constant(number, _UINT8)
    return code.operands[0] if matches else None


def _two_codes(k: Variable, factors: _Factors) -> Scalar:
    """Return the byte with the 4-bit codes of step `k`, which is even, and of the next."""
    low, high = (at(factors.code, [k], [k // 2 * 2 + odd]) for odd in (0, 1))
    byte = _byte_of(low, "and", 15)
    if byte is not None and byte is _byte_of(high, "shift_right", 4):
        return byte
    return call("or", low, call("shift_left", high, 4))


def _is_shared(contract: Contract, value: Scalar, group: int) -> bool:
    """Whether `value` is equal throughout each group of steps, in every form of the contraction."""
    if value.variables.isdisjoint((contract.k, *contract.taps)):
        return True
    # Some forms fold the taps into K.
    if not contract.is_pointwise and contract.depth % group != 0:
        return False
    number, step = Variable("group", ceil_divide(contract.depth, group)), Variable("step", group)
    return step not in at(value, [contract.k], [number * group + step]).variables
