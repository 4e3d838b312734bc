"""Decides how a model's states lie in memory, in the same way for all of its profiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphdsl.compiler.passes.appends import appending_joins, producers_of
from graphdsl.graph.operator_graph import Network
from graphdsl.graph.states import State
from graphdsl.ir.carry import Capacity, Carry
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.index import Shape, Symbol, Symbolic, high, substitute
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
    def __init__(self, network: Network, signature: Signature, profiles: Sequence[Ranges]) -> None:
        self.states = {state.name: state for state in network.states}
        producers = producers_of(network.graph) if network.states else {}
        kinds: dict[object, Kind] = {}
        self.kind_of: dict[str, Kind] = {}
        for name, state in self.states.items():
            joins = appending_joins(producers, state.source.buffer, state.update)
            before, after = signature.buffers[name], signature.with_fixed(state.update.shape)
            carry = Carry(joins is not None, joins[0].axis if joins else None)
            kind = Kind(name, before, after, carry)
            if carry.axis is not None:
                length = after[carry.axis]
                most = max(high(substitute(length, x.replacements)) for x in profiles)
                capacity = _odd_multiple(int(most)) if most < math.inf else _UNIT * Capacity(name)
                kind = replace(kind, carry=replace(carry, capacity=capacity))
            self.kind_of[name] = kinds.setdefault((before, after, carry), kind)
        self.kinds = list(kinds.values())
        self.carries = tuple(kind.carry for kind in self.kind_of.values())
        pairs = (x for kind in self.kinds for x in zip(kind.before, kind.after, strict=True))
        grown = (symbols_in([a]) & symbols_in([b]) for a, b in pairs if a != b)
        self.lengths: set[Symbol] = set(signature.symbols) - signature.given_by_inputs
        """The symbols that start at 0. Any other, such as a batch size, comes from the inputs."""
        self.lengths.update(*grown)

    def initial_shape(self, state: State) -> tuple[int | None, ...]:
        """Return a state's first shape, with None where the first run's inputs decide a size."""
        shape, given = self.kind_of[state.name].before, np.shape(_initial(state))
        leading = shape[: len(shape) - len(given)]
        zeros: Sizes = dict.fromkeys(self.lengths, 0)
        known = (
            max(evaluate(x, zeros), 0) if symbols_in([x]) <= self.lengths else None for x in leading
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


def power_of_two(size: int) -> int:
    """Round up to a power of two."""
    return 1 << (size - 1).bit_length() if size else 0


def _odd_multiple(size: int) -> int:
    return (-(-size // _UNIT) | 1) * _UNIT


def _initial(state: State) -> Array:
    source = state.source
    return np.zeros((), source.buffer.dtype) if source.array is None else source.array
