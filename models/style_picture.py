"""Draw the picture whose style the bundled network learns: brush strokes that swirl.

The strokes follow the contour lines of a random landscape, and take their colour from its height.
So the picture has every tone from night blue to white, and any photograph's tones have a match.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageDraw

SIDE = 472
# Strokes start in a margin too, or the edges that they flow away from would be left bare.
MARGIN = 20
# Pillow's polygons have jagged edges, so they are drawn at this multiple of the size.
DETAIL = 3
STROKES = 7000
# From the valleys to the peaks.
COLOURS = ("#0b1236", "#15307a", "#1f62b0", "#35a3b8", "#e2702a", "#f5b52e", "#fbe48c", "#fffbe8")

Floats = NDArray[np.floating[Any]]


def draw_style_picture(seed: int) -> Image.Image:
    random = np.random.default_rng(seed)
    side = (SIDE + 2 * MARGIN) * DETAIL
    hills = Image.fromarray(random.random((5, 5), np.float32))
    height = np.asarray(hills.resize((side, side), Image.Resampling.BICUBIC))
    down, across = np.gradient(height)
    contours = np.arctan2(across, -down)
    # By rank and not by height, so that each colour covers the same area.
    shades = height.argsort(None).argsort().reshape(side, side) * (len(COLOURS) / height.size)
    palette = np.array([ImageColor.getrgb(colour) for colour in COLOURS], float)

    canvas = Image.new("RGB", (side, side), COLOURS[0])
    draw = ImageDraw.Draw(canvas)
    for _ in range(STROKES):
        start = random.uniform(0, side, 2)
        shade = np.clip(_at(shades, start) + random.normal(0, 0.6), 0, len(palette) - 1)
        colour = palette[int(shade)] * random.uniform(0.88, 1.1)
        spine, flank = _stroke(start, contours, random)
        # A shadow, the paint and a highlight, each between two offsets from the spine.
        for left, right, fill in (
            (-1.15, 1.4, colour * 0.35 + palette[0] * 0.4),
            (-1.0, 1.0, colour),
            (-0.7, -0.2, colour * 0.82 + 52),
        ):
            outline = np.concatenate([spine + left * flank, (spine + right * flank)[::-1]])
            draw.polygon(outline.ravel().tolist(), tuple(fill.clip(0, 255).astype(int)))
    picture = canvas.resize((side // DETAIL, side // DETAIL), Image.Resampling.LANCZOS)
    return picture.crop((MARGIN, MARGIN, MARGIN + SIDE, MARGIN + SIDE))


def _stroke(point: Floats, angles: Floats, random: np.random.Generator) -> tuple[Floats, Floats]:
    """Return points along a stroke that follows `angles`, and the way from each to its edge."""
    length, reach, swerve = random.integers(8, 16), random.uniform(2, 3.6), random.normal(0, 0.08)
    spine, flank = [], []
    for taper in np.sin(np.linspace(0.25, np.pi - 0.1, length)) ** 0.6:
        angle = _at(angles, point) + swerve
        x, y = DETAIL * np.cos(angle), DETAIL * np.sin(angle)
        spine.append(point)
        flank.append(np.array([-y, x]) * reach * taper)
        point = point + 3 * np.array([x, y])
    return np.array(spine), np.array(flank)


def _at(field: Floats, point: Floats) -> float:
    x, y = point.clip(0, len(field) - 1).astype(int)
    return float(field[y, x])
