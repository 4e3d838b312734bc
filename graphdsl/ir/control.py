"""The points at which the host reads a value, and decides what runs next or at what size.

No kernel is made of these. A network is cut at them into stages (`graph/schedule.py`). Each may
define `symbols`, which are sizes from data, and are like any other size in the stages that follow.
"""

from dataclasses import dataclass
from typing import TypeAlias

from graphdsl.ir.index import Index, Symbol
from graphdsl.ir.tensor import Tensor

Tensors: TypeAlias = tuple[Tensor, ...]


@dataclass(frozen=True, eq=False)
class Measure:
    """Gives its one symbol the value of an int64 scalar."""

    symbols: tuple[Symbol]
    value: Tensor


@dataclass(frozen=True, eq=False)
class Branch:
    """`outputs` are the first of `arms` if the bool `condition` holds, and else the second.

    What only the other arm needs is not computed. Each symbol is an axis on which the arms differ.
    """

    symbols: tuple[Symbol, ...]
    condition: Tensor
    arms: tuple[Tensors, Tensors]
    outputs: Tensors


@dataclass(frozen=True, eq=False)
class Entry:
    """Starts a loop, whose body is everything that depends on `outputs`.

    Those are the number of the round, and then the carried values, which start as `initial`. Each
    symbol is an axis of one of them whose length changes from round to round.
    """

    symbols: tuple[Symbol, ...]
    initial: Tensors
    outputs: Tensors


@dataclass(frozen=True, eq=False)
class Repeat:
    """Ends a loop, which stops after `count` rounds or when a condition fails, if it has either.

    `outputs` are the last carried values, and then each of `rows` for all the rounds, along a new
    first axis. Each symbol is an axis of those that is not known before the loop.
    """

    symbols: tuple[Symbol, ...]
    entry: Entry
    count: Index | None
    conditions: Tensors
    """Whether to take the first round and, from the body, whether to take another; or nothing."""
    following: Tensors
    """The carried values for the next round."""
    rows: Tensors
    outputs: Tensors


Control: TypeAlias = Measure | Branch | Entry | Repeat
