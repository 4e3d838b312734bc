"""The pass that rounds a float32 operand to half once, where many blocks would each round it.

A model's input is the usual case: BERT's first product reads it for each of 18 blocks of channels.
A half copy halves that traffic, and a GPU can stage it asynchronously. No result changes.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from graphdsl.compiler.passes.half_storage import rounded_operands
from graphdsl.compiler.plan import (
    AttentionKernel,
    ContractKernel,
    Kernel,
    MapKernel,
    Plan,
    Store,
    tile_counts,
)
from graphdsl.ir.index import low
from graphdsl.ir.primitives import TiledDepthwise, each_element
from graphdsl.ir.scalar import Load, loads
from graphdsl.ir.shapes import axes_over, estimate, extents
from graphdsl.ir.tensor import FLOAT16, FLOAT32, Tensor

_BYTES_IN_LAUNCH = 16 * 2**20
"""About what a large GPU reads from its cache in the time of a launch."""


def copy_operands_as_half(plan: Plan) -> Plan:
    """Return the plan with a kernel that rounds an operand before each kernel that gains by it."""
    kernels: list[Kernel] = []
    results: list[Mapping[Tensor, Load]] = []
    layouts = dict(plan.layouts)
    for kernel, stored in zip(plan.kernels, plan.results, strict=True):
        for buffer, count in _elements_read(kernel).items():
            saved = 2 * count - 6 * estimate(*buffer.shape)  # The copy reads 4 bytes, and writes 2.
            if buffer.dtype == FLOAT32 and saved > _BYTES_IN_LAUNCH:
                copy = Tensor(f"{buffer.name}.half", buffer.shape, FLOAT16)
                store = Store(each_element(copy), each_element(buffer))
                axes = axes_over(buffer.shape)
                kernels.append(MapKernel((kernel.anchor,), axes, (store,), step=kernel.step))
                results.append({})
                layouts[copy] = layouts[buffer].replace("float32", "float16")
                kernel = _reading(kernel, buffer, copy)
        kernels.append(kernel)
        results.append(stored)
    return replace(plan, kernels=tuple(kernels), results=tuple(results), layouts=layouts)


def _elements_read(kernel: Kernel) -> Counter[Tensor]:
    """Return how many elements of each buffer a kernel's blocks load only to round them."""
    counts = Counter[Tensor]()
    for load in rounded_operands(kernel):
        times = 1
        if isinstance(kernel, ContractKernel) and not isinstance(kernel.contract, TiledDepthwise):
            times = estimate(tile_counts(kernel.contract)[-1])
        elif isinstance(kernel, AttentionKernel) and kernel.attention.j in load.variables:
            # By the fewest rows: a run on one token must not copy a whole cache.
            times = int(low(kernel.attention.row.extent)) // estimate(kernel.attention.tile.rows)
        counts[load.tensor] += times * estimate(*extents(load.variables))
    return counts


def _reading(kernel: Kernel, buffer: Tensor, copy: Tensor) -> Kernel:
    """Return the kernel with `copy` in place of `buffer` wherever it only rounds that."""
    rounded = {x: Load(copy, x.indices) for x in rounded_operands(kernel) if x.tensor is buffer}
    if isinstance(kernel, ContractKernel):
        return replace(kernel, contract=kernel.contract.with_loads(lambda x: rounded.get(x, x)))
    assert isinstance(kernel, AttentionKernel)
    rounded |= {x: x for x in loads(kernel.attention.score)}
    return replace(kernel, attention=kernel.attention.with_loads(lambda x: rounded.get(x, x)))
