"""4-bit numbers, which are stored two to a byte with the first in the low half, as in ONNX."""

import numpy as np

from graphdsl.ir.tensor import Array
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression


def pack_nibbles(codes: Array, axis: int) -> Array:
    """Put each two neighbours along `axis` in one uint8. They must be from 0 to 15."""
    moved = np.moveaxis(codes, axis, -1)
    pairs = moved[..., ::2].astype(np.uint8)
    pairs[..., : moved.shape[-1] // 2] |= moved[..., 1::2].astype(np.uint8) << 4
    return np.moveaxis(pairs, -1, axis)


def unpack_nibbles(pairs: Expression, axis: int, length: int | None = None) -> Expression:
    """Declare the halves of the bytes along `axis`, counted from 0, or the first `length`."""
    before, count, after = pairs.shape[:axis], pairs.shape[axis], pairs.shape[axis + 1 :]
    halves = [x.reshape(*before, count, 1, *after) for x in (pairs & 15, pairs >> 4)]
    codes = dml.join(halves, axis + 1).reshape(*before, 2 * count, *after)
    return codes if length in (None, 2 * count) else codes[(*[slice(None)] * axis, slice(length))]
