import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

import graphdsl as dml
from graphdsl.cli import installation, main, self_test
from tests import staged
from tests.onnx.support import parse
from tests.support import assert_close, noise, onnx_folder, published_folder, relative_error

ROOT = Path(__file__).parents[2]
PICTURE = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def invoke(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, color=True)
    assert result.exit_code == status, result.output
    return result


def figures(*arguments, status=0):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(invoke(*arguments, "--json", status=status).stdout, parse_constant=refuse)


def save(path, network, dtype="float32", **shapes):
    builder = dml.GraphBuilder("reference")
    results = network(*(builder.input(name, shape, dtype) for name, shape in shapes.items()))
    for name, result in results.items():
        builder.output(name, result)
    if path.endswith(".onnx"):
        onnx.save(dml.to_onnx(builder), path)
    else:
        builder.build().save(path)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAPHDSL_DEVICE", "cpu")
    save("dense.onnx", lambda x: {"y": dml.activation_relu(x @ noise(4, 3))}, x=["N", 4])
    save("same.gdsl", lambda x: {"y": x + 0}, x=["N", 3, "H", "W"])
    save("pair.gdsl", lambda a, b: {"sum": a + b, "gap": a - b}, a=[2, 4], b=[2, 4])
    np.save("x.npy", noise(2, 4))
    Image.fromarray(PICTURE).save("picture.png")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "graphdsl", "run", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "Usage: graphdsl run" in result.stdout
    assert imported & {"click", "numpy", "rich", "llvmlite", "onnx", "PIL"} == {"click"}


def test_info_describes_a_model():
    facts = figures("info", "dense.onnx", "--shape", "x=5,4")
    assert facts["outputs"] == {"y": {"dtype": "float32", "shape": [5, 3]}}
    assert facts["operators"] == {"matmul": 1, "activation_relu": 1}
    text = invoke("info", "dense.onnx", "--explain", "--size", "N=2").stdout
    assert "float32[N, 4]" in text
    assert "contract_0" in text


def test_run_writes_arrays_and_lists_the_best_classes():
    Path("labels.txt").write_text("ant\nbee\ncat\n")
    report = figures("run", "dense.onnx", "x.npy", "-o", "y.npy", "--labels", "labels.txt")
    expected = np.maximum(noise(2, 4) @ noise(4, 3), 0)
    assert_close(np.load("y.npy"), expected)
    best = [row[0]["label"] for row in report["runs"][0]["outputs"]["y"]["top"]]
    assert best == [["ant", "bee", "cat"][i] for i in expected.argmax(1)]


@pytest.mark.parametrize(
    "given", [["x.npy", "b.npy"], ["b.npy", "a=x.npy"], ["both.npz"], ["x.npy", "b=both.npz"]]
)
def test_files_reach_inputs_by_name_or_in_order(given):
    a, b = noise(2, 4), noise(2, 4, seed=1)
    np.save("b.npy", b)
    np.savez("both.npz", b=b, a=a)
    invoke("run", "pair.gdsl", *given, "-o", "out.npz")
    with np.load("out.npz") as results:
        assert_close(results["gap"], a - b)


def test_pictures_are_prepared_as_the_options_say():
    options = ["--white", 255, "--mean", "1,2,3", "--std", 2, "--bgr"]
    invoke("run", "same.gdsl", "picture.png", *options, "-o", "y.npy")
    expected = ((PICTURE - np.array([1, 2, 3])) / 2)[..., ::-1].transpose(2, 0, 1)[None]
    assert_close(np.load("y.npy"), expected)
    invoke("run", "same.gdsl", "picture.png", "--resize", "3x5", "-o", "y.npy", "--force")
    assert np.load("y.npy").shape == (1, 3, 3, 5)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        (["N", 3, "H", "W"], "float32", ["--imagenet", "--bgr"]),
        ([1, "H", "W", 3], "uint8", []),
        ([3, 6, 8], "float16", ["--white", 255]),
    ],
)
def test_a_picture_comes_back_as_it_went_in(shape, dtype, options):
    save("copy.gdsl", lambda x: {"y": x + 0}, dtype, x=shape)
    Image.fromarray(PICTURE[::-1]).save("other.png")
    invoke("run", "copy.gdsl", "picture.png", "other.png", *options, "-o", "{}-out.png")
    for name, expected in [("picture", PICTURE), ("other", PICTURE[::-1])]:
        with Image.open(f"{name}-out.png") as written:
            np.testing.assert_array_equal(written, expected)


@pytest.mark.parametrize("shape", [[1, 1, 6, 8], [1, 6, 8], [6, 8]])
@pytest.mark.parametrize(
    ("options", "white"),
    [
        (["--imagenet"], 1),
        (["--imagenet", "--white", 20], 20),
        (["--mean", "1,2,3", "--std", 2], 1),
    ],
)
def test_one_channel_made_from_three_is_written_without_their_normalisation(shape, options, white):
    levels = np.float32(PICTURE[..., 0] / 255 * white).reshape(shape)
    save("mask.gdsl", lambda x: {"y": dml.reduce_sum(x) * 0 + levels}, x=[1, 3, 6, 8])
    invoke("run", "mask.gdsl", "picture.png", *options, "-o", "y.png")
    np.testing.assert_array_equal(dml.read_picture("y.png"), PICTURE[..., [0, 0, 0]])


def test_a_grey_input_takes_one_mean_which_its_result_gets_back():
    save("grey.gdsl", lambda x: {"y": x + 0}, x=[1, 1, 6, 8])
    Image.fromarray(PICTURE[..., 0]).save("grey.png")
    command = ["run", "grey.gdsl", "grey.png", "-o", "y.png"]
    assert "the input 'x' is grey" in invoke(*command, "--imagenet", status=1).stderr
    invoke(*command, "--mean", 0.5, "--std", 0.25)
    np.testing.assert_array_equal(dml.read_picture("y.png"), PICTURE[..., [0, 0, 0]])


def test_a_picture_is_not_clipped_to_fit_an_integer_input():
    save("signed.gdsl", lambda x: {"y": x + 0}, "int8", x=[6, 8, 3])
    command = ["run", "signed.gdsl", "picture.png", "-o", "y.npy"]
    assert f"to {PICTURE.max()}; shift" in invoke(*command, status=1).stderr
    invoke(*command, "--mean", 128)
    np.testing.assert_array_equal(np.load("y.npy"), PICTURE.astype(int) - 128)


def test_a_written_picture_may_overshoot_but_is_never_blank():
    def write(values, status):
        np.save("values.npy", np.float32(values).transpose(2, 0, 1)[None])
        return invoke("run", "same.gdsl", "values.npy", "-o", "y.png", status=status).stderr

    assert "but white is 1" in write(PICTURE, 1)
    assert "has NaN" in write(np.where(PICTURE > 9, 0.5, np.nan), 1)
    write((PICTURE * 2.0 - 100) / 255, 0)
    with Image.open("y.png") as written:
        np.testing.assert_array_equal(written, (PICTURE * 2.0 - 100).clip(0, 255))


@pytest.mark.parametrize(
    ("model", "picture", "options", "answer"),
    [
        pytest.param(
            "onnx/squeezenet.onnx", "dog2.jpg", ["--imagenet"], 208, marks=pytest.mark.slow
        ),
        pytest.param(
            "published/SqueezeNet_fp16.onnx",
            "dog2.jpg",
            ["--white", 255, "--bgr"],
            208,
            marks=pytest.mark.slow,
        ),
        ("published/mnist.onnx", "mnist_image1.png", ["--white", 255], 1),
    ],
)
def test_published_models_give_the_known_answers(model, picture, options, answer):
    report = figures("run", onnx_folder().parent / model, published_folder() / picture, *options)
    (output,) = report["runs"][0]["outputs"].values()
    assert output["top"][0][0]["index"] == answer


def test_convert_saves_profiles_and_precision_and_script_keeps_them():
    profiles = ["--profile", "N=1:32:32", "--profile", "N=64"]
    invoke("convert", "dense.onnx", *profiles, "--precision", "float16")
    invoke("script", "dense.gdsl")
    for model in (dml.load("dense.gdsl"), runpy.run_path("dense.py")["build"]()):
        assert model.profiles == (dml.Profile(N=(1, 32, 32)), dml.Profile(N=64))
        assert model.precision == "float16"
        assert_close(model(noise(2, 4)), np.maximum(noise(2, 4) @ noise(4, 3), 0))


@pytest.mark.parametrize(("bits", "activations", "most"), [(8, 1, 0.02), (4, 0, 0.2)])
@pytest.mark.parametrize("source", ["wide.onnx", "wide.gdsl"])
def test_convert_quantises_and_reports_the_error_on_files(source, bits, activations, most):
    save(source, lambda x: {"y": x @ noise(32, 3)}, x=["N", 32])
    np.save("rows.npy", x := noise(9, 32))
    settings = "--bits", bits, "--profile", "N=1:9:9", "-o", "small.gdsl"
    report = figures("convert", source, "rows.npy", *settings)["quantization"]
    model = dml.load("small.gdsl")
    error = relative_error(model(x), x @ noise(32, 3))
    assert report["output_errors"]["y"] == pytest.approx(error, rel=1e-3) and 0 < error < most
    assert report["activations"] == activations and model.profiles == (dml.Profile(N=(1, 9, 9)),)
    assert "Quantised 1 weight," in invoke("convert", source, *settings, "--force").stderr
    assert "add --bits" in invoke("convert", source, "rows.npy", status=2).stderr


@pytest.mark.parametrize(
    ("command", "taken"),
    [
        (["script", "dense.onnx"], "dense.py"),
        (["script", "dense.onnx"], "dense.npz"),
        (["convert", "dense.onnx"], "dense.gdsl"),
        (["run", "dense.onnx", "x.npy", "-o", "y.npy"], "y.npy"),
        (["profile", "dense.onnx", "--repeats", 1, "--trace", "trace.json"], "trace.json"),
    ],
)
def test_a_file_is_overwritten_only_with_force(command, taken):
    Path(taken).write_bytes(b"mine")
    assert "--force" in invoke(*command, status=1).stderr
    assert Path(taken).read_bytes() == b"mine"
    invoke(*command, "--force")
    assert Path(taken).read_bytes() != b"mine"


@pytest.mark.parametrize(
    "options", [["--size", "N=2", "--estimate"], ["x.npy", "--repeats", 2], ["x.npy", "--unfused"]]
)
def test_profile_gives_the_figures_at_the_sizes_asked_for(options):
    cost = figures("profile", "dense.onnx", *options)
    assert (cost["sizes"], cost["flops"]) == ({"N": 2}, 2 * 2 * 4 * 3)
    assert cost["time_ms"] > 0


def test_check_fails_where_an_operator_makes_a_nan():
    save("root.gdsl", lambda x: {"y": dml.sqrt(x, name="root")}, x=["N", 4])
    assert invoke("check", "root.gdsl", "--size", "N=3").stdout.startswith("OK")
    report = figures("check", "root.gdsl", "x.npy", status=1)
    assert (report["problem"], report["operator"]) == ("nan", "root")
    assert figures("run", "root.gdsl", "x.npy")["runs"][0]["outputs"]["y"]["max"] == "nan"


@pytest.mark.parametrize(
    ("command", "status", "complaint"),
    [
        ("info absent.onnx", 1, "cannot read absent.onnx"),
        ("info x.npy", 1, r'not an ONNX model: it begins b"\x93NUMPY'),
        ("info dense.onnx -d tpu", 1, "there is no device 'tpu'"),
        ("info same.gdsl --shape x=1,3,4,4", 2, "--shape is for ONNX files"),
        ("run dense.onnx", 1, "no data for the inputs ['x']"),
        ("run dense.onnx z=x.npy", 1, "none of the inputs ['x']"),
        ("run dense.onnx pickled.npy", 1, "not a NumPy file of numbers"),
        ("run same.gdsl x.npy", 1, "must be [N, 3, H, W]"),
        ("run same.gdsl dense.onnx", 1, "not a picture"),
        ("run same.gdsl picture.png --std 0", 1, "must not be 0"),
        ("run same.gdsl picture.png --white nan", 2, "not like 255"),
        ("run same.gdsl picture.png -o y.wav", 1, "names no picture format"),
        ("run same.gdsl picture.png picture.png -o y.png", 1, "put {} in"),
        ("run dense.onnx x.npy --labels two.txt", 1, "2 labels, but the model scores 3"),
        ("run pair.gdsl x.npy x.npy -o y.npy", 1, "choose one with --select"),
        ("run pair.gdsl x.npy x.npy x.npy", 1, "no input is left"),
        ("run pair.gdsl a=x.npy a=x.npy", 1, "given twice"),
        ("convert dense.onnx --profile N=1:2", 2, "not like N=1:32:32"),
        ("convert dense.onnx --profile N=3:2:1", 1, "min <= opt <= max"),
        ("convert dense.onnx -o no/dense.gdsl", 1, "there is no folder"),
        ("profile dense.onnx --size M=1", 1, "symbols are ['N']"),
    ],
)
def test_mistakes_get_a_short_message(command, status, complaint):
    np.save("pickled.npy", np.array([{}]))
    Path("two.txt").write_text("ant\nbee\n")
    result = invoke(*command.split(), status=status)
    assert complaint in result.stderr.splitlines()[-1]
    assert not result.stdout


def test_results_before_a_bad_file_are_still_reported():
    command = ["run", "dense.onnx", "x.npy", "absent.npy"]
    result = invoke(*command, "-o", "{}-y.npy", status=1)
    assert result.stdout.startswith("x.npy:") and result.stdout.endswith("Wrote x-y.npy\n")
    assert "cannot read absent.npy" in result.stderr
    assert [run["files"] for run in figures(*command, status=1)["runs"]] == [["x.npy"]]


def test_names_are_neither_markup_nor_escapes():
    name = "[/red]\x1b[2J\x9b\r"
    save("odd.gdsl", lambda x: {name: dml.sqrt(x, name=name)}, x=[2, 4])
    Path("labels.txt").write_text("\x1b[31m\n" * 4)
    results = [
        invoke("info", "odd.gdsl", "--explain"),
        invoke("run", "odd.gdsl", "x.npy", "--labels", "labels.txt"),
        invoke("profile", "odd.gdsl", "--repeats", 1),
        invoke("check", "odd.gdsl", "x.npy", status=1),
        invoke("info", name, status=1),
    ]
    for result in results:
        assert r"[/red]\x1b[2J\x9b\r" in result.output
        assert result.output.replace("\n", "").isprintable()


def test_a_name_that_the_output_cannot_encode_is_escaped():
    save("cat.gdsl", lambda x: {"é猫": x + 0}, x=[2])
    assert "é\\u732b" in CliRunner("cp1252").invoke(main, ["info", "cat.gdsl"]).stdout


def test_a_saved_model_may_have_any_name():
    Path("pair.gdsl").rename("pair.onnx")
    assert list(figures("info", "pair.onnx")["outputs"]) == ["sum", "gap"]


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_progress_shows_only_on_a_terminal():
    assert not invoke("convert", "dense.onnx").stderr
    Path("dense.onnx").rename("[bold]dense.onnx")
    reader, writer = os.openpty()
    command = [sys.executable, "-m", "graphdsl", "info", "[bold]dense.onnx", "--json"]
    environment = os.environ | {"TERM": "xterm", "PYTHONPATH": str(ROOT)}
    with os.fdopen(reader, "rb", 0) as screen, os.fdopen(writer, "wb") as terminal:
        output = subprocess.check_output(command, stderr=terminal, env=environment)
        terminal.write(b"end")
        terminal.flush()
        assert b"Reading [bold]dense.onnx" in screen.read(4096)
    assert "inputs" in json.loads(output)


def test_doctor_tests_each_device(monkeypatch):
    report = figures("doctor")
    assert report["devices"]["cpu"]["status"] == "ok"
    assert report["versions"]["numpy"] == np.__version__
    monkeypatch.setattr(self_test, "activation_relu", dml.abs)
    assert figures("doctor", status=1)["devices"]["cpu"]["status"] == "failed"


@pytest.mark.parametrize(("driver", "extra"), [("12.4", "cuda12"), ("13.0", "cuda13")])
def test_advice_installs_from_the_checkout_and_suits_the_driver(monkeypatch, driver, extra):
    program = Path("nvidia-smi")
    program.write_text(f"#!/bin/sh\necho '| Driver Version: 1  CUDA Version: {driver} |'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    monkeypatch.setattr(installation, "_packages_of", lambda extra: [f"for-{extra}"])
    absent = ("for-samples", "cupy")
    monkeypatch.setattr(installation, "_version", lambda x: None if x.startswith(absent) else "1")
    commands = installation.advice(has_gpu=False).values()
    targets = [command.partition(" -m pip install -e ")[2].strip("'") for command in commands]
    assert targets == [f"{ROOT}[samples]", f"{ROOT}[{extra}]"]


def test_an_imported_operator_is_placed_in_its_file(tmp_path):
    save(path := str(tmp_path / "roots.onnx"), lambda x: {"y": dml.sqrt(-1 - x * x)}, x=[4])
    assert "(roots.onnx)" in invoke("check", path, status=1).output


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/fd")
def test_an_onnx_model_may_come_through_a_pipe(tmp_path):
    save(path := str(tmp_path / "model.onnx"), lambda x: {"doubled": x * 2}, x=[3])
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb"):
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(Path(path).read_bytes())
        assert "doubled" in invoke("info", f"/dev/fd/{reading}").output


def test_every_command_takes_a_model_with_a_loop():
    builder, feed = staged.declare(staged.growing), staged.FEEDS[0]
    onnx.save(dml.to_onnx(builder), "loop.onnx")
    np.savez("feed.npz", **feed)
    expected = builder.build().run(feed)["y0"]
    facts = figures("info", "loop.onnx", "--explain")
    assert (facts["operators"]["loop_end"], facts["outputs"]["y0"]["shape"][1]) == (1, 4)
    invoke("convert", "loop.onnx", "--bits", "8", "feed.npz", "-o", "small.gdsl")
    for model, tolerance in [("loop.onnx", 1e-5), ("small.gdsl", 0.05)]:
        invoke("run", model, "feed.npz", "-o", "y.npy", "--force")
        assert_close(np.load("y.npy"), expected, tolerance)
    assert figures("check", "loop.onnx", "feed.npz")["ok"]
    assert figures("profile", "loop.onnx", "feed.npz", "--repeats", 1)["flops"] == 2 * 32
    assert "one round" in invoke("profile", "loop.onnx", "--estimate").stdout
    invoke("script", "loop.onnx")
    assert_close(runpy.run_path("loop.py")["build"]().run(feed)["y0"], expected)


def test_an_empty_result_is_summarised():
    staged.declare(staged.cut).build().save("cut.gdsl")
    np.savez("feed.npz", **staged.FEEDS[1])
    assert "[0, 4]" in invoke("run", "cut.gdsl", "feed.npz").stdout
    assert figures("run", "cut.gdsl", "feed.npz")["runs"]


def test_a_refusal_names_the_commands_own_option():
    text = "g (float[N] x) => (float[] y) { axes = Shape(x) y = Unsqueeze(x, axes) }"
    onnx.save(parse(text), "axes.onnx")
    assert "which --shape can fix" in " ".join(invoke("info", "axes.onnx", status=1).output.split())
