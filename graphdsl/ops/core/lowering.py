"""The functions with which an operator lowers itself to primitives, and checks its operands.

A tensor is defined by a function from an element's indices to its value. This transposes a matrix
`x` of shape `(m, n)`:

    map_over((n, m), x.dtype, lambda at: read(x, (at[1], at[0])))

The function is called once, with symbolic indices. Each primitive is added to the operator that is
being lowered, which `current` holds.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from graphdsl.errors import ArgumentTypeError, ShapeError
from graphdsl.graph.arguments import as_shape
from graphdsl.graph.descriptions import TensorDesc
from graphdsl.graph.operator_graph import OperatorGraph
from graphdsl.graph.records import Requirement
from graphdsl.ir.index import Index, Maximum, Minimum, Shape, Step, Variable, expand, high, product
from graphdsl.ir.primitives import (
    Concat,
    Contract,
    ContractShape,
    Loop,
    Map,
    Primitive,
    Reduce,
    Update,
    Window,
    each_element,
)
from graphdsl.ir.reducers import Reducer, highest
from graphdsl.ir.scalar import Load, Lookup, Scalar, call, cast, guard
from graphdsl.ir.shapes import axes_over, describe, position, unproven
from graphdsl.ir.size_limits import expect_shape_in_limits
from graphdsl.ir.tensor import INT64, DType, Tensor, computed_as, is_float
from graphdsl.ops.core.promotion import number_type

Indices = tuple[Index, ...]


class BuilderBase:
    """The base class of `GraphBuilder`, which this package cannot import.

    An operator with no tensor operand takes one as its `builder` parameter.
    """

    _scope: Any


@dataclass
class Lowering:
    """The primitives of one operator so far. They join the graph only if it succeeds."""

    graph: OperatorGraph
    name: str
    primitives: list[Primitive] = field(default_factory=list)
    requirements: list[Requirement] = field(default_factory=list)
    views: dict[Tensor, tuple[Tensor, TensorDesc]] = field(default_factory=dict)
    tensors: int = 0
    lookups: int = 0

    def new_tensor(self, shape: Sequence[Index], dtype: DType) -> Tensor:
        expect_shape_in_limits(shape)
        self.tensors += 1
        return Tensor(f"{self.name}.{self.tensors}", tuple(shape), dtype)


current: ContextVar[Lowering] = ContextVar("lowering")


def map_over(shape: Sequence[Index], dtype: DType, value: Callable[[Indices], Scalar]) -> Tensor:
    """Return the tensor whose element at the indices `at` is `value(at)`."""
    lowering = current.get()
    output = lowering.new_tensor(shape, dtype)
    body = value(position(axes_over(shape)))
    lowering.primitives.append(Map(lowering.name, (output,), (body,)))
    return output


def map_elements(
    formula: Callable[..., Scalar],
    *operands: Tensor,
    promote: Callable[..., DType] = number_type,
    result: DType | None = None,
) -> Tensor:
    """Apply `formula` to each element of the operands, which broadcast as in NumPy.

    The operands are read as the type that `promote` gives for theirs. The result has that type too,
    unless `result` names another.
    """
    dtype = promote(*(operand.dtype for operand in operands))
    shape = broadcast(*(operand.shape for operand in operands))
    return map_over(
        shape,
        dtype if result is None else result,
        lambda at: formula(*(read(operand, at, dtype) for operand in operands)),
    )


def reduce_over(
    shape: Sequence[Index],
    over: Sequence[Index],
    reducer: Reducer,
    *values: Callable[[Indices, Indices], Scalar],
) -> tuple[Tensor, ...]:
    """Return the reducer's results, each a tensor of `shape`.

    The element at `at` reduces `value(at, inner)` over all indices `inner` of the shape `over`.
    These are the row sums of an `(m, n)` matrix:

        (sums,) = reduce_over([m], [n], Total(dtype), lambda at, inner: read(x, at + inner))
    """
    lowering = current.get()
    results = reducer.finish(reducer.start())
    outputs = tuple(lowering.new_tensor(shape, result.dtype) for result in results)
    reduced = axes_over(over, "r")
    bodies = tuple(value(position(axes_over(shape)), position(reduced)) for value in values)
    lowering.primitives.append(Reduce(lowering.name, outputs, bodies, reduced, reducer))
    return outputs


def reduce_axes(
    input: Tensor, axes: Sequence[int], reducer: Reducer
) -> Callable[[Indices], list[Scalar]]:
    """Reduce `input` along `axes`, and return a function that reads the reducer's results.

    The function takes indices into `input`, and ignores those on the reduced axes. So the results
    broadcast back over the input, as a softmax or a normalisation needs.
    """
    kept = [axis for axis in range(len(input.shape)) if axis not in axes]
    order = kept + sorted(axes)

    def element(outer: Indices, inner: Indices) -> Scalar:
        indices = dict(zip(order, outer + inner, strict=True))
        return Load(input, tuple(indices[axis] for axis in sorted(order)))

    sizes = [input.shape[axis] for axis in order]
    results = reduce_over(sizes[: len(kept)], sizes[len(kept) :], reducer, element)
    return lambda at: [Load(result, tuple(at[axis] for axis in kept)) for result in results]


def contract(
    shape: Sequence[Index],
    dtype: DType,
    windows: Callable[[Indices], Sequence[Window]],
    depth: Index,
    input: Callable[[Indices, Indices, Index], Scalar],
    filter: Callable[[Indices, Indices, Index, Index], Scalar],
) -> Tensor:
    """Return a contraction: the sums of products behind convolutions and matrix products.

    `shape` is `(*outer, *pixels, columns)`, with a pixel axis for each window. The element in
    column `n` sums `input(outer, positions, k) * filter(outer, taps, k, n)` over `k` in `depth` and
    over the windows' taps, where `positions` are the input pixels under those taps. A matrix
    product has one window, of one tap.

    `windows` is called with the result's indices, and may depend on the outer ones.
    """
    lowering = current.get()
    output = lowering.new_tensor(shape, computed_as(dtype))
    frame = ContractShape(output.shape, tuple(windows(position(axes_over(shape)))), depth)
    outer, k = position(frame.outer), frame.k.index
    values = (
        input(outer, position(frame.positions), k),
        filter(outer, position(frame.taps), k, frame.n.index),
    )
    lowering.primitives.append(Contract(lowering.name, (output,), values, frame.windows, depth))
    return output


def concatenate(parts: Sequence[Tensor], axis: int, shape: Sequence[Index]) -> Tensor:
    lowering = current.get()
    output = lowering.new_tensor(shape, parts[0].dtype)
    values = tuple(map(each_element, parts))
    lowering.primitives.append(Concat(lowering.name, (output,), values, axis))
    return output


def look_up(
    position: Scalar, extent: Index, value: Callable[[Index], Scalar], *, checked: bool = False
) -> Scalar:
    """Return `value(index)` for an index that comes from data, clamped to `0..extent - 1`.

    If `checked`, an index that needs clamping makes the run fail.
    """
    lowering = current.get()
    lowering.lookups += 1
    variable = Variable(f"{lowering.name}.place{lowering.lookups}", extent)
    if position.dtype.name == "uint64":
        position = call("minimum", position, 2**63 - 1)
    body = value(variable.index)
    if checked or variable in body.variables:
        body = Lookup(variable, cast(position, INT64), body, lowering.name if checked else "")
    return guard([extent - 1], body, 0)


def update(
    initial: Tensor | tuple[Sequence[Index], DType],
    parallel: Sequence[Index],
    over: Sequence[Index],
    statement: Callable[[Tensor, Indices, Indices], Scalar],
) -> Tensor:
    """Return a copy of `initial` after a sequence of writes, as for a scatter or a running sum.

    `statement(output, at, step)` gives an `Assignment` to an element of `output`. It is made for
    each `step` of the shape `over` in order, and independently for each `at` of the shape
    `parallel`. If every element is written before it is read, `initial` may be a shape and a type.
    """
    lowering = current.get()
    start = initial if isinstance(initial, Tensor) else None
    shape, dtype = (initial.shape, initial.dtype) if isinstance(initial, Tensor) else initial
    output = lowering.new_tensor(shape, dtype)
    outer, inner = axes_over(parallel), axes_over(over, "r")
    body = statement(output, position(outer), position(inner))
    lowering.primitives.append(Update(lowering.name, (output,), (body,), start, outer, inner))
    return output


def loop(
    steps: Index,
    initial: Sequence[Tensor],
    body: Callable[[Index, Sequence[Tensor]], Sequence[Tensor]],
) -> list[Tensor]:
    """Repeat `states = body(step, states)`, and return the history of each state.

    A history has a new first axis of size `steps + 1`, and starts with the initial value.
    """
    lowering = current.get()
    step = Step(f"{lowering.name}.step{lowering.tensors}", steps)
    pairs = [(x, lowering.new_tensor((steps, *x.shape), x.dtype)) for x in initial]

    def before(first: Tensor, rows: Tensor, step: Index, at: Indices) -> Scalar:
        return guard([step - 1], Load(rows, (step - 1, *at)), Load(first, at))

    def state(first: Tensor, rows: Tensor) -> Tensor:
        return map_over(first.shape, first.dtype, lambda at: before(first, rows, step, at))

    def history(first: Tensor, rows: Tensor) -> Tensor:
        shape = (steps + 1, *first.shape)
        return map_over(shape, first.dtype, lambda at: before(first, rows, at[0], at[1:]))

    following = body(step, [state(*pair) for pair in pairs])
    values = tuple(
        Load(x, position(axes_over(old.shape))) for x, old in zip(following, initial, strict=True)
    )
    lowering.primitives.append(Loop(lowering.name, tuple(rows for _, rows in pairs), values, step))
    return [history(*pair) for pair in pairs]


def read(tensor: Tensor, indices: Sequence[Index], dtype: DType | None = None) -> Scalar:
    """Load an element, with NumPy's broadcasting, and convert it to `dtype` if one is given."""
    trailing = indices[len(indices) - len(tensor.shape) :]
    place, conditions = list(trailing), []
    for axis, (index, size) in enumerate(zip(trailing, tensor.shape, strict=True)):
        if size == 1 or (broadcasts(size) and high(index) > 0):
            place[axis] = 0
            conditions.append(size - 1)  # A symbolic axis that is stretched may also be empty.
    value = guard(conditions, Load(tensor, tuple(place)), 0)
    return value if dtype is None else cast(value, computed_as(dtype))


def replace_axis(values: Sequence[Index], axis: int, value: Index) -> Indices:
    """Return a shape or an element's indices with `value` at `axis`."""
    return (*values[:axis], value, *values[axis + 1 :])


def without_axis(values: Sequence[Index], axis: int) -> Indices:
    return (*values[:axis], *values[axis + 1 :])


def with_axis(values: Sequence[Index], axis: int, value: Index) -> Indices:
    """Return a shape or an element's indices with `value` inserted at `axis`."""
    return (*values[:axis], value, *values[axis:])


def require(message: str, *conditions: Index) -> None:
    """Raise a `ShapeError` with `message` unless each condition is zero or more.

    `require(message, a - b)` means `a >= b`. A condition that depends on symbolic sizes is
    recorded, and checked when the model runs.
    """
    open_conditions = unproven(map(expand, conditions))
    if any(high(condition) < 0 for condition in open_conditions):
        raise ShapeError(message)
    if open_conditions:
        current.get().requirements.append(Requirement(open_conditions, message))


def as_sizes(values: Any, what: str) -> Shape:
    """Convert an argument to a shape, and require that its symbolic sizes are not negative."""
    sizes = as_shape(values, what)
    require(f"{what} {describe(sizes)} must not be negative", *sizes)
    return sizes


def same_size(a: Index, b: Index, message: str) -> Index:
    """Require `a == b`, and return that size: as an integer if either is one, else unclipped.

    A crop has a size like `max(H - 4, 0)`. Added to a convolution's `H - 4`, it takes that size, so
    that the sum can be the convolution's epilogue.
    """
    require(message, a - b, b - a)
    return a if a == b else min(a, b, key=_clips)


def _clips(size: Index) -> int:
    """Return how many minima and maxima a size has, or -1 if it is known."""
    if isinstance(size, int):
        return -1
    return isinstance(size, Minimum | Maximum) + sum(max(_clips(x), 0) for x in size.operands)


def same_shape(a: Sequence[Index], b: Sequence[Index], message: str) -> None:
    same_size(len(a), len(b), message)
    for size, other in zip(a, b, strict=True):
        same_size(size, other, message)


def broadcasts(size: Index) -> bool:
    """Whether an axis of this size can be stretched: it is 1, or like `min(1, N)` of `x[:1]`."""
    return high(size) == 1


def _stretch(size: Index, target: Index, message: str) -> Index:
    """Require that an axis of `size` broadcasts to one of `target`, and return the joint size."""
    if size == 1:
        return target
    if not broadcasts(size) or broadcasts(target):
        return same_size(target, size, message)
    require(message, (size - 1) * target)
    return target


def broadcast_size(a: Index, b: Index, message: str) -> Index:
    """Require that either of two sizes broadcasts to the other, and return that other."""
    if a == 1 or (broadcasts(a) and not broadcasts(b)):
        return _stretch(a, b, message)
    return _stretch(b, a, message)


def broadcast(*shapes: Shape) -> Shape:
    """Broadcast shapes as NumPy does, except that a size that may exceed 1 is never stretched."""
    message = f"the shapes {' and '.join(map(describe, shapes))} do not broadcast"
    result: list[Index] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            result[axis] = broadcast_size(result[axis], size, message)
    return tuple(result)


def expect_to_broadcast(tensor: Tensor, shape: Shape, what: str) -> None:
    message = f"the {what} {describe(tensor.shape)} does not broadcast to {describe(shape)}"
    require(message, len(shape) - len(tensor.shape))
    for size, target in zip(reversed(tensor.shape), reversed(shape), strict=False):
        _stretch(size, target, message)


def per_channel(parameter: Tensor, shape: Shape, what: str) -> Tensor:
    """Return a parameter laid out to broadcast to `shape`. One of rank 1 lies along axis 1."""
    if len(parameter.shape) == 1 and len(shape) > 2:
        message = f"the {what} {describe(parameter.shape)} does not fit {shape[1]} channels"
        (size,) = parameter.shape
        channels = _stretch(size, shape[1], message)
        size = size if broadcasts(size) else channels
        laid_out = (1, size, *[1] * (len(shape) - 2))
        return map_over(laid_out, parameter.dtype, lambda at: read(parameter, at[1:2]))
    expect_to_broadcast(parameter, shape, what)
    return parameter


def expect_rank(tensor: Tensor, least: int, what: str = "input") -> None:
    if len(tensor.shape) < least:
        raise ShapeError(f"the {what} {describe(tensor.shape)} needs at least {least} axes")


def expect_offsets_to_fit(extents: Sequence[Index], dtype: DType) -> None:
    """Require that `dtype` holds every flat offset into `extents`, as a 64-bit type always does."""
    if dtype.itemsize < INT64.itemsize:
        spare = int(highest(dtype)) + 1 - product(extents)
        require(f"the offsets among {describe(extents)} do not fit in {dtype}", spare)


def expect_float(tensor: Tensor, what: str = "input") -> None:
    if not is_float(tensor.dtype):
        raise ArgumentTypeError(
            f"the {what} is {tensor.dtype}, but must be a float; try {what}.astype('float32')"
        )
