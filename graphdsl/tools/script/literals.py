"""Writes values as Python literals.

Every string from a graph passes through `quoted`, so that no name can inject code.
"""

import dataclasses
import math
from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np

from graphdsl.ir.index import Symbolic
from graphdsl.ir.tensor import Array, DType, is_float
from graphdsl.tools.script.layout import Brackets, Code, call

_LONGEST_WITH_SPACES = 60
"""Linters let a line be too long only if it has no space to break at."""


def escaped(text: str) -> str:
    """Escape text to printable ASCII, so that it cannot end a line or a comment."""
    return text.encode("unicode_escape").decode("ascii")


def quoted(text: str) -> str:
    body = escaped(text).replace('"', r"\x22")
    if len(body) > _LONGEST_WITH_SPACES:
        body = body.replace(" ", r"\x20")
    return f'"{body}"'


def formula(size: Symbolic) -> str:
    text = str(size)
    return quoted(text.replace(" ", "") if len(text) > _LONGEST_WITH_SPACES else text)


def literal(value: Any, size: Callable[[Symbolic], Code] = formula) -> Code:
    """Return the code for an attribute's value. `size` writes any symbolic size within it."""
    match value:
        case str():
            return quoted(value)
        case float() if math.isnan(value):
            return "np.nan"
        case float():
            return repr(value).replace("e+", "e").replace("inf", "np.inf")
        case Enum():
            return f"dml.{type(value).__name__}.{value.name}"
        case Symbolic():
            return size(value)
        case list() | tuple():
            return Brackets("[", [literal(item, size) for item in value], "]")
        case _ if dataclasses.is_dataclass(value):
            return call(f"dml.{type(value).__name__}", *map(literal, vars(value).values()))
    assert value is None or isinstance(value, int)
    return repr(value)


def shortest(number: float, dtype: DType) -> float:
    """Drop the digits that `dtype` does not hold: 0.10000000149 in float32 becomes 0.1.

    A number that `dtype` cannot represent exactly is returned unchanged.
    """
    with np.errstate(over="ignore"):
        narrow = dtype.type(number)
        short = float(str(narrow))
        is_same = float(narrow) == number and dtype.type(short) == narrow
    # Half's largest number prints as 65500, and whole numbers read better in full.
    return short if is_same and not (number.is_integer() and abs(number) < 1e7) else number


def elements(array: Array) -> Any:
    """Like `array.tolist()`, without the digits that the array's type does not hold."""
    if array.ndim:
        return [elements(np.asarray(row)) for row in array]
    return shortest(array.item(), array.dtype) if is_float(array.dtype) else array.item()
