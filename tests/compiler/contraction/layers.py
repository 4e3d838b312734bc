"""Seeded layers, and the checks that the tests of fused contractions share."""

import numpy as np

import graphdsl as dml
from graphdsl.backends.cuda.codegen.tiling import CudaTarget
from graphdsl.backends.cuda.simulator import SIMULATED_CARD
from graphdsl.compiler.pipeline import compile_graph
from tests.support import assert_close, build, graph_of, noise

BOUNDS = {"float32": 1e-5, "tf32": 2e-3, "float16": 3e-3}
SYMBOLIC = {
    "declared": ["N", 8, "H", "W"],
    "profiles": [dml.Profile(N=(1, 2, 4), H=(5, 16, 32), W=(5, 16, 32))],
}
"""Arguments of `checked` for small pictures of any size, where a launch is worth saving."""


def conv(x, outputs, window=1, seed=0, groups=1, **options):
    """A convolution with a bias, padded so that it keeps the picture's size unless told not to."""
    window = [window] * (len(x.shape) - 2) if isinstance(window, int) else window
    filter = noise(outputs, x.shape[1] // groups, *window, seed=seed)
    padding = {"start_padding": [x // 2 for x in window], "end_padding": [x // 2 for x in window]}
    bias, scale = noise(outputs, seed=seed), np.float32(filter[0].size ** -0.5)
    return dml.convolution(x, filter * scale, bias, group_count=groups, **padding | options)


def depthwise(x, window=3, seed=0, **options):
    return conv(x, x.shape[1], window, seed, x.shape[1], **options)


def linear(x, outputs, seed=0):
    matrix = noise(x.shape[-1], outputs, seed=seed) * np.float32(x.shape[-1] ** -0.5)
    return x @ matrix + noise(outputs, seed=seed)


def plan_of(network, *shapes, precision="float16", target=None):
    builder = dml.GraphBuilder("reference")
    results = network(*(builder.input(f"x{i}", shape) for i, shape in enumerate(shapes)))
    for number, result in enumerate(results if isinstance(results, tuple) else [results]):
        builder.output(f"y{number}", result)
    target = target or CudaTarget(SIMULATED_CARD, precision)
    return compile_graph(graph_of(builder), target).running


def checked(device, network, x, precision="float32", declared=None, profiles=()):
    """The model of `network`, once its results have been compared with the reference's."""
    model = build(device, network, declared or x, precision=precision, profiles=profiles)
    results, expected = model(x), build("reference", network, x)(x)
    pairs = (
        zip(results, expected, strict=True) if isinstance(results, tuple) else [(results, expected)]
    )
    for pair in pairs:
        assert_close(*pair, BOUNDS[precision])
    return model
