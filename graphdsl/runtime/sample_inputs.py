"""Generates inputs and weights for timing or checking a model that was given none."""

import numpy as np

from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.tensor import Array, Tensor, is_float


def sample_input(tensor: Tensor, sizes: Sizes) -> Array:
    """Return random floats in (0, 1) or integers of 1: safe in logarithms, indices and divisors."""
    shape = [max(evaluate(size, sizes), 0) for size in tensor.shape]  # A run reports a size < 0.
    if not is_float(tensor.dtype):
        return np.ones(shape, tensor.dtype)
    values = np.random.default_rng(shape).uniform(0.01, 1, shape)
    return np.asarray(values, tensor.dtype)


def sample_weight(tensor: Tensor) -> Array:
    """Return a random weight. Filters are centred and scaled to keep deep networks in range."""
    values = sample_input(tensor, {})
    if values.ndim < 2 or values.size == 0 or not is_float(values.dtype):
        return values
    return np.asarray((values - 0.5) * (12 * len(values) / values.size) ** 0.5, values.dtype)
