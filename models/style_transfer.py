"""Repaint a picture in the style of a painting."""

import itertools
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import graphdsl as dml
import graphdsl.functional as F
from models import published
from models.command_line import (
    DATA,
    Arguments,
    add_force,
    check_picture_destination,
    command,
    make_parser,
    run_timed,
)
from models.weights import Array, Weights, declarer, from_archive, from_published

BUNDLED = "strokes"
STYLES = ("candy", "mosaic", "udnie", "la_muse")
LICENCE = 'The published styles are by Justin Johnson, and are "free for personal or research use".'
MEAN = np.array([103.939, 116.779, 123.68], np.float32).reshape(3, 1, 1)
# The residual blocks do not pad, so they eat this much from each edge: 5 blocks, 2 pixels each,
# at a quarter of the size. It is added first, by reflection, which needs a picture wider than it.
BORDER = 40

Layer = Callable[..., dml.Expression]


def declare(
    builder: dml.GraphBuilder,
    weights: Weights,
    batch: int | str = 1,
    height: int | str = 720,
    width: int | str = 720,
) -> None:
    """Declare the network, from BGR pictures in 0..255 to the same in the style.

    The result is not clipped, and its sides are rounded up to a multiple of 4.
    """
    weight = declarer(builder, weights)
    # The published files number their layers "", "1", "2" and so on.
    numbers = (number or "" for number in itertools.count())

    def layer(convolve: Layer, shape: tuple[int, ...], channels: int, **geometry: int) -> Layer:
        """Declare the next convolution's and normalisation's weights, and return the two as one."""
        n = next(numbers)
        filters, bias = weight(f"convolution{n}_W", *shape), weight(f"convolution{n}_B", channels)
        scale = weight(f"InstanceNormalization_scale{n}", channels)
        shift = weight(f"InstanceNormalization_B{n}", channels)
        return lambda x: F.instance_norm(
            convolve(x, filters, bias, **geometry), weight=scale, bias=shift
        )

    # Weights are declared outside the scopes, which would prefix their published names.
    encoder = [
        layer(F.conv2d, (16, 3, 9, 9), 16, padding=4),
        layer(F.conv2d, (32, 16, 3, 3), 32, stride=2, padding=1),
        layer(F.conv2d, (64, 32, 3, 3), 64, stride=2, padding=1),
    ]
    blocks = [[layer(F.conv2d, (64, 64, 3, 3), 64) for _ in range(2)] for _ in range(5)]
    decoder = [
        layer(F.conv_transpose2d, (2 * n, n, 3, 3), n, stride=2, padding=1, output_padding=1)
        for n in (32, 16)
    ]

    x = builder.input("input", [batch, 3, height, width])
    x = F.pad(x - MEAN, [BORDER] * 4, mode="reflect")
    with builder.scope("encoder"):
        for shrink in encoder:
            x = F.relu(shrink(x))
    for number, (first, second) in enumerate(blocks):
        with builder.scope(f"residual.{number}"):
            x = second(F.relu(first(x))) + x[:, :, 2:-2, 2:-2]
    with builder.scope("decoder"):
        for enlarge in decoder:
            x = F.relu(enlarge(x))
    x = F.conv2d(x, weight("convolution15_W", 3, 16, 9, 9), weight("convolution15_B", 3), padding=4)
    builder.output(
        "output", F.tanh(x) * 150 * weight("Mul_B", 3, 1, 1) + weight("scale_B", 3, 1, 1)
    )


def bundled_weights() -> Weights:
    """Return the weights that `models.train_style` made, which need no download."""
    return from_archive(DATA / "style_weights.npz")


def published_weights(style: str = "candy") -> Weights:
    return from_published(published.fetch(f"{style}_tensor_data"))


def to_input(picture: NDArray[np.uint8]) -> Array:
    return picture[:, :, ::-1].transpose(2, 0, 1)[np.newaxis].astype(np.float32)


def to_picture(result: Array, height: int, width: int) -> NDArray[np.uint8]:
    """Undo `to_input`, and drop the rows and columns that rounding the size up has added."""
    pixels = result[0, ::-1, :height, :width].transpose(1, 2, 0)
    picture: NDArray[np.uint8] = np.rint(pixels).clip(0, 255).astype(np.uint8)
    return picture


@command
def main(argv: Arguments) -> None:
    parser = make_parser("style_transfer", f"{__doc__} {LICENCE}", picture="cat.png")
    parser.add_argument(
        "--style",
        choices=[BUNDLED, *STYLES],
        default=BUNDLED,
        help=f"{BUNDLED} (the default) is in data/; the others are published, and are downloaded",
    )
    parser.add_argument("-o", "--output", type=Path, help="default: ./<picture>_<style>.png")
    add_force(parser)
    options = parser.parse_args(argv)

    picture = dml.read_picture(options.picture)
    height, width, _ = picture.shape
    if min(height, width) <= BORDER:
        raise dml.GraphDSLError(
            f"{options.picture} is {width}x{height}: each side needs {BORDER + 1} pixels or more"
        )
    output = options.output or Path(f"{options.picture.stem}_{options.style}.png")
    check_picture_destination(output, options.picture, options.force)

    builder = dml.GraphBuilder(options.device)
    weights = published_weights(options.style) if options.style in STYLES else bundled_weights()
    declare(builder, weights, height=height, width=width)
    result = run_timed(builder, options.precision, to_input(picture))
    dml.write_picture(output, to_picture(result, height, width), overwrite=options.force)
    print(f"Wrote {output} ({width}x{height})")
    if options.style in STYLES:
        print(LICENCE)


if __name__ == "__main__":
    sys.exit(main(None))
