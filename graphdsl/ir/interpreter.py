"""Runs primitives with NumPy, which defines their meaning. Floats are summed in float64.

The reference back end and constant folding both use this.
"""

import copy
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, assert_never

import numpy as np

from graphdsl.errors import index_outside
from graphdsl.ir import index as ix
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.functions import CONVERSIONS, FUNCTIONS, converted
from graphdsl.ir.index import Index, Symbolic, Variable
from graphdsl.ir.primitives import (
    Attention,
    Concat,
    Contract,
    Graph,
    Loop,
    Map,
    Primitive,
    Reduce,
    TiledContract,
    Update,
    previous,
)
from graphdsl.ir.scalar import (
    Assignment,
    Call,
    Constant,
    Guard,
    IndexValue,
    Load,
    Lookup,
    Scalar,
    Slot,
    split_break,
    walk,
)
from graphdsl.ir.shapes import axes_over
from graphdsl.ir.tensor import FLOAT64, Array, Tensor, is_float

_INDEX_FUNCTIONS: dict[type, Callable[..., Array]] = {
    ix.Extent: lambda size: size,
    ix.Product: lambda *factors: reduce(np.multiply, factors),
    ix.Quotient: np.floor_divide,
    ix.Remainder: np.mod,
    ix.Minimum: np.minimum,
    ix.Maximum: np.maximum,
}


def interpret(graph: Graph, sources: Mapping[Tensor, Array], sizes: Sizes) -> list[Array]:
    """Return the outputs of `graph`, given arrays for its inputs and weights in `sources`."""
    arrays = {**graph.constants, **sources}
    loop_steps = graph.loop_steps
    body = [primitive for primitive in graph.primitives if primitive.outputs[0] in loop_steps]
    kept = {*graph.outputs, *(tensor for primitive in body for tensor in primitive.inputs)}
    last_reader = {x: primitive for primitive in graph.primitives for x in primitive.inputs}
    for primitive in graph.primitives:
        if isinstance(primitive, Loop):
            _loop(
                primitive,
                [x for x in body if loop_steps[x.outputs[0]] is primitive.step],
                arrays,
                sizes,
            )
        elif primitive.outputs[0] not in loop_steps:
            arrays.update(zip(primitive.outputs, compute(primitive, arrays, sizes), strict=True))
            for tensor in primitive.inputs:
                if last_reader[tensor] is primitive and tensor not in kept:
                    del arrays[tensor]
    return [arrays[output] for output in graph.outputs]


def _loop(loop: Loop, body: Sequence[Primitive], arrays: dict[Tensor, Array], sizes: Sizes) -> None:
    for output in loop.outputs:
        arrays[output] = np.zeros([evaluate(size, sizes) for size in output.shape], output.dtype)
    for step in range(evaluate(loop.step.count, sizes)):
        now = {**sizes, loop.step: step}
        for primitive in body:
            arrays.update(zip(primitive.outputs, compute(primitive, arrays, now), strict=True))
        with np.errstate(all="ignore"):
            for output, value in zip(loop.outputs, loop.values, strict=True):
                row = _Grid(axes_over(output.shape[1:]), arrays, now).fill(value)
                arrays[output][step] = _stored(row, output)


def _update(update: Update, arrays: Mapping[Tensor, Array], sizes: Sizes) -> Array:
    output, shape = update.output, [evaluate(size, sizes) for size in update.output.shape]
    start = arrays[update.initial].copy() if update.initial else np.zeros(shape, output.dtype)
    changing = {**arrays, output: start}
    if any(evaluate(axis.extent, sizes) == 0 for axis in update.parallel):
        return start
    statement, breaks = split_break(update.values[0])
    slot = previous(statement.dtype)
    carried = {slot: np.zeros((), slot.dtype)} if slot in walk(statement) else {}

    def visit(steps: tuple[int, ...], active: Array) -> list[Array]:
        """Run the loops inside `steps`. Return, for each of those around, the points that go on."""
        if len(steps) == len(update.over):
            now = dict([*sizes.items(), *zip(update.over, steps, strict=True)])
            grid = _Grid(update.parallel, changing, now, carried)
            ends = [grid.value(x) & active for x in breaks] or [np.array(False)] * len(steps)
            grid.assign(statement, active)
            if carried:
                carried[slot] = np.where(active, grid.value(statement), carried[slot])
            return [~x for x in itertools.accumulate(ends, np.logical_or)]
        going = [np.array(True)] * len(steps)
        for step in range(evaluate(update.over[len(steps)].extent, sizes)):
            *outer, own = visit((*steps, step), active)
            going = [a & b for a, b in zip(going, outer, strict=True)]
            if not (active := active & own).any():
                break
        return going

    visit((), np.array(True))
    return start


def compute(primitive: Primitive, arrays: Mapping[Tensor, Array], sizes: Sizes) -> list[Array]:
    """Return the outputs of one primitive as new arrays. `arrays` must hold its inputs."""
    results: Sequence[Array]
    with np.errstate(all="ignore"):
        match primitive:
            case Map():
                results = [_Grid(primitive.axes, arrays, sizes).fill(primitive.value)]
            case Reduce():
                assert not primitive.where, "only the compiler leaves positions out"
                grid = _Grid(primitive.axes + primitive.over, arrays, sizes)
                axes = tuple(range(len(primitive.axes), len(grid.shape)))
                results = primitive.reducer.evaluate(list(map(grid.fill, primitive.values)), axes)
            case Contract():
                results = [_contract(primitive, arrays, sizes)]
            case Update():
                results = [_update(primitive, arrays, sizes)]
            case Concat():
                results = [np.concatenate([arrays[x] for x in primitive.parts], primitive.axis)]
            case TiledContract() | Attention() | Loop():
                raise AssertionError(f"this cannot be interpreted by itself: {primitive}")
            case _:
                assert_never(primitive)
        pairs = zip(results, primitive.outputs, strict=True)
        return [np.array(_stored(result, tensor), order="C") for result, tensor in pairs]


def _stored(values: Array, tensor: Tensor) -> Array:
    return converted(np.asarray(values), tensor.dtype)


def _contract(contract: Contract, arrays: Mapping[Tensor, Array], sizes: Sizes) -> Array:
    """Compute a contraction as a sum of matrix products, one for each tap of the filter."""
    outer, windows = contract.outer, contract.windows
    shape = [evaluate(size, sizes) for size in contract.output.shape]
    dtype = FLOAT64 if is_float(contract.output.dtype) else contract.output.dtype
    result = np.zeros(shape, dtype)
    if result.size == 0:
        return result
    input = _Grid((*outer, *contract.positions, contract.k), arrays, sizes).fill(contract.input)
    grid = _Grid((*outer, *contract.taps, contract.k, contract.n), arrays, sizes)
    # The filter is not spread over the outer axes that it ignores, such as the batch.
    filter = grid.value(contract.filter) * np.ones(grid.shape[len(outer) :], dtype)
    pixels = shape[len(outer) : -1]
    for tap in itertools.product(*(range(evaluate(window.size, sizes)) for window in windows)):
        seen = [
            slice(t * w.dilation, t * w.dilation + (count - 1) * w.stride + 1, w.stride)
            for t, w, count in zip(tap, windows, pixels, strict=True)
        ]
        rows = _pick(input, seen, 1).astype(dtype)
        rows = rows.reshape(*shape[: len(outer)], math.prod(pixels), rows.shape[-1])
        term = (rows @ _pick(filter, tap, 2)).reshape(shape)
        in_use = [grid.index(window.taps) > t for window, t in zip(windows, tap, strict=True)]
        counts = reduce(np.logical_and, in_use)
        result += np.where(counts[..., 0] if counts.ndim else counts, term, 0)
    return result


def _pick(array: Array, indices: Sequence[int | slice], trailing: int) -> Array:
    """Index the axes that come just before the last `trailing`."""
    key: Any = (..., *indices, *[slice(None)] * trailing)
    return np.asarray(array[key])


class _Grid:
    """Evaluates expressions at every position of some axes at once, by broadcasting."""

    def __init__(
        self,
        axes: Sequence[Variable],
        arrays: Mapping[Tensor, Array],
        sizes: Sizes,
        slots: Mapping[Slot, Array] | None = None,
    ) -> None:
        self.shape = tuple(evaluate(axis.extent, sizes) for axis in axes)
        self._arrays = arrays
        self._indices: dict[Symbolic, Array] = {x: np.array(size) for x, size in sizes.items()}
        self._indices.update(zip(axes, np.indices(self.shape, sparse=True), strict=True))
        self._values = dict[Scalar, Array]((slots or {}).items())

    def fill(self, node: Scalar) -> Array:
        return np.broadcast_to(self.value(node), self.shape)

    def index(self, node: Index) -> Array:
        if isinstance(node, int):
            return np.array(node)
        if node not in self._indices:
            if isinstance(node, ix.Sum):
                result = sum(self.index(x) * scale for x, scale in node.terms) + node.constant
            else:
                result = _INDEX_FUNCTIONS[type(node)](*map(self.index, node.operands))
            self._indices[node] = np.asarray(result)
        return self._indices[node]

    def value(self, node: Scalar) -> Array:
        if node not in self._values:
            self._values[node] = np.asarray(self._evaluate(node), node.dtype)
        return self._values[node]

    def assign(self, node: Scalar, active: Array) -> None:
        """Carry out the assignment in `node`, at the active positions."""
        if isinstance(node, Lookup):
            self._inside(node).assign(node.operands[1], active)
        elif isinstance(node, Guard):
            self.assign(node.operands[0], active & self._holds(node))
        elif isinstance(node, Assignment):
            if isinstance(node.value, Assignment):
                self.assign(node.value, active)
            chosen = np.broadcast_to(active, self.shape)
            places = [
                np.broadcast_to(self.index(x), self.shape)[chosen] for x in node.target.indices
            ]
            target = node.target.tensor
            self._arrays[target][tuple(places)] = _stored(self.fill(node.value)[chosen], target)
        else:  # A guard that is never true has been simplified to its other side.
            assert isinstance(node, Constant), node

    def _holds(self, node: Guard) -> Array:
        return reduce(np.logical_and, [self.index(condition) >= 0 for condition in node.indices])

    def _inside(self, node: Lookup) -> "_Grid":
        """Return the grid for a lookup's body, in which its variable has the clamped position."""
        given = self.value(node.operands[0])
        position = np.clip(given, 0, self.index(node.indices[0]) - 1)
        if node.checked and 0 not in self.shape and (position != given).any():
            raise index_outside(node.checked)
        inner = copy.copy(self)
        inner._indices, inner._values = (
            {**self._indices, node.variable: position},
            dict(self._values),
        )
        return inner

    def _evaluate(self, node: Scalar) -> object:
        if isinstance(node, Lookup):
            return self._inside(node).value(node.operands[1])
        operands = [self.value(operand) for operand in node.operands]
        indices = [self.index(index) for index in node.indices]
        match node:
            case Constant():
                return node.value
            case IndexValue():
                return indices[0]
            case Load():
                # Both sides of a guard are evaluated here, so the one not taken is kept in bounds.
                array = self._arrays[node.tensor]
                pairs = zip(indices, array.shape, strict=True)
                at = (np.clip(x, 0, size - 1) for x, size in pairs)
                return converted(np.asarray(array[tuple(at)]), node.dtype) if array.size else 0
            case Assignment():
                return operands[1]
            case Guard():
                return np.where(self._holds(node), *operands)
            case Call() if node.function in CONVERSIONS:
                return CONVERSIONS[node.function](operands[0], node.dtype)
        assert isinstance(node, Call), node
        return FUNCTIONS[node.function](*operands)
