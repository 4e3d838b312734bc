"""Name what some photos show, among ImageNet's 1,000 classes, with MobileNetV2."""

import itertools
import sys
from collections.abc import Callable
from typing import Any

import graphdsl as dml
import graphdsl.functional as F
from models import published
from models.command_line import Arguments, command, make_parser, run_timed
from models.imagenet import CLASSES, LABELS_FILE, SIDE, print_classes, read_batch
from models.weights import Weights, declarer, from_published

WEIGHTS_FOLDER = "mobile_net_data"
CLASSIFIER = "mobilenetv20_output_pred_weight"
CLASSIFIER_FILE = f"{WEIGHTS_FOLDER}/{CLASSIFIER}.npy"
FEATURES = 1280
# Each stage's expansion, channels, blocks and first stride. The published network halves the
# picture on the way to 96 channels, where the paper does it on the way to 64.
STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 1),
    (6, 96, 3, 2),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


def declare(builder: dml.GraphBuilder, weights: Weights, batch: int | str = 1) -> None:
    """Declare the network, from normalised 224x224 RGB pictures to each class's probability."""
    x = features(builder, weights, batch)
    classifier = declarer(builder, weights)(CLASSIFIER, CLASSES, FEATURES, 1, 1)
    builder.output("output", F.softmax(F.linear(x, classifier.squeeze()), dim=1))


def declare_features(builder: dml.GraphBuilder, weights: Weights, batch: int | str = 1) -> None:
    """Declare the network without its classifier. Its output is the 1,280 features."""
    builder.output("output", features(builder, weights, batch))


def features(builder: dml.GraphBuilder, weights: Weights, batch: int | str) -> dml.Expression:
    weight = declarer(builder, weights)
    blocks = itertools.count()

    def layer(block: str, number: int, *shape: Any) -> Callable[..., dml.Expression]:
        """Declare the weights of a convolution and its normalisation, and return the two as one."""
        name = f"mobilenetv20_features_{block}"
        filters = weight(f"{name}conv{number}_weight", *shape)
        parts = ("running_mean", "running_var", "gamma", "beta")
        mean, variance, scale, bias = (
            weight(f"{name}batchnorm{number}_{part}", shape[0]) for part in parts
        )
        return lambda x, **options: F.batch_norm(
            F.conv2d(x, filters, **options), mean, variance, scale, bias
        )

    def bottleneck(x: dml.Expression, expansion: int, channels: int, stride: int) -> dml.Expression:
        """Widen, filter each channel by itself, and narrow again with no activation."""
        # Weights are declared outside the scope, which would prefix their published names.
        number, wide = next(blocks), x.shape[1] * expansion
        widen = layer(f"linearbottleneck{number}_", 0, wide, x.shape[1], 1, 1)
        depthwise = layer(f"linearbottleneck{number}_", 1, wide, 1, 3, 3)
        narrow = layer(f"linearbottleneck{number}_", 2, channels, wide, 1, 1)
        with builder.scope(f"bottleneck.{number}"):
            y = narrow(F.relu(depthwise(F.relu(widen(x)), stride=stride, padding=1, groups=wide)))
            return x + y if y.shape == x.shape else y

    x = builder.input("input", [batch, 3, SIDE, SIDE])
    x = F.relu(layer("", 0, 32, 3, 3, 3)(x, stride=2, padding=1))
    for expansion, channels, count, stride in STAGES:
        for step in [stride] + [1] * (count - 1):
            x = bottleneck(x, expansion, channels, step)
    x = F.relu(layer("", 1, FEATURES, x.shape[1], 1, 1)(x))
    return F.avg_pool2d(x, 7).squeeze((2, 3))


def published_weights(*, classifier: bool = True) -> Weights:
    """Fetch the weights. `declare_features` needs no `classifier`, which has no known checksum."""
    unchecked = [CLASSIFIER_FILE] if classifier else []
    return from_published(published.fetch(WEIGHTS_FOLDER, unchecked=unchecked))


@command
def main(argv: Arguments) -> None:
    options = make_parser("mobilenet", __doc__, picture="cat.png", several=True).parse_args(argv)

    batch = read_batch(options.pictures)
    builder = dml.GraphBuilder(options.device)
    labels_file, *files = published.fetch(LABELS_FILE, WEIGHTS_FOLDER, unchecked=[CLASSIFIER_FILE])
    declare(builder, from_published(files), len(batch))
    probabilities = run_timed(builder, options.precision, batch)
    print_classes(options.pictures, probabilities, dml.read_labels(labels_file))


if __name__ == "__main__":
    sys.exit(main(None))
