"""Finds the products and the gathers of a network that read a stored matrix, filter or table."""

from collections.abc import Iterator
from dataclasses import dataclass

from graphdsl.graph.operator_graph import Network
from graphdsl.graph.records import Declaration, Operator, Source
from graphdsl.ir.index import Variable, variables
from graphdsl.ir.primitives import Contract, Map
from graphdsl.ir.scalar import Load, Scalar, at, loads
from graphdsl.ir.shapes import estimate
from graphdsl.ir.tensor import FLOAT32, Tensor, computed_as, is_float
from graphdsl.ops.core.promotion import VIEWS

_PRODUCTS = frozenset(["convolution", "einsum", "gemm", "matmul"])
_RECURRENT = frozenset(["gru", "lstm", "rnn"])
_PASSED = VIEWS | {"cast", "identity"}


@dataclass(frozen=True)
class Use:
    """An operator that reads a weight as its matrix, its filter or its table of rows."""

    declaration: Declaration
    weight: Source
    views: tuple[Declaration, ...]
    """The views and the casts that lie between the weight and the operator."""
    channel_axis: int
    depth_axis: int | None = None
    """The weight's axis that is summed over. A table and a depthwise filter have none."""
    activation: Tensor | None = None
    """The operand that the weight multiplies, if quantising that would pay."""


@dataclass(frozen=True)
class _Origin:
    """The element of a declared tensor that an operand is, and the declarations in between."""

    load: Load
    views: tuple[Declaration, ...]
    weight: Source | None


def find_uses(network: Network) -> Iterator[Use]:
    finder = _Finder(network)
    for declaration in network.declarations:
        if (kind := kind_of(declaration)) == "take":
            yield from finder.table(declaration)
        elif kind in _PRODUCTS | _RECURRENT:
            for primitive in declaration.primitives:
                if isinstance(primitive, Contract) and primitive.output.dtype == FLOAT32:
                    yield from finder.matrices(declaration, primitive)


def kind_of(declaration: Declaration) -> str | None:
    return declaration.subject.kind if isinstance(declaration.subject, Operator) else None


class _Finder:
    def __init__(self, network: Network) -> None:
        self._sources = {
            x.subject.buffer: x.subject
            for x in network.declarations
            if isinstance(x.subject, Source)
        }
        self._maps = {
            x.output: (x, declaration)
            for declaration in network.declarations
            for x in declaration.primitives
            if isinstance(x, Map) and is_float(x.output.dtype)
        }

    def table(self, take: Declaration) -> Iterator[Use]:
        assert isinstance(take.subject, Operator)
        table = take.operands[0]
        weight = self._weight(table)
        is_of_rows = len(table.shape) == 2 and take.subject.attributes.get("axis", 0) in (0, -2)
        # A constant table is more often a mask or a function's values than something learnt.
        if (
            weight
            and weight.role == "weight"
            and is_of_rows
            and computed_as(table.dtype) == FLOAT32
        ):
            yield Use(take, weight, (), 0)

    def matrices(self, product: Declaration, contract: Contract) -> Iterator[Use]:
        """Yield a use for the filter and, as in `w @ x`, for the left operand, if it is stored."""
        sides: list[tuple[Scalar, Scalar, tuple[Variable, ...]]]
        sides = [(contract.filter, contract.input, (contract.n,))]
        if kind_of(product) in _PRODUCTS - {"convolution"}:
            sides.append((contract.input, contract.filter, contract.positions))
        for operand, other, channels in sides:
            for origin in (self._origin(x, product, _PASSED) for x in loads(operand)):
                if origin.weight and (axes := _axes(origin.load, contract, channels)):
                    # A depthwise convolution has no sum over channels for integers to speed up.
                    activation = None if axes[1] is None else self._activation(other, product)
                    yield Use(product, origin.weight, origin.views, *axes, activation)

    def _activation(self, operand: Scalar, product: Declaration) -> Tensor | None:
        if kind_of(product) not in _PRODUCTS or len(read := list(loads(operand))) != 1:
            return None
        tensor = self._origin(read[0], product, frozenset()).load.tensor
        is_stored = self._origin(read[0], product, _PASSED).weight is not None
        is_wanted = tensor in product.operands and is_float(tensor.dtype) and not is_stored
        return tensor if is_wanted else None

    def _origin(self, load: Load, reader: Declaration, passed: frozenset[str]) -> _Origin:
        """Follow a load through the reader's own maps, and then through these kinds of operator."""
        views = []
        while load.tensor in self._maps:
            step, declaration = self._maps[load.tensor]
            if declaration is not reader and kind_of(declaration) not in passed:
                break
            if len(read := list(loads(at(step.value, step.axes, load.indices)))) != 1:
                break
            load = read[0]
            views += [declaration] * (declaration is not reader)
        return _Origin(load, tuple(views), self._weight(load.tensor))

    def _weight(self, tensor: Tensor) -> Source | None:
        source = self._sources.get(tensor)
        is_matrix = len(tensor.shape) > 1 and 0 not in tensor.shape and is_float(tensor.dtype)
        return source if source and is_matrix and not (source.varies or source.is_frozen) else None


def _axes(
    load: Load, contract: Contract, channels: tuple[Variable, ...]
) -> tuple[int, int | None] | None:
    """Return the axis of a weight whose scales can be taken out of the sums, and the one summed."""
    used, shape = [variables(x) for x in load.indices], load.tensor.shape
    free = [axis for axis, x in enumerate(used) if x.isdisjoint((contract.k, *contract.taps))]
    if not free:
        return None
    channel = max(free, key=lambda x: (not used[x].isdisjoint(channels), estimate(shape[x])))
    return channel, max((axis for axis, x in enumerate(used) if contract.k in x), default=None)
