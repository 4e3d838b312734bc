"""Writes the statement that declares one operator."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from graphdsl.graph.attributes import from_json, to_json
from graphdsl.graph.operator_graph import OperatorGraph
from graphdsl.graph.records import Declaration, Operator
from graphdsl.ir.index import Symbolic
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import FLOAT32, FLOAT64, Tensor, is_float
from graphdsl.ops.core.promotion import VIEWS
from graphdsl.ops.core.recording import Invocation, record
from graphdsl.ops.library import OPERATORS
from graphdsl.tools.script.body import Body
from graphdsl.tools.script.layout import Brackets, Code, call, prefixed
from graphdsl.tools.script.literals import escaped, literal, quoted, shortest
from graphdsl.tools.script.names import is_automatic
from graphdsl.tools.script.operands import write_operands

_INFIX = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "true_divide": "/",
    "floor_divide": "//",
    "modulus_floor": "%",
    "matmul": "@",
}
_COMPARISONS = {
    "less_than": "<",
    "less_than_or_equal": "<=",
    "greater_than": ">",
    "greater_than_or_equal": ">=",
}
_PAIRWISE = ("max", "min", "mean")
"""These refuse an integer in second place that could be an axis, but take it by keyword."""
_METHODS = {"reshape": "reshape", "transpose": "transpose", "cast": "astype"}
_NEUTRAL = {"strides": 1, "dilations": 1, "start_padding": 0, "end_padding": 0, "output_padding": 0}
"""The value on each axis that these attributes default to, and that need not be written."""
_COEFFICIENTS = ("epsilon", "alpha", "beta", "gamma")
"""Attributes that may be shortened to the tensors' precision, as no shape depends on them."""
_NUMBER = re.compile(r"-?[\d.]+(e-?\d+)?")


def write_operator(operator: Operator, declaration: Declaration, body: Body) -> None:
    body.enter(operator.scope)
    parameters = inspect.signature(OPERATORS[operator.kind]).parameters
    operands = write_operands(declaration, body)
    attributes = _needed_attributes(operator, declaration, parameters)
    name = body.local_name(operator)
    if operator.kind == "size_from":
        named = [] if is_automatic(operator.name) else [f"name={quoted(name)}"]
        body.assign_size(declaration, call("dml.size_from", operands["input"], *named))
        return
    variable = body.new_variable(name)
    code: Code
    if operator.kind == "subscript":
        code = _subscript(operands["input"], attributes["key"], variable, body)
    else:
        arguments = operands | {key: literal(x, body.size) for key, x in attributes.items()}
        if not is_automatic(operator.name):
            arguments["name"] = quoted(name)
        code = _function_call(operator.kind, parameters, arguments, attributes)
        short = _shorthand(operator.kind, declaration, arguments)
        if short and body.fits(f"{variable} = {short}"):
            code = short
    result = next(iter(declaration.results.values()), None)
    is_spelled_out = result and attributes.get("shape") == list(result.shape)
    body.add(prefixed(f"{variable} = ", code), "" if is_spelled_out else _comment(declaration))
    for tensor, path in zip(
        declaration.results.values(), _result_accessors(declaration), strict=True
    ):
        body.values[tensor] = variable + path
    body.define_sizes(declaration)
    viewed = declaration.operands if operator.kind in VIEWS else []
    if any(x in body.stored or x in body.views for x in viewed):
        body.views.update(declaration.results.values())


def _needed_attributes(
    operator: Operator, declaration: Declaration, parameters: Mapping[str, inspect.Parameter]
) -> dict[str, Any]:
    """Return the attributes that differ from the operator's defaults."""
    tensors = [*declaration.operands, *declaration.results.values()]
    is_single = all(x.dtype != FLOAT64 for x in tensors)
    needed = {}
    for key, recorded in operator.attributes.items():
        value, default = from_json(recorded), parameters[key].default
        if key in _COEFFICIENTS and isinstance(value, float) and is_single:
            recorded = to_json(value := shortest(value, FLOAT32))
        is_default = default is not inspect.Parameter.empty and to_json(default) == recorded
        is_neutral = default == () and key in _NEUTRAL and set(value or ()) <= {_NEUTRAL[key]}
        if not is_default and not is_neutral:
            needed[key] = value
    return needed


def _function_call(
    kind: str,
    parameters: Mapping[str, inspect.Parameter],
    arguments: Mapping[str, Code],
    attributes: Mapping[str, Any],
) -> Code:
    """Return the call `dml.<kind>(...)`.

    Tensors are passed by position and attributes by keyword, unless one is the first parameter.
    """
    written: list[Code] = []
    by_position = True
    for place, key in enumerate(parameters):
        code = "builder" if key == "builder" else arguments.get(key)
        is_like_axis = kind in _PAIRWISE and key == "b" and str(code).lstrip("-").isdigit()
        if code is None or key == "name" or (key in attributes and place) or is_like_axis:
            by_position = False
        if key == "operands" and isinstance(code, Brackets):
            written += code.items  # einsum records a list, but takes them loose as NumPy does.
        elif code is not None:
            written.append(code if by_position else prefixed(f"{key}=", code))
    return call(f"dml.{kind}", *written)


def _shorthand(kind: str, declaration: Declaration, arguments: Mapping[str, Code]) -> Code | None:
    """Return an equivalent such as `a + b` or `x.reshape(2, 3)`, or None if there is none."""
    operands = declaration.operands
    if "name" in arguments or len(arguments) > 2 or not operands:
        return None
    first, *others = arguments.values()
    leading = next(iter(declaration.arguments.values()))
    if isinstance(leading, list) or not isinstance(leading.value, Tensor):
        return None
    is_variable = bool(re.fullmatch(r"(?!np\.)[a-z][\w.]*", str(first)))
    if kind == "divide" and all(is_float(x.dtype) for x in operands):
        kind = "true_divide"
    if kind in _INFIX:
        return f"{first} {_INFIX[kind]} {others[0]}"
    if not is_variable:
        return None
    if kind in _COMPARISONS:
        return f"{first} {_COMPARISONS[kind]} {others[0]}"
    if kind == "pow" and _NUMBER.fullmatch(str(others[0])):
        return f"{first}**{others[0]}"
    if kind in _METHODS:
        items = others[0].items if others and isinstance(others[0], Brackets) else None
        return call(f"{first}.{_METHODS[kind]}", *(items or others))
    return f"-{first}" if kind == "negate" else None


def _subscript(input: Code, key: list[Any], variable: str, body: Body) -> Code:
    def bound(value: Any) -> str:
        # Formatters put spaces into a slice unless its bounds are names or numbers.
        return body.named_size(value) if isinstance(value, Symbolic) else str(literal(value))

    def item(value: Any) -> str:
        if not isinstance(value, slice):
            return "..." if value is ... else bound(value)
        parts = ["" if x is None else bound(x) for x in (value.start, value.stop, value.step)]
        return ":".join(parts if parts[2] else parts[:2])

    if not isinstance(input, str):
        input = body.assign("whole", input)
    items = [item(x) for x in key] or ["..."]
    if len(items) == 1 and body.fits(f"{variable} = {input}[{items[0]}]"):
        return f"{input}[{items[0]}]"
    # Formatters ignore the trailing comma of a single index, so a second one is added.
    return Brackets(f"{input}[", items if len(items) > 1 else [*items, "..."], "]")


def _comment(declaration: Declaration) -> str:
    """Return the result's type and shape, as far as they differ from the first operand's."""
    results = list(declaration.results.values())
    if not results:
        return ""
    result, like = results[0], next(iter(declaration.operands), None)
    dtype = "" if result.dtype == (like.dtype if like else FLOAT32) else result.dtype.name
    is_same = like is not None and like.shape == result.shape and not dtype
    return "" if is_same else escaped(f"{dtype}{describe(result.shape)}")


def _result_accessors(declaration: Declaration) -> list[str]:
    """Return what follows the variable to reach each result: "", "[0]" or ".values", say."""
    operator = declaration.subject
    assert isinstance(operator, Operator)
    if inspect.signature(inspect.unwrap(OPERATORS[operator.kind])).return_annotation is Tensor:
        return [""]
    # The record does not say which fields were filled, so the operator is asked again.
    attributes = {key: from_json(x) for key, x in operator.attributes.items()}
    graph = OperatorGraph()
    graph.add(Declaration(operator, {str(i): x for i, x in enumerate(declaration.operands)}))
    again = Invocation(operator.kind, operator.name, "", declaration.arguments, attributes)
    result, _ = record(graph, again)
    if isinstance(result, list):
        return [f"[{place}]" for place in range(len(result))]
    return [f".{field}" for field, tensor in result._asdict().items() if tensor]
