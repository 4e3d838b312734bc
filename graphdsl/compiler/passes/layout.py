"""The pass that decides how each tensor lies in memory, and turns indices into offsets.

A tensor keeps its axes in order, except that one of them is moved innermost. Contractions want
their channels there (NHWC). Any other kernel gives its outputs the layout of its largest input, so
a choice spreads from one contraction to the next. Inputs, outputs and weights stay row-major.
So do states, though one that grows in place has its strides from its capacity.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import assert_never

from graphdsl.compiler.fusion.fuse import Fused
from graphdsl.compiler.passes.destinations import copies
from graphdsl.compiler.passes.half_storage import half_operands, slides, unsafe_in_half
from graphdsl.compiler.plan import (
    AttentionKernel,
    ContractKernel,
    Kernel,
    LoopKernel,
    MapKernel,
    Plan,
    ReduceKernel,
    UpdateKernel,
)
from graphdsl.ir.index import Index, Shape, Variable
from graphdsl.ir.primitives import Concat, TiledDepthwise, Update, each_element
from graphdsl.ir.scalar import Load, Scalar, loads
from graphdsl.ir.shapes import abbreviated, describe, estimate, flatten, likely_step, volume
from graphdsl.ir.tensor import FLOAT16, FLOAT32, Tensor


@dataclass(frozen=True)
class _Placement:
    """A tensor's place in memory: it is the part of `root` that starts at `origin`.

    The root is the `Concat` or `Update` output that the tensor goes into, or else the tensor
    itself.
    """

    root: Tensor
    origin: tuple[Index, ...]


def choose_layouts(fused: Fused, *, half: bool) -> Plan:
    """Return the plan in which each tensor is part of a flat buffer.

    With `half`, float32 activations that stem from a contraction, or only feed one, are stored as
    float16.
    """
    graph, layouts = fused.graph, _Layouts(fused)
    contractions = [x.contract for x in fused.kernels if isinstance(x, ContractKernel)]
    filters = [load.tensor for contract in contractions for load in contract.filters]
    for tensor in (*graph.inputs, *graph.weights, *graph.outputs, *filters):
        layouts.innermost[tensor], layouts.half[tensor] = len(tensor.shape) - 1, False
    for root in half_operands(fused.kernels, lambda x: layouts.placement(x).root) if half else ():
        layouts.half.setdefault(root, True)
    for tensor in (x for kernel in fused.kernels for x in unsafe_in_half(kernel)):
        layouts.half.setdefault(layouts.placement(tensor).root, False)
    for contract in contractions:
        input, channels = contract.staged()[-1]
        for load in loads(input):
            layouts.prefer(load, channels)
    for x in (x.attention for x in fused.kernels if isinstance(x, AttentionKernel)):
        for operand, along in ((x.query, x.k), (x.key, x.k), (x.score, x.j), (x.value, x.n)):
            for load in loads(operand):
                layouts.prefer(load, along)
    for kernel in fused.kernels:
        axis, activations = layouts.preferences(kernel)
        for store in kernel.targets():
            layouts.prefer(store, axis)
            root = layouts.placement(store.tensor).root
            layouts.half.setdefault(root, half and store.tensor in activations)

    kernels = tuple(kernel.rewritten(layouts.flatten) for kernel in fused.kernels)
    inputs, weights, outputs = (
        tuple(layouts.buffer(layouts.placement(x).root) for x in group)
        for group in (graph.inputs, graph.weights, graph.outputs)
    )
    copied = copies(graph)
    last = {x: kernel for kernel in fused.kernels for x in kernel.writes}
    results = tuple(
        {copied.get(x, x): layouts.flatten(each_element(x)) for x in k.writes if last[x] is k}
        for k in fused.kernels
    )
    words, missed = layouts.descriptions(), fused.missed_fusions
    return Plan(inputs, weights, outputs, kernels, words, missed, results, carries=graph.carries)


class _Layouts:
    def __init__(self, fused: Fused) -> None:
        self.innermost: dict[Tensor, int] = {}
        self.half: dict[Tensor, bool] = {}
        self._buffers: dict[Tensor, Tensor] = {}
        self._placements: dict[Tensor, _Placement] = {}
        self._stored_shapes: dict[Tensor, Shape] = {
            update: carry.stored_shape(update.shape) for _, update, carry in fused.graph.states
        }
        contractions = (x for x in fused.kernels if isinstance(x, ContractKernel))
        self._split_k_sums = {
            y for x in contractions if x.tile.split_k > 1 for y in x.contract.outputs
        }
        for primitive in reversed(fused.graph.primitives):
            if isinstance(primitive, Update):
                placement = self.placement(primitive.output)
                if primitive.initial:
                    self._placements[primitive.initial] = placement
                self.half[placement.root] = False  # Rounding after every step would add up.
            elif isinstance(primitive, Concat):
                placement = self.placement(primitive.output)
                origin = list(placement.origin)
                for part in primitive.parts:
                    self._placements[part] = _Placement(placement.root, tuple(origin))
                    origin[primitive.axis] += part.shape[primitive.axis]

    def placement(self, tensor: Tensor) -> _Placement:
        return self._placements.get(tensor) or _Placement(tensor, (0,) * len(tensor.shape))

    def prefer(self, load: Load, axis: Variable | None) -> None:
        """Make innermost the tensor axis that `axis` indexes in `load`, unless one is chosen."""
        moving = [
            place for place, index in enumerate(load.indices) if axis and likely_step(index, axis)
        ]
        if moving:
            self.innermost.setdefault(self.placement(load.tensor).root, moving[-1])

    def preferences(self, kernel: Kernel) -> tuple[Variable | None, set[Tensor]]:
        """Return the loop that a kernel wants innermost, and what it may store as float16.

        Statistics always stay float32, because a variance overflows float16 long before its data
        does.
        """
        match kernel:
            case ContractKernel(contract=TiledDepthwise(producer=None) as depthwise):
                main = _largest_load([depthwise.input])  # As with pooling, half spreads from it.
                is_half = main is not None and self.half.get(self.placement(main.tensor).root)
                return depthwise.n, set(kernel.writes if is_half else ())
            case ContractKernel():
                return kernel.contract.n, {store.target.tensor for store in kernel.stores}
            case AttentionKernel(attention=attention):
                return attention.n, set(kernel.writes) - set(attention.outputs)
            case ReduceKernel():
                operands = list(kernel.operands)
            case MapKernel() | UpdateKernel() | LoopKernel():
                operands = kernel.values()
            case _:
                assert_never(kernel)
        main = _largest_load(operands)
        if main is None or not main.indices:
            return None, set()
        if main.tensor in self._split_k_sums:
            return kernel.axes[-1], set(kernel.writes)
        root = self.placement(main.tensor).root
        inner = main.indices[self._order(root)[-1]]
        axis = next((x for x in reversed(kernel.loops()) if likely_step(inner, x)), None)
        activations = set(kernel.writes) if self.half.get(root) else set()
        if isinstance(kernel, ReduceKernel) and not slides(kernel, main):
            activations &= {store.target.tensor for store in kernel.broadcast_stores}
        return axis, activations

    def flatten(self, load: Load) -> Load:
        placement = self.placement(load.tensor)
        if 0 in load.tensor.shape:
            # Nothing writes an empty part of a join, so its readers need not wait for the others.
            placement = _Placement(load.tensor, (0,) * len(load.indices))
        order = self._order(placement.root)
        indices = [load.indices[axis] + placement.origin[axis] for axis in order]
        shape = self._stored_shapes.get(placement.root, placement.root.shape)
        offset = flatten(indices, [shape[axis] for axis in order])
        return Load(self.buffer(placement.root), (offset,))

    def buffer(self, root: Tensor) -> Tensor:
        if root not in self._buffers:
            dtype = FLOAT16 if self.half.get(root) and root.dtype == FLOAT32 else root.dtype
            shape = self._stored_shapes.get(root, root.shape)
            self._buffers[root] = Tensor(root.name, (volume(shape),), dtype)
        return self._buffers[root]

    def descriptions(self) -> dict[Tensor, str]:
        def words(root: Tensor) -> str:
            order = self._order(root)
            moved = f", axis {order[-1]} innermost" if order != sorted(order) else ""
            return f"{self._buffers[root].dtype}{describe(map(abbreviated, root.shape))}{moved}"

        return {buffer: words(root) for root, buffer in self._buffers.items()}

    def _order(self, root: Tensor) -> list[int]:
        return sorted(range(len(root.shape)), key=lambda axis: axis == self.innermost.get(root))


def _largest_load(values: Sequence[Scalar]) -> Load | None:
    return max(loads(*values), key=lambda load: estimate(*load.tensor.shape), default=None)
