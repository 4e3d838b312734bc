"""Helpers for shapes, for indices into them, and for conditions on those indices."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from graphdsl.ir.evaluation import evaluate
from graphdsl.ir.index import (
    Index,
    Symbol,
    Symbolic,
    Variable,
    as_extent,
    length,
    never_negative,
    product,
    symbols,
    total,
    variables,
)

Conditions: TypeAlias = tuple[Index, ...]
"""A conjunction of inequalities: it holds where every one of these expressions is >= 0."""
_LONGEST_SHOWN = 12


def axes_over(shape: Sequence[Index], prefix: str = "i") -> tuple[Variable, ...]:
    """Return a loop variable for each axis of `shape`: `i0`, `i1` and so on."""
    return tuple(Variable(f"{prefix}{position}", size) for position, size in enumerate(shape))


def extents(axes: Iterable[Variable]) -> tuple[Index, ...]:
    return tuple(axis.extent for axis in axes)


def position(axes: Iterable[Variable]) -> tuple[Index, ...]:
    """Return loop variables as the indices of an element. A loop of one step gives 0."""
    return tuple(axis.index for axis in axes)


def volume(shape: Iterable[Index]) -> Index:
    """Return the number of elements, as an unexpanded product that `unflatten` can divide."""
    return product(map(as_extent, shape))


def flatten(indices: Sequence[Index], shape: Sequence[Index]) -> Index:
    """Return the row-major offset of an element: (i, j) in [M, N] gives `i*N + j`."""
    terms: list[Index] = []
    stride: Index = 1
    for index, size in zip(reversed(indices), reversed(shape), strict=True):
        terms.append(index * stride)
        stride *= as_extent(size)
    return total(terms)


def unflatten(offset: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    """Return the indices of the element at a row-major offset, which must be in range."""
    if 0 in shape:
        return (0,) * len(shape)
    indices: list[Index] = []
    for axis in reversed(range(len(shape))):
        if all(size == 1 for size in shape[:axis]):
            return (*[0] * axis, 0 if shape[axis] == 1 else offset, *indices)
        indices.insert(0, offset % shape[axis])
        offset = offset // shape[axis]
    return ()


def unproven(conditions: Iterable[Index]) -> Conditions:
    """Return the conditions that range analysis cannot prove, and so need a run-time test."""
    return tuple(dict.fromkeys(x for x in conditions if not never_negative(x)))


def inside(indices: Sequence[Index], shape: Sequence[Index]) -> Conditions:
    """Return the bounds checks that `indices` need to lie inside `shape`, less those proved."""
    pairs = zip(indices, shape, strict=True)
    return unproven(x for index, size in pairs for x in (index, as_extent(size) - 1 - index))


def estimate(*sizes: Index) -> int:
    """Return the product of `sizes`, with each symbol at its likely value and each size >= 1.

    This guides choices that affect speed. No result may depend on it being right.
    """
    result = 1
    for size in sizes:
        result *= max(size if isinstance(size, int) else evaluate(size, _likely(size)), 1)
    return result


def symbols_in(sizes: Iterable[Index]) -> frozenset[Symbol]:
    return frozenset().union(*map(symbols, sizes))


def describe(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def abbreviated(size: Index) -> str:
    """Return a size as text, or dots if its formula is too long for anyone to read."""
    return str(size) if length(size) <= _LONGEST_SHOWN else "..."


def likely_step(index: Index, axis: Variable) -> int:
    """Return the typical stride of `index` along `axis`, as an absolute value.

    For `64*y + x` this is 64 along `y`, 1 along `x`, and 0 along any other axis. It is sampled at
    one point, so like `estimate` it may guide only choices of speed.
    """
    if axis not in variables(index):
        return 0
    # Clear of the borders, where padding clamps, and at the start of any power-of-two block.
    middle = _likely(index) | {x: estimate(x.extent) // 128 * 64 for x in variables(index)}
    return abs(evaluate(index, middle | {axis: middle[axis] + 1}) - evaluate(index, middle))


def _likely(size: Index) -> dict[Symbolic, int]:
    return {symbol: symbol.likely for symbol in symbols(size)}
