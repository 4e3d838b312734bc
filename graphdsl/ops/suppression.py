"""Non-maximum suppression, which keeps the best of each group of boxes that overlap.

For each picture and class, the boxes that pass the score threshold are listed and sorted. One
thread then takes them in order, and compares each with those that it has kept until one overlaps.
So the work follows the number of candidates, and nothing is stored for a pair of boxes.
"""

import math
from collections.abc import Callable

import graphdsl.limits as limits
from graphdsl.compiler.ordering.compaction import select_where
from graphdsl.compiler.ordering.permutations import Keys, Rows, key_of, sorted_places, stored
from graphdsl.errors import ShapeError
from graphdsl.ir.index import Index, Shape, product
from graphdsl.ir.reducers import Largest
from graphdsl.ir.scalar import (
    Assignment,
    Break,
    Load,
    Scalar,
    call,
    cast,
    constant,
    guard,
    number,
    select,
)
from graphdsl.ir.shapes import describe, unflatten
from graphdsl.ir.tensor import INT64, UINT64, DType, Tensor, computed_as
from graphdsl.ops.core.lowering import (
    Indices,
    expect_float,
    look_up,
    map_over,
    measure,
    read,
    reduce_over,
    require,
    same_size,
    update,
)
from graphdsl.ops.core.operator import operator
from graphdsl.ops.selection import coordinate_of

_AREA = 4
"""A box is stored as its two least coordinates, its two greatest, and then its area."""


@operator
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    center_point_box: bool = False,
) -> Tensor:
    """Keep boxes, best first, unless they overlap a kept box of their picture and class.

    `boxes` is `[batch, boxes, 4]` and `scores` is `[batch, classes, boxes]`. A box is two opposite
    corners in either order, or with `center_point_box` its centre and then its two sizes. It is
    dropped if its intersection over union with a kept box exceeds `iou_threshold`, which is 0 by
    default, or if its score does not exceed `score_threshold`. By default there is no such
    threshold, and no limit on the number of boxes.

    The result has an int64 row `[picture, class, box]` for each box that is kept, by picture, then
    by class, then by falling score. The first of a tie comes first.
    """
    rows, count = _checked_sizes(boxes, scores)
    real = computed_as(boxes.dtype)
    limit = _one_number(max_output_boxes_per_class, "max_output_boxes_per_class", INT64)
    overlap = _one_number(iou_threshold, "iou_threshold", real)
    least = _one_number(score_threshold, "score_threshold", computed_as(scores.dtype))

    most, largest, candidate = _candidates(scores, rows, count, least)
    room = most if limit is None else measure(call("minimum", call("maximum", limit, 0), largest))
    ranked = _ranked(scores, rows, most, candidate)
    corners = _corners(boxes, count, center_point_box)

    def suppresses(picture: Index, kept: Scalar, box: Scalar) -> Scalar:
        def compare(a: Index, b: Index) -> Scalar:
            first, second = ([corners((picture, x), k) for k in range(_AREA + 1)] for x in (a, b))
            return _overlap(first, second, constant(0, real) if overlap is None else overlap)

        return look_up(box, count, lambda b: look_up(kept, count, lambda a: compare(a, b)))

    return _listed(_kept(rows, most, room, ranked, suppresses))


def _checked_sizes(boxes: Tensor, scores: Tensor) -> tuple[Shape, Index]:
    """Return the numbers of pictures and of classes, and the number of boxes."""
    expect_float(boxes, "boxes")
    expect_float(scores, "scores")
    message = (
        f"the boxes {describe(boxes.shape)} must be [batch, boxes, 4], and the scores "
        f"{describe(scores.shape)} must be [batch, classes, boxes]"
    )
    if len(boxes.shape) != 3 or len(scores.shape) != 3:
        raise ShapeError(message)
    same_size(boxes.shape[2], 4, message)
    batch = same_size(boxes.shape[0], scores.shape[0], message)
    count = same_size(boxes.shape[1], scores.shape[2], message)
    require(f"there may be at most {limits.SORTED:,} boxes", limits.SORTED - count)
    return (batch, scores.shape[1]), count


def _one_number(tensor: Tensor | None, what: str, dtype: DType) -> Scalar | None:
    if tensor is None:
        return None
    same_size(product(tensor.shape), 1, f"{what} must be one number, not {describe(tensor.shape)}")
    value = read(tensor, [0] * len(tensor.shape))
    return cast(call("minimum", value, 2**63 - 1) if value.dtype == UINT64 else value, dtype)


def _candidates(
    scores: Tensor, rows: Shape, count: Index, least: Scalar | None
) -> tuple[Index, Scalar, Rows]:
    """List the boxes of each row whose scores exceed `least`, filled up with -1.

    Returns the lists' length, as a size and as a value that is known before it, and the lists.
    """
    if least is None:
        return count, number(count, INT64), lambda _, i: number(i, INT64)
    passing = select_where(rows, count, lambda row, i: Load(scores, (*row, i)) > least)
    (longest,) = reduce_over((), rows, Largest(INT64), lambda _, row: passing.count(row))
    largest = call("maximum", Load(longest, ()), 0)
    most = measure(largest)
    return most, largest, passing.places(most)


def _ranked(scores: Tensor, rows: Shape, most: Index, candidate: Rows) -> Rows:
    """Return each row's candidates by falling score, and after them its -1s."""

    def key(row: Indices, i: Index) -> Scalar:
        box = candidate(row, i)
        score = look_up(box, scores.shape[2], lambda x: Load(scores, (*row, x)))
        last = key_of(constant(-math.inf, scores.dtype), scores.dtype, descending=True)
        return select(box < 0, last, key_of(score, scores.dtype, descending=True))

    order = sorted_places(Keys(rows, most, 8 * scores.dtype.itemsize, key))
    return lambda row, i: look_up(order(row, i), most, lambda x: candidate(row, x))


def _corners(boxes: Tensor, count: Index, is_centred: bool) -> Rows:
    """Return each box's fields, stored so that every comparison sees them rounded alike."""

    def field(box: Indices, which: Index) -> Scalar:
        given = [Load(boxes, (*box, k)) for k in range(4)]
        pairs = [(given[0], given[2]), (given[1], given[3])]
        if is_centred:
            lows, highs = ([x + size * half for x, size in pairs] for half in (-0.5, 0.5))
        else:
            lows, highs = ([call(end, *x) for x in pairs] for end in ("minimum", "maximum"))
        value = (highs[0] - lows[0]) * (highs[1] - lows[1])
        for place, each in reversed(list(enumerate(lows + highs))):
            value = guard([place - which], each, value)
        return value

    return stored((boxes.shape[0], count), _AREA + 1, computed_as(boxes.dtype), field)


def _overlap(a: list[Scalar], b: list[Scalar], threshold: Scalar) -> Scalar:
    """Whether two boxes meet, and their intersection over union exceeds `threshold`."""

    def span(axis: int) -> Scalar:
        low = select(a[axis] < b[axis], b[axis], a[axis])
        high = select(b[axis + 2] < a[axis + 2], b[axis + 2], a[axis + 2])
        return select(low < high, high - low, 0)

    area = span(0) * span(1)
    # The choice keeps the product out of a fused multiply-add, which would round differently.
    shared = select(area > 0, area, 0)
    return call("and", shared > 0, shared / (a[_AREA] + b[_AREA] - shared) > threshold)


def _kept(
    rows: Shape,
    most: Index,
    room: Index,
    ranked: Rows,
    suppresses: Callable[[Index, Scalar, Scalar], Scalar],
) -> Tensor:
    """Return the boxes that each row keeps, in `room` slots of which the unused hold -1.

    Each candidate walks along the slots, until a box in one suppresses it or it takes a free one.
    """

    def statement(slots: Tensor, row: Indices, step: Indices) -> Scalar:
        box, slot = ranked(row, step[0]), Load(slots, (*row, step[1]))
        is_free = slot < 0
        is_finished = call("or", box < 0, Load(slots, (*row, room - 1)) >= 0)
        is_settled = call("or", is_free, suppresses(row[0], slot, box))
        return Break(Assignment(slot, select(is_free, box, slot)), (is_finished, is_settled))

    free = map_over((*rows, room), INT64, lambda _: constant(-1, INT64))
    return update(free, rows, [most, room], statement)


def _listed(slots: Tensor) -> Tensor:
    """Return a row `[picture, class, box]` for each slot that is used."""
    shape, total = slots.shape, product(slots.shape)
    if 0 in shape:
        return map_over((0, 3), INT64, lambda _: constant(0, INT64))
    used = select_where((), total, lambda _, i: Load(slots, unflatten(i, shape)) >= 0)
    count = measure(used.count(()))
    places = used.places(count)

    def entry(place: Index, column: Index) -> Scalar:
        box = Load(slots, unflatten(place, shape))
        return guard([column - 2], box, coordinate_of(place, shape, column))

    return map_over(
        (count, 3), INT64, lambda at: look_up(places((), at[0]), total, lambda i: entry(i, at[1]))
    )
