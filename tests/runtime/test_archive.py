import io
import json
import multiprocessing
import operator
import pickle
import random
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import graphdsl as dml
from tests import staged
from tests.ops.checks import refused
from tests.runtime.test_profiles import LARGE, MATRIX, SMALL, declare, expected
from tests.support import assert_close, noise

KEPT = Path(__file__).parent / "saved"


@pytest.fixture
def path(tmp_path):
    declare("reference").build(profiles=[SMALL, LARGE]).save(tmp_path / "model.gdsl")
    return tmp_path / "model.gdsl"


def rewrite(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old:
        manifest = json.loads(old.read("model.json"))
        change(manifest)
        with zipfile.ZipFile(path, "w", compression) as new:
            for name in old.namelist():
                new.writestr(name, json.dumps(manifest) if name == "model.json" else old.read(name))


def test_a_file_loads_whole_on_any_device(tmp_path, device):
    saved = declare("cpu").build(precision="tf32", profiles=[SMALL, LARGE])
    saved.bind({"w": -MATRIX})
    saved.save(tmp_path / "model")
    model = dml.load(tmp_path / "model", device)
    assert (model.device, model.precision) == (device, "tf32")
    assert model.describe_bindings() == saved.describe_bindings()
    assert_close(model(noise(7, 6)), -expected(noise(7, 6)), 1e-2)
    np.testing.assert_array_equal(model.weights["w"], -MATRIX)


def test_a_file_of_version_1_still_opens(device):
    """The file is never written again. Its results were computed when it was."""
    model = dml.load(KEPT / "version1.gdsl", device)
    with np.load(KEPT / "version1.npz") as arrays:
        results = model.run({name: arrays[name] for name in model.inputs})
        assert list(results) == ["scores", "best", "patch"]
        for name, result in results.items():
            assert_close(result, arrays[name])
    assert model.profiles == (dml.Profile(N=(1, 2, 4)), dml.Profile(N=(5, 8, 8)))
    assert model.weights.keys() == {"filters", "doubles", "input_2"}


def test_saving_what_was_loaded_gives_the_same_bytes(path):
    before = path.read_bytes()
    dml.load(path, "reference").save(path)
    assert path.read_bytes() == before


def test_errors_of_a_loaded_model_still_name_the_users_line():
    builder = dml.GraphBuilder("reference")
    builder.output("y", dml.convolution(builder.input("x", [1, 1, "W"]), noise(1, 1, 5)))
    with refused(dml.ShapeError, "test_archive.py:", "W = 4"):
        pickle.loads(pickle.dumps(builder.build()))(noise(1, 1, 4))


def test_weights_that_have_no_value_yet_can_be_bound_after_loading():
    builder = dml.GraphBuilder("reference")
    desc = dml.TensorDesc(dml.FLOAT32, dml.TensorFlags.OWNED_BY_DML, [2])
    builder.output("y", dml.input_tensor(builder, 0, desc) * 2)
    model = pickle.loads(pickle.dumps(builder.build()))
    with refused(dml.ArgumentError, "bind them first"):
        model()
    model.bind({"input_0": [1, 2]})
    assert model().tolist() == [2, 4]


def test_a_specialized_model_stays_so():
    model = pickle.loads(pickle.dumps(declare("reference").build().specialize(N=2)))
    assert model.inputs["x"].sizes == [2, 6]


def test_a_model_runs_in_a_spawned_process():
    model = declare(dml.Device("cpu", threads=1)).build(profiles=[SMALL])
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_close(pool.submit(operator.call, model, noise(3, 6)).result(), expected(noise(3, 6)))
        assert str(pool.submit(getattr, model, "device").result()) == str(model.device)


def test_a_newer_file_asks_for_an_upgrade(path):
    rewrite(path, lambda manifest: manifest.update(version=3))
    with refused(dml.UnsupportedError, "version 3", "Upgrade"):
        dml.load(path, "reference")


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda x: x["operators"][0].update(kind="eval"), "no operator 'eval'"),
        (lambda x: x["operators"][0]["inputs"].update(a=99), "damaged"),
        (lambda x: x["sources"][1].update(sizes=[6, 10**9]), "120 bytes"),
        (lambda x: x["sources"][0].update(sizes=[{"size": "exit()"}, 6]), "not a size"),
        (lambda x: x.pop("outputs"), "damaged"),
    ],
)
def test_a_manifest_is_checked(path, change, phrase):
    rewrite(path, change)
    with refused(dml.GraphDSLError, str(path), phrase):
        dml.load(path, "reference")


def test_nothing_is_decompressed(path):
    rewrite(path, lambda manifest: None, zipfile.ZIP_DEFLATED)
    with refused(dml.ArgumentError, "is compressed"):
        dml.load(path, "reference")


def test_a_damaged_file_is_refused_or_else_unharmed(path):
    good, dice, refusals = path.read_bytes(), random.Random(0), 0
    for attempt in range(300):
        data, place = bytearray(good), dice.randrange(len(good))
        data[place] ^= 1 << dice.randrange(8)
        path.write_bytes(data if attempt % 3 else good[:place])
        try:
            model = dml.load(path, "reference")
        except dml.GraphDSLError:
            refusals += 1
        else:
            assert_close(model(noise(3, 6)), expected(noise(3, 6)))
    assert refusals > 200


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "begins b'version https://git-lfs"),
        (b"\x08\x07\x12\x07pytorch", "dml.from_onnx"),
        (None, "cannot read"),
    ],
)
def test_another_kind_of_file_is_named(tmp_path, content, phrase):
    if content is not None:
        (tmp_path / "model").write_bytes(content)
    with refused(dml.ArgumentError, phrase):
        dml.load(tmp_path / "model", "reference")


def record(manifest, kind):
    return next(x for x in manifest["operators"] if x["kind"] == kind)


def leak(manifest):
    inputs = record(manifest, "loop_end")["inputs"]
    manifest["outputs"]["y0"] = inputs["following"][0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda x: x["fixed"].update(dict.fromkeys(record(x, "loop_end")["sizes"], 3)),
            "comes from data, so it cannot be fixed",
        ),
        (lambda x: record(x, "loop_end").update(sizes=["N"]), "'N' cannot name a new size"),
        (lambda x: record(x, "loop_start").update(sizes=["2*M"]), "cannot name a new size"),
        (lambda x: record(x, "loop_start")["attributes"].update(varying=[]), "but becomes"),
        (lambda x: record(x, "loop_end")["inputs"].update(index=0), "a loop needs its start"),
        (lambda x: record(x, "loop_end")["inputs"].update(conditions=[]), "a count or a condition"),
        (lambda x: record(x, "loop_end")["inputs"]["following"].pop(), "2 values before a round"),
        (leak, "is inside a loop, but is used outside it"),
    ],
)
def test_a_damaged_loop_is_refused(tmp_path, damage, message):
    builder, path = staged.declare(staged.growing), tmp_path / "model.gdsl"
    builder.build().save(path)
    rewrite(path, damage)
    with pytest.raises(dml.ArgumentError, match=message):
        dml.load(path, "reference")
