"""Padding, and moving elements between channels and pixels."""

from collections.abc import Sequence

from graphdsl.errors import ArgumentError, ShapeError
from graphdsl.functional.arguments import layer, require
from graphdsl.graph.arguments import as_choice, as_integer, as_list, as_number
from graphdsl.ir.index import Index, maximum, minimum, product
from graphdsl.ir.shapes import describe
from graphdsl.numpy_api.bounds import as_offset
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression

_MODES = {
    "constant": dml.PaddingMode.CONSTANT,
    "reflect": dml.PaddingMode.REFLECTION,
    "replicate": dml.PaddingMode.EDGE,
    "circular": dml.PaddingMode.WRAP,
}


@layer
def pad(
    input: Expression, pad: Sequence[Index], mode: str = "constant", value: float | None = None
) -> Expression:
    """Extend the last axes. `pad` is (left, right, top, bottom, ...), and a negative amount crops.

    `mode` is "constant", "reflect", "replicate" or "circular".
    """
    amounts = [as_offset(amount, "pad") for amount in as_list(pad, "pad")]
    if len(amounts) % 2 or len(amounts) > 2 * input.ndim:
        raise ShapeError(
            f"pad {amounts} must hold a pair for each of the last axes of {describe(input.shape)}"
        )
    fill = 0 if value is None else value
    if as_choice(mode, _MODES, "mode") != "constant" and as_number(fill, "value"):
        raise ArgumentError(f"the mode {mode!r} takes no value")
    amounts += [0] * (2 * input.ndim - len(amounts))
    sides = amounts[-2::-2], amounts[::-2]
    crops = [[minimum(amount, 0) for amount in side] for side in sides]
    if mode in ("constant", "circular") or all(x == 0 for side in crops for x in side):
        return dml.padding(input, _MODES[mode], fill, *sides)
    # PyTorch copies from the whole input, and the operator from what the cropping leaves.
    extended = dml.padding(
        input, _MODES[mode], 0, *([maximum(x, 0) for x in side] for side in sides)
    )
    return dml.padding(extended, dml.PaddingMode.CONSTANT, 0, *crops)


@layer
def pixel_shuffle(input: Expression, upscale_factor: int) -> Expression:
    """Rearrange `[..., C * r * r, H, W]` to `[..., C, H * r, W * r]`."""
    order = dml.DepthSpaceOrder.COLUMN_ROW_DEPTH
    return _like(input, dml.depth_to_space(_as_batch(input), upscale_factor, order))


@layer
def pixel_unshuffle(input: Expression, downscale_factor: int) -> Expression:
    """Rearrange `[..., C, H * r, W * r]` to `[..., C * r * r, H, W]`."""
    order = dml.DepthSpaceOrder.COLUMN_ROW_DEPTH
    return _like(input, dml.space_to_depth(_as_batch(input), downscale_factor, order))


@layer
def channel_shuffle(input: Expression, groups: int) -> Expression:
    """Cut the channels of `[N, C, ...]` into groups, and take one from each group in turn."""
    _expect_three_axes(input)
    (images, channels, *picture), groups = input.shape, as_integer(groups, "groups", 1)
    require(f"{channels} channels do not split into {groups} groups", -(channels % groups))
    grouped = input.reshape(images, groups, channels // groups, *picture)
    return grouped.transpose(0, 2, 1, *range(3, grouped.ndim)).reshape(input.shape)


def _expect_three_axes(input: Expression) -> None:
    if input.ndim < 3:
        raise ShapeError(f"the input {describe(input.shape)} needs at least 3 axes")


def _as_batch(input: Expression) -> Expression:
    """Return `[..., C, H, W]` as `[N, C, H, W]`. `_like` gives the leading axes back."""
    _expect_three_axes(input)
    return input if input.ndim == 4 else input.reshape(product(input.shape[:-3]), *input.shape[-3:])


def _like(input: Expression, batch: Expression) -> Expression:
    return batch if input.ndim == 4 else batch.reshape(*input.shape[:-3], *batch.shape[1:])
