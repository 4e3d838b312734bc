"""Folds shape arithmetic: evaluates a small primitive whose elements may be symbolic sizes.

An element is a Python number, a symbolic size, a `Ratio` or an `Unknown`. So one element of a shape
can be known although its neighbour is not. A bool that depends on sizes is itself a size: 0 or 1.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np

from graphdsl.errors import index_outside
from graphdsl.ir.functions import CONVERSIONS, FUNCTIONS
from graphdsl.ir.index import (
    Index,
    Replacements,
    Symbolic,
    ceil_divide,
    maximum,
    minimum,
    never_negative,
    substitute,
)
from graphdsl.ir.interned import Interned
from graphdsl.ir.primitives import Concat, Map, Reduce
from graphdsl.ir.scalar import Call, Constant, Guard, IndexValue, Load, Lookup, Scalar, Slot
from graphdsl.ir.shapes import extents
from graphdsl.ir.size_limits import expect_formula_in_limits
from graphdsl.ir.tensor import INT64, Array, DType, Tensor, is_float, is_narrow_float

_MOST_ELEMENTS = 1024
_LARGEST_DENOMINATOR = 1024
"""Float arithmetic on sizes is followed only with numbers so plain that it does not round."""


@dataclass(frozen=True)
class Ratio:
    """A float made from sizes, as in the `floor(H * 0.5)` that PyTorch writes for a resize."""

    top: Index
    bottom: int = 1

    @property
    def is_exact(self) -> bool:
        """Whether a float holds it exactly. If not, it can only be rounded to an integer."""
        return self.bottom.bit_count() == 1


class Unknown(metaclass=Interned):
    """An element that only a run can work out. Its `arguments` say how.

    The same function of the same operands is the same object, wherever it has been moved to.
    """

    arguments: tuple[Any, ...]

    def __init__(self, *arguments: Any) -> None:
        pass


def is_small(step: object, most: int = _MOST_ELEMENTS) -> TypeGuard[Concat | Map | Reduce]:
    """Whether this is a primitive of the kind that shape arithmetic uses, with few elements."""
    if not isinstance(step, Concat | Map | Reduce):
        return False
    loops: Any = extents(step.loops())
    return all(isinstance(size, int) for size in loops) and math.prod(loops) <= most


def elements_of(tensor: Tensor, arrays: Mapping[Tensor, Array]) -> Array:
    """Return a small tensor as an array of objects, which are unknown if `arrays` lacks it."""
    if tensor in arrays:
        return arrays[tensor].astype(object)
    shape: Any = tensor.shape
    return np.array([Unknown(tensor, *x) for x in np.ndindex(*shape)], object).reshape(shape)


def compute_symbolically(
    primitive: Concat | Map | Reduce, arrays: Mapping[Tensor, Array]
) -> list[Array]:
    """Return the outputs of a small primitive. An input that `arrays` lacks is unknown."""
    loops: Any = extents(primitive.loops())
    if isinstance(primitive, Concat):
        parts = [elements_of(part, arrays) for part in primitive.parts]
        return [_narrowed(np.concatenate(parts, primitive.axis), primitive.output.dtype)]
    shape = loops[: len(primitive.axes)]
    results = [np.empty(shape, object) for _ in primitive.outputs]
    for place in np.ndindex(*shape):
        indices: Replacements = dict(zip(primitive.axes, place, strict=True))
        if isinstance(primitive, Reduce):
            elements = _reduce(primitive, loops[len(shape) :], arrays, indices)
        else:
            elements = [_ScalarEvaluator(arrays, indices).value(primitive.value)]
        for result, element in zip(results, elements, strict=True):
            result[place] = element
    return [_narrowed(x, y.dtype) for x, y in zip(results, primitive.outputs, strict=True)]


def _reduce(
    primitive: Reduce, over: Any, arrays: Mapping[Tensor, Array], indices: Replacements
) -> list[Any]:
    reducer = primitive.reducer
    slots = [Slot(f"state{place}", x.dtype) for place, x in enumerate(reducer.start())]
    step = reducer.step(slots, primitive.values)
    state = [_ScalarEvaluator(arrays, indices).value(x) for x in reducer.start()]
    for place in np.ndindex(*over):
        here = {**indices, **dict(zip(primitive.over, place, strict=True))}
        point = _ScalarEvaluator(arrays, here, dict(zip(slots, state, strict=True)))
        state = [point.value(x) for x in step]
    end = _ScalarEvaluator(arrays, indices, dict(zip(slots, state, strict=True)))
    return [end.value(x) for x in reducer.finish(slots)]


def _narrowed(array: Array, dtype: DType) -> Array:
    """Convert an array of objects to `dtype`, if all of them are plain numbers."""
    if all(map(_is_number, array.flat)):
        return array.astype(dtype)
    if is_narrow_float(dtype):  # Storing them rounds them.
        return np.array([Unknown(dtype, x) for x in array.flat], object).reshape(array.shape)
    return array


def _is_number(element: Any) -> bool:
    return isinstance(element, int | float)


class _ScalarEvaluator:
    """Evaluates scalars at one position."""

    def __init__(
        self,
        arrays: Mapping[Tensor, Array],
        indices: Replacements,
        values: Mapping[Any, Any] | None = None,
    ) -> None:
        self._arrays, self._indices, self._values = arrays, indices, dict(values or {})

    def value(self, node: Scalar) -> Any:
        if node not in self._values:
            self._values[node] = self._evaluate(node)
        return self._values[node]

    def _evaluate(self, node: Scalar) -> Any:
        indices: Any = [substitute(index, self._indices) for index in node.indices]
        known = all(isinstance(index, int) for index in indices)
        match node:
            case Constant():
                return node.value
            case IndexValue():
                return indices[0]
            case Load() if known and node.tensor in self._arrays:
                return self._arrays[node.tensor].item(*indices)
            case Load():
                return Unknown(node.tensor, *indices)
            case Guard() if known:
                return self.value(node.operands[0 if min(indices) >= 0 else 1])
            case Lookup() if known and isinstance(place := self.value(node.operands[0]), int):
                if node.checked and not 0 <= place < indices[0]:
                    raise index_outside(node.checked)
                inside = {**self._indices, node.variable: min(max(place, 0), indices[0] - 1)}
                return _ScalarEvaluator(self._arrays, inside, self._values).value(node.operands[1])
            case Call():
                operands = [self.value(operand) for operand in node.operands]
                if (result := _call(node, operands)) is None:
                    return Unknown(node.function, node.dtype, node.operands[0].dtype, *operands)
                if isinstance(size := getattr(result, "top", result), Symbolic):
                    expect_formula_in_limits(size)
                return result
        return Unknown(node, *self._indices.items())


def _call(node: Call, operands: list[Any]) -> Any:
    """Return a function of elements, or None if there is no formula for it."""
    if node.function == "select":
        return _select(*operands)
    if all(map(_is_number, operands)):
        arrays = [np.array(x, y.dtype) for x, y in zip(operands, node.operands, strict=True)]
        with np.errstate(all="ignore"):
            if node.function in CONVERSIONS:
                return CONVERSIONS[node.function](arrays[0], node.dtype).item()
            return np.asarray(FUNCTIONS[node.function](*arrays), node.dtype).item()
    if any(isinstance(operand, Unknown) for operand in operands):
        return _distance(*operands) if (node.function, node.dtype) == ("subtract", INT64) else None
    if node.function == "cast":
        return _cast(operands[0], node.dtype)
    match node.operands[0].dtype.kind:
        case "b":
            return _on_bools(node.function, *operands)
        case "f":
            ratios = [ratio for ratio in map(_as_ratio, operands) if ratio]
            return _on_ratios(node.function, *ratios) if len(ratios) == len(operands) else None
    size = _on_sizes(node.function, *operands)
    return None if node.dtype.kind == "u" and size and not never_negative(size) else size


def _distance(end: Any, start: Any) -> int | None:
    """Return `end - start` if `end` is `start` plus a number, as in `x[i : i + 1]`."""
    match getattr(end, "arguments", ()):
        case ("add", _, _, int(step), other) | ("add", _, _, other, int(step)) if other is start:
            return step
    return None


def _select(condition: Any, chosen: Any, otherwise: Any) -> Any:
    if _is_number(condition):
        return chosen if condition else otherwise
    if all(isinstance(x, int | Symbolic) for x in (condition, chosen, otherwise)):
        return otherwise + condition * (chosen - otherwise)
    return None


def _cast(element: Any, dtype: DType) -> Any:
    if dtype.kind == "b":
        return 1 - _on_sizes("equal", getattr(element, "top", element), 0)
    if dtype.itemsize < 4:
        return None  # Sizes do not fit in it.
    if is_float(dtype):
        return element if isinstance(element, Ratio) else Ratio(element)
    size = _truncated(element.top, element.bottom) if isinstance(element, Ratio) else element
    return size if dtype.kind == "i" or never_negative(size) else None


def _truncated(a: Index, b: Index) -> Index:
    """Divide by a positive divisor, and round towards zero."""
    return a if b == 1 else maximum(a, 0) // b - maximum(-a, 0) // b


def _on_sizes(function: str, a: Index, b: Index = 0) -> Any:
    match function:
        case "add" | "subtract":
            return a + b if function == "add" else a - b
        case "multiply":
            return a * b
        case "negate":
            return -a
        case "abs":
            return maximum(a, -a)
        case "maximum" | "minimum":
            return maximum(a, b) if function == "maximum" else minimum(a, b)
        case "divide" if never_negative(b):
            return _truncated(a, b)
        case "remainder" if never_negative(b):
            return a % b if never_negative(a) else a - _truncated(a, b) * b
        case "less":
            return minimum(maximum(b - a, 0), 1)
        case "less_equal":
            return _on_sizes("less", a, b + 1)
        case "equal":
            return minimum(_on_sizes("less_equal", a, b), _on_sizes("less_equal", b, a))
    return None


def _on_bools(function: str, a: Index, b: Index = 0) -> Any:
    match function:
        case "and":
            return minimum(a, b)
        case "or":
            return maximum(a, b)
        case "xor":
            return maximum(a - b, b - a)
    return _on_sizes(function, a, b)


def _as_ratio(element: Any) -> Ratio | None:
    if isinstance(element, Ratio):
        return element
    if not math.isfinite(element):
        return None
    top, bottom = element.as_integer_ratio()
    return Ratio(top, bottom) if bottom <= _LARGEST_DENOMINATOR else None


def _on_ratios(function: str, *operands: Ratio) -> Any:
    a, b = operands[0], operands[-1]
    rounding = {"floor": lambda x, y: x // y, "ceil": ceil_divide, "trunc": _truncated}
    if function in rounding:
        return Ratio(rounding[function](a.top, a.bottom))
    if not (a.is_exact and b.is_exact):
        return None
    bottom = math.lcm(a.bottom, b.bottom)
    tops = [x.top * (bottom // x.bottom) for x in operands]
    match function:
        case "multiply":
            return Ratio(a.top * b.top, a.bottom * b.bottom)
        case "divide" if isinstance(b.top, int) and b.top > 0:
            return Ratio(a.top * b.bottom, a.bottom * b.top)
        case "add" | "subtract" | "negate" | "abs" | "maximum" | "minimum":
            return Ratio(_on_sizes(function, *tops), bottom)
        case "less" | "less_equal" | "equal":
            return _on_sizes(function, *tops)
    return None
