"""Converts pictures to a network's input tensors, and output tensors back to pictures."""

from collections.abc import Sequence

import numpy as np

from graphdsl.cli.options import PictureOptions
from graphdsl.errors import ArgumentError, ShapeError
from graphdsl.graph.arguments import as_dtype
from graphdsl.graph.descriptions import TensorDesc
from graphdsl.ir.index import Index
from graphdsl.ir.tensor import Array
from graphdsl.tools.images import Picture, resize

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_LUMA = (0.299, 0.587, 0.114)
_MOST_WASHED_OUT = 0.75
"""The share of a written picture that may be brighter than twice white."""


def to_tensor(picture: Picture, name: str, desc: TensorDesc, options: PictureOptions) -> Array:
    """Resize, scale and normalise a picture, and give it the input's type and order of axes."""
    what = f"the input {name!r}"
    channels, height, width, is_last = _layout(desc.sizes, what)
    wanted = options.resize or picture.shape[:2]
    sides = [x if isinstance(x, int) else y for x, y in zip((height, width), wanted, strict=True)]
    if options.resize and tuple(sides) != options.resize:
        raise ShapeError(f"{what} is {desc.sizes}; to resize to another size, also give --shape")
    if tuple(sides) != picture.shape[:2]:
        picture = resize(picture, sides[0], sides[1], crop=options.crop)
    dtype = as_dtype(desc.data_type)
    pixels = picture @ np.array(_LUMA)[:, None] if channels == 1 else picture
    white, mean, std = _scaling(options, dtype)
    if max(len(mean), len(std)) > channels:
        raise ArgumentError(
            f"{what} is grey, so give --mean and --std one number each, and no --imagenet"
        )
    values = (pixels * (white / 255) - mean) / std
    values = values[..., ::-1] if options.bgr else values
    if dtype.kind in "iu":
        values, limits = np.rint(values), np.iinfo(dtype)
        if values.min() < limits.min or values.max() > limits.max:
            raise ArgumentError(
                f"{what} is {dtype}, which cannot hold this picture's {_span(values)}; shift or "
                "scale it with --mean, --std or --white"
            )
    values = values if is_last else values.transpose(2, 0, 1)
    shape = (1,) * (len(desc.sizes) - 3) + values.shape if len(desc.sizes) > 2 else sides
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(values.reshape(shape), dtype)


def to_picture(array: Array, name: str, options: PictureOptions) -> Picture:
    """Undo `to_tensor`. Overshoot is clipped, but NaN or a washed-out picture is an error."""
    what = f"the output {name!r}"
    channels, height, width, is_last = _layout(array.shape, what)
    if not array.size or array.size != channels * height * width:
        raise ShapeError(f"{what} is {list(array.shape)}, not one picture; write it to a .npy file")
    values = array.reshape(array.shape[-3:] if array.ndim > 2 else (1, *array.shape))
    values = (values if is_last else values.transpose(1, 2, 0)).astype(np.float64)
    values = values[..., ::-1] if options.bgr else values
    white, mean, std = _scaling(options, array.dtype)
    if max(len(mean), len(std)) > channels:
        # One channel made from three is a mask or a depth map, which has no colours to restore.
        mean, std = np.zeros(1), np.ones(1)
    levels = (values * std + mean) * (255 / white)
    if np.isnan(levels).any():
        raise ArgumentError(f"{what} has NaN, which a picture cannot hold; write it to a .npy file")
    if np.mean(levels > 2 * 255) > _MOST_WASHED_OUT:
        raise ArgumentError(
            f"{what} has {_span(values)}, but white is {white:g}, so the picture would be blank; "
            "give --white, or write it to a .npy file"
        )
    return np.repeat(np.rint(levels.clip(0, 255)).astype(np.uint8), 3 // channels, axis=2)


def _span(values: Array) -> str:
    return f"values from {values.min():g} to {values.max():g}"


def _layout(sizes: Sequence[Index], what: str) -> tuple[int, Index, Index, bool]:
    """Read a shape as a picture's: return channels, height, width and whether channels are last."""
    if len(sizes) == 2:
        return 1, sizes[0], sizes[1], False
    if len(sizes) in (3, 4):
        first, second, third = sizes[-3:]
        if isinstance(first, int) and first in (1, 3):
            return first, second, third, False
        if isinstance(third, int) and third in (1, 3):
            return third, first, second, True
    raise ShapeError(
        f"{what} is {list(sizes)}, which is not a picture of 1 or 3 channels; use a .npy file"
    )


def _scaling(options: PictureOptions, dtype: np.dtype) -> tuple[float, Array, Array]:
    """Return the value of white, and the mean and deviation of each channel."""
    # Integers from 0 to 1 could not hold a picture.
    white = 255 if dtype.kind in "iu" and options.white == 1 else options.white
    mean, std = np.array([0.0]), np.array([1.0])
    if options.imagenet:
        mean, std = np.array(_IMAGENET_MEAN) * white, np.array(_IMAGENET_STD) * white
    mean, std = np.array(options.mean or mean), np.array(options.std or std)
    if not std.all():
        raise ArgumentError("--std must not be 0")
    return white, mean, std
