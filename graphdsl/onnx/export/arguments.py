"""Turns the plain data of an operator's record back into the arguments that it was given."""

import ast
import operator
import re
from typing import Any

from graphdsl.graph import descriptions, enums
from graphdsl.ir.index import Index, Symbol, maximum, minimum

_NAME = re.compile(r"[^\s\d()+\-*/%,][^\s()+\-*/%,]*")
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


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
        case dict():
            ((kind, content),) = value.items()
            if hasattr(enums, kind):
                return getattr(enums, kind)[content]
            return getattr(descriptions, kind)(*from_json(content))
    return value


def parse_size(text: str) -> Index:
    """The size that prints as `text`."""

    def visit(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return Symbol(value) if isinstance(value, str) else value
            case ast.UnaryOp(ast.USub(), operand):
                return -visit(operand)
            case ast.BinOp(left, sign, right):
                return _ARITHMETIC[type(sign)](visit(left), visit(right))
            case ast.Call(ast.Constant(function), operands):
                return (minimum if function == "min" else maximum)(*map(visit, operands))
        raise AssertionError(f"{text!r} is not a size")

    # Names are quoted, since a symbol may be called `in` or `None`.
    quoted = _NAME.sub(r"'\g<0>'", text)
    size: Index = visit(ast.parse(quoted, mode="eval").body)
    return size
