"""Recognises the constants that masks are made of, and writes them as formulas of their indices.

A ramp is an `arange`, and a triangle is what `tril` or `triu` leaves of equal values. A formula
needs no memory, and it shows later passes, which never see a value, that a mask is causal.
"""

import numpy as np

from graphdsl.ir.index import Index
from graphdsl.ir.scalar import Load, Scalar, constant, number, select
from graphdsl.ir.tensor import INT32, INT64, Array

_SMALLEST = 32
"""A shorter axis has no tile of keys to skip."""


def formula_for(array: Array, load: Load) -> Scalar | None:
    """Return the element that `load` reads from `array` as a formula, or None if there is none."""
    if array.size < _SMALLEST or any(1 < size < _SMALLEST for size in array.shape):
        return None
    match [index for index, size in zip(load.indices, array.shape, strict=True) if size != 1]:
        case [i] if array.dtype in (INT32, INT64):
            return _ramp(array.reshape(-1), i)
        case [i, j]:
            return _triangle(array.squeeze(), i, j)
    return None


def _ramp(row: Array, i: Index) -> Scalar | None:
    first = int(row[0])
    is_ramp = abs(first) < 2**30 and np.array_equal(row, np.arange(first, first + len(row)))
    return number(i + first, row.dtype) if is_ramp else None


def _triangle(matrix: Array, i: Index, j: Index) -> Scalar | None:
    """Look for one value on and below some diagonal, and another above it."""
    bits = matrix.view(f"u{matrix.itemsize}")  # Bits tell 0 from -0, and a NaN equals itself.
    lower, upper = bits[-1, 0], bits[0, -1]
    edge = np.concatenate([bits[:0:-1, 0], bits[0]])
    if lower == upper or not np.isin(edge, [lower, upper]).all():
        return None
    diagonal = int(np.count_nonzero(edge == lower)) - len(bits)
    if not np.array_equal(
        bits, np.where(np.tri(len(bits), len(bits.T), diagonal, bool), lower, upper)
    ):
        return None
    corners = (constant(x.item(), matrix.dtype) for x in (matrix[0, -1], matrix[-1, 0]))
    return select(number(i + diagonal - j, INT32) < 0, *corners)
