"""Finds the initializers that hold a quantised weight's integers, its codes."""

from onnx import GraphProto, NodeProto

_PLACES = {
    **dict.fromkeys(["DequantizeLinear", "GatherBlockQuantized"], 0),
    **dict.fromkeys(["ConvInteger", "MatMulInteger", "MatMulNBits"], 1),
    **dict.fromkeys(["DynamicQuantizeMatMul", "MatMulIntegerToFloat"], 1),
    **dict.fromkeys(["QGemm", "QLinearConv", "QLinearMatMul"], 3),
}
"""Which input of each operator takes them."""


def find_codes(graph: GraphProto) -> dict[str, int]:
    """Return the name of each matrix or filter of codes, with the axis that is likely summed over.

    If 4-bit codes are paired along that axis, a packed filter can stand in for them.
    """
    ranks = {x.name: len(x.dims) for x in graph.initializer if len(x.dims) > 1}
    return {
        name: _summed_axis(node, ranks[name])
        for node in graph.node
        for place, name in enumerate(node.input)
        if place == _PLACES.get(node.op_type) and name in ranks
    }


def _summed_axis(node: NodeProto, rank: int) -> int:
    """Blocks lie along that axis, and scales for each channel across it."""
    settings = {x.name: x.i for x in node.attribute}
    axis = settings.get("axis", settings.get("quantize_axis", 1)) % rank
    is_blocked = settings.get("block_size") or node.op_type == "GatherBlockQuantized"
    return axis if is_blocked else int(axis == 0)
