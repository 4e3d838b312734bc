"""The table of NumPy's functions, and what is done for every call of one.

An implementation has NumPy's parameters in NumPy's order, less those that it cannot honour. One
that is annotated `Expression` or `Sequence[Expression]` is an operand, for which an array or a
number becomes a constant. One that is annotated `None` only holds a place, as `out` does. One
that is called `like` is given an expression of the graph.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from graphdsl.errors import ArgumentTypeError, GraphDSLError
from graphdsl.graph.arguments import as_bool, as_list
from graphdsl.numpy_api.operands import as_array_operand
from graphdsl.ops.core.expression import Expression, expect_own, scope_of
from graphdsl.ops.core.operator import users_line
from graphdsl.ops.core.outputs import expect_not_outputs
from graphdsl.ops.core.registry import OPERATORS

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""Each implementation, by its name under `numpy`, such as "linalg.norm" or "add.reduce"."""

_NO_EFFECT: dict[str, tuple[Any, ...]] = {
    "casting": ("same_kind", "unsafe"),
    "copy": (True, False),
    "order": ("C", "K", "A"),
    "reflect_type": ("even",),
    "subok": (True, False),
    "where": (True,),
}
"""Beside None, the values of these keywords that ask for nothing that is not done anyway."""

_PYTORCH_KEYWORDS = {"dim": "axis", "keepdim": "keepdims"}

_signature = functools.cache(inspect.signature)


def implements(*names: str) -> Callable[[F], F]:
    """Enter a function in the table under each of these names."""

    def enter(function: F) -> F:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return enter


def call_function(
    function: Callable[..., Any], like: Expression, arguments: Any, keywords: Mapping[str, Any]
) -> Any:
    """Answer `__array_function__`."""
    name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    return call(name, like, arguments, keywords)


def call(name: str, like: Expression, arguments: Any, keywords: Mapping[str, Any]) -> Any:
    """Call NumPy's function of this name. `like` is any expression of the graph to add to."""
    with reporting(f"np.{name}"):
        if name not in FUNCTIONS:
            refuse_function(name)
        signature = _signature(FUNCTIONS[name])
        keywords = honoured(keywords, signature.parameters)
        if "like" in signature.parameters:
            keywords["like"] = like
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise ArgumentTypeError(str(error)) from None
        expect_own(bound.arguments, scope_of(like))
        _convert(bound, like)
        return FUNCTIONS[name](*bound.args, **bound.kwargs)


@contextlib.contextmanager
def reporting(name: str) -> Iterator[None]:
    """Start errors with `name` and the user's line, in place of the operator that raised them."""
    try:
        yield
    except GraphDSLError as error:
        location = f"({users_line()}): "
        raise type(error)(f"{name} {location}{str(error).split(location, 1)[-1]}") from None


def refuse_function(name: str) -> NoReturn:
    advice = f"use dml.{name}" if name in OPERATORS else "docs/numpy.md lists those that are"
    raise ArgumentTypeError(f"this function is not supported on expressions; {advice}")


def honoured(keywords: Mapping[str, Any], parameters: Container[str]) -> dict[str, Any]:
    """Return the keywords that are among `parameters`. Raise if any other would have an effect."""
    for key, value in keywords.items():
        is_idle = isinstance(value, str | bool) and value in _NO_EFFECT.get(key, ())
        if key not in parameters and value is not None and not is_idle:
            _refuse_argument(key)
    return {key: value for key, value in keywords.items() if key in parameters}


def _refuse_argument(key: str) -> NoReturn:
    message = f"the argument {key}= is not supported on expressions"
    if key == "out":
        message += ", which are never written to. Use the result, as in `a = a + x` for `a += x`."
    elif key in _PYTORCH_KEYWORDS:
        message += f"; NumPy calls it {_PYTORCH_KEYWORDS[key]}="
    raise ArgumentTypeError(message)


def _convert(bound: inspect.BoundArguments, like: Expression) -> None:
    """Check and convert each argument as its parameter's annotation says."""
    operands: dict[str, list[Any]] = {}
    lists = set()
    for key, value in bound.arguments.items():
        parameter = bound.signature.parameters[key]
        if parameter.annotation is None and value is not None:
            _refuse_argument(key)
        elif parameter.annotation is bool:
            bound.arguments[key] = as_bool(value, key)
        elif parameter.annotation == Sequence[Expression] or (
            parameter.annotation is Expression and parameter.kind is parameter.VAR_POSITIONAL
        ):
            expect_not_outputs(value)
            operands[key] = list(value) if isinstance(value, Expression) else as_list(value, key)
            lists.add(key)
        elif parameter.annotation is Expression or (
            parameter.annotation == Expression | None and value is not None
        ):
            operands[key] = [value]
    given = [x for values in operands.values() for x in values if isinstance(x, Expression)]
    for key, values in operands.items():
        converted = [as_array_operand(value, given or [like]) for value in values]
        bound.arguments[key] = converted if key in lists else converted[0]
