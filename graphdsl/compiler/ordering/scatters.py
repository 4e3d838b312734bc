"""The pass that makes a long scatter parallel, by sorting its steps by their destinations.

The steps with one destination then form a run, still in their own order, and the sorted steps are
cut into blocks. A block makes the steps of each run that starts in it. What it has of an earlier
block's run, it combines into one carry, and the carries are applied last. No two threads touch one
element, so there are no atomics.

Sorting is many times the work of the scatter itself, so it pays only with thousands of threads.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce

import graphdsl.limits as limits
from graphdsl.compiler.ordering.permutations import Keys, radix_sort
from graphdsl.ir.building import Fragment, Indices, look_up, map_over, update
from graphdsl.ir.index import Index, ceil_divide, high, minimum, variables
from graphdsl.ir.primitives import Graph, Primitive, Update
from graphdsl.ir.scalar import (
    Assignment,
    Call,
    Guard,
    Load,
    Lookup,
    Scalar,
    Slot,
    at,
    call,
    cast,
    constant,
    guard,
    is_call,
    number,
    replaced,
    rewrite,
    select,
    walk,
)
from graphdsl.ir.shapes import extents, flatten, position, unflatten, volume
from graphdsl.ir.tensor import BOOL, INT64, UINT32, Tensor, is_float

_LONG = 4096
"""The fewest steps that are sorted."""
_ENOUGH_ITEMS = 16384
"""A scatter with this many independent items is parallel enough as it is."""
_BLOCK = 512
_ASSOCIATIVE = "", "add", "multiply", "maximum", "minimum", "and", "or"


@dataclass(frozen=True)
class _Scatter:
    """An update whose statement is `old := new`, or that only if `is_valid`, inside lookups."""

    update: Update
    around: tuple[Guard | Lookup, ...]
    old: Load
    is_valid: Scalar
    function: str
    """What combines `old` with `value` to give `new`, or "" if that is `value` itself."""
    value: Scalar

    def combined(self, old: Scalar, value: Scalar) -> Scalar:
        return call(self.function, old, value) if self.function else value

    def inside(self, body: Scalar, item: Indices, step: Index) -> Scalar:
        """Return `body` inside the lookups, for one item and one step, which is numbered flat."""
        for node in reversed(self.around):
            if isinstance(node, Guard):
                body = guard(node.indices, body, 0)
            else:
                body = node.rebuild([node.operands[0], body], ())
        return at(body, self.update.loops(), (*item, *unflatten(step, extents(self.update.over))))

    def assignment(
        self, output: Tensor, item: Indices, step: Index, carry: Scalar | None = None
    ) -> Scalar:
        """Return a valid step's assignment to `output`, of its own value or else of `carry`."""
        old, value = Load(output, self.old.indices), Slot("carry", self.value.dtype)
        new = self.combined(old, self.value if carry is None else value)
        statement = self.inside(Assignment(old, new), item, step)
        return statement if carry is None else replaced(statement, {value: carry})


def sort_scatters(graph: Graph) -> Graph:
    """Return the graph with each scatter that may have many steps and few items made parallel."""
    return replace(graph, primitives=tuple(y for x in graph.primitives for y in _sorted(x)))


def _sorted(primitive: Primitive) -> Iterator[Primitive]:
    scatter = _match(primitive) if isinstance(primitive, Update) else None
    if scatter is None or high(is_long := _is_long(scatter)) < 1:
        yield primitive
        return
    # The operator has named its output, and at most one lookup for each axis.
    fragment = Fragment(name=primitive.operator, tensors=1, lookups=limits.RANK)
    with fragment.writing():
        start = scatter.update.initial if is_long == 1 else _in_order(scatter, 1 - is_long)
        assert start
        result = _in_blocks(scatter, start, is_long)
    *others, last = fragment.primitives
    yield from others
    last = last.with_loads(lambda x: _moved(x, result, primitive.output))
    yield replace(last, outputs=primitive.outputs)


def _match(update: Update) -> _Scatter | None:
    (node,), around = update.values, list[Guard | Lookup]()
    while isinstance(node, Guard | Lookup):
        around.append(node)
        node = node.operands[isinstance(node, Lookup)]
    if not (update.initial and update.over and isinstance(node, Assignment)):
        return None
    old, value = node.target, node.value
    is_valid: Scalar = constant(True, BOOL)
    if is_call(value, "select") and value.operands[2] is old:
        is_valid, value, _ = value.operands
    function = ""
    if isinstance(value, Call) and value.operands[0] is old:
        function, value = value.function, value.operands[-1]
    # A block's own product of floats may overflow where the whole one is tiny or 0.
    if function == "multiply" and is_float(value.dtype):
        return None
    if function not in _ASSOCIATIVE or not old.variables.isdisjoint(update.over):
        return None
    # Only the lookups may choose the element, and no step may depend on another.
    lookups = [x for x in around if isinstance(x, Lookup)]
    guarded = (index for x in around if isinstance(x, Guard) for index in x.indices)
    if any(x.variable.index not in old.indices for x in lookups) or any(map(variables, guarded)):
        return None
    for part in walk(is_valid, value, *(x.operands[0] for x in lookups)):
        if isinstance(part, Slot | Assignment) or (
            isinstance(part, Load) and part.tensor is old.tensor
        ):
            return None
    return _Scatter(update, tuple(around), old, is_valid, function, value)


def _destination(scatter: _Scatter) -> tuple[Index, Index]:
    """Return the number of the element that a step writes, among those that its item can."""
    axes = [x.variable for x in scatter.around if isinstance(x, Lookup)]
    return flatten(position(axes), extents(axes)), volume(extents(axes))


def _is_long(scatter: _Scatter) -> Index:
    """Return 1 for the sizes at which the steps are to be sorted, and 0 for the others."""
    items, steps = (volume(extents(x)) for x in (scatter.update.parallel, scatter.update.over))
    places = _destination(scatter)[1]
    tests = [steps // _LONG, items, _is_below(items, _ENOUGH_ITEMS)]
    return reduce(minimum, [*tests, *(_is_below(x, limits.SORTED + 1) for x in (steps, places))])


def _is_below(size: Index, limit: int) -> Index:
    return 1 - minimum(size // limit, 1)


def _in_order(scatter: _Scatter, is_short: Index) -> Tensor:
    """Return the scatter as it was declared, with no items unless `is_short` is 1."""
    old = scatter.update
    assert old.initial

    def statement(output: Tensor, item: Indices, step: Indices) -> Scalar:
        moved = rewrite(old.values[0], lambda x: _moved(x, old.output, output))
        return at(moved, old.loops(), (*item[1:], *step))

    return update(old.initial, (is_short, *extents(old.parallel)), extents(old.over), statement)


def _in_blocks(scatter: _Scatter, start: Tensor, is_long: Index) -> Tensor:
    """Return `start` after the scatter. Each kernel has a first axis of `is_long`."""
    parallel, steps = scatter.update.parallel, volume(extents(scatter.update.over))
    items, blocks = (is_long, *extents(parallel)), ceil_divide(steps, _BLOCK)
    destination, count = _destination(scatter)
    nowhere = number(count, UINT32)
    key = select(scatter.is_valid, number(destination, UINT32), nowhere)

    # Items that take the same indices, as the elements of a slice do, share one sort.
    used = scatter.inside(key, position(parallel), 0).variables
    rows = (is_long, *(x.extent if x in used else 1 for x in parallel))

    def row_of(item: Indices) -> Indices:
        return tuple(0 if size == 1 else i for i, size in zip(item, rows, strict=True))

    bits = int(min(high(count), limits.SORTED)).bit_length()
    keys = Keys(rows, steps, bits, lambda row, step: scatter.inside(key, row[1:], step))
    places = radix_sort(keys)
    ordered = map_over(
        (*rows, steps), UINT32, lambda i: keys.at_place(i[:-1], places(i[:-1], i[-1]))
    )

    def if_in_run(
        item: Indices, block: Index, step: Index, is_earlier: bool, body: Callable[[Index], Scalar]
    ) -> Scalar:
        """Evaluate `body` at a sorted step, if its run starts in an earlier block or else not."""
        row, first = row_of(item), block * _BLOCK
        mine = Load(ordered, (*row, first + step))
        same = call("equal", mine, guard([first - 1], Load(ordered, (*row, first - 1)), nowhere))
        is_taken = call("and", mine < nowhere, same if is_earlier else call("xor", same, True))
        taken = _when(is_taken, look_up(places(row, first + step), steps, body))
        return guard([steps - 1 - first - step], taken, 0)

    def own_step(output: Tensor, where: Indices, step: Indices) -> Scalar:
        item, block = where[:-1], where[-1]
        return if_in_run(
            item, block, step[0], False, lambda i: scatter.assignment(output, item[1:], i)
        )

    def carried_step(carries: Tensor, where: Indices, step: Indices) -> Scalar:
        item, block, carry = where[:-1], where[-1], Load(carries, where)

        def combine(i: Index) -> Scalar:
            value = scatter.inside(scatter.value, item[1:], i)
            return Assignment(carry, guard([step[0] - 1], scatter.combined(carry, value), value))

        return if_in_run(item, block, step[0], True, combine)

    def apply_carry(output: Tensor, item: Indices, block: Indices) -> Scalar:
        carry = Load(carries, (*item, *block))
        return if_in_run(
            item, block[0], 0, True, lambda i: scatter.assignment(output, item[1:], i, carry)
        )

    carries = update(
        ((*items, blocks), scatter.value.dtype), (*items, blocks), [_BLOCK], carried_step
    )
    return update(update(start, (*items, blocks), [_BLOCK], own_step), items, [blocks], apply_carry)


def _when(condition: Scalar, statement: Scalar) -> Scalar:
    """Return a statement that is not evaluated, and so writes nothing, unless `condition` holds."""
    return look_up(cast(condition, INT64), 2, lambda holds: guard([holds - 1], statement, 0))


def _moved(load: Load, old: Tensor, new: Tensor) -> Load:
    return Load(new, load.indices) if load.tensor is old else load
