"""Shows an array's channels as pictures."""

import base64
import io
import math
from typing import Any

import numpy as np

from graphdsl.display.markup import MUTED, Picture, counted, tag, text, tooltip
from graphdsl.errors import ShapeError
from graphdsl.graph.arguments import as_array, as_integer
from graphdsl.ir.tensor import Array

_WIDTH, _GAP, _CAPTION = 800, 8, 20
_MOST_PIXELS = 400
"""A map with a longer side is thinned, to keep the notebook's file small."""
_SHADES = 255
"""The palette's one other entry, red, is for values that are not finite."""
_RAMP = np.array([(24, 16, 64), (52, 84, 150), (32, 150, 140), (120, 205, 85), (253, 235, 70)])


def feature_maps(array: Any, limit: int = 32) -> Picture:
    """Draw the first `limit` channels of an array as heat maps, for a notebook or an SVG file.

    The array is `[H, W]`, `[C, H, W]`, or `[N, C, H, W]`, of which the first item is drawn. Each
    map runs from dark at its own least value to yellow at its greatest. NaN and infinity are red.
    """
    values, limit = as_array(array, "the feature maps", None), as_integer(limit, "limit", 1)
    if values.ndim not in (2, 3, 4) or not values.size:
        raise ShapeError(
            f"feature maps are [H, W], [C, H, W] or [N, C, H, W] and not empty, "
            f"but this array is {list(values.shape)}"
        )
    channels = values[0] if values.ndim == 4 else values.reshape(-1, *values.shape[-2:])
    count, rows, columns = channels.shape
    title = f"{f'{limit} of ' * (limit < count)}{counted(count, 'channel')}, {rows} by {columns}"
    shown = min(count, limit)
    across = max(shown, 4) if shown <= 12 else 8
    tile = _WIDTH / across - _GAP
    width, height = (max(8, tile * side / max(rows, columns)) for side in (columns, rows))
    parts = [text(title, 4, 14, opacity=MUTED)]
    for number, channel in enumerate(channels[:limit]):
        x = 4 + number % across * (tile + _GAP)
        y = 24 + number // across * (height + _CAPTION)
        shades, extent = _shade(channel.astype(np.float64))
        image = tag(
            "image", href=_png(shades), x=x, y=y, width=width, height=height,
            preserveAspectRatio="none", image_rendering="pixelated",
        )  # fmt: skip
        parts += [image, text(str(number), x, y + height + 12, font_size=10, opacity=MUTED)]
        parts.append(tooltip(f"channel {number}: {extent}", x, y, width, height))
    down = math.ceil(shown / across) * (height + _CAPTION)
    return Picture(title, _WIDTH, 24 + down, "".join(parts))


def _shade(channel: Array) -> tuple[Array, str]:
    """Return each pixel's index in the palette, and the channel's range in words."""
    finite = np.isfinite(channel)
    shades = np.full(channel.shape, _SHADES, np.uint8)
    if not finite.any():
        return shades, "no finite value"
    low, high = channel[finite].min(), channel[finite].max()
    # Halves, because the whole range of a float64 can overflow.
    share = (channel[finite] / 2 - low / 2) / (high / 2 - low / 2 or 1)
    shades[finite] = np.rint(share * (_SHADES - 1))
    step = math.ceil(max(channel.shape) / _MOST_PIXELS)
    return shades[::step, ::step], f"{low:.3g} to {high:.3g}"


def _png(shades: Array) -> str:
    """Return a data URL of a PNG, given each pixel's index in the palette."""
    from PIL import Image

    stops = np.linspace(0, _SHADES - 1, len(_RAMP))
    ramp = np.stack([np.interp(np.arange(_SHADES), stops, part) for part in _RAMP.T], axis=1)
    image = Image.fromarray(shades)
    image.putpalette(ramp.astype(np.uint8).tobytes() + bytes([255, 0, 0]))
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
