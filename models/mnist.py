"""Read handwritten or printed digits, one to a picture."""

import sys

import numpy as np

import graphdsl as dml
from models import published
from models.command_line import DATA, Arguments, command, make_parser, run_timed
from models.handwriting import read_digit
from models.weights import Weights, declarer, from_archive, from_published


def declare(builder: dml.GraphBuilder, weights: Weights, batch: int | str = 1) -> None:
    """Declare the network, from 28x28 digits, light on dark in 0..1, to ten probabilities.

    It is written with DirectML's operators, where the other samples use PyTorch's words.
    """
    weight = declarer(builder, weights)

    x = builder.input("input", [batch, 1, 28, 28])
    x = stage(x, weight("Parameter5", 8, 1, 5, 5), weight("Parameter6", 8, 1, 1), pool=2)
    x = stage(x, weight("Parameter87", 16, 8, 5, 5), weight("Parameter88", 16, 1, 1), pool=3)
    classifier = weight("Parameter193", 16, 4, 4, 10).reshape(256, 10)
    scores = dml.gemm(x.reshape(x.shape[0], -1), classifier, weight("Parameter194", 1, 10))
    builder.output("output", dml.activation_soft_max(scores))


def stage(
    x: dml.Expression, filters: dml.Expression, bias: dml.Expression, pool: int
) -> dml.Expression:
    x = dml.convolution(x, filters, start_padding=[2, 2], end_padding=[2, 2])
    x = dml.activation_relu(x + bias)
    pooled: dml.Expression = dml.max_pooling(x, [pool, pool], strides=[pool, pool]).values
    return pooled


def bundled_weights() -> Weights:
    """Return the weights that `models.train_mnist` made, which need no download."""
    return from_archive(DATA / "mnist_weights.npz")


def published_weights() -> Weights:
    return from_published(published.fetch("mnist-8_tensor_data"))


@command
def main(argv: Arguments) -> None:
    parser = make_parser("mnist", __doc__, picture="digits/7.png", several=True)
    parser.add_argument(
        "--weights",
        choices=["bundled", "published"],
        default="bundled",
        help="those in data/ (the default), or DirectML's, which are downloaded",
    )
    options = parser.parse_args(argv)

    batch = np.concatenate([read_digit(path) for path in options.pictures])
    builder = dml.GraphBuilder(options.device)
    weights = published_weights() if options.weights == "published" else bundled_weights()
    declare(builder, weights, len(batch))
    probabilities = run_timed(builder, options.precision, batch)
    for path, row in zip(options.pictures, probabilities, strict=True):
        heading = f"{path}: " if len(batch) > 1 else ""
        print(f"{heading}Digit: {row.argmax()} ({row.max():.1%})")


if __name__ == "__main__":
    sys.exit(main(None))
