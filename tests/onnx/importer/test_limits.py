import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphdsl as dml
from graphdsl import limits
from tests.onnx.importer.oversized import CASES, X, branches, calls, loops, model, run, summed


@pytest.fixture(scope="module")
def outcomes():
    if sys.platform != "linux":
        pytest.skip("the caps need Linux")
    command = [sys.executable, "-m", "tests.onnx.importer.oversized"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert done.returncode == 0, done.stdout + done.stderr
    return {name: outcome for name, _, outcome in map(json.loads, done.stdout.splitlines())}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_an_excess_is_refused_under_a_cap_on_memory_and_time(outcomes, name):
    assert re.match(f"refused: .*{CASES[name][1]}", outcomes[name], re.S)


def test_a_model_at_the_limits_runs():
    assert run(calls(limits.NESTING - 1, "b = next(a)")) == -X
    assert run(branches(limits.NESTING)) == -X
    assert run(loops(1, limits.ROUNDS - 1)) == -X
    widest = "t = Reshape(x, s) y = ReduceSum(t)"
    assert run(model(widest, s=[1] * limits.RANK)).shape == (1,) * limits.RANK


def test_loops_with_no_stated_length_are_counted_as_they_unroll(monkeypatch):
    body = "g (int64 i, bool go, float[1] x) => (more, y) { more = Less(i, n) y = Neg(x) }"
    counting = model(f'y = Loop("", yes, x) <body = {body}>', n=200, yes=True)
    monkeypatch.setattr(limits, "NODES", 100)
    with pytest.raises(dml.UnsupportedError, match="limit of 100 nodes"):
        run(counting)


def test_a_tensor_in_a_function_counts_for_each_call(monkeypatch):
    source = calls(3, "c = Constant<value = float[4] {1, 2, 3, 4}>() t = next(a) b = next(t)")
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 7 * 16)
    assert run(source) == X
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 7 * 16 - 1)
    with pytest.raises(dml.UnsupportedError, match="limit of 111 bytes"):
        run(source)


def test_constants_too_large_to_fold_are_computed_at_binding(monkeypatch):
    source = summed("u = Mul(a, b) t = Cast<to = 1>(u)", a=[[1], [2]], b=np.arange(5))
    monkeypatch.setattr(limits, "FOLDING", 8)
    assert run(source, "cpu") == 31


def test_a_full_stack_is_the_librarys_error():
    def endless():
        endless()

    with (
        pytest.raises(dml.UnsupportedError, match="nested too deeply"),
        limits.reporting_exhaustion("try"),
    ):
        endless()
