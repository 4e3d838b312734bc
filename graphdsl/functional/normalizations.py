"""Normalisations, and the distances that are made of norms."""

import numpy as np

from graphdsl.errors import ArgumentError, ShapeError, UnsupportedError
from graphdsl.functional.arguments import Sizes, expect_rank, expect_shape, layer, require
from graphdsl.graph.arguments import as_integer, as_number, as_shape, is_list
from graphdsl.ir.index import Index
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import computed_as
from graphdsl.numpy_api.products import vector_norm
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression
from graphdsl.ops.core.promotion import float_type


@layer
def batch_norm(
    input: Expression,
    running_mean: Expression | None,
    running_var: Expression | None,
    weight: Expression | None = None,
    bias: Expression | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Expression:
    """Normalise each channel by the running statistics, or with `training` by the batch's own.

    Running statistics are never updated, so `training` refuses them, and `momentum` has no part.
    """
    axes = [0, *range(2, input.ndim)] if training else None
    return _by_channel(input, running_mean, running_var, weight, bias, eps, axes, "training")


@layer
def instance_norm(
    input: Expression,
    running_mean: Expression | None = None,
    running_var: Expression | None = None,
    weight: Expression | None = None,
    bias: Expression | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Expression:
    """Normalise each channel of each image by its own statistics, or else by the running ones."""
    if input.ndim < 3:
        raise ShapeError(f"the input {describe(input.shape)} needs at least 3 axes")
    axes = list(range(2, input.ndim)) if use_input_stats else None
    return _by_channel(input, running_mean, running_var, weight, bias, eps, axes, "use_input_stats")


@layer
def group_norm(
    input: Expression,
    num_groups: int,
    weight: Expression | None = None,
    bias: Expression | None = None,
    eps: float = 1e-5,
) -> Expression:
    """Normalise each group of channels of each image."""
    _expect_shapes(input.shape[1:2], weight=weight, bias=bias)
    return dml.group_normalization(input, num_groups, weight, bias, eps)


@layer
def layer_norm(
    input: Expression,
    normalized_shape: Sizes,
    weight: Expression | None = None,
    bias: Expression | None = None,
    eps: float = 1e-5,
) -> Expression:
    """Normalise over the last axes, whose sizes are `normalized_shape`."""
    axis = _first_normalized(input, normalized_shape)
    _expect_shapes(input.shape[axis:], weight=weight, bias=bias)
    return dml.layer_normalization(input, weight, bias, axis, eps)


@layer
def rms_norm(
    input: Expression,
    normalized_shape: Sizes,
    weight: Expression | None = None,
    eps: float | None = None,
) -> Expression:
    """Divide by the root mean square over the last axes. `eps` defaults to the machine epsilon."""
    axis = _first_normalized(input, normalized_shape)
    _expect_shapes(input.shape[axis:], weight=weight)
    if eps is None:
        eps = float(np.finfo(computed_as(float_type(input.dtype))).eps)
    return dml.rms_normalization(input, weight, axis, eps)


@layer
def local_response_norm(
    input: Expression, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Expression:
    """`x / (k + alpha * mean(x * x)) ** beta`, with the mean over `size` neighbouring channels."""
    if as_integer(size, "size", 1) % 2:
        return dml.local_response_normalization(input, True, size, alpha, beta, k)
    # PyTorch's even window reaches further back, and the operator's further forward.
    return dml.local_response_normalization(input[:, ::-1], True, size, alpha, beta, k)[:, ::-1]


@layer
def normalize(
    input: Expression, p: float = 2.0, dim: int | list[int] = 1, eps: float = 1e-12
) -> Expression:
    """`x / max(norm, eps)`, with the `p`-norm along `dim`."""
    if as_number(p, "p") in (1, 2) and not is_list(dim) and as_number(eps, "eps") > 0:
        return dml.lp_normalization(input, dim, eps, int(p))
    return input / dml.maximum(p_norm(input, p, dim, True), eps)


@layer
def cosine_similarity(
    x1: Expression, x2: Expression, dim: int = 1, eps: float = 1e-8
) -> Expression:
    """The cosine of the angle between the vectors along `dim`. The two tensors broadcast."""
    shape = (x1 * x2).shape
    first, second = (x if x.shape == shape else dml.broadcast_to(x, shape) for x in (x1, x2))
    first, second = (dml.lp_normalization(x, dim, eps) for x in (first, second))
    return dml.reduce_sum(first * second, dim)


@layer
def pairwise_distance(
    x1: Expression, x2: Expression, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Expression:
    """The `p`-norm of `x1 - x2 + eps` along the last axis."""
    return p_norm(x1 - x2 + eps, p, -1, keepdim)


@layer
def pdist(input: Expression, p: float = 2.0) -> Expression:
    """The `p`-norm of the difference of each pair of rows, whose number must be known."""
    expect_rank(input, "input", 2)
    pairs = np.triu_indices(as_integer(input.shape[0], "the number of rows"), 1)
    return p_norm(dml.take(input, pairs[0]) - dml.take(input, pairs[1]), p, -1, False)


def p_norm(x: Expression, p: float, axes: int | list[int], keepdims: bool) -> Expression:
    """Return `sum(abs(x) ** p) ** (1 / p)`, or its limit. For 0, count what is not 0."""
    return vector_norm(x, axis=axes, keepdims=keepdims, ord=as_number(p, "p"))


def _by_channel(
    input: Expression,
    mean: Expression | None,
    variance: Expression | None,
    weight: Expression | None,
    bias: Expression | None,
    eps: float,
    axes: list[int] | None,
    flag: str,
) -> Expression:
    """Normalise by the input's statistics over `axes`, or if that is None by the given ones."""
    if input.ndim < 2:
        raise ShapeError(f"the input {describe(input.shape)} needs at least 2 axes")
    _expect_shapes(
        input.shape[1:2], running_mean=mean, running_var=variance, weight=weight, bias=bias
    )
    if axes is not None:
        if mean is not None or variance is not None:
            raise UnsupportedError(
                f"running statistics cannot be updated; pass {flag}=False to use them, or None in "
                "their place to use the input's own"
            )
        if 0 in axes:
            return dml.mean_variance_normalization(input, weight, bias, axes, epsilon=eps)
        return dml.instance_normalization(input, weight, bias, eps)
    if mean is None or variance is None:
        raise ArgumentError(f"{flag}=False needs running_mean and running_var")
    scale, shift = 1.0 if weight is None else weight, 0.0 if bias is None else bias
    return dml.batch_normalization(input, mean, variance, scale, shift, epsilon=eps)


def _first_normalized(input: Expression, normalized_shape: Sizes) -> int:
    """Check that the input's shape ends with these sizes, and return the first of their axes."""
    shape = as_shape(
        normalized_shape if is_list(normalized_shape) else [normalized_shape], "normalized_shape"
    )
    message = f"the input {describe(input.shape)} must end with normalized_shape {describe(shape)}"
    pairs = zip(shape[::-1], input.shape[::-1], strict=False)
    differences = (x for a, b in pairs for x in (a - b, b - a))
    require(message, len(shape) - 1, input.ndim - len(shape), *differences)
    return -len(shape)


def _expect_shapes(shape: tuple[Index, ...], **parameters: Expression | None) -> None:
    for what, parameter in parameters.items():
        if parameter is not None:
            expect_shape(parameter, what, shape)
