"""Random numbers, each a function of a seed and of its own position."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphdsl.errors import ArgumentError, ArgumentTypeError, ShapeError
from graphdsl.graph.arguments import as_dtype, as_number
from graphdsl.ir.index import Index
from graphdsl.ir.reducers import FirstLargest, Largest
from graphdsl.ir.scalar import Scalar, number
from graphdsl.ir.shapes import describe, flatten
from graphdsl.ir.tensor import INT64, UINT64, DType, Tensor, computed_as, is_float
from graphdsl.ops.core import draws
from graphdsl.ops.core.lowering import (
    BuilderBase,
    Indices,
    as_sizes,
    expect_float,
    expect_rank,
    map_over,
    read,
    reduce_axes,
    reduce_over,
    require,
)
from graphdsl.ops.core.operator import operator

_LONGEST_SEED = 64


@operator
def random_uniform(
    builder: BuilderBase,
    shape: Sequence[Any],
    seed: Tensor,
    low: float = 0.0,
    high: float = 1.0,
    dtype: Any = "float32",
) -> Tensor:
    """Random floats from `low` up to, but not including, `high`.

    `seed` is an integer or a short vector of them, such as a user's seed and the number of a step.
    It may be an input or a state. An element depends only on the seed and on its offset in
    row-major order, and has the same bits on every device. So a run repeats unless the seed
    changes, and draws that are to be independent need different seeds.
    """
    kind = _as_float_type(dtype)
    low, high = _as_finite(low, "low", kind), _as_finite(high, "high", kind)
    if high < low:
        raise ArgumentError(f"high ({high}) must not be less than low ({low})")
    _as_finite(high - low, "high - low", computed_as(kind))
    words = _words(seed, sizes := as_sizes(shape, "shape"))
    return map_over(sizes, kind, lambda at: draws.uniform(words(at), low, high, kind))


@operator
def random_normal(
    builder: BuilderBase,
    shape: Sequence[Any],
    seed: Tensor,
    mean: float = 0.0,
    scale: float = 1.0,
    dtype: Any = "float32",
) -> Tensor:
    """Random floats from a normal distribution whose standard deviation is `scale`.

    `seed` is as for `random_uniform`. Each is made from 33 random bits, in any type, and lies
    within 6.5 deviations of the mean.
    """
    kind = _as_float_type(dtype)
    mean, scale = _as_finite(mean, "mean", kind), _as_finite(scale, "scale", kind)
    words = _words(seed, sizes := as_sizes(shape, "shape"))
    return map_over(sizes, kind, lambda at: draws.normal(words(at), mean, scale, kind))


@operator
def random_categorical(logits: Tensor, seed: Tensor, count: Any = 1) -> Tensor:
    """`count` int64 indices into the last axis, each drawn with the chances `softmax(logits)`.

    They take the place of that axis in the result. `seed` is as for `random_uniform`. Each draw
    adds Gumbel noise to every logit of its row, and takes the largest.
    """
    expect_float(logits, "logits")
    expect_rank(logits, 1, "logits")
    *rows, classes = logits.shape
    require(f"the logits {describe(logits.shape)} have no class to draw", classes - 1)
    shape, dtype = (*rows, *as_sizes([count], "count")), computed_as(logits.dtype)
    words = _words(seed, (*shape, classes))
    largest = reduce_axes(logits, [len(rows)], Largest(dtype))

    def score(at: Indices, choice: Indices) -> Scalar:
        # Beside a large logit, the noise would be rounded away.
        relative = read(logits, at[:-1] + choice) - largest(at)[0]
        return relative - -draws.gumbel(words(at + choice), dtype)

    def place(_: Indices, choice: Indices) -> Scalar:
        return number(choice[0], INT64)

    _, places = reduce_over(shape, [classes], FirstLargest(dtype), score, place)
    return map_over(shape, INT64, lambda at: read(places, at))


def _words(seed: Tensor, shape: Sequence[Index]) -> Callable[[Indices], list[Scalar]]:
    """Return a function that gives the random words for an element of a tensor of `shape`."""
    if seed.dtype.kind not in "iu":
        raise ArgumentTypeError(f"the seed must be an integer, not {seed.dtype}")
    length, *others = seed.shape or [1]
    if others or not isinstance(length, int) or not 1 <= length <= _LONGEST_SEED:
        raise ShapeError(
            f"the seed is {describe(seed.shape)}, but must be one integer, or a vector with a "
            f"known length of 1 to {_LONGEST_SEED}"
        )

    def fold(key: Tensor, place: int) -> Tensor:
        value = draws.folded(read(key, ()), read(seed, [place], UINT64))
        return map_over((), UINT64, lambda _: value)

    key = map_over((), UINT64, lambda _: read(seed, [0], UINT64))
    for place in range(1, length):
        key = fold(key, place)
    return lambda at: draws.draw(read(key, ()), number(flatten(at, shape), INT64))


def _as_float_type(value: Any) -> DType:
    if not is_float(dtype := as_dtype(value)):
        raise ArgumentTypeError(f"dtype must be a float, not {dtype}; round and cast the result")
    return dtype


def _as_finite(value: Any, what: str, dtype: DType) -> float:
    with np.errstate(over="ignore"):
        if not math.isfinite(np.array(result := as_number(value, what)).astype(dtype)):
            raise ArgumentError(f"{what} must be finite in {dtype}, but is {value}")
    return result
