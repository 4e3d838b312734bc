"""The counts that the CUDA kernels aim for, and whether they meet them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import graphdsl as dml
from benchmarks.kernels.audit import plan_of
from benchmarks.kernels.instructions import Walked, mean, walk_kernels
from benchmarks.networks import SEEDED
from benchmarks.seeded import seeded_weights
from benchmarks.timing import print_heading, print_row
from graphdsl.compiler.plan import ContractKernel, Kernel, Plan, ReduceKernel
from graphdsl.ir.primitives import Precision
from graphdsl.ir.reducers import Merge
from graphdsl.ir.shapes import estimate, extents
from models import mobilenet

_BATCHES = {"resnet50": 32}
_MOMENTS = 514
"""A third of what Welford's method takes, element by element and with merges in pairs."""


@dataclass(frozen=True)
class Target:
    title: str
    network: str
    precision: Precision
    measure: Callable[[str, Precision], float]
    bound: float
    is_ceiling: bool = True

    def is_met(self, value: float) -> bool:
        return value <= self.bound if self.is_ceiling else value >= self.bound


def table(networks: Sequence[str], precisions: Sequence[str]) -> None:
    """Print each target of these networks and precisions beside its count."""
    print_heading("Network", "Precision", "What", "Count", "Target", "Verdict")
    for target in TARGETS:
        if target.network in networks and target.precision in precisions:
            value, batch = target.measure(target.network, target.precision), _batch(target.network)
            print_row(
                SEEDED[target.network].title + f", batch {batch}" * (batch > 1),
                target.precision,
                target.title,
                f"{round(value, 2):,g}",
                f"at {'most' if target.is_ceiling else 'least'} {target.bound}",
                "met" if target.is_met(value) else "missed",
            )


def _batch(network: str) -> int:
    return _BATCHES.get(network, 1)


@functools.cache
def _plan(network: str, precision: Precision) -> Plan:
    return plan_of(SEEDED[network].builder("reference", _batch(network)), precision)


@functools.cache
def _walked(
    network: str, precision: Precision, is_wanted: Callable[[Kernel], bool]
) -> list[Walked]:
    plan = _plan(network, precision)
    return walk_kernels(plan, [n for n, kernel in enumerate(plan.kernels) if is_wanted(kernel)])


def _is_contraction(kernel: Kernel) -> bool:
    return isinstance(kernel, ContractKernel)


def _has_statistics(kernel: Kernel) -> bool:
    return isinstance(kernel, ContractKernel) and bool(kernel.reductions)


def _is_transposed(kernel: Kernel) -> bool:
    windows = kernel.contract.windows if isinstance(kernel, ContractKernel) else ()
    return any(window.used is not None for window in windows)


def _merges_64_channels(kernel: Kernel) -> bool:
    is_merge = isinstance(kernel, ReduceKernel) and isinstance(kernel.reducer, Merge)
    return is_merge and estimate(*extents(kernel.axes)) == 64


def _comparisons(network: str, precision: Precision) -> float:
    walked = _walked(network, precision, _is_contraction)
    return max(x.bounds_tests for x in walked)


def _statistics(network: str, precision: Precision) -> float:
    return mean(_walked(network, precision, _has_statistics)).count("statistics")


def _merging_blocks(network: str, precision: Precision) -> float:
    return min(x.blocks for x in _walked(network, precision, _merges_64_channels))


def _fetching(network: str, precision: Precision) -> float:
    return mean(_walked(network, precision, _is_contraction)).per_hmma("fetch")


def _multiplying(network: str, precision: Precision) -> float:
    return mean(_walked(network, precision, _is_contraction)).per_hmma("multiply")


def _transposed(network: str, precision: Precision) -> float:
    return max(x.executed.per_hmma() for x in _walked(network, precision, _is_transposed))


def _launches(network: str, precision: Precision) -> float:
    return len(list(_plan(network, precision).launches({})))


def _launches_of_features(network: str, precision: Precision) -> float:
    builder = dml.GraphBuilder("reference")
    mobilenet.declare_features(builder, seeded_weights(SEEDED[network].gains))
    return len(list(plan_of(builder, precision).launches({})))


TARGETS = (
    Target("Bounds tests in an interior epilogue, the most", "style", "float16", _comparisons, 0),
    Target("Instructions for moments", "style", "float16", _statistics, _MOMENTS),
    Target(
        "Blocks that merge 64 channels' moments", "style", "float16", _merging_blocks, 64, False
    ),
    *(
        Target("Fetch for each HMMA", network, "float16", _fetching, 0.4)
        for network in ("style", "super_resolution", "resnet50", "squeezenet", "mobilenet")
    ),
    Target("Multiply, with rounding, for each HMMA", "style", "tf32", _multiplying, 2.2),
    Target(
        "A transposed convolution, for each HMMA, the most", "style", "float16", _transposed, 20
    ),
    Target("Launches, without the classifier", "mobilenet", "float16", _launches_of_features, 37),
    Target("Launches", "squeezenet", "float16", _launches, 23),
)
