"""Generates the hooks for contract.cuh, which computes convolutions and matrix products."""

from dataclasses import dataclass, replace

from graphdsl.backends.cuda.codegen.epilogue import describe_epilogue
from graphdsl.backends.cuda.codegen.geometry import THREADS, CudaTile, Staging, stage
from graphdsl.backends.cuda.codegen.hooks import Hooks, Indirect, KernelCode, linearize
from graphdsl.backends.cuda.codegen.parts import Parts, find_parts, taps_of_parts
from graphdsl.backends.cuda.codegen.prologue import describe_prologue
from graphdsl.backends.cuda.codegen.syntax import type_name
from graphdsl.compiler.passes.loops import is_denser_along
from graphdsl.compiler.plan import ContractKernel, tile_counts
from graphdsl.ir.index import Index, Replacements, Symbolic, Variable, high, substitute
from graphdsl.ir.primitives import TiledContract
from graphdsl.ir.reducers import PRODUCTS_IN_RUN
from graphdsl.ir.scalar import loads
from graphdsl.ir.shapes import estimate, extents, volume
from graphdsl.ir.tensor import FLOAT32

_MOST_UNROLLED = 768
"""The most tensor-core instructions that the main loop is unrolled into."""
_MOST_UNROLLED_STEPS = 8


@dataclass(frozen=True)
class Product:
    """What a kernel needs in order to multiply a tile, and to find its sums in shared memory."""

    tile: CudaTile
    outer: Variable
    part: Variable
    indices: dict[Symbolic, Index]
    """The contraction's outer axes, in terms of `outer` and `part`."""
    shared_bytes: int
    resident: int
    """The number of blocks whose registers are to fit on a multiprocessor."""

    @property
    def microkernel(self) -> str:
        return f"{self._kind.title()}Microkernel<Hooks>"

    @property
    def skeletons(self) -> list[str]:
        pieces = ["merge", "tiling", "staging", "quantized_filter", "epilogue", "contract"]
        return [*pieces, f"{self._kind}_microkernel"]

    @property
    def _kind(self) -> str:
        return "tensor" if self.tile.uses_tensor_cores else "register"


def contract_code(kernel: ContractKernel, indirect: Indirect) -> KernelCode:
    hooks = Hooks(kernel, indirect)
    product = describe_product(hooks, kernel.contract)
    place = product.outer, product.part, product.indices
    shared = max(product.shared_bytes, describe_epilogue(hooks, kernel, product.tile, *place))
    run = f"run_contract<{product.microkernel}>"
    blocks = product.outer.extent * volume(tile_counts(kernel.contract))
    return hooks.code("contract", product.skeletons, run, blocks, THREADS, shared, product.resident)


def describe_product(hooks: Hooks, contract: TiledContract) -> Product:
    """Add the hooks that `sum_tile` needs, which are all but the epilogue's."""
    tile = contract.tile
    assert isinstance(tile, CudaTile)
    # Tiles are chosen by sizes, before fusion, so it is only here that sharing is certain.
    parts = find_parts(contract, tile.parts) or Parts((), {}, [(0, 0)])
    tile = replace(tile, parts=len(parts.first_taps))
    outer, indices = linearize("outer", contract.outer[: len(contract.outer) - len(parts.axes)])
    part, part_indices = linearize("part", parts.axes)
    along_pixels = is_denser_along(loads(contract.input), contract.positions[1], contract.k)
    staging = stage(contract.form, tile, along_pixels=along_pixels)
    _describe_tiling(hooks, contract, tile, staging)
    hooks.constants(LOADS_ALONG_PIXELS=along_pixels)
    hooks.sizes(outers=outer.extent)
    _describe_taps(hooks, contract, parts, outer, indices)
    with hooks.function("const FilterOperand* filter()", outer, part) as code:
        code.line(f"return {code.address(contract.filter.substituted(indices | part_indices))};")
    _describe_quantization(hooks, contract, tile, outer, indices)
    describe_prologue(hooks, contract, tile, outer, indices | parts.widest)
    # A prologue that sums a window holds all its taps at once.
    is_large = tile.sum_registers >= 64 or len(loads(contract.input)) > 8
    return Product(
        tile, outer, part, indices | part_indices, staging.shared_bytes, 2 if is_large else 3
    )


def _describe_tiling(
    hooks: Hooks, contract: TiledContract, tile: CudaTile, staging: Staging
) -> None:
    down, across = contract.windows
    rows, columns = extents(contract.pixels)
    tiles_down, tiles_across, channel_blocks = tile_counts(contract)
    hooks.add(f"using Operand = {type_name(tile.operand_type)};")
    hooks.add(f"using FilterOperand = {type_name(tile.filter_type)};")
    sums = tile.types.sums
    hooks.add(f"using Sum = {'unsigned ' * (sums.kind == 'i')}{type_name(sums)};")
    hooks.constants(TILE_ROWS=tile.rows, TILE_COLUMNS=tile.columns, CHANNELS=tile.channels)
    hooks.constants(WARPS_DOWN=tile.warps_down, SLICES=tile.slices, PACKETS=tile.packets)
    hooks.constants(USED_IN_PACKET=int(min(high(contract.depth), tile.packet)))
    hooks.constants(WINDOW_ROWS=estimate(down.size), WINDOW_COLUMNS=estimate(across.size))
    hooks.constants(STRIDE_DOWN=down.stride, STRIDE_ACROSS=across.stride)
    hooks.constants(DILATION_DOWN=down.dilation, DILATION_ACROSS=across.dilation)
    hooks.constants(HALO_ROWS=staging.halo_rows, HALO_COLUMNS=staging.halo_columns)
    hooks.constants(STAGES=tile.stages, INPUT_BUFFERS=staging.input_buffers, GROUP=staging.group)
    hooks.constants(PHASE_PITCH=staging.phase_pitch, ROW_PITCH=staging.row_pitch)
    hooks.constants(PLANE_PITCH=staging.plane_pitch, SUMS_PITCH=tile.sums_pitch)
    hooks.constants(PARTS=tile.parts, FILTER_ROWS=staging.filter_rows)
    _describe_unrolling(hooks, contract, tile)
    hooks.constants(RUN_STEPS=_steps_in_run(contract, tile))
    hooks.sizes(
        rows=rows,
        columns=columns,
        tiles_down=tiles_down,
        tiles_across=tiles_across,
        channel_blocks=channel_blocks,
        depth_blocks=tile.depth_blocks(contract.depth),
    )


def _describe_quantization(
    hooks: Hooks, contract: TiledContract, tile: CudaTile, outer: Variable, indices: Replacements
) -> None:
    """Add the hooks for quantized_filter.cuh, which has nothing to do if `CODE_BITS` is 0."""
    format = tile.quantization
    hooks.constants(CODE_BITS=format.bits if format else 0)
    if format is None:
        return
    hooks.constants(SCALE_GROUP=format.group, KNOWN_ZERO=format.zero)
    hooks.constants(STAGED_RUN=tile.packet if tile.uses_tensor_cores else 1)
    hooks.constants(HAS_ZEROS=format.zeros is not None)
    hooks.add(f"using Scale = {type_name(format.scales)};")
    hooks.add(f"using Zero = {type_name(FLOAT32 if format.zeros is None else format.zeros)};")
    heads = "const Scale* scales()", "const Zero* zeros()"
    for head, first in zip(heads, contract.filters[1:], strict=False):
        with hooks.function(head, outer) as code:
            code.line(f"return {code.address(first.substituted(indices))};")


def _describe_unrolling(hooks: Hooks, contract: TiledContract, tile: CudaTile) -> None:
    """Say how far the main loop is unrolled: over the window's columns, and then over all of K.

    An unrolled step knows which parts take it, what it fetches, and where its buffers lie.
    """
    rows, columns = map(estimate, extents(contract.taps))
    products = rows * columns * tile.sums_per_thread // 4 * max(tile.packets // 2 // tile.slices, 1)
    room = _MOST_UNROLLED // products if tile.uses_tensor_cores else 0
    blocks = tile.depth_blocks(contract.depth)
    fits = isinstance(blocks, int) and blocks <= min(room, _MOST_UNROLLED_STEPS // columns)
    hooks.constants(UNROLLED_BLOCKS=estimate(blocks) if fits else 1)
    hooks.constants(UNROLLS_COLUMNS=room > 0 or tile.parts > 1)


def _steps_in_run(contract: TiledContract, tile: CudaTile) -> int:
    """Return the steps between updates of a thread's `KahanSum`, or 0 if it needs none."""
    if tile.types.sums.kind != "f":
        return 0
    down, across = (estimate(window.size) for window in contract.windows)
    # Tensor cores add up a packet or two before they round.
    roundings = down * tile.packets * (1 if tile.uses_tensor_cores else tile.packet)
    steps = max(PRODUCTS_IN_RUN * tile.slices // roundings, 1)
    return steps if high(tile.depth_blocks(contract.depth)) * across > 2 * steps else 0


def _describe_taps(
    hooks: Hooks,
    contract: TiledContract,
    parts: Parts,
    outer: Variable,
    indices: dict[Symbolic, Index],
) -> None:
    """Add the hook that gives each part's `Taps`."""
    used = taps_of_parts(contract, len(parts.first_taps))
    with hooks.function("Vector<Taps, PARTS> taps()", outer) as code:
        listed: list[str] = []
        before: Index = 0
        for (first_row, first_column), (rows, columns) in zip(parts.first_taps, used, strict=True):
            fields = (
                substitute(x, indices) for x in (first_row, rows, first_column, columns, before)
            )
            texts = (str(x) if isinstance(x, int) else f"int({code.index(x)})" for x in fields)
            listed.append(f"{{{', '.join(texts)}}}")
            before += rows
        code.line(f"return {{{{{', '.join(listed)}}}}};")
