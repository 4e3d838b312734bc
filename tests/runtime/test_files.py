"""Every way to write a file keeps the same promises."""

import os

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.tools.images import write_picture


def doubling():
    builder = dml.GraphBuilder("cpu")
    builder.output("y", builder.input("x", [2]) * 2)
    return builder.build()


WRITERS = {
    "model.gdsl": lambda path: doubling().save(path),
    "network.py": lambda path: dml.to_script(doubling(), path, overwrite=True),
    "trace.json": lambda path: (
        dml.CostModel().profile_measure(doubling(), repeats=1).save_trace(path)
    ),
    "maps.svg": lambda path: dml.feature_maps(np.eye(2)).save(path),
    "picture.png": lambda path: write_picture(path, np.zeros((2, 2, 3), np.uint8)),
}
pytestmark = pytest.mark.parametrize("name", WRITERS)


def test_a_missing_folder_is_reported_with_the_users_path(tmp_path, name):
    with pytest.raises(dml.ArgumentError, match=f"cannot write .*absent.{name}: No such file"):
        WRITERS[name](tmp_path / "absent" / name)


def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, name):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / name).write_text("precious")
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(dml.ArgumentError, match=r"cannot write .*: No space"):
        WRITERS[name](path)
    assert path.read_text() == "precious"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_written_into_and_not_replaced(tmp_path, name):
    os.mkfifo(path := tmp_path / name)
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        WRITERS[name](path)
        assert pipe.read()
    assert path.is_fifo()
