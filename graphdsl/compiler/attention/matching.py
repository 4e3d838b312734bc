"""Recognises attention: a product, maps, a softmax, and a product over the softmax's axis.

It works on formulas, and not on the order of operators. The maps between the two products are
inlined into one scalar, the weight, and that has to be a softmax of something. So it makes no
difference how the scores were scaled, masked, reshaped or transposed, nor whether the softmax is
one operator or is written with `max`, `exp` and `sum`.
"""

import itertools
from collections.abc import Iterator, Set
from dataclasses import dataclass

from graphdsl.compiler.attention.weights import Softmax, weighted_sum
from graphdsl.compiler.contraction.neighbours import Neighbours
from graphdsl.ir.functions import MATHS
from graphdsl.ir.index import Index, Variable, expand, low
from graphdsl.ir.primitives import PRODUCT, Contract, Map, Primitive, Reduce, each_element
from graphdsl.ir.reducers import Exponentials, Largest, Reducer, Total
from graphdsl.ir.scalar import (
    Load,
    Lookup,
    Scalar,
    at,
    is_call,
    loads,
    number,
    replaced,
    rewrite,
    select,
    walk,
)
from graphdsl.ir.shapes import estimate, inside, position
from graphdsl.ir.tensor import FLOAT32, INT64, Tensor

_DEEPEST_SCORE = 48
_LARGEST_STORED_BIAS = 2**22
"""A smaller mask or bias that depends on weights alone is computed once, when they are bound."""


class NotAttention(Exception):
    """Raised with the reason why two products round a softmax cannot be one kernel."""


@dataclass(frozen=True)
class Match:
    """Attention's operands, in the variables of the product that ends it."""

    row: Variable
    """Runs over the queries."""
    column: Variable
    j: Variable
    """Runs over the keys."""
    k: Variable
    query: Scalar
    key: Scalar
    score: Scalar
    """An expression of `PRODUCT`."""
    value: Scalar
    result: Scalar
    """An element of the output of `last`, as an expression of `STATE`."""
    last: Primitive
    """The second product, or a map after it that divides by the softmax's total."""
    fused: tuple[Primitive, ...]
    """The first product, and everything between that and `last`."""


def find_candidates(reduce: Reduce, neighbours: Neighbours) -> Iterator[tuple[Contract, Contract]]:
    """Yield pairs of matrix products that have `reduce`, which may begin a softmax, between."""
    if isinstance(reduce.reducer, Exponentials | Largest) and len(reduce.over) == 1:
        for second in filter(_is_matrix_product, neighbours.after(reduce)):
            for first in filter(_is_matrix_product, reversed(neighbours.before(reduce))):
                assert isinstance(first, Contract) and isinstance(second, Contract)
                yield first, second


def _is_matrix_product(primitive: Primitive) -> bool:
    return isinstance(primitive, Contract) and primitive.is_pointwise


def match_attention(
    first: Contract, reduce: Reduce, second: Contract, neighbours: Neighbours, stored: Set[Tensor]
) -> Match:
    """Return the attention that two products round `reduce` form, or raise `NotAttention`.

    `stored` holds the tensors that are computed from weights alone.
    """
    if first.output.dtype != FLOAT32 or second.output.dtype != FLOAT32:
        raise NotAttention("its sums are not float32")
    last = _late_division(reduce, second, neighbours) or second
    fused = neighbours.dependants(first, last)
    if last is not second:
        fused = (*fused, second, *neighbours.between(second, last))
    inner = {x for primitive in fused for x in primitive.outputs}
    if reader := neighbours.other_reader(inner, {*fused, last}):
        raise NotAttention(f"{reader} needs its scores or its weights too")

    j, k = Variable("j", second.depth), Variable("k", first.depth)
    weight, value = _operands(second, position(second.axes), j)
    row, column = second.axes[-2:]
    if not _reads(weight, inner):
        weight, value, row, column = value, weight, column, row
    if _reads(value, inner) or row in value.variables:
        raise NotAttention("its values depend on its scores")

    formulas = _Formulas(neighbours, inner, stored, row, j)
    weight, sums = formulas.inlined(weight), each_element(second.output)
    ending = sums if last is second else formulas.inlined(last.values[0])
    softmax = formulas.softmax_in(weight, ending)
    score = softmax.score
    products = [load for load in loads(score) if load.tensor in inner]
    if [load.tensor for load in products] != [first.output] or not _is_inside(products[0], score):
        raise NotAttention("a score is not a function of one product")
    if score.depth > _DEEPEST_SCORE:
        raise NotAttention("the formula for a score is too long")
    query, key = _operands(first, products[0].indices, k)
    if j in query.variables:
        query, key = key, query
    if j in query.variables or row in key.variables:
        raise NotAttention("its scores are not those of each query with each key")

    if (summed := weighted_sum(weight, softmax)) is None or j in summed.variables:
        raise NotAttention("its weights are changed after the softmax")
    if low(j.extent) < 1:  # A sum over no keys is 0, where dividing the sums gives NaN.
        summed = select(number(j.extent, INT64) > 0, summed, 0)
    result = replaced(ending, {sums: summed, **softmax.statistics()})
    if _reads(result, inner):
        raise NotAttention("its weights are changed after the softmax")
    score = replaced(score, {products[0]: PRODUCT})
    return Match(row, column, j, k, query, key, score, value, result, last, fused)


def _late_division(reduce: Reduce, second: Contract, neighbours: Neighbours) -> Map | None:
    """Return the map in which the second product meets the total, as in `(e @ v) / e.sum()`."""
    totals = (x for x in neighbours.after(reduce) if isinstance(x, Reduce))
    readers = {x for total in totals for x in neighbours.after(total) if isinstance(x, Map)}
    meetings = (x for x in neighbours.after(second) if isinstance(x, Map) and x in readers)
    return next((x for x in meetings if x.axes == second.axes), None)


class _Formulas:
    """Writes the tensors between the two products as formulas of a row and a key."""

    def __init__(
        self,
        neighbours: Neighbours,
        inner: Set[Tensor],
        stored: Set[Tensor],
        row: Variable,
        j: Variable,
    ) -> None:
        self._producers, self._inner, self._stored = neighbours.producers, inner, stored
        self._row, self._j = row, j
        self._done: dict[Load, Scalar] = {}

    def inlined(self, scalar: Scalar, room: int = 2 * _DEEPEST_SCORE) -> Scalar:
        """Return `scalar` with maps in place of their loads, at most `room` maps deep."""

        def inline(load: Load) -> Scalar:
            map = self._producers.get(load.tensor)
            if load not in self._done and room and isinstance(map, Map) and self._takes(map, load):
                self._done[load] = self.inlined(at(map.value, map.axes, load.indices), room - 1)
            return self._done.get(load, load)

        return rewrite(scalar, inline)

    def _takes(self, map: Map, load: Load) -> bool:
        """Whether to inline a map. A mask is, so that it needs no memory and shows its shape."""
        if load.tensor in self._inner or self._is_positional(map):
            return True
        if not {self._row, self._j} <= load.variables:
            return False
        if load.tensor in self._stored:
            return estimate(*load.tensor.shape) > _LARGEST_STORED_BIAS and not _has_maths(map)
        return _is_cheap(map)

    def _is_positional(self, map: Primitive | None, room: int = 8) -> bool:
        """Whether this is a few cheap steps from indices alone, as `arange(n)[:, None]` is."""
        if not isinstance(map, Map) or not room or not _is_cheap(map):
            return False
        return all(self._is_positional(self._producers.get(x), room - 1) for x in map.inputs)

    def softmax_in(self, weight: Scalar, ending: Scalar) -> Softmax:
        """Return the softmax whose exponential is in `weight`, and whose total is in either."""
        statistics = [x for x in loads(weight, ending) if x.tensor in self._inner]
        for exponential in (x for x in walk(weight) if is_call(x, "exp")):
            if is_call(exponential.operands[0], "subtract"):
                for largest, total in itertools.permutations(statistics, 2):
                    if softmax := self._softmax(exponential, largest, total):
                        return softmax
        raise NotAttention("what lies between them is not a softmax over the keys")

    def _softmax(self, exponential: Scalar, largest: Load, total: Load) -> Softmax | None:
        """Return a softmax, if these two loads are the row's largest score and its total."""
        score, pivot = exponential.operands[0].operands
        if self._j in pivot.variables or largest not in loads(pivot):
            return None
        if self._reduces(largest, score, Largest):
            is_summed = self._reduces(total, exponential, Total)
            return Softmax(exponential, total, score, largest, pivot) if is_summed else None
        outputs = self._producers[largest.tensor].outputs
        is_pair = [pivot, total] == [Load(x, largest.indices) for x in outputs]
        if not is_pair or not self._reduces(largest, score, Exponentials):
            return None
        if is_call(score, "subtract"):
            unshifted, shift = score.operands
            if self._reduces(shift, unshifted, Largest):  # Then the operator itself subtracts 0.
                return Softmax(exponential, total, unshifted, shift, shift)
        return Softmax(exponential, total, score)

    def _reduces(self, load: Scalar, operand: Scalar, reducer: type[Reducer]) -> bool:
        """Whether `load` reads the reduction of `operand` over all the keys of its row."""
        if not isinstance(load, Load) or self._j in load.variables:
            return False
        reduce = self._producers.get(load.tensor)
        if not isinstance(reduce, Reduce) or reduce.reducer != reducer(FLOAT32) or reduce.where:
            return False
        if [expand(x.extent) for x in reduce.over] != [expand(self._j.extent)]:
            return False
        reduced = at(reduce.values[0], reduce.loops(), (*load.indices, self._j.index))
        return self.inlined(reduced) is operand


def _operands(contract: Contract, element: tuple[Index, ...], k: Variable) -> tuple[Scalar, Scalar]:
    """Return the two factors whose sum over `k` is one element of a matrix product."""
    *outer, n = element
    pixels = outer[len(contract.outer) :]
    outer[len(contract.outer) :] = (
        pixel * window.stride for pixel, window in zip(pixels, contract.windows, strict=True)
    )
    axes = (*contract.outer, *contract.positions, contract.k, contract.n)
    input, filter = (at(x, axes, (*outer, k.index, n)) for x in contract.values)
    return input, filter


def _is_inside(product: Load, score: Scalar) -> bool:
    """Whether a load of the products may be evaluated at every key, whatever guards it."""
    is_gathered = any(
        isinstance(x, Lookup) and x.variable in product.variables for x in walk(score)
    )
    is_guarded = product not in walk(score, branches=False)
    return not is_gathered and not (is_guarded and inside(product.indices, product.tensor.shape))


def _is_cheap(map: Map) -> bool:
    return not _has_maths(map) and not any(isinstance(x, Lookup) for x in walk(map.value))


def _has_maths(map: Map) -> bool:
    return any(is_call(x, *MATHS) for x in walk(map.value))


def _reads(scalar: Scalar, tensors: Set[Tensor]) -> bool:
    return any(load.tensor in tensors for load in loads(scalar))
