"""Element-wise arithmetic, comparisons and casts, with NumPy's broadcasting."""

from typing import Any

from graphdsl.errors import ArgumentTypeError
from graphdsl.graph.arguments import as_dtype, as_number
from graphdsl.graph.descriptions import FusedActivation
from graphdsl.ir import scalar
from graphdsl.ir.scalar import Scalar, call, constant, select
from graphdsl.ir.tensor import BOOL, Tensor, is_float
from graphdsl.ops.core.formulas import activate
from graphdsl.ops.core.lowering import (
    broadcast,
    expect_float,
    expect_rank,
    map_elements,
    map_over,
    per_channel,
    read,
)
from graphdsl.ops.core.operator import operator
from graphdsl.ops.core.promotion import common_type, float_type


@operator
def add(a: Tensor, b: Tensor, fused_activation: FusedActivation | None = None) -> Tensor:
    """`a + b`."""
    return map_elements(lambda x, y: activate(x + y, fused_activation), a, b)


@operator
def subtract(a: Tensor, b: Tensor) -> Tensor:
    """`a - b`."""
    return map_elements(lambda x, y: x - y, a, b)


@operator
def multiply(a: Tensor, b: Tensor) -> Tensor:
    """`a * b`."""
    return map_elements(lambda x, y: x * y, a, b)


@operator
def divide(a: Tensor, b: Tensor) -> Tensor:
    """Division in the operands' type: integers truncate, and give 0 for a divisor of 0."""
    return map_elements(lambda x, y: x / y, a, b)


@operator
def true_divide(a: Tensor, b: Tensor) -> Tensor:
    """`a / b`, which is float32 for integers."""
    return map_elements(lambda x, y: x / y, a, b, promote=float_type)


@operator
def modulus_truncate(a: Tensor, b: Tensor) -> Tensor:
    """The remainder with the sign of `a`, as in C: -7 and 2 give -1."""
    return map_elements(lambda x, y: call("remainder", x, y), a, b)


@operator
def modulus_floor(a: Tensor, b: Tensor) -> Tensor:
    """`a % b`: the remainder of `a // b`, with the sign of `b` as in Python. -7 and 2 give 1."""
    return map_elements(lambda x, y: _floored_division(x, y)[1], a, b)


@operator
def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """`a // b`: the quotient, rounded down. Integers give 0 for a divisor of 0."""
    return map_elements(lambda x, y: _floored_division(x, y)[0], a, b)


@operator
def pow(input: Tensor, exponent: Tensor) -> Tensor:
    """`input ** exponent`. A negative power of an integer truncates."""

    def power(x: Scalar, n: Scalar) -> Scalar:
        return call("pow", x, n) if is_float(x.dtype) else _integer_power(x, n)

    return map_elements(power, input, exponent)


@operator
def negate(input: Tensor) -> Tensor:
    """`-input`."""
    return map_elements(lambda x: -x, input)


@operator
def abs(input: Tensor) -> Tensor:
    """The magnitude."""
    return map_elements(lambda x: call("abs", x), input)


@operator
def equals(a: Tensor, b: Tensor) -> Tensor:
    """`a == b`."""
    return map_elements(lambda x, y: call("equal", x, y), a, b, result=BOOL)


@operator
def not_equals(a: Tensor, b: Tensor) -> Tensor:
    """`a != b`."""
    return map_elements(lambda x, y: call("xor", call("equal", x, y), True), a, b, result=BOOL)


@operator
def less_than(a: Tensor, b: Tensor) -> Tensor:
    """`a < b`."""
    return map_elements(lambda x, y: x < y, a, b, result=BOOL)


@operator
def less_than_or_equal(a: Tensor, b: Tensor) -> Tensor:
    """`a <= b`."""
    return map_elements(lambda x, y: x <= y, a, b, result=BOOL)


@operator
def greater_than(a: Tensor, b: Tensor) -> Tensor:
    """`a > b`."""
    return map_elements(lambda x, y: x > y, a, b, result=BOOL)


@operator
def greater_than_or_equal(a: Tensor, b: Tensor) -> Tensor:
    """`a >= b`."""
    return map_elements(lambda x, y: x >= y, a, b, result=BOOL)


@operator
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a` where `condition` holds, and `b` elsewhere."""
    if is_float(condition.dtype):
        raise ArgumentTypeError(f"the condition is {condition.dtype}; compare it with something")
    dtype = common_type(a.dtype, b.dtype)
    return map_over(
        broadcast(condition.shape, a.shape, b.shape),
        dtype,
        lambda at: select(read(condition, at, BOOL), read(a, at, dtype), read(b, at, dtype)),
    )


@operator
def cast(input: Tensor, dtype: Any) -> Tensor:
    """Another element type. Floats truncate and saturate on the way to integers; NaN gives 0."""
    target = as_dtype(dtype)
    return map_over(input.shape, target, lambda at: scalar.cast(read(input, at), target))


@operator
def value_scale_2d(input: Tensor, scale: float, bias: Tensor) -> Tensor:
    """`input * scale + bias`, with one bias for each channel."""
    expect_float(input)
    expect_rank(input, 2)
    factor = as_number(scale, "scale")
    if bias.shape == (0,):
        return map_elements(lambda x: x * factor, input)
    shift = per_channel(bias, input.shape, "bias")
    return map_elements(lambda x, b: x * factor + b, input, shift, promote=lambda *_: input.dtype)


def _floored_division(x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
    """Python's `divmod`."""
    rest, quotient = call("remainder", x, y), x / y
    rounded_up = select(y < 0, rest > 0, rest < 0)
    if is_float(x.dtype):
        # `x / y` may round up to a whole number that the true quotient falls short of.
        whole = select(call("equal", x, rest), 0 * quotient, call("rint", (x - rest) / y))
        quotient = select(call("equal", y, 0), quotient, whole)
        rest = select(call("equal", rest, 0), 0 / y, rest)  # A zero too takes the sign of `y`.
    return select(rounded_up, quotient - 1, quotient), select(rounded_up, rest + y, rest)


def _integer_power(base: Scalar, exponent: Scalar) -> Scalar:
    """Square and multiply. Past an exponent of 63 only -1, 0 and 1 fit, and only parity matters."""
    huge = call("xor", call("equal", exponent / 64, 0), True)
    steps = select(huge, 62 + call("and", exponent, 1), call("abs", exponent))
    base = select(exponent < 0, 1 / base, base)
    result: Scalar = constant(1, base.dtype)
    for bit in range(6):
        result = select(call("and", steps, 1 << bit) > 0, result * base, result)
        base = base * base
    return result
