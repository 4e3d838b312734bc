"""Name what some photos show, among ImageNet's 1,000 classes, with ResNet-18 or ResNet-50."""

import json
import sys
from pathlib import Path

import graphdsl as dml
from models import hub
from models.command_line import Arguments, command, make_parser, run_timed
from models.imagenet import CLASSES, SIDE, print_classes, read_batch
from models.weights import Weights, declarer, from_safetensors


class Layers:
    """Declares layers whose weights are named as in timm and torchvision."""

    def __init__(self, builder: dml.GraphBuilder, weights: Weights, scope: str = "") -> None:
        self.weight = declarer(builder, weights, scope)

    def convolve(
        self, x: dml.Expression, name: str, channels: int, window: int, stride: int = 1
    ) -> dml.Expression:
        return dml.convolution(
            x,
            self.weight(f"{name}.weight", channels, x.shape[1], window, window),
            strides=[stride, stride],
            start_padding=[window // 2] * 2,
            end_padding=[window // 2] * 2,
        )

    def normalize(self, x: dml.Expression, name: str) -> dml.Expression:
        mean, variance, scale, bias = (
            self.weight(f"{name}.{part}", x.shape[1])
            for part in ("running_mean", "running_var", "weight", "bias")
        )
        return dml.batch_normalization(x, mean, variance, scale, bias, spatial=True, epsilon=1e-5)


def basic(width: int, stride: int) -> list[tuple[int, int, int]]:
    """Return the channels, window and stride of each convolution in a block of ResNet-18."""
    return [(width, 3, stride), (width, 3, 1)]


def bottleneck(width: int, stride: int) -> list[tuple[int, int, int]]:
    """Return the channels, window and stride of each convolution in a block of ResNet-50."""
    return [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]


# For each depth: its kind of block, and how many of them each stage has.
DESIGNS = {18: (basic, [2, 2, 2, 2]), 50: (bottleneck, [3, 4, 6, 3])}


def declare(
    builder: dml.GraphBuilder, weights: Weights, batch: int | str = 1, depth: int = 18
) -> None:
    """Declare the network, from normalised 224x224 RGB pictures to each class's probability."""
    layers = Layers(builder, weights)
    block, counts = DESIGNS[depth]

    x = builder.input("input", [batch, 3, SIDE, SIDE])
    x = dml.activation_relu(layers.normalize(layers.convolve(x, "conv1", 64, 7, stride=2), "bn1"))
    x = dml.max_pooling(x, [3, 3], [2, 2], start_padding=[1, 1], end_padding=[1, 1]).values
    for stage, count in enumerate(counts):
        for number in range(count):
            convolutions = block(64 * 2**stage, 2 if stage > 0 and number == 0 else 1)
            with builder.scope(name := f"layer{stage + 1}.{number}"):
                x = residual_block(x, Layers(builder, weights, name), convolutions)
    x = dml.average_pooling(x, [1, 1], [7, 7], [0, 0], [0, 0], include_padding=False)
    x = x.reshape(x.shape[0], x.shape[1])
    scores = x @ layers.weight("fc.weight", CLASSES, x.shape[1]).transpose()
    builder.output("output", dml.activation_soft_max(scores + layers.weight("fc.bias", CLASSES)))


def residual_block(
    x: dml.Expression, layers: Layers, convolutions: list[tuple[int, int, int]]
) -> dml.Expression:
    change = x
    for number, convolution in enumerate(convolutions, 1):
        change = layers.convolve(change, f"conv{number}", *convolution)
        change = layers.normalize(change, f"bn{number}")
        if number < len(convolutions):
            change = dml.activation_relu(change)
    if change.shape != x.shape:
        channels, _, strides = zip(*convolutions, strict=True)
        x = layers.convolve(x, "downsample.0", channels[-1], 1, max(strides))
        x = layers.normalize(x, "downsample.1")
    return dml.activation_relu(x + change)


def published_weights(depth: int = 18) -> Weights:
    remedy = "Check the network, or copy that file from elsewhere and name it with --weights."
    return from_safetensors(hub.fetch(f"timm/resnet{depth}.a1_in1k", "model.safetensors", remedy))


def published_labels() -> list[str]:
    remedy = "Check the network, or name a text file of the 1,000 classes with --labels."
    config = json.loads(hub.fetch("microsoft/resnet-50", "config.json", remedy).read_bytes())
    return [config["id2label"][str(index)] for index in range(CLASSES)]


@command
def main(argv: Arguments) -> None:
    parser = make_parser("resnet", __doc__, picture="cat.png", several=True)
    parser.add_argument("--depth", type=int, choices=DESIGNS, default=18, help="default: 18")
    parser.add_argument("--weights", type=Path, help="a .safetensors file (default: download one)")
    parser.add_argument("--labels", type=Path, help="one class a line (default: download them)")
    options = parser.parse_args(argv)

    batch = read_batch(options.pictures)
    builder = dml.GraphBuilder(options.device)
    labels = dml.read_labels(options.labels) if options.labels else published_labels()
    if len(labels) != CLASSES:
        raise dml.GraphDSLError(f"{options.labels} has {len(labels)} lines, not {CLASSES}")
    weights = (
        from_safetensors(options.weights) if options.weights else published_weights(options.depth)
    )
    declare(builder, weights, len(batch), options.depth)
    print_classes(options.pictures, run_timed(builder, options.precision, batch), labels)


if __name__ == "__main__":
    sys.exit(main(None))
