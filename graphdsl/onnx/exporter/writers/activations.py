"""Activations, alone or fused into another operator."""

import inspect
from collections.abc import Callable

from graphdsl.graph.descriptions import FusedActivation
from graphdsl.graph.enums import OperatorType
from graphdsl.ir.tensor import is_float
from graphdsl.onnx.exporter.graph import Value
from graphdsl.onnx.exporter.registry import WRITERS, Result, Writer, writer
from graphdsl.onnx.exporter.writers.normalization import per_channel


def _scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else x * factor


def _relu(x: Value) -> Value:
    if x.dtype.kind == "i":  # ONNX Runtime has no Relu for int64.
        return x.apply("Max", x.graph.number(0, x.dtype))
    return x.apply("Relu") if is_float(x.dtype) else x


_FORMULAS: dict[str, Callable[..., Value]] = {
    "celu": lambda x, alpha: x.apply("Celu", alpha=alpha),
    "elu": lambda x, alpha: x.apply("Elu", alpha=alpha),
    "gelu": lambda x: x.apply("Gelu"),
    "hard_sigmoid": lambda x, alpha, beta: x.apply("HardSigmoid", alpha=alpha, beta=beta),
    "hard_swish": lambda x, alpha, beta: x * x.apply("HardSigmoid", alpha=alpha, beta=beta),
    "identity": lambda x: x,
    "leaky_relu": lambda x, alpha: x.apply("LeakyRelu", alpha=alpha),
    "linear": lambda x, alpha, beta: x * alpha + beta,
    "mish": lambda x: x.apply("Mish"),
    "parametric_softplus": lambda x, alpha, beta: (x * beta).apply("Softplus") * alpha,
    "relu": _relu,
    "scaled_elu": lambda x, alpha, gamma: x.apply("Selu", alpha=alpha, gamma=gamma),
    "scaled_tanh": lambda x, alpha, beta: (x * beta).apply("Tanh") * alpha,
    "shrink": lambda x, bias, threshold: x.apply("Shrink", bias=bias, lambd=threshold),
    "sigmoid": lambda x: x.apply("Sigmoid"),
    "softplus": lambda x, k: _scaled(_scaled(x, k).apply("Softplus"), 1 / k),
    "softsign": lambda x: x.apply("Softsign"),
    "swish": lambda x, alpha: x * _scaled(x, alpha).apply("Sigmoid"),
    "tanh": lambda x: x.apply("Tanh"),
    "thresholded_relu": lambda x, alpha: x.apply("ThresholdedRelu", alpha=alpha),
}


def activate(x: Value, activation: FusedActivation | None) -> Value:
    if activation is None or activation.activation is OperatorType.INVALID:
        return x
    formula = _FORMULAS[activation.activation.name.removeprefix("ACTIVATION_").lower()]
    count = len(inspect.signature(formula).parameters) - 1
    return formula(x, *map(float, (activation.param_1, activation.param_2)[:count]))


def _unfused(formula: Callable[..., Value]) -> Writer:
    """Return the writer of an activation that is an operator of its own."""

    def write(result: Result, input: Value, **parameters: float) -> Value:
        return formula(input.astype(result.dtype), *map(float, parameters.values()))

    return write


WRITERS.update({f"activation_{name}": _unfused(formula) for name, formula in _FORMULAS.items()})


@writer
def activation_gelu(result: Result, input: Value, approximate: bool) -> Value:
    return input.astype(result.dtype).apply("Gelu", approximate="tanh" if approximate else "none")


@writer
def activation_parameterized_relu(result: Result, input: Value, slope: Value) -> Value:
    return input.astype(result.dtype).apply("PRelu", per_channel(slope, result))


@writer
def activation_hard_max(result: Result, input: Value, axis: int) -> Value:
    return input.apply("Hardmax", axis=axis)


@writer
def activation_soft_max(result: Result, input: Value, axis: int) -> Value:
    return input.apply("Softmax", axis=axis)


@writer
def activation_log_soft_max(result: Result, input: Value, axis: int) -> Value:
    return input.apply("LogSoftmax", axis=axis)
