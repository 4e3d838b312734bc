"""ONNX Runtime's operators on weights that are quantised in blocks, and multiply floats."""

from onnx.defs import OpSchema

from graphdsl.errors import ArgumentTypeError, ShapeError
from graphdsl.graph.arguments import as_axis, as_integer
from graphdsl.ir.index import ceil_divide, product
from graphdsl.ir.shapes import describe, estimate
from graphdsl.ir.tensor import FLOAT32, is_float
from graphdsl.onnx.importer.node import Node, with_type
from graphdsl.onnx.importer.registry import microsoft
from graphdsl.onnx.nibbles import unpack_nibbles
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression

_INT = OpSchema.AttrType.INT


@microsoft(
    "MatMulNBits",
    "A B scales zero_points? g_idx? bias?",
    K=_INT,
    N=_INT,
    bits=4,
    block_size=_INT,
    accuracy_level=0,
    weight_prepacked=0,
)
def matmul(node: Node) -> Expression:
    """`accuracy_level` only permits rounding `A`, so float32 meets every level."""
    if node.optional("g_idx") is not None or node["weight_prepacked"]:
        node.refuse("weights that are reordered, by g_idx or weight_prepacked, are not supported")
    depth, channels, size = (as_integer(node[x], x, 1) for x in ("K", "N", "block_size"))
    bits, blocks = _bits(node), -(-depth // size)

    def rows(name: str, length: int) -> Expression:
        """Return an input as a row for each channel. Older files have it flat."""
        if product((x := node.input(name)).shape) != channels * length:
            raise ShapeError(
                f"its {name!r} is {describe(x.shape)}, but must have {channels} rows of {length}"
            )
        return x if x.shape == (channels, length) else x.reshape(channels, length)

    codes = _unpacked(rows("B", -(-blocks * size * bits // 8)), bits, depth)
    if (zeros := node.optional("zero_points")) is None:
        zeros = node.constant(2 ** (bits - 1), "uint8")
    elif is_float(zeros.dtype):
        zeros = rows("zero_points", blocks)
    else:
        zeros = _unpacked(rows("zero_points", -(-blocks * bits // 8)), bits, blocks)
    filter = dml.dequantize_linear(codes, _wide(rows("scales", blocks)), zeros, 1, size)
    result, bias = _wide(node.input("A")) @ filter.T, node.optional("bias")
    return with_type(result if bias is None else result + bias, node.input("A"))


@microsoft(
    "GatherBlockQuantized",
    "data indices scales zero_points?",
    bits=4,
    block_size=128,
    gather_axis=0,
    quantize_axis=1,
)
def gather(node: Node) -> Expression:
    codes, scales, zeros = node.input("data"), node.input("scales"), node.optional("zero_points")
    axis = as_axis(node["quantize_axis"], codes.ndim)
    size = as_integer(node["block_size"], "block_size", 1)
    if not node.translation.has_nibbles(codes):
        codes = _unpacked(codes, bits := _bits(node))
        if zeros is None:
            zeros = node.constant(2 ** (bits - 1), "uint8")
        else:
            last = ceil_divide(codes.shape[-1], size if axis == codes.ndim - 1 else 1)
            zeros = _unpacked(zeros, bits, estimate(last))
    table = dml.dequantize_linear(codes, _wide(scales), zeros, axis, size)
    return with_type(dml.take(table, node.input("indices"), node["gather_axis"]), scales)


def _bits(node: Node) -> int:
    if node["bits"] not in (4, 8):
        node.refuse(f"weights of {node['bits']} bits are not supported, but those of 4 and 8 are")
    return int(node["bits"])


def _unpacked(packed: Expression, bits: int, length: int | None = None) -> Expression:
    """Return the numbers that are packed along the last axis, or the first `length` of them."""
    if packed.dtype != "uint8" or packed.ndim == 0:
        raise ArgumentTypeError(f"packed numbers must be an array of uint8, and not {packed!r}")
    if bits == 4:
        return unpack_nibbles(packed, packed.ndim - 1, length)
    return packed if length in (None, packed.shape[-1]) else packed[..., :length]


def _wide(x: Expression) -> Expression:
    """A weight that was rounded to 16 bits would not be its codes times its scales any more."""
    return x if x.dtype == FLOAT32 else x.astype(FLOAT32)
