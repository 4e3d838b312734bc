"""The hooks for contract.cuh."""

from collections.abc import Set

from graphdsl.backends.cuda.hooks import Hooks, KernelCode, States, numbered, vector_width
from graphdsl.backends.cuda.syntax import type_name
from graphdsl.backends.cuda.tiling import SHARED_BYTES, THREADS, halo, input_buffers, shared_bytes
from graphdsl.compiler.plan import ContractKernel, Store, result, tile_counts, tile_number
from graphdsl.ir.index import Index, Symbolic, Variable, substitute, whole
from graphdsl.ir.primitives import Contract, Tile
from graphdsl.ir.scalar import Load, guard, rewrite
from graphdsl.ir.shapes import estimate, extents, inside, volume
from graphdsl.ir.tensor import FLOAT16, FLOAT32, Tensor


def contract_code(kernel: ContractKernel, movable: Set[Tensor]) -> KernelCode:
    contract, tile = kernel.contract, kernel.tile
    outer, indices = numbered("outer", contract.outer)
    hooks = Hooks(kernel, movable)
    _describe_tiling(hooks, contract, tile)
    _describe_filter(hooks, contract, outer, indices)
    _describe_loader(hooks, contract, tile, outer, indices)
    reduction_bytes = _describe_epilogue(hooks, kernel, outer, indices)

    kind = "half" if tile.half else "float"
    skeletons = ["merge", "contract", f"{kind}_multiplier"]
    run = f"run_contract<{kind.title()}Multiplier<Hooks>>"
    shared = max(shared_bytes(contract, tile), reduction_bytes)
    text = hooks.text("contract", skeletons, run, THREADS, shared)
    return KernelCode(text, outer.extent * volume(tile_counts(contract)))


def _describe_tiling(hooks: Hooks, contract: Contract, tile: Tile) -> None:
    down, across = contract.windows
    rows, columns = extents(contract.pixels)
    halo_rows, halo_columns = halo(contract, tile)
    tiles_down, tiles_across, channel_blocks = tile_counts(contract)
    hooks.add(f"using Operand = {type_name(FLOAT16 if tile.half else FLOAT32)};")
    hooks.constants(
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns,
        CHANNELS=tile.channels,
        DEPTH=estimate(tile.depth),
        STEPS_IN_VECTOR=min(contract.depth, 4) if isinstance(contract.depth, int) else 4,
        WINDOW_ROWS=estimate(down.size),
        WINDOW_COLUMNS=estimate(across.size),
        STRIDE_DOWN=down.stride,
        STRIDE_ACROSS=across.stride,
        DILATION_DOWN=down.dilation,
        DILATION_ACROSS=across.dilation,
        HALO_ROWS=halo_rows,
        HALO_COLUMNS=halo_columns,
        INPUT_BUFFERS=input_buffers(contract, tile),
    )
    hooks.sizes(
        rows=rows,
        columns=columns,
        tiles_down=tiles_down,
        tiles_across=tiles_across,
        channel_blocks=channel_blocks,
        depth_blocks=tile.depth_blocks(contract.depth),
    )


def _describe_filter(
    hooks: Hooks, contract: Contract, outer: Variable, indices: dict[Symbolic, Index]
) -> None:
    for name, window in zip(("taps_down", "taps_across"), contract.windows, strict=True):
        with hooks.function(f"int {name}()", outer) as code:
            code.line(f"return {code.index(substitute(window.taps, indices))};")
    first = rewrite(contract.filter, indices=indices)
    assert isinstance(first, Load)
    with hooks.function("const Operand* filter()", outer) as code:
        code.line(f"return {code.address(first)};")


def _describe_loader(
    hooks: Hooks, contract: Contract, tile: Tile, outer: Variable, indices: dict[Symbolic, Index]
) -> None:
    """The skeleton stages whole tiles, so this gives zeros past the picture and past K."""
    width = 8 if tile.half else 4
    (down, across), (tiles_down, tiles_across, _) = contract.windows, tile_counts(contract)
    row = Variable("row", down.span(tiles_down * tile.rows))
    column = Variable("column", across.span(tiles_across * tile.columns))
    vector = Variable("vector", tile.depth_blocks(contract.depth) * tile.depth // width)
    first = vector.index * width
    k = first + Variable("lane", width)
    axes = (*contract.positions, contract.k)
    value = rewrite(
        contract.input, indices=indices | dict(zip(axes, (row, column, k), strict=True))
    )
    is_whole = vector_width(contract.k, width) == width
    within = inside((row, column, first if is_whole else k), extents(axes))
    head = f"Vector<Operand, {width}> input()"
    with hooks.function(head, outer, row, column, vector, width=width) as code:
        code.line(
            f"return {code.vector(guard(within, value, 0), FLOAT16 if tile.half else FLOAT32)};"
        )


def _describe_epilogue(
    hooks: Hooks, kernel: ContractKernel, outer: Variable, indices: dict[Symbolic, Index]
) -> int:
    """Returns the shared memory that its side reductions need."""
    contract = kernel.contract
    states = States(hooks, [side.reducer for side in kernel.reductions])
    width = vector_width(contract.n, 8 if kernel.tile.half else 4)
    while THREADS * width * states.size > SHARED_BYTES:
        width //= 2
    vector, channels = numbered("vector", [contract.n], width)
    row, column = map(Variable, ("row", "column"), extents(contract.pixels))
    pixels = dict(zip(contract.pixels, (row.index, column.index), strict=True))
    moved = kernel.rewritten(indices=indices | channels | pixels)
    hooks.constants(WIDTH=width, REDUCES=bool(kernel.reductions))
    hooks.sizes(channel_vectors=whole(vector.extent))

    head = "void epilogue(const Vector<float, WIDTH>& sums, State* states)"
    with hooks.function(head, outer, row, column, vector, width=width) as code:
        code.know(result(0, FLOAT32), "sums[lane]")
        code.store(moved.stores)
        for number, side in enumerate(moved.reductions):
            states.step(code, number, side.values, side.where)
    if kernel.reductions:
        head = "void store_partials(const State* states)"
        with hooks.function(head, outer, tile_number(contract), vector, width=width) as code:
            for number, side in enumerate(moved.reductions):
                state = states.read(code, number, "states[lane]")
                code.store(list(map(Store, side.targets, state)))
    return THREADS * width * states.size
