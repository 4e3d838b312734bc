"""Normalisations.

Each is a few statistics, a small tensor of gains, and one cheap formula over the input. The
compiler can then put the statistics in the kernel before, and the formula in the kernel after.
"""

from collections.abc import Sequence

from graphdsl.errors import ArgumentError
from graphdsl.graph.arguments import as_axes, as_number
from graphdsl.graph.descriptions import FusedActivation
from graphdsl.ir.reducers import Moments
from graphdsl.ir.scalar import Scalar, call
from graphdsl.ir.tensor import Tensor, computed_as
from graphdsl.ops.arithmetic import elementwise
from graphdsl.ops.formulas import activate
from graphdsl.ops.lowering import (
    Indices,
    expect_float,
    expect_rank,
    map_over,
    per_channel,
    read,
    reduce_axes,
)
from graphdsl.ops.operator import operator


@operator
def mean_variance_normalization(
    input: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    axes: Sequence[int] = (),
    normalize_variance: bool = True,
    epsilon: float = 1e-5,
    fused_activation: FusedActivation | None = None,
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, with statistics over `axes`.

    Without `normalize_variance` it only centres. Axes `[0, 2, 3]` mix the images of a batch.
    """
    reduced = as_axes(() if axes is None else axes, len(input.shape))
    if not reduced:
        raise ArgumentError("axes is empty; [2, 3] normalises each channel of each image")
    return _normalize(input, scale, bias, reduced, normalize_variance, epsilon, fused_activation)


@operator
def instance_normalization(
    input: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    fused_activation: FusedActivation | None = None,
) -> Tensor:
    """Give each channel of each image a mean of 0 and a variance of 1, then scale and shift it."""
    expect_rank(input, 3)
    axes = range(2, len(input.shape))
    return _normalize(input, scale, bias, axes, True, epsilon, fused_activation)


@operator
def batch_normalization(
    input: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor,
    bias: Tensor,
    spatial: bool = True,
    epsilon: float = 1e-5,
    fused_activation: FusedActivation | None = None,
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, with given statistics.

    The parameters' shapes say what they vary along, so `spatial` has no effect, as in DirectML.
    """
    expect_float(input)
    epsilon, dtype = _as_epsilon(epsilon), computed_as(input.dtype)
    given = {"mean": mean, "variance": variance, "scale": scale, "bias": bias}
    mean, variance, scale, bias = (per_channel(x, input.shape, what) for what, x in given.items())
    gain = elementwise(
        lambda s, v: s / call("sqrt", v + epsilon), scale, variance, promote=lambda *_: dtype
    )
    return elementwise(
        lambda x, m, g, b: activate((x - m) * g + b, fused_activation),
        *(input, mean, gain, bias),
        promote=lambda *_: input.dtype,
    )


def _normalize(
    input: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    axes: Sequence[int],
    normalize_variance: bool,
    epsilon: float,
    activation: FusedActivation | None,
) -> Tensor:
    expect_float(input)
    epsilon, dtype = _as_epsilon(epsilon), computed_as(input.dtype)
    factors = [per_channel(scale, input.shape, "scale")] if scale else []
    shift = bias and per_channel(bias, input.shape, "bias")
    moments = reduce_axes(input, axes, Moments(dtype))
    if normalize_variance:
        rank = len(input.shape)
        # A scale that is constant along the reduced axes is folded into the gain.
        folded = [x for x in factors if all(((1,) * rank + x.shape)[a - rank] == 1 for a in axes)]

        def gain(at: Indices) -> Scalar:
            deviation = call("sqrt", moments(at)[1] + epsilon)
            return read(folded[0], at, dtype) / deviation if folded else 1 / deviation

        kept = [1 if axis in axes else size for axis, size in enumerate(input.shape)]
        factors = [map_over(kept, dtype, gain), *(x for x in factors if x not in folded)]

    def normalized(at: Indices) -> Scalar:
        value = read(input, at) - moments(at)[0]
        for factor in factors:
            value = value * read(factor, at, dtype)
        return activate(value + read(shift, at, dtype) if shift else value, activation)

    return map_over(input.shape, input.dtype, normalized)


def _as_epsilon(value: float) -> float:
    if not as_number(value, "epsilon") >= 0:
        raise ArgumentError(f"epsilon must not be negative, but is {value}")
    return float(value)
