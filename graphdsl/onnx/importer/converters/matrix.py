"""Converters for matrix products."""

from graphdsl.ir.tensor import is_float
from graphdsl.onnx.importer.node import Node
from graphdsl.onnx.importer.registry import converter
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression


@converter("MatMul")
def matmul(node: Node) -> Expression:
    return dml.matmul(*node.inputs)


@converter("Einsum")
def einsum(node: Node) -> Expression:
    return dml.einsum(node["equation"], *node.inputs)


@converter("Gemm")
def gemm(node: Node) -> Expression:
    a, b, alpha, beta = node.input(0), node.input(1), node["alpha"], node["beta"]
    c = node.optional(2) if beta else None  # Even a NaN in it must then count for nothing.
    if a.ndim == 1:
        return _gemm(a[None], b, c, [0, node["transB"]], alpha, beta)[0]
    return _gemm(a, b, c, [node["transA"], node["transB"]], alpha, beta)


def _gemm(
    a: Expression,
    b: Expression,
    c: Expression | None,
    transposed: list[int],
    alpha: float,
    beta: float,
) -> Expression:
    forms = [dml.MatrixTransform.TRANSPOSE if x else dml.MatrixTransform.NONE for x in transposed]
    if is_float(a.dtype):
        return dml.gemm(a, b, c, *forms, alpha, beta)
    left, right = "...ki" if transposed[0] else "...ik", "jk" if transposed[1] else "kj"
    terms = [(dml.einsum(f"{left},{right}->...ij", a, b), alpha)]
    terms += [] if c is None else [(c, beta)]
    # Whole factors keep integers exact.
    first, *rest = (x * int(k) if k.is_integer() else x.astype("float64") * k for x, k in terms)
    return sum(rest, first).astype(a.dtype)
