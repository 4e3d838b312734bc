"""What is measured, and what is recorded of it."""

from dataclasses import dataclass, field
from typing import Any

import graphdsl as dml
from benchmarks.gpu.transformers import TRANSFORMERS, Transformer
from benchmarks.networks import SEEDED, SeededNetwork
from models.weights import Array

OURS = "graphdsl"
PEERS = ("cudnn", "compile")
ENGINES = (OURS, *PEERS)
PRECISIONS = ("float16", "tf32", "float32")
SMALL_NETWORKS = ("mnist", "squeezenet", "mobilenet", "super_resolution")
NETWORKS: dict[str, SeededNetwork | Transformer] = {**SEEDED, **TRANSFORMERS}


@dataclass(frozen=True)
class Case:
    network: str
    precision: str
    batch: int = 1
    side: int | None = None
    """A picture's size, or a number of tokens, other than the network's own."""

    def builder(self, device: str) -> dml.GraphBuilder:
        return NETWORKS[self.network].builder(device, self.batch, self.side)

    def input(self) -> Array:
        return NETWORKS[self.network].input(self.batch, self.side)

    def __str__(self) -> str:
        network = NETWORKS[self.network]
        if isinstance(network, Transformer):
            side = f", {self.side or network.length} tokens"
        else:
            side = f", {(size := self.side or network.side)}x{size}" if network.resizable else ""
        batch = f", batch {self.batch}" if self.batch > 1 else ""
        return f"{network.title}{side}{batch}, {self.precision}"


STYLE = Case("style", "float16")
RESNET = Case("resnet50", "float16", batch=32)
ATTENTION = Case("attention", "float16", batch=4)
BERT = Case("bert", "float16", batch=32)
CASES = (
    STYLE,
    *(Case(name, x) for x in PRECISIONS for name in SMALL_NETWORKS),
    RESNET,
    ATTENTION,
    BERT,
)


@dataclass
class Result:
    """One engine on one case. It fills up as the work goes, so a failure keeps what came before."""

    problem: str | None = None
    error: float | None = None
    prepare_seconds: float | None = None
    peak_bytes: int | None = None
    time_ms: float | None = None
    """The median time of one run on the device, with the host out of the way."""
    quartiles_ms: list[float] | None = None
    loop_ms: float | None = None
    """For each call of a Python loop, which may be bound by the host."""
    kernels: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Row:
    case: Case
    results: dict[str, Result] = field(default_factory=dict)

    def figure(self, engine: str, name: str) -> float | None:
        value: float | None = getattr(self.results.get(engine, Result()), name)
        return value

    def fastest_peer(self, clock: str = "time_ms") -> str | None:
        times = {peer: time for peer in PEERS if (time := self.figure(peer, clock))}
        return min(times, key=times.__getitem__, default=None)

    def speed_ratio(self, clock: str = "time_ms") -> float | None:
        """Above 1, graphdsl is faster than the faster peer."""
        return self.ratio(self.fastest_peer(clock), OURS, clock)

    def memory_ratio(self) -> float | None:
        """Below 1, graphdsl needs less than the faster peer."""
        return self.ratio(OURS, self.fastest_peer(), "peak_bytes")

    @property
    def is_complete(self) -> bool:
        return all(self.figure(engine, "time_ms") for engine in ENGINES)

    def ratio(self, first: str | None, second: str | None, name: str) -> float | None:
        above, below = (self.figure(x, name) if x else None for x in (first, second))
        return above / below if above and below else None
