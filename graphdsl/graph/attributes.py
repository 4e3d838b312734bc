"""Converts an operator's attributes to JSON values, as records and saved models hold them.

What JSON lacks becomes a dict with one key: `PaddingMode.EDGE` is `{"PaddingMode": "EDGE"}`, and
the size `2*N` is `{"size": "2*N"}`.
"""

import dataclasses
import math
import numbers
from enum import Enum
from types import EllipsisType
from typing import Any

import numpy as np

from graphdsl.graph import enums
from graphdsl.graph.arguments import ExpressionBase, as_dtype, as_list, as_size, is_pytorch_type
from graphdsl.graph.descriptions import FusedActivation, Size2D
from graphdsl.graph.size_text import parse_size
from graphdsl.ir.index import Symbolic
from graphdsl.ir.tensor import is_bfloat16

_VALUE_CLASSES = {"FusedActivation": FusedActivation, "Size2D": Size2D}
_ENUMS = {x.__name__: x for x in vars(enums).values() if isinstance(x, type(Enum))}


def to_json(value: Any) -> Any:
    match value:
        case None | bool() | str():
            return value
        case np.bool_() | np.ndarray(ndim=0):
            return to_json(value.item())
        case numbers.Integral():
            return int(value)
        case numbers.Real():
            return float(value) if math.isfinite(value) else {"float": str(float(value))}
        case np.generic() if is_bfloat16(value.dtype):
            return to_json(value.item())
        case Enum():
            return {type(value).__name__: value.name}
        case Symbolic():
            return {"size": str(value)}
        case ExpressionBase():  # The operator has taken it as a size.
            return to_json(as_size(value, "an argument"))
        case slice():
            return {"slice": to_json([value.start, value.stop, value.step])}
        case EllipsisType():
            return {"ellipsis": None}
        case np.dtype() | type():
            return np.dtype(value).name
        case _ if is_pytorch_type(value):
            return as_dtype(value).name
        case _ if dataclasses.is_dataclass(value):
            return {type(value).__name__: to_json(list(vars(value).values()))}
    return [to_json(item) for item in as_list(value, "an argument")]


def from_json(value: Any) -> Any:
    match value:
        case list():
            return [from_json(item) for item in value]
        case {"float": text}:
            return float(text)
        case {"size": text}:
            return parse_size(text)
        case {"slice": bounds}:
            return slice(*from_json(bounds))
        case {"ellipsis": None}:
            return ...
        case dict():
            ((kind, content),) = value.items()
            if kind in _VALUE_CLASSES:
                return _VALUE_CLASSES[kind](*from_json(content))
            return _ENUMS[kind][content]
    return value
