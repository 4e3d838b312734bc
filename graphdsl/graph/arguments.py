"""Checks and converts the arguments that users pass.

Each `as_*` function returns the library's own form of a value, or raises an error in which `what`
names the argument.
"""

import contextlib
import math
import mmap
import numbers
import sys
from collections.abc import Collection, Mapping
from enum import Enum, Flag
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from graphdsl.errors import ArgumentError, ArgumentTypeError, OutOfMemoryError, ShapeError
from graphdsl.graph.enums import TensorDataType
from graphdsl.graph.size_text import parse_size
from graphdsl.ir.index import Index, Shape, Symbolic
from graphdsl.ir.tensor import Array, DType, bfloat16, is_float

E = TypeVar("E", bound=Enum)

_TYPE_NAMES = {kind.value for kind in TensorDataType}

Copy: TypeAlias = bool | Literal["weight"]
"""Whether to copy an array. The copy of a weight goes back to the system when it is freed."""

_FEWEST_MAPPED_BYTES = 1 << 17


class ExpressionBase:
    """The base class of `Expression`, which can be iterated but is never taken for a list."""

    def _as_size(self, what: str) -> Symbolic:
        raise NotImplementedError


_NOT_LISTS = (str, bytes, set, frozenset, Mapping, ExpressionBase)


def is_pytorch_type(value: Any) -> bool:
    """Whether this is one such as `torch.float32`. It needs no import of PyTorch."""
    return (type(value).__module__, type(value).__name__) == ("torch", "dtype")


def as_dtype(value: Any) -> DType:
    """Convert a NumPy or PyTorch type, a string or a `TensorDataType` to a NumPy type."""
    if is_pytorch_type(value):
        value = str(value).removeprefix("torch.")
    given = value.value if isinstance(value, TensorDataType) else value
    if isinstance(given, str) and given == "bfloat16":
        return bfloat16()
    try:
        dtype = np.dtype(given)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if value is None or (name := dtype.name) not in _TYPE_NAMES:
        raise ArgumentTypeError(f"{value!r} is not a float, integer or bool type of up to 64 bits")
    return np.dtype(name)


def shared_array(data: Any) -> Array:
    """Return a NumPy view of another library's host array. PyTorch shares bfloat16 only as bits."""
    if is_pytorch_type(dtype := getattr(data, "dtype", None)) and str(dtype) == "torch.bfloat16":
        return np.asarray(data.view(sys.modules["torch"].int16)).view(bfloat16())
    return np.asarray(data)


def as_array(data: Any, what: str, dtype: DType | None = None, *, copy: Copy = False) -> Array:
    """Convert `data` to a contiguous host array. A cast may round, but never truncates or wraps."""
    try:
        return _as_array(data, what, dtype, copy)
    except MemoryError as error:
        raise OutOfMemoryError(f"there is no room to copy {what}. {error}".strip()) from None


def _as_array(data: Any, what: str, dtype: DType | None, copy: Copy) -> Array:
    # NumPy imports `ma` on first use, which a plain array should not pay for.
    if hasattr(data, "mask") and np.ma.is_masked(data):
        raise ArgumentError(f"{what} has masked values; choose what they are with .filled(value)")
    try:
        if hasattr(data, "detach"):
            # PyTorch refuses to share a tensor that records gradients, or is on a GPU.
            data = shared_array(data.detach().cpu())
        array = np.asarray(data.get() if hasattr(data, "__cuda_array_interface__") else data)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ArgumentTypeError(f"{what} cannot be read as an array: {error}") from None
    if array.dtype.kind not in "biu" and not is_float(array.dtype):
        found = f"an array of {array.dtype}" if array.ndim else type(data).__name__
        raise ArgumentTypeError(f"{what} must hold real numbers, but is {found}")
    dtype = as_dtype(array.dtype) if dtype is None else dtype
    if isinstance(data, list | tuple) and is_float(array.dtype) and dtype.kind in "iu":
        return _as_integers(data, what, dtype)
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned and not copy:
        return array
    with np.errstate(all="ignore"):
        converted = (_returnable if copy == "weight" else np.empty)(array.shape, dtype)
        np.copyto(converted, array, casting="unsafe")
    if not is_float(dtype) and array.dtype != dtype and not np.array_equal(converted, array):
        raise ArgumentTypeError(f"{what} has {array.dtype} values that {dtype} cannot hold")
    return converted


def _returnable(shape: tuple[int, ...], dtype: DType) -> Array:
    """Return an empty array whose memory, if it is large, goes back to the system when it is freed.

    The C heap would keep the weights of a dropped builder resident, as holes between other blocks.
    """
    if (size := math.prod(shape) * dtype.itemsize) >= _FEWEST_MAPPED_BYTES:
        with contextlib.suppress(OSError, OverflowError):  # NumPy then says what is wrong.
            pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
            if sys.platform == "linux":  # As NumPy does, since small pages slow the copy.
                pages.madvise(mmap.MADV_HUGEPAGE)
            return np.ndarray(shape, dtype, pages)
    return np.empty(shape, dtype)


def _as_integers(data: Any, what: str, dtype: DType) -> Array:
    """Convert a list exactly. NumPy would read `[2**63 + 1, 1]` as floats, and lose digits."""
    exact = np.array(data, object)
    with contextlib.suppress(OverflowError, ValueError), np.errstate(all="ignore"):
        if np.array_equal((converted := exact.astype(dtype)).astype(object), exact):
            return converted
    raise ArgumentTypeError(f"{what} has values that {dtype} cannot hold")


def as_size(value: Any, what: str) -> Index:
    """Return an integer or a symbolic size. A string is a symbol or a formula, like `12*N`.

    An expression of one integer becomes a size from data, which is the same symbol at each use.
    """
    if isinstance(value, ExpressionBase):
        return value._as_size(what)
    if isinstance(value, str):
        if isinstance(size := parse_size(value), int):
            raise ArgumentError(f"{what}: {value!r} names no symbol; give a number as an integer")
        return size
    return value if isinstance(value, Symbolic) else as_integer(value, what)


def as_shape(values: Any, what: str) -> Shape:
    shape = tuple(as_size(value, what) for value in as_list(values, what))
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise ShapeError(f"{what} {list(shape)} must not be negative")
    return shape


def as_declared_shape(values: Any, what: str) -> Shape:
    """Like `as_shape`, with advice for the -1 or None that other libraries take for any size."""
    sizes = as_list(values, what)
    if any(x is None or (isinstance(x, numbers.Integral) and x == -1) for x in sizes):
        raise ShapeError(f'{what} {sizes} has an unnamed size. Give it a name, such as "N".')
    return as_shape(sizes, what)


def as_integer(value: Any, what: str, least: int | None = None) -> int:
    if not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"{what} must be an integer, not {value!r}")
    if int(value).bit_length() > 63:
        raise ArgumentError(f"{what} must fit in 64 bits, but is {value}")
    if least is not None and int(value) < least:
        raise ArgumentError(f"{what} must be at least {least}, not {value}")
    return int(value)


def as_number(value: Any, what: str) -> float:
    is_numpy_float = isinstance(value, np.generic) and is_float(value.dtype)
    if not is_numpy_float and not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{what} must be a number, not {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ArgumentError(f"{what} is too large for a float") from None


def as_bool(value: Any, what: str) -> bool:
    """Accept a bool, or the 1 or 0 that PyDirectML's scripts pass. All else is likely misplaced."""
    if not isinstance(value, numbers.Integral | np.bool_) or int(value) not in (0, 1):
        raise ArgumentTypeError(f"{what} must be True or False, not {value!r}")
    return bool(value)


def is_list(values: Any) -> bool:
    """Whether `values` holds items in an order, as a tuple, a range or an array does."""
    return not isinstance(values, _NOT_LISTS) and np.iterable(values)


def as_list(values: Any, what: str) -> list[Any]:
    if not is_list(values):
        raise ArgumentTypeError(f"{what} must be a list, not {values!r}")
    return list(values)


def as_mapping(values: Any, what: str) -> Mapping[str, Any]:
    if not isinstance(values, Mapping):
        raise ArgumentTypeError(f"{what} must be a dict by name, not {type(values).__name__}")
    return values


def per_axis(values: Any, what: str, count: int, default: int) -> list[int]:
    """Return `count` integers of at least `default`. An empty list gives `default` for each."""
    given = [] if values is None else as_list(values, what)
    if len(given) not in (0, count):
        raise ShapeError(f"{what} {given} must have {count} values, one for each axis it acts on")
    return [as_integer(value, f"each of {what}", default) for value in given] or [default] * count


def as_axis(value: Any, rank: int) -> int:
    """Return an axis in `0..rank - 1`. A negative one counts from the end."""
    if not -rank <= as_integer(value, "an axis") < rank:
        raise ShapeError(f"there is no axis {value} among {rank} axes")
    return int(value) % rank


def as_axes(values: Any, rank: int) -> list[int]:
    axes = [as_axis(value, rank) for value in as_list(values, "axes")]
    if len(set(axes)) != len(axes):
        raise ShapeError(f"the axes {axes} name one axis twice")
    return axes


def as_member(value: Any, kind: type[E], what: str) -> E:
    if isinstance(value, kind):
        return value
    if issubclass(kind, Flag) and isinstance(value, int) and 0 <= value < 2 ** len(kind):
        return kind(value)
    choices = ", ".join(kind.__members__)
    raise ArgumentTypeError(f"{what} must be a {kind.__name__} ({choices}), not {value!r}")


def as_choice(value: Any, choices: Collection[str], what: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def as_scope(value: Any) -> tuple[str, ...]:
    """Split a scope's name at its dots. An integer will do, as for a layer in a list."""
    is_number = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    parts = tuple((str(value) if is_number else as_name(value)).split("."))
    if not all(parts):
        raise ArgumentError(f"the scope {value!r} needs a name on each side of every dot")
    return parts


def as_name(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ArgumentTypeError(f"a name must be a string that is not empty, not {value!r}")
    return value
