import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphdsl as dml
from tests import staged
from tests.onnx.importer.test_networks import FILES, PUBLISHED, SAMPLES, minilm, sentences
from tests.onnx.support import onnx_runtime
from tests.random_graphs import declare_random_network
from tests.support import assert_close, deferred, missing, noise, onnx_folder

PROJECT = Path(__file__).parents[3] / "pyproject.toml"


def assert_passes_ruff(folder):
    """Both with ruff's own settings and with this project's, whose lines are longer."""
    ruff = shutil.which("ruff", path=Path(sys.executable).parent) or shutil.which("ruff")
    if not ruff:
        missing("ruff is not installed")
    for settings in (["--isolated"], ["--config", PROJECT]):
        for command in (["check"], ["format", "--diff"]):
            arguments = [ruff, *command, "--no-cache", *settings, folder]
            result = subprocess.run(arguments, capture_output=True, text=True)
            assert result.returncode == 0, result.stdout + result.stderr


def rewritten(source, path, device="reference"):
    dml.to_script(source, path)
    return runpy.run_path(str(path))["build"](device)


def assert_reproduces(builder, path, inputs):
    original, copy = builder.build(), rewritten(builder, path)
    assert repr(copy) == repr(original)
    assert copy.weights.keys() == original.weights.keys()
    results = copy.run(inputs)
    for name, expected in original.run(inputs).items():
        np.testing.assert_array_equal(results[name], expected, strict=True)


@pytest.mark.parametrize(
    ("folder", "name"),
    deferred(
        pytest.mark.slow,
        FILES,
        keep=[("onnx", "mnist"), ("onnx", "superres"), ("published", "mnist")],
    ),
)
def test_the_sample_files_match_onnx_runtime(tmp_path, folder, name):
    path = (onnx_folder() if folder == "onnx" else onnx_folder().parent / folder) / f"{name}.onnx"
    if not path.exists():
        missing(f"there is no {path}")
    shape, _, largest = (SAMPLES if folder == "onnx" else PUBLISHED)[name]
    builder = dml.from_onnx(path, "reference")
    ((input_name, declared),) = builder.inputs.items()
    x = np.random.default_rng(0).uniform(0, largest, shape).astype(declared.dtype)
    model = rewritten(builder, tmp_path / "network.py", "cpu")
    assert model.inputs[input_name].sizes == list(declared.shape)
    (expected,) = onnx_runtime(path)({input_name: x}).values()
    assert_close(model(x), expected, 1e-2 if x.dtype == np.float16 else 1e-4)
    assert_passes_ruff(tmp_path)


@pytest.mark.slow
def test_a_transformer_matches_onnx_runtime_at_any_length(tmp_path):
    model = rewritten(dml.from_onnx(minilm(), "reference"), tmp_path / "network.py", "cpu")
    for inputs in (sentences(3, 37), sentences(1, 2)):
        (expected,) = onnx_runtime(minilm())(inputs).values()
        assert_close(model.run(inputs)["last_hidden_state"], expected, 1e-4)
    assert_passes_ruff(tmp_path)


def test_random_graphs_are_reproduced_exactly(tmp_path):
    for seed in range(40):
        builder = dml.GraphBuilder("reference")
        data = declare_random_network(builder, seed, symbolic=seed % 2 == 0)
        assert_reproduces(builder, tmp_path / f"graph{seed}.py", {"x": data})
    assert_passes_ruff(tmp_path)


def test_a_script_reads_like_one_written_by_hand(tmp_path):
    builder = dml.GraphBuilder("reference")
    x = builder.input("image", ["N", 3, 8, 8])
    x = dml.convolution(x, builder.weight("filters", noise(4, 3, 3, 3)), strides=[1, 1])
    builder.output("y", (x * 0.1)[:, ::2].reshape(x.shape[0], -1))
    script, weights = dml.to_script(builder, tmp_path / "network.py")
    expected = """
    image = builder.input("image", ["N", 3, 8, 8])
    convolution_0 = dml.convolution(image, weight("filters"))  # [N, 4, 6, 6]
    multiply_1 = convolution_0 * 0.1
    subscript_2 = multiply_1[:, ::2]  # [N, 2, 6, 6]
    n = size("N")
    reshape_3 = subscript_2.reshape(n, -1)  # [N, 72]
    builder.output("y", reshape_3)
"""
    assert expected in script.read_text()
    with np.load(weights, allow_pickle=False) as arrays:
        assert list(arrays) == ["filters"]


def test_names_stay_text(tmp_path):
    names = ['"); raise SystemExit #', "a\nraise SystemExit", "\\", "nul\0", "\u202e\ud800", "'\"'"]
    names += ["dml", "builder", "weight", "class", "1", "print", "file", "a", "a.npy", "\u0430"]
    names += ["add_0", "add_1", "constant_40", "many words " * 20, "np.", "size", "l"]
    builder = dml.GraphBuilder("reference")
    weights = [builder.weight(name, noise(2, seed=i)) for i, name in enumerate(names)]
    x = builder.input("import os\r", ["lambda", "\u0430", 2])
    for name, weight in zip(names, weights, strict=True):
        x = dml.activation_tanh(x + weight, name=f"{name} ")
        builder.output(name, x.reshape(x.shape[1], -1))
    assert_reproduces(builder, tmp_path / "network.py", {"import os\r": noise(3, 4, 2)})
    assert_passes_ruff(tmp_path)


def test_operands_keep_their_types(tmp_path):
    builder = dml.GraphBuilder("reference")
    x, count = builder.input("x", ["N", 4], "float16"), builder.input("count", [4], "uint8")
    builder.input("unused", [1])
    double, n = builder.weight("double", np.arange(4) / 3), x.shape[0]
    results = [
        *(x * builder.constant(0.1, "float32"), x * 0.1, x * double, double * 0.1, (-2) ** count),
        *(count + 200, count + builder.constant(200, "int64"), count + 300, count / 3, x**-2, -x),
        *(n * x, count * n, builder.constant(2, "int64") * n, builder.constant(1.5) + 2),
        *(dml.max(x, -np.inf), x + np.nan, x > 0, dml.where(x == 0, True, False), x[n - 1 :]),
        *(dml.divide(count, 2), x + builder.constant(np.zeros((0, 1, 4), "float32")), x[()]),
        dml.fill_value_sequence(builder, [n + 1], "int32", n),
        dml.einsum("ij,j->i", x, double),
        builder.constant([2**63 + 1, 0], "uint64"),
        double[1:],
        *(dml.maximum(count, 0), dml.min(count, b=0), dml.mean(count, b=0), x % -3, count % 2),
        *(dml.modulus_truncate(x, 0.5), dml.padding(x, dml.EDGE, 0, [0, -1], [2 - n, 0])),
    ]
    for place, result in enumerate(results):
        builder.output(f"y{place}", result)
    inputs = {"x": noise(3, 4, dtype=np.float16), "count": np.arange(4, dtype=np.uint8) * 3}
    assert_reproduces(builder, tmp_path / "network.py", inputs)
    assert_passes_ruff(tmp_path)


def test_bfloat16_weights_and_constants_keep_their_type(tmp_path):
    builder = dml.GraphBuilder("reference")
    x = builder.input("bfloat16", [3, 40], "bfloat16")
    w = builder.weight("w", noise(40, 40), "bfloat16")
    builder.output("y", x @ w * 0.1 + noise(40) + builder.constant([0.3], "bfloat16"))
    assert_reproduces(builder, tmp_path / "network.py", {"bfloat16": noise(3, 40)})
    assert_passes_ruff(tmp_path)


def test_a_zero_point_keeps_its_type(tmp_path):
    builder = dml.GraphBuilder("reference")
    q, scale = builder.input("q", [256], "uint8"), builder.input("scale", [], "float16")
    builder.output("half", dml.dequantize_linear(q, scale, builder.constant(100.1, "float16")))
    builder.output("integer", dml.dequantize_linear(q, scale, 3))
    inputs = {"q": np.arange(256, dtype=np.uint8), "scale": np.float16(0.5)}
    assert_reproduces(builder, tmp_path / "network.py", inputs)
    assert "(q, scale, 3)" in (tmp_path / "network.py").read_text()


def test_operators_with_several_results(tmp_path):
    builder = dml.GraphBuilder("reference")
    x = builder.input("x", [1, 3, 2, 4])
    gates = noise(1, 1, 6, 4), noise(1, 1, 6, 2)
    results = [
        dml.split(x, 3, [1, 3])[1].transpose(),
        dml.top_k(x, 3, 2)[1],
        dml.max_pooling(x, [2, 2], strides=[1, 1], output_indices=True).indices,
        dml.gru(x, *gates, output_options=dml.OutputOptions.Single).single,
        dml.add(x, x, dml.FusedActivation(dml.OperatorType.ACTIVATION_RELU)),
    ]
    for place, result in enumerate(results):
        builder.output(f"y{place}", result)
    assert_reproduces(builder, tmp_path / "network.py", {"x": noise(1, 3, 2, 4)})
    assert_passes_ruff(tmp_path)


def test_a_model_keeps_its_weights_precision_profiles_and_fixed_sizes(tmp_path):
    builder = dml.GraphBuilder("reference")
    x = builder.input("x", ["N", "M", 2, 3])
    strided = dml.TensorDesc("float32", dml.TensorFlags.OWNED_BY_DML, [2, 3], [1, 2])
    builder.output("y", x * dml.input_tensor(builder, 1, strided))
    model = builder.build(precision="tf32", profiles=[dml.Profile(N=(1, 2, 4), M=(1, 1, 5))])
    unbound = rewritten(builder, tmp_path / "unbound.py")
    for each in (model, unbound):
        each.bind({"input_1": noise(6)})
    model = model.specialize(M=5)
    copy = rewritten(model, tmp_path / "network.py")
    assert (repr(copy), copy.precision, copy.profiles) == (repr(model), "tf32", model.profiles)
    for each in (copy, unbound):
        np.testing.assert_array_equal(each(noise(2, 5, 2, 3)), model(noise(2, 5, 2, 3)))
    assert_passes_ruff(tmp_path)


@pytest.mark.parametrize("taken", ["network.py", "network.npz"])
def test_files_are_overwritten_only_when_asked(tmp_path, taken):
    builder = dml.GraphBuilder("reference")
    builder.output("y", builder.weight("w", noise(3)) + 1)
    (tmp_path / taken).write_text("mine")
    with pytest.raises(dml.ArgumentError, match="exists"):
        dml.to_script(builder, tmp_path / "network.py")
    assert [x.read_text() for x in tmp_path.iterdir()] == ["mine"]
    dml.to_script(builder, tmp_path / "network.py", overwrite=True)
    assert (tmp_path / taken).read_bytes() != b"mine"


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("a.npz", "end with .py"), ("numpy.py", "hide the module"), ("no/a.py", "cannot write")],
)
def test_a_bad_path_is_refused(tmp_path, name, complaint):
    builder = dml.GraphBuilder("reference")
    builder.output("y", builder.input("x", [1]))
    with pytest.raises(dml.ArgumentError, match=complaint):
        dml.to_script(builder, tmp_path / name)


def test_a_view_of_a_double_weight_keeps_the_type_that_it_was_recorded_with(tmp_path):
    builder = dml.GraphBuilder("reference")
    x, w = builder.input("x", ["N", 3]), builder.weight("w", noise(4, 3, dtype=np.float64))
    builder.output("y", x[1:] @ w.T)
    assert_reproduces(builder, tmp_path / "network.py", {"x": noise(3, 3)})
    assert "cast" not in (tmp_path / "network.py").read_text()


def test_sizes_from_data_branches_and_loops_are_reproduced(tmp_path):
    for network in staged.NETWORKS:
        builder, path = staged.declare(network), tmp_path / f"{network.__name__}.py"
        original, copy = builder.build(), rewritten(builder, path)
        for feed in staged.FEEDS:
            for result, expected in zip(
                *(x.run(feed).values() for x in (copy, original)), strict=True
            ):
                np.testing.assert_array_equal(result, expected, strict=True)
    assert_passes_ruff(tmp_path)


def test_a_loop_reads_like_one_written_by_hand(tmp_path):
    builder = dml.GraphBuilder("reference")
    total, _ = dml.scan(lambda a, b: (a + b, None), 0.0, builder.input("xs", ["T"]) * 2)
    builder.output("y", dml.while_loop(lambda x: x > 1, lambda x: x / 2, total))
    (script,) = dml.to_script(builder, tmp_path / "network.py")
    expected = """
    multiply_0 = xs * 2.0

    def step(carry, x):
        add_3 = carry + x
        return add_3, None

    last, _ = dml.scan(step, builder.constant(0.0, "float32"), multiply_0)

    def goes_on(value):
        return value > 1.0

    def step_2(value_2):
        return value_2 / 2.0

    last_2 = dml.while_loop(goes_on, step_2, last)
"""
    assert expected in script.read_text()
