"""The operators that are timed. Each is written once, in names that both libraries have."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import graphdsl as dml
import graphdsl.functional as F
from benchmarks.cpu.peers import import_peer

FLOATS = "float32", "float16", "bfloat16", "float64"
INTEGERS = "int32", "int64", "int8", "uint8"
NUMBERS = *FLOATS, *INTEGERS
LONG = "R"
"""The axis that is ten times as long in the larger job, and symbolic in the symbolic one."""

Shape = Sequence[int | str]


@dataclass(frozen=True)
class Case:
    function: Callable[..., Any]
    """Takes a `Library`, and a tensor for each shape."""
    shapes: Sequence[Shape]
    types: Sequence[str]
    length: int = 1000
    """The size of the `LONG` axis at which the job has about a million elements."""
    indices: int | None = None
    """The number of the operand that holds positions below 1,000, if one does."""


class Library:
    """NumPy's and `torch.nn.functional`'s names, from the first of some modules to have each."""

    def __init__(self, *modules: Any, **others: Callable[..., Any]) -> None:
        self._modules = modules
        vars(self).update(others)

    def __getattr__(self, name: str) -> Any:
        return next(getattr(x, name) for x in self._modules if hasattr(x, name))


def ours() -> Library:
    return Library(
        F,
        np,
        top_k=lambda x, k: dml.top_k(x, -1, k).values,
        scatter_add=lambda x, places, y: dml.scatter_elements(x, places, y, 0, "add"),
    )


def theirs() -> Library:
    torch = import_peer("torch")
    return Library(
        torch.nn.functional,
        torch,
        astype=lambda x, name: x.to(getattr(torch, name)),
        flip=lambda x, axis: torch.flip(x, [axis]),
        scatter_add=lambda x, places, y: torch.scatter_add(x, 0, places, y),
        sort=lambda x: torch.sort(x, stable=True).values,
        argsort=lambda x, stable: torch.argsort(x, stable=stable),
        take_along_axis=torch.take_along_dim,
        top_k=lambda x, k: torch.topk(x, k).values,
        var=lambda x, axis: torch.var(x, axis, correction=0),
    )


def _matrices(function: Callable[..., Any], types: Sequence[str], count: int = 1) -> Case:
    return Case(function, [(LONG, 1000)] * count, types)


def _vector(function: Callable[..., Any], types: Sequence[str]) -> Case:
    return Case(function, [(LONG,)], types, 10**6)


def _pictures(function: Callable[..., Any], *others: Shape) -> Case:
    return Case(function, [(LONG, 32, 56, 56), *others], FLOATS, 10)


CASES = {
    "add": _matrices(lambda _, x, y: x + y, NUMBERS, 2),
    "divide": _matrices(lambda _, x, y: x / (abs(y) + 1), FLOATS, 2),
    "floor divide": _matrices(lambda _, x, y: x // (y | 1), INTEGERS, 2),
    "remainder": _matrices(lambda _, x: x % 7, NUMBERS),
    "shift": _matrices(lambda _, x: x >> 3, INTEGERS),
    "where": _matrices(lambda m, x, y: m.where(x > y, x, y), NUMBERS, 2),
    "cast to int32": _matrices(lambda m, x: m.astype(x, "int32"), FLOATS),
    "cast to float32": _matrices(lambda m, x: m.astype(x, "float32"), NUMBERS[1:]),
    "round": _matrices(lambda m, x: m.round(x), FLOATS),
    "sqrt": _matrices(lambda m, x: m.sqrt(abs(x)), FLOATS),
    "exp": _matrices(lambda m, x: m.exp(x), FLOATS),
    "log": _matrices(lambda m, x: m.log(abs(x) + 1), FLOATS),
    "power": _matrices(lambda _, x, y: (abs(x) + 1) ** y, FLOATS, 2),
    "sin": _matrices(lambda m, x: m.sin(x), FLOATS),
    "tan": _matrices(lambda m, x: m.tan(x / 8), FLOATS),
    "arcsin": _matrices(lambda m, x: m.arcsin(x / 8), FLOATS),
    "arctan": _matrices(lambda m, x: m.arctan(x), FLOATS),
    "arctan2": _matrices(lambda m, x, y: m.arctan2(x, y), FLOATS, 2),
    "sinh": _matrices(lambda m, x: m.sinh(x), FLOATS),
    "arcsinh": _matrices(lambda m, x: m.arcsinh(x), FLOATS),
    "tanh": _matrices(lambda m, x: m.tanh(x), FLOATS),
    "gelu": _matrices(lambda m, x: m.gelu(x), FLOATS),
    "softplus": _matrices(lambda m, x: m.softplus(x), FLOATS),
    "sum of all": _vector(lambda m, x: m.sum(abs(x) / 1024), FLOATS),
    "sum of rows": _matrices(lambda m, x: m.sum(x, 1), NUMBERS),
    "sum of columns": _matrices(lambda m, x: m.sum(x, 0), NUMBERS),
    "largest of all": _vector(lambda m, x: m.amax(x), NUMBERS),
    "argmax of rows": _matrices(lambda m, x: m.argmax(x, 1), NUMBERS),
    "variance": _matrices(lambda m, x: m.var(x, 1), FLOATS),
    "softmax": _matrices(lambda m, x: m.softmax(x, -1), FLOATS),
    "softmax of columns": _matrices(lambda m, x: m.softmax(x, 0), FLOATS),
    "layer norm": _matrices(lambda m, x: m.layer_norm(x, [1000]), FLOATS),
    "transpose": _matrices(lambda _, x: x.T, NUMBERS),
    "flip": _matrices(lambda m, x: m.flip(x, 1), NUMBERS),
    "roll": _matrices(lambda m, x: m.roll(x, 3, 1), NUMBERS),
    "join": _matrices(lambda m, x, y: m.concatenate([x, y], 1), NUMBERS, 2),
    "triangle": _matrices(lambda m, x: m.tril(x), NUMBERS),
    "gather rows": Case(lambda _, x, i: x[i], [(1000, 1000), (LONG,)], NUMBERS, indices=1),
    "gather elements": Case(
        lambda m, x, i: m.take_along_axis(x, i, 1), [(LONG, 1000)] * 2, NUMBERS, indices=1
    ),
    "scatter": Case(
        lambda m, x, i, y: m.scatter_add(x, i, y),
        [(1000,), (LONG,), (LONG,)],
        ("float32", "int32"),
        10**6,
        1,
    ),
    "running sum of rows": _matrices(lambda m, x: m.cumsum(x, 1), ("float32", "float64", "int64")),
    "running sum": _vector(lambda m, x: m.cumsum(abs(x), 0), ("float32", "float64", "int64")),
    "top 5 of rows": _matrices(lambda m, x: m.top_k(x, 5), NUMBERS),
    "top 1000": _vector(lambda m, x: m.top_k(x, 1000), NUMBERS),
    "sort rows": _matrices(lambda m, x: m.sort(x), NUMBERS),
    "argsort": _vector(lambda m, x: m.argsort(x, stable=True), NUMBERS),
    "product": Case(lambda _, x, y: x @ y, [(LONG, 256), (256, 256)], NUMBERS, 4000),
    "matrix times vector": Case(lambda _, x, y: x @ y, [(LONG, 1000), (1000,)], NUMBERS),
    "vector times matrix": Case(lambda _, x, y: x @ y, [(LONG,), (LONG, 1000)], FLOATS),
    "small products": Case(lambda _, x, y: x @ y, [(LONG, 4, 4)] * 2, FLOATS, 62_500),
    "convolution": _pictures(lambda m, x, w: m.conv2d(x, w, padding=1), (32, 32, 3, 3)),
    "depthwise": _pictures(lambda m, x, w: m.conv2d(x, w, padding=1, groups=32), (32, 1, 3, 3)),
    "transposed convolution": _pictures(
        lambda m, x, w: m.conv_transpose2d(x, w, stride=2), (32, 8, 2, 2)
    ),
    "max pool": _pictures(lambda m, x: m.max_pool2d(x, 3, 2, 1)),
    "average pool": _pictures(lambda m, x: m.avg_pool2d(x, 2)),
    "group norm": _pictures(lambda m, x: m.group_norm(x, 8)),
    "reflect": _pictures(lambda m, x: m.pad(x, [2, 2, 2, 2], "reflect")),
    "bilinear": _pictures(lambda m, x: m.interpolate(x, scale_factor=2, mode="bilinear")),
    "pixel shuffle": _pictures(lambda m, x: m.pixel_shuffle(x, 2)),
    "unfold": _pictures(lambda m, x: m.unfold(x, 3, stride=2)),
}
