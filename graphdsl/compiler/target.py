"""What the compiler asks of a back end."""

from typing import Protocol

from graphdsl.ir.primitives import Contract, Tile


class Target(Protocol):
    @property
    def stores_half(self) -> bool:
        """Whether activations may be stored, and multiplied, in half precision."""

    def choose_tile(self, contract: Contract) -> Tile | None:
        """How to divide a float32 contraction that has two windows of known size.

        None means that the input under a tile would be too large to stage. The compiler then asks
        again with the taps folded into K, and that must succeed.
        """
