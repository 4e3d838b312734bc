"""Rounds a weight to 8-bit or 4-bit codes with scales, and declares the floats they stand for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphdsl.builder import GraphBuilder
from graphdsl.ir.tensor import FLOAT32, Array, bfloat16
from graphdsl.onnx.nibbles import pack_nibbles, unpack_nibbles
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression

_CHUNK = 1 << 18
"""Rounding this many elements at a time keeps the temporaries in cache."""


@dataclass(frozen=True)
class Rounded:
    codes: Array
    """int8, or uint8 that each hold two 4-bit codes with a zero point of 8."""
    scales: Array
    axis: int
    block_size: int
    """How many codes along `axis` share a scale. With 0, each place along it has one scale."""
    error: float
    """The root mean square of the rounding, over that of the weight."""

    def declare(self, builder: GraphBuilder, codes_name: str, scales_name: str) -> Expression:
        """Declare the codes and the scales as weights, and return the float32 they stand for."""
        codes = builder.weight(codes_name, self.codes)
        scales = builder.weight(scales_name, self.scales)
        if not self.block_size:
            return dml.dequantize_linear(codes, scales, axis=self.axis)
        codes, zero = unpack_nibbles(codes, self.axis), builder.constant(np.uint8(8))
        return dml.dequantize_linear(
            codes, scales.astype(FLOAT32), zero, self.axis, self.block_size
        )


def by_channel(weight: Array, axis: int, is_filter: bool) -> Rounded:
    """Round to int8, with the largest magnitude at each place along `axis` as 127."""
    moved = np.moveaxis(weight, axis, 0)
    runs = [math.prod(moved.shape[2:]), math.prod(moved.shape[1:])] * is_filter
    codes, scales, error = _rounded_rows(moved.reshape(len(moved), -1), 8, runs)
    return Rounded(np.moveaxis(codes.reshape(moved.shape), 0, axis), scales, axis, 0, error)


def by_block(weight: Array, axis: int, block_size: int, is_filter: bool) -> Rounded:
    """Round to 4 bits, with a scale for each block along `axis`. The last block may be short.

    The axis must have an even length.
    """
    moved = np.moveaxis(weight, axis, -1)
    *others, length = moved.shape
    if spare := -length % block_size:
        moved = np.pad(moved, [(0, 0)] * len(others) + [(0, spare)])
    codes, scales, error = _rounded_rows(moved.reshape(-1, block_size), 4, [block_size] * is_filter)
    unsigned = (codes + 8).view(np.uint8).reshape(moved.shape)[..., :length]
    pairs = pack_nibbles(np.moveaxis(unsigned, -1, axis), axis)
    scales = np.moveaxis(scales.reshape(*others, -1), -1, axis)
    return Rounded(pairs, scales, axis, block_size, error)


def _rounded_rows(rows: Array, bits: int, runs: Sequence[int]) -> tuple[Array, Array, float]:
    """Return int8 codes, a scale for each row, and the relative error.

    The rounding is balanced within runs of each of these lengths, in turn.
    """
    codes = np.empty(rows.shape, np.int8)
    scales = np.empty(len(rows), FLOAT32 if bits == 8 else bfloat16())
    lost = whole = 0.0
    count, least = max(_CHUNK // rows.shape[1], 1), -(2 ** (bits - 1))
    for part in (slice(start, start + count) for start in range(0, len(rows), count)):
        values = rows[part].astype(FLOAT32)
        extremes = np.take_along_axis(values, np.abs(values).argmax(1, keepdims=True), 1)[:, 0]
        # Of only 16 codes none can be spared, so the scale's sign makes the extreme the code -8.
        scales[part] = np.abs(extremes) / 127 if bits == 8 else extremes / least
        steps = scales[part].astype(FLOAT32)[:, None]
        exact = values / np.where(steps == 0, np.float32(1), steps)
        nearest = np.rint(exact)
        for run in runs:
            nearest = _balanced(exact.reshape(-1, run), nearest.reshape(-1, run)).reshape(
                exact.shape
            )
        codes[part] = nearest = nearest.clip(least, -least - 1)
        weights, misses = np.square(steps[:, 0], dtype=np.float64), exact - nearest
        lost += float((np.einsum("ij,ij->i", misses, misses) * weights).sum())
        whole += float((np.einsum("ij,ij->i", exact, exact) * weights).sum())
    return codes, scales, (lost / whole) ** 0.5 if whole else 0.0


def _balanced(exact: Array, whole: Array) -> Array:
    """Round the other way those nearest a tie, until each row's errors add up to 0.5 at most.

    A filter's inputs are much alike, being neighbours or the results of a ReLU. So it is mostly the
    sum of its errors that reaches the result.
    """
    owed = np.rint((exact - whole).sum(1, keepdims=True))
    ranks = np.argsort(np.argsort((whole - exact) * np.sign(owed), kind="stable"))
    return np.where(ranks < np.abs(owed), whole + np.sign(owed), whole)
