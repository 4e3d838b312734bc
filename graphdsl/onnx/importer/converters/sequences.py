"""Sequences and optionals inside a model. They exist only at build, as lists and as None."""

from typing import Any

from graphdsl.errors import ArgumentError, ArgumentTypeError
from graphdsl.graph.arguments import as_axis
from graphdsl.ir.index import total
from graphdsl.onnx.importer.node import Node
from graphdsl.onnx.importer.registry import converter
from graphdsl.onnx.importer.stacks import Earlier, Stacked, as_rows, moved, stack
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression


@converter("SequenceEmpty", "SequenceConstruct")
def construct(node: Node) -> list[Expression]:
    return node.inputs


@converter("SequenceLength")
def length(node: Node) -> Expression:
    count = total(x.rows.shape[0] if isinstance(x, Stacked) else 1 for x in _items(node))
    return node.constant(count, "int64") if isinstance(count, int) else node.as_tensor(count)


@converter("SequenceAt")
def at(node: Node) -> Expression:
    items, place = _items(node), node.element("position")
    if not items or (isinstance(place, int) and _are_tensors(items)):
        return _tensors(node)[_position(node, spare=0)]
    return dml.take(as_rows(items), node.as_tensor(place))


@converter("SequenceInsert")
def insert(node: Node) -> list[Any]:
    if node.optional("position") is None:
        return [*_sequence(node), node.input(1)]
    items, place = _tensors(node), _position(node, spare=1)
    return [*items[:place], node.input(1), *items[place:]]


@converter("SequenceErase")
def erase(node: Node) -> list[Expression]:
    items, place = _tensors(node), _position(node, spare=0)
    return items[:place] + items[place + 1 :]


@converter("ConcatFromSequence")
def concat_from_sequence(node: Node) -> Expression:
    if not (items := _items(node)):
        raise ArgumentError("its sequence is empty")
    axis = node["axis"]
    if not node["new_axis"]:
        return dml.join([x.joined(axis) if isinstance(x, Stacked) else x for x in items], axis)
    return stack(items, axis) if _are_tensors(items) else moved(as_rows(items), 0, axis)


@converter("SplitToSequence")
def split_to_sequence(node: Node) -> list[Any]:
    x, split = node.input(0), node.optional("split")
    axis = as_axis(node["axis"], x.ndim)
    if split is not None and split.ndim:
        sizes = node.sizes("split")
        _count_parts(node, len(sizes))
        return dml.split(x, axis, sizes)
    part, before = node.integer("split", 1), [slice(None)] * axis
    # ONNX ignores `keepdims` beside a `split`, but PyTorch's `unbind` and ONNX Runtime do not.
    drops_axis = part == 1 and not node["keepdims"]
    if part == 1 and not isinstance(x.shape[axis], int):
        return [Stacked(moved(x if drops_axis else x[(*before, slice(None), None)], axis, 0))]
    whole = node.known_size(x.shape[axis], "the number of its parts")
    if part < 1:
        raise ArgumentError(f"the size of a part must be positive, not {part}")
    _count_parts(node, -(-whole // part))
    if drops_axis:
        return [x[(*before, place)] for place in range(whole)]
    return [x[(*before, slice(start, start + part))] for start in range(0, whole, part)]


@converter("Optional")
def optional(node: Node) -> Any:
    return node.values[0] if node.values else None


@converter("OptionalHasElement")
def has_element(node: Node) -> Expression:
    return node.constant(optional(node) is not None)


@converter("OptionalGetElement")
def get_element(node: Node) -> Any:
    if node.values[0] is None:
        raise ArgumentError("its optional is empty")
    return node.values[0]


def _count_parts(node: Node, count: int) -> None:
    node.expect_few_parts(count, "its sequence")
    node.translation.budget.add(count)


def _sequence(node: Node) -> list[Any]:
    if not isinstance(items := node.values[0], list):
        raise ArgumentTypeError("its first input must be a sequence")
    return items


def _items(node: Node) -> list[Any]:
    """Return a sequence that is to be read. Each item is a tensor, or else `Stacked`."""
    if any(isinstance(x, Earlier) for x in _sequence(node)):
        node.refuse("a loop that is not unrolled can only append to a sequence that it carries")
    return _sequence(node)


def _tensors(node: Node) -> list[Expression]:
    if not _are_tensors(items := _items(node)):
        node.refuse("a sequence whose length only a run knows can only be read or appended to")
    return items


def _are_tensors(items: list[Any]) -> bool:
    return all(isinstance(x, Expression) for x in items)


def _position(node: Node, spare: int) -> int:
    """Return the node's `position`, counted from the start. By default it is the last.

    `spare` is 1 for an insertion, which may also be after the last item.
    """
    count = len(_items(node))
    place: int = node.integer("position", count - 1 + spare)
    if not -count <= place < count + spare:
        raise ArgumentError(f"there is no position {place} in a sequence of {count}")
    return place + count if place < 0 else place
