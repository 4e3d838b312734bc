"""The sample networks with seeded random weights, for tests that need no published file."""

import math
import os
import zlib

import numpy as np

import graphdsl as dml
from models import mnist, squeezenet, style_transfer

NETWORKS = {"mnist": mnist, "squeezenet": squeezenet, "style_transfer": style_transfer}


def random_weights(name, shape):
    """Values that depend on the name alone, scaled so that no layer's output dies or explodes."""
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    if len(shape) == 4:
        # MNIST's classifier is the one weight whose outputs lie along its last axis.
        outputs = shape[-1] if name == "Parameter193" else shape[0]
        return values * math.sqrt(2 * outputs / values.size)
    is_factor = "_scale" in name or name.endswith(("Mul_B", "gamma", "running_var"))
    return values / 10 + is_factor


def declare(network, device, **sizes):
    """A builder that holds a network. `sizes` are `batch`, and for style `height` and `width`."""
    builder = dml.GraphBuilder(device)
    NETWORKS[network].declare(builder, random_weights, **sizes)
    return builder


def run_onnx(model, batch):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(["output"], {"input": batch})[0]


def random_input(network, batch=1, height=720, width=720):
    """A batch in the range that a network expects. Only style takes `height` and `width`."""
    low, high, shape = {
        "mnist": (0, 1, (1, 28, 28)),
        "squeezenet": (-2, 2, (3, 224, 224)),
        "style_transfer": (0, 255, (3, height, width)),
    }[network]
    return np.random.default_rng(0).uniform(low, high, (batch, *shape)).astype(np.float32)
