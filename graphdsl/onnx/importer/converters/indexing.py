"""Converters for operators that choose, repeat or move elements by their indices."""

from collections.abc import Sequence

from graphdsl.errors import ShapeError
from graphdsl.graph.arguments import as_axes, as_axis, as_choice
from graphdsl.ir.index import Index, total
from graphdsl.onnx.importer.folding import NotKnownError
from graphdsl.onnx.importer.node import Node
from graphdsl.onnx.importer.registry import converter
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression

_PADDING_MODES = {
    "constant": dml.PaddingMode.CONSTANT,
    "edge": dml.PaddingMode.EDGE,
    "reflect": dml.PaddingMode.REFLECTION,
    "wrap": dml.PaddingMode.WRAP,
}
_ORDERS = {"DCR": dml.DepthSpaceOrder.DEPTH_COLUMN_ROW, "CRD": dml.DepthSpaceOrder.COLUMN_ROW_DEPTH}


@converter("Gather")
def gather(node: Node) -> Expression:
    x, indices = node.input(0), node.input(1)
    axis = as_axis(node["axis"], x.ndim)
    if indices.ndim == 0 and node.is_known(1):
        return x[(*[slice(None)] * axis, node.number(1))]  # A plain view, which fuses freely.
    return dml.take(x, indices, axis)


@converter("GatherElements")
def gather_elements(node: Node) -> Expression:
    return dml.gather_elements(node.input(0), node.input(1), node["axis"])


@converter("GatherND")
def gather_nd(node: Node) -> Expression:
    batch = node.get("batch_dims", 0)
    return dml.gather_nd(node.input(0), node.input(1), batch_dimension_count=batch)


@converter("OneHot")
def one_hot(node: Node) -> Expression:
    indices, depth = node.input(0).astype("int64"), node.size("depth")
    axis = as_axis(node["axis"], indices.ndim + 1)
    if node.opset < 11:  # Negative indices did not yet count from the end.
        indices = dml.where(indices < 0, depth, indices)
    stretchable = indices.reshape(*indices.shape[:axis], 1, *indices.shape[axis:])
    return dml.one_hot(stretchable, node.input("values"), depth, axis)


@converter("Pad")
def pad(node: Node) -> Expression:
    x, mode = node.input(0), _PADDING_MODES[as_choice(node["mode"], _PADDING_MODES, "mode")]
    axes = as_axes(node.integers("axes", range(x.ndim)), x.ndim)
    pads = list(map(node.translation.sizes.signed, node.elements("pads", [])))
    if len(pads) != 2 * len(axes):
        raise ShapeError(f"the pads {pads} must have two values for each of {len(axes)} axes")
    sides = [dict(zip(axes, side, strict=True)) for side in (pads[: len(axes)], pads[len(axes) :])]
    start, end = ([side.get(axis, 0) for axis in range(x.ndim)] for side in sides)
    if mode is dml.PaddingMode.CONSTANT:
        return _filled(node, x, start, end)
    return dml.padding(x, mode, 0, start, end)


@converter("Tile")
def tile(node: Node) -> Expression:
    return dml.tile(node.input(0), node.sizes(1))


@converter("DepthToSpace", "SpaceToDepth")
def move_blocks(node: Node) -> Expression:
    move = dml.depth_to_space if node.op_type == "DepthToSpace" else dml.space_to_depth
    order = _ORDERS[as_choice(node.get("mode", "DCR"), _ORDERS, "mode")]
    return move(node.input(0), node["blocksize"], order)


@converter("Trilu")
def triangle(node: Node) -> Expression:
    keep = dml.upper_triangle if node["upper"] else dml.lower_triangle
    x, offset = node.input(0), 0 if node.optional("k") is None else node.element("k")
    if isinstance(offset, Expression):  # An offset past the matrix does what one at its edge does.
        reach = node.as_tensor(total(x.shape[-2:]))
        offset = node.translation.sizes.signed(dml.clip(offset, -reach, reach))
    return keep(x, offset)


@converter("ReverseSequence")
def reverse_sequence(node: Node) -> Expression:
    x = node.input(0)
    batch, time = as_axes([node["batch_axis"], node["time_axis"]], x.ndim)
    lanes = [size if axis == batch else 1 for axis, size in enumerate(x.shape)]
    return dml.reverse_subsequences(x, node.input(1).reshape(lanes), time)


def _filled(node: Node, x: Expression, start: Sequence[Index], end: Sequence[Index]) -> Expression:
    """Pad `x` with the node's value, which may not be known until the model runs."""
    mode = dml.PaddingMode.CONSTANT
    try:
        return dml.padding(x, mode, node.number("constant_value", node.get("value", 0)), start, end)
    except NotKnownError:
        everywhere = dml.fill_value_constant(node.builder, x.shape, "bool", True)
        inside, padded = (dml.padding(each, mode, 0, start, end) for each in (everywhere, x))
        return dml.where(inside, padded, node.input("constant_value").reshape([]))
