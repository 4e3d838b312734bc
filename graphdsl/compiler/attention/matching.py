"""Recognises attention: a product, maps, a softmax, and a product over the softmax's axis.

It works on formulas, and not on the order of operators. The maps between the two products are
inlined into one scalar, the weight, and that has to be a softmax of something. So it makes no
difference how the scores were scaled, masked, reshaped or transposed, nor whether the softmax is
one operator or is written with `max`, `exp` and `sum`.
"""

import math
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass

from graphdsl.compiler.contraction.neighbours import Neighbours
from graphdsl.ir.functions import MATHS
from graphdsl.ir.index import Index, Variable, expand
from graphdsl.ir.primitives import PRODUCT, Contract, Map, Primitive, Reduce
from graphdsl.ir.reducers import Exponentials, Largest, Total
from graphdsl.ir.scalar import (
    Call,
    Constant,
    Load,
    Lookup,
    Scalar,
    Slot,
    at,
    call,
    cast,
    loads,
    rewrite,
    select,
    walk,
)
from graphdsl.ir.shapes import inside, position
from graphdsl.ir.tensor import FLOAT16, FLOAT32, Tensor, bfloat16

SUM, TOTAL = Slot("sum", FLOAT32), Slot("total", FLOAT32)
"""A row's sums of `exp(score - largest)`, with and without the values as factors."""

_DEEPEST_SCORE = 48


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
    """An element of the product, as an expression of `SUM` and `TOTAL`."""
    fused: tuple[Primitive, ...]
    """The first product, and everything between the two."""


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
    first: Contract, second: Contract, neighbours: Neighbours, stored: Set[Tensor]
) -> Match:
    """Return the attention that two products form, or raise `NotAttention`.

    `stored` holds the tensors that are computed from weights alone.
    """
    if first.output.dtype != FLOAT32 or second.output.dtype != FLOAT32:
        raise NotAttention("its sums are not float32")
    fused = neighbours.dependants(first, second)
    inner = {x for primitive in fused for x in primitive.outputs}
    if reader := neighbours.other_reader(inner, {*fused, second}):
        raise NotAttention(f"{reader} needs its scores or its weights too")

    j, k = Variable("j", second.depth), Variable("k", first.depth)
    weight, value = _operands(second, position(second.axes), j)
    row, column = second.axes[-2:]
    if not _reads(weight, inner):
        weight, value, row, column = value, weight, column, row
    if _reads(value, inner) or row in value.variables:
        raise NotAttention("its values depend on its scores")

    formulas = _Formulas(neighbours, inner, stored, row, j)
    weight = formulas.inlined(weight)
    exponential, score, total = formulas.softmax_in(weight)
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

    result = _summed(weight, exponential, total, formulas.total_for(total))
    if result is None or j in result.variables or _reads(result, inner):
        raise NotAttention("its weights are changed after the softmax")
    score = rewrite(score, lambda load: PRODUCT if load is products[0] else load)
    return Match(row, column, j, k, query, key, score, value, result, fused)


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
        is_square = {self._row, self._j} <= load.variables
        return is_square and load.tensor not in self._stored and _is_cheap(map)

    def _is_positional(self, map: Primitive | None, room: int = 8) -> bool:
        """Whether this is a few cheap steps from indices alone, as `arange(n)[:, None]` is."""
        if not isinstance(map, Map) or not room or not _is_cheap(map):
            return False
        return all(self._is_positional(self._producers.get(x), room - 1) for x in map.inputs)

    def softmax_in(self, weight: Scalar) -> tuple[Scalar, Scalar, Load]:
        """Return the `exp(score - largest)` in a weight, the score, and the load of their total."""
        statistics = [x for x in loads(weight) if x.tensor in self._inner]
        for exponential in (x for x in walk(weight) if _is_call(x, "exp")):
            if not _is_call(difference := exponential.operands[0], "subtract"):
                continue
            score, largest = difference.operands
            for total in statistics:
                if self._are_statistics(largest, total, score, exponential):
                    return exponential, score, total
        raise NotAttention("what lies between them is not a softmax over the keys")

    def total_for(self, total: Load) -> Scalar:
        """Return a softmax's total in terms of `TOTAL`, which is 0 in a row that sees no key."""
        if len(self._producers[total.tensor].outputs) > 1:
            return TOTAL
        # Written by hand, such a row subtracts minus infinity from itself.
        return select(call("equal", TOTAL, 0), math.nan, TOTAL)

    def _are_statistics(
        self, largest: Scalar, total: Load, score: Scalar, exponential: Scalar
    ) -> bool:
        """Whether two loads are the largest score of this row, and the total of its softmax."""
        if not isinstance(largest, Load) or not (reduce := self._reduction(largest, score)):
            return False
        if isinstance(reduce.reducer, Exponentials):
            return (largest, total) == tuple(Load(x, largest.indices) for x in reduce.outputs)
        summing = self._reduction(total, exponential)
        is_summed = summing is not None and summing.reducer == Total(FLOAT32)
        return is_summed and isinstance(reduce.reducer, Largest)

    def _reduction(self, load: Load, operand: Scalar) -> Reduce | None:
        """Return the reduction that `load` reads, if that is one of `operand` over all the keys."""
        reduce = self._producers.get(load.tensor)
        if not isinstance(reduce, Reduce) or len(reduce.over) != 1 or self._j in load.variables:
            return None
        if expand(reduce.over[0].extent) != expand(self._j.extent):
            return None
        reduced = at(reduce.values[0], reduce.loops(), (*load.indices, self._j.index))
        return reduce if self.inlined(reduced) is operand else None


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


def _summed(weight: Scalar, exponential: Scalar, total: Load, summed: Scalar) -> Scalar | None:
    """Return the sum over the keys of `weight * value`, if `weight` is linear in `exponential`.

    `summed` stands in for `total`, so `exponential / total` gives `SUM / summed`. A cast of the
    weights to 16 bits is dropped, as they are normalised only after they have been multiplied.
    """
    share = {exponential / total, exponential * (1 / total)}

    def factor(node: Scalar) -> Scalar:
        """Rewrite what has to be the same for all the keys of a row."""
        if _is_call(node, "equal") and len(same := {*map(_unrounded, node.operands)}) == 1:
            # A softmax is NaN throughout a row whose total is NaN or 0, and nowhere else.
            return TOTAL > 0 if same <= share else node
        if node is total or not _holds(node, total):
            return summed if node is total else node
        return node.rebuild([*map(factor, node.operands)], node.indices)

    def linear(node: Scalar) -> Scalar | None:
        node = _unrounded(node)
        if node is exponential or (isinstance(node, Constant) and node.value == 0):
            return SUM if node is exponential else node
        roles: list[Callable[[Scalar], Scalar | None]]
        if _is_call(node, "select"):
            roles = [factor, linear, linear]
        elif _is_call(node, "divide") or _is_call(node, "multiply"):
            is_swapped = _is_call(node, "multiply") and not _holds(node.operands[0], exponential)
            roles = [factor, linear] if is_swapped else [linear, factor]
        else:
            return None
        parts = [role(x) for role, x in zip(roles, node.operands, strict=True)]
        found = [x for x in parts if x is not None]
        return node.rebuild(found, ()) if len(found) == len(parts) else None

    return linear(weight)


def _unrounded(node: Scalar) -> Scalar:
    """Return `x` for a cast of `x` to a 16-bit float, and any other node as it is."""
    is_from_bits = [x.dtype.kind for x in node.operands] == ["u"]
    for x in (x for x in walk(node) if is_from_bits and x.dtype == FLOAT32):
        if any(cast(x, dtype) is node for dtype in (FLOAT16, bfloat16())):
            return _unrounded(x)
    return node


def _is_inside(product: Load, score: Scalar) -> bool:
    """Whether a load of the products may be evaluated at every key, whatever guards it."""
    is_gathered = any(
        isinstance(x, Lookup) and x.variable in product.variables for x in walk(score)
    )
    is_guarded = product not in walk(score, branches=False)
    return not is_gathered and not (is_guarded and inside(product.indices, product.tensor.shape))


def _is_cheap(map: Map) -> bool:
    return not any(isinstance(x, Lookup) or _is_call(x, *MATHS) for x in walk(map.value))


def _reads(scalar: Scalar, tensors: Set[Tensor]) -> bool:
    return any(load.tensor in tensors for load in loads(scalar))


def _holds(scalar: Scalar, part: Scalar) -> bool:
    return any(node is part for node in walk(scalar))


def _is_call(node: Scalar, *functions: str) -> bool:
    return isinstance(node, Call) and node.function in functions
