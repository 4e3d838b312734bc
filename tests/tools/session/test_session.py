from pathlib import Path

import numpy as np
import onnx
import pytest

import graphdsl as dml
from graphdsl.tools.session.session import Session
from tests.onnx.support import onnx_runtime, parse
from tests.support import assert_close, noise, onnx_folder

WEIGHT = noise(3, 2)
DENSE = "dense (float[2, 3] x) => (float[2, 2] y) { y = MatMul(x, w) }"
BATCHED = "dense (float[N, 3] x) => (float[N, 2] y) { y = MatMul(x, w) }"
LOOKUP = """lookup (int64[1, 4] ids) => (float[1, 4, 2] y, int64[1, 4] z) {
    y = Gather(w, ids)
    z = Neg(ids)
}"""
SCALED = "scaled (float[N, L] x, float[N, 1] scale) => (float[N, L] y) { y = Mul(x, scale) }"
GRID = "grid (float[H, W] x) => (float[W, H] y) { y = Transpose(x) }"


@pytest.fixture
def folder(tmp_path):
    onnx.save(parse(DENSE, w=WEIGHT), tmp_path / "net.onnx")
    return tmp_path


@pytest.fixture
def loaded(tmp_path):
    def loaded(text, **options):
        onnx.save(parse(text, w=WEIGHT), tmp_path / "net.onnx")
        session = Session()
        session.load(session.convert(tmp_path, "net", "FP32", **options), "CPU")
        return session

    return loaded


@pytest.mark.parametrize("affinity", ["CPU_HIGH_PERFORMANCE", "CPU_LOW_POWER", "CPU"])
@pytest.mark.parametrize(("precision", "name"), [("FP32", "net_f32"), ("FP16", "net_f16")])
def test_convert_load_and_infer_take_bolts_keywords(folder, precision, name, affinity):
    session = Session()
    session.set_num_threads(threads=2)
    path = session.convert(modelDirectory=str(folder), modelName="net", precision=precision)
    assert path == str(folder / f"{name}.gdsl")
    session.load(boltModelPath=path, affinity=affinity)
    assert (session.get_input_info(), session.get_output_info()) == ({"x": [2, 3]}, {"y": [2, 2]})
    x = noise(2, 3)
    result = session.infer({"x": x.ravel().tolist()})["y"]
    assert [type(value) for value in result] == [float] * 4
    assert_close(result, (x @ WEIGHT).ravel())


@pytest.mark.parametrize(("precision", "permitted"), [("FP32", "float32"), ("fp16", "float16")])
def test_the_saved_model_keeps_its_precision_for_any_device(folder, device, precision, permitted):
    model = dml.load(Session().convert(folder, "net", precision), device)
    assert f"precision {permitted}" in model.explain()
    assert_close(model(x := noise(2, 3)), x @ WEIGHT, 1e-5 if precision == "FP32" else 1e-2)


def test_a_real_network_matches_onnx_runtime(tmp_path):
    source = onnx_folder() / "mnist.onnx"
    (tmp_path / "mnist-1.2.onnx").write_bytes(source.read_bytes())
    session, digits = Session(), noise(3, 1, 28, 28)
    session.load(session.convert(tmp_path, "mnist-1.2"))
    result = session.infer({"input": digits.ravel().tolist()})["output"]
    assert_close(result, onnx_runtime(source)({"input": digits})["output"].ravel(), 1e-4)


@pytest.mark.parametrize("form", [np.asarray, np.ravel, np.ndarray.tolist, np.float64])
def test_arrays_and_nested_lists_give_arrays(loaded, form):
    result = loaded(DENSE).infer({"x": form(x := noise(2, 3))})["y"]
    assert result.dtype == np.float32
    assert_close(result, x @ WEIGHT)


@pytest.mark.parametrize("ids", [[2, 0, 1, 1], (2.0, 0.0, 1.0, 1.0)])
def test_a_list_of_whole_numbers_feeds_an_integer_input(loaded, ids):
    results = loaded(LOOKUP).infer({"ids": ids})
    assert results == {"y": WEIGHT[[2, 0, 1, 1]].ravel().tolist(), "z": [-2, 0, -1, -1]}
    assert type(results["z"][0]) is int


def test_a_fraction_is_not_an_integer_input(loaded):
    with pytest.raises(dml.GraphDSLError, match=r"'ids'.*int64 cannot hold"):
        loaded(LOOKUP).infer({"ids": [0, 1, 1.5, 2]})


def test_a_scalar_input_is_a_number_or_a_list_of_one(loaded):
    session = loaded("negative (float x) => (float y) { y = Neg(x) }")
    assert session.get_input_info() == {"x": []}
    assert session.infer({"x": 2}) == session.infer({"x": [2]}) == {"y": [-2.0]}


def test_the_length_of_a_flat_list_gives_the_batch(loaded):
    session = loaded(BATCHED)
    assert (session.get_input_info(), session.get_output_info()) == ({"x": [-1, 3]}, {"y": [-1, 2]})
    for x in (noise(5, 3), noise(1, 3), noise(0, 3)):
        assert_close(session.infer({"x": x.ravel().tolist()})["y"], (x @ WEIGHT).ravel())
    with pytest.raises(dml.GraphDSLError, match=r"7 values, which fills \[N, 3\] for no N"):
        session.infer({"x": [1.0] * 7})


def test_one_input_settles_a_symbol_for_another(loaded):
    session, x = loaded(SCALED), [1, 2, 3, 4, 5, 6]
    assert session.infer({"x": x, "scale": [1, 10]}) == {"y": [1, 2, 3, 40, 50, 60]}
    result = session.infer({"x": x, "scale": np.array([[1], [10], [100]])})["y"]
    assert result.tolist() == [[1, 2], [30, 40], [500, 600]]
    with pytest.raises(dml.GraphDSLError, match=r"'x' .* 6 values.*\[N, L\] for no L, with N = 4"):
        session.infer({"x": x, "scale": [1, 2, 3, 4]})


def test_a_length_that_leaves_the_shape_open_is_refused_with_remedies_that_work(loaded):
    with pytest.raises(dml.GraphDSLError, match=r"does not settle H and W.*array.*shapes="):
        loaded(GRID).infer({"x": [1, 2, 3, 4]})
    assert loaded(GRID).infer({"x": np.ones((1, 4))})["y"].shape == (4, 1)
    for shape in (["H", 2], ["side", "side"]):
        assert loaded(GRID, shapes={"x": shape}).infer({"x": [1, 2, 3, 4]}) == {"y": [1, 3, 2, 4]}


def test_profiles_given_to_convert_bound_the_sizes(loaded):
    session = loaded(BATCHED, profiles=[dml.Profile(N=(1, 2, 4))])
    assert len(session.infer({"x": [1] * 12})["y"]) == 8
    with pytest.raises(dml.GraphDSLError, match="profile"):
        session.infer({"x": [1] * 15})


def test_values_fix_an_input_that_decides_a_shape(loaded):
    text = "fold (float[6] x, int64[2] shape) => (float[A, B] y) { y = Reshape(x, shape) }"
    session = loaded(text, values={"shape": [3, 2]})
    assert (session.get_input_info(), session.get_output_info()) == ({"x": [6]}, {"y": [3, 2]})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"data": [1.0] * 6}, "no input 'data'; it has 'x'"),
        ({"x": [1.0] * 6, "extra": [1.0]}, "no input 'extra'"),
        ({}, r"no data for the inputs \['x'\]"),
        ({"x": [1.0] * 5}, r"'x' .* 5 values, but \[2, 3\] needs 6"),
        ({"x": np.ones(12)}, r"'x' .* 12 values, but \[2, 3\] needs 6"),
        ({"x": np.ones((3, 2))}, r"'x' is \[3, 2\], but must be \[2, 3\]"),
        ({"x": [[1, 2, 3], [4]]}, "'x' cannot be read as an array"),
        ({"x": ["1"] * 6}, "'x' must hold real numbers"),
        ({"x": None}, "'x' must hold real numbers"),
        ([1.0] * 6, "must be a dict by name, not list"),
    ],
)
def test_wrong_inputs_are_refused(loaded, inputs, message):
    with pytest.raises(dml.GraphDSLError, match=message):
        loaded(DENSE).infer(inputs)


def test_a_missing_input_is_named_before_the_sizes_that_it_would_settle(loaded):
    with pytest.raises(dml.GraphDSLError, match=r"no data for the inputs \['scale'\]"):
        loaded(SCALED).infer({"x": [1, 2]})


def test_threads_may_be_set_before_or_after_loading(folder):
    session, x = Session(), noise(2, 3)
    session.set_num_threads(3)
    session.load(path := session.convert(folder, "net"))
    assert "3 threads" in str(session.model.device)
    session.model.bind({"w": 2 * WEIGHT})
    Path(path).unlink()
    session.set_num_threads(5)
    assert "5 threads" in str(session.model.device)
    assert_close(session.infer({"x": x})["y"], 2 * x @ WEIGHT)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", None])
def test_a_wrong_number_of_threads_is_refused(threads):
    with pytest.raises(dml.GraphDSLError, match="threads must be"):
        Session().set_num_threads(threads)


@pytest.mark.parametrize(
    ("affinity", "kind"),
    [("CPU_HIGH_PERFORMANCE", "performance"), ("cpu_low_power", "efficiency"), ("CPU", None)],
)
def test_the_affinity_reaches_the_pool_and_outlasts_a_change_of_threads(
    folder, monkeypatch, affinity, kind
):
    asked = []
    monkeypatch.setattr("graphdsl.backends.cpu.runtime.pool.choose", asked.append)
    session = Session()
    session.load(session.convert(folder, "net"), affinity)
    session.set_num_threads(3)
    assert asked == [kind, kind]


def test_the_gpu_is_used_or_else_the_error_says_what_to_install(folder):
    session = Session()
    path = session.convert(folder, "net", "FP16")
    try:
        dml.Device("cuda")
    except dml.DeviceError as reason:
        with pytest.raises(dml.DeviceError) as refusal:
            session.load(path, "GPU")
        assert str(refusal.value) == str(reason)
    else:
        session.load(path, "GPU")
        session.set_num_threads(2)
        assert session.model.device.name == "cuda"
        assert_close(session.infer({"x": [1] * 6})["y"], (np.ones((2, 3)) @ WEIGHT).ravel(), 1e-2)


@pytest.mark.parametrize("calibration", [None, noise(2, 3)])
def test_int8_quantises_the_weights_and_with_calibration_the_activations(folder, calibration):
    session = Session()
    session.load(path := session.convert(folder, "net", "INT8", calibration=calibration))
    assert Path(path).name == "net_int8_q.gdsl" and session.model.weights["w.codes"].dtype == "int8"
    assert_close(session.infer({"x": noise(2, 3)})["y"], noise(2, 3) @ WEIGHT, 0.02)
    far = session.infer({"x": 100 * noise(2, 3)})["y"]
    assert (np.abs(far).max() < 10) == (calibration is not None)
    with pytest.raises(dml.ArgumentError, match="calibration is for the precision 'INT8'"):
        session.convert(folder, "net", "FP16", calibration=noise(2, 3))


@pytest.mark.parametrize("precision", ["INT4", "INT8_FP16", "BNN_FP16", "float32", None])
def test_other_precisions_are_refused_and_write_nothing(folder, precision):
    with pytest.raises(dml.GraphDSLError, match="precision must be one of 'FP32', 'FP16'"):
        Session().convert(folder, "net", precision)
    assert [path.name for path in folder.iterdir()] == ["net.onnx"]


@pytest.mark.parametrize("name", ["net", "net.onnx", Path("net.onnx")])
@pytest.mark.parametrize("form", [str, Path])
def test_paths_are_strings_or_path_objects(folder, form, name):
    session = Session()
    assert session.convert(form(folder), name) == str(folder / "net_f32.gdsl")
    session.load(form(folder / "net_f32.gdsl"))
    assert session.get_input_info() == {"x": [2, 3]}


def test_a_missing_onnx_file_is_named(folder):
    with pytest.raises(dml.GraphDSLError, match=r"cannot read .*other\.onnx"):
        Session().convert(folder, "other")
    with pytest.raises(dml.GraphDSLError, match="modelDirectory must be a path"):
        Session().convert(None, "net")


@pytest.mark.parametrize(
    ("name", "affinity", "message"),
    [
        ("net_f32.gdsl", "NPU", "affinity must be one of 'CPU_HIGH_PERFORMANCE'"),
        ("net.onnx", "CPU", "convert first"),
        ("net_f32.bolt", "CPU", "convert first"),
        ("absent.gdsl", "CPU", r"absent\.gdsl"),
    ],
)
def test_a_load_that_fails_leaves_the_earlier_model(loaded, tmp_path, name, affinity, message):
    session = loaded(DENSE)
    with pytest.raises(dml.GraphDSLError, match=message):
        session.load(tmp_path / name, affinity)
    assert_close(session.infer({"x": (x := noise(2, 3))})["y"], x @ WEIGHT)


@pytest.mark.parametrize(
    "use", [Session.get_input_info, Session.get_output_info, lambda x: x.infer({"x": [1] * 6})]
)
def test_a_session_needs_a_model_before_loading_and_after_closing(loaded, use):
    with loaded(DENSE) as closed:
        use(closed)
    for session in (Session(), closed):
        with pytest.raises(dml.GraphDSLError, match="no model is loaded; call load"):
            use(session)


def test_a_size_that_every_profile_fixes_does_not_vary(loaded):
    session = loaded(GRID, profiles=[dml.Profile(H=2, W=(1, 2, 3)), dml.Profile(H=2, W=9)])
    assert (session.get_input_info(), session.get_output_info()) == ({"x": [2, -1]}, {"y": [-1, 2]})
    assert session.infer({"x": [1, 2, 3, 4, 5, 6]}) == {"y": [1, 4, 2, 5, 3, 6]}
    session = loaded(GRID, profiles=[dml.Profile(H=2, W=3), dml.Profile(H=4, W=3)])
    assert session.get_input_info() == {"x": [-1, 3]}
