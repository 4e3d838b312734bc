"""Generates the hooks for depthwise.cuh, and for a contraction that is fused before it."""

from graphdsl.backends.cuda.codegen.contraction import describe_product
from graphdsl.backends.cuda.codegen.depthwise_geometry import (
    LARGEST_BATCH,
    CudaDepthwiseTile,
    Halo,
    balanced,
    halo_of,
    producer_form,
)
from graphdsl.backends.cuda.codegen.geometry import THREADS
from graphdsl.backends.cuda.codegen.hooks import Hooks, Indirect, KernelCode, linearize
from graphdsl.backends.cuda.codegen.raw_loads import raw_slot, take_load
from graphdsl.backends.cuda.codegen.syntax import type_name, widened
from graphdsl.compiler.passes.loops import is_denser_along
from graphdsl.compiler.plan import ContractKernel, result, tile_counts
from graphdsl.ir.functions import MATHS
from graphdsl.ir.index import Variable, as_extent
from graphdsl.ir.primitives import Tile, TiledContract, TiledDepthwise
from graphdsl.ir.scalar import Call, InnerProduct, Load, at, guard, loads, rewrite, walk
from graphdsl.ir.shapes import estimate, extents, inside, unflatten, volume
from graphdsl.ir.tensor import FLOAT32, Tensor

_RESIDENT = 3


def depthwise_code(kernel: ContractKernel, indirect: Indirect) -> KernelCode:
    depthwise, hooks = kernel.contract, Hooks(kernel, indirect)
    assert isinstance(depthwise, TiledDepthwise)
    skeletons, run, first_byte, resident = ["depthwise"], "run_depthwise", 0, _RESIDENT
    if depthwise.producer is not None and depthwise.tile.producer:
        producer = _over_halos(depthwise, depthwise.producer, depthwise.tile.producer)
        product = describe_product(hooks, producer)
        skeletons = [*product.skeletons, "depthwise", "contract_depthwise"]
        run = f"run_contract_depthwise<{product.microkernel}>"
        first_byte, resident = product.shared_bytes, product.resident
    halo = halo_of(depthwise.form, depthwise.tile)
    _describe_tiling(hooks, kernel, halo, first_byte)
    _describe_operands(hooks, depthwise, halo)
    _describe_epilogue(hooks, kernel, halo)
    shared = first_byte + halo.shared_bytes
    blocks = volume((*extents(depthwise.outer), *tile_counts(depthwise)))
    return hooks.code("depthwise", skeletons, run, blocks, THREADS, shared, resident)


def _over_halos(depthwise: TiledDepthwise, sums: InnerProduct, tile: Tile) -> TiledContract:
    """Return the producer as a matrix product, each of whose tiles is a depthwise tile's halo."""
    sides = depthwise.tile.rows, depthwise.tile.columns
    form = producer_form(depthwise.form, *sides, sums.k.extent)
    spans = [window.span(side) for window, side in zip(depthwise.windows, sides, strict=True)]
    steps = zip(form.outer[-2:], sides, depthwise.windows, strict=True)
    origins = (number.index * side * window.stride for number, side, window in steps)
    offsets = unflatten(form.positions[1].index, spans)
    pixel = [origin + offset for origin, offset in zip(origins, offsets, strict=True)]
    input = at(sums.input, depthwise.positions, pixel)
    values = guard(inside(pixel, extents(depthwise.positions)), input, 0), sums.filter
    return TiledContract(
        "", (Tensor("halos", form.shape, FLOAT32),), values, form.windows, form.depth, tile
    )


def _describe_tiling(hooks: Hooks, kernel: ContractKernel, halo: Halo, first_byte: int) -> None:
    depthwise, tile = kernel.contract, kernel.tile
    assert isinstance(tile, CudaDepthwiseTile)
    (down, across), n = depthwise.windows, depthwise.n
    loaded = [] if tile.producer else loads(depthwise.input)
    along_pixels = is_denser_along(loaded, depthwise.positions[1], n)
    # Gathered lanes, run-time strides and library functions each take registers from a batch.
    calls = (x.function for x in walk(depthwise.input) if isinstance(x, Call))
    burdens = along_pixels + bool(kernel.symbols) + any(x in MATHS for x in calls)
    batch = balanced(halo.rounds, LARGEST_BATCH >> burdens)
    hooks.add("struct DepthwiseTiling {")
    hooks.constants(TILE_ROWS=tile.rows, TILE_COLUMNS=tile.columns, STRIP=tile.strip)
    hooks.constants(WIDTH=halo.width, VECTORS=halo.vectors, BATCH=batch)
    hooks.constants(WINDOW_ROWS=estimate(down.size), WINDOW_COLUMNS=estimate(across.size))
    hooks.constants(STRIDE_DOWN=down.stride, STRIDE_ACROSS=across.stride)
    hooks.constants(DILATION_DOWN=down.dilation, DILATION_ACROSS=across.dilation)
    hooks.constants(HALO_ROWS=halo.rows, HALO_COLUMNS=halo.columns, FIRST_BYTE=first_byte)
    hooks.constants(PHASE_PITCH=halo.phase_pitch, ROW_PITCH=halo.row_pitch)
    hooks.constants(PLANE_PITCH=halo.plane_pitch)
    hooks.constants(LOADS_ALONG_PIXELS=along_pixels)
    hooks.constants(STORES_ALONG_PIXELS=is_denser_along(kernel.targets(), depthwise.pixels[1], n))
    hooks.add("};")
    (rows, columns), (tiles_down, tiles_across, blocks) = (
        extents(depthwise.pixels),
        tile_counts(depthwise),
    )
    hooks.sizes(
        result_rows=rows,
        result_columns=columns,
        result_vectors=as_extent(n.extent // halo.width),
        result_tiles_down=tiles_down,
        result_tiles_across=tiles_across,
        result_blocks=blocks,
    )


def _describe_operands(hooks: Hooks, depthwise: TiledDepthwise, halo: Halo) -> None:
    """Add the hooks for the filter and the input, which is zero past the picture's padding."""
    outer, indices = linearize("outer", depthwise.outer)
    with hooks.function("const float* depthwise_filter()", outer) as code:
        code.line(f"return {code.address(depthwise.filter.substituted(indices))};")

    (down, across), tile = depthwise.windows, depthwise.tile
    tiles_down, tiles_across, _ = tile_counts(depthwise)
    row = Variable("row", down.span(tiles_down * tile.rows))
    column = Variable("column", across.span(tiles_across * tile.columns))
    vector, channels = linearize("vector", [depthwise.n], halo.width)
    pixel, place = (row.index, column.index), (outer, row, column, vector)
    moved = indices | channels | dict(zip(depthwise.positions, pixel, strict=True))
    value = rewrite(depthwise.input, indices=moved)
    value = guard(inside(pixel, extents(depthwise.positions)), value, 0)

    def is_wanted(load: Load) -> bool:
        return depthwise.producer is None and load.dtype == FLOAT32

    raw, rest = take_load(value, Variable("lane", halo.width), is_wanted)
    dtype = raw.load.tensor.dtype if raw else FLOAT32
    hooks.add(f"using Raw = Vector<{type_name(dtype)}, {halo.width}>;")
    if depthwise.producer is None:
        with hooks.function("Raw depthwise_load()", *place, width=halo.width) as code:
            # In the padding it is left unset, as choosing between it and zeros would wait for it.
            code.line("Raw raw;")
            if raw:
                with code.where(raw.where):
                    code.vector(raw.load, dtype, "raw")
            code.line("return raw;")
    head = f"Vector<float, {halo.width}> depthwise_input(const Raw& raw)"
    with hooks.function(head, *place, width=halo.width) as code:
        for node in (raw_slot(FLOAT32), *(x for x in walk(rest) if isinstance(x, InnerProduct))):
            code.know(node, widened("raw[lane]", dtype))
        # Outside the guards, a channel's parameters are loaded once for all of a thread's pixels.
        steady = (x for x in loads(rest) if x.variables <= {outer, vector, code.lane})
        code.hoist_loads([x for x in steady if not inside(x.indices, x.tensor.shape)])
        code.line(f"return {code.vector(rest, FLOAT32)};")


def _describe_epilogue(hooks: Hooks, kernel: ContractKernel, halo: Halo) -> None:
    depthwise = kernel.contract
    outer, indices = linearize("outer", depthwise.outer)
    vector, channels = linearize("vector", [depthwise.n], halo.width)
    row, column = map(Variable, ("row", "column"), extents(depthwise.pixels))
    pixels = dict(zip(depthwise.pixels, (row.index, column.index), strict=True))
    head = f"void depthwise_epilogue(const Vector<float, {halo.width}>& sums)"
    with hooks.function(head, outer, row, column, vector, width=halo.width) as code:
        code.know(result(0, FLOAT32), "sums[lane]")
        code.store(kernel.rewritten(indices=indices | channels | pixels).stores)
