"""The passes that keep quantised tensors as the integers that they are.

A quantised graph is often written with float operators, between maps that dequantise bytes and
quantise the result again. But a scale that is the same throughout a sum can be taken out of it:

    sum of ((x - x0) * sx) * ((w - w0) * sw)   ->   (sum of (x - x0) * (w - w0)) * (sx * sw)

That sum is exact, and what follows it is an ordinary epilogue.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphdsl.compiler.passes.simplify import remove_unused
from graphdsl.ir.index import Index, Variable, high
from graphdsl.ir.primitives import Concat, Contract, Graph, Map, Primitive, each_element
from graphdsl.ir.scalar import (
    Constant,
    Guard,
    Load,
    Scalar,
    at,
    cast,
    constant,
    folded_cast,
    guard,
    is_call,
    loads,
    replaced,
)
from graphdsl.ir.shapes import axes_over, extents, inside, position, volume
from graphdsl.ir.tensor import FLOAT32, INT32, Tensor, is_byte

_LONGEST_SUM = (2**31 - 1) // 255**2
"""More terms than this might overflow int32, where the floats would not."""
_FURTHEST = 16
"""The most views that may lie between a dequantisation and the contraction."""


class _Quantised(NamedTuple):
    """An operand as `steps * scale`, where `steps` is an int32: a byte less its zero point."""

    steps: Scalar
    scale: Scalar


def multiply_as_integers(graph: Graph) -> Graph:
    """Return the graph with an int32 contraction for each float one of two dequantised operands."""
    maps = {x.output: x for x in graph.primitives if isinstance(x, Map)}
    primitives = tuple(new for old in graph.primitives for new in _rewritten(old, maps))
    is_changed = len(primitives) > len(graph.primitives)
    return remove_unused(replace(graph, primitives=primitives)) if is_changed else graph


def narrow_before_joining(graph: Graph) -> Graph:
    """Return the graph with each join that is only quantised replaced by a join of bytes.

    A join's parts are stored by their producers, and the quantisation then joins their epilogues.
    """
    joins = {x.output: x for x in graph.primitives if isinstance(x, Concat)}
    readers = Counter([*graph.outputs, *(x for each in graph.primitives for x in each.inputs)])
    primitives: list[Primitive] = []
    for primitive in graph.primitives:
        whole = next((x for x in primitive.inputs if x in joins and readers[x] == 1), None)
        if whole and isinstance(primitive, Map) and _narrows(primitive, whole):
            primitives += _joined_after(primitive, joins[whole])
        else:
            primitives.append(primitive)
    is_changed = len(primitives) > len(graph.primitives)
    return remove_unused(replace(graph, primitives=tuple(primitives))) if is_changed else graph


def _narrows(map: Map, whole: Tensor) -> bool:
    """Whether a map makes a byte of each wider element of a tensor."""
    is_narrower = map.output.dtype.itemsize == 1 < whole.dtype.itemsize
    reads = [load for load in loads(map.value) if load.tensor is whole]
    return is_narrower and map.output.shape == whole.shape and reads == [each_element(whole)]


def _joined_after(map: Map, join: Concat) -> Iterator[Primitive]:
    """Yield `map` for each part of a join, and then the join of those."""
    offset: Index = 0
    results = []
    for number, part in enumerate(join.parts):
        place = list(position(axes_over(part.shape)))
        place[join.axis] += offset
        offset += part.shape[join.axis]
        value = replaced(
            at(map.value, map.axes, place), {Load(join.output, tuple(place)): each_element(part)}
        )
        results.append(Tensor(f"{map.output.name}.part{number}", part.shape, map.output.dtype))
        yield Map(map.operator, (results[-1],), (value,))
    yield replace(join, outputs=map.outputs, values=tuple(each_element(x) for x in results))


def _rewritten(contract: Primitive, maps: Mapping[Tensor, Map]) -> Iterator[Primitive]:
    if not isinstance(contract, Contract) or contract.output.dtype != FLOAT32:
        yield contract
        return
    input, filter = (_quantised(operand, maps) for operand in contract.values)
    sliding = (p for p, x in zip(contract.positions, contract.windows, strict=True) if x.size != 1)
    summed = {contract.k, *contract.taps, *sliding}
    terms = high(volume(extents((contract.k, *contract.taps))))
    if not input or not filter or terms > _LONGEST_SUM or _varies(input, filter, summed):
        yield contract
        return
    sums = replace(contract.output, name=f"{contract.output.name}.sums", dtype=INT32)
    yield replace(contract, outputs=(sums,), values=(input.steps, filter.steps))
    under = (x * y.stride for x, y in zip(position(contract.pixels), contract.windows, strict=True))
    scale = at(input.scale, contract.positions, [*under]) * filter.scale
    yield Map(contract.operator, contract.outputs, (cast(each_element(sums), FLOAT32) * scale,))


def _varies(input: _Quantised, filter: _Quantised, summed: Set[Variable]) -> bool:
    return not summed.isdisjoint(input.scale.variables | filter.scale.variables)


def _quantised(node: Scalar, maps: Mapping[Tensor, Map]) -> _Quantised | None:
    """Return the bytes and the scale behind an operand, seen through views and zero padding."""
    node = _formula(node, maps)
    if isinstance(node, Guard) and node.operands[1] is constant(0, FLOAT32):
        inner = _quantised(node.operands[0], maps)
        # The scale is read outside the padding's guard, so it must not need that.
        if inner and not any(inside(x.indices, x.tensor.shape) for x in loads(inner.scale)):
            return _Quantised(guard(node.indices, inner.steps, 0), inner.scale)
    elif is_call(node, "multiply"):
        for steps, scale in (node.operands, node.operands[::-1]):
            if (centred := _centred(_formula(steps, maps), maps)) is not None:
                return _Quantised(centred, scale)
    return None


def _centred(node: Scalar, maps: Mapping[Tensor, Map]) -> Scalar | None:
    """Return as an int32 a float that is a byte, or the difference of two bytes of one type."""
    terms = node.operands if is_call(node, "subtract") else (node, constant(0, FLOAT32))
    wide, zero = _formula(terms[0], maps), folded_cast(_formula(terms[1], maps))
    if not is_call(wide, "cast") or not is_byte((byte := wide.operands[0]).dtype):
        return None
    limits = np.iinfo(byte.dtype)
    if isinstance(zero, Constant) and zero.value in range(limits.min, limits.max + 1):
        return cast(byte, INT32) - cast(constant(zero.value, byte.dtype), INT32)
    if is_call(zero, "cast") and zero.operands[0].dtype == byte.dtype:
        return cast(byte, INT32) - cast(zero.operands[0], INT32)
    return None


def _formula(node: Scalar, maps: Mapping[Tensor, Map]) -> Scalar:
    """Return what computes a load, through any views, or else the node itself."""
    for _ in range(_FURTHEST):
        if isinstance(node, Load) and (map := maps.get(node.tensor)):
            node = at(map.value, map.axes, node.indices)
    return node
