"""Attributes the time of fused kernels to the operators that the user declared."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from graphdsl.backends.interface import KernelInfo
from graphdsl.compiler.costs import by_operator, bytes_moved, declared_flops, other_operations
from graphdsl.compiler.passes.arena import byte_size, place_buffers
from graphdsl.compiler.plan import Kernel, LoopKernel, Plan
from graphdsl.graph.operator_graph import Network
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.index import product
from graphdsl.ir.shapes import extents
from graphdsl.ir.tensor import Tensor
from graphdsl.tools.cost.data import KernelCost, OperatorCost


class Attribution:
    """The arithmetic of each operator at some sizes, by which kernels' times are divided.

    It is counted on the operators as declared, so it is the same on every device.
    """

    def __init__(self, network: Network, sizes: Sizes) -> None:
        self._network = network
        flops = by_operator(network.graph, declared_flops)
        others = by_operator(network.graph, other_operations)
        self.flops, self._other_operations = (
            Counter({name: evaluate(count, sizes) for name, count in counts.items()})
            for counts in (flops, others)
        )

    def operators(self, milliseconds: Mapping[str, float]) -> list[OperatorCost]:
        return [
            OperatorCost(
                x.name,
                x.kind,
                milliseconds.get(x.name, 0.0),
                self.flops[x.name],
                self._other_operations[x.name],
            )
            for x in self._network.operators
        ]

    def split_time(
        self, plan: Plan, infos: Sequence[KernelInfo], sizes: Sizes, milliseconds: Sequence[float]
    ) -> tuple[list[KernelCost], list[OperatorCost]]:
        """Return the costs by kernel and by operator, given each kernel's `milliseconds`.

        A kernel's time is divided among its operators in proportion to their arithmetic in it.
        """
        launches = Counter(number for number, _ in plan.launches(sizes))
        appearances = Counter(name for kernel in plan.kernels for name in kernel.operators)
        flops = self._flops_by_kernel(plan, sizes, launches)
        shares: defaultdict[str, float] = defaultdict(float)
        writers: dict[Tensor, tuple[str, ...]] = {}
        costs = []
        for number, (kernel, info) in enumerate(zip(plan.kernels, infos, strict=True)):
            # A kernel that only copies is charged to the operator that produced its input.
            names = kernel.operators or [name for x in kernel.reads for name in writers.get(x, ())]
            writers |= dict.fromkeys(kernel.writes, kernel.operators[-1:])
            work = {
                name: self._other_operations[name] / appearances[name] + flops[number][name]
                for name in names
            }
            work = work if any(work.values()) else dict.fromkeys(names, 1)
            for name, part in work.items():
                shares[name] += milliseconds[number] * part / sum(work.values())
            traffic = bytes_moved(kernel, sizes) * launches[number]
            total = flops[number].total()
            costs.append(
                KernelCost(info.name, info.operators, milliseconds[number], total, traffic)
            )
        return costs, self.operators(shares)

    def _flops_by_kernel(
        self, plan: Plan, sizes: Sizes, launches: Counter[int]
    ) -> list[Counter[str]]:
        """Return the FLOPs of each kernel's contractions, by operator.

        An operator that anchors several kernels, as attention does, is divided by their iteration
        counts. One that anchors none has been fused with another, in the first kernel that has it.
        """
        steps = [launches[i] * _iterations(x, sizes) for i, x in enumerate(plan.kernels)]
        totals: Counter[str] = Counter()
        for kernel, count in zip(plan.kernels, steps, strict=True):
            totals[kernel.anchor] += count
        fused = Counter({name: x for name, x in self.flops.items() if name not in totals})
        flops = []
        for kernel, count in zip(plan.kernels, steps, strict=True):
            flops.append(Counter({name: fused.pop(name, 0) for name in kernel.operators}))
            share = self.flops[kernel.anchor] * count // max(totals[kernel.anchor], 1)
            flops[-1][kernel.anchor] += share
        return flops


def memory_of(plan: Plan, sizes: Sizes) -> dict[str, int]:
    """Return the bytes of a plan's arena, weights, inputs and outputs, and of any states."""
    groups = memory_groups(plan.weights, plan.inputs, plan.outputs, len(plan.carries))
    held = {name: sum(byte_size(x, sizes) for x in group) for name, group in groups.items()}
    return {"arena": place_buffers(plan, sizes).size, **held}


def memory_groups(
    weights: Sequence[Tensor], inputs: Sequence[Tensor], outputs: Sequence[Tensor], states: int
) -> dict[str, Collection[Tensor]]:
    """Sort buffers by what they are for. The last `states` inputs and outputs are a state's."""
    groups: dict[str, Collection[Tensor]] = {"weights": weights}
    for name, side in (("inputs", inputs), ("outputs", outputs)):
        groups[name] = side[: len(side) - states]
    return groups | ({"state": {*inputs[-states:], *outputs[-states:]}} if states else {})


def _iterations(kernel: Kernel, sizes: Sizes) -> int:
    if isinstance(kernel, LoopKernel):
        repeats = evaluate(kernel.counter.count * product(extents(kernel.axes)), sizes)
        return repeats * sum(_iterations(x, sizes) for x in kernel.body if x.anchor)
    return evaluate(product(extents(kernel.loops())), sizes)
