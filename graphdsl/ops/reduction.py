"""Reductions along axes.

In the plain forms `axes` is one axis, a list of them, or None for all, and `keepdims` keeps each
with a size of 1, as in NumPy.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from graphdsl.errors import ArgumentError, ArgumentTypeError
from graphdsl.graph.arguments import as_axes, as_dtype, as_member, is_list
from graphdsl.graph.enums import AxisDirection, ReduceFunction
from graphdsl.ir.index import product
from graphdsl.ir.reducers import (
    FirstLargest,
    Largest,
    LesserExponentials,
    Product,
    Reducer,
    Smallest,
    Total,
)
from graphdsl.ir.scalar import Scalar, call, cast, number, select
from graphdsl.ir.shapes import describe, flatten
from graphdsl.ir.tensor import INT64, UINT32, DType, Tensor, computed_as, is_float
from graphdsl.ops.core.formulas import complement
from graphdsl.ops.core.lowering import (
    Indices,
    expect_offsets_to_fit,
    map_over,
    read,
    reduce_over,
    require,
)
from graphdsl.ops.core.operator import operator
from graphdsl.ops.core.promotion import common_type, float_type, total_type

Axes: TypeAlias = int | Sequence[int] | None


@operator
def reduce(
    input: Tensor, function: ReduceFunction, axes: Axes = None, output_data_type: Any = None
) -> Tensor:
    """Apply a `ReduceFunction` along `axes`, which keep a size of 1. No axes means all of them.

    `ARGMAX` and `ARGMIN` give offsets among the reduced elements, as uint32 unless
    `output_data_type` names another integer type.
    """
    everything = is_list(axes) and not as_axes(axes, len(input.shape))
    reduction = Reduction(input, None if everything else axes, keepdims=True)
    as_member(function, ReduceFunction, "function")
    if function not in (ReduceFunction.ARGMAX, ReduceFunction.ARGMIN):
        if output_data_type is not None:
            raise ArgumentError("output_data_type applies only to ARGMAX and ARGMIN")
        return reduction.apply(function)
    dtype = UINT32 if output_data_type is None else as_dtype(output_data_type)
    if dtype.kind not in "iu":
        raise ArgumentTypeError(f"output_data_type must be an integer type, not {dtype}")
    return reduction.arg_extreme(function, dtype=dtype)


@operator
def reduce_sum(input: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum along `axes`.

    Bools, int8 and int16 give int64, and uint8 and uint16 give uint64, as in NumPy. Integers of 32
    and 64 bits keep their type, and wrap round if the sum does not fit in it.
    """
    return Reduction(input, axes, keepdims).apply(ReduceFunction.SUM)


@operator
def reduce_mean(input: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean along `axes`, which is float32 for integers."""
    return Reduction(input, axes, keepdims).apply(ReduceFunction.AVERAGE)


@operator
def reduce_product(input: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """The product along `axes`, in the type that `reduce_sum` gives."""
    return Reduction(input, axes, keepdims).apply(ReduceFunction.MULTIPLY)


@operator
def reduce_max(input: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest value along `axes`, or NaN if there is one. Of none, the type's lowest."""
    return Reduction(input, axes, keepdims).apply(ReduceFunction.MAX)


@operator
def reduce_min(input: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """The least value along `axes`, or NaN if there is one. Of none, the type's highest."""
    return Reduction(input, axes, keepdims).apply(ReduceFunction.MIN)


@operator
def reduce_l1(input: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum of the magnitudes along `axes`, in the type that `reduce_sum` gives."""
    return Reduction(input, axes, keepdims).apply(ReduceFunction.L1)


@operator
def reduce_l2(input: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """The root of the sum of the squares along `axes`."""
    return Reduction(input, axes, keepdims).apply(ReduceFunction.L2)


@operator
def reduce_sum_square(input: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum of the squares along `axes`, in the type that `reduce_sum` gives."""
    return Reduction(input, axes, keepdims).apply(ReduceFunction.SUM_SQUARE)


@operator
def reduce_log_sum(input: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """The logarithm of the sum along `axes`."""
    return Reduction(input, axes, keepdims).apply(ReduceFunction.LOG_SUM)


@operator
def reduce_log_sum_exp(input: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` along `axes`, without its overflow."""
    return Reduction(input, axes, keepdims).apply(ReduceFunction.LOG_SUM_EXP)


@operator
def argmax(
    input: Tensor,
    axes: Axes = None,
    keepdims: bool = False,
    direction: AxisDirection = AxisDirection.INCREASING,
) -> Tensor:
    """Where the largest value is along `axes`, as an int64 offset among the reduced elements.

    NaN counts as largest. The first of a tie wins, or the last if `direction` is `DECREASING`.
    """
    return Reduction(input, axes, keepdims).arg_extreme(ReduceFunction.ARGMAX, direction)


@operator
def argmin(
    input: Tensor,
    axes: Axes = None,
    keepdims: bool = False,
    direction: AxisDirection = AxisDirection.INCREASING,
) -> Tensor:
    """Where the least value is along `axes`, as an int64 offset among the reduced elements.

    NaN counts as least. The first of a tie wins, or the last if `direction` is `DECREASING`.
    """
    return Reduction(input, axes, keepdims).arg_extreme(ReduceFunction.ARGMIN, direction)


def as_reduced_axes(axes: Axes, rank: int) -> list[int]:
    return sorted(as_axes(range(rank) if axes is None else axes if is_list(axes) else [axes], rank))


def _same(x: Scalar) -> Scalar:
    return x


def _square(x: Scalar) -> Scalar:
    return x * x


def _log_sum_exp(largest: Scalar, rest: Scalar) -> Scalar:
    return select(call("equal", largest, math.inf), largest, largest + call("log1p", rest))


# For each function: the result's type, what each element adds, the reducer, and the last step.
_FUNCTIONS: dict[ReduceFunction, tuple[Callable[..., Any], ...]] = {
    ReduceFunction.AVERAGE: (float_type, _same, Total, _same),
    ReduceFunction.L1: (total_type, abs, Total, _same),
    ReduceFunction.L2: (float_type, _square, Total, lambda total: call("sqrt", total)),
    ReduceFunction.LOG_SUM: (float_type, _same, Total, lambda total: call("log", total)),
    ReduceFunction.LOG_SUM_EXP: (float_type, _same, LesserExponentials, _log_sum_exp),
    ReduceFunction.MAX: (common_type, _same, Largest, _same),
    ReduceFunction.MIN: (common_type, _same, Smallest, _same),
    ReduceFunction.MULTIPLY: (total_type, _same, Product, _same),
    ReduceFunction.SUM: (total_type, _same, Total, _same),
    ReduceFunction.SUM_SQUARE: (total_type, _square, Total, _same),
}


class Reduction:
    """A reduction of `input` along some axes, for any `ReduceFunction`."""

    def __init__(self, input: Tensor, axes: Axes, keepdims: bool) -> None:
        self.input, self.axes = input, as_reduced_axes(axes, len(input.shape))
        self.kept = [axis for axis in range(len(input.shape)) if axis not in self.axes]
        self.extents = [input.shape[axis] for axis in self.axes]
        self.keepdims = keepdims

    def apply(self, function: ReduceFunction) -> Tensor:
        """Reduce by any function other than `ARGMAX` and `ARGMIN`."""
        promote, term, reducer, finish = _FUNCTIONS[function]
        dtype = promote(self.input.dtype)
        results = self._reduce(
            reducer(computed_as(dtype)),
            lambda at, r: term(cast(self._read(at, r), computed_as(dtype))),
        )
        if function is ReduceFunction.AVERAGE:
            count = number(product(self.extents), computed_as(dtype))
            return self._laid_out(results, dtype, lambda total: total / count)
        return self._laid_out(results, dtype, finish)

    def arg_extreme(
        self,
        function: ReduceFunction,
        direction: AxisDirection = AxisDirection.INCREASING,
        dtype: DType = INT64,
    ) -> Tensor:
        """Return the offset among the reduced elements of the largest or the least."""
        message = f"the input {describe(self.input.shape)} has nothing along the axes {self.axes}"
        require(message, *(size - 1 for size in self.extents))
        expect_offsets_to_fit(self.extents, dtype)
        last = as_member(direction, AxisDirection, "direction") is AxisDirection.DECREASING
        sign = -1 if last else 1  # On a tie, the reducer takes the least offset.

        def key(at: Indices, reduced: Indices) -> Scalar:
            x = self._read(at, reduced)
            if function is ReduceFunction.ARGMAX:
                return x
            # The lowest integer has no negative.
            return -x if is_float(x.dtype) else complement(x)

        _, places = self._reduce(
            FirstLargest(computed_as(self.input.dtype)),
            key,
            lambda _, reduced: number(sign * flatten(reduced, self.extents), INT64),
        )
        return self._laid_out([places], dtype, lambda place: cast(-place if last else place, dtype))

    def _read(self, at: Indices, reduced: Indices) -> Scalar:
        indices = dict(zip(self.kept + self.axes, at + reduced, strict=True))
        return read(self.input, [indices[axis] for axis in sorted(indices)])

    def _reduce(
        self, reducer: Reducer, *values: Callable[[Indices, Indices], Scalar]
    ) -> Sequence[Tensor]:
        shape = [self.input.shape[axis] for axis in self.kept]
        return reduce_over(shape, self.extents, reducer, *values)

    def _laid_out(
        self, results: Sequence[Tensor], dtype: DType, finish: Callable[..., Scalar]
    ) -> Tensor:
        """Apply `finish` to the reducer's results, and restore the axes if `keepdims` is set."""

        def element(at: Indices) -> Scalar:
            source = [at[axis] for axis in self.kept] if self.keepdims else at
            return finish(*(read(result, source) for result in results))

        spread = [1 if axis in self.axes else size for axis, size in enumerate(self.input.shape)]
        return map_over(spread if self.keepdims else results[0].shape, dtype, element)
