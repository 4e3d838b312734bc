"""Generates the hooks for epilogue.cuh, which stores a contraction's results and reduces them."""

from dataclasses import replace

from graphdsl.backends.cuda.codegen.geometry import THREADS, CudaTile
from graphdsl.backends.cuda.codegen.hooks import Hooks, linearize, vector_width, widest_vector
from graphdsl.backends.cuda.codegen.interior import IS_INTERIOR, Interior
from graphdsl.backends.cuda.codegen.states import States
from graphdsl.backends.cuda.codegen.syntax import type_name
from graphdsl.compiler.passes.loops import is_denser_along
from graphdsl.compiler.plan import ContractKernel, result, tile_number
from graphdsl.ir.functions import MATHS
from graphdsl.ir.index import Index, Symbolic, Variable, as_extent
from graphdsl.ir.scalar import Call, Scalar, walk
from graphdsl.ir.shapes import estimate, extents

_MOST_STATE_BYTES = 49 * 1024
"""The shared memory for merging side reductions. Vectors are narrowed until their states fit."""
_MOST_UNROLLED = 1500
"""About the most instructions that a thread's share of the epilogue may be unrolled into."""
_LIBRARY_CALL = 20
"""About the instructions of a function such as `tanh`."""


def describe_epilogue(
    hooks: Hooks,
    kernel: ContractKernel,
    tile: CudaTile,
    outer: Variable,
    part: Variable,
    indices: dict[Symbolic, Index],
) -> int:
    """Add the epilogue's hooks, and return the shared bytes that its side reductions need."""
    contract = kernel.contract
    states = States(
        hooks, [side.reducer for side in kernel.reductions], is_wide=bool(kernel.reductions)
    )
    # With two outputs, a lane is a pair of neighbouring channels.
    count = len(contract.outputs)
    # Eight floats would be two stores, each of which fills half of every sector that it touches.
    most = 8 if kernel.reductions else count * widest_vector(kernel.writes)
    width = vector_width(contract.n, min(most, tile.packet, tile.channels))
    while states.shared_bytes(THREADS, width) > _MOST_STATE_BYTES:
        width //= 2
    vector, lanes = Variable("vector", contract.n.extent // width), width // count
    channels = {contract.n: vector.index * width + Variable("lane", lanes).index * count}
    row, column = map(Variable, ("row", "column"), extents(contract.pixels))
    pixels = dict(zip(contract.pixels, (row.index, column.index), strict=True))
    moved = kernel.rewritten(indices=indices | channels | pixels)

    reaches = {row: (tile.rows, tile.rows), column: (tile.columns, tile.columns)}
    interior = Interior(contract, outer, reaches, part)
    interior.lift((row.extent - 1 - row, column.extent - 1 - column))
    stores = [replace(x, where=interior.lift(x.where)) for x in moved.stores]
    sides = [replace(x, where=interior.lift(x.where)) for x in moved.reductions]
    interior.add_test(hooks, "has_interior_output")

    targets = [] if sides else kernel.targets()
    targets = [target.substituted({contract.n: contract.n * count}) for target in targets]
    along_pixels = is_denser_along(targets, contract.pixels[1], contract.n)
    each = max(tile.rows * tile.columns * tile.channels * tile.padded_parts // THREADS, width)
    # Along the pixels, a thread takes every channel, and has no code for those past the last.
    share = min(estimate(contract.n.extent) / tile.channels, 1) if along_pixels else 1
    length = _instructions(*(x.value for x in stores), *(x for side in sides for x in side.values))
    hooks.constants(WIDTH=width, PADDED_PARTS=tile.padded_parts)
    hooks.constants(REDUCES=bool(sides), STORES_ALONG_PIXELS=along_pixels)
    hooks.constants(FILLS_CHANNELS=contract.n.extent % tile.channels == 0)
    hooks.constants(UNROLLS_EPILOGUE=each * share * length <= _MOST_UNROLLED)
    hooks.sizes(channel_vectors=as_extent(vector.extent))

    place = outer, part, row, column, vector, IS_INTERIOR
    sums, dtype = "const Vector<Sum, WIDTH>& sums", tile.types.sums
    a_sum = f"static_cast<{type_name(dtype)}>(sums[{{}}])" if dtype.kind == "i" else "sums[{}]"
    with hooks.function(f"void epilogue({sums})", *place, width=lanes) as code:
        for number in range(count):
            lane = f"{count} * lane + {number}" if count > 1 else "lane"
            code.know(result(number, dtype), a_sum.format(lane))
        code.store(stores)
    runs = states.add_runs(each // width)
    if sides:
        with hooks.function(f"void accumulate({sums}, Run* states)", *place, width=width) as code:
            code.know(result(0, dtype), a_sum.format("lane"))
            for number, side in enumerate(sides):
                runs.step(code, number, side.values, side.where)
        _describe_partials(hooks, kernel, states, outer, part, indices)
    return states.shared_bytes(THREADS, width)


def _instructions(*values: Scalar) -> int:
    """Return roughly the instructions that compute and store one element of `values`."""
    calls = [node.function for node in walk(*values) if isinstance(node, Call)]
    return 1 + sum(_LIBRARY_CALL if x in MATHS or x in ("divide", "sqrt") else 1 for x in calls)


def _describe_partials(
    hooks: Hooks,
    kernel: ContractKernel,
    states: States,
    outer: Variable,
    part: Variable,
    indices: dict[Symbolic, Index],
) -> None:
    """Add the hook that stores one channel's state for a tile."""
    contract = kernel.contract
    channel, channels = linearize("channel", [contract.n])
    place = outer, part, tile_number(contract), channel
    with hooks.function("void store_partials(const State& state)", *place) as code:
        for number, side in enumerate(kernel.reductions):
            targets = [target.substituted(indices | channels) for target in side.targets]
            states.store(code, number, "state", targets)
