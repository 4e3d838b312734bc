"""Scalar formulas that several operators share: chiefly the activations, alone or fused."""

import math
from collections.abc import Callable

from graphdsl.errors import ArgumentError, ArgumentTypeError
from graphdsl.graph.descriptions import FusedActivation
from graphdsl.graph.enums import OperatorType
from graphdsl.ir.reducers import highest
from graphdsl.ir.scalar import Scalar, call, select
from graphdsl.ir.tensor import is_float


def complement(x: Scalar) -> Scalar:
    """`~x`, of an integer or a bool."""
    return call("xor", x, highest(x.dtype) if x.dtype.kind in "ub" else -1)


def _softplus(x: Scalar) -> Scalar:
    """`log(1 + exp(x))`, arranged so that nothing overflows."""
    return call("maximum", x, 0) + call("log1p", call("exp", -abs(x)))


def _elu(x: Scalar, alpha: float) -> Scalar:
    return select(x > 0, x, alpha * call("expm1", x))


def _sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + call("exp", -x))


def _hard_sigmoid(x: Scalar, alpha: float, beta: float) -> Scalar:
    return call("minimum", call("maximum", alpha * x + beta, 0), 1)


def approximate_gelu(x: Scalar) -> Scalar:
    """GELU's tanh form. `(1 + tanh(t)) / 2` is written `sigmoid(2 * t)`, which does not cancel."""
    return x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


def mish(x: Scalar) -> Scalar:
    return x * call("tanh", _softplus(x))


def _shrink(x: Scalar, bias: float, threshold: float) -> Scalar:
    return select(abs(x) <= threshold, 0, select(x < 0, x + bias, x - bias))


_FORMULAS: dict[OperatorType, Callable[[Scalar, float, float], Scalar]] = {
    OperatorType.INVALID: lambda x, a, b: x,
    OperatorType.ACTIVATION_CELU: lambda x, a, b: select(x > 0, x, a * call("expm1", x / a)),
    OperatorType.ACTIVATION_ELU: lambda x, a, b: _elu(x, a),
    OperatorType.ACTIVATION_GELU: lambda x, a, b: 0.5 * x * (1 + call("erf", x * math.sqrt(0.5))),
    OperatorType.ACTIVATION_HARD_SIGMOID: _hard_sigmoid,
    OperatorType.ACTIVATION_HARD_SWISH: lambda x, a, b: x * _hard_sigmoid(x, a, b),
    OperatorType.ACTIVATION_IDENTITY: lambda x, a, b: x,
    OperatorType.ACTIVATION_LEAKY_RELU: lambda x, a, b: select(x < 0, a * x, x),
    OperatorType.ACTIVATION_LINEAR: lambda x, a, b: a * x + b,
    OperatorType.ACTIVATION_PARAMETRIC_SOFTPLUS: lambda x, a, b: a * _softplus(b * x),
    OperatorType.ACTIVATION_RELU: lambda x, a, b: call("maximum", x, 0),
    OperatorType.ACTIVATION_SCALED_ELU: lambda x, a, b: b * _elu(x, a),
    OperatorType.ACTIVATION_SCALED_TANH: lambda x, a, b: a * call("tanh", b * x),
    OperatorType.ACTIVATION_SHRINK: _shrink,
    OperatorType.ACTIVATION_SIGMOID: lambda x, a, b: _sigmoid(x),
    OperatorType.ACTIVATION_SOFTPLUS: lambda x, a, b: _softplus(a * x) / a,
    OperatorType.ACTIVATION_SOFTSIGN: lambda x, a, b: x / (1 + abs(x)),
    OperatorType.ACTIVATION_SWISH: lambda x, a, b: x * _sigmoid(a * x),
    OperatorType.ACTIVATION_TANH: lambda x, a, b: call("tanh", x),
    OperatorType.ACTIVATION_THRESHOLDED_RELU: lambda x, a, b: select(x <= a, 0, x),
}

EXACT_ON_INTEGERS = frozenset(
    [OperatorType.INVALID, OperatorType.ACTIVATION_IDENTITY, OperatorType.ACTIVATION_RELU]
)


def activate(x: Scalar, activation: FusedActivation | None) -> Scalar:
    """Apply a fused activation to a scalar, after checking that it suits the scalar's type."""
    if activation is None:
        return x
    if not isinstance(activation, FusedActivation):
        raise ArgumentTypeError(f"fused_activation must be a FusedActivation, not {activation!r}")
    kind = activation.activation
    if kind not in _FORMULAS:
        raise ArgumentError(f"{kind.name} cannot be fused; apply it as an operator of its own")
    if not is_float(x.dtype) and kind not in EXACT_ON_INTEGERS:
        raise ArgumentTypeError(f"{kind.name} needs floats, but the result is {x.dtype}")
    if kind is OperatorType.ACTIVATION_SOFTPLUS and activation.param_1 <= 0:
        raise ArgumentError(f"the steepness of softplus must be above 0, not {activation.param_1}")
    if kind is OperatorType.ACTIVATION_CELU and activation.param_1 == 0:
        raise ArgumentError("the alpha of CELU must not be 0")
    return _FORMULAS[kind](x, activation.param_1, activation.param_2)
