"""The files in `saved` and their results were written by commit 5d88f3f, and never again."""

import json
import pickle
import zipfile

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.runtime.migration import upgrade
from tests.runtime.test_archive import KEPT
from tests.support import assert_close

NAMES = [f"version1_{x}" for x in ("integers", "attention", "indices", "regions", "slices")]


def assert_gives_the_kept_results(model, name):
    with np.load(KEPT / f"{name}.npz") as arrays:
        results = model.run({key: arrays[key] for key in model.inputs})
        assert {*results, *model.inputs} == set(arrays)
        for key, result in results.items():
            assert result.dtype == arrays[key].dtype, key
            if result.dtype.kind == "f":
                assert_close(result, arrays[key])
            else:
                np.testing.assert_array_equal(result, arrays[key], key, strict=True)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow_on("cuda-sim")
def test_a_file_of_version_1_keeps_its_types_and_values(device, name):
    assert_gives_the_kept_results(dml.load(KEPT / f"{name}.gdsl", device), name)


@pytest.mark.parametrize("name", NAMES)
def test_it_keeps_them_when_it_is_saved_again(name):
    model = dml.load(KEPT / f"{name}.gdsl", "reference")
    assert_gives_the_kept_results(pickle.loads(pickle.dumps(model)), name)


def test_its_slices_keep_their_unclipped_sizes():
    model = dml.load(KEPT / "version1_slices.gdsl", "reference")
    assert str(model.outputs["mixed"].sizes) == "[1, N - 1, C//2, 3]"


def test_a_check_follows_its_value_to_its_new_number():
    with zipfile.ZipFile(KEPT / "version1_integers.gdsl") as archive:
        manifest = json.loads(archive.read("model.json"))
    check = {"value": manifest["outputs"]["joined"], "never_negative": [0], "message": "no"}
    upgraded = upgrade(manifest | {"checks": [check]})
    assert upgraded["checks"] == [check | {"value": upgraded["outputs"]["joined"]}]
    assert upgraded["checks"] != [check]
