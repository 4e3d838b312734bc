"""The tools on models with sizes from data, branches and loops."""

import numpy as np
import onnx
import pytest

import graphdsl as dml
from graphdsl.backends.cpu import executable
from graphdsl.backends.cpu.codegen import expansions
from graphdsl.backends.cpu.probe import CpuProbe
from graphdsl.onnx import backend
from graphdsl.runtime.accuracy import relative_error
from tests import staged
from tests.staged import FEEDS, MATRIX
from tests.support import assert_close, noise

PRODUCT = 2 * MATRIX.size
"""The FLOPs of one row times the matrix."""


@pytest.mark.parametrize("network", staged.NETWORKS)
def test_every_stage_is_checked_and_measured(network):
    model, cost = staged.declare(network, "cpu").build(), dml.CostModel()
    names = {x.name for x in model.kernels}
    for feed in FEEDS:
        report = dml.check(model, feed)
        assert report.ok, report
        counted = cost.profile_measure(model, feed, fetch_cost_list=["memory"])
        assert {x.name for x in report.kernels} == {x.name for x in counted.kernels} <= names
    assert {x.name for x in cost.estimate(model, N=3).kernels} <= names


def test_a_nan_in_a_late_round_is_found_and_one_in_the_other_arm_is_not(device):
    def network(builder, x, n):
        def step(total, row):
            return total + dml.cond(n > 0, lambda: dml.log(row, name="log"), lambda: row), None

        return dml.scan(step, np.zeros(4), x)[:1]

    model, x = staged.declare(network, device).build(), np.ones((3, 4), "float32")
    x[2, 1] = -1
    assert dml.check(model, {"x": x, "n": 0}).ok
    report = dml.check(model, {"x": x, "n": 1})
    assert (report.problem, report.operator) == ("nan", "log")
    assert report.kernels[-1].name == report.kernel


def test_a_wrong_formula_is_found_in_a_loop(monkeypatch):
    monkeypatch.setitem(expansions._EXPANSIONS, "tanh", lambda x: x * 0.5)
    monkeypatch.setattr(executable, "_GENERATORS", "with a wrong tanh")
    report = dml.check(staged.declare(staged.scanned, "cpu"), FEEDS[0])
    assert report.problem == "diverges"
    assert "tanh" in report.operator


def test_a_state_and_a_profile_are_checked_and_measured():
    builder = dml.GraphBuilder("cpu")
    x, past = builder.input("x", ["N"]), builder.state("past", ["P"])
    joined = builder.update("past", np.concatenate([past, x]))
    builder.output("y", joined[: dml.size_from((past > 0).sum())] * 2)
    model = builder.build(profiles=[dml.Profile(N=2, P=(0, 4, 8))])
    feed = {"x": noise(2), "past": np.array([1, -1, 1], "float32")}
    assert dml.check(model, feed).ok
    cost = dml.CostModel().profile_measure(model, feed, repeats=1)
    assert cost.sizes == {"N": 2, "P": 3, "u0": 2}
    assert (cost.memory["inputs"], cost.memory["outputs"]) == (8, 8)


def test_a_kernel_is_charged_for_every_round(monkeypatch):
    timed = CpuProbe.time_launches
    monkeypatch.setattr(CpuProbe, "time_launches", lambda self: [0.001] * len(timed(self)))
    model = staged.declare(staged.growing, "cpu").build()
    cost = dml.CostModel().profile_measure(model, FEEDS[3], repeats=1)
    assert {round(x.time_ms) for x in cost.kernels} == {1, 7}
    assert sum(x.time_ms for x in cost.operators) >= 7
    assert cost.flops == 7 * PRODUCT
    assert cost.sizes["u0"] == 2 + 6


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_unfused_operators_are_measured_on_the_path_that_is_taken(device):
    builder = staged.declare(staged.branch, device)
    for feed, is_product in [(FEEDS[0], True), (FEEDS[3], False)]:
        cost = dml.CostModel().profile_measure(builder, feed, fused=False, repeats=1)
        timed = {x.kind for x in cost.operators if x.time_ms}
        assert timed & {"matmul", "exp"} == {"matmul" if is_product else "exp"}
        assert cost.flops == PRODUCT * is_product


def test_an_estimate_says_what_it_assumes():
    def estimate(network, **sizes):
        return dml.CostModel().estimate(staged.declare(network, "cpu"), **sizes)

    def uneven(builder, x, n):
        return [dml.cond(n > 0, lambda: x, lambda: x @ builder.weight("w", MATRIX) @ MATRIX)]

    assert estimate(staged.cut, N=9, u0=5).flops == 5 * PRODUCT
    assert [estimate(staged.scanned, N=x).flops for x in (0, 9)] == [0, 9 * PRODUCT]
    assert ", if " not in estimate(staged.scanned).method
    loop, branch = estimate(staged.growing), estimate(uneven, N=1000)
    assert (loop.flops, branch.flops) == (PRODUCT, 2000 * PRODUCT)
    assert loop.method.endswith("if each loop with a condition takes one round")
    assert branch.method.endswith("if each branch goes its slower way")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_weights_and_activations_in_a_loop_and_its_arms_are_quantised(dtype):
    def network(builder, x, n):
        a, b = (builder.weight(name, MATRIX.astype(dtype)) for name in "ab")

        def step(state, row):
            state = dml.cond(n < 9, lambda: (state / 2 + row) @ a, lambda: (x[n - 9] / 50) @ b)
            return state, state

        return dml.scan(step, x[0], x)[1:]

    builder, x = staged.declare(network, "cpu", dtype), noise(6, 4).astype(dtype)
    samples = [{"x": x, "n": 0}, {"x": x[::-1], "n": 1}]
    quantised = dml.quantize(builder, calibration=samples, progress=False)
    kinds = [x.kind for x in quantised.operators]
    # No sample takes the second arm, so its activation has no range, and stays as it is.
    assert (kinds.count("dequantize_linear"), kinds.count("quantize_linear")) == (3, 1)
    before, after = builder.build(), quantised.build()
    for n in (0, 10):
        assert 0 < relative_error(after(x, n), before(x, n)) < 0.03


def test_calibration_allows_for_empty_tensors_and_sizes_that_rounding_changes():
    def network(builder, x, n):
        y = x[: dml.size_from(n)] @ builder.weight("w", MATRIX)
        return y, np.arange(dml.size_from(abs(y * 1e4).sum().astype("int64")), like=x)

    report = dml.quantize(staged.declare(network), calibration=FEEDS, progress=False).report
    assert report.output_errors["y0"] < 0.03
    assert report.output_errors["y1"] == np.inf


@pytest.mark.parametrize("network", [staged.cut, staged.branch, staged.growing])
def test_a_session_and_onnxs_interface_run_an_exported_file(network, tmp_path):
    builder, session = staged.declare(network), dml.Session()
    onnx.save(exported := dml.to_onnx(builder), tmp_path / "model.onnx")
    session.load(session.convert(tmp_path, "model"))
    assert session.get_output_info()["y0"][0] == -1
    model, prepared = builder.build(), backend.prepare(exported, "reference")
    for feed in FEEDS:
        expected = model.run(feed).values()
        for results in (session.infer(feed).values(), prepared.run(feed)):
            for result, wanted in zip(results, expected, strict=True):
                assert result.shape == wanted.shape
                assert_close(result, wanted)


def test_compute_binds_a_strided_input_that_decides_a_branch(device):
    builder = dml.GraphBuilder(device)
    x = dml.input_tensor(builder, 0, dml.TensorDesc("float32", [2, 2], strides=[1, 2]))
    y = dml.cond(x[0, 1] > 0, lambda: x, lambda: x[:1])
    model, data = builder.build(outputs=[y]), np.arange(4, dtype="float32")
    for given, expected in [(data, [[0, 2], [1, 3]]), (-data, [[0, -2]])]:
        (result,) = device.compute(model, [dml.Binding(x, given)], [y])
        assert np.array(result).tolist() == expected
