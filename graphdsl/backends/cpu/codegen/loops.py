"""Loop nests for the kernel templates, and the division of a kernel into work items.

A loop nest is a generator, which yields wherever its body should be emitted. It may yield more than
once, for an unrolled loop or a remainder:

    for _ in vectors(emitter, column, 8):
        emitter.store(kernel.stores)
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from graphdsl.backends.cpu.codegen.emitter import Emitter
from graphdsl.backends.cpu.codegen.function import Value
from graphdsl.compiler.plan import Store
from graphdsl.ir.index import Index, Variable, as_extent, ceil_divide, minimum
from graphdsl.ir.scalar import Scalar
from graphdsl.ir.shapes import estimate, extents, unflatten, volume

UNBOUNDED = 2**62
"""The extent of a loop variable whose real bounds are only given when its loop is emitted."""
_ITEM_CYCLES = 2048
_MOST_UNROLLED = 9


@dataclass(frozen=True)
class Bands:
    """How a kernel's work items are laid over its output.

    A band covers `height` steps of `axis`, usually rows, at one point of the `outer` axes. Bands
    are numbered in row-major order, and each is `items` consecutive work items.
    """

    outer: tuple[Variable, ...]
    axis: Variable
    height: int
    items: Index = 1
    footprint: tuple[Variable, int, Index] | None = None
    """For a contraction, its input's variable along `axis`, the stride, and a band's input rows."""

    @property
    def per_outer(self) -> Index:
        """The number of bands at each point of `outer`."""
        return ceil_divide(self.axis.extent, self.height)

    @property
    def count(self) -> Index:
        return volume((*extents(self.outer), self.per_outer))


@dataclass(frozen=True)
class KernelCode:
    """A generated kernel: a function that computes any range of its work items."""

    write: Callable[[], str]
    """Generates the LLVM IR. That is slow, so it is called only if the kernel is not cached."""
    bands: Bands
    cycles: int
    """A rough cost of one item."""
    scratch: Index = 0
    """Bytes that each thread needs for itself."""
    least_cycles: int | None = None
    """What an item costs however small the sizes are, if `cycles` shrinks with them."""

    @property
    def items(self) -> Index:
        return self.bands.count * self.bands.items


def each_item(emitter: Emitter, axes: Sequence[Variable]) -> Iterator[None]:
    """Loop over the work items of this call, binding `axes` to each item's coordinates."""
    item = Variable("item", volume(extents(axes)))
    bounds = Value("i64", 1, "%begin"), Value("i64", 1, "%end")
    with emitter.code.loop(item.name, *bounds) as count:
        emitter.bind(item, count)
        for axis, index in zip(axes, unflatten(item, extents(axes)), strict=True):
            emitter.bind(axis, index)
        yield


def nested(emitter: Emitter, axes: Sequence[Variable], *, unroll: bool = False) -> Iterator[None]:
    """Emit a loop for each of `axes`. With `unroll`, a small nest of known size is unrolled."""
    if not axes:
        yield
    elif unroll and isinstance(count := volume(extents(axes)), int) and count <= _MOST_UNROLLED:
        for value in range(estimate(axes[0].extent) if count else 0):
            with emitter.fixing(axes[0], value):
                yield from nested(emitter, axes[1:], unroll=True)
    else:
        with emitter.loop(axes[0]):
            yield from nested(emitter, axes[1:], unroll=unroll)


def vectors(
    emitter: Emitter,
    axis: Variable,
    width: int,
    start: Index = 0,
    count: Index | None = None,
    *,
    masks: bool = False,
) -> Iterator[None]:
    """Loop along `axis` in vectors of `width`, and then over the rest.

    A known rest is a narrower vector. A symbolic one is a masked vector if `masks`, else scalars.
    With `count`, only that many vectors are visited, from vector number `start` on.
    """
    block = Variable(f"{axis}.vector", as_extent(axis.extent) // width)
    if block.extent != 0:
        stop = block.extent if count is None else minimum(start + count, block.extent)
        with emitter.loop(block, start, stop), emitter.lanes(axis, block * width, width):
            yield
    rest = as_extent(axis.extent) % width
    if rest != 0:
        with emitter.where(() if count is None else (start + count - 1 - block.extent,)):
            if isinstance(rest, int):
                with emitter.lanes(axis, block.extent * width, rest):
                    yield
            elif masks:
                yield from masked_rest(emitter, axis, width)
            else:
                with emitter.loop(axis, block.extent * width):
                    yield


def masked_rest(emitter: Emitter, axis: Variable, width: int) -> Iterator[None]:
    """Visit what follows the last whole vector of `axis`, if anything does, as a masked vector."""
    length = as_extent(axis.extent)
    with (
        emitter.where((length % width - 1,)),
        emitter.lanes(axis, length // width * width, width),
        emitter.where((length - 1 - axis,)),
    ):
        yield


class Partition:
    """Divides a loop nest into work items of about `_ITEM_CYCLES`, vectorised on its last axis.

    If `is_interleaved`, that axis is too short to fill a vector, as a picture's three colours are.
    A vector then holds all of it for several steps of the axis before, which is `vector_axis`,
    and it is listed in `inner_axes`.
    """

    def __init__(
        self,
        axes: Sequence[Variable],
        width: int,
        cycles_per_vector: int,
        is_interleaved: bool = False,
        *,
        masks: bool = False,
    ) -> None:
        self._masks = masks and not is_interleaved and width > 1
        self.inner_axes, self._lanes = (axes[-1],) if is_interleaved else (), width
        if is_interleaved:
            axes, count = axes[:-1], estimate(axes[-1].extent)
            cycles_per_vector *= count // math.gcd(width, count)
            width //= math.gcd(width, count)
        self._axes, self._width, self.vector_axis = axes, width, axes[-1]
        steps = [*extents(axes[:-1]), ceil_divide(as_extent(axes[-1].extent), width)]
        costs = [estimate(*steps[axis + 1 :]) * cycles_per_vector for axis in range(len(axes))]
        self._cut = next((i for i, cost in enumerate(costs) if cost <= _ITEM_CYCLES), len(axes) - 1)
        self._length = max(_ITEM_CYCLES // costs[self._cut], 1)
        self._run = Variable("run", ceil_divide(steps[self._cut], self._length))
        height = self._length * (width if self._cut == len(axes) - 1 else 1)
        self.bands = Bands(tuple(axes[: self._cut]), axes[self._cut], height)
        self.cycles = costs[self._cut] * min(self._length, estimate(steps[self._cut]))

    def visit(
        self, emitter: Emitter, stores: Sequence[Store] = (), indexed: Sequence[Scalar] = ()
    ) -> Iterator[None]:
        """Loop over this call's items.

        The lookups of `stores`, and what it can of the indices in `indexed`, leave the inner loop.
        """
        for _ in self._vectors(emitter, stores, indexed):
            if self.inner_axes:
                yield from emitter.interleaved(self.inner_axes[0], self._lanes)
            else:
                yield

    def _vectors(
        self, emitter: Emitter, stores: Sequence[Store], indexed: Sequence[Scalar]
    ) -> Iterator[None]:
        cut, *inner = self._axes[self._cut :]
        start = self._run * self._length
        values = [store.value for store in stores if not store.where]
        for _ in each_item(emitter, (*self._axes[: self._cut], self._run)):
            if not inner:
                with emitter.hoisting_lookups(values, cut), emitter.hoisting_indices(indexed):
                    yield from vectors(
                        emitter, cut, self._width, start, self._length, masks=self._masks
                    )
                continue
            with emitter.loop(cut, start, minimum(start + self._length, cut.extent)):
                for _ in nested(emitter, inner[:-1]):
                    with (
                        emitter.hoisting_lookups(values, inner[-1]),
                        emitter.hoisting_indices(indexed),
                    ):
                        yield from vectors(emitter, inner[-1], self._width, masks=self._masks)
