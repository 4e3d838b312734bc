"""What the two templates for contractions share.

An item is one tile of pixels and one block of output channels. The input under the tile is first
*staged* in scratch memory through the loader, which the items of one tile do only once.
"""

import itertools
from abc import ABC, abstractmethod
from contextlib import nullcontext
from functools import reduce

from graphdsl.backends.cpu.emitter import Emitter
from graphdsl.backends.cpu.epilogue import Epilogue, each_kind_of_block
from graphdsl.backends.cpu.function import Value, integer, literal
from graphdsl.backends.cpu.loops import KernelCode, each_item, vectors
from graphdsl.backends.cpu.machine import Machine
from graphdsl.backends.cpu.multiplier import Lookahead, Walk
from graphdsl.backends.cpu.tiling import CpuTile
from graphdsl.compiler.plan import ContractKernel, tile_counts
from graphdsl.ir.index import (
    Index,
    Variable,
    ceil_divide,
    maximum,
    minimum,
    split_terms,
    variables,
    whole,
)
from graphdsl.ir.scalar import Guard, Load, Scalar, at, constant, guard, loads
from graphdsl.ir.shapes import Conditions, estimate, extents, inside, likely_step, volume
from graphdsl.ir.tensor import FLOAT32

_CACHED_FILTER_BYTES = 128 * 1024
"""A larger filter is unlikely to be in the core's own cache when it is needed."""
_CACHED_TENSOR_BYTES = 512 * 1024


class Template(ABC):
    scratch_floats: Index

    def __init__(self, kernel: ContractKernel, machine: Machine) -> None:
        assert isinstance(kernel.tile, CpuTile)
        self.kernel, self.contract, self.tile = kernel, kernel.contract, kernel.tile
        self.lanes, self.emitter = machine.lanes, Emitter(kernel)
        self.code, self.depth = self.emitter.code, whole(self.tile.depth)
        contract, tile = self.contract, self.tile

        names = "tile.y", "tile.x", "block"
        self.tile_y, self.tile_x, self.block = map(Variable, names, tile_counts(contract))
        self.origin = self.tile_y.index * tile.rows, self.tile_x.index * tile.columns
        down, across = contract.windows
        self.corner = self.origin[0] * down.stride, self.origin[1] * across.stride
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
        cycles = tile.rows * tile.columns * (products // (2 * machine.lanes) + 4)
        items, scratch = volume(extents(template.axes)), 4 * template.scratch_floats
        return KernelCode(lambda: cls(kernel, machine).write(), items, cycles, scratch)

    @abstractmethod
    def prepare_tile(self) -> None: ...

    @abstractmethod
    def compute_block(self, epilogue: Epilogue) -> None: ...

    def write(self) -> str:
        emitter, code = self.emitter, self.code
        is_prepared = code.variable(literal(False, "i1"))
        for _ in each_item(emitter, self.axes):
            same_tile = code.binary("icmp ne", emitter.index(self.block.index), integer(0))
            with emitter.unless(code.binary("and", is_prepared.get(), same_tile)):
                self.prepare_tile()
            is_prepared.set(literal(True, "i1"))
            for epilogue in each_kind_of_block(emitter, self.kernel, self.lanes, self.block):
                self.compute_block(epilogue)
                epilogue.store_partials(self.tile_y * self.tile_x.extent + self.tile_x)
        return code.text()

    def scratch(self, offset: Index, element: str = "float") -> Value:
        return self.code.offset(Value("ptr", 1, "%scratch"), element, self.emitter.index(offset))

    def stage(
        self,
        start: Index,
        size: tuple[Index, Index],
        strides: tuple[Index, Index, Index],
        *,
        padded: bool = False,
    ) -> None:
        """Copy so many rows and columns through the loader. If `padded`, they may pass the picture."""
        emitter, contract = self.emitter, self.contract
        self.code.comment("Stage the input")
        row, column = Variable("input.row", size[0]), Variable("input.column", size[1])
        y, x = self.corner[0] + row, self.corner[1] + column
        place = start + row * strides[0] + column * strides[1] + contract.k * strides[2]
        within = inside((y, x), extents(contract.positions)) if padded else ()
        value = guard(within, at(contract.input, contract.positions, (y, x)), 0)
        value, rows, first, end = _without_padding(value, column, contract.k)
        with emitter.loop(row):
            # Zeros go wherever the loop below does not write: beside it, or all over the row.
            begin = start + row * strides[0]
            if strides[1] != whole(contract.depth):
                self._clear(begin, size[1] * strides[1])
            else:
                self._clear(begin, first * strides[1])
                self._clear(begin + end * strides[1], (size[1] - end) * strides[1])
                if rows:
                    with emitter.where((-1 - reduce(minimum, rows),)):
                        self._clear(begin, size[1] * strides[1])
            with emitter.where(rows), emitter.loop(column, first, end):
                for _ in vectors(emitter, contract.k, self.lanes):
                    self.code.store(emitter.value(value), self.scratch(emitter.first_lane(place)))

    def stage_planes(
        self, start: Index, size: tuple[Index, Index], strides: tuple[Index, Index, Index]
    ) -> None:
        """Like `stage`, with vectors along the rows, which are a whole number of them long."""
        emitter, contract = self.emitter, self.contract
        self.code.comment("Stage the input")
        row, vector = (
            Variable("input.row", size[0]),
            Variable("input.vector", ceil_divide(size[1], self.lanes)),
        )
        column = Variable("input.column", vector.extent * self.lanes)
        place = self.corner[0] + row, self.corner[1] + column
        within = inside(place[1:], extents(contract.positions[1:]))
        value = guard(within, at(contract.input, contract.positions, place), 0)
        with (
            emitter.loop(row),
            emitter.loop(vector),
            emitter.lanes(column, vector * self.lanes, self.lanes),
            emitter.loop(contract.k),
        ):
            offset = start + row * strides[0] + vector * self.lanes + contract.k * strides[2]
            self.code.store(emitter.value(value), self.scratch(offset))

    def walk(self, strides: tuple[Index, Index, Index]) -> Walk:
        """Over the filter's own taps, for an input with these strides."""
        down, across = self.contract.windows
        steps = down.dilation * strides[0], across.dilation * strides[1], strides[2]
        return Walk((down.taps, across.taps), across.size, self.depth, *steps)

    def filter_block(self, first: Scalar, taps: Index) -> Value:
        """The address of this item's part of a packed filter."""
        assert isinstance(first, Load)
        offset = self.block.index * taps * self.depth * self.tile.channels
        return self.emitter.address(Load(first.tensor, (first.indices[0] + offset,)))

    def prefetch(self, epilogue: Epilogue, first: Index, count: int) -> None:
        """Ask for what the epilogue will touch at some of the tile's pixels, and for the next tile's
        input there. Called between multiplications, this hides the wait for memory behind them.
        """
        emitter, contract, tile = self.emitter, self.contract, self.tile
        near, far = far_accesses(self.kernel)
        if not near and not far:
            return
        with emitter.loop(step := Variable("pixel", count)):
            row, column = (first + step) // tile.columns * (tile.rows > 1), first + step
            y, x = self.origin[0] + row, self.origin[1] + column - row * tile.columns
            for load in near:
                place = at(load, contract.pixels, (y, x))
                self._prefetch_run(place, contract.n, epilogue.start, epilogue.count)
            with emitter.where((-self.block.index,)):
                down, across = contract.windows
                for load, dy, dx in itertools.product(
                    far, range(down.stride), range(across.stride)
                ):
                    ahead = y * down.stride + dy, (x + tile.columns) * across.stride + dx
                    self._prefetch_run(
                        at(load, contract.positions, ahead), contract.k, 0, estimate(contract.depth)
                    )

    def _clear(self, start: Index, count: Index) -> None:
        if count != 0:
            with self.emitter.where((count - 1,)):
                self.code.clear(self.scratch(start), self.emitter.index(4 * count))

    def _prefetch_run(self, load: Scalar, axis: Variable, start: Index, count: int) -> None:
        with (
            self.emitter.loop(line := Variable("line", -(-count // 16)))
            if count > 64
            else nullcontext()
        ):
            for each in [line] if count > 64 else range(-(-count // 16)):
                place = at(load, [axis], [start + 16 * each])
                assert isinstance(place, Load)
                self.code.prefetch(self.emitter.address(place))

    def look_ahead(self, first: Scalar, start: Value, taps: Index, strips: int) -> Lookahead | None:
        """While the strips multiply by so many taps from `start`, they fetch as many more."""
        assert isinstance(first, Load)
        if strips == 1 or 4 * estimate(*first.tensor.shape) <= _CACHED_FILTER_BYTES:
            return None
        distance = self.emitter.index(taps * self.depth * self.tile.channels)
        return Lookahead(self.code.variable(self.code.offset(start, "float", distance)), strips)


def _without_padding(
    value: Scalar, column: Variable, k: Variable
) -> tuple[Scalar, Conditions, Index, Index]:
    """What lies inside a loader's zero padding, in which rows, and from and up to which column."""
    rows: list[Index] = []
    first: Index = 0
    end = column.extent
    while isinstance(value, Guard) and value.operands[1] is constant(0, FLOAT32):
        others = []
        for condition in value.indices:
            step = split_terms(condition)[0].get(column, 0)
            rest = condition - step * column
            if abs(step) > 1 or variables(rest) & {column, k}:
                others.append(condition)
            elif step == 0:
                rows.append(rest)
            else:
                first, end = (
                    (maximum(first, -rest), end) if step == 1 else (first, minimum(end, rest + 1))
                )
        if others:
            value = Guard(tuple(others), *value.operands)
            break
        value = value.operands[0]
    first = minimum(first, column.extent)
    return value, tuple(rows), first, maximum(end, first)


def far_accesses(kernel: ContractKernel) -> tuple[list[Load], list[Load]]:
    """Those of the epilogue and of the loader that run along the channels of a large tensor."""
    contract = kernel.contract

    def chosen(accesses: list[Load], pixel: Variable, axis: Variable) -> list[Load]:
        known = {*kernel.axes, *contract.positions, contract.k}
        large = (x for x in accesses if 4 * estimate(*x.tensor.shape) > _CACHED_TENSOR_BYTES)
        plain = (x for x in large if pixel in x.variables and x.variables <= known)
        return [x for x in plain if likely_step(x.indices[0], axis) == 1][:2]

    stores = kernel.stores
    touched = [*(store.target for store in stores), *loads(*(store.value for store in stores))]
    is_dense = all(window.stride <= 2 for window in contract.windows)
    read = loads(contract.input) if is_dense else []
    return chosen(touched, contract.pixels[1], contract.n), chosen(
        read, contract.positions[1], contract.k
    )


def whole_lines(floats: Index) -> Index:
    return (floats + 15) // 16 * 16
