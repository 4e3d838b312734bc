"""The operators that end a branch, and that start and end a loop.

Users call `ops/control.py`, which declares these round the operators of their functions.
"""

from collections.abc import Sequence
from typing import Any

from graphdsl.errors import ArgumentError, ArgumentTypeError, ShapeError
from graphdsl.graph.arguments import as_integer, as_list
from graphdsl.ir.control import Branch, Entry, Repeat
from graphdsl.ir.index import Index, symbols
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import BOOL, INT64, Tensor
from graphdsl.ops.core.lowering import BuilderBase, as_sizes, current_lowering, require, same_size
from graphdsl.ops.core.operator import operator


@operator
def branch(
    condition: Tensor, if_true: Sequence[Tensor], if_false: Sequence[Tensor]
) -> list[Tensor]:
    """The first tensors if `condition` holds, and else the second. Only those are computed."""
    lowering, outputs = current_lowering(), []
    _expect_flags([condition])
    _expect_alike(if_true, if_false, "if true", "if false")
    for a, b in zip(if_true, if_false, strict=True):
        shape = [
            x if x == y else lowering.new_size() for x, y in zip(a.shape, b.shape, strict=True)
        ]
        outputs.append(lowering.new_tensor(shape, a.dtype))
    arms = tuple(if_true), tuple(if_false)
    lowering.controls.append(Branch(tuple(lowering.sizes), condition, arms, tuple(outputs)))
    return outputs


@operator
def loop_start(
    builder: BuilderBase, initial: Sequence[Tensor], varying: Sequence[Any]
) -> list[Tensor]:
    """The number of a loop's round, and the values that it carries, which start as `initial`.

    `varying` lists the axes whose lengths change, each as a place in `initial` and an axis.
    """
    lowering = current_lowering()
    changing = [
        [as_integer(x, "varying", 0) for x in as_list(pair, "varying")]
        for pair in as_list(varying, "varying")
    ]
    outputs = [lowering.new_tensor((), INT64)]
    for place, x in enumerate(initial):
        sizes = enumerate(x.shape)
        shape = [lowering.new_size() if [place, axis] in changing else size for axis, size in sizes]
        outputs.append(lowering.new_tensor(shape, x.dtype))
    lowering.controls.append(Entry(tuple(lowering.sizes), tuple(initial), tuple(outputs)))
    return outputs


@operator
def loop_end(
    index: Tensor,
    following: Sequence[Tensor],
    rows: Sequence[Tensor],
    conditions: Sequence[Tensor],
    counts: Sequence[Any],
) -> list[Tensor]:
    """The last values of the loop whose round is `index`, and then each of its rows, stacked."""
    lowering = current_lowering()
    start = lowering.graph.declaration_of(index)
    entry = next((x for x in start.controls if isinstance(x, Entry)), None)
    if entry is None or len(conditions) not in (0, 2) or not (conditions or counts):
        raise ArgumentError(
            "a loop needs its start, and a count or a condition for its first and later rounds"
        )
    _expect_flags(conditions)
    _expect_alike(entry.outputs[1:], following, "before a round", "after it")
    for old, new in zip(entry.outputs[1:], following, strict=True):
        if any(
            a != b and a not in entry.symbols for a, b in zip(old.shape, new.shape, strict=True)
        ):
            raise ShapeError(f"a value is {describe(old.shape)}, but becomes {describe(new.shape)}")
    sizes = as_sizes(counts, "the length")
    for other in sizes[1:]:
        same_size(sizes[0], other, f"the lengths {describe(sizes)} must be equal")

    def outside(size: Index) -> Index:
        """Return a size as it is after the loop: itself, unless the loop may have found it."""
        definers = filter(None, map(lowering.graph.definer_of, symbols(size)))
        if any(lowering.graph.in_order([start, x])[0] is start for x in definers):
            return lowering.new_size()
        require(f"what each round gives has the size {size}, which must not be negative", size)
        return size

    rounds = [lowering.new_size()] if conditions and rows else sizes[:1]
    outputs = [lowering.new_tensor([*map(outside, x.shape)], x.dtype) for x in entry.outputs[1:]]
    outputs += [lowering.new_tensor([*rounds, *map(outside, x.shape)], x.dtype) for x in rows]
    parts = tuple(conditions), tuple(following), tuple(rows), tuple(outputs)
    lowering.controls.append(Repeat(tuple(lowering.sizes), entry, next(iter(sizes), None), *parts))
    return outputs


def _expect_flags(conditions: Sequence[Tensor]) -> None:
    if any((x.shape, x.dtype) != ((), BOOL) for x in conditions):
        raise ArgumentTypeError("a condition must be a bool with no axes")


def _expect_alike(first: Sequence[Tensor], second: Sequence[Tensor], here: str, there: str) -> None:
    if len(first) != len(second):
        raise ArgumentError(f"there are {len(first)} values {here}, but {len(second)} {there}")
    for place, (a, b) in enumerate(zip(first, second, strict=True)):
        if a.dtype != b.dtype or len(a.shape) != len(b.shape):
            raise (ArgumentTypeError if a.dtype != b.dtype else ShapeError)(
                f"value {place} is {a.dtype}{describe(a.shape)} {here}, but {b.dtype}"
                f"{describe(b.shape)} {there}; they need one type and one number of axes"
            )
