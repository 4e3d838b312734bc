"""The rows of the table: a network at one size, and the speed that is asked of it."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

import graphdsl as dml
from benchmarks.networks import NETWORKS, SEEDED
from benchmarks.sizes import FAMILIES, minilm_file
from benchmarks.speech import piper_file, utterance
from models.weights import Array

Inputs = Mapping[str, Array]

MEAN_TARGET = 2.0
"""For the geometric mean over the samples, which are `NETWORKS`."""


@dataclass(frozen=True)
class Case:
    title: str
    target: float
    """The least speed over that of the faster peer."""
    builder: Callable[[dml.Device], dml.GraphBuilder]
    inputs: Callable[[], Inputs]
    published: Callable[[], bytes] | None = None
    """Its ONNX file. Without one, the peers run what `to_onnx` writes."""

    def build(self, threads: int) -> dml.Model:
        return self.builder(dml.Device("cpu", threads=threads)).build()

    def onnx(self) -> bytes:
        """With the inputs' sizes fixed, so that the peers know as much as graphdsl does."""
        import onnx

        if self.published:
            model = onnx.load_from_string(self.published())
        else:
            model = dml.to_onnx(self.builder(dml.Device("reference")))
        inputs = self.inputs()
        for declared in model.graph.input:
            if declared.name in inputs:
                axes = declared.type.tensor_type.shape.dim
                for axis, size in zip(axes, inputs[declared.name].shape, strict=True):
                    axis.dim_value = size
        serialized: bytes = model.SerializeToString()
        return serialized


def _sample(name: str, target: float) -> Case:
    network = NETWORKS[name]
    return Case(
        network.title,
        target,
        network.builder,
        lambda: {"input": np.ascontiguousarray(network.input())},
        network.onnx,
    )


def _resnet(batch: int) -> Case:
    network = SEEDED["resnet50"]
    return Case(
        f"{network.title}, batch {batch}",
        1.3,
        functools.partial(network.builder, batch=batch),
        lambda: {"input": network.input(batch)},
    )


def _minilm(tokens: int) -> Case:
    family = FAMILIES["minilm"]
    return Case(
        f"{family.title}, {tokens} tokens",
        1.0,
        lambda device: family.declare(device, 1, tokens),
        lambda: family.inputs(1, tokens),
        lambda: minilm_file().read_bytes(),
    )


CASES = {
    "style": _sample("style", 2.0),
    "super_resolution": _sample("super_resolution", 2.0),
    "squeezenet": _sample("squeezenet", 1.35),
    "mobilenet": _sample("mobilenet", 1.2),
    "mnist": _sample("mnist", 1.2),
    "resnet50": _resnet(1),
    "resnet50_batch8": _resnet(8),
    "minilm": _minilm(128),
    "piper": Case(
        "Piper, 100 phonemes",
        1.0,
        lambda device: dml.from_onnx(piper_file(), device),
        lambda: utterance(100),
        lambda: piper_file().read_bytes(),
    ),
}
