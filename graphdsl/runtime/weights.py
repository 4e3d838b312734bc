"""The values of a model's weights, without a second copy of those that a back end has packed."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphdsl.graph.records import Source
from graphdsl.ir.tensor import Array

Given = Array | Callable[[], Array]
"""A weight's value, or a function that reads it, so that a file need not be in memory at once."""


class Weights(Mapping[Source, Array]):
    """Read-only arrays. One that has been released is kept only for as long as others keep it."""

    def __init__(self, given: Mapping[Source, Given]) -> None:
        self._unread = dict(given)
        self._kept: dict[Source, Array] = {}
        self._references: dict[Source, Callable[[], Array | None]] = dict.fromkeys(
            given, lambda: None
        )
        self._unpackers: dict[Source, Callable[[], Array]] = {}

    def read_all(self) -> "Weights":
        """Read the weights that nobody has asked for. Only then may threads share this."""
        for source in list(self._unread):
            self[source]
        return self

    def release(self, source: Source, unpacker: Callable[[], Array]) -> None:
        """Let go of an array, which `unpacker` can make again."""
        self._unpackers[source] = unpacker
        self._kept.pop(source, None)

    def __getitem__(self, source: Source) -> Array:
        if (array := self._references[source]()) is None:
            if (given := self._unread.pop(source, None)) is None:
                array = self._unpackers[source]()
            else:
                array = self._kept[source] = given() if callable(given) else given
            array.flags.writeable = False
            self._references[source] = weakref.ref(array)
        return array

    def __contains__(self, source: object) -> bool:
        return source in self._references

    def __iter__(self) -> Iterator[Source]:
        return iter(self._references)

    def __len__(self) -> int:
        return len(self._references)

    def holds(self, source: Source, array: Array) -> bool:
        """Return whether this very array is the weight's value."""
        return source in self and self._references[source]() is array


class ListedWeights(Sequence[Array]):
    """Some of `weights` by place, as a back end takes them. Each is read when it is asked for."""

    def __init__(self, weights: Weights, sources: Sequence[Source]) -> None:
        self._weights, self._sources = weights, sources

    def __getitem__(self, place: Any) -> Any:
        return self._weights[self._sources[place]]

    def __len__(self) -> int:
        return len(self._sources)


class NamedWeights(Mapping[str, Array]):
    """`Model.weights`. It unpacks only the weights that are asked for."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self._sources = weights, {source.name: source for source in weights}

    def __getitem__(self, name: str) -> Array:
        # A plain view of mapped memory could be made writable again. A buffer has no bfloat16.
        array = self._weights[self._sources[name]]
        return np.asarray(array.view(f"u{array.itemsize}").data.toreadonly()).view(array.dtype)

    def __contains__(self, name: object) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)

    def __repr__(self) -> str:
        return repr(dict(self))
