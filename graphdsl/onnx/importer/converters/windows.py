"""Converters for operators that slide a window: convolutions and pools."""

from collections.abc import Sequence
from typing import Any

from graphdsl.errors import ShapeError
from graphdsl.graph.arguments import as_choice, as_integer, per_axis
from graphdsl.ir.index import Index, maximum, product
from graphdsl.ir.shapes import describe
from graphdsl.onnx.importer.node import Node
from graphdsl.onnx.importer.registry import converter
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression
from graphdsl.ops.core.sliding import WindowAxis


@converter("Conv")
def convolution(node: Node) -> Expression:
    x, filter = node.input(0), node.input(1)
    options = window_options(node, x.shape[2:], filter.shape[2:])
    return dml.convolution(x, filter, node.optional(2), group_count=node["group"], **options)


@converter("ConvTranspose")
def transposed_convolution(node: Node) -> Expression:
    x, filter = node.input(0), node.input(1)
    axes = _window_axes(node, x.shape[2:], filter.shape[2:])
    extra = per_axis(node["output_padding"], "output_padding", len(axes), 0)
    start, end = [axis.before for axis in axes], [axis.after for axis in axes]
    wanted, filled = node["output_shape"], []
    if not wanted and _auto_pad(node).startswith("SAME"):
        wanted = [axis.size * axis.stride for axis in axes]
    if wanted:
        if len(wanted) < len(axes):
            raise ShapeError(f"output_shape {wanted} needs {len(axes)} sizes")
        spare = [
            (axis.size - 1) * axis.stride + axis.span + more - size
            for axis, more, size in zip(axes, extra, wanted[-len(axes) :], strict=True)
        ]
        filled = [size + axis.stride - 1 for size, axis in zip(spare, axes, strict=True)]
        start, end = _halves([maximum(size, 0) for size in spare], _auto_pad(node))
        wanted = [x.shape[0], filter.shape[1] * node["group"], *wanted[-len(axes) :]]
    result = dml.convolution(
        x,
        filter,
        node.optional(2),
        direction=dml.ConvolutionDirection.BACKWARD,
        strides=[axis.stride for axis in axes],
        dilations=[axis.dilation for axis in axes],
        start_padding=start,
        end_padding=end,
        output_padding=extra,
        group_count=node["group"],
        output_sizes=wanted,
    )
    message = "the input is too small for the output_shape, which ties the file to one size"
    node.require(result, message, filled)
    return result


@converter("DeformConv")
def deformable_convolution(node: Node) -> Expression:
    """Sample the input under every tap, and then mix the samples with a pointwise convolution."""
    x, filter, mask = node.input(0), node.input(1), node.optional("mask")
    axes = _window_axes(node, x.shape[2:], filter.shape[2:])
    (images, channels), window = x.shape[:2], filter.shape[2:]
    groups, taps = as_integer(node["offset_group"], "offset_group", 1), product(window)
    rank, steps = len(axes), [axis.steps for axis in axes]
    offsets = node.input("offset").reshape(images * groups, taps, rank, *steps)

    def counting(size: Index, place: int, stride: int) -> Expression:
        shape = [size if other == place else 1 for other in range(2 * rank)]
        return dml.fill_value_sequence(node.builder, shape, "float32", 0, stride)

    def coordinate(place: int, axis: WindowAxis) -> Expression:
        moved = offsets[:, :, place].reshape(images * groups, *window, *steps)
        tap = counting(axis.window, place, axis.dilation)
        pixel = tap + counting(axis.steps, rank + place, axis.stride) - axis.before + moved
        return pixel.reshape(images * groups, taps * steps[0], *steps[1:], 1)

    grid = dml.join([coordinate(*each) for each in enumerate(axes)][::-1], -1)
    pictures = x.reshape(images * groups, channels // groups, *x.shape[2:])
    samples = dml.grid_sample(pictures, grid, in_pixels=True)
    samples = samples.reshape(images, groups, channels // groups, taps, *steps)
    if mask is not None:
        samples = samples * mask.reshape(images, groups, 1, taps, *steps)
    return dml.convolution(
        samples.reshape(images, channels * taps, *steps),
        filter.reshape(filter.shape[0], filter.shape[1] * taps, *[1] * rank),
        node.optional("B"),
        group_count=node["group"],
    )


@converter("MaxPool")
def max_pool(node: Node) -> tuple[Expression, Expression | None]:
    x = node.input(0)
    values, indices = dml.max_pooling(x, output_indices=node.wants(1), **_pool_options(node))
    if indices is None:
        return values, None
    indices = indices.astype("int64")
    return values, _column_major(indices, x.shape[2:]) if node["storage_order"] else indices


@converter("AveragePool")
def average_pool(node: Node) -> Expression:
    """What `ceil_mode` reaches past the padding never counts, as in PyTorch and ONNX Runtime.

    ONNX's own reference counts it with `count_include_pad`. For a dilated window, which PyTorch
    does not have, nothing says which of the two a model's author meant.
    """
    x, counted, options = node.input(0), bool(node["count_include_pad"]), _pool_options(node)
    result = dml.average_pooling(x, include_padding=counted, **options)
    if counted and options["ceil_mode"]:
        axes = zip(
            _window_axes(node, x.shape[2:], node["kernel_shape"]), result.shape[2:], strict=True
        )
        if any(axis.dilation > 1 and steps != axis.steps for axis, steps in axes):
            node.refuse("engines disagree on count_include_pad for a dilated window that overhangs")
    return result


def average_of_whole_windows(node: Node) -> Expression:
    """An average pool that divides by the window's size, even where `ceil_mode` overhangs."""
    x, options = node.input(0), _pool_options(node)
    axes = _window_axes(node, x.shape[2:], node["kernel_shape"])
    options["end_padding"] = [
        maximum((steps - 1) * axis.stride + axis.span - axis.size - axis.before, 0)
        for axis, steps in zip(axes, average_pool(node).shape[2:], strict=True)
    ]
    return dml.average_pooling(x, include_padding=True, **options | {"ceil_mode": False})


@converter("LpPool")
def lp_pool(node: Node) -> Expression:
    return dml.lp_pooling(node.input(0), p=node["p"], **_pool_options(node))


@converter("GlobalMaxPool")
def global_max_pool(node: Node) -> Expression:
    x = node.input(0)
    values: Expression = dml.max_pooling(x, x.shape[2:]).values
    return values


@converter("GlobalAveragePool")
def global_average_pool(node: Node) -> Expression:
    x = node.input(0)
    return dml.average_pooling(x, [], x.shape[2:])


@converter("GlobalLpPool")
def global_lp_pool(node: Node) -> Expression:
    x = node.input(0)
    return dml.lp_pooling(x, x.shape[2:], p=node["p"])


@converter("Col2Im")
def columns_to_image(node: Node) -> Expression:
    picture, window = node.sizes("image_shape"), node.sizes("block_shape")
    return dml.fold(node.input(0), picture, window, **window_options(node, picture, window))


def window_options(node: Node, picture: Sequence[Index], window: Sequence[Index]) -> dict[str, Any]:
    """Return a node's strides, dilations and padding, as keywords for an operator."""
    axes = _window_axes(node, picture, window)
    start, end = [axis.before for axis in axes], [axis.after for axis in axes]
    if _auto_pad(node).startswith("SAME"):
        needed = [maximum(axis.span - 1 - (axis.size - 1) % axis.stride, 0) for axis in axes]
        start, end = _halves(needed, _auto_pad(node))
    return {
        "strides": [axis.stride for axis in axes],
        "dilations": [axis.dilation for axis in axes],
        "start_padding": start,
        "end_padding": end,
    }


def _pool_options(node: Node) -> dict[str, Any]:
    window = node.get("kernel_shape", [])
    options = window_options(node, node.input(0).shape[2:], window)
    # ONNX's formulas for automatic padding give the same size in either mode.
    ceil_mode = bool(node["ceil_mode"]) and _auto_pad(node) == "NOTSET"
    return {"window_sizes": window, "ceil_mode": ceil_mode, **options}


def _window_axes(node: Node, picture: Sequence[Index], window: Sequence[Index]) -> list[WindowAxis]:
    """Describe each spatial axis, with the node's explicit padding and not its `auto_pad`."""
    rank = len(picture)
    if len(window) != rank or not rank:
        raise ShapeError(
            f"the window {describe(window)} needs a size for each axis of {describe(picture)}"
        )
    pads = per_axis(None if _auto_pad(node) == "VALID" else node["pads"], "pads", 2 * rank, 0)
    strides, dilations = (per_axis(node[name], name, rank, 1) for name in ("strides", "dilations"))
    columns = (picture, window, strides, dilations, pads[:rank], pads[rank:])
    return [WindowAxis(*row) for row in zip(*columns, strict=True)]


def _auto_pad(node: Node) -> str:
    choices = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    return as_choice(node["auto_pad"] or "NOTSET", choices, "auto_pad")


def _halves(totals: Sequence[Index], auto_pad: str) -> tuple[list[Index], list[Index]]:
    """Split each axis's padding into start and end. `auto_pad` says which gets an odd element."""
    smaller, larger = [size // 2 for size in totals], [(size + 1) // 2 for size in totals]
    return (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)


def _column_major(offsets: Expression, picture: Sequence[Index]) -> Expression:
    """Convert row-major offsets to those with each picture's axes in the opposite order."""
    result = offsets - offsets % product(picture)
    for axis, size in enumerate(picture):
        index = dml.divide(offsets, product(picture[axis + 1 :])) % size
        result = result + index * product(picture[:axis])
    return result
