"""Activations, softmax, and dropout, which does nothing at inference."""

from typing import Any

from graphdsl.errors import ArgumentError, UnsupportedError
from graphdsl.functional.arguments import layer, require
from graphdsl.graph.arguments import as_axis, as_choice, as_number
from graphdsl.ir.shapes import describe
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression


@layer
def relu(input: Expression, inplace: bool = False) -> Expression:
    """`max(x, 0)`."""
    return dml.activation_relu(input)


@layer
def relu6(input: Expression, inplace: bool = False) -> Expression:
    """`x`, clipped to 0..6."""
    return dml.clip(input, 0, 6)


@layer
def leaky_relu(
    input: Expression, negative_slope: float = 0.01, inplace: bool = False
) -> Expression:
    """`x` above 0, and `negative_slope * x` below."""
    return dml.activation_leaky_relu(input, negative_slope)


@layer
def prelu(input: Expression, weight: Expression) -> Expression:
    """`leaky_relu` with one slope, or one for each channel."""
    return dml.activation_parameterized_relu(input, weight)


@layer
def rrelu(
    input: Expression,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Expression:
    """`leaky_relu` with the mean of the two slopes, as at inference."""
    if training:
        raise UnsupportedError("graphdsl is for inference; pass training=False")
    return dml.activation_leaky_relu(
        input, (as_number(lower, "lower") + as_number(upper, "upper")) / 2
    )


@layer
def elu(input: Expression, alpha: float = 1.0, inplace: bool = False) -> Expression:
    """`x` above 0, and `alpha * (exp(x) - 1)` below."""
    return dml.activation_elu(input, alpha)


@layer
def celu(input: Expression, alpha: float = 1.0, inplace: bool = False) -> Expression:
    """`x` above 0, and `alpha * (exp(x / alpha) - 1)` below."""
    return dml.activation_celu(input, alpha)


@layer
def selu(input: Expression, inplace: bool = False) -> Expression:
    """`elu` with the constants that make it self-normalising."""
    return dml.activation_scaled_elu(input)


@layer
def gelu(input: Expression, approximate: str = "none") -> Expression:
    """`x` times the normal distribution function of `x`. `approximate` is "none" or "tanh"."""
    form = as_choice(approximate, ("none", "tanh"), "approximate")
    return dml.activation_gelu(input, form == "tanh")


@layer
def silu(input: Expression, inplace: bool = False) -> Expression:
    """`x * sigmoid(x)`."""
    return dml.activation_swish(input)


@layer
def mish(input: Expression, inplace: bool = False) -> Expression:
    """`x * tanh(softplus(x))`."""
    return dml.activation_mish(input)


@layer
def sigmoid(input: Expression) -> Expression:
    """`1 / (1 + exp(-x))`."""
    return dml.activation_sigmoid(input)


@layer
def logsigmoid(input: Expression) -> Expression:
    """`log(sigmoid(x))`, without its underflow."""
    return dml.activation_parametric_softplus(input, -1, -1)


@layer
def tanh(input: Expression) -> Expression:
    """The hyperbolic tangent."""
    return dml.activation_tanh(input)


@layer
def hardsigmoid(input: Expression, inplace: bool = False) -> Expression:
    """`x / 6 + 1 / 2`, clipped to 0..1."""
    return dml.activation_hard_sigmoid(input, 1 / 6)


@layer
def hardswish(input: Expression, inplace: bool = False) -> Expression:
    """`x * hardsigmoid(x)`."""
    return dml.activation_hard_swish(input)


@layer
def hardtanh(
    input: Expression, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Expression:
    """`x`, clipped to `min_val..max_val`."""
    if as_number(min_val, "min_val") > as_number(max_val, "max_val"):
        raise ArgumentError(f"min_val {min_val} is above max_val {max_val}")
    return dml.clip(input, min_val, max_val)


@layer
def threshold(
    input: Expression, threshold: float, value: float, inplace: bool = False
) -> Expression:
    """`x` above `threshold`, and `value` elsewhere."""
    return dml.where(input <= threshold, value, input)


@layer
def softplus(input: Expression, beta: float = 1.0, threshold: float = 20.0) -> Expression:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` is above `threshold`."""
    if as_number(beta, "beta") == 0:
        raise ArgumentError("beta must not be 0")
    smooth = dml.activation_parametric_softplus(input, 1 / beta, beta)
    return dml.where(input * beta > threshold, input, smooth)


@layer
def softsign(input: Expression) -> Expression:
    """`x / (1 + |x|)`."""
    return dml.activation_softsign(input)


@layer
def hardshrink(input: Expression, lambd: float = 0.5) -> Expression:
    """0 within `lambd` of 0, and `x` elsewhere."""
    return dml.where(abs(input) <= lambd, 0, input)


@layer
def softshrink(input: Expression, lambd: float = 0.5) -> Expression:
    """`x`, moved towards 0 by up to `lambd`."""
    if not as_number(lambd, "lambd") >= 0:
        raise ArgumentError(f"lambd must not be negative, but is {lambd}")
    return input - dml.clip(input, -lambd, lambd)


@layer
def tanhshrink(input: Expression) -> Expression:
    """`x - tanh(x)`."""
    return input - dml.activation_tanh(input)


@layer
def glu(input: Expression, dim: int = -1) -> Expression:
    """The first half along `dim`, times the sigmoid of the second."""
    size = input.shape[as_axis(dim, input.ndim)]
    require(f"axis {dim} of the input {describe(input.shape)} must be even", -(size % 2))
    values, gates = dml.split(input, dim, [size // 2, size // 2])
    return values * dml.activation_sigmoid(gates)


@layer
def softmax(input: Expression, dim: int | None = None, *, dtype: Any = None) -> Expression:
    """`exp(x)`, scaled to sum to 1 along `dim`. The input is first cast to `dtype`, if given."""
    return dml.activation_soft_max(*_along(input, dim, dtype))


@layer
def softmin(input: Expression, dim: int | None = None, *, dtype: Any = None) -> Expression:
    """`softmax(-x)`."""
    return dml.activation_soft_max(*_along(-input, dim, dtype))


@layer
def log_softmax(input: Expression, dim: int | None = None, *, dtype: Any = None) -> Expression:
    """The logarithm of `softmax`, without its underflow."""
    return dml.activation_log_soft_max(*_along(input, dim, dtype))


@layer
def dropout(
    input: Expression, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Expression:
    """The input. It is an error if `training` would drop anything."""
    expect_no_dropout(p, training, "pass training=False")
    return input


@layer
def dropout1d(
    input: Expression, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Expression:
    """The input. It is an error if `training` would drop anything."""
    expect_no_dropout(p, training, "pass training=False")
    return input


@layer
def dropout2d(
    input: Expression, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Expression:
    """The input. It is an error if `training` would drop anything."""
    expect_no_dropout(p, training, "pass training=False")
    return input


@layer
def dropout3d(
    input: Expression, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Expression:
    """The input. It is an error if `training` would drop anything."""
    expect_no_dropout(p, training, "pass training=False")
    return input


@layer
def alpha_dropout(
    input: Expression, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Expression:
    """The input. It is an error if `training` would drop anything."""
    expect_no_dropout(p, training, "pass training=False")
    return input


@layer
def feature_alpha_dropout(
    input: Expression, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Expression:
    """The input. It is an error if `training` would drop anything."""
    expect_no_dropout(p, training, "pass training=False")
    return input


def expect_no_dropout(probability: float, training: bool, remedy: str) -> None:
    if not 0 <= as_number(probability, "the probability of dropout") <= 1:
        raise ArgumentError(f"the probability of dropout must be in 0..1, not {probability}")
    if training and probability:
        raise UnsupportedError(f"graphdsl is for inference, and drops nothing at random; {remedy}")


def _along(input: Expression, dim: int | None, dtype: Any) -> tuple[Expression, int]:
    """Return the operand and the axis of a softmax. With no `dim`, PyTorch goes by the rank."""
    implied = 0 if input.ndim in (1, 3) else 1
    operand = input if dtype is None else input.astype(dtype)
    return operand, implied if dim is None else dim
