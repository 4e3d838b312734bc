"""Decides how a model's states lie in memory, in the same way for all of its profiles."""

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

import numpy as np

from graphdsl.backends.ceilings import power_of_two
from graphdsl.compiler.passes.appends import appending_joins, producers_of
from graphdsl.graph.operator_graph import Network
from graphdsl.graph.states import State
from graphdsl.ir.carry import Capacity, Carry
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.index import Index, Shape, Symbol, Symbolic, high, substitute, symbols
from graphdsl.ir.primitives import Graph
from graphdsl.ir.shapes import symbols_in
from graphdsl.ir.tensor import Array
from graphdsl.runtime.profiles import Ranges
from graphdsl.runtime.signature import Signature

_UNIT = 16
"""A capacity is an odd multiple of this: rows stay aligned, and fall in different cache sets."""


@dataclass(frozen=True, eq=False)
class Kind:
    """The states that have the same sizes and grow in the same way, as a model's caches do.

    Sizes are worked out once for each kind, so a run's cost does not grow with its states.
    """

    name: str
    """That of its first state."""
    before: Shape
    after: Shape
    carry: Carry

    def length(self, shape: Sequence[int]) -> int:
        """Return the room that a value needs: its steps on the growing axis, or its elements."""
        return math.prod(shape) if self.carry.axis is None else shape[self.carry.axis]

    def room_for(self, length: int) -> int:
        """Return how much room to allocate for a value of this length, so that it can grow."""
        if self.carry.axis is None:
            return length if self.before == self.after else power_of_two(length)
        if isinstance(self.carry.capacity, int):
            return self.carry.capacity
        return _odd_multiple(power_of_two(max(length, 4 * _UNIT)))

    def capacity_sizes(self, room: int) -> Sizes:
        """Return the value of the hidden symbol, if there is one, that stands for this room."""
        return dict.fromkeys(symbols_in([self.carry.capacity]), room // _UNIT)


class StateLayout:
    def __init__(
        self, network: Network, last: Graph, signature: Signature, profiles: Sequence[Ranges]
    ) -> None:
        """`last` is the network's last stage, which writes the states."""
        self.states = {state.name: state for state in network.states}
        producers = producers_of(last) if network.states else {}
        kinds: dict[object, Kind] = {}
        self.kind_of: dict[str, Kind] = {}
        for name, state in self.states.items():
            joins = appending_joins(producers, state.source.buffer, state.update)
            before, after = signature.buffers[name], signature.with_fixed(state.update.shape)
            carry = Carry(joins is not None, joins[0].axis if joins else None)
            kind = Kind(name, before, after, carry)
            if carry.axis is not None:
                length, hidden = after[carry.axis], Capacity(f"{name}.capacity")
                most = max(high(substitute(length, x.replacements)) for x in profiles)
                capacity = _odd_multiple(int(most)) if most < math.inf else _UNIT * hidden
                kind = replace(kind, carry=replace(carry, capacity=capacity))
            self.kind_of[name] = kinds.setdefault((before, after, carry), kind)
        self.kinds = list(kinds.values())
        self.carries = tuple(kind.carry for kind in self.kind_of.values())
        pairs = (x for kind in self.kinds for x in zip(kind.before, kind.after, strict=True))
        grown = {x for a, b in pairs if a != b for x in symbols_in([a]) & symbols_in([b])}
        given = signature.given_by_inputs - grown
        self._tied = _tied(network, set(signature.symbols) - given - grown, given)
        self.lengths: set[Symbol] = set(signature.symbols) - given - self._tied.keys()
        """The symbols that start at 0. Any other, such as a batch size, comes from the inputs."""

    def initial_shape(self, state: State, inputs: Sizes) -> tuple[int | None, ...]:
        """Return a state's first shape, given the sizes that the first run's inputs imply.

        A size that needs more of those is None.
        """
        shape, given = self.kind_of[state.name].before, np.shape(_initial(state))
        starts = {**dict.fromkeys(self.lengths, 0), **self._tied}
        leading = (substitute(x, starts) for x in shape[: len(shape) - len(given)])
        known = (
            max(evaluate(x, inputs), 0) if symbols(x) <= inputs.keys() else None for x in leading
        )
        return (*known, *given)

    def initial_value(self, state: State, shape: Sequence[int]) -> Array:
        return np.broadcast_to(_initial(state), shape)

    def least_capacities(self, sizes: Sizes) -> dict[Symbolic, int]:
        """Return the hidden symbols' values for one run at these sizes, on states of its own."""
        found: dict[Symbolic, int] = {}
        for kind in self.kinds:
            length = kind.length([evaluate(x, sizes) for x in kind.after])
            found |= kind.capacity_sizes(_odd_multiple(length))
        return found

    def with_room(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        """Return a copy of each state's array, in the layout that `least_capacities` implies."""
        capacities, copies = self.least_capacities(sizes), []
        for array, carry in zip(arrays, self.carries, strict=True):
            shape = [evaluate(x, capacities) for x in carry.stored_shape(array.shape)]
            copies.append(copy := np.zeros(shape, array.dtype))
            copy[tuple(map(slice, array.shape))] = array
        return copies


def _tied(network: Network, unknown: Set[Symbol], given: Set[Symbol]) -> dict[Symbol, Index]:
    """Return the `unknown` symbols that operators require to equal a formula of `given` ones.

    A file that does not name its axes has a symbol for the batch of each input and each state.
    """
    tied: dict[Symbol, Index] = {}
    if not unknown:
        return tied
    conditions = dict.fromkeys(x for each in network.requirements for x in each.conditions)
    zeros = [x for x in conditions if -x in conditions]
    while True:
        differences = [substitute(x, tied) for x in zeros]
        found = {
            symbol: symbol - x
            for x in differences
            for symbol in symbols(x) & unknown
            if symbols(symbol - x) <= given
        }
        if not found:
            return tied
        tied |= found


def _odd_multiple(size: int) -> int:
    return (-(-size // _UNIT) | 1) * _UNIT


def _initial(state: State) -> Array:
    source = state.source
    return np.zeros((), source.buffer.dtype) if source.array is None else source.array
