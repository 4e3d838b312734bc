"""The functions with which an operator lowers itself to primitives, and checks its operands.

A tensor is defined by a function from an element's indices to its value. This transposes a matrix
`x` of shape `(m, n)`:

    map_over((n, m), x.dtype, lambda at: read(x, (at[1], at[0])))

The function is called once, with symbolic indices. Each primitive is added to the operator that is
being lowered. The functions that passes use too are defined in `graphdsl/ir/building.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphdsl.errors import ArgumentTypeError, ShapeError
from graphdsl.graph.arguments import as_shape
from graphdsl.graph.descriptions import TensorDesc
from graphdsl.graph.operator_graph import OperatorGraph
from graphdsl.graph.records import Requirement
from graphdsl.ir.building import Fragment, current
from graphdsl.ir.building import Indices as Indices
from graphdsl.ir.building import look_up as look_up
from graphdsl.ir.building import map_over as map_over
from graphdsl.ir.building import reduce_over as reduce_over
from graphdsl.ir.building import replace_axis as replace_axis
from graphdsl.ir.building import update as update
from graphdsl.ir.building import with_axis as with_axis
from graphdsl.ir.building import without_axis as without_axis
from graphdsl.ir.control import Control, Measure
from graphdsl.ir.index import Index, Maximum, Minimum, Shape, Step, Symbol, expand, high, product
from graphdsl.ir.primitives import Concat, Contract, ContractShape, Loop, Window, each_element
from graphdsl.ir.reducers import Reducer, highest
from graphdsl.ir.scalar import Load, Scalar, call, cast, guard
from graphdsl.ir.shapes import axes_over, describe, position, unproven
from graphdsl.ir.tensor import INT64, UINT64, DType, Tensor, computed_as, is_float
from graphdsl.ops.core.promotion import number_type


class BuilderBase:
    """The base class of `GraphBuilder`, which this package cannot import.

    An operator with no tensor operand takes one as its `builder` parameter.
    """

    _scope: Any


@dataclass(kw_only=True)
class Lowering(Fragment):
    """The primitives of one operator so far. They join the graph only if it succeeds."""

    graph: OperatorGraph
    requirements: list[Requirement] = field(default_factory=list)
    views: dict[Tensor, tuple[Tensor, TensorDesc]] = field(default_factory=dict)
    controls: list[Control] = field(default_factory=list)
    names_of_sizes: Sequence[str] = ()
    """What an earlier record of this call named its sizes from data, which later records use."""
    sizes: list[Symbol] = field(default_factory=list)

    def new_size(self) -> Symbol:
        """Return a symbol for a size from data, which one of `controls` must then define."""
        name = next(iter(self.names_of_sizes[len(self.sizes) :]), None)
        self.sizes.append(self.graph.new_size(name, self.sizes))
        return self.sizes[-1]


def current_lowering() -> Lowering:
    lowering = current.get()
    assert isinstance(lowering, Lowering)
    return lowering


def measure(value: Scalar) -> Symbol:
    """Return a size that a run takes from an integer, such as a count that a reduction has made.

    The run is cut there: the host reads the number, and refuses one that is negative or too large.
    """
    lowering = current_lowering()
    number = call("minimum", value, 2**63 - 1) if value.dtype == UINT64 else value
    tensor = map_over((), INT64, lambda _: cast(number, INT64))
    lowering.controls.append(Measure((size := lowering.new_size(),), tensor))
    return size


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


def require(message: str, *conditions: Index) -> None:
    """Raise a `ShapeError` with `message` unless each condition is zero or more.

    `require(message, a - b)` means `a >= b`. A condition that depends on symbolic sizes is
    recorded, and checked when the model runs.
    """
    open_conditions = unproven(map(expand, conditions))
    if any(high(condition) < 0 for condition in open_conditions):
        raise ShapeError(message)
    if open_conditions:
        current_lowering().requirements.append(Requirement(open_conditions, message))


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
