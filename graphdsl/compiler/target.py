"""The interface through which the compiler asks a back end how to tile a contraction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from graphdsl.ir.primitives import Contract, Form, Tile

Choices: TypeAlias = Mapping[str, str]
"""Maps a `Decision.key` to the `Option.name` to use. An unknown name is ignored."""


@dataclass(frozen=True)
class Option:
    """One way to compute a contraction: the number of one of its forms, and a tile."""

    form: int
    tile: Tile
    cycles: float = field(default=0, compare=False)
    """The modelled time of its launches, if the target has a `FusionModel` to compare it in."""

    @property
    def name(self) -> str:
        return " ".join(map(str, (self.form, *vars(self.tile).values())))


@dataclass(frozen=True)
class Decision:
    """The ranked options for one contraction, and the one that was chosen."""

    operator: str
    key: str
    """Identifies the contraction's sizes and the target, so equal layers share a tuned choice."""
    options: Sequence[Option]
    chosen: Option


class Target(Protocol):
    @property
    def stores_half(self) -> bool:
        """Whether activations may be stored, and multiplied, in half precision."""

    @property
    def identity(self) -> str:
        """A part of every `Decision.key`, which changes whenever the fastest option might."""

    def rank(self, original: Contract, forms: Sequence[Form]) -> list[Option]:
        """Return the ways to compute a float32 contraction, with the most promising first.

        The last of `forms` is a plain matrix product, for which there must be a tile.
        """
