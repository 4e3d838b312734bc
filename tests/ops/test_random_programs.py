"""Random nestings of branches and loops, beside Python, in a saved model, a script and ONNX."""

import pickle
import runpy

import numpy as np
import pytest

import graphdsl as dml
from tests.onnx.exporter.checks import open_session
from tests.random_networks import TABLE, WIDTH, random_network
from tests.random_programs import PYTHON, random_program
from tests.support import deferred


@pytest.mark.parametrize("seed", deferred(pytest.mark.exhaustive, range(100), keep=range(5)))
def test_a_random_program_means_what_python_does(seed, tmp_path):
    builder = dml.GraphBuilder("reference")
    inputs = builder.input("a", ["N"], "int64"), builder.input("b", [3], "int64")
    for number, result in enumerate(random_program(seed, inputs)):
        builder.output(f"y{number}", result)
    model, (script, *_) = builder.build(), dml.to_script(builder, tmp_path / "program.py")
    models = model, pickle.loads(pickle.dumps(model)), runpy.run_path(script)["build"]("reference")
    session, random = open_session(dml.to_onnx(builder)), np.random.default_rng(seed)
    for length in (0, 1, 4):
        feed = {"a": random.integers(0, 11, length), "b": random.integers(0, 11, 3)}
        expected = random_program(seed, list(feed.values()), PYTHON)
        for results in (*(x.run(feed).values() for x in models), session.run(None, feed)):
            for result, wanted in zip(results, expected, strict=True):
                np.testing.assert_array_equal(result, wanted, strict=True)


def _stateful(seed, x, y, past, total, *squares):
    """Return a random network's results, and the next `past` and `total`."""
    joined = np.concatenate([past, x])
    results = random_network(seed, [x, y, *[[past, total], [joined]][seed % 2]], squares)
    return results, joined, (total + [x, *results][seed % 4].sum(0)) % 5


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("seed", deferred(pytest.mark.exhaustive, range(60), keep=range(3)))
def test_a_random_network_with_states_and_profiles_gives_numpys_results(seed, device):
    builder, squares = dml.GraphBuilder(device), (TABLE, TABLE[::-1])
    inputs = builder.input("x", ["N", WIDTH]), builder.input("y", [2, WIDTH])
    states = builder.state("past", ["P", WIDTH]), builder.state("total", TABLE.shape)
    stored = builder.weight("w", squares[0]), builder.constant(squares[1])
    results, *updates = _stateful(seed, *inputs, *states, *stored)
    for name, update in zip(["past", "total"], updates, strict=True):
        builder.update(name, update)
    ranges = [[], [(0, 2, 4)], [0, (1, 2, 4)]][seed % 3]
    model = builder.build(
        outputs=results, profiles=[dml.Profile(N=x, P=(0, 4, 20)) for x in ranges]
    )
    context, random = model.create_context(profile=None), np.random.default_rng(seed)
    held = TABLE[:0], np.zeros_like(TABLE)
    for length in (0, 1, 4, 2, 4):
        x, y = (random.integers(0, 5, (rows, WIDTH)).astype("float32") for rows in (length, 2))
        expected, *held = _stateful(seed, x, y, *held, *squares)
        for result, wanted in zip(context(x, y), expected, strict=True):
            np.testing.assert_array_equal(result, wanted, strict=True)
