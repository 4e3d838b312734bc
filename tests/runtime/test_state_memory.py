"""What a step of a stateful model writes, moves and prepares, and what interrupting it leaves."""

import gc
import itertools
import linecache
import sys
import weakref

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cpu.runner import CpuRunner
from graphdsl.backends.cpu.runtime.pool import Pool
from graphdsl.backends.cuda.runner import CudaRunner
from graphdsl.backends.host_storage import HostStorage
from graphdsl.ir.shapes import extents, symbols_in
from graphdsl.runtime.device import backend_of
from graphdsl.runtime.model import engine_of
from tests.support import assert_close, noise, with_arena


def decoder(device, layers=1, has_mask=False):
    """Layers of attention over a cache, with a running total beside them."""
    builder = dml.GraphBuilder(device)
    x = builder.input("x", [1, 2, "T", 8])
    mask = builder.input("mask", ["M"]) if has_mask else None
    for layer in range(layers):
        with builder.scope(layer):
            keys, values = (
                builder.update(name, dml.join([builder.state(name, [1, 2, "P", 8]), new], 2))
                for name, new in (("keys", x * 2), ("values", x + 1))
            )
            x = dml.attention(x, keys, values, mask, causal=True)
    builder.update("total", builder.state("total", [1, 2, 8]) + x.sum(axis=2))
    builder.output("y", x)
    return builder


def rows_written(model):
    """The symbols that decide how much each kernel writes into a state that grows."""
    plan = engine_of(model).programs[0].compiled.running
    growing = set(plan.inputs) & set(plan.outputs)
    stores = [x for kernel in plan.kernels for x in kernel.targets() if x.tensor in growing]
    return [{x.name for x in symbols_in(extents(store.variables))} for store in stores]


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x: calls.append(None) or original(*x))
    return calls


@pytest.mark.parametrize("profiles", [[], [dml.Profile(T=(1, 1, 4), P=(0, 50, 100))]])
def test_a_step_stores_only_the_new_rows_and_readers_load_from_the_state(
    compiling_device, profiles
):
    builder = dml.GraphBuilder(compiling_device)
    x, past = builder.input("x", [3, "T", 8]), builder.state("past", [3, "P", 8])
    builder.update("past", dml.join([past, x * 2], 1))
    builder.output("y", dml.join([past, x * 2], 1).max(axis=2).T)  # An equal join is the same one.
    model = builder.build(profiles=profiles)
    plan = engine_of(model).programs[0].compiled.running
    assert rows_written(model) == [{"T"}]
    assert [kernel.reads for kernel in plan.kernels] == [plan.inputs[:1], plan.inputs[1:]]
    assert not plan.temporaries


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.slow_on("cuda-sim", "cuda")
def test_most_steps_prepare_no_job_and_move_no_state(compiling_device, monkeypatch, has_mask):
    device = with_arena(compiling_device)
    model = decoder(device, has_mask=has_mask).build()
    context, expected = model.create_context(), model.to("reference").create_context()
    jobs = count_calls(monkeypatch, CpuRunner if device.name == "cpu" else CudaRunner, "_prepare")
    moves = count_calls(monkeypatch, type(backend_of(device).create_storage()), "copy")
    for step, length in enumerate([130, *[1] * 150]):
        total = 130 + step
        inputs = [noise(1, 2, length, 8, seed=step), *[noise(total)] * has_mask]
        assert_close(context(*inputs), expected(*inputs))
    assert rows_written(model) == [{"T"}] * 2
    assert len(jobs) <= 3 + has_mask
    assert len(moves) == 2 * (1 + (device.name == "cpu"))  # The reference's are counted too.


def test_the_python_in_a_step_does_not_grow_with_the_layers():
    def calls_in_a_step(layers):
        context, calls = decoder("cpu", layers).build().create_context(), []
        for _ in range(3):
            context(x)
        sys.setprofile(lambda frame, event, argument: calls.append(event))
        try:
            context(x)
        finally:
            sys.setprofile(None)
        return len(calls)

    x = noise(1, 2, 1, 8)
    assert calls_in_a_step(3) == calls_in_a_step(9)


def test_a_run_that_is_cut_into_chunks_does_only_its_own_items(monkeypatch):
    monkeypatch.setattr("graphdsl.backends.cpu.runtime.job._CHUNK_CYCLES", 10_000)
    builder = dml.GraphBuilder(dml.Device("cpu", threads=2))
    joined = dml.join([builder.state("past", ["P", 512]), builder.input("x", ["T", 512])], 0)
    builder.output("y", dml.exp(builder.update("past", joined)))
    context, rows = builder.build().create_context(), noise(500, 512)
    chunks = count_calls(monkeypatch, Pool, "run")
    for start, stop in itertools.pairwise([0, 257, 258, 259, 400, 401, 500]):
        out = np.zeros((600, 512), np.float32)
        assert_close(context(rows[start:stop], out=out[:stop]), np.exp(rows[:stop]))
        assert not out[stop:].any()
    assert len(chunks) > 20


def test_a_cuda_graph_is_captured_once_for_many_lengths(cuda_device, monkeypatch):
    builder = dml.GraphBuilder(cuda_device)
    joined = dml.join([builder.state("past", ["P", 64]), builder.input("x", [1, 64])], 0)
    builder.output("y", builder.update("past", joined) * 2)
    context, rows = builder.build().create_context(), noise(20, 64)
    stream = backend_of(cuda_device).driver.create_stream()
    captures = count_calls(monkeypatch, type(stream), "capture")
    for length, row in enumerate(rows, 1):
        assert np.array_equal(context(row[None]), 2 * rows[:length])
    assert len(captures) == 1


def test_growth_holds_only_one_state_twice(monkeypatch):
    context = decoder("reference", layers=3).build().create_context()
    alive, most, allocate = [], [], HostStorage.allocate

    def watched(storage, size):
        alive.append(weakref.ref(block := allocate(storage, size)))
        most.append(sum(x() is not None for x in alive))
        return block

    monkeypatch.setattr(HostStorage, "allocate", watched)
    gc.disable()
    try:
        context(noise(1, 2, 60, 8)), context(noise(1, 2, 60, 8))
        assert (len(alive), max(most)) == (8 + 6, 8 + 1)
        del context
        assert not any(x() for x in alive)
    finally:
        gc.enable()


@pytest.mark.parametrize("length", [1, 30])
@pytest.mark.slow_on("cuda-sim", "cuda")
def test_an_interruption_at_any_line_leaves_the_state_whole(compiling_device, length):
    """The longer run has to grow the caches. Only the last lines of a run follow its commit."""
    builder = dml.GraphBuilder(compiling_device)
    x = builder.input("x", [2, "T"])
    joined = builder.update("past", dml.join([builder.state("past", [2, "P"]), x], 1))
    builder.update("twin", dml.join([builder.state("twin", [2, "P"]), -x], 1))
    builder.output("y", builder.update("total", builder.state("total", [2]) + joined.sum(axis=1)))
    model, first, second = builder.build(), noise(2, 60), noise(2, length)
    watched = ("runtime/state_store.py", "runtime/engine.py", "/runner.py", "stateful_job.py")

    def interrupted_at(line):
        def trace(frame, event, argument):
            nonlocal line
            # A signal cannot come between the end of a block and the release of its lock.
            text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()
            if event == "line" and not text.startswith("with ") and (line := line - 1) == 0:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename.endswith(watched) else None

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            context(second)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(previous)
        return False

    twin = model.create_context()
    twin(first)
    before, expected, after, committed = dict(twin.state), twin(second), dict(twin.state), 0
    for line in range(1, 10_000, 3):
        context = model.create_context()
        context(first)
        if not interrupted_at(line):
            break
        if context.state["past"].shape == before["past"].shape:
            assert all(np.array_equal(context.state[name], before[name]) for name in before)
            assert np.array_equal(context(second), expected)
        else:
            committed += 1
        assert all(np.array_equal(context.state[name], after[name]) for name in after)
    assert line > 100 and committed <= 2
