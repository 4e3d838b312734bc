"""Convolutions and matrix products."""

import math
from collections.abc import Sequence
from typing import Any

from graphdsl.graph.enums import ConvolutionDirection, ConvolutionMode, MatrixTransform
from graphdsl.ir.index import Index, maximum, never_negative
from graphdsl.ir.shapes import symbols_in
from graphdsl.ir.tensor import BOOL, INT64, computed_as
from graphdsl.onnx.exporter.graph import Inexpressible, Value
from graphdsl.onnx.exporter.registry import Result, writer
from graphdsl.onnx.exporter.writers.normalization import is_vector, per_channel, vector


def geometry(
    count: int, strides: Any, dilations: Any, start_padding: Any, end_padding: Any
) -> dict[str, list[int]]:
    """Return ONNX's `strides`, `dilations` and `pads` for a window over `count` axes."""
    pads = [*(start_padding or [0] * count), *(end_padding or [0] * count)]
    if not all(isinstance(x, int) for x in pads):
        raise Inexpressible("ONNX's windows need padding of a known size")
    ones = [1] * count
    return {"strides": list(strides or ones), "dilations": list(dilations or ones), "pads": pads}


@writer
def convolution(
    result: Result,
    input: Value,
    filter: Value,
    bias: Value | None,
    mode: ConvolutionMode,
    direction: ConvolutionDirection,
    strides: Sequence[int],
    dilations: Sequence[int],
    start_padding: Sequence[int],
    end_padding: Sequence[int],
    output_padding: Sequence[int],
    group_count: int,
    output_sizes: Any,
) -> Value:
    count, window = input.rank - 2, filter.shape[2:]
    start, end = start_padding or [0] * count, end_padding or [0] * count
    if direction is ConvolutionDirection.FORWARD and symbols_in([*start, *end]):
        # Conv's own padding is an attribute, which cannot follow the sizes.
        input = input.apply("Pad", result.graph.sizes([0, 0, *start, 0, 0, *end]))
        start = end = ()
    slide = geometry(count, strides, dilations, start, end)
    filter = filter.astype(result.dtype)
    if mode is ConvolutionMode.CONVOLUTION:
        rows = [-1] * count, [-(2**63)] * count, range(2, input.rank), [-1] * count
        filter = filter.apply("Slice", *map(result.graph.sizes, rows))
    own_bias = vector(bias, result) if bias and is_vector(bias, result) else None
    if direction is ConvolutionDirection.FORWARD:
        sums = input.apply("Conv", filter, own_bias, group=group_count, **slide)
    elif (extra := _output_padding(result, input, window, slide)) is not None:
        sums = input.apply(
            "ConvTranspose", filter, own_bias, group=group_count, output_padding=extra, **slide
        )
    else:
        sums, own_bias = _extended(result, input, filter, window, group_count, slide), None
    return sums + per_channel(bias, result) if bias and not own_bias else sums


def _beyond(
    result: Result, input: Value, window: Sequence[Index], slide: dict[str, list[int]]
) -> list[Index]:
    """Return how far a transposed convolution's result extends past its last product, by axis."""
    axes = zip(input.shape[2:], window, slide["strides"], slide["dilations"], strict=True)
    full = [(size - 1) * stride + (taps - 1) * gap + 1 for size, taps, stride, gap in axes]
    ends = zip(slide["pads"], result.shape[2:], full, strict=False)
    return [before + size - limit for before, size, limit in ends]


def _output_padding(
    result: Result, input: Value, window: Sequence[Index], slide: dict[str, list[int]]
) -> list[Index] | None:
    """Return ONNX's `output_padding`, or None unless it is known and less than the stride."""
    after = slide["pads"][len(window) :]
    extra = [a + b for a, b in zip(_beyond(result, input, window, slide), after, strict=True)]
    limits = zip(extra, slide["strides"], strict=True)
    return extra if all(isinstance(x, int) and x < stride for x, stride in limits) else None


def _extended(
    result: Result,
    input: Value,
    filter: Value,
    window: Sequence[Index],
    groups: int,
    slide: dict[str, list[int]],
) -> Value:
    """Write a transposed convolution without padding, and then pad and crop it to size."""
    graph, count = result.graph, len(window)
    whole = input.apply("ConvTranspose", filter, group=groups, **slide | {"pads": [0, 0] * count})
    zeros = [maximum(x, 0) for x in _beyond(result, input, window, slide)]
    whole = whole.apply("Pad", graph.sizes([*[0] * (count + 4), *zeros]))
    starts = slide["pads"][:count]
    ends = [start + size for start, size in zip(starts, result.shape[2:], strict=True)]
    axes = graph.sizes(range(2, 2 + count))
    return whole.apply("Slice", graph.sizes(starts), graph.sizes(ends), axes)


@writer
def matmul(result: Result, a: Value, b: Value) -> Value:
    return a.astype(result.dtype).apply("MatMul", b.astype(result.dtype))


@writer
def gemm(
    result: Result,
    a: Value,
    b: Value,
    c: Value | None,
    trans_a: MatrixTransform,
    trans_b: MatrixTransform,
    alpha: float,
    beta: float,
) -> Value:
    a, b, c = a.astype(result.dtype), b.astype(result.dtype), c and c.astype(result.dtype)
    flip_a, flip_b = (int(x is MatrixTransform.TRANSPOSE) for x in (trans_a, trans_b))
    if a.rank == b.rank == 2:
        scales = {"alpha": float(alpha), "beta": float(beta)}
        return a.apply("Gemm", b, c, transA=flip_a, transB=flip_b, **scales)
    sums = (_transposed(a) if flip_a else a).apply("MatMul", _transposed(b) if flip_b else b)
    sums = sums if alpha == 1 else sums * alpha
    return sums + (c if beta == 1 else c * beta) if c else sums


def _transposed(matrix: Value) -> Value:
    *batch, rows, columns = range(matrix.rank)
    return matrix.apply("Transpose", perm=[*batch, columns, rows])


@writer
def einsum(result: Result, equation: str, operands: list[Value]) -> Value:
    factors = (x.astype(result.dtype) for x in operands)
    text = equation.replace(" ", "")
    if "->" not in text:  # ONNX Runtime cannot work out the result's labels if one is a capital.
        kept = sorted(x for x in text if x.isalpha() and text.count(x) == 1)
        text += "->" + "..." * ("..." in text) + "".join(kept)
    return result.graph.emit("Einsum", *factors, equation=text)


@writer
def attention(
    result: Result,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    scale: float | None,
    causal: bool,
) -> Value:
    """Write the formula, since ONNX's Attention is recent and does not broadcast."""
    graph, dtype = result.graph, computed_as(result.dtype)
    query, key, value = (x.astype(dtype) for x in (query, key, value))
    scores = query.apply("MatMul", _transposed(_for_each_head(key, query)))
    if scale is None:
        scores = scores / graph.number(query.shape[-1], dtype).apply("Sqrt")
    else:
        scores = scores * scale
    hidden = graph.number(-math.inf, dtype) if mask or causal else None
    if mask:
        scores = mask.apply("Where", scores, hidden) if mask.dtype == BOOL else scores + mask
    cached = key.shape[-2] - query.shape[-2]
    if causal:
        seen = graph.number(True, BOOL).expand([query.shape[-2], key.shape[-2]])
        seen = seen.apply("Trilu", graph.number(cached, INT64), upper=0)
        scores = seen.apply("Where", scores, hidden)
    shares = scores.apply("Softmax")
    if mask or (causal and not never_negative(cached)):
        is_fully_masked = scores.apply("ReduceMax", graph.sizes([-1])).apply("Equal", hidden)
        shares = is_fully_masked.apply("Where", graph.number(0, dtype), shares)
    return shares.apply("MatMul", _for_each_head(value, query))


def _for_each_head(shared: Value, query: Value) -> Value:
    """Repeat each head of the keys or values for the query heads that it serves."""
    if min(shared.rank, query.rank) < 3:
        return shared
    (*batch, few, length, width), heads = shared.shape, query.shape[-3]
    if few in (0, 1, heads) or heads in (0, 1):
        return shared
    groups = shared.reshape([*batch, few, 1, length, width]).expand([heads // few, 1, 1])
    return groups.reshape([*batch, heads, length, width])
