"""Element-wise functions of real numbers. Those that need floats give float32 for integers."""

import functools
import numbers
import typing
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, overload

import numpy as np

from graphdsl.errors import ArgumentTypeError
from graphdsl.graph.arguments import as_choice, as_size
from graphdsl.ir import index
from graphdsl.ir.index import Index, Symbolic
from graphdsl.ir.scalar import Scalar, call, cast, select
from graphdsl.ir.tensor import Tensor, is_float
from graphdsl.ops.core.expression import Expression
from graphdsl.ops.core.lowering import map_elements
from graphdsl.ops.core.operator import operator, users_line
from graphdsl.ops.core.promotion import common_type, float_type

F = TypeVar("F", bound=Callable[..., Any])


class _Extreme(Protocol):
    @overload
    def __call__(self, a: Index, b: Index) -> Index: ...
    @overload
    def __call__(self, a: Any, b: Any, *, name: str | None = None) -> Expression: ...


def _also_of_sizes(
    declare: Callable[..., Expression], choose: Callable[[Index, Index], Index]
) -> _Extreme:
    """Wrap an operator so that two sizes give a size, by `choose`, and not an expression."""

    @functools.wraps(declare)
    def extreme(*operands: Any, **keywords: Any) -> Any:
        are_sizes = [isinstance(x, Symbolic | numbers.Integral) for x in operands]
        if are_sizes == [True, True] and not keywords:
            return choose(*(as_size(x, "a size") for x in operands))
        return declare(*operands, **keywords)

    return extreme


def _refusing_axes(declare: F, elementwise: str) -> F:
    """Wrap an operator to refuse `(x, 1)`, in which NumPy and PyTorch read the 1 as an axis.

    `elementwise` is the call to suggest, with `{}` for the number.
    """

    @functools.wraps(declare)
    def checked(*operands: Any, **keywords: Any) -> Any:
        match operands:
            case (Expression(ndim=rank), axis, *_) if _could_be_axes(axis, rank):
                kind = declare.__name__
                operand = np.array(axis, float).tolist() if kind == "mean" else axis
                raise ArgumentTypeError(
                    f"{kind} ({users_line()}): {axis} could be an axis or a number. Write "
                    f"dml.reduce_{kind}(x, {axis}) to reduce along that axis, or "
                    f"dml.{elementwise.format(operand)} for the {kind} of each element and {axis}."
                )
        return declare(*operands, **keywords)

    return typing.cast(F, checked)


def _could_be_axes(value: Any, rank: int) -> bool:
    listed = value if isinstance(value, tuple | list) else [value]
    are_integers = all(type(x) is int or isinstance(x, np.integer) for x in listed)
    are_axes = are_integers and all(-rank <= x < rank for x in listed)
    return are_axes and 0 < len({x % rank for x in listed}) == len(listed)


def _of_floats(function: str, *operands: Tensor) -> Tensor:
    return map_elements(lambda *values: call(function, *values), *operands, promote=float_type)


@operator
def identity(input: Tensor) -> Tensor:
    """The same values."""
    return map_elements(lambda x: x, input, promote=common_type)


@operator
def exp(input: Tensor) -> Tensor:
    """`e ** input`."""
    return _of_floats("exp", input)


@operator
def expm1(input: Tensor) -> Tensor:
    """`exp(input) - 1`, accurate near 0."""
    return _of_floats("expm1", input)


@operator
def log(input: Tensor) -> Tensor:
    """The natural logarithm."""
    return _of_floats("log", input)


@operator
def log1p(input: Tensor) -> Tensor:
    """`log(1 + input)`, accurate near 0."""
    return _of_floats("log1p", input)


@operator
def sqrt(input: Tensor) -> Tensor:
    """The square root."""
    return _of_floats("sqrt", input)


@operator
def sin(input: Tensor) -> Tensor:
    """The sine of an angle in radians."""
    return _of_floats("sin", input)


@operator
def cos(input: Tensor) -> Tensor:
    """The cosine of an angle in radians."""
    return _of_floats("cos", input)


@operator
def tan(input: Tensor) -> Tensor:
    """The tangent of an angle in radians."""
    return _of_floats("tan", input)


@operator
def asin(input: Tensor) -> Tensor:
    """The inverse sine, in -pi/2..pi/2."""
    return _of_floats("asin", input)


@operator
def acos(input: Tensor) -> Tensor:
    """The inverse cosine, in 0..pi."""
    return _of_floats("acos", input)


@operator
def atan(input: Tensor) -> Tensor:
    """The inverse tangent, in -pi/2..pi/2."""
    return _of_floats("atan", input)


@operator
def sinh(input: Tensor) -> Tensor:
    """The hyperbolic sine."""
    return _of_floats("sinh", input)


@operator
def cosh(input: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    return _of_floats("cosh", input)


@operator
def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _of_floats("tanh", input)


@operator
def asinh(input: Tensor) -> Tensor:
    """The inverse hyperbolic sine."""
    return _of_floats("asinh", input)


@operator
def acosh(input: Tensor) -> Tensor:
    """The inverse hyperbolic cosine."""
    return _of_floats("acosh", input)


@operator
def atanh(input: Tensor) -> Tensor:
    """The inverse hyperbolic tangent."""
    return _of_floats("atanh", input)


@operator
def erf(input: Tensor) -> Tensor:
    """Gauss's error function."""
    return _of_floats("erf", input)


@operator
def atan_yx(a: Tensor, b: Tensor) -> Tensor:
    """The angle of the point with `y = a` and `x = b`, in -pi..pi: also called `atan2`."""
    return _of_floats("atan2", a, b)


@operator
def recip(input: Tensor) -> Tensor:
    """`1 / input`. Also called `reciprocal`."""
    return map_elements(lambda x: 1 / x, input, promote=float_type)


@operator
def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1, as the input is below, at or above 0. NaN stays NaN."""

    def direction(x: Scalar) -> Scalar:
        step = cast(x > 0, x.dtype) - cast(x < 0, x.dtype)
        return select(call("equal", x, x), step, x) if is_float(x.dtype) else step

    return map_elements(direction, input)


@operator
def floor(input: Tensor) -> Tensor:
    """The nearest whole number that is not larger, in the input's type."""
    return map_elements(lambda x: call("floor", x) if is_float(x.dtype) else x, input)


@operator
def ceil(input: Tensor) -> Tensor:
    """The nearest whole number that is not smaller, in the input's type."""
    return map_elements(lambda x: call("ceil", x) if is_float(x.dtype) else x, input)


def _halves_away_from_zero(x: Scalar) -> Scalar:
    # Adding a half first would round the float just below 0.5 up.
    whole = call("trunc", x)
    return select(abs(x - whole) >= 0.5, select(x < 0, whole - 1, whole + 1), whole)


@operator
def round(input: Tensor, rounding_mode: str = "halves_to_nearest_even") -> Tensor:
    """A whole number, in the input's type.

    The modes are `"halves_to_nearest_even"`, `"halves_away_from_zero"`, and `"toward_zero"`, which
    drops the fraction.
    """
    modes: dict[str, Callable[[Scalar], Scalar]] = {
        "halves_to_nearest_even": lambda x: call("rint", x),
        "halves_away_from_zero": _halves_away_from_zero,
        "toward_zero": lambda x: call("trunc", x),
    }
    rounded = modes[as_choice(rounding_mode, modes, "rounding_mode")]
    return map_elements(lambda x: rounded(x) if is_float(x.dtype) else x, input)


@operator
def max(a: Tensor, b: Tensor) -> Tensor:
    """The larger of each pair, or NaN if either is. Two sizes give the larger size.

    `max(x, 1)` is refused if `x` has such an axis. Write `reduce_max(x, 1)` to reduce along it, or
    `maximum(x, 1)`, which is this function without that check.
    """
    return map_elements(lambda x, y: call("maximum", x, y), a, b, promote=common_type)


@operator
def min(a: Tensor, b: Tensor) -> Tensor:
    """The smaller of each pair, or NaN if either is. Two sizes give the smaller size.

    `min(x, 1)` is refused if `x` has such an axis. Write `reduce_min(x, 1)` to reduce along it, or
    `minimum(x, 1)`, which is this function without that check.
    """
    return map_elements(lambda x, y: call("minimum", x, y), a, b, promote=common_type)


@operator
def mean(a: Tensor, b: Tensor) -> Tensor:
    """`(a + b) / 2`.

    `mean(x, 1)` is refused if `x` has such an axis. Write `reduce_mean(x, 1)` to reduce along it,
    or `mean(x, 1.0)` for the number.
    """
    return map_elements(lambda x, y: (x + y) * 0.5, a, b, promote=float_type)


@operator
def difference_square(a: Tensor, b: Tensor) -> Tensor:
    """`(a - b) ** 2`."""
    return map_elements(lambda x, y: (x - y) * (x - y), a, b)


@operator
def clip(input: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    """The input, raised to `min` and then lowered to `max`. Either may be left out."""
    bounds = {function: x for function, x in (("maximum", min), ("minimum", max)) if x}

    def clipped(x: Scalar, *limits: Scalar) -> Scalar:
        for function, limit in zip(bounds, limits, strict=True):
            x = call(function, x, limit)
        return x

    return map_elements(clipped, input, *bounds.values(), promote=common_type)


@operator
def threshold(input: Tensor, min: Tensor) -> Tensor:
    """The input, raised to `min` where it is lower."""
    return map_elements(lambda x, y: call("maximum", x, y), input, min, promote=common_type)


# The plain words for what DirectMLX abbreviates.
atan2, reciprocal = atan_yx, recip
maximum, minimum = _also_of_sizes(max, index.maximum), _also_of_sizes(min, index.minimum)
max = _refusing_axes(maximum, "maximum(x, {})")
min = _refusing_axes(minimum, "minimum(x, {})")
mean = _refusing_axes(mean, "mean(x, {})")
