"""Name what a photo shows, among ImageNet's 1,000 classes, with SqueezeNet 1.1."""

import itertools
import sys

import numpy as np

import graphdsl as dml
from graphdsl.tools.images import Picture, read_labels, read_picture, resize
from models import published
from models.command_line import Arguments, command, make_parser, open_device, run_timed
from models.weights import Array, Weights, declarer, from_files

SIDE = 224
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
WEIGHTS_FOLDER = "squeezenet_tensor_data"


class Layers:
    """Declares convolutions, numbering their weights in order as the published files do."""

    def __init__(self, builder: dml.GraphBuilder, weights: Weights) -> None:
        self.weight = declarer(builder, weights)
        self.names = (f"squeezenet0_conv{number}" for number in itertools.count())

    def conv_relu(
        self, x: dml.Expression, channels: int, window: int = 1, stride: int = 1, padding: int = 0
    ) -> dml.Expression:
        name = next(self.names)
        x = dml.convolution(
            x,
            self.weight(f"{name}_weight", channels, x.shape[1], window, window),
            self.weight(f"{name}_bias", channels),
            strides=[stride, stride],
            start_padding=[padding, padding],
            end_padding=[padding, padding],
        )
        return dml.activation_relu(x)


def declare(builder: dml.GraphBuilder, weights: Weights, batch: int | str = 1) -> None:
    """From normalised 224x224 RGB pictures to the probability of each class."""
    layers = Layers(builder, weights)

    x = builder.input("input", [batch, 3, SIDE, SIDE])
    x = layers.conv_relu(x, 64, window=3, stride=2)
    for stage in ([16, 16], [32, 32], [48, 48, 64, 64]):
        x = dml.max_pooling(x, [3, 3], strides=[2, 2]).values
        for channels in stage:
            x = fire(x, layers, channels)
    x = layers.conv_relu(x, 1000)
    x = dml.average_pooling(x, [1, 1], [13, 13], [0, 0], [0, 0], include_padding=False)
    builder.output("output", dml.activation_soft_max(x.reshape(x.shape[0], -1)))


def fire(x: dml.Expression, layers: Layers, channels: int) -> dml.Expression:
    """Squeeze to a few channels, then expand to eight times as many along two branches."""
    squeezed = layers.conv_relu(x, channels)
    narrow = layers.conv_relu(squeezed, 4 * channels)
    wide = layers.conv_relu(squeezed, 4 * channels, window=3, padding=1)
    return dml.join([narrow, wide], axis=1)


def published_weights() -> Weights:
    return from_files(published.fetch(WEIGHTS_FOLDER))


def to_input(picture: Picture) -> Array:
    """The picture's central square, normalised as in training."""
    square = resize(picture, SIDE, SIDE, crop=True) / 255
    return ((square - MEAN) / DEVIATION).transpose(2, 0, 1)[np.newaxis].astype(np.float32)


@command
def main(argv: Arguments) -> None:
    options = make_parser("squeezenet", __doc__, picture="cat.png").parse_args(argv)

    picture = read_picture(options.picture)
    device = open_device(options)
    labels_file, *weight_files = published.fetch("imagenet_categories.txt", WEIGHTS_FOLDER)
    builder = dml.GraphBuilder(device)
    declare(builder, from_files(weight_files))
    (probabilities,) = run_timed(device, builder, options.precision, to_input(picture))

    labels = read_labels(labels_file)
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:6.1%}  {labels[index]} (class {index})")


if __name__ == "__main__":
    sys.exit(main(None))
