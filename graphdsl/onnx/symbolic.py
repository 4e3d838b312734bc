from collections.abc import Mapping

from graphdsl.ir.primitives import Primitive
from graphdsl.ir.tensor import Array, Tensor


def compute_symbolically(primitive: Primitive, arrays: Mapping[Tensor, Array]) -> None:
    return None


def is_sizes(array: Array) -> bool:
    return False
