"""Branches and loops that the data decides.

A function that is passed to one is called while the graph is declared, and its operators are
recorded like any others. Only the records that end a branch, and start and end a loop, are special.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from graphdsl.errors import ArgumentTypeError, ShapeError
from graphdsl.graph.arguments import as_array, as_bool, as_size
from graphdsl.ir.index import Index, Symbolic
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import BOOL, INT64, DType, is_float
from graphdsl.ops.core import control
from graphdsl.ops.core.expression import Expression, scope_of, tensor_of
from graphdsl.ops.core.nesting import form_of, leaves_of, with_leaves
from graphdsl.ops.core.operator import is_stored_double, users_line
from graphdsl.ops.core.promotion import float_beside
from graphdsl.ops.core.registry import public
from graphdsl.ops.fills import fill_value_constant
from graphdsl.ops.gathering import take
from graphdsl.ops.tracing import as_expression, builder_for

_rounds: ContextVar[tuple[Expression, ...]] = ContextVar("rounds", default=())


@public
def cond(
    condition: Any,
    true_fn: Callable[..., Any],
    false_fn: Callable[..., Any],
    *operands: Any,
    name: str | None = None,
) -> Any:
    """`true_fn(*operands)` if `condition`, one bool, holds, and else `false_fn(*operands)`.

        y = dml.cond(x.sum() > 0, lambda: x @ w, lambda: x[:1])

    A run computes only the side that it takes. Each function returns an expression, or tuples,
    lists and dicts of them, with the other's types and ranks. Where their sizes differ, the result
    has a size from data.
    """
    _expect_functions("cond", true_fn, false_fn)
    if isinstance(condition, bool | np.bool_):
        return (true_fn if condition else false_fn)(*operands)
    condition = _as_condition("cond", condition)
    with scope_of(condition).graph.guarded():
        first = true_fn(*operands)
    with scope_of(condition).graph.guarded():
        second = false_fn(*operands)
    _expect_same_form("cond", "true_fn gives", first, "false_fn gives", second)
    pairs = list(zip(leaves_of(first), leaves_of(second), strict=True))
    types = [_joint_type(pair, [condition, *leaves_of([first, second])]) for pair in pairs]
    arms = (
        [_typed(x[arm], y, condition) for x, y in zip(pairs, types, strict=True)] for arm in (0, 1)
    )
    return with_leaves(first, control.branch(condition, *arms, name=name) if pairs else [])


@public
def while_loop(
    cond_fn: Callable[[Any], Any],
    body_fn: Callable[[Any], Any],
    initial: Any,
    *,
    name: str | None = None,
) -> Any:
    """Repeat `value = body_fn(value)` from `initial`, while `cond_fn(value)` holds.

        n, root = dml.while_loop(
            lambda v: abs(v[1] * v[1] - x).max() > 1e-4,
            lambda v: (v[0] + 1, (v[1] + x / v[1]) / 2),
            (0, x),
        )

    The value is an expression, or tuples, lists and dicts of them. Each keeps its type and rank. If
    a size changes, it becomes a size from data, and the functions are called again with that.
    """
    _expect_functions("while_loop", cond_fn, body_fn)
    start = _as_carried("while_loop", initial, [])

    def body(_: Expression, carried: list[Expression]) -> tuple[Any, list[Expression], list[Any]]:
        result = body_fn(with_leaves(initial, carried))
        following = _as_following("while_loop", initial, result, carried, start[0])
        return cond_fn(with_leaves(initial, following)), following, []

    going = cond_fn(with_leaves(initial, start))
    return with_leaves(initial, repeat(start[0], start, body, condition=going, name=name))


@public
def scan(
    fn: Callable[[Any, Any], Any],
    initial: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
    *,
    name: str | None = None,
) -> tuple[Any, Any]:
    """Repeat `carry, y = fn(carry, x)` for each `x` along the first axis of `xs`.

        last, averages = dml.scan(lambda mean, x: (0.9 * mean + 0.1 * x,) * 2, xs[0], xs)

    Returns the last carry, and every `y` stacked along a new first axis. Each of the three may be
    tuples, lists and dicts of expressions, or None. With no `xs`, give `length`, which may be
    symbolic. With `reverse` the last `x` comes first, and each `y` keeps the place of its `x`.
    """
    _expect_functions("scan", fn)
    start = _as_carried("scan", initial, others := [*leaves_of(xs), length])
    like = next(x for x in (*start, *others) if isinstance(x, Expression))
    scanned = [_typed(x, _joint_type([x], [like, *start]), like) for x in leaves_of(xs)]
    if not all(x.ndim for x in scanned) or (length is None and not scanned):
        raise ShapeError(f"{_title('scan')}: it needs xs, each with a first axis, or else a length")
    lengths = [x.shape[0] for x in scanned] + (
        [] if length is None else [as_size(length, "length")]
    )
    is_reversed = as_bool(reverse, "reverse")

    def step(index: Expression, carry: Any) -> tuple[Any, Any, Any]:
        place = lengths[0] - 1 - index if is_reversed else index
        result = fn(carry, with_leaves(xs, [_item(x, place) for x in scanned]))
        carry, y = _as_results("scan", result, "carry", "y")
        return None, carry, y

    last, ys = _repeat_nests("scan", like, initial, start, step, counts=lengths, name=name)
    return last, with_leaves(ys, [x[::-1] for x in leaves_of(ys)]) if is_reversed else ys


@public
def loop(
    fn: Callable[[Any, Any], Any],
    initial: Any,
    count: Any = None,
    condition: Any = None,
    *,
    name: str | None = None,
) -> tuple[Any, Any]:
    """Repeat `going, value, y = fn(index, value)`, up to `count` times or until `going` fails.

        last, powers = dml.loop(lambda i, v: (v.max() < 100, v * 2, v + i), x, 10, condition=True)

    This is the general loop. It returns the last value, and every `y` stacked along a new first
    axis. `condition` says whether to take the first round. Without one, `going` is ignored.
    """
    _expect_functions("loop", fn)
    start = _as_carried("loop", initial, [condition, count])
    like = next(x for x in (*start, condition, count) if isinstance(x, Expression))
    if count is None and condition is None:
        raise ArgumentTypeError(f"{_title('loop')}: it needs a count, a condition or both")

    def step(index: Expression, value: Any) -> Sequence[Any]:
        return _as_results("loop", fn(index, value), "going", "value", "y")

    counts = [] if count is None else [as_size(count, "count")]
    return _repeat_nests(
        "loop", like, initial, start, step, counts=counts, condition=condition, name=name
    )


def repeat(
    like: Expression,
    initial: Sequence[Expression],
    body: Callable[[Expression, list[Expression]], tuple[Any, list[Expression], list[Expression]]],
    *,
    counts: Sequence[Index] = (),
    condition: Any = None,
    name: str | None = None,
) -> list[Expression]:
    """Declare a loop in the graph of `like`, and return its last values and then its stacked rows.

    `body(round, carried)` returns whether to go on, the next values and this round's rows. The loop
    ends when `counts`, which must be equal, are reached, or when any `condition` fails. `body` is
    called again for as long as it changes sizes that were taken to be fixed.
    """
    varying: list[tuple[int, int]] = []
    while True:
        index, *carried = control.loop_start(builder_for(like), initial, varying)
        token = _rounds.set((*_rounds.get(), index))
        try:
            with scope_of(like).graph.guarded():
                going, following, rows = body(index, carried)
        finally:
            _rounds.reset(token)
        changed = [
            (place, axis)
            for place, (old, new) in enumerate(zip(carried, following, strict=True))
            for axis, (a, b) in enumerate(zip(old.shape, new.shape, strict=False))
            if a != b and (place, axis) not in varying
        ]
        if not changed:
            break
        varying += changed
    is_counted = condition is None or (counts and condition is True and going is True)
    given = () if is_counted else (condition, going)
    conditions = [_as_condition("a loop", x, like) for x in given]
    if not following and not rows:
        return []
    return control.loop_end(index, following, rows, conditions, counts, name=name)


def open_rounds(like: Expression) -> list[Expression]:
    """Return the round of each loop whose body is being declared in the graph of `like`."""
    return [x for x in _rounds.get() if scope_of(x) is scope_of(like)]


def _repeat_nests(
    kind: str,
    like: Expression,
    initial: Any,
    start: Sequence[Expression],
    step: Callable[[Expression, Any], Sequence[Any]],
    **options: Any,
) -> tuple[Any, Any]:
    """`repeat` for `going, value, y = step(round, value)`, where `value` and `y` may be nested.

    `start` has the expressions for the values in `initial`.
    """
    forms = []

    def body(
        index: Expression, carried: list[Expression]
    ) -> tuple[Any, list[Expression], list[Expression]]:
        going, value, y = step(index, with_leaves(initial, carried))
        forms.append(y)
        rows = [_typed(x, _joint_type([x], [like, *carried]), like) for x in leaves_of(y)]
        return going, _as_following(kind, initial, value, carried, like), rows

    results = repeat(like, start, body, **options)
    last, stacks = results[: len(start)], results[len(start) :]
    return with_leaves(initial, last), with_leaves(forms[-1], stacks)


def _as_results(kind: str, result: Any, *names: str) -> Sequence[Any]:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise ArgumentTypeError(
            f"{_title(kind)}: fn must return ({', '.join(names)}), not {form_of(result)}"
        )
    return result


def _item(xs: Expression, place: Expression) -> Expression:
    if xs.shape[0] == 0:  # There is no round, but the body must still be declared.
        return fill_value_constant(builder_for(xs), xs.shape[1:], xs.dtype, 0)
    return take(xs, place, 0, "clamp")


def _title(kind: str) -> str:
    return f"{kind} ({users_line()})"


def _expect_functions(kind: str, *functions: Any) -> None:
    for function in functions:
        if not callable(function):
            raise ArgumentTypeError(
                f"{_title(kind)}: it takes functions, such as lambdas, not {function!r}"
            )


def _expect_same_form(kind: str, here: str, first: Any, there: str, second: Any) -> None:
    if form_of(first) != form_of(second):
        raise ArgumentTypeError(
            f"{_title(kind)}: {here} {form_of(first)}, but {there} {form_of(second)}"
        )


def _as_condition(kind: str, value: Any, like: Expression | None = None) -> Expression:
    """Return a bool that has one element as one with no axes."""
    if like is not None and isinstance(value, bool | np.bool_):
        return as_expression(value, [like], BOOL)
    if not isinstance(value, Expression) or value.dtype != BOOL:
        raise ArgumentTypeError(
            f"{_title(kind)}: its condition must be a bool expression, such as x.sum() > 0, "
            f"not {value!r}"
        )
    if isinstance(value.size, int) and value.size != 1:
        raise ShapeError(
            f"{_title(kind)}: its condition is {describe(value.shape)}, but must be one bool; "
            "use .any() or .all()"
        )
    return value.reshape(()) if value.ndim else value


def _as_carried(kind: str, initial: Any, others: Sequence[Any]) -> list[Expression]:
    leaves = leaves_of(initial)
    beside = [x for x in (*leaves, *others) if isinstance(x, Expression)]
    if not beside:
        raise ArgumentTypeError(
            f"{_title(kind)}: one of its values must be an Expression; an array becomes one "
            "through builder.constant"
        )
    return [_typed(x, _joint_type([x], beside), beside[0]) for x in leaves]


def _as_following(
    kind: str, initial: Any, result: Any, carried: Sequence[Expression], like: Expression
) -> list[Expression]:
    _expect_same_form(kind, "it starts with", initial, "its function gives", result)
    return [_typed(x, old.dtype, like) for x, old in zip(leaves_of(result), carried, strict=True)]


def _has_own_type(value: Any) -> bool:
    return isinstance(value, Expression) and not is_stored_double(value)


def _joint_type(values: Sequence[Any], beside: Sequence[Any]) -> DType:
    """Return the type for values that meet: an expression's, or else the one for such numbers."""
    for value in filter(_has_own_type, values):
        return tensor_of(value).dtype
    types = [_type_of(x) for x in values]
    if any(map(is_float, types)):
        return float_beside([x.dtype for x in beside if _has_own_type(x)])
    return np.result_type(*types)


def _type_of(value: Any) -> DType:
    if isinstance(value, Symbolic):
        return INT64
    return value.dtype if isinstance(value, Expression) else as_array(value, "a value").dtype


def _typed(value: Any, dtype: DType, like: Expression) -> Expression:
    """Return a number, a size, an array or a float64 weight as an expression of this type."""
    if isinstance(value, Symbolic):
        return fill_value_constant(builder_for(like), [], dtype, value)
    expression = as_expression(value, [like], dtype)
    return expression.astype(dtype) if is_stored_double(expression) else expression
