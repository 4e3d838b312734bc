"""Python's rules for the items of a subscript, on sizes that may be symbolic."""

import functools
from typing import Any

from graphdsl.errors import ArgumentError, ArgumentTypeError, ShapeError
from graphdsl.graph.arguments import as_integer, as_size
from graphdsl.ir.index import (
    Index,
    Maximum,
    Shape,
    Symbolic,
    ceil_divide,
    high,
    maximum,
    minimum,
    never_negative,
    split_terms,
)
from graphdsl.ir.shapes import describe


def expand_ellipsis(key: Any, shape: Shape) -> list[Any]:
    """Return a subscript's items, with a whole slice for each axis that it does not mention."""
    items = list(key) if isinstance(key, tuple | list) else [key]
    spare = len(shape) - sum(item is not None and item is not ... for item in items)
    dots = [place for place, item in enumerate(items) if item is ...] or [len(items)]
    if spare < 0 or len(dots) > 1:
        raise ShapeError(f"{key!r} has too many indices for the input {describe(shape)}")
    items[dots[0] : dots[0] + 1] = [slice(None)] * spare
    return items


def from_start(value: Any, size: Index) -> Index:
    """Return an index of a subscript, with `size` added to it if it is always negative."""
    if isinstance(value, str | bool | list):
        raise ArgumentTypeError(f"an index is an integer, a slice, None or ..., not {value!r}")
    index = as_size(value, "an index")
    return index + size if high(index) < 0 else index


def as_step(value: Any) -> int:
    if as_integer(value, "a stride") == 0:
        raise ArgumentError("a stride cannot be 0")
    return int(value)


def resolve_slice(item: slice, size: Index) -> tuple[Index, int, Index]:
    """Return the first index, the step and the length of a slice, clipped to an axis of `size`.

    `1:-1` of N gives `(1, 1, max(N - 2, 0))`. The first index of an empty slice means nothing.
    """
    step = 1 if item.step is None else as_step(item.step)
    # Whichever way it runs, the slice lies in `begin..end - 1`.
    lower, upper, shift = (item.start, item.stop, 0) if step > 0 else (item.stop, item.start, 1)
    begin = 0 if lower is None else _bound(lower, size, shift)
    end = size if upper is None else _bound(upper, size, shift)
    spans = _possibly_least([unclipped(x) for x in (end - begin, end, size - begin, size)])
    count = ceil_divide(functools.reduce(minimum, spans), abs(step))
    # A size like `H - 2` is never negative in a run, though its formula does not show that.
    is_never_negative = all(span == size or never_negative(span) for span in spans)
    first = maximum(begin, 0) if step > 0 else minimum(end, size) - 1
    return first, step, count if is_never_negative else maximum(count, 0)


def _bound(value: Any, size: Index, shift: int) -> Index:
    """Return a slice's bound, counted from the start and moved by `shift`, but not yet clipped."""
    index = from_start(value, size)
    may_change_sign = isinstance(value, Symbolic) and value.low < 0 <= value.high
    # `size - 1` is negative only on an axis so short that counting from its end changes nothing.
    if may_change_sign and index - size not in (-1, shift - 2):
        index += size * minimum(maximum(-index, 0), 1)
    return index + shift


def unclipped(span: Index) -> Index:
    """Return `a - 2` for `max(a, 0) - 2`, which differs only where both are 0 or less.

    So slices of slices have lengths that do not nest, and a reshape recognises a slice's axes.
    """
    terms, constant = split_terms(span)
    match list(terms.items()):
        case [(Maximum(operands=(inner, 0)), 1)] if constant <= 0:
            return inner + constant
    return span


def _possibly_least(candidates: list[Index]) -> list[Index]:
    """Return those that may be the minimum, sorted so that equal slices get equal formulas."""
    needed = sorted(set(candidates), key=str)
    for candidate in list(needed):
        if any(never_negative(candidate - other) for other in needed if other != candidate):
            needed.remove(candidate)
    return needed
