"""NumPy's products of vectors, matrices and tensors, and their norms."""

import functools
import math
import string
from collections.abc import Sequence
from typing import Any

from graphdsl.errors import ArgumentError, ArgumentTypeError, ShapeError
from graphdsl.graph.arguments import as_axes, as_integer, as_list, as_number, is_list
from graphdsl.ir.shapes import describe
from graphdsl.numpy_api.dispatch import implements
from graphdsl.numpy_api.operands import (
    as_array_operand,
    as_floats,
    as_type,
    axes_of,
    joint_type,
    keeping_bools,
    listed,
    requiring,
)
from graphdsl.numpy_api.views import expand_dims, moveaxis, with_leading_ones
from graphdsl.ops import library as ops
from graphdsl.ops.core.expression import Expression
from graphdsl.ops.tracing import builder_for

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
"""The letter for each of the numbers by which `einsum` also labels axes."""


@implements("einsum")
def _einsum(*operands: Any, dtype: Any = None, optimize: Any = False) -> Expression:
    """`optimize` changes no result. Operands are always multiplied from left to right."""
    if isinstance(operands[0], str):
        equation, *tensors = operands
    else:
        tensors, terms = list(operands[:-1:2]), list(map(_term, operands[1::2]))
        equation = ",".join(terms) + (f"->{_term(operands[-1])}" if len(operands) % 2 else "")
    given = [x for x in tensors if isinstance(x, Expression)]
    factors = [as_type(as_array_operand(x, given), dtype) for x in tensors]
    return keeping_bools(ops.einsum(equation, *factors), *factors)


def _term(labels: Any) -> str:
    given = as_list(labels, "the labels of an operand")
    if any(x is not ... and as_integer(x, "a label", 0) >= len(_LETTERS) for x in given):
        raise ArgumentError(f"the labels {given} must be under {len(_LETTERS)}")
    return "".join("..." if x is ... else _LETTERS[x] for x in given)


@implements("linalg.matmul")
def _matmul(x1: Expression, x2: Expression) -> Expression:
    return keeping_bools(x1 @ x2, x1, x2)


@implements("dot")
def _dot(a: Expression, b: Expression, out: None = None) -> Expression:
    if not a.ndim or not b.ndim:
        return keeping_bools(a * b, a, b)
    return _matmul(a, b) if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


@implements("inner")
def _inner(a: Expression, b: Expression) -> Expression:
    return _tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else _dot(a, b)


@implements("vdot")
def _vdot(a: Expression, b: Expression) -> Expression:
    return _matmul(a.ravel(), b.ravel())


@implements("outer", "linalg.outer")
def _outer(a: Expression, b: Expression, out: None = None) -> Expression:
    return keeping_bools(a.ravel()[:, None] * b.ravel(), a, b)


@implements("tensordot", "linalg.tensordot")
def _tensordot(a: Expression, b: Expression, axes: Any = 2) -> Expression:
    if not is_list(axes):
        axes = range(-as_integer(axes, "axes", 0), 0), range(axes)
    if len(axes) != 2 or len(listed(axes[0])) != len(listed(axes[1])):
        raise ArgumentError(f"axes must be a number, or two lists of one length, not {axes}")
    summed_a, summed_b = as_axes(listed(axes[0]), a.ndim), as_axes(listed(axes[1]), b.ndim)
    shared = dict(zip(summed_b, summed_a, strict=True))
    left, right = list(range(a.ndim)), [shared.get(x, a.ndim + x) for x in range(b.ndim)]
    result = _einsum(a, left, b, right, [x for x in left + right if x not in summed_a])
    gaps = [a.shape[i] - b.shape[j] for j, i in shared.items()]  # `einsum` would stretch a 1.
    message = f"{describe(a.shape)} and {describe(b.shape)} differ along the axes to sum over"
    return requiring(result, message, *gaps, *(-gap for gap in gaps))


@implements("vecdot", "linalg.vecdot")
def _vecdot(x1: Expression, x2: Expression, *, axis: int = -1) -> Expression:
    rows, columns = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    gap = rows.shape[-1] - columns.shape[-1]
    result = (rows * columns).sum(-1, joint_type(x1, x2))
    message = f"{describe(x1.shape)} and {describe(x2.shape)} differ along axis {axis}"
    return requiring(result, message, gap, -gap)


@implements("matvec")
def _matvec(x1: Expression, x2: Expression) -> Expression:
    return _matmul(x1, x2[..., None])[..., 0]


@implements("vecmat")
def _vecmat(x1: Expression, x2: Expression) -> Expression:
    return _matmul(x1[..., None, :], x2)[..., 0, :]


@implements("linalg.multi_dot")
def _multi_dot(arrays: Sequence[Expression]) -> Expression:
    return functools.reduce(_dot, arrays)


@implements("linalg.matrix_power")
def _matrix_power(a: Expression, n: int) -> Expression:
    if as_integer(n, "n") < 0:
        raise ArgumentTypeError("a negative n needs an inverse, which is not supported")
    if a.ndim < 2:
        raise ShapeError(f"the input {describe(a.shape)} needs at least 2 axes")
    result = ops.identity(a) if n else ops.diagonal_matrix(builder_for(a), a.shape, a.dtype)
    gap = a.shape[-1] - a.shape[-2]
    requiring(result, f"the matrices of {describe(a.shape)} must be square", gap, -gap)
    for bit in f"{n:b}"[1:]:
        result = _matmul(result, result)
        result = _matmul(result, a) if bit == "1" else result
    return result


@implements("kron")
def _kron(a: Expression, b: Expression) -> Expression:
    rank = max(a.ndim, b.ndim)
    a, b = with_leading_ones(a, rank), with_leading_ones(b, rank)
    blocks = expand_dims(a, range(1, 2 * rank, 2)) * expand_dims(b, range(0, 2 * rank, 2))
    shape = [x * y for x, y in zip(a.shape, b.shape, strict=True)]
    return keeping_bools(blocks, a, b).reshape(shape)


@implements("cross", "linalg.cross")
def _cross(a: Expression, b: Expression, *, axis: int = -1) -> Expression:
    u, v = moveaxis(a, axis, -1), moveaxis(b, axis, -1)
    message = f"{describe(a.shape)} and {describe(b.shape)} must hold vectors of 3"
    gaps = [sign * (x.shape[-1] - 3) for x in (u, v) for sign in (1, -1)]
    u = requiring(ops.identity(u), message, *gaps)
    parts = [u[..., i] * v[..., j] - u[..., j] * v[..., i] for i, j in [(1, 2), (2, 0), (0, 1)]]
    return moveaxis(ops.join([part[..., None] for part in parts], -1), -1, axis)


@implements("trace")
def _trace(
    a: Expression, offset: Any = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None
) -> Expression:
    return a.diagonal(offset, axis1, axis2).sum(-1, dtype)


@implements("linalg.trace")
def _last_trace(x: Expression, *, offset: Any = 0, dtype: Any = None) -> Expression:
    return _trace(x, offset, -2, -1, dtype)


@implements("linalg.norm")
def _norm(x: Expression, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Expression:
    axes = axes_of(axis, x.ndim)
    if len(axes) == 1 or (ord is None and axis is None):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ShapeError(f"a norm is over one axis or two, not over {axes} of {describe(x.shape)}")
    if ord is None or ord == "fro":
        return ops.reduce_l2(x, axes, keepdims)
    if ord not in (1, -1, math.inf, -math.inf):
        raise ArgumentTypeError(
            f"ord={ord!r} is not supported for matrices; 'fro', 1, -1, inf and -inf are"
        )
    sums = vector_norm(x, axis=axes[abs(ord) != 1], keepdims=True, ord=1)
    if ord > 0:
        return sums.max(axes, keepdims=keepdims, initial=0)
    return sums.min(axes, keepdims=keepdims)


@implements("linalg.matrix_norm")
def _matrix_norm(x: Expression, *, keepdims: bool = False, ord: Any = "fro") -> Expression:
    return _norm(x, ord, (-2, -1), keepdims)


@implements("linalg.vector_norm")
def vector_norm(
    x: Expression, *, axis: Any = None, keepdims: bool = False, ord: Any = 2
) -> Expression:
    axes, power = axes_of(axis, x.ndim), as_number(ord, "the ord of a vector's norm")
    if power == 2:
        return ops.reduce_l2(x, axes, keepdims)
    dtype, (x,) = as_floats(x)
    if power == math.inf:
        norm = abs(x).max(axes, keepdims=keepdims, initial=0)
    elif power == -math.inf:
        norm = abs(x).min(axes, keepdims=keepdims)
    elif power == 0:
        norm = ops.reduce_sum(x != 0, axes, keepdims)
    elif power == 1:
        norm = ops.reduce_l1(x, axes, keepdims)
    else:
        norm = ops.reduce_sum(abs(x) ** power, axes, keepdims) ** (1 / power)
    return as_type(norm, dtype)
