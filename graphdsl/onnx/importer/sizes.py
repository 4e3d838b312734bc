"""Turns the elements of a tensor into sizes: numbers and formulas, or else sizes from data."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from graphdsl.errors import ArgumentError
from graphdsl.ir.index import Index, Symbol, Symbolic, maximum
from graphdsl.ir.tensor import INT64, Array, is_float
from graphdsl.onnx.importer.folding import ConstantFolder
from graphdsl.onnx.importer.symbolic import Unknown
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression

Integer: TypeAlias = Index | Expression
"""A number, a formula of sizes, or else an int64 with no axes, which a run works out."""


class SizeFinder:
    """Gives one symbol to each value that decides a size, however often that value is used."""

    def __init__(self, folder: ConstantFolder) -> None:
        self._folder = folder
        self._symbols: dict[tuple[Unknown, bool], Symbol] = {}

    def integers(self, vector: Expression, what: str) -> list[Integer]:
        """Return the elements of a tensor of known shape, each in the plainest form that it has."""
        array = self._folder.elements(vector, what)
        if array.dtype != object:
            return as_integers(array, what)
        if vector.dtype != INT64 and not all(isinstance(x, int | Symbolic) for x in array.flat):
            return self.integers(vector.astype(INT64), what)
        return [
            (vector[at] if at else vector) if isinstance(x, Unknown) else x + 0
            for at, x in np.ndenumerate(array)
        ]

    def size(self, value: Integer, *, clamped: bool = False) -> Index:
        """Return an integer as a size. A negative one is 0 if `clamped`, and else an error."""
        if not isinstance(value, Expression):
            return maximum(value, 0) if clamped else value
        if not isinstance(found := self._folder.elements(value, "a size").item(), Unknown):
            return self.size(found, clamped=clamped)
        if symbol := self._symbols.get((found, False)) or self._symbols.get((found, clamped)):
            return symbol
        self._symbols[found, clamped] = dml.size_from(dml.maximum(value, 0) if clamped else value)
        return self._symbols[found, clamped]

    def signed(self, value: Integer) -> Index:
        """Return an integer of either sign as a formula: the difference of two sizes."""
        if not isinstance(value, Expression):
            return value
        return self.size(value, clamped=True) - self.size(-value, clamped=True)

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Forget the block's symbols afterwards, as it is a branch or a body that may not run."""
        before = dict(self._symbols)
        try:
            yield
        finally:
            self._symbols = before


def as_integers(array: Array, what: str) -> list[Integer]:
    if is_float(array.dtype) and not np.isfinite(array).all():
        raise ArgumentError(f"{what} must be integers, not {array.tolist()}")
    return [int(x) for x in array.flat]
