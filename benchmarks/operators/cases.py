"""The operators that are timed. Each is written once, in names that both libraries have."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import graphdsl as dml
import graphdsl.functional as F
from benchmarks.cpu.peers import import_peer

FLOATS = "float32", "float16", "bfloat16", "float64"
INTEGERS = "int32", "int64", "int8", "uint8"
WIDE = "float32", "float64"
NUMBERS = *FLOATS, *INTEGERS
SOME = "float32", "float16", "float64", "int64", "uint8"
"""Enough for an operator that only moves elements, or for the second of a kind."""
LONG = "R"
"""The axis that is ten times as long in the larger job."""
SIZES = {"C": 1000, "H": 56, "W": 56}
"""The other named axes. Each named axis is symbolic in the symbolic job."""
TARGET, HIGHER_TARGET = 0.5, 0.8
"""The least ratio of our speed to PyTorch's. A few common operators are held to the higher."""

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
    target: float = TARGET
    bytes_against: str | None = None
    """The type that PyTorch is timed in for bytes, if it has no fast kernel for those."""


class Library:
    """NumPy's and `torch.nn.functional`'s names, from the first of some modules to have each."""

    def __init__(self, *modules: Any, **others: Callable[..., Any]) -> None:
        self._modules = modules
        vars(self).update(others)

    def __getattr__(self, name: str) -> Any:
        return next(getattr(x, name) for x in self._modules if hasattr(x, name))


def ours() -> Library:
    def lstm(x: Any, w: Any, r: Any) -> Any:
        return dml.lstm(x, w[None], r[None]).sequence[:, 0]

    return Library(
        F,
        np,
        lstm=lstm,
        quantize=lambda x: dml.quantize_linear(x, np.float32(1 / 32), np.uint8(128)),
        scatter=lambda x, places, y, how: dml.scatter_elements(x, places, y, -1, how),
        add_rows=lambda x, places, y: dml.scatter_nd(x, places[:, None], y, "add"),
        logsumexp=lambda x, axis: dml.reduce_log_sum_exp(x, axis),
        top_k=lambda x, k: dml.top_k(x, -1, k).values,
    )


def theirs() -> Library:
    torch = import_peer("torch")

    def lstm(x: Any, w: Any, r: Any) -> Any:
        weights = [y.unflatten(0, (4, -1))[[0, 2, 3, 1]].flatten(0, 1) for y in (w, r)]
        start = [x.new_zeros(1, x.shape[1], r.shape[1])] * 2
        return torch.lstm(x, start, weights, False, 1, 0.0, False, False, False)[0]

    def scatter(x: Any, places: Any, y: Any, how: str) -> Any:
        if how == "max":
            return torch.scatter_reduce(x, -1, places, y, "amax")
        return (torch.scatter_add if how == "add" else torch.scatter)(x, -1, places, y)

    return Library(
        torch.nn.functional,
        torch,
        add_rows=lambda x, places, y: torch.index_add(x, 0, places, y),
        argsort=lambda x, stable: torch.argsort(x, stable=stable),
        astype=lambda x, name: x.to(getattr(torch, name)),
        flip=lambda x, axis: torch.flip(x, [axis]),
        lstm=lstm,
        quantize=lambda x: (x * 32).round_().add_(128).clamp_(0, 255).to(torch.uint8),
        scatter=scatter,
        sort=lambda x, axis=-1: torch.sort(x, dim=axis, stable=True).values,
        take_along_axis=torch.take_along_dim,
        top_k=lambda x, k: torch.topk(x, k).values,
        transpose=torch.permute,
        var=lambda x, axis: torch.var(x, axis, correction=0),
    )


def _matrices(function: Callable[..., Any], types: Sequence[str], count: int = 1) -> Case:
    return Case(function, [(LONG, "C")] * count, types)


def _vector(function: Callable[..., Any], types: Sequence[str]) -> Case:
    return Case(function, [(LONG,)], types, 10**6)


def _pictures(function: Callable[..., Any], *others: Shape) -> Case:
    return Case(function, [(LONG, 32, "H", "W"), *others], FLOATS, 10)


def _common(case: Case) -> Case:
    return replace(case, target=HIGHER_TARGET)


CASES = {
    "add": _matrices(lambda _, x, y: x + y, NUMBERS, 2),
    "add a column": Case(lambda _, x, y: x + y, [(LONG, "C"), (LONG, 1)], SOME),
    "add to short rows": Case(lambda _, x, y: x + y, [(LONG, 3), (3,)], SOME, 333_333),
    "compare": _matrices(lambda _, x, y: x < y, NUMBERS, 2),
    "divide": _matrices(lambda _, x, y: x / (abs(y) + 1), FLOATS, 2),
    "floor divide": _matrices(lambda _, x, y: x // (y | 1), INTEGERS, 2),
    "remainder": _matrices(lambda _, x: x % 7, NUMBERS),
    "shift": _matrices(lambda _, x: x >> 3, INTEGERS),
    "where": _matrices(lambda m, x, y: m.where(x > y, x, y), NUMBERS, 2),
    "cast to int32": _matrices(lambda m, x: m.astype(x, "int32"), FLOATS),
    "cast to float32": _matrices(lambda m, x: m.astype(x, "float32"), NUMBERS[1:]),
    "cast to int64": _matrices(lambda m, x: m.astype(x, "int64"), FLOATS),
    "quantize": _matrices(lambda m, x: m.quantize(x), ["float32"]),
    "round": _matrices(lambda m, x: m.round(x), FLOATS),
    "sqrt": _matrices(lambda m, x: m.sqrt(abs(x)), FLOATS),
    "exp": _matrices(lambda m, x: m.exp(x), FLOATS),
    "log": _matrices(lambda m, x: m.log(abs(x) + 1), FLOATS),
    "power": _matrices(lambda _, x, y: (abs(x) + 1) ** y, FLOATS, 2),
    "sin": _matrices(lambda m, x: m.sin(x), FLOATS),
    "tan": _matrices(lambda m, x: m.tan(x / 8), FLOATS),
    "arcsin": _matrices(lambda m, x: m.arcsin(x / 8), FLOATS),
    "arctan": _matrices(lambda m, x: m.arctan(x), FLOATS),
    "arctan2": _common(_matrices(lambda m, x, y: m.arctan2(x, y), FLOATS, 2)),
    "sinh": _matrices(lambda m, x: m.sinh(x), FLOATS),
    "arcsinh": _matrices(lambda m, x: m.arcsinh(x), FLOATS),
    "tanh": _matrices(lambda m, x: m.tanh(x), FLOATS),
    "gelu": _matrices(lambda m, x: m.gelu(x), FLOATS),
    "sigmoid": _matrices(lambda m, x: m.sigmoid(x), FLOATS),
    "softplus": _matrices(lambda m, x: m.softplus(x), FLOATS),
    "sum of all": _common(_vector(lambda m, x: m.sum(abs(x) / 1024), FLOATS)),
    "sum of rows": _matrices(lambda m, x: m.sum(x, 1), NUMBERS),
    "sum of columns": _matrices(lambda m, x: m.sum(x, 0), NUMBERS),
    "sum of short rows": Case(lambda m, x: m.sum(x, 1), [(LONG, 3)], SOME, 333_333),
    "sum of few columns": Case(lambda m, x: m.sum(x, 0), [(LONG, 3)], SOME, 333_333),
    "any": _vector(lambda m, x: m.any(x > 0), SOME),
    "largest of all": _vector(lambda m, x: m.amax(x), NUMBERS),
    "argmax of rows": _matrices(lambda m, x: m.argmax(x, 1), NUMBERS),
    "argmax of all": _vector(lambda m, x: m.argmax(x), SOME),
    "logsumexp": _matrices(lambda m, x: m.logsumexp(x, 1), FLOATS),
    "variance": _matrices(lambda m, x: m.var(x, 1), FLOATS),
    "softmax": _matrices(lambda m, x: m.softmax(x, -1), FLOATS),
    "softmax of columns": _matrices(lambda m, x: m.softmax(x, 0), FLOATS),
    "softmax of all": _vector(lambda m, x: m.softmax(x, 0), WIDE),
    "softmax of short rows": Case(lambda m, x: m.softmax(x, 1), [(LONG, 10)], FLOATS, 10**5),
    "layer norm": Case(lambda m, x: m.layer_norm(x, [1000]), [(LONG, 1000)], FLOATS),
    "transpose": _matrices(lambda _, x: x.T, NUMBERS),
    "channels last": replace(_pictures(lambda m, x: m.transpose(x, (0, 2, 3, 1))), types=SOME),
    "every other": _matrices(lambda _, x: x[:, ::2], SOME),
    "tile": _matrices(lambda m, x: m.tile(x, (1, 2)), SOME),
    "flip": _matrices(lambda m, x: m.flip(x, 1), NUMBERS),
    "roll": _matrices(lambda m, x: m.roll(x, 3, 1), NUMBERS),
    "join": _matrices(lambda m, x, y: m.concatenate([x, y], 1), NUMBERS, 2),
    "triangle": _matrices(lambda m, x: m.tril(x), NUMBERS),
    "gather rows": Case(lambda _, x, i: x[i], [("C", "C"), (LONG,)], SOME, indices=1),
    "gather elements": Case(
        lambda m, x, i: m.take_along_axis(x, i, 1), [(LONG, "C")] * 2, SOME, indices=1
    ),
    "one hot": Case(lambda m, i: m.one_hot(i, 1000), [(LONG,)], ["int64"], indices=0),
    "histogram": Case(
        lambda m, *xs: m.scatter(*xs, "add"), [("C",), (LONG,), (LONG,)], SOME, 10**6, 1
    ),
    "scatter in rows": Case(
        lambda m, *xs: m.scatter(*xs, "none"), [(LONG, "C")] * 3, SOME, indices=1
    ),
    "scatter the largest": Case(
        lambda m, *xs: m.scatter(*xs, "max"), [(LONG, "C")] * 3, SOME, indices=1
    ),
    "add rows": Case(
        lambda m, *xs: m.add_rows(*xs), [("C", 64), (LONG,), (LONG, 64)], SOME, 15_625, 1
    ),
    "running sum of rows": _matrices(lambda m, x: m.cumsum(x, 1), SOME),
    "running sum of columns": _matrices(lambda m, x: m.cumsum(x, 0), SOME),
    "running sum": _vector(lambda m, x: m.cumsum(abs(x), 0), ["float32", "float64", "int64"]),
    "running product": _matrices(lambda m, x: m.cumprod(x / 64 + 1, 1), WIDE),
    "search": Case(
        lambda m, x, y: m.searchsorted(m.sort(x), y), [("C",), (LONG,)], ["float32"], 10**6
    ),
    "top 5 of rows": _common(_matrices(lambda m, x: m.top_k(x, 5), NUMBERS)),
    "top 50 of rows": _common(_matrices(lambda m, x: m.top_k(x, 50), ["float32"])),
    "top 1000": _common(_vector(lambda m, x: m.top_k(x, 1000), NUMBERS)),
    "sort rows": _matrices(lambda m, x: m.sort(x), NUMBERS),
    "sort short rows": Case(lambda m, x: m.sort(x), [(LONG, 100)], ["float32", "int64"], 10**4),
    "sort columns": _matrices(lambda m, x: m.sort(x, 0), ["float32"]),
    "argsort": _vector(lambda m, x: m.argsort(x, stable=True), NUMBERS),
    "product": Case(
        lambda _, x, y: x @ y,
        [(LONG, 256), (256, 256)],
        NUMBERS,
        4000,
        target=HIGHER_TARGET,
        bytes_against="float32",
    ),
    "matrix times vector": _common(Case(lambda _, x, y: x @ y, [(LONG, "C"), ("C",)], NUMBERS)),
    "vector times matrix": Case(lambda _, x, y: x @ y, [(LONG,), (LONG, "C")], FLOATS),
    "small products": Case(lambda _, x, y: x @ y, [(LONG, 4, 4)] * 2, FLOATS, 62_500),
    "attention": Case(
        lambda m, *xs: m.scaled_dot_product_attention(*xs), [(LONG, 8, 128, 64)] * 3, FLOATS, 16
    ),
    "lstm": Case(
        lambda m, x, w, r: m.lstm(x, w / 8, r / 8),
        [(LONG, 16, 64), (256, 64), (256, 64)],
        WIDE,
    ),
    "convolution": _pictures(lambda m, x, w: m.conv2d(x, w, padding=1), (32, 32, 3, 3)),
    "depthwise": _pictures(lambda m, x, w: m.conv2d(x, w, padding=1, groups=32), (32, 1, 3, 3)),
    "transposed convolution": _pictures(
        lambda m, x, w: m.conv_transpose2d(x, w, stride=2), (32, 8, 2, 2)
    ),
    "max pool": _pictures(lambda m, x: m.max_pool2d(x, 3, 2, 1)),
    "average pool": _pictures(lambda m, x: m.avg_pool2d(x, 2)),
    "adaptive pool": _pictures(lambda m, x: m.adaptive_avg_pool2d(x, 5)),
    "group norm": _pictures(lambda m, x: m.group_norm(x, 8)),
    "batch norm": _pictures(lambda m, x, y: m.batch_norm(x, y, abs(y), y, y), (32,)),
    "response norm": replace(_pictures(lambda m, x: m.local_response_norm(x, 5)), types=WIDE),
    "reflect": _pictures(lambda m, x: m.pad(x, [2, 2, 2, 2], "reflect")),
    "bilinear": _pictures(lambda m, x: m.interpolate(x, scale_factor=2, mode="bilinear")),
    "nearest": _pictures(lambda m, x: m.interpolate(x, scale_factor=2)),
    "bicubic": _pictures(lambda m, x: m.interpolate(x, size=(40, 40), mode="bicubic")),
    "grid sample": replace(
        _pictures(
            lambda m, x, at: m.grid_sample(x, at / 2, align_corners=True), (LONG, "H", "W", 2)
        ),
        types=WIDE,
    ),
    "pixel shuffle": _pictures(lambda m, x: m.pixel_shuffle(x, 2)),
    "unfold": _pictures(lambda m, x: m.unfold(x, 3, stride=2)),
}
