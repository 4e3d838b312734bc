"""Recognises the constants that masks are made of, and writes them as formulas of their indices.

A ramp is an `arange`, and a band is what `tril`, `triu` or both leave of equal values. A formula
needs no memory, and it shows later passes, which never see a value, which keys a mask hides.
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
            return _band(array.squeeze(), i, j)
    return None


def _ramp(row: Array, i: Index) -> Scalar | None:
    first = int(row[0])
    is_ramp = abs(first) < 2**30 and np.array_equal(row, np.arange(first, first + len(row)))
    return number(i + first, row.dtype) if is_ramp else None


def _band(matrix: Array, i: Index, j: Index) -> Scalar | None:
    """Look for two or three runs of diagonals, each filled with one value."""
    bits = matrix.view(f"u{matrix.itemsize}")  # Bits tell 0 from -0, and a NaN equals itself.
    diagonals = np.concatenate([matrix[:0:-1, 0], matrix[0]])  # From the bottom left corner on.
    (changes,) = np.nonzero(np.diff(diagonals.view(bits.dtype)))
    if len(changes) not in (1, 2) or not np.array_equal(bits[1:, 1:], bits[:-1, :-1]):
        return None
    formula: Scalar = constant(diagonals[0].item(), matrix.dtype)
    for last in map(int, changes):
        is_above = number(i - j + last + 1 - len(matrix), INT32) < 0
        formula = select(is_above, constant(diagonals[last + 1].item(), matrix.dtype), formula)
    return formula
