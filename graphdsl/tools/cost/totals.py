"""Adds up the costs of the stages that a run takes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from graphdsl.compiler.passes.arena import place_buffers
from graphdsl.compiler.plan import Plan
from graphdsl.graph.schedule import Stage
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.primitives import Graph
from graphdsl.ir.shapes import volume
from graphdsl.ir.tensor import Tensor
from graphdsl.runtime.device import backend_of
from graphdsl.runtime.engine import Engine
from graphdsl.runtime.stages import CompiledStage
from graphdsl.tools.cost.attribution import Attribution
from graphdsl.tools.cost.data import CostData, KernelCost, OperatorCost


class Totals:
    """The cost of a run at some sizes, to which each stage is added as often as it runs."""

    def __init__(self, engine: Engine, profile: int, sizes: Sizes) -> None:
        self._engine, self._profile, self._sizes = engine, profile, dict(sizes)
        self._kernels: dict[str, KernelCost] = {}
        self._times = defaultdict[str, float](float)
        self._flops, self._other_operations = Counter[str](), Counter[str]()
        self._arenas = Counter[Stage]()
        self._weights = Counter[tuple[str, int]]()
        self._results: dict[str, int] = {}

    def add_plan(
        self, stage: CompiledStage, sizes: Sizes, milliseconds: Sequence[float], count: int
    ) -> None:
        """Add `count` runs of a stage's plan, whose kernels take these times in each."""
        plan, compiled_sizes = plan_of(stage), self._engine.compiled_sizes(self._profile, sizes)
        attribution = Attribution(stage.stage.graph, sizes)
        kernels, times = attribution.split_time(plan, stage.kernels, compiled_sizes, milliseconds)
        self.add(kernels, times, attribution, count)
        self.hold(stage, plan, place_buffers(plan, compiled_sizes).size, compiled_sizes)

    def add(
        self,
        kernels: Iterable[KernelCost],
        times: Mapping[str, float],
        attribution: Attribution,
        count: int,
    ) -> None:
        """Add `count` times the costs of some kernels, and the `times` of their operators."""
        for x in kernels:
            old = self._kernels.get(x.name, KernelCost(x.name, x.operators, 0, 0, 0))
            self._kernels[x.name] = KernelCost(
                *(x.name, x.operators, old.time_ms + count * x.time_ms),
                *(old.flops + count * x.flops, old.bytes + count * x.bytes),
            )
        for name, spent in times.items():
            self._times[name] += count * spent
        self._flops.update({name: count * x for name, x in attribution.flops.items()})
        others = attribution.other_operations.items()
        self._other_operations.update({name: count * x for name, x in others})

    def hold(self, stage: CompiledStage, buffers: Plan | Graph, arena: int, sizes: Sizes) -> None:
        """Count a stage's memory. Each has its own arena, and what it passes on counts as arena."""
        from_data = self._engine.schedule.sizes_from_data
        self._sizes |= {
            x: max(size, self._sizes.get(x, 0)) for x, size in sizes.items() if x in from_data
        }
        # Stages share a weight that they pack alike.
        self._weights |= Counter((x.name, _bytes([x], {})) for x in buffers.weights)
        if stage.stage is self._engine.schedule.last:
            states, outputs = len(self._engine.network.states), buffers.outputs
            self._results["outputs"] = _bytes(outputs[: len(outputs) - states], sizes)
            if states:
                held = {*buffers.inputs[-states:], *outputs[-states:]}
                self._results["state"] = _bytes(held, sizes)
        else:
            arena += _bytes(buffers.outputs, sizes)
        self._arenas |= Counter({stage.stage: arena})

    def cost_data(self, method: str, whole: float | None) -> CostData:
        engine, network = self._engine, self._engine.network
        operators = (
            OperatorCost(
                *(x.name, x.kind, self._times[x.name]),
                *(self._flops[x.name], self._other_operations[x.name]),
            )
            for x in network.operators
        )
        inputs = network.graph.inputs[: len(network.graph.inputs) - len(network.states)]
        memory = {
            "arena": self._arenas.total(),
            "weights": sum(size for _, size in self._weights.elements()),
            "inputs": _bytes(inputs, self._sizes),
            **self._results,
        }
        # The simulator's times are not a GPU's, so no roofline describes them.
        is_simulated = engine.device.name == "cuda-sim"
        return CostData(
            str(engine.device),
            method,
            {str(symbol): size for symbol, size in self._sizes.items()},
            tuple(self._kernels.values()),
            tuple(operators),
            memory,
            whole,
            None if is_simulated else backend_of(engine.device).rates(engine.precision),
        )


def plan_of(stage: CompiledStage) -> Plan:
    assert stage.program.compiled
    return stage.program.compiled.running


def _bytes(buffers: Iterable[Tensor], sizes: Sizes) -> int:
    return sum(evaluate(volume(x.shape), sizes) * x.dtype.itemsize for x in buffers)
