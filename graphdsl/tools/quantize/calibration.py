"""Runs a network on calibration inputs, for its activations' ranges and for the error."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from graphdsl.builder import GraphBuilder
from graphdsl.errors import ArgumentError, ArgumentTypeError, IndexRangeError, ShapeError
from graphdsl.graph.operator_graph import Network
from graphdsl.ir.tensor import FLOAT32, Array, Tensor
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression

Sample = Mapping[str, Any]
Results = dict[str, Array]


class Range(NamedTuple):
    """The least and the largest value of a tensor. It includes 0, so that padding is exact."""

    low: float = 0
    high: float = 0

    def including(self, other: Self) -> "Range":
        return Range(min(self.low, other.low), max(self.high, other.high))

    def rounded(self, builder: GraphBuilder, x: Expression) -> Expression:
        """Declare `x` quantised to uint8 over this range, and dequantised again."""
        step = np.float32((self.high - self.low) / 255) or np.float32(1)
        scale = builder.constant(step)
        zero = builder.constant(np.uint8(min(round(-self.low / float(step)), 255)))
        wide = x if x.dtype == FLOAT32 else x.astype(FLOAT32)
        return dml.dequantize_linear(dml.quantize_linear(wide, scale, zero), scale, zero)


def as_samples(calibration: Any, network: Network) -> list[Sample]:
    """Return the inputs of each run by name. One dict, or one array of the input's rank, is one."""
    names = [x.name for x in network.inputs]
    rank = len(network.inputs[0].desc.sizes) if len(names) == 1 else None
    if isinstance(calibration, Mapping) or getattr(calibration, "ndim", -1) == rank:
        calibration = [calibration]
    if isinstance(calibration, str) or not isinstance(calibration, Iterable):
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


def run_each(builder: GraphBuilder, samples: Iterable[Sample]) -> Iterator[Results]:
    """Yield each run's outputs. Any state carries on from one run to the next."""
    with builder.build() as model:
        runner = model.create_context() if model.states else model
        for number, sample in enumerate(samples):
            try:
                results = runner.run(sample).items()
            except (ArgumentError, ArgumentTypeError, IndexRangeError, ShapeError) as error:
                raise type(error)(f"calibration sample {number}: {error}") from None
            yield {x: np.array(y.get() if hasattr(y, "get") else y) for x, y in results}


def measure_ranges(
    builder: GraphBuilder, watched: Mapping[Tensor, Expression], samples: Iterable[Sample]
) -> tuple[dict[Tensor, Range], list[Results]]:
    """Return the range of each watched tensor, and each run's outputs. This marks more outputs."""
    outputs, ranges = list(builder.outputs), dict.fromkeys(watched, Range())
    for number, x in enumerate(watched.values()):
        builder.output(f"least {number}", x.min())
        builder.output(f"largest {number}", x.max())
    expected = []
    for run, results in enumerate(run_each(builder, samples)):
        for number, (tensor, x) in enumerate(watched.items()):
            seen = Range(float(results[f"least {number}"]), float(results[f"largest {number}"]))
            if not all(map(math.isfinite, seen)):
                raise ArgumentError(f"calibration sample {run} makes {x.name!r} NaN or infinite")
            ranges[tensor] = ranges[tensor].including(seen)
        expected.append({name: results[name] for name in outputs})
    return ranges, expected


def relative_errors(expected: Sequence[Results], actual: Iterable[Results]) -> dict[str, float]:
    """Return the root mean square of each output's change, over that of the output."""
    lost, whole = dict.fromkeys(expected[0], 0.0), dict.fromkeys(expected[0], 0.0)
    for after, before in zip(actual, expected, strict=True):
        for name in before:
            old, new = before[name].astype(np.float64), after[name].astype(np.float64)
            differs = (old != new) & ~(np.isnan(old) & np.isnan(new))
            lost[name] += float(np.square(new[differs] - old[differs]).sum())
            whole[name] += float(np.square(old[np.isfinite(old)]).sum())
    return {x: math.sqrt(lost[x] / whole[x]) if whole[x] else lost[x] and math.inf for x in lost}
