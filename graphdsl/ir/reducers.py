"""Reducers: the ways in which a reduction combines many values, such as a sum or an argmax.

A reducer has a start state, a step that takes in one element, a merge of two states, and a finish
that turns a state into results. All are written as scalar expressions, so a back end can emit any
reducer, and can split the elements into parts and merge those.
"""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from graphdsl.ir.scalar import Scalar, call, constant, select
from graphdsl.ir.tensor import INT64, Array, DType, is_float

State: TypeAlias = Sequence[Scalar]

NOWHERE = 2**63 - 1
"""The position that an argmax starts with. It is larger than any real one, so it loses ties."""

VALUES_IN_RUN, PRODUCTS_IN_RUN = 256, 512
"""How many terms a reduction, or a contraction, sums before it adds them to a separate total.

One long float32 sum would lose the low bits of its terms, and in the end whole terms.
"""
_MOST_SHIFTED = 32
"""The longest run whose moments are taken by `ShiftedSums`."""
_SHRINK = 1 / 8
"""Its square is under `1 / _MOST_SHIFTED`. As a power of two, it rounds nothing."""


@dataclass(frozen=True)
class Reducer(ABC):
    dtype: DType

    @abstractmethod
    def start(self) -> State:
        """Return the state before any element, which is the identity of `merge`."""

    def step(self, state: State, values: State) -> State:
        """Return `state` with one more element taken in. By default, an element is a state."""
        return self.merge(state, values)

    @abstractmethod
    def merge(self, a: State, b: State) -> State: ...

    def merge_all(self, states: Sequence[State]) -> State:
        """Return the merge of several states, which may take less arithmetic than pair by pair."""
        return functools.reduce(self.merge, states)

    def for_run(self, length: int) -> "Reducer":
        """Return a reducer for up to `length` elements, whose results are a state of this one."""
        return Partial(self.dtype, self)

    def finish(self, state: State) -> State:
        """Return the reduction's results, given its final state."""
        return state

    def evaluate(self, values: Sequence[Array], axes: tuple[int, ...]) -> Sequence[Array]:
        """Return the results directly from NumPy, independently of the methods above."""
        raise NotImplementedError(f"{self} exists only inside kernels")

    def __str__(self) -> str:
        return type(self).__name__.lower()


class TwoPassReducer(Reducer):
    """A reducer that can also run in two passes, which is cheaper if the data stays in cache.

    The first pass finds a pivot, and the second adds up terms relative to it. For softmax the pivot
    is the maximum and the term is `exp(x - pivot)`. For a variance the pivot is a rough mean.
    """

    @abstractmethod
    def first_pass(self) -> Reducer:
        """Return the reducer for the first pass."""

    def first_term(self, value: Scalar, leading: Scalar) -> Scalar:
        """Return what the first pass reduces for `value`. `leading` is any one element."""
        return value

    @abstractmethod
    def pivot(self, first: Scalar, leading: Scalar, count: Scalar) -> Scalar:
        """Return the pivot, given the first pass's result over `count` elements."""

    @abstractmethod
    def terms(self, value: Scalar, pivot: Scalar) -> State:
        """Return what the second pass adds to each of its sums for `value`."""

    @abstractmethod
    def from_sums(self, pivot: Scalar, sums: State, count: Scalar) -> State:
        """Return the reduction's results, given the second pass's sums."""


@dataclass(frozen=True)
class Total(Reducer):
    count: int = 1
    """How many sums are taken side by side."""

    def start(self) -> State:
        return [constant(0, self.dtype)] * self.count

    def merge(self, a: State, b: State) -> State:
        return [x + y for x, y in zip(a, b, strict=True)]

    def evaluate(self, values: Sequence[Array], axes: tuple[int, ...]) -> Sequence[Array]:
        return [x.sum(axes, np.float64 if is_float(self.dtype) else self.dtype) for x in values]


class Product(Reducer):
    def start(self) -> State:
        return [constant(1, self.dtype)]

    def merge(self, a: State, b: State) -> State:
        return [a[0] * b[0]]

    def evaluate(self, values: Sequence[Array], axes: tuple[int, ...]) -> Sequence[Array]:
        return [values[0].prod(axes, np.float64 if is_float(self.dtype) else self.dtype)]


class Largest(Reducer):
    def start(self) -> State:
        return [constant(lowest(self.dtype), self.dtype)]

    def merge(self, a: State, b: State) -> State:
        return [call("maximum", a[0], b[0])]

    def evaluate(self, values: Sequence[Array], axes: tuple[int, ...]) -> Sequence[Array]:
        return [values[0].max(axes, initial=lowest(self.dtype))]


class Smallest(Reducer):
    def start(self) -> State:
        return [constant(highest(self.dtype), self.dtype)]

    def merge(self, a: State, b: State) -> State:
        return [call("minimum", a[0], b[0])]

    def evaluate(self, values: Sequence[Array], axes: tuple[int, ...]) -> Sequence[Array]:
        return [values[0].min(axes, initial=highest(self.dtype))]


class FirstLargest(Reducer):
    """Argmax. An element is a value and its position, and so is the result.

    NaN counts as the largest value, and a tie goes to the lowest position.
    """

    def start(self) -> State:
        return [constant(lowest(self.dtype), self.dtype), constant(NOWHERE, INT64)]

    def merge(self, a: State, b: State) -> State:
        largest = call("maximum", a[0], b[0])

        def place(value: Scalar, at: Scalar) -> Scalar:
            is_number = call("equal", value, value)
            return select(is_number, select(call("equal", value, largest), at, NOWHERE), at)

        return [largest, call("minimum", place(*a), place(*b))]

    def evaluate(self, values: Sequence[Array], axes: tuple[int, ...]) -> Sequence[Array]:
        x, places = values
        largest = x.max(axes, keepdims=True, initial=lowest(self.dtype))
        winners = np.where((x == largest) | np.isnan(x), places, NOWHERE)
        return [largest.squeeze(axes), winners.min(axes, initial=NOWHERE)]


class Moments(TwoPassReducer):
    """The mean and the variance, in one pass.

    `E[x^2] - mean^2` cancels, so this is Welford's method. Its running mean would stall once the
    updates fell below a large mean's last place, so that is held as a pivot and an offset. The
    state is the count, the pivot, the offset, and the sum of squared distances from the mean.
    """

    def start(self) -> State:
        return [constant(0, self.dtype)] * 4

    def step(self, state: State, values: State) -> State:
        count, pivot, offset, squares = state
        pivot = select(count > 0, pivot, values[0])
        x = values[0] - pivot
        moved = offset + (x - offset) * (1 / (count + 1))
        return [count + 1, pivot, moved, squares + (x - offset) * (x - moved)]

    def merge(self, a: State, b: State) -> State:
        count, origin = a[0] + b[0], select(a[0] > 0, a[1], b[1])
        gap = (b[1] - origin) + (b[2] - a[2])
        shift = gap * (b[0] / call("maximum", count, 1))
        offset = a[2] + shift
        pivot = origin + offset  # A run's first value may have been far from the mean.
        return [count, pivot, offset - (pivot - origin), a[3] + b[3] + shift * a[0] * gap]

    def merge_all(self, states: Sequence[State]) -> State:
        """Take three passes over the states: for a pivot, for the mean, and for the squares."""
        if len(states) <= 2:
            return super().merge_all(states)
        count = _sum(state[0] for state in states)
        divisor = call("maximum", count, 1)
        origin = _sum(n * (1 / divisor) * pivot for n, pivot, _, _ in states)
        gaps = [(n, (pivot - origin) + offset) for n, pivot, offset, _ in states]
        offset = _sum(n * gap for n, gap in gaps) / divisor
        between = (n * (gap - offset) * (gap - offset) for n, gap in gaps)
        return [count, origin, offset, _sum([*(state[3] for state in states), *between])]

    def for_run(self, length: int) -> Reducer:
        return ShiftedSums(self.dtype) if length <= _MOST_SHIFTED else super().for_run(length)

    def finish(self, state: State) -> State:
        count, pivot, offset, squares = state
        return [pivot + offset, squares / count]

    def first_pass(self) -> Reducer:
        return Total(self.dtype)

    def first_term(self, value: Scalar, leading: Scalar) -> Scalar:
        return value - leading  # Equal values then give an exact pivot, however large they are.

    def pivot(self, first: Scalar, leading: Scalar, count: Scalar) -> Scalar:
        return leading + first / count

    def terms(self, value: Scalar, pivot: Scalar) -> State:
        return [value - pivot, (value - pivot) * (value - pivot)]

    def from_sums(self, pivot: Scalar, sums: State, count: Scalar) -> State:
        offset = sums[0] / count  # What rounding took from the pivot.
        return [pivot + offset, call("maximum", sums[1] / count - offset * offset, 0)]

    def evaluate(self, values: Sequence[Array], axes: tuple[int, ...]) -> Sequence[Array]:
        x = values[0].astype(np.float64)
        count = np.prod([x.shape[axis] for axis in axes])
        mean = x.sum(axes, keepdims=True) / count
        return [mean.squeeze(axes), np.square(x - mean).sum(axes) / count]


class ShiftedSums(Reducer):
    """Finishes as a state of `Moments`, at four operations for each element and no division.

    The state is the count, the first value, and the sums of the distances from that and of their
    squares. The first value may be an outlier, but it is part of the variance: so cancellation
    multiplies the rounding error by no more than the count, which must be small. Values are
    scaled by `_SHRINK`, so that the squares overflow no sooner than the moments themselves.
    """

    def start(self) -> State:
        return [constant(0, self.dtype)] * 4

    def step(self, state: State, values: State) -> State:
        count, pivot, total, squares = state
        pivot = select(count > 0, pivot, values[0] * _SHRINK)
        x = values[0] * _SHRINK + -pivot
        return [count + 1, pivot, total + x, squares + x * x]

    def merge(self, a: State, b: State) -> State:
        pivot = select(a[0] > 0, a[1], b[1])
        gap = b[1] - pivot
        moved = b[2] + b[0] * gap
        return [a[0] + b[0], pivot, a[2] + moved, a[3] + b[3] + gap * (b[2] + moved)]

    def finish(self, state: State) -> State:
        count, pivot, total, squares = state
        offset = total * (1 / select(count > 0, count, 1))
        squares, grow = call("maximum", squares + -total * offset, 0), 1 / _SHRINK
        return [count, pivot * grow, offset * grow, squares * grow**2]


class LesserExponentials(Reducer):
    """The largest value, and `sum(exp(x - largest)) - 1`, in one pass (online softmax).

    The 1 is the largest value's own term. Leaving it out keeps the other terms accurate when they
    are tiny, so that log-softmax can use `log1p`.
    """

    def start(self) -> State:
        # A finite start keeps a value of -inf from giving exp(-inf + inf).
        return [constant(float(np.finfo(self.dtype).min), self.dtype), constant(-1, self.dtype)]

    def merge(self, a: State, b: State) -> State:
        ratio, rises = call("exp", -abs(a[0] - b[0])), b[0] > a[0]
        rest = select(rises, b[1], a[1]) + (select(rises, a[1], b[1]) + 1) * ratio
        return [call("maximum", a[0], b[0]), rest]

    def step(self, state: State, values: State) -> State:
        return self.merge(state, [values[0], constant(0, self.dtype)])

    def finish(self, state: State) -> State:
        largest, rest = state
        return [largest, rest + (largest - largest)]  # An infinity makes the sum NaN.

    def evaluate(self, values: Sequence[Array], axes: tuple[int, ...]) -> Sequence[Array]:
        largest = values[0].max(axes, keepdims=True, initial=np.finfo(self.dtype).min)
        gaps = values[0] - largest
        lesser = np.exp(gaps).sum(axes, np.float64, where=gaps != 0)
        return [largest.squeeze(axes), lesser + ((gaps == 0).sum(axes) - 1)]


class Exponentials(LesserExponentials, TwoPassReducer):
    """The largest value and `sum(exp(x - largest))`, which are what softmax needs."""

    def finish(self, state: State) -> State:
        largest, rest = super().finish(state)
        return [largest, rest + 1]

    def first_pass(self) -> Reducer:
        return Largest(self.dtype)

    def pivot(self, first: Scalar, leading: Scalar, count: Scalar) -> Scalar:
        return call("maximum", first, self.start()[0])

    def terms(self, value: Scalar, pivot: Scalar) -> State:
        return [call("exp", value - pivot)]

    def from_sums(self, pivot: Scalar, sums: State, count: Scalar) -> State:
        return [pivot, sums[0]]

    def evaluate(self, values: Sequence[Array], axes: tuple[int, ...]) -> Sequence[Array]:
        largest, rest = super().evaluate(values, axes)
        return [largest, rest + 1]


class WeightedExponentials(Reducer):
    """The largest score, `sum(exp(score - largest))`, and that sum with a value for each term.

    An attention kernel takes the steps itself. This merges the states of parts of the keys.
    """

    def start(self) -> State:
        return [constant(x, self.dtype) for x in (float(np.finfo(self.dtype).min), 0, 0)]

    def merge(self, a: State, b: State) -> State:
        ratio, rises = call("exp", -abs(a[0] - b[0])), b[0] > a[0]
        pairs = zip(a[1:], b[1:], strict=True)
        sums = (select(rises, y, x) + select(rises, x, y) * ratio for x, y in pairs)
        return [call("maximum", a[0], b[0]), *sums]

    def __str__(self) -> str:
        return "merged attention"


@dataclass(frozen=True)
class Partial(Reducer):
    """The first half of a split reduction: it runs `base`, but returns the unfinished state."""

    base: Reducer

    def start(self) -> State:
        return self.base.start()

    def step(self, state: State, values: State) -> State:
        return self.base.step(state, values)

    def merge(self, a: State, b: State) -> State:
        return self.base.merge(a, b)

    def merge_all(self, states: Sequence[State]) -> State:
        return self.base.merge_all(states)

    def __str__(self) -> str:
        return f"partial {self.base}"


class Merge(Partial):
    """The second half of a split reduction: it merges states of `base`, and finishes them."""

    def step(self, state: State, values: State) -> State:
        return self.base.merge(state, values)

    def finish(self, state: State) -> State:
        return self.base.finish(state)

    def __str__(self) -> str:
        return f"merged {self.base}"


def _sum(terms: Iterable[Scalar]) -> Scalar:
    total: Scalar = functools.reduce(operator.add, terms)
    return total


def lowest(dtype: DType) -> float:
    return -np.inf if is_float(dtype) else 0 if dtype.kind == "b" else np.iinfo(dtype).min


def highest(dtype: DType) -> float:
    return np.inf if is_float(dtype) else 1 if dtype.kind == "b" else np.iinfo(dtype).max
