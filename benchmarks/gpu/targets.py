"""The targets for an H100, and whether a run meets them."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.gpu.cases import (
    ATTENTION,
    BERT,
    CASES,
    OURS,
    RESNET,
    SMALL_NETWORKS,
    STYLE,
    Case,
    Row,
)
from benchmarks.gpu.transformers import TRANSFORMERS, attention_flops


@dataclass(frozen=True)
class Target:
    title: str
    cases: Sequence[Case]
    figure: Callable[[Row, str], float | None]
    """Of a row, by the clock that is named."""
    combine: Callable[[list[float]], float]
    bound: float
    is_ceiling: bool = False

    def measure(self, rows: Sequence[Row], clock: str = "time_ms") -> float | None:
        """Over those of its cases that have a figure."""
        figures = [x for row in rows if row.case in self.cases if (x := self.figure(row, clock))]
        return self.combine(figures) if figures else None

    def verdict(self, rows: Sequence[Row]) -> str:
        """A peer or a case that is missing might have changed the answer, so none is given."""
        value = self.measure(rows)
        if value is None:
            return "not measured"
        if not set(self.cases) <= {row.case for row in rows if row.is_complete}:
            return "incomplete"
        is_met = value <= self.bound if self.is_ceiling else value >= self.bound
        return "met" if is_met else "missed"


def _small(*precisions: str) -> list[Case]:
    return [Case(name, precision) for precision in precisions for name in SMALL_NETWORKS]


def _our_time(row: Row, clock: str) -> float | None:
    return row.figure(OURS, clock)


def _teraflops(row: Row, clock: str) -> float | None:
    flops = attention_flops(row.case.batch, TRANSFORMERS["attention"].length)
    return flops / time / 1e9 if (time := row.figure(OURS, clock)) else None


def _over_compiled(row: Row, clock: str) -> float | None:
    return row.ratio("compile", OURS, clock)


def _memory(row: Row, clock: str) -> float | None:
    return row.memory_ratio() if clock == "time_ms" else None


_speed, _mean = Row.speed_ratio, statistics.geometric_mean
TARGETS = (
    Target("Style transfer, float16: speed ratio", [STYLE], _speed, min, 2.0),
    Target("Style transfer, float16: ms", [STYLE], _our_time, max, 0.4, is_ceiling=True),
    Target("Batch 1, float16: geometric mean", _small("float16"), _speed, _mean, 1.5),
    Target("Batch 1, tf32: geometric mean", _small("tf32"), _speed, _mean, 1.5),
    Target("Batch 1, float16 and tf32: lowest", _small("float16", "tf32"), _speed, min, 1.0),
    Target("Batch 1, float32: geometric mean", _small("float32"), _speed, _mean, 1.0),
    Target("ResNet-50, batch 32, float16: speed ratio", [RESNET], _speed, min, 0.9),
    Target("Peak memory over the peer's: highest", CASES, _memory, max, 1.0, is_ceiling=True),
    Target("Attention, float16: TFLOP/s", [ATTENTION], _teraflops, min, 250),
    Target(
        "A BERT-base layer, float16: speed over torch.compile", [BERT], _over_compiled, min, 1.0
    ),
)
