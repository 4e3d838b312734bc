"""Data to try a model on, and how far two results are apart."""

import numpy as np

from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.tensor import Array, Tensor


def made_up(tensor: Tensor, sizes: Sizes) -> Array:
    """Floats from 0 to 1 and integers of 1 suit most uses: logarithms, indices, masks, divisors."""
    shape = [max(evaluate(size, sizes), 0) for size in tensor.shape]  # A run refuses the misfit.
    if tensor.dtype.kind != "f":
        return np.ones(shape, tensor.dtype)
    values = np.random.default_rng(shape).uniform(0.01, 1, shape)
    return np.asarray(values, tensor.dtype)


def made_up_weight(tensor: Tensor) -> Array:
    """Filters of either sign, scaled so that a deep network does not overflow."""
    values = made_up(tensor, {})
    if values.ndim < 2 or values.size == 0 or values.dtype.kind != "f":
        return values
    return np.asarray((values - 0.5) * (12 * len(values) / values.size) ** 0.5, values.dtype)


def relative_error(found: Array, expected: Array) -> float:
    """Euclidean. Infinities and NaNs must be the same in both, or else it is infinite."""
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected) & np.isfinite(found)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return float("inf")
    scale = np.abs(expected[finite]).max(initial=0) or 1  # Squares of doubles could overflow.
    size = np.linalg.norm(expected[finite] / scale) or 1
    return float(np.linalg.norm((found[finite] - expected[finite]) / scale) / size)
