"""Random nestings of branches and loops, beside Python, in a saved model, a script and ONNX."""

import pickle
import runpy

import numpy as np
import pytest

import graphdsl as dml
from tests.onnx.exporter.checks import open_session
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
