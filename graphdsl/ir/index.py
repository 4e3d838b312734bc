"""Integer expressions for sizes and indices.

A known value is a plain `int`. Anything else is a `Symbolic`: a sum of products of symbols, loop
variables, floor divisions, remainders, minima and maxima. The arithmetic here keeps them in a
canonical form, and uses their ranges to remove divisions.

Proofs assume that every loop is running, so that its extent is 1 or more, and that every divisor is
positive. Dividing by a symbolic 0 never traps, but gives a value that nothing may rely on.
"""

from __future__ import annotations

import functools
import math
import numbers
import operator
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import graphdsl.limits as limits
from graphdsl.errors import ArgumentTypeError, ShapeError
from graphdsl.ir.interned import Interned

Index: TypeAlias = Union[int, "Symbolic"]
Shape: TypeAlias = tuple[Index, ...]
Replacements: TypeAlias = Mapping[Any, Index]
"""Maps `Symbolic` expressions, usually variables or symbols, to what should replace them."""

_PYTHON_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
"""The operator behind each ufunc that NumPy calls when one of its numbers is on the left."""


def _operator(function: Callable[[Symbolic, Index], Index]) -> Callable[[Symbolic, Index], Index]:
    """Wrap an arithmetic method so that it accepts NumPy integers and refuses other numbers."""

    def method(self: Symbolic, other: Index) -> Index:
        if isinstance(other, Symbolic):
            return function(self, other)
        if isinstance(other, int | numbers.Integral):
            return function(self, int(other))
        return self._refuse(other)

    return method


class Symbolic(metaclass=Interned):
    """An integer that is not known until the model runs.

    `low` and `high` are inclusive bounds on its value, and may be infinite.
    """

    def __init__(self, operands: tuple[Index, ...], low: float, high: float, label: str) -> None:
        self.operands = operands
        self.low, self.high = low, high
        self.variables: frozenset[Variable] = frozenset().union(*map(variables, operands))
        self.symbols: frozenset[Symbol] = frozenset().union(*map(symbols, operands))
        self.depth: int = 1 + max(map(depth, operands), default=0)
        self.length: int = 1 + sum(map(length, operands))
        # Terms are ordered by content, not by address, so that every process prints the same text.
        digests = (x if isinstance(x, int) else x.order[1] for x in operands)
        checksum = zlib.crc32(label.encode(errors="surrogatepass"))
        self.order: tuple[str, int] = (label, hash((checksum, *digests)))

    def rebuild(self, operands: list[Index]) -> Index:
        """Return the same operation applied to other operands, simplified."""
        return self

    @_operator
    def __add__(self, other: Index) -> Index:
        return self if other == 0 else _add(self, other)

    @_operator
    def __sub__(self, other: Index) -> Index:
        return _add(self, -other)

    @_operator
    def __rsub__(self, other: Index) -> Index:
        return _add(other, -self)

    @_operator
    def __mul__(self, other: Index) -> Index:
        return _multiply(self, other)

    @_operator
    def __floordiv__(self, other: Index) -> Index:
        return _divide(self, other)[0]

    @_operator
    def __rfloordiv__(self, other: Index) -> Index:
        return _divide(other, self)[0]

    @_operator
    def __mod__(self, other: Index) -> Index:
        return _divide(self, other)[1]

    @_operator
    def __rmod__(self, other: Index) -> Index:
        return _divide(other, self)[1]

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return _multiply(self, -1)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        """Answer `np.int64(2) * size` or `np.minimum(size, 2)`, and defer to an expression."""
        plain = [x.tolist() if hasattr(x, "tolist") else x for x in inputs]
        if not all(isinstance(x, Symbolic | numbers.Real | list) for x in plain):
            return NotImplemented
        name = ufunc.__name__ if method == "__call__" and not keywords else ""
        if name in ("minimum", "maximum") and all(isinstance(x, Symbolic | int) for x in plain):
            return (minimum if name == "minimum" else maximum)(*plain)
        return _PYTHON_OPERATORS[name](*plain) if name in _PYTHON_OPERATORS else self._refuse()

    def _refuse(self, other: object = 0) -> Any:
        if not isinstance(other, Symbolic | numbers.Real):
            return NotImplemented
        raise ArgumentTypeError(
            f"the size {self} is not known until the model runs, so it allows only + - * // % with "
            "integers. Apply anything else to an expression, as in `x / size` or "
            "`np.arange(size, like=x)`. The size as an expression is `np.array(size, like=x)`."
        )

    def _refuse_order(self, other: object) -> Any:
        if not isinstance(other, Symbolic | numbers.Real):
            return NotImplemented
        raise ArgumentTypeError(
            f"the size {self} is not known until the model runs, so it allows only + - * // % and "
            f"cannot be compared with {other}. In place of Python's min and max, write "
            f"dml.minimum({self}, {other}) or dml.maximum({self}, {other}), which give a size."
        )

    if not TYPE_CHECKING:  # To a type checker these stay mistakes.
        __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __index__ = _refuse
        __lt__ = __le__ = __gt__ = __ge__ = _refuse_order


class Symbol(Symbolic):
    """A size that is read from the inputs on each run."""

    likely = 128
    """The value that choices of speed are made for."""

    def __init__(self, name: str) -> None:
        super().__init__((), 0, math.inf, name)
        self.name = name
        self.symbols = frozenset([self])

    def __repr__(self) -> str:
        return self.name


class RangedSymbol(Symbol):
    """A symbol with the bounds and the likely value that a profile gives it."""

    def __init__(self, name: str, least: int, likely: int, most: int) -> None:
        super().__init__(name)
        self.low, self.likely, self.high = least, likely, most


class Step(Symbol):
    """The counter of a `Loop`, from 0 up to `count`. The loop's kernels take it as an argument."""

    def __init__(self, name: str, count: Index) -> None:
        super().__init__(name)
        self.count, self.high = count, max(high(count) - 1, 0)


class Variable(Symbolic):
    """A loop counter from 0 up to `extent`."""

    def __init__(self, name: str, extent: Index) -> None:
        super().__init__((), 0, max(high(extent) - 1, 0), name)
        self.name, self.extent = name, extent
        self.variables = frozenset([self])

    @property
    def index(self) -> Index:
        """This variable as an index: itself, or 0 if its loop has only one step."""
        return 0 if self.extent == 1 else self

    def __repr__(self) -> str:
        return self.name


class Extent(Symbolic):
    """A size that is a sum, wrapped so that multiplication treats it as one factor.

    Without it, `y * (W - 2) + x` would expand to `y*W - 2*y + x`, and dividing that by `W - 2`
    could not recover `y`.
    """

    def __init__(self, size: Index) -> None:
        super().__init__((size,), max(low(size), 0), max(high(size), 0), "~extent")

    def rebuild(self, operands: list[Index]) -> Index:
        return as_extent(operands[0])

    def __repr__(self) -> str:
        return f"({self.operands[0]})"


class Sum(Symbolic):
    """`constant + sum(coefficient * term)`, where no term is itself a sum."""

    def __init__(self, terms: tuple[tuple[Symbolic, int], ...], constant: int) -> None:
        ends = [sorted((term.low * scale, term.high * scale)) for term, scale in terms]
        lowest, highest = (constant + sum(end[side] for end in ends) for side in (0, 1))
        label = f"~sum{[scale for _, scale in terms]}{constant}"
        super().__init__(tuple(term for term, _ in terms), lowest, highest, label)
        self.terms, self.constant = terms, constant

    def rebuild(self, operands: list[Index]) -> Index:
        scaled = (new * scale for new, (_, scale) in zip(operands, self.terms, strict=True))
        return total([*scaled, self.constant])

    def __repr__(self) -> str:
        text = ""
        for term, scale in self.terms:
            bare = _nested(term) if scale < 0 and not text else str(term)
            text += " - " if scale < 0 else " + "
            text += bare if abs(scale) == 1 else f"{abs(scale)}*{_nested(term)}"
        if self.constant:
            text += f" {'-' if self.constant < 0 else '+'} {abs(self.constant)}"
        return "-" * text.startswith(" -") + text[3:]


class Product(Symbolic):
    """Two or more factors, none of them a sum, a product or a number."""

    def __init__(self, factors: tuple[Symbolic, ...]) -> None:
        ends: list[float] = [1]
        for factor in factors:
            ends = [a * b if a and b else 0 for a in ends for b in (factor.low, factor.high)]
            ends = [min(ends), max(ends)]
        super().__init__(factors, ends[0], ends[1], "~product")
        self.factors = factors

    def rebuild(self, operands: list[Index]) -> Index:
        return product(operands)

    def __repr__(self) -> str:
        return "*".join(map(_nested, self.factors))


class Quotient(Symbolic):
    """A division that rounds down."""

    def __init__(self, a: Index, b: Index) -> None:
        least, most = max(low(b), 1), max(high(b), 1)
        lowest = _floor_bound(low(a), most if low(a) >= 0 else least)
        highest = _floor_bound(high(a), least if high(a) >= 0 else most)
        super().__init__((a, b), lowest, highest, "~quotient")

    def rebuild(self, operands: list[Index]) -> Index:
        return _divide(*operands)[0]

    def __repr__(self) -> str:
        return _division_text("//", *self.operands)


class Remainder(Symbolic):
    """What `Quotient` leaves, which is never negative."""

    def __init__(self, a: Index, b: Index) -> None:
        highest = min(high(b) - 1, high(a) if low(a) >= 0 else math.inf)
        super().__init__((a, b), 0, highest, "~remainder")

    def rebuild(self, operands: list[Index]) -> Index:
        return _divide(*operands)[1]

    def __repr__(self) -> str:
        return _division_text("%", *self.operands)


class Minimum(Symbolic):
    def __init__(self, a: Index, b: Index) -> None:
        super().__init__((a, b), min(low(a), low(b)), min(high(a), high(b)), "~minimum")

    def rebuild(self, operands: list[Index]) -> Index:
        return minimum(*operands)

    def __repr__(self) -> str:
        return f"min{self.operands}"


class Maximum(Symbolic):
    def __init__(self, a: Index, b: Index) -> None:
        super().__init__((a, b), max(low(a), low(b)), max(high(a), high(b)), "~maximum")

    def rebuild(self, operands: list[Index]) -> Index:
        return maximum(*operands)

    def __repr__(self) -> str:
        return f"max{self.operands}"


def low(x: Index) -> float:
    return x if isinstance(x, int) else x.low


def high(x: Index) -> float:
    return x if isinstance(x, int) else x.high


def depth(x: Index) -> int:
    return 0 if isinstance(x, int) else x.depth


def length(x: Index) -> int:
    """Return the number of nodes in `x` as a tree, counting a shared node at each use."""
    return 1 if isinstance(x, int) else x.length


def variables(x: Index) -> frozenset[Variable]:
    return frozenset() if isinstance(x, int) else x.variables


def symbols(x: Index) -> frozenset[Symbol]:
    return frozenset() if isinstance(x, int) else x.symbols


def split_terms(x: Index) -> tuple[dict[Symbolic, int], int]:
    """Return the coefficient of each term and the constant: `2*x + 3` gives `({x: 2}, 3)`."""
    if isinstance(x, int):
        return {}, x
    return (dict(x.terms), x.constant) if isinstance(x, Sum) else ({x: 1}, 0)


def factors(term: Symbolic) -> tuple[Symbolic, ...]:
    return term.factors if isinstance(term, Product) else (term,)


def as_extent(size: Index) -> Index:
    """Return `size` wrapped in an `Extent` if it is a sum. It must never be negative."""
    compound = isinstance(size, Sum) and (len(size.terms) > 1 or size.constant != 0)
    return Extent(size) if compound else size


def total(parts: Iterable[Index]) -> Index:
    terms: dict[Symbolic, int] = {}
    constant = 0
    for part in parts:
        more, offset = split_terms(part)
        constant += offset
        for term, scale in more.items():
            terms[term] = terms.get(term, 0) + scale
    return _rejoin_divisions(terms, constant)


def product(parts: Iterable[Index]) -> Index:
    result: Index = 1
    for part in parts:
        result = result * part
    return result


def minimum(a: Index, b: Index) -> Index:
    return a if never_negative(b - a) else b if never_negative(a - b) else Minimum(a, b)


def maximum(a: Index, b: Index) -> Index:
    return a if never_negative(a - b) else b if never_negative(b - a) else Maximum(a, b)


def ceil_divide(a: Index, b: Index) -> Index:
    return (a + b - 1) // b


def substitute(x: Index, values: Replacements) -> Index:
    """Return `x` with all the replacements made simultaneously, and simplified."""
    done = dict(values)

    def visit(node: Index) -> Index:
        if isinstance(node, int):
            return node
        if node not in done:
            operands = [visit(operand) for operand in node.operands]
            done[node] = node if tuple(operands) == node.operands else node.rebuild(operands)
        return done[node]

    return visit(x)


def never_negative(x: Index) -> bool:
    """Whether `x >= 0` can be proved. False means only that it could not."""
    if low(x) >= 0 or not (symbols(x) or any(symbols(v.extent) for v in variables(x))):
        return low(x) >= 0
    least = -_upper_bound(-x)
    return low(least) >= 0 or low(expand(least)) >= 0


def expand(size: Index) -> Index:
    """Return `size` as a plain polynomial, with every `Extent` multiplied out."""
    return total(
        scale * product(expand(x.operands[0]) if isinstance(x, Extent) else x for x in parts)
        for parts, scale in _monomials(size)
    )


def _upper_bound(x: Index) -> Index:
    """Return an upper bound on `x` in terms of symbols, with as few loop variables as can be."""
    terms, constant = split_terms(x)
    parts: list[Index] = [constant]
    for term, scale in terms.items():
        if not term.variables or any(factor.low < 0 for factor in factors(term)):
            parts.append(term * scale)
        elif scale < 0:
            parts.append(int(term.low) * scale)
        else:
            parts.append(product(map(_largest_value, factors(term))) * scale)
    return total(parts)


def _largest_value(factor: Symbolic) -> Index:
    if isinstance(factor, Variable):
        return as_extent(factor.extent) - 1
    if isinstance(factor, Remainder) and factor.variables:
        return factor.operands[1] - 1
    if isinstance(factor, Quotient) and factor.variables:
        return _upper_bound(factor.operands[0]) // factor.operands[1]
    return factor


def _make_sum(terms: Mapping[Symbolic, int], constant: int) -> Index:
    kept = sorted(((x, scale) for x, scale in terms.items() if scale), key=lambda x: x[0].order)
    if not kept:
        return constant
    if len(kept) == 1 and kept[0][1] == 1 and constant == 0:
        return kept[0][0]
    return Sum(tuple(kept), constant)


def _make_term(parts: Iterable[Symbolic]) -> Index:
    ordered = tuple(sorted(parts, key=lambda factor: factor.order))
    return Product(ordered) if len(ordered) > 1 else ordered[0] if ordered else 1


@functools.lru_cache(maxsize=4096)
def _add(a: Index, b: Index) -> Index:
    return total([a, b])


@functools.lru_cache(maxsize=4096)
def _multiply(a: Index, b: Index) -> Index:
    if isinstance(a, int):
        a, b = b, a
    if isinstance(b, int):
        terms, constant = split_terms(a)
        return _make_sum({term: scale * b for term, scale in terms.items()}, constant * b)
    sides = _monomials(a), _monomials(b)
    # Each squaring doubles the factors, so a few dozen would fill any memory.
    degree = sum(max(len(term) for term, _ in side) for side in sides)
    if degree > limits.FACTORS or math.prod(map(len, sides)) > limits.TERMS:
        raise ShapeError(
            f"a product of symbolic sizes passes the limit of {limits.FACTORS} factors or "
            f"{limits.TERMS:,} terms; give the inputs known sizes"
        )
    return total(
        _multiply(_make_term(left + right), left_scale * right_scale)
        for left, left_scale in sides[0]
        for right, right_scale in sides[1]
    )


def _monomials(x: Index) -> list[tuple[tuple[Symbolic, ...], int]]:
    terms, constant = split_terms(x)
    return [(factors(term), scale) for term, scale in terms.items()] + [((), constant)]


def _rejoin_divisions(terms: dict[Symbolic, int], constant: int) -> Index:
    """Apply `a // b * b + a % b == a`, which undoes a reshape once offsets are flattened."""
    for term, scale in terms.items() if len(terms) > 1 else ():
        for position, factor in enumerate(factors(term)):
            if not scale or not isinstance(factor, Remainder):
                continue
            a, b = factor.operands
            rest = _make_term(factors(term)[:position] + factors(term)[position + 1 :]) * scale
            partner, offset = split_terms(a // b * b * rest)
            if partner and not offset and all(terms.get(x) == s for x, s in partner.items()):
                others = {x: s for x, s in terms.items() if x is not term and x not in partner}
                return _make_sum(others, constant) + a * rest
    return _make_sum(terms, constant)


@functools.lru_cache(maxsize=4096)
def _divide(a: Index, b: Index) -> tuple[Index, Index]:
    """Return the floor quotient and the remainder, simplified by the operands' ranges."""
    if b == 0:  # Only an empty tensor has such an index, and nothing ever reads it.
        return 0, 0
    if isinstance(a, int) and isinstance(b, int):
        return divmod(a, b)
    if isinstance(b, int) and b < 0:
        quotient, remainder = _divide(-a, -b)
        return quotient, -remainder
    if a == b:
        return 1, 0
    b = as_extent(b)
    exact, rest = _split_multiples(a, b)
    if rest == 0 or (never_negative(rest) and never_negative(b - 1 - rest)):
        return exact, rest
    if rest == -1:
        return exact - 1, b - 1
    if isinstance(b, int):
        # (8*v + lane) // 16 is v // 2: the part below a factor of the divisor cannot carry.
        for factor in sorted({math.gcd(b, s) for s in split_terms(rest)[0].values()} - {1})[::-1]:
            above, below = _split_multiples(rest, factor)
            if low(below) >= 0 and high(below) < factor:
                quotient, remainder = _divide(above, b // factor)
                return exact + quotient, remainder * factor + below
        if isinstance(rest, Quotient | Remainder) and isinstance(inner := rest.operands[1], int):
            if isinstance(rest, Quotient):
                return exact + rest.operands[0] // (inner * b), Remainder(rest, b)
            if inner % b == 0:
                return exact + rest.operands[0] // b % (inner // b), rest.operands[0] % b
    return exact + Quotient(rest, b), Remainder(rest, b)


def _split_multiples(a: Index, b: Index) -> tuple[Index, Index]:
    """Return `(q, r)` with `a == q * b + r`, where `q` takes each term that `b` divides."""
    divisor, divisor_scale = _monomials(b)[0]
    quotient: list[Index] = []
    rest: list[Index] = []
    for parts, scale in _monomials(a):
        others = list(parts)
        for factor in divisor:
            if factor in others:
                others.remove(factor)
        if len(others) + len(divisor) == len(parts) and (not parts or scale % divisor_scale == 0):
            quotient.append(_make_term(others) * (scale // divisor_scale))
            scale %= divisor_scale
        rest.append(_make_term(parts) * scale)
    return total(quotient), total(rest)


def _floor_bound(a: float, b: float) -> float:
    return a if math.isinf(a) else (0 if a >= 0 else -1) if math.isinf(b) else a // b


def _nested(x: Index) -> str:
    return f"({x})" if isinstance(x, Sum | Quotient | Remainder) else str(x)


def _division_text(sign: str, a: Index, b: Index) -> str:
    return f"{_nested(a)}{sign}{f'({b})' if isinstance(b, Product) else _nested(b)}"
