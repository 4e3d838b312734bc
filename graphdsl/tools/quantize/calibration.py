"""Runs a network on calibration inputs, for its activations' ranges and for the error."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from graphdsl.builder import GraphBuilder, saved_from
from graphdsl.errors import ArgumentError, ArgumentTypeError, IndexRangeError, ShapeError
from graphdsl.graph.operator_graph import Network
from graphdsl.graph.regions import place_declarations
from graphdsl.ir.interpreter import interpret
from graphdsl.ir.tensor import FLOAT32, Array, Tensor
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression, tensor_of
from graphdsl.runtime.stages import StageRun
from graphdsl.tools.workload import Workload, prepare_workload

Sample = Mapping[str, Any]
Results = dict[str, Array]


class Range(NamedTuple):
    """The least and the largest value of a tensor. It includes 0, so that padding is exact."""

    low: float = 0
    high: float = 0

    def including(self, other: Self) -> "Range":
        return Range(min(self.low, other.low), max(self.high, other.high))

    @property
    def step(self) -> np.float32:
        return np.float32((self.high - self.low) / 255)

    def rounded(self, builder: GraphBuilder, x: Expression) -> Expression:
        """Declare `x` quantised to uint8 over this range, and dequantised again."""
        scale = builder.constant(self.step)
        zero = builder.constant(np.uint8(min(round(-self.low / float(self.step)), 255)))
        wide = x if x.dtype == FLOAT32 else x.astype(FLOAT32)
        return dml.dequantize_linear(dml.quantize_linear(wide, scale, zero), scale, zero)


def as_samples(calibration: Any, network: Network) -> list[Sample]:
    """Return the inputs of each run by name. One dict, or one array of the input's rank, is one."""
    names = [x.name for x in network.inputs]
    rank = len(network.inputs[0].desc.sizes) if len(names) == 1 else None
    if isinstance(calibration, Mapping) or getattr(calibration, "ndim", -1) == rank:
        calibration = [calibration]
    is_number = getattr(calibration, "ndim", None) == 0
    if is_number or isinstance(calibration, str) or not isinstance(calibration, Iterable):
        raise ArgumentTypeError(
            f"calibration must hold the inputs of some runs, not be {type(calibration).__name__}"
        )

    def by_name(sample: Any) -> Sample:
        if isinstance(sample, Mapping):
            return sample
        arrays = sample if isinstance(sample, tuple) else (sample,)
        if len(arrays) != len(names):
            raise ArgumentError(
                f"a calibration sample has {len(arrays)} of the inputs {names}: give a dict by "
                "name, or a tuple in that order"
            )
        return dict(zip(names, arrays, strict=True))

    if not (samples := [by_name(x) for x in calibration]):
        raise ArgumentError("calibration is empty: give the inputs of at least one run")
    return samples


def run_each(
    builder: GraphBuilder,
    samples: Iterable[Sample],
    watch: Callable[[Workload], None] | None = None,
) -> Iterator[Results]:
    """Yield each run's outputs, after showing it to `watch`. Any state carries on to the next."""
    with builder.build() as model:
        context = model.create_context() if model.states else None
        for number, sample in enumerate(samples):
            try:
                if watch:
                    states = context.state if context and number else {}
                    watch(prepare_workload(model, {**sample, **states}, None))
                results = (context or model).run(sample).items()
            except (ArgumentError, ArgumentTypeError, IndexRangeError, ShapeError) as error:
                raise type(error)(f"calibration sample {number}: {error}") from None
            yield {x: np.array(y.get() if hasattr(y, "get") else y) for x, y in results}


def measure_ranges(
    builder: GraphBuilder, watched: Mapping[Tensor, Expression], samples: Iterable[Sample]
) -> tuple[dict[Tensor, Range], list[Results]]:
    """Return the range of each watched tensor, and each run's outputs.

    A tensor that held nothing but zeros, as a state may at first, gives no hint of a scale and is
    left out. This marks more outputs. A tensor in an arm or a loop is read from its stage instead.
    """
    outputs, ranges = list(builder.outputs), dict[Tensor, Range]()
    occasional = _occasional(saved_from(builder).network)
    traced = {tensor_of(y): x for x, y in watched.items() if tensor_of(y) in occasional}
    marked = [x for x, y in watched.items() if tensor_of(y) not in occasional]
    for number, tensor in enumerate(marked):
        builder.output(f"least {number}", watched[tensor].min(initial=0))
        builder.output(f"largest {number}", watched[tensor].max(initial=0))
    expected: list[Results] = []

    def note(tensor: Tensor, least: Any, largest: Any) -> None:
        seen = Range(float(least), float(largest))
        if not all(map(math.isfinite, seen)):
            raise _NotFinite(watched[tensor].name)
        ranges[tensor] = ranges.get(tensor, Range()).including(seen)

    def watch(workload: Workload) -> None:
        for tensor, *limits in _extremes(workload, traced):
            note(traced[tensor], *limits)

    try:
        for results in run_each(builder, samples, watch if traced else None):
            for number, tensor in enumerate(marked):
                note(tensor, results[f"least {number}"], results[f"largest {number}"])
            expected.append({name: results[name] for name in outputs})
    except _NotFinite as name:
        raise ArgumentError(
            f"calibration sample {len(expected)} makes {str(name)!r} NaN or infinite"
        ) from None
    return {x: seen for x, seen in ranges.items() if seen.step}, expected


class _NotFinite(Exception):
    """An activation, which the message names, is NaN or infinite."""


def _occasional(network: Network) -> set[Tensor]:
    """Return what an arm or a loop reads."""
    regions = place_declarations(network).items()
    return {x for declaration, region in regions if region for x in declaration.operands}


def _extremes(workload: Workload, wanted: Container[Tensor]) -> list[tuple[Tensor, Any, Any]]:
    """Return the least and the largest element of each wanted tensor, each time it is read."""
    found: list[tuple[Tensor, Any, Any]] = []

    def visit(run: StageRun) -> None:
        read = dict.fromkeys(y for x in run.graph.primitives for y in x.inputs if y in wanted)
        if read:
            graph = replace(run.graph, outputs=tuple(read))
            arrays = zip(read, interpret(graph, workload.sources(run), run.sizes), strict=True)
            found.extend((x, y.min(), y.max()) for x, y in arrays if y.size)

    visit(workload.trace(visit))
    return found


def relative_errors(expected: Sequence[Results], actual: Iterable[Results]) -> dict[str, float]:
    """Return the root mean square of each output's change, over that of the output."""
    lost, whole = dict.fromkeys(expected[0], 0.0), dict.fromkeys(expected[0], 0.0)
    for after, before in zip(actual, expected, strict=True):
        for name in before:
            old, new = before[name].astype(np.float64), after[name].astype(np.float64)
            if old.shape != new.shape:  # Rounding has changed a size from data.
                lost[name] = math.inf
                continue
            differs = (old != new) & ~(np.isnan(old) & np.isnan(new))
            lost[name] += float(np.square(new[differs] - old[differs]).sum())
            whole[name] += float(np.square(old[np.isfinite(old)]).sum())
    return {x: math.sqrt(lost[x] / whole[x]) if whole[x] else lost[x] and math.inf for x in lost}
