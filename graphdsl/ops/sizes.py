"""A tensor's sizes as data, and data as a size."""

from graphdsl.errors import ArgumentTypeError
from graphdsl.ir.index import Symbol
from graphdsl.ir.scalar import Scalar, constant, guard, number
from graphdsl.ir.shapes import describe, volume
from graphdsl.ir.tensor import INT64, Tensor, is_float
from graphdsl.ops.core.expression import Expression, size_of
from graphdsl.ops.core.lowering import Indices, map_over, measure, read, same_size
from graphdsl.ops.core.operator import operator
from graphdsl.ops.core.registry import public


@operator
def shape_of(input: Tensor) -> Tensor:
    """The input's sizes, symbolic ones included, as an int64 vector. Its elements are not read."""

    def size(at: Indices) -> Scalar:
        value: Scalar = constant(0, INT64)
        for axis, extent in enumerate(input.shape):
            value = guard([at[0] - axis], number(extent, INT64), value)
        return value

    return map_over([len(input.shape)], INT64, size)


@public
def size_from(input: Expression, *, name: str | None = None) -> Symbol:
    """The value of one integer as a symbolic size, which a run finds and which may be 0.

        count = dml.size_from(lengths.max())
        used = tokens[:, :count]

    A run in which it is negative raises an error. An integer expression that is passed as a size
    goes through this. One expression gives one symbol, until the branch or loop that made it ends.
    """
    return size_of(input, name)


@operator
def _size_from(input: Tensor) -> Tensor:
    """Defines a size from data, and gives it again as an int64."""
    if is_float(input.dtype):
        raise ArgumentTypeError(
            f"a size must be an integer, not {input.dtype}; round it, and use .astype('int64')"
        )
    same_size(volume(input.shape), 1, f"a size is one number, not {describe(input.shape)}")
    size = measure(read(input, [0] * len(input.shape)))
    return map_over((), INT64, lambda _: number(size, INT64))
