"""CostModel: measures what a run costs, or estimates it. The names are PaddlePaddle's."""

import statistics
import time
import timeit
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from graphdsl.backends.interface import Probe, Rates
from graphdsl.builder import GraphBuilder
from graphdsl.compiler.costs import bytes_moved, executed_flops, scattered_accesses, serial_stages
from graphdsl.compiler.passes.binding_time import varying_tensors
from graphdsl.compiler.plan import Kernel, Plan, UpdateKernel
from graphdsl.display.markup import counted
from graphdsl.graph.arguments import as_bool, as_choice, as_integer, as_list
from graphdsl.graph.records import Declaration, Operator
from graphdsl.ir.evaluation import Sizes, Solution, evaluate
from graphdsl.ir.shapes import extents, volume
from graphdsl.ir.tensor import Tensor
from graphdsl.runtime.device import Device, backend_of
from graphdsl.runtime.engine import Engine
from graphdsl.runtime.model import Model, engine_of
from graphdsl.tools.cost.attribution import Attribution, memory_groups, memory_of
from graphdsl.tools.cost.data import CostData, KernelCost
from graphdsl.tools.single_operator import SingleOperator
from graphdsl.tools.workload import Workload, as_model, prepare_workload

T = TypeVar("T")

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
        `fused=False`, each operator is compiled and timed by itself.
        """
        wanted = as_list(fetch_cost_list, "fetch_cost_list")
        timed = "time" in [as_choice(x, ("time", "memory"), "each cost") for x in wanted]
        repeats = None if repeats is None else as_integer(repeats, "repeats", 1)
        is_fused = as_bool(fused, "fused")
        workload = prepare_workload(as_model(model, device), inputs, sizes)
        engine, probe = workload.engine, workload.probe()
        if probe is None or not is_fused:
            return _measure_unfused(workload, repeats)
        if not timed:
            zeros = [0.0] * len(engine.programs[workload.profile].kernels)
            return _cost_data(engine, workload.profile, workload.sizes, "not timed", zeros, None)
        return _measure_fused(workload, probe, repeats)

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
        """
        engine = engine_of(as_model(model, device))
        if (rates := backend_of(engine.device).rates(engine.precision)) is None:
            return self.estimate(model, "cpu", **sizes)
        profile, chosen = engine.choose_sizes(sizes)
        values = Solution({**chosen, **engine.signature.fixed})
        engine.signature.check(values)
        plan, compiled_sizes = _plan(engine, profile), engine.compiled_sizes(profile, values)
        launches = Counter(number for number, _ in plan.launches(compiled_sizes))
        seconds = [_seconds(kernel, compiled_sizes, rates) for kernel in plan.kernels]
        alone = rates.threads * sum(x * launches[number] for number, x in enumerate(seconds))
        slowing = rates.threads if alone < rates.waking_seconds else 1
        milliseconds = [
            1000 * (x * slowing + rates.launch_seconds) * launches[number]
            for number, x in enumerate(seconds)
        ]
        method = f"a roofline estimate, from limits that are {rates.basis}"
        whole = sum(milliseconds) + 1000 * rates.call_seconds
        return _cost_data(engine, profile, values, method, milliseconds, whole)


def _seconds(kernel: Kernel, sizes: Sizes, rates: Rates) -> float:
    """Return the estimated time of a kernel, apart from its launch."""
    arithmetic = executed_flops(kernel, sizes, rates.speedups) / rates.flops_per_second
    traffic = bytes_moved(kernel, sizes) / rates.bytes_per_second
    shared = max(arithmetic, traffic, scattered_accesses(kernel, sizes) * rates.access_seconds)
    if isinstance(kernel, UpdateKernel):  # One thread takes all the steps of an item.
        shared *= max(rates.threads / max(evaluate(volume(extents(kernel.axes)), sizes), 1), 1)
    return shared + serial_stages(kernel, sizes) * rates.stage_seconds


def _measure_fused(workload: Workload, probe: Probe, repeats: int | None) -> CostData:
    """Time whole runs and single kernels in turns, so that a drift in speed affects both alike."""
    engine, whole = workload.engine, _whole_timer(workload, probe)
    samples = _repeat(lambda: (whole(), *probe.time_launches()), repeats, _SECONDS)
    whole_time, *launch_times = (1000 * statistics.median(x) for x in zip(*samples, strict=True))
    plan = _plan(engine, workload.profile)
    milliseconds = [0.0] * len(plan.kernels)
    for (number, _), spent in zip(
        plan.launches(workload.compiled_sizes), launch_times, strict=True
    ):
        milliseconds[number] += spent
    runs = counted(len(samples), "run")
    method = f"the median of {runs}, timed by {backend_of(engine.device).clock}"
    return _cost_data(engine, workload.profile, workload.sizes, method, milliseconds, whole_time)


def _whole_timer(workload: Workload, probe: Probe) -> Callable[[], float]:
    """Return a timer of one run: the user's whole call, or on a GPU the run without its copies.

    A stateful model's kernels are timed without the call too, as each call would change its sizes.
    """
    if workload.states or backend_of(workload.engine.device).gpu_array_type:
        return probe.time_run
    return _timer(lambda: workload.model(*workload.inputs))


def _measure_unfused(workload: Workload, repeats: int | None) -> CostData:
    """Compile and time each operator by itself, feeding it the results of those before it."""
    engine, network = workload.engine, workload.engine.network
    attribution, varying = Attribution(network, workload.sizes), varying_tensors(network.graph)
    arrays = workload.sources()
    kernels, used = [], set(network.graph.primitives)
    steps = [x for x in network.declarations if x.operands or not used.isdisjoint(x.primitives)]
    for declaration in steps:
        single = SingleOperator(engine, declaration, arrays, varying, workload.sizes)
        arrays |= single.results
        if isinstance(declaration.subject, Operator) and not varying.isdisjoint(single.results):
            timer = single.probe.time_run if single.probe else _timer(single.run)
            samples = _repeat(timer, repeats, _SECONDS / len(network.operators))
            name, spent = declaration.subject.name, 1000 * statistics.median(samples)
            kernels.append(KernelCost(name, (name,), spent, attribution.flops[name], single.bytes))
    graph = network.graph
    temporaries = (varying & arrays.keys()) - {*graph.inputs, *graph.outputs}
    groups = memory_groups(graph.weights, graph.inputs, graph.outputs, len(network.states))
    memory = {name: sum(arrays[x].nbytes for x in group) for name, group in groups.items()}
    return CostData(
        str(engine.device),
        f"each operator alone, timed by {backend_of(engine.device).clock}",
        {str(symbol): size for symbol, size in workload.sizes.items()},
        tuple(kernels),
        tuple(attribution.operators({x.name: x.time_ms for x in kernels})),
        {"arena": _peak_live_bytes(steps, {x: arrays[x].nbytes for x in temporaries}), **memory},
        sum(x.time_ms for x in kernels),
        _roofline_rates(engine),
    )


def _peak_live_bytes(steps: Sequence[Declaration], bytes: Mapping[Tensor, int]) -> int:
    """Return the most bytes held at once, if each result is freed after its last reader."""
    last = {x: step for step in steps for x in (*step.results.values(), *step.operands)}
    alive = peak = 0
    for step in steps:
        alive += sum(bytes.get(x, 0) for x in step.results.values())
        peak = max(peak, alive)
        touched = {*step.operands, *step.results.values()}
        alive -= sum(bytes.get(x, 0) for x in touched if last[x] is step)
    return peak


def _cost_data(
    engine: Engine,
    profile: int,
    sizes: Sizes,
    method: str,
    milliseconds: Sequence[float],
    whole: float | None,
) -> CostData:
    plan, compiled_sizes = _plan(engine, profile), engine.compiled_sizes(profile, sizes)
    infos = engine.programs[profile].kernels
    kernels, operators = Attribution(engine.network, sizes).split_time(
        plan, infos, compiled_sizes, milliseconds
    )
    named = {str(symbol): size for symbol, size in sizes.items()}
    memory = memory_of(plan, compiled_sizes)
    return CostData(
        str(engine.device),
        method,
        named,
        tuple(kernels),
        tuple(operators),
        memory,
        whole,
        _roofline_rates(engine),
    )


def _roofline_rates(engine: Engine) -> Rates | None:
    """Return the device's peak rates, or None for the simulator, whose times are not a GPU's."""
    is_simulated = engine.device.name == "cuda-sim"
    return None if is_simulated else backend_of(engine.device).rates(engine.precision)


def _plan(engine: Engine, profile: int) -> Plan:
    compiled = engine.programs[profile].compiled
    assert compiled
    return compiled.running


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
