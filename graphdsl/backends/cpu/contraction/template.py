"""The structure that the direct and the Winograd template share.

A work item is one tile of pixels and one block of output channels. The input that the tile reads is
first staged: passed through the prologue into scratch memory. Consecutive items of one tile share
that staged input.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from graphdsl.backends.cpu.codegen.emitter import Emitter
from graphdsl.backends.cpu.codegen.function import Value, integer, register_type
from graphdsl.backends.cpu.codegen.loops import Bands, KernelCode, each_item
from graphdsl.backends.cpu.codegen.machine import Machine
from graphdsl.backends.cpu.contraction.epilogue import Epilogue, block_epilogues
from graphdsl.backends.cpu.contraction.filters import Filter
from graphdsl.backends.cpu.contraction.microkernel import SumLoops
from graphdsl.backends.cpu.contraction.multipliers import Multiplier, as_elements
from graphdsl.backends.cpu.contraction.prefetching import Prefetcher
from graphdsl.backends.cpu.contraction.staging import Pair, Stager, Strides
from graphdsl.backends.cpu.contraction.tiling import CpuTile
from graphdsl.compiler.plan import ContractKernel, tile_counts
from graphdsl.ir.index import Index, Variable, as_extent, minimum
from graphdsl.ir.scalar import Load
from graphdsl.ir.shapes import estimate, extents, flatten, position, volume
from graphdsl.ir.tensor import DType

_FILTER_BYTES_PER_CYCLE = 8


class Template(ABC):
    scratch_floats: Index
    footprint: Pair
    """The most rows and columns of the input that a tile reads."""

    def __init__(self, kernel: ContractKernel, machine: Machine) -> None:
        assert isinstance(kernel.tile, CpuTile)
        self.kernel, self.contract, self.tile = kernel, kernel.contract, kernel.tile
        self.machine, self.multiplier = machine, Multiplier(machine, self.tile.types)
        self.lanes, self.emitter = self.multiplier.lanes, Emitter(kernel, machine)
        self.code, self.depth = self.emitter.code, as_extent(self.tile.depth)
        self.scratch = self.emitter.scratch
        contract, tile = self.contract, self.tile

        names = "tile.y", "tile.x", "block"
        self.tile_y, self.tile_x, self.block = map(Variable, names, tile_counts(contract))
        self.origin = self.tile_y.index * tile.rows, self.tile_x.index * tile.columns
        down, across = contract.windows
        corner = self.origin[0] * down.stride, self.origin[1] * across.stride
        self.stage = Stager(self.emitter, contract, corner, self.multiplier)
        self.prefetch = Prefetcher(self.emitter, kernel, self.origin, self.block)
        height, width = extents(contract.pixels)
        self.rows = minimum(tile.rows, height - self.origin[0])
        self.columns = minimum(tile.columns, width - self.origin[1])
        # Groups and phases share their pixels' cache lines, so they go inside the tiles.
        shared = len(contract.outer) if contract.is_pointwise else 1
        outer, inner = contract.outer[:shared], contract.outer[shared:]
        self.axes = (*outer, self.tile_y, self.tile_x, *inner, self.block)

    @classmethod
    def code_for(cls, kernel: ContractKernel, machine: Machine) -> KernelCode:
        template, tile = cls(kernel, machine), kernel.tile
        products = estimate(*extents(kernel.contract.taps), tile.depth) * tile.channels
        cycles = (
            tile.rows
            * tile.columns
            * (products // (2 * template.lanes * template.multiplier.run) + 4)
        )
        scratch = 4 * whole_lines(template.scratch_floats) + 8
        # However few its pixels are, an item reads a block of the filter.
        reading = products * tile.filter_type.itemsize // _FILTER_BYTES_PER_CYCLE + 1
        return KernelCode(
            lambda: cls(kernel, machine).write(), template.bands(), cycles, scratch, reading
        )

    def bands(self) -> Bands:
        """Return the kernel's bands: rows of tiles, or single tiles if the output is one row."""
        contract, shared = self.contract, self.axes.index(self.tile_y)
        side = int(contract.pixels[0].extent == 1)
        return Bands(
            self.axes[:shared],
            contract.pixels[side],
            (self.tile.rows, self.tile.columns)[side],
            volume(extents(self.axes[shared + side + 1 :])),
            (contract.positions[side], contract.windows[side].stride, self.footprint[side]),
        )

    @abstractmethod
    def prepare_tile(self) -> None:
        """Emit what all of a tile's blocks of channels share, such as staging its input."""

    @abstractmethod
    def compute_block(self, epilogue: Epilogue) -> None:
        """Emit the multiplication and the epilogue for one block of output channels."""

    def write(self) -> str:
        emitter, code = self.emitter, self.code
        # A thread takes a few items at a time, and its last call may have prepared this tile.
        prepared = self.scratch(whole_lines(self.scratch_floats))
        with emitter.unless(code.binary("icmp ne", Value("i64", 1, "%resumes"), integer(0))):
            code.store(integer(-1), prepared)
        for _ in each_item(emitter, self.axes):
            tile = emitter.index(flatten(position(self.axes[:-1]), extents(self.axes[:-1])))
            with emitter.unless(code.binary("icmp eq", code.load(prepared, "i64"), tile)):
                self.prepare_tile()
            code.store(tile, prepared)
            self.compute_item()
        return code.text()

    def compute_item(self) -> None:
        for epilogue in self.epilogues(self.block):
            self.compute_block(epilogue)

    def epilogues(self, block: Variable) -> Iterator[Epilogue]:
        """Yield each version of a block's epilogue, where the caller applies it to the tile."""
        for epilogue in block_epilogues(self.emitter, self.kernel, self.lanes, block):
            yield epilogue
            epilogue.store_partials(self.tile_y * self.tile_x.extent + self.tile_x)

    def sum_loops(self, strides: Strides) -> SumLoops:
        """Return the loops over the filter's own taps, for an input with these strides."""
        down, across = self.contract.windows
        steps = down.dilation * strides.row, across.dilation * strides.column, strides.k
        return SumLoops((down.taps, across.taps), across.size, self.depth, *steps)

    def filter_block(self, first: Load, taps: Index, block: Index) -> Filter:
        """Return one block of the packed filter that starts at `first`."""
        number = block.index if isinstance(block, Variable) else block
        offset = first.indices[0] + number * taps * self.depth * self.tile.channels
        address = self.emitter.address(Load(first.tensor, (offset,)))
        return Filter(
            self.emitter, self.machine, address, first.tensor.dtype, self.multiplier.filter
        )

    def scratch_of(self, dtype: DType, start: Index, offset: Index) -> Value:
        """Return the address of an element in an array of `dtype` that is at `start` in scratch."""
        return self.scratch(as_elements(start, dtype) + offset, register_type(dtype))


def whole_lines(floats: Index) -> Index:
    """Round a count of floats up to whole cache lines."""
    return (floats + 15) // 16 * 16
