"""Name what some photos show, among ImageNet's 1,000 classes, with SqueezeNet 1.1."""

import itertools
import sys
from typing import Any

import graphdsl as dml
import graphdsl.functional as F
from models import published
from models.command_line import Arguments, command, make_parser, run_timed
from models.imagenet import CLASSES, LABELS_FILE, SIDE, print_classes, read_batch
from models.weights import Weights, declarer, from_published

WEIGHTS_FOLDER = "squeezenet_tensor_data"


def declare(builder: dml.GraphBuilder, weights: Weights, batch: int | str = 1) -> None:
    """Declare the network, from normalised 224x224 RGB pictures to each class's probability."""
    weight = declarer(builder, weights)
    numbers, fires = itertools.count(), itertools.count(2)

    def layer(inputs: Any, outputs: int, window: int) -> tuple[dml.Expression, dml.Expression]:
        """Declare the next filter and bias, numbered in order as the published files are."""
        name = f"squeezenet0_conv{next(numbers)}"
        filters = weight(f"{name}_weight", outputs, inputs, window, window)
        return filters, weight(f"{name}_bias", outputs)

    def fire(x: dml.Expression, channels: int) -> dml.Expression:
        """Squeeze to a few channels, then expand to eight times as many along two branches."""
        # Weights are declared outside the scope, which would prefix their published names.
        squeeze = layer(x.shape[1], channels, 1)
        expansions = [layer(channels, 4 * channels, window) for window in (1, 3)]
        with builder.scope(f"fire{next(fires)}"):
            x = F.relu(F.conv2d(x, *squeeze))
            branches = [F.relu(F.conv2d(x, *each, padding="same")) for each in expansions]
            return dml.join(branches, axis=1)

    x = builder.input("input", [batch, 3, SIDE, SIDE])
    x = F.relu(F.conv2d(x, *layer(3, 64, 3), stride=2))
    for stage in ([16, 16], [32, 32], [48, 48, 64, 64]):
        x = F.max_pool2d(x, 3, stride=2)
        for channels in stage:
            x = fire(x, channels)
    x = F.relu(F.conv2d(x, *layer(x.shape[1], CLASSES, 1)))
    builder.output("output", F.softmax(F.avg_pool2d(x, 13).squeeze((2, 3)), dim=1))


def published_weights() -> Weights:
    return from_published(published.fetch(WEIGHTS_FOLDER))


@command
def main(argv: Arguments) -> None:
    options = make_parser("squeezenet", __doc__, picture="cat.png", several=True).parse_args(argv)

    batch = read_batch(options.pictures)
    builder = dml.GraphBuilder(options.device)
    labels_file, *weight_files = published.fetch(LABELS_FILE, WEIGHTS_FOLDER)
    declare(builder, from_published(weight_files), len(batch))
    probabilities = run_timed(builder, options.precision, batch)
    print_classes(options.pictures, probabilities, dml.read_labels(labels_file))


if __name__ == "__main__":
    sys.exit(main(None))
