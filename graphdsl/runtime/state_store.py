"""Keeps one context's states on the device, and gives each run its place to read and write them.

A run never touches what a state holds: it writes past the end of a state that it appends to, and
into the second buffer of any other. One assignment then commits the new shapes and swaps the
buffers, so a run that fails or is interrupted changes nothing.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from graphdsl.backends.ceilings import power_of_two, round_up
from graphdsl.backends.interface import Block, Call, Rows, StateArguments, Storage
from graphdsl.graph.operator_graph import Network
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.index import Symbol, Symbolic, split_terms
from graphdsl.ir.primitives import Loop
from graphdsl.ir.shapes import symbols_in
from graphdsl.ir.tensor import Array
from graphdsl.runtime.arrays import allocate
from graphdsl.runtime.profiles import Ranges, nearest
from graphdsl.runtime.signature import Signature
from graphdsl.runtime.state_layout import Kind, StateLayout

_CACHED_CEILINGS = 16
_LOWEST_CEILING = 64

Shape = tuple[int, ...]


class Held(NamedTuple):
    """What the states are between two runs."""

    shapes: Mapping[str, Shape]
    """The shape of the states that are on the device, by the name of their kind."""
    side: int
    """Which of its two buffers holds each of those."""
    given: Mapping[str, Array | None]
    """The other states: a value that was set since the last run, or None for the initial one."""


class _Slot(NamedTuple):
    """A state's memory: a block for each side, or one block twice if the state stays in place."""

    blocks: tuple[Block, Block]
    room: int


class _Binding(NamedTuple):
    """What runs need of the slots. It stands until one of them changes."""

    rooms: Mapping[Kind, int]
    capacities: Sizes
    sides: Sequence[tuple[Sequence[Block], Array]]


class StateStore:
    def __init__(
        self,
        network: Network,
        signature: Signature,
        profiles: Sequence[Ranges],
        layout: StateLayout,
        storage: Storage,
        wait: Callable[[], None],
    ) -> None:
        """`wait` returns once no run is in flight, as none may be while memory is moved."""
        self._signature, self._profiles, self._layout = signature, profiles, layout
        self._storage, self._wait = storage, wait
        self._slots: dict[str, _Slot] = {}
        self._binding: _Binding | None = None
        self._profile = 0
        self._sizes: Sizes = {}
        self.held = Held({}, 0, dict.fromkeys(layout.states))
        loops = (x.step.count for x in network.graph.primitives if isinstance(x, Loop))
        exact = symbols_in(loops)  # These decide how many launches a run has.
        # The arena grows with the product of the other sizes, so those are rounded more finely.
        growing = {*layout.lengths, *_covering(network, layout.lengths)}
        self._roundings: dict[Symbolic, Callable[[int], int]] = {
            x: int if x in exact else _round_length if x in growing else round_up
            for x in signature.symbols
        }
        self._ceiling = functools.lru_cache(_CACHED_CEILINGS)(
            functools.partial(_ceiling, profiles, signature.symbols)
        )

    def prepare(self, shapes: Sequence[Shape], only: int | None) -> tuple[int, Call, Held]:
        """Return the profile and the call for a run on inputs of these shapes, and its outcome.

        Assigning the outcome to `held` commits the run.
        """
        signature, held, kinds = self._signature, self.held, self._layout.kinds
        inputs = dict(zip(signature.inputs, shapes, strict=True))
        states = self.shapes(signature.solve(inputs)) if held.given else held.shapes
        self._sizes = sizes = signature.solve({**states, **inputs})
        profile = nearest(self._profiles, sizes, only)
        signature.check(sizes)
        if profile != self._profile:  # Each profile's runner has a stream of its own.
            self._wait()
            self._profile = profile
        after, binding = {}, None if held.given else self._binding
        for kind in kinds:
            after[kind.name] = shape = tuple([evaluate(size, sizes) for size in kind.after])
            if binding and kind.length(shape) > binding.rooms[kind]:
                binding = None
        binding = binding or self._make_room(sizes, after)
        ceiling = self._ceiling(profile, *[up(sizes[x]) for x, up in self._roundings.items()])
        compiled = self._profiles[profile].compiled_sizes({**sizes, **binding.capacities})
        state = StateArguments(ceiling, *binding.sides[held.side])
        call = Call(compiled, signature.outputs_at(sizes), state)
        return profile, call, Held(after, 1 - held.side, {})

    def shapes(self, inputs: Sizes) -> dict[str, tuple[int | None, ...]]:
        """Return each state's shape. An initial one is as in `StateLayout.initial_shape`."""
        return {name: self._shape(name, inputs) for name in self._layout.states}

    def read(self, name: str) -> Array:
        """Return a copy of a state, in host memory."""
        shape = tuple(size or 0 for size in self._shape(name, {}))
        if name not in self.held.given:
            return self._download(name, shape)
        array = allocate(shape, self._layout.states[name].source.buffer.dtype)
        array[...] = self._given(name, shape)
        return array

    def read_prepared(self, name: str) -> Array:
        """Return a copy of a state as the run that was last prepared sees it, in host memory."""
        before = self._layout.kind_of[name].before
        return self._download(name, tuple(evaluate(size, self._sizes) for size in before))

    def assign(self, values: Mapping[str, Array]) -> None:
        """Set some states to arrays that nothing else holds. The next run moves them in."""
        given, layout = dict(self.held.given), self._layout
        for name, value in values.items():
            # Before the first run a batch reads as 0, and putting that back must leave it open.
            initial = layout.initial_shape(layout.states[name], {})
            is_open = None in initial and value.shape == tuple(size or 0 for size in initial)
            given[name] = None if is_open else value
        self.held = self.held._replace(given=given)

    def reset(self) -> None:
        """Give every state its initial value, and free its memory."""
        self.held, self._binding = Held({}, 0, dict.fromkeys(self._layout.states)), None
        self._slots.clear()

    def _download(self, name: str, shape: Shape) -> Array:
        array = allocate(shape, self._layout.states[name].source.buffer.dtype)
        if array.size:
            self._wait()
            rows = self._rows(name, self._slots[name], shape)
            self._storage.read(_as_rows(array, rows), rows)
        return array

    def _shape(self, name: str, inputs: Sizes) -> tuple[int | None, ...]:
        layout, held = self._layout, self.held
        if name not in held.given:
            return held.shapes[layout.kind_of[name].name]
        value = held.given[name]
        return layout.initial_shape(layout.states[name], inputs) if value is None else value.shape

    def _given(self, name: str, shape: Shape) -> Array:
        layout, value = self._layout, self.held.given[name]
        return layout.initial_value(layout.states[name], shape) if value is None else value

    def _make_room(self, sizes: Sizes, after: Mapping[str, Shape]) -> _Binding:
        """Put every state on the device, with room for its next value.

        States move one at a time, so that only one is ever in memory twice. Each move leaves the
        store whole, and so an interruption does no harm.
        """
        self._wait()
        self._binding, layout, given = None, self._layout, self.held.given
        shapes = {x: tuple(evaluate(size, sizes) for size in x.before) for x in layout.kinds}
        rooms = dict.fromkeys(layout.kinds, -1)
        for name in self._slots.keys() - given.keys():
            kind = layout.kind_of[name]
            rooms[kind] = max(rooms[kind], self._slots[name].room)
        for kind, room in rooms.items():
            if (needed := max(map(kind.length, (shapes[kind], after[kind.name])))) > room:
                rooms[kind] = kind.room_for(needed)
        for name, kind in layout.kind_of.items():
            if name in given:
                self._slots.pop(name, None)
            if name in given or self._slots[name].room != rooms[kind]:
                self._slots[name] = self._moved(name, shapes[kind], rooms[kind])
        capacities = {x: y for kind, n in rooms.items() for x, y in kind.capacity_sizes(n).items()}
        self._binding = binding = _Binding(rooms, capacities, [self._side(0), self._side(1)])
        return binding

    def _side(self, side: int) -> tuple[list[Block], Array]:
        """Return the blocks that a run from this side reads and then writes, and addresses."""
        slots = [self._slots[name] for name in self._layout.states]
        blocks = [slot.blocks[x] for x in (side, 1 - side) for slot in slots]
        return blocks, np.array([block.address for block in blocks], np.int64)

    def _moved(self, name: str, shape: Shape, room: int) -> _Slot:
        """Return a new slot with this much room, which holds the state's present value."""
        storage, is_in_place = self._storage, self._layout.kind_of[name].carry.is_in_place
        count, step = self._steps(name, shape)
        first = storage.allocate(size := count * room * step)
        slot = _Slot((first, first if is_in_place else storage.allocate(size)), room)
        target = self._rows(name, slot, shape)
        if math.prod(shape) and name in self.held.given:
            storage.write(target, _as_rows(np.ascontiguousarray(self._given(name, shape)), target))
        elif math.prod(shape):
            storage.copy(target, self._rows(name, self._slots[name], shape))
        return slot

    def _steps(self, name: str, shape: Shape) -> tuple[int, int]:
        """Return how many rows a state has, and the bytes that one unit of room takes in each."""
        axis = self._layout.kind_of[name].carry.axis
        itemsize = self._layout.states[name].source.buffer.dtype.itemsize
        if axis is None:
            return 1, itemsize
        return math.prod(shape[:axis]), math.prod(shape[axis + 1 :]) * itemsize

    def _rows(self, name: str, slot: _Slot, shape: Shape) -> Rows:
        (count, step), length = self._steps(name, shape), self._layout.kind_of[name].length(shape)
        return Rows(slot.blocks[self.held.side], count, length * step, slot.room * step)


def _as_rows(array: Array, rows: Rows) -> Array:
    return array.reshape(-1).view(np.uint8).reshape(rows.count, rows.width)


def _covering(network: Network, lengths: Set[Symbol]) -> Iterator[Symbolic]:
    """Yield the sizes that must keep up with a state's length, as an attention mask's must."""
    for condition in (x for each in network.requirements for x in each.conditions):
        terms, _ = split_terms(condition)
        if any(terms.get(length, 0) < 0 for length in lengths):
            yield from (term for term, scale in terms.items() if scale > 0)


def _round_length(size: int) -> int:
    return power_of_two(max(size, _LOWEST_CEILING))


def _ceiling(
    profiles: Sequence[Ranges], symbols: Sequence[Symbolic], profile: int, *rounded: int
) -> Call:
    ranges = profiles[profile]
    most = ranges.sizes_at("max")
    sizes = {x: min(size, most.get(x, size)) for x, size in zip(symbols, rounded, strict=True)}
    return Call(ranges.compiled_sizes(sizes), ())
