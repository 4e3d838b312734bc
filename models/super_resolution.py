"""Make a picture three times as wide and as high, with a sub-pixel convolutional network."""

import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import graphdsl as dml
import graphdsl.functional as F
from models import published
from models.command_line import (
    Arguments,
    add_force,
    check_picture_destination,
    command,
    make_parser,
    run_timed,
)
from models.weights import Array, Weights, declarer, from_published

SCALE = 3
# The shares of red, green and blue in the Y of YCbCr.
BRIGHTNESS = np.array([0.299, 0.587, 0.114], np.float32)


def declare(
    builder: dml.GraphBuilder,
    weights: Weights,
    batch: int | str = 1,
    height: int | str = 224,
    width: int | str = 224,
) -> None:
    """Declare the network, from brightness in 0..1 to the same at three times the size."""
    weight = declarer(builder, weights)

    x = builder.input("input", [batch, 1, height, width])
    for number, (channels, window) in enumerate([(64, 5), (64, 3), (32, 3), (SCALE**2, 3)], 1):
        filters = weight(f"conv{number}.weight", channels, x.shape[1], window, window)
        x = F.relu(F.conv2d(x, filters, weight(f"conv{number}.bias", channels), padding="same"))
    builder.output("output", F.pixel_shuffle(x, SCALE))


def published_weights() -> Weights:
    return from_published(published.fetch("super_resolution_10_data"))


def to_input(picture: NDArray[np.uint8]) -> Array:
    return (picture @ BRIGHTNESS / 255).astype(np.float32)[np.newaxis, np.newaxis]


def to_picture(result: Array, original: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Join the network's brightness to the original's colours, which are merely stretched."""
    stretched = dml.resize_picture(original, *result.shape[2:])
    # Adding the same amount to red, green and blue changes Y, and leaves Cb and Cr as they are.
    detail = (result - to_input(stretched))[0, 0, :, :, np.newaxis] * 255
    picture: NDArray[np.uint8] = np.rint(stretched + detail).clip(0, 255).astype(np.uint8)
    return picture


@command
def main(argv: Arguments) -> None:
    parser = make_parser("super_resolution", __doc__, picture="cat.png")
    parser.add_argument("-o", "--output", type=Path, help=f"default: ./<picture>_x{SCALE}.png")
    add_force(parser)
    options = parser.parse_args(argv)

    picture = dml.read_picture(options.picture)
    height, width, _ = picture.shape
    output = options.output or Path(f"{options.picture.stem}_x{SCALE}.png")
    check_picture_destination(output, options.picture, options.force)

    builder = dml.GraphBuilder(options.device)
    declare(builder, published_weights(), height=height, width=width)
    result = run_timed(builder, options.precision, to_input(picture))
    dml.write_picture(output, to_picture(result, picture), overwrite=options.force)
    print(f"Wrote {output} ({SCALE * width}x{SCALE * height})")


if __name__ == "__main__":
    sys.exit(main(None))
