"""Element-wise functions that users write themselves."""

from collections.abc import Callable, Sequence
from itertools import islice, zip_longest
from typing import Any

from graphdsl.errors import ArgumentError, ArgumentTypeError, GraphDSLError
from graphdsl.graph.arguments import as_array, is_list
from graphdsl.graph.descriptions import TensorDesc
from graphdsl.graph.operator_graph import OperatorGraph, declare_source
from graphdsl.graph.records import Operator
from graphdsl.ir.index import low
from graphdsl.ir.primitives import Map
from graphdsl.ir.scalar import Load, loads
from graphdsl.ir.shapes import position
from graphdsl.ir.tensor import DType
from graphdsl.ops.arithmetic import where
from graphdsl.ops.core.expression import Expression, scope_of
from graphdsl.ops.core.lowering import BuilderBase, read
from graphdsl.ops.core.outputs import expect_not_outputs
from graphdsl.ops.core.promotion import operand_type
from graphdsl.ops.core.registry import public
from graphdsl.ops.logic import is_nan
from graphdsl.ops.maths import identity


@public
def elementwise(fn: Callable[..., Any], *tensors: Any, name: str | None = None) -> Expression:
    """Apply `fn` to each element of the tensors, which broadcast.

    `fn` is called once, with an expression for each tensor, and returns one value. It may use
    Python's operators and graphdsl's element-wise functions, with `where` in place of `if`:

        dml.elementwise(lambda x, y: dml.where(x > y, dml.exp(y - x), 1), a, b)

    Its steps are recorded as ordinary operators, so they fuse and export like any others.
    """
    for tensor in tensors:
        expect_not_outputs(tensor)
    given = [x for x in tensors if isinstance(x, Expression)]
    if not callable(fn) or not given:
        raise ArgumentTypeError("elementwise takes a function, and then at least one Expression")
    graph = scope_of(given[0]).graph
    earlier = len(list(graph.operators()))
    with graph.transaction():
        operands = [as_expression(x, given) for x in tensors]
        result = as_expression(_trace(fn, operands), given)
        for step in islice(graph.operators(), earlier, None):
            if not _is_elementwise(step, graph):
                raise ArgumentError(f"elementwise: fn calls {step}, which is not element-wise")
        for operand in operands:
            # Even an operand that `fn` ignores shapes the result.
            sizes = zip_longest(operand.shape[::-1], result.shape[::-1])
            if any(size not in (None, 1, found) or found is None for size, found in sizes):
                result = where(is_nan(operand), result, result)
        return identity(result, name=name)


def _trace(fn: Callable[..., Any], operands: list[Expression]) -> Any:
    try:
        result = fn(*operands)
    except GraphDSLError:
        raise
    except TypeError as error:
        raise ArgumentTypeError(
            f"elementwise: fn failed on {len(operands)} expressions ({error}). It must use "
            "graphdsl's or NumPy's functions, such as dml.exp, and not those of math."
        ) from error
    expect_not_outputs(result)
    if result is None or (not isinstance(result, Expression) and is_list(result)):
        raise ArgumentTypeError(f"elementwise: fn must return one value, not {result!r}")
    return result


def as_expression(
    value: Any, beside: Sequence[Expression], dtype: DType | None = None
) -> Expression:
    """Declare a number or an array as a constant, by default in its type as an operand."""
    if isinstance(value, Expression):
        return value
    what, scope = "an operand", scope_of(beside[0])
    if dtype is None:
        dtype = operand_type(value, as_array(value, what), [x.dtype for x in beside])
    array, name = as_array(value, what, dtype, copy=True), scope.graph.fresh_name("constant")
    source = declare_source(
        name, "constant", TensorDesc(dtype, array.shape), array, scope.graph.scope
    )
    scope.graph.add(source)
    return scope.expression(source.results[name])


def builder_for(like: Expression) -> BuilderBase:
    """Return what an operator with no operand needs, to add to the graph of `like`."""
    builder = BuilderBase()
    builder._scope = scope_of(like)
    return builder


def _is_elementwise(step: Operator, graph: OperatorGraph) -> bool:
    """Whether each element of the result is made from the operands' elements at its own place."""
    result = graph.find(step.outputs[0])
    assert result
    return all(
        isinstance(primitive, Map)
        and all(_is_in_place(x, primitive) for x in loads(primitive.value))
        for primitive in graph.declaration_of(result).primitives
    )


def _is_in_place(load: Load, reader: Map) -> bool:
    """Whether a load reads the position that its map writes, apart from broadcasting."""
    source, target = load.tensor.shape, reader.output.shape
    cropped = any(
        low(a - b) > 0 and a != 1 for a, b in zip(source[::-1], target[::-1], strict=False)
    )
    if cropped or len(source) > len(target):
        return False
    return load in loads(read(load.tensor, position(reader.axes)))
