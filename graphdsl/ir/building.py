"""The functions that write primitives, for an operator's lowering or for a pass.

A tensor is defined by a function from an element's indices to its value. The function is called
once, with symbolic indices. Each primitive is added to the `Fragment` that `current` holds.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from graphdsl.ir.index import Index, Variable
from graphdsl.ir.primitives import Map, Primitive, Reduce, Update
from graphdsl.ir.reducers import Reducer
from graphdsl.ir.scalar import Lookup, Scalar, call, cast, guard
from graphdsl.ir.shapes import axes_over, position
from graphdsl.ir.size_limits import expect_shape_in_limits
from graphdsl.ir.tensor import INT64, DType, Tensor

Indices = tuple[Index, ...]


@dataclass(kw_only=True)
class Fragment:
    """The primitives that have been written so far for the operator called `name`."""

    name: str
    primitives: list[Primitive] = field(default_factory=list)
    tensors: int = 0
    lookups: int = 0

    def new_tensor(self, shape: Sequence[Index], dtype: DType) -> Tensor:
        expect_shape_in_limits(shape)
        self.tensors += 1
        return Tensor(f"{self.name}.{self.tensors}", tuple(shape), dtype)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)


current: ContextVar[Fragment] = ContextVar("fragment")


def map_over(shape: Sequence[Index], dtype: DType, value: Callable[[Indices], Scalar]) -> Tensor:
    """Return the tensor whose element at the indices `at` is `value(at)`."""
    fragment = current.get()
    output = fragment.new_tensor(shape, dtype)
    body = value(position(axes_over(shape)))
    fragment.primitives.append(Map(fragment.name, (output,), (body,)))
    return output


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
    fragment = current.get()
    results = reducer.finish(reducer.start())
    outputs = tuple(fragment.new_tensor(shape, result.dtype) for result in results)
    reduced = axes_over(over, "r")
    bodies = tuple(value(position(axes_over(shape)), position(reduced)) for value in values)
    fragment.primitives.append(Reduce(fragment.name, outputs, bodies, reduced, reducer))
    return outputs


def look_up(
    position: Scalar, extent: Index, value: Callable[[Index], Scalar], *, checked: bool = False
) -> Scalar:
    """Return `value(index)` for an index that comes from data, clamped to `0..extent - 1`.

    If `checked`, an index that needs clamping makes the run fail.
    """
    fragment = current.get()
    fragment.lookups += 1
    variable = Variable(f"{fragment.name}.place{fragment.lookups}", extent)
    if position.dtype.name == "uint64":
        position = call("minimum", position, 2**63 - 1)
    body = value(variable.index)
    if checked or variable in body.variables:
        body = Lookup(variable, cast(position, INT64), body, fragment.name if checked else "")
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
    fragment = current.get()
    start = initial if isinstance(initial, Tensor) else None
    shape, dtype = (initial.shape, initial.dtype) if isinstance(initial, Tensor) else initial
    output = fragment.new_tensor(shape, dtype)
    outer, inner = axes_over(parallel), axes_over(over, "r")
    body = statement(output, position(outer), position(inner))
    fragment.primitives.append(Update(fragment.name, (output,), (body,), start, outer, inner))
    return output


def replace_axis(values: Sequence[Index], axis: int, value: Index) -> Indices:
    """Return a shape or an element's indices with `value` at `axis`."""
    return (*values[:axis], value, *values[axis + 1 :])


def without_axis(values: Sequence[Index], axis: int) -> Indices:
    return (*values[:axis], *values[axis + 1 :])


def with_axis(values: Sequence[Index], axis: int, value: Index) -> Indices:
    """Return a shape or an element's indices with `value` inserted at `axis`."""
    return (*values[:axis], value, *values[axis:])
