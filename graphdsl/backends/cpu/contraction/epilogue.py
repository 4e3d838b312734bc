"""Emits a contraction's epilogue: the stores and side reductions that follow from its sums."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from graphdsl.backends.cpu.codegen.accumulator import Accumulator
from graphdsl.backends.cpu.codegen.emitter import Emitter
from graphdsl.backends.cpu.codegen.function import Value, integer, register_type
from graphdsl.compiler.plan import ContractKernel, result, tile_number
from graphdsl.ir.functions import MATHS
from graphdsl.ir.index import Index, Variable, as_extent
from graphdsl.ir.scalar import Call, Guard, Load, Lookup, Scalar, walk
from graphdsl.ir.shapes import likely_step, unproven

_SHORT_NODES = 16
_FEWEST_IN_RUN = 8
"""Fewer pixels than this do not repay the merging of their own run of a side reduction."""


class Pixel(NamedTuple):
    """A pixel of the output, and the address of its sums in scratch."""

    row: Index
    column: Index
    sums: Value


class Epilogue:
    """The epilogue for one tile of pixels, and the `count` output channels from `start` on.

    With `masked`, some of those channels may lie past the end of the tensor.
    """

    def __init__(
        self,
        emitter: Emitter,
        kernel: ContractKernel,
        lanes: int,
        start: Index,
        count: int,
        masked: bool,
    ) -> None:
        self._emitter, self._kernel, self.start, self._masked = emitter, kernel, start, masked
        self.count, self._sum = count, result(0, kernel.tile.types.sums)
        if _is_straight_line(kernel) and _has_maths(kernel):
            # LLVM interleaves the parts of a wide vector, which hides the polynomials' latency.
            lanes *= 4
        self._groups = [(first, min(lanes, count - first)) for first in range(0, count, lanes)]
        self._totals = [
            [Accumulator(emitter, side.reducer, width) for side in kernel.reductions]
            for _, width in self._groups
        ]

    def apply(self, pixel: Pixel) -> None:
        for first, totals in self._vectors():
            self._apply(pixel, first, totals)

    def apply_to_patch(self, pixels: Callable[[], Iterator[Pixel]], most: int) -> None:
        """Emit the epilogue for up to `most` pixels, over which `pixels` emits a loop."""
        if not self._kernel.reductions or most < _FEWEST_IN_RUN:
            for pixel in pixels():
                self.apply(pixel)
            return
        # The tile's totals are too many for the registers, and those of one vector are not.
        for first, totals in self._vectors():
            reducers = (side.reducer.for_run(most) for side in self._kernel.reductions)
            runs = [Accumulator(self._emitter, x, self._emitter.width) for x in reducers]
            for pixel in pixels():
                self._apply(pixel, first, runs)
            for total, run in zip(totals, runs, strict=True):
                total.absorb(run.results())

    def _apply(self, pixel: Pixel, first: int, totals: Sequence[Accumulator]) -> None:
        """Emit the epilogue for one vector of a pixel's channels, from number `first` on."""
        emitter, kernel, code = self._emitter, self._kernel, self._emitter.code
        for axis, index in zip(kernel.contract.pixels, (pixel.row, pixel.column), strict=True):
            emitter.bind(axis, index)
        element = register_type(self._sum.dtype)
        value = code.load(code.offset(pixel.sums, element, integer(first)), element, emitter.width)
        with emitter.knowing({self._sum: value}):
            emitter.store(kernel.stores)
            for side, total in zip(kernel.reductions, totals, strict=True):
                total.step(side.values, side.where)

    def apply_to_registers(
        self, row: Index, columns: Sequence[Index], sums: list[list[Value]]
    ) -> None:
        """Emit the epilogue for several pixels of a row, loading per-channel values once."""
        emitter, kernel = self._emitter, self._kernel
        pixels = kernel.contract.pixels
        places = [emitter.index(column) for column in columns]
        emitter.bind(pixels[0], row)
        for vector, _ in enumerate(self._vectors()):
            emitter.hoist_loads(kernel.stores, pixels[1])
            for place, values in zip(places, sums, strict=True):
                value = emitter.code.pick(values[vector], range(emitter.width))
                with emitter.knowing({self._sum: value}):
                    emitter.bind(pixels[1], place)
                    emitter.store(kernel.stores)

    def store_partials(self, number: Index) -> None:
        """Store the side reductions' states, as those of the tile with this `number`."""
        self._emitter.bind(tile_number(self._kernel.contract), number)
        for _, totals in self._vectors():
            for side, total in zip(self._kernel.reductions, totals, strict=True):
                for target, part in zip(side.targets, total.state(), strict=True):
                    self._emitter.write(target, part)

    def _vectors(self) -> Iterator[tuple[int, list[Accumulator]]]:
        emitter, n = self._emitter, self._kernel.contract.n
        for (first, width), totals in zip(self._groups, self._totals, strict=True):
            channel = self.start + first + Variable("lane", width).index
            within = unproven([as_extent(n.extent) - 1 - channel] * self._masked)
            with emitter.lanes(n, self.start + first, width), emitter.where(within):
                yield first, totals


def is_short_epilogue(kernel: ContractKernel) -> bool:
    """Whether an epilogue is small enough to be unrolled for every pixel of a strip."""
    return (
        _is_straight_line(kernel) and not _has_maths(kernel) and len(_nodes(kernel)) <= _SHORT_NODES
    )


def _is_straight_line(kernel: ContractKernel) -> bool:
    """Whether an epilogue has no branch or reduction, and no access strided in channels."""
    nodes = _nodes(kernel)
    accesses = [*kernel.targets(), *(x for x in nodes if isinstance(x, Load))]
    is_dense = all(likely_step(x.indices[0], kernel.contract.n) <= 1 for x in accesses)
    is_whole = not kernel.reductions and not any(store.where for store in kernel.stores)
    return is_dense and is_whole and not any(isinstance(x, Guard | Lookup) for x in nodes)


def _has_maths(kernel: ContractKernel) -> bool:
    return any(isinstance(x, Call) and x.function in MATHS for x in _nodes(kernel))


def _nodes(kernel: ContractKernel) -> list[Scalar]:
    return list(walk(*(store.value for store in kernel.stores)))


def block_epilogues(
    emitter: Emitter, kernel: ContractKernel, lanes: int, block: Variable
) -> Iterator[Epilogue]:
    """Branch on whether `block` is a full block of channels or the remainder.

    Each branch yields its `Epilogue`, and the caller emits the block's code there.
    """
    size, extent = kernel.tile.channels, as_extent(kernel.contract.n.extent)
    full, rest = Variable("block.full", extent // size), extent % size
    if full.extent != 0:
        with emitter.where((full.extent - 1 - block,) if rest != 0 else ()):
            emitter.bind(full, block)
            yield Epilogue(emitter, kernel, lanes, full.index * size, size, masked=False)
    if rest != 0:
        with emitter.where((block - full.extent,)):
            count = rest if isinstance(rest, int) else size
            yield Epilogue(
                emitter, kernel, lanes, full.extent * size, count, not isinstance(rest, int)
            )
