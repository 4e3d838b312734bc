"""What the functions of `graphdsl.functional` share: their decorator, and PyTorch's conventions."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

from graphdsl.builder import builder_of
from graphdsl.errors import ArgumentTypeError, GraphDSLError, ShapeError, UnsupportedError
from graphdsl.graph.arguments import as_array, as_bool, as_size, is_list
from graphdsl.graph.records import Requirement
from graphdsl.ir.index import Index, expand, high
from graphdsl.ir.shapes import describe, unproven
from graphdsl.ir.tensor import FLOAT64, INT64, is_float
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression, expect_own, scope_of, tensor_of
from graphdsl.ops.core.operator import is_stored_double, users_line
from graphdsl.ops.core.outputs import expect_not_outputs
from graphdsl.ops.core.promotion import float_beside

P = ParamSpec("P")
R = TypeVar("R")

Sizes = Index | Sequence[Index]
"""One size for every axis, or one for each."""

_requirements: ContextVar[list[Requirement]] = ContextVar("requirements")
"""What the function that is being called has asked of symbolic sizes so far."""


def layer(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function public, with the checks that all of them need.

    Parameters annotated `Expression` take arrays too, flags must be bools, and `inplace=True` is
    refused. An error gains the function's name and the user's line.
    """
    signature = inspect.signature(function)
    name = f"functional.{function.__name__}"

    @functools.wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> R:
        line = f" ({users_line()})"
        requirements: list[Requirement] = []
        token = _requirements.set(requirements)
        try:
            bound = _bind(signature, arguments, keywords)
            result = function(*bound.args, **bound.kwargs)
        except GraphDSLError as error:
            raise type(error)(f"{name}{line}: {str(error).replace(line, '', 1)}") from None
        finally:
            _requirements.reset(token)
        results: Any = result if isinstance(result, tuple) else [result]
        for x, each in itertools.product(results, requirements):
            if x is not None:
                named = Requirement(each.conditions, f"{name}{line}: {each.message}")
                scope_of(x).graph.require(tensor_of(x), named)
        return result

    return checked


def each_axis(value: Any, what: str, count: int) -> list[Index]:
    """Return a size for each of `count` axes. One size, alone or in a list, serves them all."""
    if isinstance(value, str):  # It would be taken for a symbol.
        raise ArgumentTypeError(f"{what} must be a size or a list of them, not {value!r}")
    given = list(value) if is_list(value) else [value]
    if len(given) not in (1, count):
        raise ShapeError(f"{what} {describe(given)} must be one size, or have {count}")
    return [as_size(size, what) for size in given] * (count // len(given))


def expect_rank(tensor: Expression, what: str, *ranks: int) -> None:
    if tensor.ndim not in ranks:
        counts = " or ".join(map(str, ranks))
        raise ShapeError(f"the {what} {describe(tensor.shape)} must have {counts} axes")


def with_batch(
    input: Expression, axes: int, apply: Callable[[Expression], Expression]
) -> Expression:
    """Apply a function of `[N, C, *picture]` to that, or to `[C, *picture]` as a batch of one."""
    expect_rank(input, "input", axes + 1, axes + 2)
    return apply(input) if input.ndim == axes + 2 else apply(input[None])[0]


def require(message: str, *conditions: Index) -> None:
    """Require each condition to be zero or more: at once, or in any run that needs the result."""
    unsettled = unproven(map(expand, conditions))
    if any(high(condition) < 0 for condition in unsettled):
        raise ShapeError(message)
    if unsettled:
        _requirements.get().append(Requirement(unsettled, message))


def expect_shape(tensor: Expression, what: str, shape: Sequence[Index]) -> None:
    message = f"the {what} {describe(tensor.shape)} must be {describe(shape)}"
    pairs = zip((tensor.ndim, *tensor.shape), (len(shape), *shape), strict=False)
    require(message, *(x for a, b in pairs for x in (a - b, b - a)))


def arange(beside: Expression, *shape: Index, step: Index = 1, dtype: Any = INT64) -> Expression:
    """Return 0, `step`, `2 * step` and so on in this shape, on the builder of `beside`."""
    return dml.fill_value_sequence(builder_of(beside), shape, dtype, 0, step)


def _bind(signature: inspect.Signature, arguments: Any, keywords: Any) -> inspect.BoundArguments:
    """Match arguments with parameters, and make an expression of each that is a tensor."""
    try:
        bound = signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise ArgumentTypeError(str(error)) from None
    for key, value in bound.arguments.items():
        if _is_given_as(bool, signature.parameters[key], value):
            bound.arguments[key] = as_bool(value, key)
    if bound.arguments.get("inplace"):
        raise UnsupportedError("an expression never changes; drop inplace=True, and use the result")
    tensors = {
        key: value
        for key, value in bound.arguments.items()
        if _is_given_as(Expression, signature.parameters[key], value)
    }
    for value in tensors.values():
        expect_not_outputs(value)
    given = [x for x in tensors.values() if isinstance(x, Expression)]
    if not given:
        found = ", ".join(type(x).__name__ for x in tensors.values())
        raise ArgumentTypeError(f"one of the tensors must be an Expression, but got {found}")
    expect_own(bound.arguments, scope_of(given[0]))
    floats = float_beside([x.dtype for x in given if not is_stored_double(x)] or [FLOAT64])
    for key, value in tensors.items():
        if not isinstance(value, Expression):
            array = as_array(value, key)
            dtype = floats if is_float(array.dtype) else None
            bound.arguments[key] = builder_of(given[0]).constant(array, dtype)
    return bound


def _is_given_as(kind: type, parameter: inspect.Parameter, value: Any) -> bool:
    """Whether a parameter is annotated with this type, and is not an optional one left as None."""
    is_optional = parameter.annotation == kind | None
    return value is not None if is_optional else parameter.annotation is kind
