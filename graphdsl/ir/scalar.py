"""Scalar expressions: how one element is computed from elements of other tensors.

They are hash-consed, so a value that is used twice is computed once. No scalar is float16 or
bfloat16: a load widens those and a store narrows them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias, TypeGuard, Union

import numpy as np

from graphdsl.ir.functions import COMPARISONS, FUNCTIONS
from graphdsl.ir.index import Index, Replacements, Symbolic, Variable, high, substitute, variables
from graphdsl.ir.interned import Interned
from graphdsl.ir.shapes import Conditions, unproven
from graphdsl.ir.tensor import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT16,
    UINT32,
    DType,
    Tensor,
    computed_as,
    is_bfloat16,
    is_narrow_float,
)

Value: TypeAlias = Union["Scalar", float]


class Scalar(metaclass=Interned):
    """One element's value. Python's operators build larger ones, and accept plain numbers."""

    def __init__(
        self, dtype: DType, operands: tuple[Scalar, ...] = (), indices: tuple[Index, ...] = ()
    ) -> None:
        self.dtype, self.operands, self.indices = dtype, operands, indices
        self.depth: int = 1 + max((operand.depth for operand in operands), default=0)
        self.variables: frozenset[Variable] = frozenset().union(
            *(operand.variables for operand in operands), *map(variables, indices)
        )

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        """Return the same operation applied to other operands and indices, simplified."""
        return self

    def __bool__(self) -> bool:
        raise TypeError(
            "a scalar has no value yet, so Python's if, and, or, min and max cannot work on it; "
            'use select(condition, a, b), call("and", a, b) or call("maximum", a, b)'
        )

    def __add__(self, other: Value) -> Scalar:
        return call("add", self, other)

    def __radd__(self, other: float) -> Scalar:
        return call("add", other, self)

    def __sub__(self, other: Value) -> Scalar:
        return call("subtract", self, other)

    def __rsub__(self, other: float) -> Scalar:
        return call("subtract", other, self)

    def __mul__(self, other: Value) -> Scalar:
        return call("multiply", self, other)

    def __rmul__(self, other: float) -> Scalar:
        return call("multiply", other, self)

    def __truediv__(self, other: Value) -> Scalar:
        return call("divide", self, other)

    def __rtruediv__(self, other: float) -> Scalar:
        return call("divide", other, self)

    def __neg__(self) -> Scalar:
        return call("negate", self)

    def __abs__(self) -> Scalar:
        return call("abs", self)

    def __lt__(self, other: Value) -> Scalar:
        return call("less", self, other)

    def __le__(self, other: Value) -> Scalar:
        return call("less_equal", self, other)

    def __gt__(self, other: Value) -> Scalar:
        return call("less", other, self)

    def __ge__(self, other: Value) -> Scalar:
        return call("less_equal", other, self)


class Constant(Scalar):
    """A number, identified by its bits so that -0.0 and NaN keep their own identity."""

    def __init__(self, dtype: DType, bits: bytes) -> None:
        super().__init__(dtype)
        self.value: float = np.frombuffer(bits, dtype)[0].item()

    def __repr__(self) -> str:
        return str(self.dtype.type(self.value))


class Load(Scalar):
    """An element of a tensor. Its indices lie inside the tensor wherever it is evaluated."""

    def __init__(self, tensor: Tensor, indices: tuple[Index, ...]) -> None:
        assert len(indices) == len(tensor.shape)
        super().__init__(computed_as(tensor.dtype), (), indices)
        self.tensor = tensor

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        return Load(self.tensor, tuple(indices))

    def substituted(self, replacements: Replacements) -> Load:
        """Return the load with variables replaced in its indices."""
        return Load(self.tensor, tuple(substitute(x, replacements) for x in self.indices))

    def __repr__(self) -> str:
        return f"{self.tensor.name}{list(self.indices)}"


class IndexValue(Scalar):
    """An index or a size, used as a number."""

    def __init__(self, index: Symbolic) -> None:
        super().__init__(INT64, (), (index,))

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        return number(indices[0], INT64)

    def __repr__(self) -> str:
        return f"({self.indices[0]})"


class Slot(Scalar):
    """A placeholder for a value that a kernel template supplies, such as an epilogue's sum."""

    def __init__(self, name: str, dtype: DType) -> None:
        super().__init__(dtype)
        self.name = name

    def __repr__(self) -> str:
        return self.name


class Call(Scalar):
    """The application of one of the functions in `graphdsl.ir.functions`."""

    def __init__(self, function: str, operands: tuple[Scalar, ...], dtype: DType) -> None:
        super().__init__(dtype, operands)
        self.function = function

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        base, last = operands[0], operands[-1]
        if self.function == "pow" and isinstance(last, Constant) and last.value in (2, 3):
            return base * base if last.value == 2 else base * base * base
        return Call(self.function, tuple(operands), self.dtype)

    def __repr__(self) -> str:
        return f"{self.function}({', '.join(map(repr, self.operands))})"


class Guard(Scalar):
    """`inside` where conditions on the indices hold, and `outside` elsewhere.

    Zero padding is a guard: `x[i - 1] if i - 1 >= 0 else 0`. Unlike with `select`, the side that is
    not taken is not evaluated, so it may point outside a tensor.
    """

    def __init__(self, conditions: Conditions, inside: Scalar, outside: Scalar) -> None:
        super().__init__(inside.dtype, (inside, outside), conditions)

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        return guard(indices, *operands)

    def __repr__(self) -> str:
        conditions = " and ".join(f"{condition} >= 0" for condition in self.indices)
        return f"({self.operands[0]} if {conditions} else {self.operands[1]})"


class Lookup(Scalar):
    """`body`, with `variable` set to a position that is computed from data.

    A gather is a lookup: `table[j] where j = indices[i]`. The position is clamped to the variable's
    range, so no data can make a load leave its tensor. If `checked` names an operator, a position
    outside the range is also reported as that operator's error.
    """

    def __init__(self, variable: Variable, position: Scalar, body: Scalar, checked: str) -> None:
        super().__init__(body.dtype, (position, body), (variable.extent,))
        self.variable, self.checked = variable, checked
        self.variables -= {variable}

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        return Lookup(self.variable, operands[0], operands[1], self.checked)

    def __repr__(self) -> str:
        return f"({self.operands[1]} where {self.variable} = {self.operands[0]})"


class InnerProduct(Scalar):
    """The sum over `k` of `input` times a packed filter, whose first element is `filter`.

    It is a contraction that has been fused into its reader. Only a `TiledDepthwise` has one.
    """

    def __init__(self, k: Variable, input: Scalar, filter: Load) -> None:
        super().__init__(input.dtype, (input, filter), (k.extent,))
        self.k, self.input, self.filter = k, input, filter
        self.variables -= {k}

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        input, filter = operands
        assert isinstance(filter, Load)
        return InnerProduct(self.k, input, filter)

    def __repr__(self) -> str:
        return f"(sum over {self.k} < {self.k.extent} of {self.input} * {self.filter})"


class Assignment(Scalar):
    """Stores `value` at `target`, and evaluates to `value`. Only an `Update` has one.

    `value` may itself be an assignment, as in `a[i] := b[j] := b[j] + 1`.
    """

    def __init__(self, target: Load, value: Scalar) -> None:
        super().__init__(value.dtype, (target, value))
        self.target, self.value = target, value

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        target, value = operands
        assert isinstance(target, Load)
        return Assignment(target, value)

    def __repr__(self) -> str:
        return f"{self.target} := {self.value}"


class Break(Scalar):
    """An `Update`'s whole statement, with a condition for each of its ordered loops.

    The conditions see the output as it was before the statement. If one holds, this step is the
    last of its loop, and of the loops inside that.
    """

    def __init__(self, statement: Scalar, conditions: tuple[Scalar, ...]) -> None:
        super().__init__(statement.dtype, (statement, *conditions))
        self.statement, self.conditions = statement, conditions

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        return Break(operands[0], tuple(operands[1:]))

    def __repr__(self) -> str:
        return f"{self.statement}, then break if {list(self.conditions)}"


def split_break(statement: Scalar) -> tuple[Scalar, tuple[Scalar, ...]]:
    """Return an `Update`'s statement without any `Break`, and the conditions of that."""
    if isinstance(statement, Break):
        return statement.statement, statement.conditions
    return statement, ()


def constant(value: float, dtype: DType) -> Constant:
    dtype = computed_as(dtype)
    with np.errstate(over="ignore"):
        return Constant(dtype, np.array(value, dtype).tobytes())


def number(index: Index, dtype: DType) -> Scalar:
    """Return an index or a size as a scalar of type `dtype`."""
    return constant(index, dtype) if isinstance(index, int) else cast(IndexValue(index), dtype)


def as_index(value: Scalar) -> Index:
    """Return the index that `number` made an int64 of."""
    return int(value.value) if isinstance(value, Constant) else value.indices[0]


def call(function: str, *operands: Value) -> Scalar:
    assert function in FUNCTIONS, f"ir/functions.py has no function {function!r}"
    values = _same_type(operands)
    return Call(function, values, BOOL if function in COMPARISONS else values[0].dtype)


def select(condition: Scalar, chosen: Value, otherwise: Value) -> Scalar:
    assert isinstance(condition, Scalar), '`a == b` compares nodes; write call("equal", a, b)'
    values = _same_type([chosen, otherwise])
    return Call("select", (condition, *values), values[0].dtype)


def guard(conditions: Iterable[Index], inside: Value, outside: Value) -> Scalar:
    """Return a `Guard`, or just one of its sides if the conditions can be decided already."""
    inside, outside = _same_type([inside, outside])
    open_conditions = unproven(conditions)
    if any(high(condition) < 0 for condition in open_conditions):
        return outside
    return Guard(open_conditions, inside, outside) if open_conditions else inside


def cast(value: Scalar, dtype: DType) -> Scalar:
    """Return `value` as `dtype`. A cast to a narrow float rounds, but gives a float32 scalar."""
    if is_narrow_float(dtype):
        if is_bfloat16(dtype) and value.dtype.kind in "iu" and value.dtype.itemsize >= 4:
            value = _as_double(value)  # float16 ends before float32 would round an integer.
        single = _rounded_to_odd(value) if value.dtype == FLOAT64 else cast(value, FLOAT32)
        return from_bits(to_bits(single, dtype), dtype)
    return value if value.dtype == dtype else Call("cast", (value,), dtype)


def folded_cast(value: Scalar) -> Scalar:
    """Return an int32 or a float32 as a constant, if it is a cast of one that a byte could hold."""
    known = value.operands[0] if is_call(value, "cast") else value
    if isinstance(known, Constant) and known.value in range(-128, 256):
        return constant(known.value, value.dtype)
    return value


def to_bits(value: Scalar, dtype: DType) -> Scalar:
    """Return the bit pattern that `value` has in a tensor of `dtype`, as an unsigned integer."""
    if is_bfloat16(dtype):
        return _upper_half(value)
    function = {"f2": "to_half_bits", "b1": "cast"}.get(dtype.str[1:], "bit_cast")
    return Call(function, (value,), np.dtype(f"u{dtype.itemsize}"))


def from_bits(bits: Scalar, dtype: DType) -> Scalar:
    if is_bfloat16(dtype):
        return from_bits(cast(bits, UINT32) * 2**16, FLOAT32)
    function = {"f2": "from_half_bits", "b1": "cast"}.get(dtype.str[1:], "bit_cast")
    return Call(function, (bits,), computed_as(dtype))


def is_call(node: Scalar, *functions: str) -> TypeGuard[Call]:
    return isinstance(node, Call) and node.function in functions


def walk(*roots: Scalar, branches: bool = True) -> Iterator[Scalar]:
    """Yield each distinct node under `roots`, including the roots.

    With `branches=False`, guards and lookups are yielded but not entered.
    """
    seen = set(roots)
    pending = list(dict.fromkeys(reversed(roots)))
    while pending:
        node = pending.pop()
        yield node
        if not branches and isinstance(node, Guard | Lookup):
            continue
        for operand in reversed(node.operands):
            if operand not in seen:
                seen.add(operand)
                pending.append(operand)


def loads(*roots: Scalar) -> list[Load]:
    return [node for node in walk(*roots) if isinstance(node, Load)]


def narrow_type_of(value: Scalar) -> DType | None:
    """Return the narrow float type that `value` only moves elements of, with any zero padding."""
    leaves = [x for x in walk(value) if not isinstance(x, Guard) and x is not constant(0, FLOAT32)]
    types = {x.tensor.dtype if isinstance(x, Load) else x.dtype for x in leaves}
    return dtype if len(types) == 1 and is_narrow_float(dtype := types.pop()) else None


def rewrite(
    root: Scalar,
    replace: Callable[[Load], Scalar] = lambda load: load,
    indices: Replacements | None = None,
) -> Scalar:
    """Return `root` with `indices` substituted, and then each load passed through `replace`."""
    done: dict[Scalar, Scalar] = {}

    def visit(node: Scalar) -> Scalar:
        if node not in done:
            moved = [substitute(x, indices) for x in node.indices] if indices else node.indices
            new = node.rebuild([visit(operand) for operand in node.operands], moved)
            done[node] = replace(new) if isinstance(node, Load) and isinstance(new, Load) else new
        return done[node]

    return visit(root)


def replaced(root: Scalar, replacements: Mapping[Scalar, Scalar]) -> Scalar:
    """Return `root` with whole nodes replaced. What takes a node's place is left as it is."""
    done = dict(replacements)

    def visit(node: Scalar) -> Scalar:
        if node not in done:
            done[node] = node.rebuild([visit(x) for x in node.operands], node.indices)
        return done[node]

    return visit(root)


def at(root: Scalar, axes: Sequence[Variable], indices: Sequence[Index]) -> Scalar:
    """Return `root` with `indices` in place of `axes`, so that `x[i]` might become `x[j + 1]`."""
    return rewrite(root, indices=dict(zip(axes, indices, strict=True)))


def _upper_half(single: Scalar) -> Scalar:
    """Return a float32's upper 16 bits, rounded to the nearest and to the even one of a tie."""
    bits = to_bits(single, FLOAT32)
    upper = bits / 2**16
    rounded = (bits + 0x7FFF + call("and", upper, 1)) / 2**16
    # A NaN keeps its payload, and one whose payload is all in the lower half must gain a bit.
    nan = select(call("and", upper, 0x7F) > 0, upper, call("or", upper, 0x40))
    return cast(select(call("equal", single, single), rounded, nan), UINT16)


def _as_double(integer: Scalar) -> Scalar:
    """Convert an integer to float64, rounding to odd if it is too long, as `_rounded_to_odd`."""
    if integer.dtype.itemsize == 8:
        low = call("and", integer, 0x7FF)
        odd = select(low > 0, call("or", integer - low, 0x800), integer)
        integer = select(abs(cast(integer, FLOAT64)) < 2.0**53, integer, odd)
    return cast(integer, FLOAT64)


def _rounded_to_odd(double: Scalar) -> Scalar:
    """Narrow to float32 by rounding to odd, so that a second rounding is correct."""
    nearest = cast(double, FLOAT32)
    size, bits = abs(cast(nearest, FLOAT64)), to_bits(nearest, FLOAT32)
    odd = select(size > abs(double), call("or", bits - 1, 1), call("or", bits, 1))
    return select(call("equal", size, abs(double)), nearest, from_bits(odd, FLOAT32))


def _same_type(operands: Sequence[Value]) -> tuple[Scalar, ...]:
    (dtype,) = {operand.dtype for operand in operands if isinstance(operand, Scalar)}
    return tuple(x if isinstance(x, Scalar) else constant(x, dtype) for x in operands)
