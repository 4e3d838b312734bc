"""The CPU's kernels stay inside their buffers. Each run is in a process that may die."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from stress import kernels
from stress.kernel_cases import KINDS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="guard pages need mprotect")

SEEDS = [range(len(KINDS)), range(len(KINDS), 2 * len(KINDS)), range(100, 150)]

STRAY = """
import graphdsl as dml, numpy as np, resource
from graphdsl.backends.cpu.runtime import job
from stress.guard_pages import guard_pages

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
start = job.Job.__init__
job.Job.__init__ = lambda self, *given: start(
    self, *given[:4], {{x: place + {shift} for x, place in given[4].items()}}, *given[5:]
)
with guard_pages({side!r}):
    builder = dml.GraphBuilder("cpu")
    {action}
"""
RUNNING = 'dml.abs(builder.input("x", [5])).eval(np.ones(5))'
BINDING = 'builder.build(outputs=[dml.abs(builder.weight("w", np.ones(5)))])'


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])


@pytest.mark.parametrize(
    ("side", "shift", "action"),
    [("end", 4, RUNNING), ("start", -4, RUNNING), ("end", 4, BINDING)],
    ids=["end", "start", "binding"],
)
def test_a_kernel_that_strays_by_one_element_dies(side, shift, action):
    script = STRAY.format(side=side, shift=shift, action=action)
    child = subprocess.run([sys.executable, "-c", script])
    assert child.returncode == -signal.SIGSEGV


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
@pytest.mark.slow
def test_kernels_between_guard_pages_match_the_reference(seeds):
    outcomes = dict(kernels.outcomes(seeds))
    assert list(outcomes) == list(seeds)
    assert {seed: x for seed, x in outcomes.items() if not x.isdigit()} == {}
