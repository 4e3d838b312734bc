"""Turn a picture of one digit into what MNIST's digits look like.

Those are light on black, fit a box of 20 pixels, and have their centre of mass in the middle of 28.
A network trained on them knows nothing else, so a photo that is merely shrunk is often misread.
"""

from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import graphdsl as dml
from models.weights import Array

SIDE = 28
BOX = 20
# Strokes are thickened at this multiple of the final size, for steps finer than a final pixel.
DETAIL = 4
# The least difference between ink and paper, in grey levels of 255, that is not noise.
LEAST_CONTRAST = 24
# The share of the box that a stroke's width should reach; MNIST's are about an eighth.
STROKE_WIDTH = 0.1


def read_digit(path: Path) -> Array:
    """Return the `[1, 1, 28, 28]` input for a digit of any size and ink on a plain background."""
    # Light ink on a transparent background vanishes over white.
    for background in ("white", "black"):
        ink = _find_ink(dml.read_picture(path, background).mean(axis=2, dtype=np.float32))
        if ink is not None:
            return frame(ink).reshape(1, 1, SIDE, SIDE)
    raise dml.ArgumentError(f"{path} is blank: there is no digit to read")


def frame(ink: Array) -> Array:
    """Trim, scale and centre a digit's ink, from 0 to 1, to make it 28x28."""
    return _centre(_fit(_thicken(_fit(_trim(ink), BOX * DETAIL)), BOX))


def _find_ink(grey: Array) -> Array | None:
    """Return how much ink each pixel has, from 0 to 1, or None if there is none at all."""
    difference = grey - _paper(grey)
    ink = difference if difference.max() > -difference.min() else -difference
    if ink.max() < LEAST_CONTRAST:
        return None
    # What is much fainter than the pen is grain or shadow.
    strength: Array = np.where(ink > ink.max() / 4, ink / ink.max(), 0)
    return strength


def _paper(grey: Array) -> Array:
    """Estimate the background's level at each pixel, as a plane through those of the edges."""
    top, bottom, left, right = (np.median(edge) for edge in (grey[0], grey[-1], *grey.T[[0, -1]]))
    # Where a digit is cropped close, an edge may be mostly ink, which would pass for a steep slope.
    if max(abs(bottom - top), abs(right - left)) > np.ptp(grey) * 0.75:
        return np.full_like(grey, np.median(grey[[0, 0, -1, -1], [0, -1, 0, -1]]))
    down = np.linspace(top, bottom, grey.shape[0])[:, np.newaxis]
    across = np.linspace(left - right, right - left, grey.shape[1]) / 2
    return (down + across).astype(np.float32)


def _trim(ink: Array) -> Array:
    """Crop to the digit, leaving out specks: rows or columns far from most of the ink."""

    def extent(profile: Array) -> slice:
        share = np.cumsum(profile) / profile.sum()
        first, last = np.searchsorted(share, [0.02, 0.98])
        margin = (last - first) // 4 + 1
        inked = np.flatnonzero(profile)
        near = inked[(inked >= first - margin) & (inked <= last + margin)]
        return slice(near[0], near[-1] + 1)

    return ink[extent(ink.sum(axis=1)), extent(ink.sum(axis=0))]


def _fit(ink: Array, side: int) -> Array:
    """Scale the longer side to `side`, and the strongest ink to 1."""
    height, width = (max(1, round(size * side / max(ink.shape))) for size in ink.shape)
    scaled = dml.resize_picture(np.rint(ink * 255).astype(np.uint8), height, width)
    return scaled.astype(np.float32) / np.float32(max(scaled.max(), 1))


def _thicken(ink: Array) -> Array:
    """Widen a fine pen's strokes, which would fade when shrunk."""
    # A stroke's area is its width times its length, and its outline is twice its length.
    outline = np.hypot(*np.gradient(np.pad(ink, 2))).sum()
    width = 2 * ink.sum() / max(outline, 1)
    reach = round((STROKE_WIDTH * max(ink.shape) - width) / 2)
    if reach <= 0:
        return ink
    windows = sliding_window_view(np.pad(ink, 2 * reach), (2 * reach + 1, 2 * reach + 1))
    # A fine stroke's strength depends on how it falls across the pixels; saturating evens it out.
    thick: Array = np.minimum(2 * windows.max(axis=(2, 3)), 1)
    return thick


def _centre(ink: Array) -> Array:
    """Place the centre of mass as near the middle of the frame as the digit's size allows."""

    def margins(profile: Array) -> tuple[int, int]:
        middle = float(np.arange(len(profile)) @ profile / max(profile.sum(), 1))
        spare = SIDE - len(profile)
        before = int(np.clip(round(SIDE / 2 - middle), 0, spare))
        return before, spare - before

    return np.pad(ink, [margins(ink.sum(axis=1)), margins(ink.sum(axis=0))])
