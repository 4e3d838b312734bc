"""Generates the hooks for contract.cuh, which computes convolutions and matrix products."""

from collections.abc import Set

from graphdsl.backends.cuda.codegen.geometry import THREADS, CudaTile, Staging, stage
from graphdsl.backends.cuda.codegen.hooks import Hooks, KernelCode, States, linearize, vector_width
from graphdsl.backends.cuda.codegen.prologue import describe_prologue
from graphdsl.backends.cuda.codegen.syntax import type_name
from graphdsl.compiler.passes.loops import is_denser_along
from graphdsl.compiler.plan import ContractKernel, Store, result, tile_counts, tile_number
from graphdsl.ir.index import Index, Symbolic, Variable, as_extent, high, substitute
from graphdsl.ir.primitives import TiledContract
from graphdsl.ir.reducers import PRODUCTS_IN_RUN
from graphdsl.ir.scalar import loads
from graphdsl.ir.shapes import estimate, extents, volume
from graphdsl.ir.tensor import FLOAT32, Tensor

_MOST_STATE_BYTES = 48 * 1024


def contract_code(kernel: ContractKernel, io_buffers: Set[Tensor]) -> KernelCode:
    contract, tile = kernel.contract, kernel.tile
    assert isinstance(tile, CudaTile)
    outer, indices = linearize("outer", contract.outer)
    along_pixels = is_denser_along(loads(contract.input), contract.positions[1], contract.k)
    staging = stage(contract.form, tile, along_pixels=along_pixels)
    hooks = Hooks(kernel, io_buffers)
    _describe_tiling(hooks, contract, tile, staging)
    hooks.constants(LOADS_ALONG_PIXELS=along_pixels)
    _describe_filter(hooks, contract, outer, indices)
    describe_prologue(hooks, contract, tile, outer, indices)
    reduction_bytes = _describe_epilogue(hooks, kernel, outer, indices)

    kind = "float" if tile.operands == "float32" else "tensor"
    skeletons = ["merge", "contract", f"{kind}_microkernel"]
    run = f"run_contract<{kind.title()}Microkernel<Hooks>>"
    shared = max(staging.shared_bytes, reduction_bytes)
    resident = 2 if tile.sums_per_thread >= 64 else 3
    text = hooks.text("contract", skeletons, run, THREADS, shared, resident)
    return KernelCode(text, outer.extent * volume(tile_counts(contract)))


def _describe_tiling(
    hooks: Hooks, contract: TiledContract, tile: CudaTile, staging: Staging
) -> None:
    down, across = contract.windows
    rows, columns = extents(contract.pixels)
    tiles_down, tiles_across, channel_blocks = tile_counts(contract)
    hooks.add(f"using Operand = {type_name(tile.operand_type)};")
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
    hooks.constants(RUN_STEPS=_steps_in_run(contract, tile))
    hooks.sizes(
        rows=rows,
        columns=columns,
        tiles_down=tiles_down,
        tiles_across=tiles_across,
        channel_blocks=channel_blocks,
        depth_blocks=tile.depth_blocks(contract.depth),
    )


def _steps_in_run(contract: TiledContract, tile: CudaTile) -> int:
    """Return the steps between updates of a thread's `KahanSum`, or 0 if the sum is short."""
    down, across = (estimate(window.size) for window in contract.windows)
    # Tensor cores add up a packet or two before they round.
    roundings = down * tile.packets * (tile.packet if tile.operands == "float32" else 1)
    steps = max(PRODUCTS_IN_RUN * tile.slices // roundings, 1)
    return steps if high(tile.depth_blocks(contract.depth)) * across > 2 * steps else 0


def _describe_filter(
    hooks: Hooks, contract: TiledContract, outer: Variable, indices: dict[Symbolic, Index]
) -> None:
    for name, window in zip(("taps_down", "taps_across"), contract.windows, strict=True):
        with hooks.function(f"int {name}()", outer) as code:
            code.line(f"return {code.index(substitute(window.taps, indices))};")
    first = contract.filter.substituted(indices)
    with hooks.function("const Operand* filter()", outer) as code:
        code.line(f"return {code.address(first)};")


def _describe_epilogue(
    hooks: Hooks, kernel: ContractKernel, outer: Variable, indices: dict[Symbolic, Index]
) -> int:
    """Add the epilogue's hooks, and return the shared bytes that its side reductions need."""
    contract = kernel.contract
    states = States(hooks, [side.reducer for side in kernel.reductions])
    width = vector_width(contract.n, 16 // kernel.tile.operand_type.itemsize)
    while THREADS * width * states.size > _MOST_STATE_BYTES:
        width //= 2
    vector, channels = linearize("vector", [contract.n], width)
    row, column = map(Variable, ("row", "column"), extents(contract.pixels))
    pixels = dict(zip(contract.pixels, (row.index, column.index), strict=True))
    moved = kernel.rewritten(indices=indices | channels | pixels)
    hooks.constants(WIDTH=width, REDUCES=bool(kernel.reductions))
    targets = [] if kernel.reductions else kernel.targets()
    hooks.constants(STORES_ALONG_PIXELS=is_denser_along(targets, contract.pixels[1], contract.n))
    hooks.sizes(channel_vectors=as_extent(vector.extent))

    head = "void epilogue(const Vector<float, WIDTH>& sums)"
    with hooks.function(head, outer, row, column, vector, width=width) as code:
        code.know(result(0, FLOAT32), "sums[lane]")
        code.store(moved.stores)
    head = "void accumulate(const Vector<float, WIDTH>& sums, State* states)"
    with hooks.function(head, outer, row, column, vector, width=width) as code:
        code.know(result(0, FLOAT32), "sums[lane]")
        for number, side in enumerate(moved.reductions):
            states.step(code, number, side.values, side.where)
    if kernel.reductions:
        head = "void store_partials(const State* states)"
        with hooks.function(head, outer, tile_number(contract), vector, width=width) as code:
            for number, side in enumerate(moved.reductions):
                state = states.read(code, number, "states[lane]")
                code.store(list(map(Store, side.targets, state)))
    return THREADS * width * states.size
