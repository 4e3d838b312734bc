"""The interface through which the compiler asks a back end how to tile its work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from graphdsl.ir.primitives import Attention, AttentionTile, Contract, Form, Tile
from graphdsl.ir.tensor import DType

Choices: TypeAlias = Mapping[str, str]
"""Maps a `Decision.key` to the `Option.name` to use. An unknown name is ignored.

It may also have, as keys, the `Decision.packing`s of another profile. A contraction with no tuned
choice then takes its best option with the same packing, so that the two can share one copy.
"""


@dataclass(frozen=True)
class Option:
    """One way to compute a contraction: the number of one of its forms, and a tile."""

    form: int
    tile: Tile
    cycles: float = field(default=0, compare=False)
    """The modelled time of its launches, if the target has a `FusionModel` to compare it in."""
    packing: str = field(default="", compare=False)
    """Names the layout of the packed filter, if profiles had better agree on it."""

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

    @property
    def packing(self) -> str:
        return f"{self.operator} packed as {self.chosen.packing}" if self.chosen.packing else ""


class FusionModel(Protocol):
    """The costs, in the unit of `Option.cycles`, by which contractions and loops are fused.

    A `depthwise` form has the groups as its N, and a depth of 1.
    """

    def reduction_cycles(self, depthwise: Form) -> float:
        """Return the time of a depthwise convolution that is computed as a `Reduce`."""

    def rank_depthwise(self, depthwise: Form, producer: Contract | None) -> list[Option]:
        """Return the `DepthwiseTile`s that fit, best first, with any `producer` fused before."""

    def rank_consumer(self, consumer: Contract, forms: Sequence[Form], taps: int) -> list[Option]:
        """Rank the tiles of a contraction whose prologue sums a depthwise window of `taps`."""

    def keeps_launches(self, slices: int, terms: int, dtype: DType) -> str:
        """Return why a loop is not to be one persistent kernel, or "".

        At each step, each of its independent `slices` sums so many `terms`, with a weight for each.
        """


class Target(Protocol):
    @property
    def fusion_model(self) -> FusionModel | None:
        """None if launches cost too little for it to pay to repeat work in order to save one."""

    @property
    def stores_half(self) -> bool:
        """Whether activations may be stored, and multiplied, in half precision."""

    @property
    def interleaves_states(self) -> bool:
        """Whether the fields of a side reduction's partial state are to lie side by side."""

    @property
    def sorts_scatters(self) -> bool:
        """Whether there are threads enough to pay for the sort that makes a scatter parallel."""

    @property
    def identity(self) -> str:
        """A part of every `Decision.key`, which changes whenever the fastest option might."""

    def keeps_apart(self, siblings: Sequence[Contract], merged: Contract) -> str:
        """Return why siblings are not to be merged, or "". Any `fusion_model` is asked next."""

    def byte_types(self, input: DType, filter: DType) -> tuple[DType, DType] | None:
        """Return the types in which to multiply bytes of these types, or None to widen them.

        Each is int8 or uint8. The compiler converts the operands, and corrects for zero points.
        """

    def rank(self, original: Contract, forms: Sequence[Form]) -> list[Option]:
        """Return the ways to compute a contraction, with the most promising first.

        Each tile has the `types` of `original`. The last of `forms` is a plain matrix product, for
        which there must be a float32 tile. Types that have no tile are summed by a `Reduce`.
        """

    def attention_tile(self, attention: Attention) -> AttentionTile | None:
        """Return the tile for a fused attention, or None if its heads are too large for any."""
