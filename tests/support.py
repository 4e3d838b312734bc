"""What the tests share."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cpu.codegen.machine import host
from graphdsl.backends.cpu.contraction.ranking import CpuTarget
from graphdsl.backends.cuda.codegen.tiling import CudaTarget
from graphdsl.backends.cuda.simulator import SIMULATED_CARD
from graphdsl.compiler.pipeline import compile_graph
from graphdsl.ops.core.expression import scope_of, tensor_of
from graphdsl.runtime.device import backend_of


def relative_error(result, expected):
    """`|result - expected| / |expected|`, Euclidean."""
    result, expected = np.asarray(result, np.float64), np.asarray(expected, np.float64)
    assert result.shape == expected.shape
    return np.linalg.norm(result - expected) / (np.linalg.norm(expected) or 1)


def assert_close(result, expected, tolerance=1e-5):
    error = relative_error(result, expected)
    assert error <= tolerance, f"the relative error is {error:.2e}"


def noise(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def build(device, network, *inputs, **options):
    """A model of `network(*expressions)`. Each input is an array to imitate, or a shape."""
    builder = dml.GraphBuilder(device)
    expressions = [
        builder.input(f"x{i}", getattr(x, "shape", x), getattr(x, "dtype", "float32"))
        for i, x in enumerate(inputs)
    ]
    results = network(*expressions)
    outputs = list(results) if isinstance(results, tuple | list) else [results]
    return builder.build(outputs=outputs, **options)


def run(device, network, *arrays, precision="float32"):
    """The results of `network` on `arrays`, in buffers that were poisoned first.

    On the reference they come from a saved copy, which shows that every operator's record is whole.
    """
    model = build(device, network, *arrays, precision=precision)
    first = model(*arrays)
    if model.device.name == "reference":
        model = pickle.loads(pickle.dumps(model))
    buffers = tuple(np.empty_like(x) for x in (first if isinstance(first, tuple) else [first]))
    for buffer in buffers:
        buffer.reshape(-1).view(np.uint8).fill(0xFF)
    return model(*arrays, out=buffers)


def with_arena(device):
    """A device like this one whose temporaries share an arena, which the simulator's do not."""
    twin = dml.Device(device.name)
    backend_of(twin).isolated = False
    return twin


def network_of(builder):
    outputs = {name: tensor_of(x) for name, x in builder.outputs.items()}
    return scope_of(next(iter(builder.outputs.values()))).graph.extract(outputs)


def graph_of(builder):
    """The primitives behind a builder's outputs."""
    return network_of(builder).graph


TARGETS = {"cpu": CpuTarget(host()), "cuda": CudaTarget(SIMULATED_CARD, "float32")}


def planned_kernels(builder, target):
    """What a run would launch. No code is generated, which takes far longer."""
    return compile_graph(graph_of(builder), target).running.kernels


def deferred(mark, cases, *, keep):
    """Parameters for a test. All but those in `keep` get the mark of a longer suite."""
    assert set(keep) < set(cases)
    return [
        pytest.param(*(x if isinstance(x, tuple) else [x]), marks=[] if x in keep else mark)
        for x in cases
    ]


def in_turn(mark, settings, cases):
    """Parameters `(setting, *case)` for every pair, of which each case keeps one without `mark`.

    The settings take turns: with settings a, b and cases 1, 2, 3, the main suite runs (a, 1),
    (b, 2) and (a, 3). There must be enough cases for it to run every setting.
    """
    assert len(cases) >= len(settings)
    return [
        pytest.param(
            setting,
            *(case if isinstance(case, tuple) else [case]),
            marks=[] if number % len(settings) == turn else mark,
        )
        for number, case in enumerate(cases)
        for turn, setting in enumerate(settings)
    ]


def missing(reason):
    """Skip a test for want of something that CI always has."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def published_folder():
    return _folder("GRAPHDSL_DATA", "the published weights")


def onnx_folder():
    return _folder("GRAPHDSL_ONNX", "the samples' ONNX files")


def _folder(variable, contents):
    folder = os.environ.get(variable)
    if not folder or not Path(folder).is_dir():
        missing(f"{variable} does not name a folder with {contents}")
    return Path(folder)
