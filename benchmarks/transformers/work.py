"""What a row of the tables must provide."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import graphdsl as dml


@dataclass(frozen=True)
class Rival:
    """Some peers, of which the fastest sets the pace."""

    times: Mapping[str, Sequence[float]]
    """Each peer's milliseconds in each round."""
    target: float
    """The least speed over that peer's."""


@dataclass(frozen=True)
class Outcome:
    ours: Sequence[float]
    rivals: Sequence[Rival]
    error: float


@dataclass(frozen=True)
class Footprint:
    """Bytes of a fresh process's resident memory."""

    growth: int
    """From after the imports to the peak."""
    unavoidable: int
    """The part of that which is the data itself."""
    allowed: float


class Work(Protocol):
    @property
    def title(self) -> str: ...

    def time(self, threads: int, rounds: int) -> Outcome:
        """Check the result, and then take turns with the peers."""

    def profile(self, threads: int) -> dml.CostData: ...


@runtime_checkable
class Weighed(Protocol):
    """Work that has a target for memory."""

    def weigh(self, threads: int) -> Footprint: ...
