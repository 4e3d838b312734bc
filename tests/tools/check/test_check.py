import json

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cpu import executable
from graphdsl.backends.cpu.codegen import expansions
from graphdsl.ir.scalar import call, constant, select
from graphdsl.tools.workload import Workload
from tests.random_graphs import declare_random_network
from tests.support import build, noise, with_arena


@pytest.mark.parametrize("seed", range(6))
def test_a_sound_model_passes_kernel_by_kernel(device, seed):
    builder = dml.GraphBuilder(with_arena(device))
    data = declare_random_network(builder, seed, symbolic=seed % 3 == 0)
    model = builder.build()
    report = dml.check(model, data)
    assert report.ok and report, report
    assert list(report.outputs) == ["last", "other"]
    if device.name != "reference":
        assert [x.name for x in report.kernels] == [x.name for x in model.kernels]


def test_loops_profiles_and_the_debug_layer_are_followed(compiling_device):
    builder = dml.GraphBuilder(dml.Device(compiling_device.name, use_debug_layer=True))
    x = dml.take(builder.input("x", [9, 2, 4]), builder.input("places", ["T"], "int64"), 0)
    builder.output("y", dml.lstm(x, noise(1, 12, 4), noise(1, 12, 3)).sequence)
    report = dml.check(builder.build(profiles=[dml.Profile(T=(1, 3, 5))]))
    assert report.ok, report
    assert sum(x.error is not None for x in report.kernels) > 1


def test_the_operator_that_makes_a_nan_is_named_inside_its_kernel(device):
    model = build(device, lambda x: dml.log(x @ noise(4, 4), name="culprit") * 2 + 1, [3, 4])
    report = dml.check(model, noise(3, 4))
    assert (report.ok, report.problem, report.operator) == (False, "nan", "culprit")
    assert "log 'culprit' (test_check.py:" in str(report)
    json.dumps(report.to_dict(), allow_nan=False)


def test_a_nan_that_was_given_is_traced_to_its_input(device):
    report = dml.check(build(device, lambda x: x + 1, [2]), np.array([1, np.nan]))
    assert (report.problem, report.operator) == ("nan", "x0")


def test_a_nan_that_is_never_chosen_and_an_infinite_mask_are_no_fault(compiling_device):
    model = build(compiling_device, lambda x: dml.where(x > 0, dml.log(x), -np.inf), [9])
    assert dml.check(model, noise(9))


def test_an_overflow_of_half_storage_is_named(cuda_device):
    def network(x):
        grown = dml.multiply(x @ noise(16, 16), 1e5, name="culprit")
        return dml.activation_relu(grown) @ noise(16, 16) * 1e-5

    assert dml.check(build(cuda_device, network, [8, 16]))
    report = dml.check(build(cuda_device, network, [8, 16], precision="float16"))
    assert (report.problem, report.operator) == ("overflow", "culprit")


def test_an_overflow_of_a_half_tensor_is_named(device):
    model = build(device, lambda x: dml.exp(x, name="culprit") + 1, np.ones(2, np.float16))
    report = dml.check(model, np.array([1, 20], np.float16))
    assert (report.problem, report.operator) == ("overflow", "culprit")


def test_a_wrong_formula_is_found_inside_its_kernel(monkeypatch):
    monkeypatch.setitem(expansions._EXPANSIONS, "tanh", lambda x: x * 0.5)
    monkeypatch.setattr(executable, "_GENERATORS", "with a wrong tanh")

    def network(x):
        return dml.tanh(abs(x @ noise(8, 8)) @ noise(8, 8) + 1, name="culprit") * 3 + 1

    model = build("cpu", network, [4, 8])
    report = dml.check(model)
    assert (report.problem, report.operator) == ("diverges", "culprit")
    assert report.kernel == model.kernels[1].name
    assert report.kernels[0].error < 1e-6


def requantised(x):
    """Each odd input gives a tie, which float32 may put on either side."""
    filter = dml.dequantize_linear(np.array(np.eye(32, dtype=np.int8), like=x), 0.3)
    codes = dml.quantize_linear(dml.dequantize_linear(x, 0.7) @ filter, 0.42, name="culprit")
    return dml.dequantize_linear(codes, 0.42) @ noise(32, 4)


CODES = np.arange(256, dtype=np.uint8).reshape(8, 32)


def test_a_step_at_a_tie_is_no_fault():
    report = dml.check(build("cpu", requantised, CODES), CODES)
    assert report.ok and report.tolerance == 1e-4, report
    assert report.outputs["output_0"] > 1e-3


def test_one_step_that_is_not_at_a_tie_is_a_fault(monkeypatch):
    def wrong(x):
        return call("floor", x + select(abs(x - 50) < 0.1, constant(1.5, x.dtype), 0.5))

    monkeypatch.setitem(expansions._EXPANSIONS, "rint", wrong)
    monkeypatch.setattr(executable, "_GENERATORS", "with a wrong rint")
    report = dml.check(build("cpu", requantised, CODES), CODES)
    assert (report.problem, report.operator) == ("diverges", "culprit")


def test_ties_do_not_excuse_a_run_that_differs_from_its_kernels(monkeypatch):
    run = Workload.run
    monkeypatch.setattr(Workload, "run", lambda self: [x * 1.0003 for x in run(self)])
    report = dml.check(build("cpu", requantised, CODES), CODES)
    assert (report.problem, report.kernel) == ("diverges", None)


def test_errors_that_only_add_up_are_reported(cuda_device):
    def network(x):
        for _ in range(12):
            x = x @ (noise(16, 16) / 4)
        return x

    model = build(cuda_device, network, [8, 16], precision="float16")
    passed = dml.check(model)
    each, together = max(x.error for x in passed.kernels), passed.outputs["output_0"]
    report = dml.check(model, tolerance=(each + together) / 2)
    assert (report.problem, report.kernel) == ("diverges", None)


@pytest.mark.parametrize("tolerance", [-1, float("nan")])
def test_a_tolerance_that_nothing_could_meet_is_refused(tolerance):
    builder = dml.GraphBuilder("reference")
    builder.output("y", builder.input("x", [2]) * 2)
    with pytest.raises(dml.ArgumentError, match="tolerance must be 0 or more"):
        dml.check(builder, tolerance=tolerance)


def test_half_data_that_is_only_widened_is_held_to_single_precision(device):
    builder = dml.GraphBuilder(device)
    builder.output("y", builder.input("x", [8, 16], "float16").astype("float32") @ noise(16, 8))
    report = dml.check(builder)
    assert report.ok and report.tolerance == 1e-4, report
