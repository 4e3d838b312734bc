import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cpu.codegen.machine import host
from graphdsl.backends.cpu.runtime.library import load
from graphdsl.backends.cpu.runtime.memory import address
from graphdsl.backends.cpu.runtime.pool import Pool
from tests.support import build, noise

PICTURE = noise(1, 16, 61, 67)


def network(x):
    return dml.instance_normalization(dml.convolution(x, noise(24, 16, 3, 3)))


def workers():
    """Not the compiler's threads, one of which may outlive a build by a moment."""
    return {x for x in threading.enumerate() if x.name.removeprefix("graphdsl-").isdigit()}


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_results_are_the_same_bit_for_bit_on_any_number_of_threads(threads):
    expected = build(dml.Device("cpu", threads=1), network, PICTURE)(PICTURE)
    model = build(dml.Device("cpu", threads=threads), network, PICTURE)
    with ThreadPoolExecutor(3) as callers:
        for result in callers.map(model, [PICTURE] * 60):
            np.testing.assert_array_equal(result, expected)


# Signs its thread's scratch with its arguments' address, and counts resumptions there: first those
# that find another launch's signature, and then those that find their own.
SIGNING = """
define void @kernel(ptr %counts, ptr %scratch, i64 %begin, i64 %end, i64 %resumes) {
  %signature = load ptr, ptr %scratch
  store ptr %counts, ptr %scratch
  %same = icmp eq ptr %signature, %counts
  %place = zext i1 %same to i64
  %count = getelementptr i64, ptr %counts, i64 %place
  atomicrmw add ptr %count, i64 %resumes monotonic
  ret void
}
"""


@pytest.mark.parametrize("threads", [2, 16])
def test_a_thread_resumes_only_a_launch_that_it_has_been_in(threads):
    """A worker may steal from the first queue while the others are still being dealt."""
    library, pool = load(SIGNING, host(), "kernel"), Pool(threads)
    counts, scratch = np.zeros((20_000, 2), np.int64), np.zeros((threads, 16), np.int64)
    steps = np.int64([(library.address("kernel"), address(x), 4 * threads, 1, 0) for x in counts])
    for _ in range(10):
        pool.run(address(steps), len(steps), address(scratch), scratch[0].nbytes, shared=True)
    wrong, right = counts.sum(0)
    assert wrong == 0 < right


# Notes in scratch the fewest items that it was given, and sets the word at its arguments to 1.
NOTING = """
define void @kernel(ptr %word, ptr %scratch, i64 %begin, i64 %end, i64 %resumes) {
  %count = sub i64 %end, %begin
  atomicrmw min ptr %scratch, i64 %count monotonic
  store i64 1, ptr %word
  ret void
}
"""


def test_a_worker_that_sees_a_queue_before_its_grain_still_claims_an_item():
    """Arm may reorder those two loads. With no item, nothing would keep the step's memory alive."""
    library, pool, fewest = load(NOTING, host(), "kernel"), Pool(1), np.int64([2])
    state = pool._workers._state
    step = np.int64([library.address("kernel"), address(state[4:]), 2, 1, 0])
    state[3:6] = address(step), 0, address(fewest)  # The step, a stale grain, and scratch.
    state[[16, 32, 33]] = 2  # The unfinished items, and the queue's items and end.
    pool._workers._serve(address(state), 0)
    assert (fewest[0], state[16]) == (1, 0)


def test_workers_end_with_their_device():
    before = workers()
    model = build(dml.Device("cpu", threads=4), network, PICTURE)
    model(PICTURE)
    assert len(workers() - before) == 3
    del model
    gc.collect()
    assert not workers() - before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_process_runs_its_parents_model_with_workers_of_its_own():
    script = """
import os
from tests.backends.cpu.runtime.test_pool import PICTURE, build, dml, network, workers
model = build(dml.Device("cpu", threads=2), network, PICTURE)
expected = model(PICTURE)
if os.fork() == 0:
    os._exit(not ((model(PICTURE) == expected).all() and len(workers()) == 1))
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_the_cpu_needs_no_compiler_on_the_path(tmp_path):
    script = """
import graphdsl as dml
x = dml.GraphBuilder("cpu").input("x", [2])
assert dml.activation_relu(x * 2).eval([-1, 3]).tolist() == [0, 6]
"""
    environment = {**os.environ, "PATH": "", "GRAPHDSL_CACHE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60, env=environment)
    assert list(tmp_path.glob("kernels/*.ll"))


def test_a_run_too_short_to_be_helped_starts_no_worker():
    before, x = workers(), noise(20_000)
    model = build(dml.Device("cpu", threads=2), lambda x: x + 1, x)
    np.testing.assert_array_equal(model(x), x + 1)
    assert not workers() - before
