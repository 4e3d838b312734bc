"""Expression: a user's handle on a value in a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, Protocol

import numpy as np

from graphdsl.errors import ArgumentError, ArgumentTypeError
from graphdsl.graph.arguments import ExpressionBase, as_choice, as_dtype, as_list, is_list
from graphdsl.graph.descriptions import TensorDesc
from graphdsl.graph.operator_graph import OperatorGraph
from graphdsl.ir.index import Index, Shape, Symbol, Symbolic, product
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import DType, Tensor, is_float
from graphdsl.ops.core.outputs import expect_not_outputs
from graphdsl.ops.core.registry import OPERATORS


class Scope(Protocol):
    """What an expression needs from its builder."""

    @property
    def graph(self) -> OperatorGraph: ...

    @property
    def numpy(self) -> Any:
        """The package `graphdsl.numpy_api`, which is written with the operators."""

    def expression(self, tensor: Tensor) -> Expression: ...

    def evaluate(self, tensor: Tensor, inputs: Any) -> Any: ...

    def to_html(self, tensor: Tensor) -> str: ...


def _method(kind: str, *, reflected: bool = False) -> Callable[[Expression, Any], Expression]:
    def method(self: Expression, other: Any) -> Expression:
        return _declare(kind, other, self) if reflected else _declare(kind, self, other)

    return method


def _array_method(function: str) -> Callable[..., Expression]:
    """Return a method that calls NumPy's function of this name, with the expression first."""

    def method(self: Expression, *arguments: Any, **keywords: Any) -> Expression:
        result: Expression = self._scope.numpy.call(function, self, (self, *arguments), keywords)
        return result

    method.__doc__ = f"See `numpy.{function}`."
    return method


class Expression(ExpressionBase):
    """A tensor in a graph. Python's operators and NumPy's functions on it add to the graph."""

    def __init__(self, scope: Scope, tensor: Tensor) -> None:
        self._scope, self._tensor = scope, tensor

    @property
    def name(self) -> str:
        return self._scope.graph.name_of(self._tensor)

    @property
    def shape(self) -> Shape:
        """Integers, and symbolic sizes that can be used wherever a size can."""
        return self._tensor.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self._tensor.dtype

    @property
    def size(self) -> Index:
        return product(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Index:
        return self.size * self.itemsize

    @property
    def T(self) -> Expression:
        """The axes in reverse order."""
        return self.transpose()

    @property
    def mT(self) -> Expression:
        """The last two axes swapped."""
        return _array_method("matrix_transpose")(self)

    @property
    def real(self) -> Expression:
        return self

    @property
    def imag(self) -> Expression:
        return _array_method("imag")(self)

    def get_output_desc(self) -> TensorDesc:
        return self._scope.graph.view_of(self._tensor)[1]

    def eval(self, inputs: Mapping[str, Any] | Any = None) -> Any:
        """Compile and run what this value needs. `inputs` is a dict by name, or the only input."""
        return self._scope.evaluate(self._tensor, inputs)

    def _as_size(self, what: str) -> Symbolic:
        return size_of(one_integer(self, what))

    def compress(self, condition: Any, *arguments: Any, **keywords: Any) -> Expression:
        """See `numpy.compress`."""
        given = (condition, self, *arguments)
        result: Expression = self._scope.numpy.call("compress", self, given, keywords)
        return result

    def nonzero(self) -> tuple[Expression, ...]:
        """See `numpy.nonzero`."""
        return tuple(self._scope.numpy.call("nonzero", self, (self,), {}))

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Expression:
        """See `numpy.reshape`. `copy` has no effect, since an expression never changes."""
        if as_choice(order, ["C", "F"], "order") == "F":
            return self.T.reshape(as_list(_unpacked(shape), "shape")[::-1]).T
        return _declare("reshape", self, _unpacked(shape))

    def transpose(self, *axes: Any) -> Expression:
        return _declare("transpose", self, _unpacked(axes) if axes else None)

    def astype(self, dtype: Any, *, casting: str = "unsafe", copy: bool = True) -> Expression:
        """See `numpy.ndarray.astype`. `copy` has no effect, since an expression never changes."""
        rule: Any = as_choice(casting, ["no", "equiv", "safe", "same_kind", "unsafe"], "casting")
        if rule != "unsafe" and not np.can_cast(self.dtype, as_dtype(dtype), rule):
            raise ArgumentTypeError(
                f"casting={rule!r} forbids casting {self!r} to {as_dtype(dtype)}"
            )
        return _declare("cast", self, dtype)

    def sort(self, *arguments: Any, **keywords: Any) -> NoReturn:
        """Raise, since NumPy's sorts in place, and its callers would drop a sorted copy."""
        raise ArgumentTypeError("an expression never changes, so write x = np.sort(x) for x.sort()")

    all, any = _array_method("all"), _array_method("any")
    argmax, argmin = _array_method("argmax"), _array_method("argmin")
    argsort = _array_method("argsort")
    choose, take = _array_method("choose"), _array_method("take")
    clip, round = _array_method("clip"), _array_method("round")
    conj = conjugate = copy = _array_method("copy")
    cumprod, cumsum = _array_method("cumprod"), _array_method("cumsum")
    diagonal, trace = _array_method("diagonal"), _array_method("trace")
    dot, searchsorted = _array_method("dot"), _array_method("searchsorted")
    flatten = ravel = _array_method("ravel")
    max, min = _array_method("max"), _array_method("min")
    mean, std, var = _array_method("mean"), _array_method("std"), _array_method("var")
    prod, sum = _array_method("prod"), _array_method("sum")
    repeat, view = _array_method("repeat"), _array_method("ndarray.view")
    squeeze, swapaxes = _array_method("squeeze"), _array_method("swapaxes")

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return self._scope.numpy.call_function(function, self, arguments, keywords)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        return self._scope.numpy.call_ufunc(ufunc, method, self, inputs, keywords)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return self._scope.numpy.namespace

    def __getitem__(self, key: Any) -> Expression:
        items = key if isinstance(key, tuple) else (key,)
        result: Expression = self._scope.numpy.subscript(self, items)
        return result

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError(f"{self!r} is a scalar, and has no length")
        if not isinstance(length := self.shape[0], int):
            raise ArgumentTypeError(
                f"the length of {self!r} is not known until the model runs. For its size, write "
                ".shape[0]; to take it apart, index it."
            )
        return length

    def __iter__(self) -> Iterator[Expression]:
        return (self[place] for place in range(len(self)))

    def __pos__(self) -> Expression:
        return self

    def __divmod__(self, other: Any) -> tuple[Expression, Expression]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Expression, Expression]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __neg__(self) -> Expression:
        return _declare("negate", self)

    def __abs__(self) -> Expression:
        return _declare("abs", self)

    def __invert__(self) -> Expression:
        return _declare("bit_not", self)

    __add__, __radd__ = _method("add"), _method("add", reflected=True)
    __sub__, __rsub__ = _method("subtract"), _method("subtract", reflected=True)
    __mul__, __rmul__ = _method("multiply"), _method("multiply", reflected=True)
    __truediv__, __rtruediv__ = _method("true_divide"), _method("true_divide", reflected=True)
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _method("floor_divide", reflected=True)
    __mod__, __rmod__ = _method("modulus_floor"), _method("modulus_floor", reflected=True)
    __pow__, __rpow__ = _method("pow"), _method("pow", reflected=True)
    __matmul__, __rmatmul__ = _method("matmul"), _method("matmul", reflected=True)
    __and__, __rand__ = _method("bit_and"), _method("bit_and", reflected=True)
    __or__, __ror__ = _method("bit_or"), _method("bit_or", reflected=True)
    __xor__, __rxor__ = _method("bit_xor"), _method("bit_xor", reflected=True)
    __lshift__, __rlshift__ = _method("bit_shift_left"), _method("bit_shift_left", reflected=True)
    __rshift__, __rrshift__ = _method("bit_shift_right"), _method("bit_shift_right", reflected=True)
    __lt__, __le__ = _method("less_than"), _method("less_than_or_equal")
    __gt__, __ge__ = _method("greater_than"), _method("greater_than_or_equal")

    def __eq__(self, other: object) -> Expression:  # type: ignore[override]
        return NotImplemented if isinstance(other, str | None) else _declare("equals", self, other)

    def __ne__(self, other: object) -> Expression:  # type: ignore[override]
        if isinstance(other, str | None):
            return NotImplemented
        return _declare("not_equals", self, other)

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise ArgumentTypeError(
            f"{self!r} has no truth value until the model runs. Choose between values with "
            "dml.where, branch with dml.cond, loop with dml.while_loop, and compare expressions "
            "themselves with `is`."
        )

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise ArgumentTypeError(
            f"{self!r} has no values until the model runs. Use operators like dml.exp on it, or "
            "get an array with .eval(inputs). To index an array with it, make that array a "
            "builder.constant; to gather several in one, use np.stack; and to use it as a size in "
            "np.arange or np.ones, pass it as like= too."
        )

    __float__ = __int__ = __array__

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise ArgumentTypeError(
            f"{self!r} cannot be changed. Make a new value with dml.where or dml.scatter_nd."
        )

    def __repr__(self) -> str:
        return f"<Expression {self.name!r} {self.dtype}{describe(self.shape)}>"

    def _repr_html_(self) -> str:
        return self._scope.to_html(self._tensor)


def scope_of(expression: Expression) -> Scope:
    return expression._scope


def tensor_of(expression: Any, scope: Scope | None = None) -> Tensor:
    """Return an expression's tensor. Raise if it is no expression, or is not of a given `scope`."""
    if not isinstance(expression, Expression):
        expect_not_outputs(expression)
        raise ArgumentTypeError(f"expected an Expression, not {type(expression).__name__}")
    if scope is not None and expression._scope is not scope:
        raise ArgumentError(f"{expression!r} belongs to another GraphBuilder")
    return expression._tensor


def expect_own(value: Any, scope: Scope) -> None:
    """Raise if an argument holds another builder's expression, whose size means nothing here."""
    if isinstance(value, Expression):
        tensor_of(value, scope)
    elif isinstance(value, slice):
        expect_own((value.start, value.stop), scope)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            expect_own(item, scope)


def one_integer(value: Expression, what: str) -> Expression:
    """Return `value`, or raise if it cannot stand for an integer argument."""
    if value.dtype.kind not in "iu" or (isinstance(value.size, int) and value.size != 1):
        advice = "; round it, and use .astype('int64')" * is_float(value.dtype)
        raise ArgumentTypeError(f"{what} must be one integer, not {value!r}{advice}")
    return value


def size_of(value: Expression, name: str | None = None) -> Symbol:
    """Return the size from data that `value` holds. With no name, it is declared only once."""
    tensor, graph = tensor_of(value), scope_of(value).graph

    def declare() -> Symbol:
        result = OPERATORS["size_from"](value, name=name)
        return graph.declaration_of(tensor_of(result)).defined_sizes[0]

    return graph.once(("size", tensor), declare) if name is None else declare()


def _declare(kind: str, *arguments: Any) -> Expression:
    """Call an operator by its name, since the operators' modules import this one."""
    result: Expression = OPERATORS[kind](*arguments)
    return result


def _unpacked(values: tuple[Any, ...]) -> Any:
    """Both `reshape(2, 3)` and `reshape((2, 3))` are allowed."""
    return values[0] if len(values) == 1 and is_list(values[0]) else values
