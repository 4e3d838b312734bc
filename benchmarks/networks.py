"""The networks that are benchmarked.

`SEEDED` has them all, made up from seeds, and needs no file and no optional package. `NETWORKS` has
the samples with their published weights, a real picture, and an ONNX twin for the peers.
"""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import graphdsl as dml
from benchmarks.seeded import seeded_weights
from graphdsl.tools.images import read_picture, resize
from models import imagenet, mnist, mobilenet, resnet, squeezenet, style_transfer, super_resolution
from models.command_line import DATA
from models.handwriting import read_digit
from models.weights import Array, Weights


@dataclass(frozen=True)
class Network:
    title: str
    declare: Callable[[dml.GraphBuilder, Weights], None]
    weights: Callable[[], Weights]
    input: Callable[[], Array]
    onnx_name: str

    def builder(self, device: dml.Device | str) -> dml.GraphBuilder:
        builder = dml.GraphBuilder(device)
        self.declare(builder, self.weights())
        return builder

    def build(self, device: dml.Device) -> dml.Model:
        return self.builder(device).build()

    def onnx(self) -> bytes:
        """The file in the folder that `GRAPHDSL_ONNX` names, or else the network, exported."""
        folder = os.environ.get("GRAPHDSL_ONNX")
        if folder and (path := Path(folder, self.onnx_name)).is_file():
            return path.read_bytes()
        exported: bytes = dml.to_onnx(self.builder("reference")).SerializeToString()
        return exported


NETWORKS = {
    "mnist": Network(
        "MNIST",
        mnist.declare,
        mnist.published_weights,
        lambda: read_digit(DATA / "digits" / "7.png").reshape(1, 1, 28, 28),
        "mnist.onnx",
    ),
    "squeezenet": Network(
        "SqueezeNet",
        squeezenet.declare,
        squeezenet.published_weights,
        lambda: imagenet.to_input(read_picture(DATA / "cat.png")),
        "squeezenet.onnx",
    ),
    "style": Network(
        "Style transfer, 720x720",
        style_transfer.declare,
        style_transfer.published_weights,
        lambda: style_transfer.to_input(resize(read_picture(DATA / "cat.png"), 720, 720)),
        "style_candy.onnx",
    ),
    "mobilenet": Network(
        "MobileNetV2's features",
        mobilenet.declare_features,
        lambda: mobilenet.published_weights(classifier=False),
        lambda: imagenet.to_input(read_picture(DATA / "cat.png")),
        "mobilenet_features.onnx",
    ),
    "super_resolution": Network(
        "Super-resolution, 224x224",
        super_resolution.declare,
        super_resolution.published_weights,
        lambda: super_resolution.to_input(resize(read_picture(DATA / "cat.png"), 224, 224)),
        "superres.onnx",
    ),
}


@dataclass(frozen=True)
class SeededNetwork:
    title: str
    declare: Callable[..., None]
    channels: int
    side: int
    values: tuple[float, float]
    """The range of the input."""
    resizable: bool = False
    gains: Mapping[str, float] = field(default_factory=dict)
    """Damping for the layers that no ReLU follows, without which a deep network overflows half."""

    def builder(
        self, device: dml.Device | str, batch: int | str = 1, side: int | None = None
    ) -> dml.GraphBuilder:
        """`side` is the picture's height and width. The classifiers keep their own."""
        builder = dml.GraphBuilder(device)
        sides = [self._side(side)] * 2 if self.resizable else []
        self.declare(builder, seeded_weights(self.gains), batch, *sides)
        return builder

    def input(self, batch: int = 1, side: int | None = None) -> Array:
        shape = batch, self.channels, self._side(side), self._side(side)
        generator = np.random.default_rng(0)
        # Pooling makes all plain noise look alike, which would hide a mix-up within a batch.
        contrast = generator.uniform(0.2, 1, (batch, self.channels, 1, 1))
        return (generator.uniform(*self.values, shape) * contrast).astype(np.float32)

    def _side(self, wanted: int | None) -> int:
        return wanted if wanted and self.resizable else self.side


SEEDED = {
    "mnist": SeededNetwork("MNIST", mnist.declare, 1, 28, (0, 1)),
    "squeezenet": SeededNetwork("SqueezeNet", squeezenet.declare, 3, 224, (-2, 2)),
    "style": SeededNetwork(
        "Style transfer", style_transfer.declare, 3, 720, (0, 255), resizable=True
    ),
    "mobilenet": SeededNetwork(
        "MobileNetV2",
        mobilenet.declare,
        3,
        224,
        (-2, 2),
        gains={"batchnorm2_gamma": 0.55, "pred_weight": 0.5},
    ),
    "super_resolution": SeededNetwork(
        "Super-resolution", super_resolution.declare, 1, 224, (0, 1), resizable=True
    ),
    "resnet50": SeededNetwork(
        "ResNet-50",
        functools.partial(resnet.declare, depth=50),
        3,
        224,
        (-2, 2),
        gains={"bn3.weight": 0.2, "fc.weight": 0.3},
    ),
}
