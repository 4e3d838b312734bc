import signal
import threading
import time

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cpu.runtime import job
from graphdsl.backends.cpu.runtime.pool import Pool
from tests.backends.cpu.runtime.test_pool import PICTURE, network
from tests.support import build


@pytest.mark.parametrize("threads", [1, 3])
def test_a_run_that_is_cut_into_chunks_gives_the_same_bits(threads, monkeypatch):
    device = dml.Device("cpu", threads=threads)
    expected = build(device, network, PICTURE)(PICTURE)
    monkeypatch.setattr(job, "_CHUNK_CYCLES", 1)
    np.testing.assert_array_equal(build(device, network, PICTURE)(PICTURE), expected)


@pytest.mark.parametrize("sizes", [[2048, 2048], ["N", "N"]])
def test_a_reduction_that_misses_the_cache_returns_to_python_often(sizes, monkeypatch):
    """One of its operands is read down columns, at tens of nanoseconds for each element."""
    builder, chunks = dml.GraphBuilder(dml.Device("cpu", threads=1)), []
    x = builder.input("x", sizes, "float64")
    model = builder.build(outputs=[dml.reduce_max(x[:, None] + x.T, [2])])
    monkeypatch.setattr(Pool, "run", lambda *chunk: chunks.append(chunk))
    model(np.zeros((2048, 2048)))
    assert 2048**3 / len(chunks) < 10_000_000


@pytest.fixture
def interruptible():
    """A process that a script starts in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_run_inside_its_only_kernel_and_the_model_goes_on(threads):
    def nearest(x, y):
        return dml.reduce_min(abs(x.reshape(-1, 1) - y.reshape(1, -1)), [1], keepdims=False)

    model = build(dml.Device("cpu", threads=threads), nearest, ["N"], ["M"])
    x = np.zeros(1_000_000, np.float32)
    out = np.full_like(x, -1)

    def interrupt_once_begun():
        while out[0]:
            time.sleep(0.01)
        signal.raise_signal(signal.SIGINT)

    (watcher := threading.Thread(target=interrupt_once_begun, daemon=True)).start()
    with pytest.raises(KeyboardInterrupt):
        model(x, x, out=out)
    watcher.join()
    assert out[-1] == -1
    assert (model(x[:3000] + 2, x[:3000]) == 2).all()


def test_a_run_of_one_row_is_not_cut_up_as_if_it_had_many(monkeypatch):
    builder, chunks = dml.GraphBuilder(dml.Device("cpu", threads=1)), []
    x, w = builder.input("x", ["T", 1024]), builder.weight("w", np.zeros((1024, 1024), "float32"))
    for _ in range(24):
        x = x @ w
    model = builder.build(outputs=[x])
    monkeypatch.setattr(Pool, "run", lambda *chunk: chunks.append(chunk))
    model(np.zeros((1, 1024)))
    assert len(chunks) == 1
    model(np.zeros((256, 1024)))
    assert len(chunks) > 2
