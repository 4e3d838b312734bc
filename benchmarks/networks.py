"""The networks that are benchmarked, each with a real picture and its ONNX twin for the peers."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import graphdsl as dml
from graphdsl.tools.images import read_picture, resize
from models import imagenet, mnist, mobilenet, squeezenet, style_transfer, super_resolution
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
