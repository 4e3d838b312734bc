import json
from xml.etree import ElementTree

import numpy as np
import pytest

import graphdsl as dml
from benchmarks.networks import NETWORKS
from graphdsl.backends.cpu.probe import CpuProbe
from tests.ops.checks import refused
from tests.support import noise, published_folder

PRODUCTS = 2 * 8 * 3 * 3 * 3 * 6 * 6


def declare(device):
    builder = dml.GraphBuilder(device)
    x = builder.input("x", ["N", 3, 8, 8])
    dml.exp(x, name="unused")
    filters = dml.negate(builder.weight("w", noise(8, 3, 3, 3)), name="early")
    y = dml.activation_relu(dml.convolution(x, filters, name="conv"), name="relu")
    builder.output("y", dml.max_pooling(y, [2, 2], name="pool").values)
    return builder


def measure(subject, **options):
    return dml.CostModel().profile_measure(subject, sizes={"N": 2}, repeats=3, **options)


@pytest.mark.parametrize("fused", [True, False])
def test_kernels_and_operators_account_for_the_same_time(device, fused):
    cost = measure(declare(device).build(), fused=fused)
    times = [cost.get_op_time_ms(place) for place in range(5)]
    assert times == [cost.get_op_time_ms(x) for x in ("unused", "early", "conv", "relu", "pool")]
    assert times[:2] == [0, 0]
    assert sum(times) == pytest.approx(sum(kernel.time_ms for kernel in cost.kernels))
    assert cost.get_whole_time_ms() > 0
    assert cost.flops == sum(kernel.flops for kernel in cost.kernels) == 2 * PRODUCTS
    assert len(cost.kernels) == (2 if fused and device.name != "reference" else 3)


def test_contractions_that_share_a_kernel_each_get_a_share_of_it(cuda_device):
    builder = dml.GraphBuilder(cuda_device)
    x = builder.input("x", [1, 8, 6, 6])
    for name, outputs in (("narrow", 8), ("wide", 24)):
        builder.output(f"{name}_y", dml.convolution(x, noise(outputs, 8, 1, 1), name=name))
    cost = dml.CostModel().profile_measure(builder.build(), repeats=1)
    assert [kernel.flops for kernel in cost.kernels] == [2 * 36 * 8 * 32]
    assert cost.get_op_time_ms("wide") == pytest.approx(3 * cost.get_op_time_ms("narrow"))


def test_a_fused_kernels_time_is_shared_by_arithmetic(monkeypatch):
    monkeypatch.setattr(CpuProbe, "time_launches", lambda self: [0.055, 0.002])
    cost = measure(declare("cpu"))
    assert [cost.get_op_time_ms(x) for x in ("conv", "relu", "pool")] == pytest.approx([54, 1, 2])


def test_a_loop_counts_all_its_rounds(compiling_device):
    builder = dml.GraphBuilder(compiling_device)
    x = builder.input("x", ["N", 2, 4])
    builder.output("y", dml.rnn(x, noise(1, 8, 4), noise(1, 8, 8)).sequence)
    assert measure(builder).flops == 2 * (2 * 2 * 8 * (4 + 8))


def test_memory_is_that_of_the_plan():
    cost = measure(declare("cpu"), fetch_cost_list=["memory"])
    assert (cost.memory["inputs"], cost.memory["outputs"]) == (4 * 2 * 3 * 64, 4 * 2 * 8 * 25)
    assert cost.memory["arena"] == 4 * 2 * 8 * 36
    assert cost.memory["weights"] >= 4 * 8 * 27
    assert cost.get_peak_memory_bytes() == sum(cost.memory.values())
    with refused(dml.ArgumentError, "nothing was timed"):
        cost.get_whole_time_ms()


def test_an_estimate_runs_nothing_and_follows_the_sizes(device, monkeypatch):
    model = declare(device).build(profiles=[dml.Profile(N=(1, 4, 10**4))])
    monkeypatch.delattr("graphdsl.runtime.engine.Engine._execute")
    monkeypatch.delattr("graphdsl.runtime.engine.Engine.trace")
    usual, large = dml.CostModel().estimate(model), dml.CostModel().estimate(model, N=10**4)
    assert (usual.flops, large.flops) == (4 * PRODUCTS, 10**4 * PRODUCTS)
    assert large.bytes > 10**4 * 4 * (3 * 64 + 8 * 25)
    assert large.get_whole_time_ms() > usual.get_whole_time_ms() > 0
    assert "estimate" in str(large)


@pytest.mark.parametrize(
    ("name", "gflop", "digits"),
    [
        ("mnist", 0.002, 3),
        ("squeezenet", 0.7, 2),
        pytest.param("mobilenet", 0.86, 2, marks=pytest.mark.slow),
        ("super_resolution", 6, 1),
        pytest.param("style", 40.7, 1, marks=pytest.mark.slow),
    ],
)
def test_the_samples_have_their_known_flops(name, gflop, digits):
    published_folder()
    cost = dml.CostModel().estimate(NETWORKS[name].builder("cpu"))
    assert round(cost.flops / 1e9, digits) == gflop


def test_the_simulators_time_is_not_passed_off_as_a_gpus(tmp_path):
    cost = measure(declare("cuda-sim"))
    cost.save_trace(tmp_path / "trace.json")
    views = str(cost), cost._repr_html_(), cost.to_dict()["method"]
    assert all("says nothing" in x for x in (*views, (tmp_path / "trace.json").read_text()))
    with refused(dml.ArgumentError, "no roofline"):
        cost.plot_roofline()


def test_results_print_plot_and_export(tmp_path):
    cost = measure(declare("reference"), device="CPU")
    assert [line.split()[0] for line in str(cost).splitlines()[3:]] == [
        "Kernel",
        "contract_0",
        "reduce_1",
    ]
    assert json.loads(json.dumps(cost.to_dict()))["kernels"][0]["operators"] == ["conv", "relu"]
    for picture in (cost.plot(), cost.plot_roofline()):
        picture.save(tmp_path / "plot.svg")
        assert "contract_0" in "".join(
            ElementTree.parse(tmp_path / "plot.svg").getroot().itertext()
        )
    cost.save_trace(tmp_path / "trace.json")
    _, first, second = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (first["ts"], first["dur"]) == (0, second["ts"]) == (0, 1000 * cost.kernels[0].time_ms)


def test_a_builders_weights_without_values_are_made_up():
    builder = dml.GraphBuilder("cpu")
    desc = dml.TensorDesc(dml.FLOAT32, dml.TensorFlags.OWNED_BY_DML, [4, 5])
    builder.output("y", builder.input("x", ["N", 4]) @ dml.input_tensor(builder, 1, desc))
    assert measure(builder).flops == 2 * 2 * 4 * 5
    with refused(dml.ArgumentError, "bind them first"):
        measure(builder.build())


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"fetch_cost_list": ["energy"]}, "'time', 'memory'"),
        ({"inputs": {"z": np.ones(1)}}, "no input 'z'"),
        ({"inputs": noise(1, 3, 8, 8), "sizes": {"N": 1}}, "not both"),
        ({"sizes": {"M": 1}}, "symbols are ['N']"),
        ({"repeats": 0}, "at least 1"),
    ],
)
def test_bad_arguments_are_refused(options, phrase):
    with refused(dml.ArgumentError, phrase):
        dml.CostModel().profile_measure(declare("cpu"), **options)


@pytest.mark.parametrize("operator", [5, -1, "nothing"])
def test_an_unknown_operator_is_refused(operator):
    with pytest.raises(dml.ArgumentError):
        dml.CostModel().estimate(declare("cpu")).get_op_time_ms(operator)


def test_a_gather_is_charged_for_the_rows_that_it_reads():
    builder = dml.GraphBuilder("cpu")
    table, ids = builder.input("table", [50_000, 64]), builder.input("ids", [10], "int64")
    builder.output("rows", dml.take(table, ids, 0, "clamp"))
    (kernel,) = dml.CostModel().estimate(builder).kernels
    assert kernel.bytes == 10 * 8 + 2 * 10 * 64 * 4


def test_a_run_too_short_to_share_is_not_estimated_to_gain_from_threads():
    def estimate(threads, length):
        builder = dml.GraphBuilder(dml.Device("cpu", threads=threads))
        builder.output("y", -builder.input("x", [length]))
        return dml.CostModel().estimate(builder).get_whole_time_ms()

    assert estimate(2, 1000) == pytest.approx(estimate(1, 1000))
    assert estimate(2, 10**9) == pytest.approx(estimate(1, 10**9) / 2, rel=0.01)


def estimated_ms(network, *inputs, threads=1):
    builder = dml.GraphBuilder(dml.Device("cpu", threads=threads))
    builder.output("y", network(*(builder.input(f"x{i}", *x) for i, x in enumerate(inputs))))
    return max(x.time_ms for x in dml.CostModel().estimate(builder).kernels)


def test_a_scatter_is_charged_for_each_step_and_gains_nothing_from_threads():
    inputs = ([9], "int8"), ([10**7], "int8"), ([10**7], "int8")
    alone = estimated_ms(dml.scatter_elements, *inputs)
    assert alone >= 5
    assert estimated_ms(dml.scatter_elements, *inputs, threads=2) == pytest.approx(alone)


def test_a_product_is_estimated_at_the_peak_for_its_type():
    single, double = (
        estimated_ms(dml.matmul, ([2048, 512], x), ([512, 512], x)) for x in ("float32", "float64")
    )
    assert double == pytest.approx(2 * single, rel=0.01)
