"""`@operator` turns a function that lowers tensors to primitives into a public operator.

The public operator takes expressions, numbers and arrays wherever the function is annotated with
`Tensor`. Its other arguments are attributes, which are saved as JSON. It gains a keyword `name`,
records each call in the graph, and adds its name and the user's line to any error.

It is exported as `graphdsl.<function's name>`, unless that name starts with an underscore.
"""

import contextlib
import functools
import inspect
import linecache
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from os import PathLike
from pathlib import Path
from types import FrameType
from typing import Any, overload

from graphdsl.errors import ArgumentTypeError, GraphDSLError
from graphdsl.graph.arguments import as_array, as_bool, as_list, as_name
from graphdsl.graph.descriptions import TensorDesc
from graphdsl.graph.operator_graph import declare_source
from graphdsl.graph.records import Declaration, Operand, Operator
from graphdsl.ir.index import Symbolic
from graphdsl.ir.tensor import FLOAT64, DType, Tensor
from graphdsl.ops.core.expression import Expression, Scope, expect_own, scope_of, tensor_of
from graphdsl.ops.core.lowering import BuilderBase
from graphdsl.ops.core.outputs import expect_not_outputs
from graphdsl.ops.core.promotion import VIEWS, float_beside, operand_type, size_type, types_beside
from graphdsl.ops.core.recording import Invocation, record
from graphdsl.ops.core.registry import OPERATORS, public

_PACKAGE = str(Path(__file__).parents[2] / "_")[:-1]
_INTERMEDIARIES = ("numpy", "einops", "contextlib")
"""Libraries whose frames come between a user's line and this package."""
_MOST_LINES = 12
_file: ContextVar[str | None] = ContextVar("file", default=None)
_SHOWN_AS = {
    Tensor: Expression,
    Tensor | None: Expression | None,
    Sequence[Tensor]: Sequence[Expression],
    list[Tensor]: list[Expression],
    BuilderBase: "GraphBuilder",
}


@overload
def operator(lower: Callable[..., Tensor]) -> Callable[..., Expression]: ...
@overload
def operator(lower: Callable[..., list[Tensor]]) -> Callable[..., list[Expression]]: ...
@overload
def operator(lower: Callable[..., tuple[Any, ...]]) -> Callable[..., Any]: ...
def operator(lower: Callable[..., Any]) -> Callable[..., Any]:
    lower.__annotations__ = inspect.get_annotations(lower, eval_str=True)
    kind, signature = lower.__name__.removeprefix("_"), inspect.signature(lower)
    assert kind not in OPERATORS, f"there are two operators called {kind}"

    @functools.wraps(lower)
    def declare(*arguments: Any, name: str | None = None, **keywords: Any) -> Any:
        call = _Call(kind, signature, name)
        try:
            return call.declare(arguments, keywords)
        except GraphDSLError as error:
            raise type(error)(f"{call}: {error}") from None

    declare.__signature__ = _public_signature(signature)  # type: ignore[attr-defined]
    OPERATORS[kind] = declare
    public(lower)
    return declare


@contextlib.contextmanager
def declared_in(file: object) -> Iterator[None]:
    """Within the block, give `file` as the location of operators, in place of the user's line."""
    token = _file.set(Path(file).name if isinstance(file, str | PathLike) else None)
    try:
        yield
    finally:
        _file.reset(token)


class _Call:
    """One call of an operator. Nothing is added to the graph unless all of it succeeds."""

    def __init__(self, kind: str, signature: inspect.Signature, name: str | None) -> None:
        self._kind, self._signature, self._name = kind, signature, name
        self._location = _file.get() or users_line()
        self._source_line = "" if _file.get() else _users_code()
        self._constants: list[Declaration] = []

    def __str__(self) -> str:
        name = "" if self._name is None else f" {self._name!r}"
        return f"{self._kind}{name} ({self._location})"

    def declare(self, arguments: Any, keywords: Any) -> Any:
        """Promote the operands, lower and record the operator, and return its expressions."""
        tensors, attributes = self._sort_arguments(arguments, keywords)
        passed = [x for values in tensors.values() for x in values]
        for value in passed:
            expect_not_outputs(value)
        given = [x for x in passed if isinstance(x, Expression)]
        builder = attributes.get("builder")
        if "builder" in attributes and not isinstance(builder, BuilderBase):
            raise ArgumentTypeError(f"the first argument must be a GraphBuilder, not {builder!r}")
        if not given and not builder:
            found = ", ".join(type(x).__name__ for x in passed)
            raise ArgumentTypeError(
                f"one operand must be an Expression, but got {found or 'none'}; an array becomes "
                "one through builder.constant"
            )
        scope: Scope = builder._scope if builder else scope_of(given[0])
        expect_own(attributes, scope)
        graph = scope.graph
        if self._name is None:
            self._name = graph.fresh_name(self._kind)
        else:
            self._name = graph.qualified(as_name(self._name))
        beside = [x.dtype for x in given if not is_stored_double(x)] or [FLOAT64]
        operands: dict[str, Operand | list[Operand]] = {}
        for parameter, values in tensors.items():
            settled = [self._operand(scope, parameter, value, beside) for value in values]
            several = self._signature.parameters[parameter].annotation == Sequence[Tensor]
            operands[parameter] = settled if several else settled[0]
        call = Invocation(
            self._kind,
            self._name,
            self._location,
            operands,
            attributes,
            graph.scope,
            self._source_line,
        )
        result, _ = record(graph, call, self._constants)
        if isinstance(result, Tensor):
            return scope.expression(result)
        if isinstance(result, list):
            return list(map(scope.expression, result))
        return result._make(x and scope.expression(x) for x in result)

    def _sort_arguments(
        self, arguments: Any, keywords: Any
    ) -> tuple[dict[str, list[Any]], dict[str, Any]]:
        """Split the arguments by parameter into operands, each in a list, and attributes."""
        try:
            bound = self._signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise ArgumentTypeError(str(error)) from None
        tensors: dict[str, list[Any]] = {}
        attributes: dict[str, Any] = {}
        for parameter, value in bound.arguments.items():
            annotation = self._signature.parameters[parameter].annotation
            if annotation == Sequence[Tensor]:
                expect_not_outputs(value)
                tensors[parameter] = as_list(value, parameter)
            elif annotation is Tensor or (annotation == Tensor | None and value is not None):
                tensors[parameter] = [value]
            elif annotation is bool:
                attributes[parameter] = as_bool(value, parameter)
            else:
                # An iterator can be read only once, and both the body and the record need it.
                attributes[parameter] = list(value) if isinstance(value, Iterator) else value
        return tensors, attributes

    def _operand(self, scope: Scope, parameter: str, value: Any, beside: list[DType]) -> Operand:
        """Choose one operand's type, where `beside` holds the types of the call's expressions.

        A number or an array becomes a new constant.
        """
        beside = types_beside(parameter, beside)
        if isinstance(value, Symbolic):
            return Operand(value, size_type(beside))
        if isinstance(value, Expression):
            tensor = tensor_of(value, scope)
            return Operand(
                tensor, float_beside(beside) if is_stored_double(value) else tensor.dtype
            )
        array = as_array(value, parameter)
        array = as_array(array, parameter, operand_type(value, array, beside), copy=True)
        name = scope.graph.fresh_name("constant", [x.subject.name for x in self._constants])
        desc = TensorDesc(array.dtype, array.shape)
        self._constants.append(declare_source(name, "constant", desc, array, scope.graph.scope))
        return Operand(self._constants[-1].results[name], array.dtype)


def is_stored_double(expression: Expression) -> bool:
    """Whether this is a float64 weight or constant, or a view of one such as `weight.T`.

    NumPy makes float64 by default, so it takes the other operands' type, as an array does.
    """
    if expression.dtype != FLOAT64:
        return False
    graph = scope_of(expression).graph
    declaration = graph.declaration_of(tensor_of(expression))
    while isinstance(subject := declaration.subject, Operator):
        if subject.kind not in VIEWS or not declaration.operands:
            return False
        declaration = graph.declaration_of(declaration.operands[0])
    return graph.value_of(subject) is not None


def users_line() -> str:
    """Return the file and line of the innermost call that is the user's own."""
    frame = _users_frame()
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def _users_code() -> str:
    """Return the text from `users_line` until its brackets close, or "" if there is no file."""
    frame, text = _users_frame(), ""
    linecache.checkcache(frame.f_code.co_filename)  # The module may have been edited and reloaded.
    start = (frame.f_lineno or 1) - 1
    for line in linecache.getlines(frame.f_code.co_filename)[start : start + _MOST_LINES]:
        text += line
        if text.count("(") + text.count("[") <= text.count(")") + text.count("]"):
            break
    return textwrap.dedent(text).strip()


def _users_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or str(frame.f_globals.get("__name__")).partition(".")[0] in _INTERMEDIARIES
    ):
        frame = frame.f_back
    return frame


def _public_signature(signature: inspect.Signature) -> inspect.Signature:
    """Return the signature that users see: with `Expression` for `Tensor`, and with `name`."""

    def shown(annotation: Any) -> Any:
        return _SHOWN_AS.get(annotation, annotation)

    parameters = [x.replace(annotation=shown(x.annotation)) for x in signature.parameters.values()]
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters.append(inspect.Parameter("name", keyword, default=None, annotation=str | None))
    return inspect.Signature(parameters, return_annotation=shown(signature.return_annotation))
