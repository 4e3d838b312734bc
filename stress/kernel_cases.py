"""Seeded problems for the CPU's templates, at sizes and with data that invite a stray access."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import graphdsl as dml
from graphdsl.ir.tensor import Array

_CHANNELS = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 24, 33, 70)
_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")


class Case:
    """Declares one problem on a builder. The same seed gives the same problem."""

    def __init__(self, builder: dml.GraphBuilder, seed: int) -> None:
        self._builder, self._dice = builder, random.Random(seed)
        self._rng = np.random.default_rng(seed)
        self._is_symbolic = self._dice.random() < 0.5
        self._ranges: dict[str, tuple[int, int, int]] = {}
        self._inputs: dict[str, tuple[Sequence[int | str], str]] = {}
        kind = KINDS[seed % len(KINDS)]
        for number, result in enumerate(kind(self)):
            builder.output(f"y{number}", result)
        is_profiled = self._ranges and self._dice.random() < 0.6
        self.profiles = [dml.Profile(**self._ranges)] if is_profiled else []

    def feeds(self) -> list[dict[str, Array]]:
        """At the least, the usual and the greatest sizes, and at a few in between."""
        ranges = self._ranges
        sizes = [{name: x[corner] for name, x in ranges.items()} for corner in range(3)]
        sizes += [
            {name: self._dice.randint(x[0], x[2]) for name, x in ranges.items()} for _ in range(4)
        ]
        return [self._feed(each) for each in sizes[: None if ranges else 1]]

    def _feed(self, sizes: dict[Any, int]) -> dict[str, Array]:
        return {
            name: self._data([sizes[x] if isinstance(x, str) else x for x in shape], dtype)
            for name, (shape, dtype) in self._inputs.items()
        }

    def _data(self, shape: Sequence[int], dtype: str) -> Array:
        if dtype not in _INTEGERS:
            return self._rng.standard_normal(shape).astype(dtype)
        limits = np.iinfo(dtype)
        wild = [limits.min, limits.max, limits.min + 1, 2**31, 2**32 + 1, -(2**31), -1, -1, 0, 0]
        values = [x for x in (*wild, *range(-9, 10)) if limits.min <= x <= limits.max]
        return self._rng.choice(np.array(values, dtype), shape)

    def _size(self, name: str, least: int, more: int) -> Any:
        """A number, or in a symbolic case often a symbol."""
        usual = least + self._dice.randint(0, self._dice.choice([min(more, 3), more, more]))
        if not self._is_symbolic or self._dice.random() < 0.3:
            return usual or self._dice.choice([0, 1, 1, 1, 1, 1])
        self._ranges[name] = least, max(usual, 1), least + more
        return name

    def _input(self, shape: Sequence[int | str], dtype: str = "float32") -> dml.Expression:
        name = f"x{len(self._inputs)}"
        self._inputs[name] = shape, dtype
        return self._builder.input(name, shape, dtype)

    def _filter(self, *shape: int) -> dml.Expression:
        if self._dice.random() < 0.15:
            return self._input(shape)
        dtype = self._dice.choice(["float32", "float32", "float16", "bfloat16"])
        name, data = f"w{len(self._builder.weights)}", self._data(shape, "float32")
        return self._builder.weight(name, data, dtype).astype("float32")

    def _pair(self, *choices: int) -> list[int]:
        return self._dice.choices(choices, k=2)

    def _picture(self, channels: int, least: Sequence[int]) -> dml.Expression:
        """In either layout, and read in place or through a prologue."""
        batch = self._size("N", 0, 2)
        height, width = self._size("H", least[0], 20), self._size("W", least[1], 58)
        dtype = self._dice.choice(["float32"] * 5 + ["float16"])
        if self._dice.random() < 0.5:
            x = self._input([batch, channels, height, width], dtype)
        else:
            x = self._input([batch, height, width, channels], dtype).transpose(0, 3, 1, 2)
        x = x.astype("float32")
        mirror = dml.PaddingMode.SYMMETRIC
        prologues: list[Callable[[], dml.Expression]] = [
            lambda: abs(x) - 1,
            lambda: x[:, :, ::-1],
            lambda: x[:, ::-1, :, ::-1],
            lambda: dml.padding(x, mirror, 0, [0, 0, 1, 2], [0, 0, 2, 1]),
            lambda: dml.broadcast_to(x[:, :, :, :1], x.shape),
            lambda: dml.convolution(x, self._filter(channels, channels, 1, 1)),
        ]
        return self._rectified(self._dice.choice(prologues)() if self._dice.random() < 0.45 else x)

    def _rectified(self, x: dml.Expression) -> dml.Expression:
        """`x`, or at times a ReLU of it that gives zeros enough for whole strips to skip."""
        return dml.activation_relu(x - 1) if self._dice.random() < 0.4 else x

    def _finish(self, y: dml.Expression) -> list[dml.Expression]:
        """An epilogue that stores the sums somewhere, and may reduce them too."""
        endings: list[Callable[[], list[dml.Expression]]] = [
            lambda: [y],
            lambda: [y.transpose(0, *range(2, y.ndim), 1)],
            lambda: [y, dml.reduce_l2(y, range(2, y.ndim))],
            lambda: [dml.activation_relu(y)[..., ::2], y[:, ::-1]],
            lambda: [dml.join([y, -y], 1)],
            lambda: [y[..., y.shape[-2] // 2 :, : y.shape[-1] // 2]],
        ]
        return self._dice.choice(endings)()

    def _geometry(self, window: list[int], *, is_dense: bool) -> tuple[dict[str, Any], list[int]]:
        """A window's keywords, and the smallest picture that it fits."""
        strides, dilations = (
            ([1, 1], [1, 1]) if is_dense else (self._pair(1, 1, 2, 3), self._pair(1, 1, 2))
        )
        most = [size - 1 if self._dice.random() < 0.6 else 0 for size in window]
        start, end = ([self._dice.randint(0, x) for x in most] for _ in range(2))
        axes = zip(window, dilations, start, end, strict=True)
        least = [max((size - 1) * gap + 1 - a - b, 1) for size, gap, a, b in axes]
        keywords = {"strides": strides, "dilations": dilations}
        return keywords | {"start_padding": start, "end_padding": end}, least

    def chain(self) -> list[dml.Expression]:
        """Layers that may take turns, since each has only the next for a reader."""
        channels = self._dice.choice(_CHANNELS)
        x = self._picture(channels, [self._dice.choice([1, 12, 40]), 1])
        for _ in range(self._dice.randint(2, 5)):
            window = [self._dice.choice([1, 1, 2, 3, 3, 5])] * 2
            geometry, _ = self._geometry(window, is_dense=self._dice.random() < 0.6)
            spans = [(a - 1) * b for a, b in zip(window, geometry["dilations"], strict=True)]
            geometry["end_padding"] = [
                a - b for a, b in zip(spans, geometry["start_padding"], strict=True)
            ]
            kind = self._dice.choice(["dense", "dense", "depthwise", "pool", "softmax"])
            if kind == "dense":
                filter = self._filter(wider := self._dice.choice(_CHANNELS), channels, *window)
                x, channels = dml.convolution(x, filter, **geometry), wider
            elif kind == "depthwise":
                filter = self._filter(channels, 1, *window)
                x = dml.convolution(x, filter, group_count=channels, **geometry)
            elif kind == "pool":
                padding = {"start_padding": [0, 0], "end_padding": [x - 1 for x in window]}
                x = dml.max_pooling(x, window, strides=geometry["strides"], **padding).values
            else:
                x = dml.activation_soft_max(dml.tanh(x), axis=1)
        return self._finish(x)

    def convolution(self) -> list[dml.Expression]:
        window, groups = self._pair(1, 1, 2, 3, 3, 5), self._dice.choice([1, 1, 1, 2, 3])
        keywords, least = self._geometry(window, is_dense=False)
        depth, channels = self._pair(*_CHANNELS)
        x = self._picture(depth * groups, least)
        filter = self._filter(channels * groups, depth, *window)
        return self._finish(dml.convolution(x, filter, group_count=groups, **keywords))

    def dense_convolution(self) -> list[dml.Expression]:
        """One for which Winograd's method is on offer."""
        window = self._dice.choice([[3, 3], [3, 3], self._pair(3, 4, 5, 7, 9)])
        keywords, least = self._geometry(window, is_dense=True)
        depth, channels = self._pair(*_CHANNELS)
        x = self._picture(depth, least)
        return self._finish(dml.convolution(x, self._filter(channels, depth, *window), **keywords))

    def transposed_convolution(self) -> list[dml.Expression]:
        window = self._pair(1, 2, 3, 4, 6)
        keywords, _ = self._geometry(window, is_dense=False)
        depth, channels = self._pair(*_CHANNELS)
        x, filter = self._picture(depth, window), self._filter(depth, channels, *window)
        backward = dml.ConvolutionDirection.BACKWARD
        return self._finish(dml.convolution(x, filter, direction=backward, **keywords))

    def product(self) -> list[dml.Expression]:
        """Some are deep enough for K to be cut, and some have siblings."""
        depth = self._size("K", 0, 70) if self._dice.random() < 0.7 else self._deep()
        rows, columns = self._size("M", 0, 40), self._size("C", 0, 70)
        batch = self._size("N", 1, 2)
        if self._dice.random() < 0.6:
            left = self._input([batch, rows, depth])
        else:
            left = self._input([batch, depth, rows]).transpose(0, 2, 1)
        left = self._rectified(left)
        if isinstance(depth, int) and isinstance(columns, int):
            if self._dice.random() < 0.4:
                widths = (16 * self._dice.randint(1, 5) for _ in range(3))
                return [y for x in widths for y in self._finish(left @ self._filter(depth, x))]
            return self._finish(left @ self._filter(depth, columns))
        return self._finish(left @ self._input([depth, columns]))

    def _deep(self) -> int:
        return self._dice.choice([4096, 11_003, 12_288, 20_001])

    def integer_convolution(self) -> list[dml.Expression]:
        """Of bytes of either sign, with a zero point that is an input and some that are not."""
        dice, window = self._dice, self._pair(1, 1, 2, 3, 3, 5)
        keywords, least = self._geometry(window, is_dense=dice.random() < 0.4)
        (depth, channels), groups = self._pair(*_CHANNELS), dice.choice([1, 1, 1, 2, 3])
        input_type, filter_type = dice.choices(_INTEGERS[:2], k=2)
        sizes = self._size("N", 0, 2), self._size("H", least[0], 20), self._size("W", least[1], 58)
        x = self._input([*sizes, depth * groups], input_type).transpose(0, 3, 1, 2)
        filter = self._data([channels * groups, depth, *window], filter_type)
        zeros = dice.choice([None, self._data([channels * groups], filter_type)])
        zero = dice.choice([None, self._input([1], input_type)])
        y = dml.convolution_integer(x, zero, filter, zeros, group_count=groups, **keywords)
        return [dice.choice([y, y[:, ::-1, :, ::2]]), dml.reduce_sum(y, [2, 3])]

    def typed_product(self) -> list[dml.Expression]:
        """Of any integers or of float64, with a right side that is a constant or an input."""
        dice, dtype = self._dice, self._dice.choice([*_INTEGERS, *_INTEGERS[:2], "float64"])
        depth = self._size("K", 0, 70) if dice.random() < 0.8 else self._deep()
        rows, columns = self._size("M", 0, dice.choice([4, 40])), self._size("C", 0, 300)
        left = self._input([rows, depth], dtype)
        is_known = isinstance(depth, int) and isinstance(columns, int)
        right = (
            self._data([depth, columns], dtype)
            if is_known
            else self._input([depth, columns], dtype)
        )
        if np.dtype(dtype).itemsize > 1 or dice.random() < 0.3:
            return [left @ right]
        return [
            dml.matmul_integer(left, self._input([rows], dtype), right, self._input([1], dtype))
        ]

    def sliding_window(self) -> list[dml.Expression]:
        window, channels = self._pair(1, 2, 3, 3, 5), self._dice.choice(_CHANNELS)
        keywords, least = self._geometry(window, is_dense=self._dice.random() < 0.4)
        x = self._picture(channels, least)
        filter = self._filter(channels, 1, *window)
        y = dml.convolution(x, filter, group_count=channels, **keywords)
        del keywords["dilations"]
        pooled = self._dice.choice(
            [
                dml.max_pooling(x, window, **keywords).values,
                dml.average_pooling(x, window_sizes=window, **keywords),
            ]
        )
        return [*self._finish(y), dml.convolution(pooled, self._filter(3, channels, 1, 1))]

    def rows(self) -> list[dml.Expression]:
        """Softmax and normalisation, of rows that are read in place or through a prologue."""
        length = self._size("C", 1, self._dice.choice([40, 300]))
        x = self._input([self._size("R", 0, 5), length], self._dice.choice(["float32", "float16"]))
        x = x.astype("float32")
        prologues: list[Callable[[], dml.Expression]] = [
            lambda: x,
            lambda: x * 3 + self._input([length]),
            lambda: x[:, ::-1],
            lambda: dml.join([x, abs(x)], 1),
            lambda: dml.take(x, self._input([length], "int32"), 1, "clamp"),
        ]
        y = self._dice.choice(prologues)()
        shares = dml.activation_soft_max(y)
        return [self._dice.choice([shares, shares[:, 1:], shares * y]), dml.layer_normalization(-y)]

    def hostile_indices(self) -> list[dml.Expression]:
        rows, columns, count = self._size("R", 1, 9), self._size("C", 1, 20), self._size("I", 0, 19)
        x, dtype = self._input([rows, columns]), self._dice.choice(_INTEGERS)
        places, pairs = self._input([count, columns], dtype), self._input([count, 2], dtype)
        updates, table = self._input([count, columns]), self._filter(5, 17)
        uses: list[Callable[[], dml.Expression]] = [
            lambda: dml.take(x, places, self._dice.randint(0, 1), "clamp"),
            lambda: dml.take(table, pairs, 0, "clamp") @ self._filter(17, 9),
            lambda: dml.gather_elements(x, places, 0, "clamp"),
            lambda: dml.gather_nd(x, pairs, out_of_range="clamp"),
            lambda: dml.scatter_elements(
                x, places, updates, 0, self._dice.choice(["none", "add"]), "ignore"
            ),
            lambda: dml.scatter_nd(x, pairs, updates[:, 0], out_of_range="ignore"),
            lambda: dml.grid_sample(x[None, None], pairs[None, None].astype("float32") * 1e30),
        ]
        return [use() for use in self._dice.sample(uses, 3)]

    def attention(self) -> list[dml.Expression]:
        """With grouped heads, either layout of the keys, and any kind of mask."""
        dice, batch = self._dice, self._size("N", 0, 2)
        length, keys = self._size("L", 0, dice.choice([3, 70, 220])), self._size("S", 0, 600)
        heads, (depth, width) = dice.randint(1, 2), self._pair(*_CHANNELS)
        q = self._input([batch, heads * dice.randint(1, 3), length, depth])
        if dice.random() < 0.3:
            k = self._input([batch, heads, depth, keys]).swapaxes(2, 3)
        else:
            k = self._input([batch, heads, keys, depth], dice.choice(["float32", "float16"]))
        v = self._input([batch, keys, heads, width]).swapaxes(1, 2)
        masks: list[Callable[[], dml.Expression | None]] = [
            lambda: None,
            lambda: self._input([batch, 1, 1, keys]) > -1,
            lambda: self._input([length, keys]),
            lambda: self._input([keys, length], "int8").T != 0,
            lambda: dml.upper_triangle(self._input([length, keys]) > -2, 20),
        ]
        return self._finish(
            dml.attention(q, k, v, dice.choice(masks)(), causal=dice.random() < 0.5)
        )

    def integer_division(self) -> list[dml.Expression]:
        """By zero, and of the least integer by -1, on both of which x86 traps."""
        shape, dtype = [self._size("R", 3, 9), self._size("C", 1, 20)], self._dice.choice(_INTEGERS)
        a, b = self._input(shape, dtype), self._input(shape, dtype)
        return [dml.divide(a, b), a // b, a % b, dml.modulus_floor(a, b), a // 0, a << b, a >> b]


KINDS: list[Callable[[Case], list[dml.Expression]]] = [
    Case.convolution,
    Case.dense_convolution,
    Case.product,
    Case.sliding_window,
    Case.hostile_indices,
    Case.transposed_convolution,
    Case.integer_division,
    Case.dense_convolution,
    Case.convolution,
    Case.chain,
    Case.rows,
    Case.attention,
    Case.integer_convolution,
    Case.typed_product,
]
