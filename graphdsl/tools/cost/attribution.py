"""Attributes the time of fused kernels to the operators that the user declared."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from graphdsl.backends.interface import KernelInfo
from graphdsl.compiler.costs import by_operator, bytes_moved, declared_flops, other_operations
from graphdsl.compiler.plan import Kernel, LoopKernel, Plan
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.index import product
from graphdsl.ir.primitives import Graph
from graphdsl.ir.shapes import extents
from graphdsl.ir.tensor import Tensor
from graphdsl.tools.cost.data import KernelCost


class Attribution:
    """The arithmetic of a stage's operators at some sizes, by which kernels' times are divided.

    It is counted on the operators as declared, so it is the same on every device.
    """

    def __init__(self, graph: Graph, sizes: Sizes) -> None:
        flops = by_operator(graph, declared_flops)
        others = by_operator(graph, other_operations)
        self.flops, self.other_operations = (
            Counter({name: evaluate(count, sizes) for name, count in counts.items()})
            for counts in (flops, others)
        )

    def split_time(
        self, plan: Plan, infos: Sequence[KernelInfo], sizes: Sizes, milliseconds: Sequence[float]
    ) -> tuple[list[KernelCost], Mapping[str, float]]:
        """Return the kernels' costs and the operators' times, given each kernel's `milliseconds`.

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
                name: self.other_operations[name] / appearances[name] + flops[number][name]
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
        return costs, shares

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


def _iterations(kernel: Kernel, sizes: Sizes) -> int:
    if isinstance(kernel, LoopKernel):
        repeats = evaluate(kernel.counter.count * product(extents(kernel.axes)), sizes)
        return repeats * sum(_iterations(x, sizes) for x in kernel.body if x.anchor)
    return evaluate(product(extents(kernel.loops())), sizes)
