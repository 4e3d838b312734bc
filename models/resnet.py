"""Name what some photos show, among ImageNet's 1,000 classes, with ResNet-18 or ResNet-50."""

import json
import sys
from pathlib import Path

import graphdsl as dml
import graphdsl.functional as F
from models import hub
from models.command_line import Arguments, command, make_parser, run_timed
from models.imagenet import CLASSES, SIDE, print_classes, read_batch
from models.weights import Declarer, Weights, declarer, from_safetensors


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
    """Declare the network, from normalised 224x224 RGB pictures to each class's probability.

    Its weights and scopes are named as in timm and torchvision.
    """
    weight = declarer(builder, weights)
    block, counts = DESIGNS[depth]

    x = builder.input("input", [batch, 3, SIDE, SIDE])
    x = F.relu(normalize(convolve(x, weight, "conv1", 64, 7, stride=2), weight, "bn1"))
    x = F.max_pool2d(x, 3, stride=2, padding=1)
    for stage, count in enumerate(counts):
        for number in range(count):
            convolutions = block(64 * 2**stage, 2 if stage > 0 and number == 0 else 1)
            with builder.scope(name := f"layer{stage + 1}.{number}"):
                x = residual_block(x, declarer(builder, weights, name), convolutions)
    x = F.avg_pool2d(x, 7).squeeze((2, 3))
    scores = F.linear(x, weight("fc.weight", CLASSES, x.shape[1]), weight("fc.bias", CLASSES))
    builder.output("output", F.softmax(scores, dim=1))


def residual_block(
    x: dml.Expression, weight: Declarer, convolutions: list[tuple[int, int, int]]
) -> dml.Expression:
    change = x
    for number, convolution in enumerate(convolutions, 1):
        change = convolve(change, weight, f"conv{number}", *convolution)
        change = normalize(change, weight, f"bn{number}")
        if number < len(convolutions):
            change = F.relu(change)
    if change.shape != x.shape:
        channels, _, strides = zip(*convolutions, strict=True)
        x = convolve(x, weight, "downsample.0", channels[-1], 1, max(strides))
        x = normalize(x, weight, "downsample.1")
    return F.relu(x + change)


def convolve(
    x: dml.Expression, weight: Declarer, name: str, channels: int, window: int, stride: int
) -> dml.Expression:
    filters = weight(f"{name}.weight", channels, x.shape[1], window, window)
    return F.conv2d(x, filters, stride=stride, padding=window // 2)


def normalize(x: dml.Expression, weight: Declarer, name: str) -> dml.Expression:
    parts = ("running_mean", "running_var", "weight", "bias")
    mean, variance, scale, bias = (weight(f"{name}.{part}", x.shape[1]) for part in parts)
    return F.batch_norm(x, mean, variance, scale, bias)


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
