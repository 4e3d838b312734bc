"""CostModel: measures what a run costs, or estimates it. The names are PaddlePaddle's."""

import statistics
import time
import timeit
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from graphdsl.backends.interface import Rates
from graphdsl.builder import GraphBuilder
from graphdsl.compiler.costs import bytes_moved, executed_flops, scattered_accesses, serial_stages
from graphdsl.compiler.passes.binding_time import varying_tensors
from graphdsl.compiler.plan import Kernel, UpdateKernel
from graphdsl.display.markup import counted
from graphdsl.graph.arguments import as_bool, as_choice, as_integer, as_list
from graphdsl.graph.schedule import Actions, Cut, Stage
from graphdsl.ir.control import Branch, Repeat
from graphdsl.ir.evaluation import Sizes, Solution, evaluate
from graphdsl.ir.shapes import extents, volume
from graphdsl.ir.tensor import Tensor
from graphdsl.runtime.device import Device, backend_of
from graphdsl.runtime.model import Model, engine_of
from graphdsl.runtime.stages import CompiledStage, StageRun
from graphdsl.tools.cost.attribution import Attribution
from graphdsl.tools.cost.data import CostData, KernelCost
from graphdsl.tools.cost.totals import Totals, plan_of
from graphdsl.tools.single_operator import OperatorWork, SingleOperator, work_by_operator
from graphdsl.tools.workload import Workload, as_model, prepare_workload

T = TypeVar("T")
Runs = Sequence[tuple[StageRun, int]]

_SECONDS = 0.5
_FEWEST_REPEATS, _MOST_REPEATS = 3, 1000


class CostModel:
    """Measures or estimates the time and memory of a run, by kernel and by operator."""

    def profile_measure(
        self,
        model: Model | GraphBuilder,
        inputs: Any = None,
        device: Device | str | None = None,
        fetch_cost_list: Sequence[str] = ("time", "memory"),
        *,
        fused: bool = True,
        sizes: Mapping[str, int] | None = None,
        repeats: int | None = None,
    ) -> CostData:
        """Warm up, run `repeats` times or for about half a second, and return the medians.

        Without `inputs`, sample data is generated, at `sizes` for a symbolic model. With
        `fused=False`, each operator is compiled and timed by itself. The figures are for the
        branches and the rounds that these inputs take.
        """
        wanted = as_list(fetch_cost_list, "fetch_cost_list")
        timed = "time" in [as_choice(x, ("time", "memory"), "each cost") for x in wanted]
        repeats = None if repeats is None else as_integer(repeats, "repeats", 1)
        is_fused = as_bool(fused, "fused")
        workload = prepare_workload(as_model(model, device), inputs, sizes)
        runs, totals = (
            _distinct_runs(workload),
            Totals(workload.engine, workload.profile, workload.sizes),
        )
        if not is_fused or not runs[-1][0].compiled.program.compiled:
            return _measure_unfused(workload, runs, totals, repeats)
        if timed:
            return _measure_fused(workload, runs, totals, repeats)
        for run, count in runs:
            totals.add_plan(run.compiled, run.sizes, [0.0] * len(run.compiled.kernels), count)
        return totals.cost_data("not timed", None)

    def estimate(
        self,
        model: Model | GraphBuilder,
        /,
        device: Device | str | None = None,
        **sizes: int,
    ) -> CostData:
        """Return FLOPs, bytes and a roofline time, with no run. Give symbols as in `N=32`.

        Each kernel takes as long as its arithmetic or its traffic at the device's peak, whichever
        is longer. For the reference, which has no kernels, the estimate is that of the CPU.

        A branch is taken to go its slower way, and a loop that has a condition to take one round.
        """
        engine = engine_of(as_model(model, device))
        if (rates := backend_of(engine.device).rates(engine.precision)) is None:
            return self.estimate(model, "cpu", **sizes)
        profile, chosen = engine.choose_sizes(sizes)
        values = Solution({**chosen, **engine.signature.fixed})
        engine.signature.check(values)
        stages, totals = (
            {x.stage: x for x in engine.stages[profile]},
            Totals(engine, profile, values),
        )
        compiled_sizes = engine.compiled_sizes(profile, values)
        times = {x: _kernel_times(y, compiled_sizes, rates) for x, y in stages.items()}
        wholes = {x: sum(y) + 1000 * rates.call_seconds for x, y in times.items()}
        assumed: dict[str, None] = {}
        actions = (*engine.schedule.prelude, engine.schedule.last)
        counts = _likely_path(actions, values, wholes, assumed)
        for stage, count in counts.items():
            totals.add_plan(stages[stage], values, times[stage], count)
        method = f"a roofline estimate, from limits that are {rates.basis}"
        method += f", if {' and '.join(assumed)}" * bool(assumed)
        return totals.cost_data(method, sum(wholes[x] * y for x, y in counts.items()))


def _likely_path(
    actions: Actions, sizes: Sizes, times: Mapping[Stage, float], assumed: dict[str, None]
) -> Counter[Stage]:
    """Return how often each stage runs, and add to `assumed` whatever only the data could say."""
    counts = Counter[Stage]()
    for action in actions:
        inner = action.parts if isinstance(action, Cut) else ()
        parts = [_likely_path(x, sizes, times, assumed) for x in inner]
        match action:
            case Stage(is_formula=False):
                counts[action] += 1
            case Cut(control=Branch()):
                assumed["each branch goes its slower way"] = None
                counts += max(parts, key=lambda x: sum(times[y] * z for y, z in x.items()))
            case Cut(control=Repeat(count=count, conditions=conditions)):
                rounds = 1 if count is None else max(evaluate(count, sizes), 0)
                if conditions:
                    assumed["each loop with a condition takes one round"] = None
                    rounds = min(rounds, 1)
                for part, repeats in zip(parts, (min(rounds, 1), rounds), strict=True):
                    counts += Counter({stage: x * repeats for stage, x in part.items()})
    return counts


def _kernel_times(stage: CompiledStage, sizes: Sizes, rates: Rates) -> list[float]:
    """Return the estimated milliseconds of each kernel, in one run of a stage."""
    plan = plan_of(stage)
    launches = Counter(number for number, _ in plan.launches(sizes))
    seconds = [_seconds(kernel, sizes, rates) for kernel in plan.kernels]
    alone = rates.threads * sum(x * launches[number] for number, x in enumerate(seconds))
    slowing = rates.threads if alone < rates.waking_seconds else 1
    return [
        1000 * (x * slowing + rates.launch_seconds) * launches[number]
        for number, x in enumerate(seconds)
    ]


def _seconds(kernel: Kernel, sizes: Sizes, rates: Rates) -> float:
    """Return the estimated time of a kernel, apart from its launch."""
    arithmetic = executed_flops(kernel, sizes, rates.speedups) / rates.flops_per_second
    traffic = bytes_moved(kernel, sizes) / rates.bytes_per_second
    shared = max(arithmetic, traffic, scattered_accesses(kernel, sizes) * rates.access_seconds)
    if isinstance(kernel, UpdateKernel):  # One thread takes all the steps of an item.
        shared *= max(rates.threads / max(evaluate(volume(extents(kernel.axes)), sizes), 1), 1)
    return shared + serial_stages(kernel, sizes) * rates.stage_seconds


def _distinct_runs(workload: Workload) -> Runs:
    """Return the first run of each stage at each of its sizes, and how many are like it."""
    first: dict[Hashable, StageRun] = {}
    counts = Counter[Hashable]()

    def visit(run: StageRun) -> None:
        first.setdefault(key := (run.compiled.stage, frozenset(run.sizes.items())), run)
        counts[key] += 1

    visit(workload.trace(visit))
    return [(run, counts[key]) for key, run in first.items()]


def _measure_fused(workload: Workload, runs: Runs, totals: Totals, repeats: int | None) -> CostData:
    """Time whole runs in turns with the last stage's kernels, so that a drift affects both alike.

    A whole run is the user's call. A probe stands in for that where there is state, as each call
    would change its sizes, and for a single stage on a GPU, to leave out the copies.
    """
    backend, whole = backend_of(workload.engine.device), 0.0
    is_call = not workload.states and (
        workload.engine.schedule.prelude or not backend.gpu_array_type
    )
    for run, count in runs:
        probe, is_last = run.probe(), run is runs[-1][0]
        assert probe
        timer = probe.time_run
        if is_call and is_last:
            timer, whole = _timer(lambda: workload.model(*workload.inputs)), 0.0
        seconds = _SECONDS if is_last else _SECONDS / len(runs)
        samples = _repeat(partial(_in_turn, timer, probe.time_launches), repeats, seconds)
        spent, *launch_times = (1000 * statistics.median(x) for x in zip(*samples, strict=True))
        plan = plan_of(run.compiled)
        milliseconds = [0.0] * len(plan.kernels)
        for (number, _), each in zip(plan.launches(run.program_sizes), launch_times, strict=True):
            milliseconds[number] += each
        totals.add_plan(run.compiled, run.sizes, milliseconds, count)
        whole += spent * count
    method = f"the median of {counted(len(samples), 'run')}, timed by {backend.clock}"
    return totals.cost_data(method, whole)


def _in_turn(whole: Callable[[], float], parts: Callable[[], list[float]]) -> list[float]:
    return [whole(), *parts()]


def _measure_unfused(
    workload: Workload, runs: Runs, totals: Totals, repeats: int | None
) -> CostData:
    """Compile and time each operator by itself, feeding it the results of those before it."""
    engine, network, whole = workload.engine, workload.engine.network, 0.0
    seconds = _SECONDS / max(sum(len(run.graph.primitives) for run, _ in runs), 1)
    for run, count in runs:
        graph, arrays, kernels = run.graph, workload.sources(run), []
        attribution, varying = Attribution(graph, run.sizes), varying_tensors(graph)
        for work in (steps := work_by_operator(graph, network)):
            single = SingleOperator(engine, work, arrays, varying, run.sizes)
            arrays |= single.results
            if (name := work.name) and not varying.isdisjoint(single.results):
                timer = single.probe.time_run if single.probe else _timer(single.run)
                samples = _repeat(timer, repeats, seconds * len(work.primitives))
                spent, flops = 1000 * statistics.median(samples), attribution.flops[name]
                kernels.append(KernelCost(name, (name,), spent, flops, single.bytes))
        totals.add(kernels, {x.name: x.time_ms for x in kernels}, attribution, count)
        temporaries = (varying & arrays.keys()) - {*graph.inputs, *graph.outputs}
        arena = _peak_live_bytes(steps, {x: arrays[x].nbytes for x in temporaries})
        totals.hold(run.compiled, graph, arena, run.sizes)
        whole += count * sum(x.time_ms for x in kernels)
    method = f"each operator alone, timed by {backend_of(engine.device).clock}"
    return totals.cost_data(method, whole)


def _peak_live_bytes(steps: Sequence[OperatorWork], bytes: Mapping[Tensor, int]) -> int:
    """Return the most bytes held at once, if each result is freed after its last reader."""
    last = {x: step for step in steps for x in (*step.results, *step.operands)}
    alive = peak = 0
    for step in steps:
        alive += sum(bytes.get(x, 0) for x in step.results)
        peak = max(peak, alive)
        alive -= sum(bytes.get(x, 0) for x in {*step.operands, *step.results} if last[x] is step)
    return peak


def _timer(action: Callable[[], object]) -> Callable[[], float]:
    return lambda: timeit.timeit(action, number=1)


def _repeat(measure: Callable[[], T], repeats: int | None, seconds: float) -> list[T]:
    """Return `repeats` measurements, or as many as fit in `seconds`.

    The first tenth of that time, and at least one call, is a warm-up that is not kept.
    """
    start = time.perf_counter()
    measure()
    while time.perf_counter() < start + seconds / 10:
        measure()
    samples = [measure() for _ in range(repeats or _FEWEST_REPEATS)]
    while not repeats and len(samples) < _MOST_REPEATS and time.perf_counter() < start + seconds:
        samples.append(measure())
    return samples
