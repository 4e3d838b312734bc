"""Measures the error between two results, and gives the tolerance for it."""

import numpy as np

from graphdsl.ir.primitives import Concat, Graph, Map, Precision, Primitive
from graphdsl.ir.scalar import Call, walk
from graphdsl.ir.tensor import FLOAT16, Array, is_bfloat16, is_float

SINGLE_TOLERANCE, HALF_TOLERANCE = 1e-4, 1e-2
BFLOAT_TOLERANCE = 8 * HALF_TOLERANCE
"""bfloat16 has three bits fewer than float16."""


def default_tolerance(graph: Graph, precision: Precision) -> float:
    """Return the relative error that rounding can explain in a whole network."""
    rounded = {x.dtype for step in graph.primitives if _rounds(step) for x in step.outputs}
    if any(map(is_bfloat16, rounded)):
        return BFLOAT_TOLERANCE
    return HALF_TOLERANCE if FLOAT16 in rounded or precision != "float32" else SINGLE_TOLERANCE


def _rounds(step: Primitive) -> bool:
    """Whether a step computes or converts floats, unlike a view or a gather of a narrow weight."""
    if not isinstance(step, Map | Concat):
        return True
    computes = any(isinstance(x, Call) and is_float(x.dtype) for x in walk(*step.values))
    return computes or any(is_float(x.dtype) and x.dtype != step.output.dtype for x in step.inputs)


def relative_error(found: Array, expected: Array) -> float:
    """Return `|found - expected| / |expected|` in the L2 norm, or inf if NaNs or infs differ.

    So it is if the shapes differ, as sizes from data may.
    """
    if found.shape != expected.shape:
        return float("inf")
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected) & np.isfinite(found)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return float("inf")
    scale = np.abs(expected[finite]).max(initial=0) or 1  # Squares of doubles could overflow.
    size = np.linalg.norm(expected[finite] / scale) or 1
    return float(np.linalg.norm((found[finite] - expected[finite]) / scale) / size)
