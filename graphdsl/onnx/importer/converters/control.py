"""Branches and loops. What can be settled at build is, and the rest is left to each run."""

import itertools
from collections.abc import Sequence
from typing import Any

from onnx import GraphProto

import graphdsl.limits as limits
from graphdsl.errors import ArgumentError, ArgumentTypeError, ShapeError
from graphdsl.graph.arguments import as_axis
from graphdsl.ir.evaluation import evaluate
from graphdsl.ir.index import Index, Shape, maximum, minimum, substitute, symbols
from graphdsl.onnx.importer.node import Node
from graphdsl.onnx.importer.refusals import BlockedError
from graphdsl.onnx.importer.registry import converter
from graphdsl.onnx.importer.sizes import Integer
from graphdsl.onnx.importer.stacks import Earlier, Stacked, as_rows, moved, stack
from graphdsl.ops import library as dml
from graphdsl.ops.control import repeat
from graphdsl.ops.core.expression import Expression


class _BroadcastError(Exception):
    """A loop's first round broadcasts a carried value, as `total = total + row` does from 0."""


@converter("If")
def if_(node: Node) -> tuple[Any, ...]:
    """Convert the branch that the condition picks, or both if that is not known at build.

    A condition on the inputs' sizes counts as known if only empty tensors could change it. PyTorch
    writes `squeeze(axis)` as a test of whether the axis is 1, which a slice such as `x[:, :1]`
    leaves at `min(1, N)`.
    """
    truth, graphs = node.element(0), (node["else_branch"], node["then_branch"])
    if isinstance(truth, int):
        return tuple(node.call(graphs[bool(truth)]))
    definer_of = node.translation.graph.definer_of
    if not isinstance(truth, Expression) and not any(map(definer_of, truth.symbols)):
        usual = substitute(truth, {size: size + 1 for size in truth.symbols})
        if isinstance(usual, int):
            message = "an empty tensor takes the other branch; fix that size with shapes="
            return _assuming(node, truth, usual, node.call(graphs[usual]), message)
    try:
        arms = [node.call(graphs[0])]
    except BlockedError:
        node.call(graphs[1])  # Whatever that is refused for belongs in the same report.
        raise
    arms.append(node.call(graphs[1]))
    if len(arms[0]) != len(arms[1]):
        raise ArgumentError("its branches must have equally many outputs")
    ranks = [_ranks(arm) for arm in arms]
    if ranks[0] == ranks[1]:
        return tuple(_either(node.input(0), arms[1], arms[0]))
    if isinstance(truth, Expression):  # A squeeze is the exception, and so has the fewer axes.
        usual = int(_axis_count(arms[1]) >= _axis_count(arms[0]))
    else:
        usual = evaluate(truth, {size: size.likely for size in truth.symbols})
    message = (
        f"its branches give different numbers of axes or items, so it was built for "
        f"{'then' if usual else 'else'}_branch alone, but this run takes the other"
    )
    return _assuming(node, node.as_size(truth), usual, arms[usual], message)


@converter("Loop")
def loop(node: Node) -> tuple[Any, ...]:
    """With no first condition the body's own still ends the loop, as it does in ONNX Runtime."""
    if len(node.values) - 2 > node.output_count:
        raise ArgumentError(f"it carries {len(node.values) - 2} values, but has fewer outputs")
    if node.optional(0) is None and not _has_condition(node):
        raise ArgumentError("it has neither a count nor a condition, so it never ends")
    limit = None if node.optional(0) is None else node.element(0)
    going = 1 if node.optional(1) is None else node.element(1)
    if results := _unrolled(node, limit, going):
        return results
    count = None if limit is None else _round_count(node, limit)
    try:
        return _repeated(node, node.values[2:], count, going)
    except _BroadcastError:
        return _peeled(node, count, going)


@converter("Scan")
def scan(node: Node) -> tuple[Any, ...]:
    if node.opset < 9:
        node.refuse("the batched form of opset 8 is not supported")
    count = node["num_scan_inputs"]
    if not 0 < count <= len(node.inputs):
        raise ArgumentError(f"it has {len(node.inputs)} inputs, so it cannot scan {count}")
    states, scanned = node.inputs[:-count], node.inputs[-count:]
    inputs = list(zip(scanned, _scan_axes(node, "input", count), strict=True))
    outputs = _scan_axes(node, "output", node.output_count - len(states))
    lengths = {x.shape[as_axis(axis, x.ndim)] for x, (axis, _) in inputs}
    if sum(isinstance(x, int) for x in lengths) > 1:
        raise ShapeError("the scanned inputs must be equally long")

    def step(carried: Sequence[Any], items: Sequence[Any], rounds: int = 1) -> tuple[Any, Any]:
        results = _round(node, [*carried, *items], node.output_count, rounds)
        return results[: len(carried)], list(map(_tensor, results[len(carried) :]))

    length = lengths.pop()
    if lengths or not isinstance(length, int) or not (length and _may_unroll(node, length)):
        xs = [moved(x, axis, 0)[:: -1 if backwards else 1] for x, (axis, backwards) in inputs]
        states, stacks = dml.scan(step, states, xs)
        pairs = zip(stacks, outputs, strict=True)
        return *states, *(moved(x[:: -1 if back else 1], 0, axis) for x, (axis, back) in pairs)
    node.translation.budget.add(length * count)
    slices = [_slices(x, axis, length)[:: -1 if back else 1] for x, (axis, back) in inputs]
    rounds = []
    for items in zip(*slices, strict=True):
        states, row = step(states, items, length)
        rounds.append(row)
    columns = zip(zip(*rounds, strict=True), outputs, strict=True)
    return *states, *(stack(x[:: -1 if backwards else 1], axis) for x, (axis, backwards) in columns)


def _assuming(
    node: Node, truth: Index, usual: int, results: Sequence[Any], message: str
) -> tuple[Any, ...]:
    """Return the results of one branch, such that a run which needs the other raises."""

    def checked(value: Any) -> Any:
        if isinstance(value, Stacked):
            return Stacked(checked(value.rows))
        if isinstance(value, list) and value:
            return list(map(checked, value))
        if isinstance(value, Earlier):
            node.refuse("a loop that is not unrolled must append to a sequence in every round")
        if not isinstance(value, Expression):
            raise node.translation.folder.not_known("whether its result is empty", symbols(truth))
        result = dml.identity(value)  # The branch may pass on a tensor that has other uses.
        node.require(result, message, [truth - usual, usual - truth])
        return result

    return tuple(map(checked, results))


def _ranks(value: Any) -> Any:
    """Return a value with the number of axes in place of each tensor."""
    if isinstance(value, list):
        return list(map(_ranks, value))
    return value.ndim if isinstance(value, Expression) else value


def _axis_count(results: Sequence[Any]) -> int:
    return sum(x.ndim for x in results if isinstance(x, Expression))


def _either(condition: Expression, if_true: list[Any], if_false: list[Any]) -> list[Any]:
    """Return the values of one of two branches, which have the same form."""

    def tensors(value: Any) -> list[Expression]:
        if isinstance(value, list):
            return [x for item in value for x in tensors(item)]
        return [value] if isinstance(value, Expression) else []

    chosen = iter(dml.cond(condition, lambda: tensors(if_true), lambda: tensors(if_false)))

    def filled(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(filled, value))
        return next(chosen) if isinstance(value, Expression) else value

    return list(map(filled, if_true))


def _unrolled(node: Node, limit: Integer | None, going: Integer) -> tuple[Any, ...] | None:
    """Convert each round of a loop, or return None if their number is not known or not small."""
    if not isinstance(limit, int | None):
        return None
    has_condition, states, rounds = _has_condition(node), node.values[2:], []
    is_short = limit is not None and _may_unroll(node, limit)
    expected = limit if is_short and limit else 1
    may_stop = has_condition and _condition_may_change(node["body"])
    for count in itertools.count():
        if not isinstance(going, int):
            return None
        if not going or (limit is not None and count >= limit):
            break
        if not is_short and count >= (limits.ROUNDS if may_stop else has_condition):
            return None
        arguments = [node.constant(count, "int64"), node.constant(True), *states]
        condition, *results = _round(node, arguments, node.output_count + 1, expected)
        states, row = results[: len(states)], results[len(states) :]
        rounds.append(list(map(_tensor, row)))
        going = _truth(node, condition)
    if not rounds and node.output_count > len(states):
        return None  # Only the body can give the shapes of the scan outputs.
    return *states, *(stack(column, 0) for column in zip(*rounds, strict=True))


def _repeated(
    node: Node, states: Sequence[Any], count: Index | None, going: Integer, first: int = 0
) -> tuple[Any, ...]:
    """Convert a loop's body once, for each run to repeat from the round numbered `first`.

    A sequence is not carried. What each round appends to it is stacked, as a scan output is.
    """
    yes, initial = node.constant(True), [x for x in states if not isinstance(x, list)]
    if any(x is None for x in states):
        node.refuse("a loop that is not unrolled cannot carry an empty optional")
    growing: list[int] = []
    shapes: list[list[Shape]] = []

    def body(index: Expression, carried: list[Expression]) -> tuple[Any, list[Any], list[Any]]:
        tensors = iter(carried)
        given = [[Earlier()] if isinstance(x, list) else next(tensors) for x in states]
        condition, *results = _round(
            node, [index + first if first else index, yes, *given], node.output_count + 1, 1
        )
        following, rows = [], list(map(_tensor, results[len(states) :]))
        growing.clear()
        for place, (old, new) in enumerate(zip(given, results, strict=False)):
            if not isinstance(old, list):
                following.append(_tensor(new))
            elif not (isinstance(new, list) and new and new[0] is old[0]):
                node.refuse("a loop that is not unrolled can only append to a sequence")
            elif new[1:]:
                growing.append(place)
                rows.append(as_rows(new[1:]))
        shapes.append([x.shape for x in following])
        if not first and any(map(_is_broadcast, initial, carried, shapes[0], shapes[-1])):
            raise _BroadcastError
        goes_on = _is_true(_truth(node, condition))
        return True if goes_on else condition, following, rows

    counts, condition = (
        [] if count is None else [count],
        _is_true(going) or node.as_tensor(going) != 0,
    )
    results = repeat(yes, initial, body, counts=counts, condition=condition)
    last = [x if isinstance(x, list) else results.pop(0) for x in states]
    for place in reversed(growing):
        last[place] = [*last[place], Stacked(Stacked(results.pop()).joined(0))]
    return *last, *results


def _is_broadcast(initial: Expression, carried: Expression, earlier: Shape, latest: Shape) -> bool:
    """Whether a value gains axes, or has one of size 1 that takes another size and then keeps it.

    `repeat` converts the body again when a size changes. `earlier` is the value's next shape in the
    first conversion, and `latest` in the one that was given `carried`.
    """
    axes = zip(initial.shape, carried.shape, earlier, latest, strict=False)
    return initial.ndim != len(latest) or any(
        start == 1 and own != 1 and size in (own, before) for start, own, before, size in axes
    )


def _peeled(node: Node, count: Index | None, going: Integer) -> tuple[Any, ...]:
    """Convert a loop's first round apart from the rest, which then keep their values' shapes."""
    carried = len(node.values) - 2
    arguments = [node.constant(0, "int64"), node.constant(True), *node.values[2:]]
    condition, *results = _round(node, arguments, node.output_count + 1, 1)
    is_taken = minimum(node.as_size(going), 1 if count is None else count)
    message = "its first round changes the shape of a carried value, so it needs at least one round"
    results = list(_assuming(node, is_taken, 1, results, message))
    going = _truth(node, condition)
    rest = _repeated(
        node, results[:carried], None if count is None else maximum(count - 1, 0), going, 1
    )
    rows = zip(map(_tensor, results[carried:]), rest[carried:], strict=True)
    return *rest[:carried], *(as_rows([row, Stacked(later)]) for row, later in rows)


def _round_count(node: Node, limit: Integer) -> Index:
    """Return a trip count as a size. Exporters write the largest integer for "no limit"."""
    if isinstance(limit, Expression):
        return node.as_size(dml.minimum(limit, limits.ELEMENTS), clamped=True)
    return max(min(limit, limits.ELEMENTS), 0) if isinstance(limit, int) else maximum(limit, 0)


def _may_unroll(node: Node, rounds: int) -> bool:
    return rounds <= limits.ROUNDS and rounds * (1 + len(node["body"].node)) <= limits.NODES


def _has_condition(node: Node) -> bool:
    return node.optional(1) is not None or _condition_may_change(node["body"])


def _condition_may_change(body: GraphProto) -> bool:
    """Whether the condition that a body gives may depend on its round or its carried values."""
    changing = {x.name for place, x in enumerate(body.input) if place != 1}
    for node in body.node:
        if changing.intersection(node.input) or any(x.HasField("g") for x in node.attribute):
            changing.update(node.output)
    return any(x.name in changing for x in body.output[:1])


def _truth(node: Node, condition: Any) -> Integer:
    """Return what is known of the condition that a body gives."""
    tensor = _tensor(condition)
    if not isinstance(tensor.size, int):
        return tensor
    single = tensor if tensor.size == 1 else tensor.all()
    return node.translation.sizes.integers(single, "its condition")[0]


def _is_true(truth: Integer) -> bool:
    return isinstance(truth, int) and truth != 0


def _round(node: Node, arguments: list[Any], outputs: int, rounds: int) -> list[Any]:
    results = node.call(node["body"], arguments, rounds)
    if len(results) != outputs:
        raise ArgumentError(f"its body has {len(results)} outputs, but must have {outputs}")
    return results


def _scan_axes(node: Node, side: str, count: int) -> list[tuple[int, int]]:
    """Return the axis and the direction of each scanned input or output."""
    axes, directions = (node.get(f"scan_{side}_{x}", [0] * count) for x in ("axes", "directions"))
    if not len(axes) == len(directions) == count:
        raise ArgumentError(f"it needs an axis and a direction for each of {count} scan {side}s")
    return list(zip(axes, directions, strict=True))


def _slices(x: Expression, axis: int, length: int) -> list[Expression]:
    before = [slice(None)] * as_axis(axis, x.ndim)
    return [x[(*before, place)] for place in range(length)]


def _tensor(result: Any) -> Expression:
    if not isinstance(result, Expression):
        raise ArgumentTypeError("its body gives a sequence or an optional where it needs a tensor")
    return result
