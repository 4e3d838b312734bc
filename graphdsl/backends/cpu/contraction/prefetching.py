"""Emits software prefetches between a contraction's multiplications, to hide memory latency."""

import itertools

from graphdsl.backends.cpu.codegen.emitter import Emitter
from graphdsl.backends.cpu.codegen.loops import nested
from graphdsl.backends.cpu.contraction.epilogue import Epilogue
from graphdsl.backends.cpu.contraction.filters import Filter
from graphdsl.backends.cpu.contraction.microkernel import FilterPrefetch
from graphdsl.compiler.plan import ContractKernel
from graphdsl.ir.index import Index, Variable, as_extent
from graphdsl.ir.scalar import Load, Scalar, at, loads
from graphdsl.ir.shapes import estimate, likely_step, volume

_CACHED_FILTER_BYTES = 128 * 1024
"""A larger filter is unlikely to be in the core's own cache when it is needed."""
_STREAMED_TENSOR_BYTES = 6 * 1024 * 1024
"""Hardware prefetchers keep up with a tensor of up to this size, and hints only slow them."""
_LINE_FLOATS = 16


def is_streamed(access: Load) -> Index:
    """Return the condition that a tensor is so large as to come from main memory."""
    return 4 * volume(access.tensor.shape) - _STREAMED_TENSOR_BYTES - 1


class Prefetcher:
    def __init__(
        self, emitter: Emitter, kernel: ContractKernel, origin: tuple[Index, Index], block: Variable
    ) -> None:
        self._emitter, self._kernel, self._origin, self._block = emitter, kernel, origin, block

    def pixels(self, epilogue: Epilogue, first: Index, count: int) -> None:
        """Prefetch for `count` of the tile's pixels from `first` on.

        That covers what their epilogue will load and store, and the same pixels of the next tile's
        input.
        """
        emitter, contract, tile = self._emitter, self._kernel.contract, self._kernel.tile
        (down, across), stores = contract.windows, self._kernel.stores
        touched = [*(store.target for store in stores), *loads(*(x.value for x in stores))]
        read = loads(contract.input) if max(down.stride, across.stride) <= 2 else []
        touched = self._worth_fetching(touched, contract.pixels[1], contract.n)
        read = self._worth_fetching(read, contract.positions[1], contract.k)
        if not touched and not read:
            return
        with emitter.loop(step := Variable("pixel", count)):
            row = (first + step) // tile.columns if tile.rows > 1 else 0
            y, x = self._origin[0] + row, self._origin[1] + first + step - row * tile.columns
            for load in touched:
                place = at(load, contract.pixels, (y, x))
                self._run(place, contract.n, epilogue.start, epilogue.count)
            with emitter.where((-self._block.index,)):
                for load, dy, dx in itertools.product(
                    read, range(down.stride), range(across.stride)
                ):
                    ahead = y * down.stride + dy, (x + tile.columns) * across.stride + dx
                    place = at(load, contract.positions, ahead)
                    self._run(place, contract.k, 0, estimate(contract.depth))

    def filter(self, first: Load, start: Filter, taps: Index, strips: int) -> FilterPrefetch | None:
        """Return a cursor to the filter data after the `taps` at `start`, if worth prefetching."""
        if (
            strips == 1
            or start.dtype.itemsize * estimate(*first.tensor.shape) <= _CACHED_FILTER_BYTES
        ):
            return None
        tile = self._kernel.tile
        return FilterPrefetch([start.after(taps * as_extent(tile.depth) * tile.channels)], strips)

    def _worth_fetching(self, accesses: list[Load], pixel: Variable, axis: Variable) -> list[Load]:
        """Return up to two of `accesses` that are contiguous along `axis` in a large tensor."""
        contract = self._kernel.contract
        known = {*contract.axes, *contract.positions, contract.k}
        far = (x for x in accesses if 4 * estimate(*x.tensor.shape) > _STREAMED_TENSOR_BYTES)
        plain = (x for x in far if pixel in x.variables and x.variables <= known)
        return [x for x in plain if likely_step(x.indices[0], axis) == 1][:2]

    def _run(self, load: Scalar, axis: Variable, start: Index, count: int) -> None:
        """Prefetch the cache lines of `count` elements along `axis`, from `start` on."""
        line = Variable("line", -(-count // _LINE_FLOATS))
        place = at(load, [axis], [start + _LINE_FLOATS * line])
        assert isinstance(place, Load)
        for _ in nested(self._emitter, [line], unroll=True):
            self._emitter.code.prefetch(self._emitter.address(place))
