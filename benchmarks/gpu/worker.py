"""One engine on one case, in a process of its own: prepare, check, wait for quiet, and time."""

import multiprocessing
import os
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch

import graphdsl as dml
from benchmarks.gpu.cases import OURS, Case
from benchmarks.gpu.engines import PREPARERS, Settings
from benchmarks.timing import TOLERANCE, Task, time_call
from models.weights import Array

Update = dict[str, Any]
"""Some fields of a `Result`. An empty one says that the worker has nothing to do for now."""

_SECONDS = 0.25
_FEWEST_RUNS, _LOOP_RUNS = 5, 50
_CYCLES_PER_MS = 2_000_000
_LOW_PRECISION_TOLERANCE = 1e-2
_PEERS_ALLOWANCE = 5
"""They round after every operator, and to drop one for that would flatter graphdsl."""


def serve(case: Case, engine: str, settings: Settings, log: Path, parent: Connection) -> None:
    os.setsid()  # So that the compilers that it starts can be ended with it.
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    # With the inherited method, Inductor's locks would outlive a worker that is ended.
    multiprocessing.set_start_method("fork", force=True)
    # Many workers compile at once, and by default each would take every core.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    try:
        with torch.inference_mode():
            for update in measure(case, engine, settings, np.load(oracle_path(case, settings))):
                parent.send(update)
                if not update:
                    parent.recv()
    except Exception as error:
        traceback.print_exc()
        summary = next(iter(str(error).strip().splitlines()), "")
        parent.send({"problem": f"failed: {type(error).__name__}: {summary} (see {log})"})


def oracle_path(case: Case, settings: Settings) -> Path:
    return settings.lock.with_name(f"{case.network}.npy")


def measure(case: Case, engine: str, settings: Settings, expected: Array) -> Iterator[Update]:
    if settings.has_gpu:
        # Graphs cannot be captured in the default stream.
        torch.cuda.set_stream(torch.cuda.Stream())
    start = time.perf_counter()
    ready = PREPARERS[engine](case, settings)
    yield {"prepare_seconds": time.perf_counter() - start}
    yield {"error": check(ready.output, expected, case.precision, engine)}
    yield {}
    timer = _time_on_gpu if settings.has_gpu else _time_on_host
    yield {**timer(ready.run), "peak_bytes": ready.peak_bytes}
    if ready.model:
        yield {"kernels": _kernels(ready.model, case.input(), settings.has_gpu)}
    yield {}


def check(result: Array, expected: Array, precision: str, engine: str) -> float:
    """The relative error. A wrong result is not worth timing."""
    if result.shape != expected.shape:
        raise dml.GraphDSLError(f"the result has the shape {result.shape}, not {expected.shape}")
    tolerance = TOLERANCE if precision == "float32" else _LOW_PRECISION_TOLERANCE
    error = float(np.linalg.norm(result - expected) / np.linalg.norm(expected))
    if not error <= tolerance * (1 if engine == OURS else _PEERS_ALLOWANCE):
        raise dml.GraphDSLError(f"the result differs from PyTorch's on the CPU by {error:.1e}")
    return error


def _time_on_gpu(run: Task) -> Update:
    def loop() -> None:
        for _ in range(_LOOP_RUNS):
            run()
        torch.cuda.synchronize()

    # The loop comes first, and also brings the card's clocks up.
    loop_ms = statistics.median(_sample(lambda: time_call(loop))) / _LOOP_RUNS
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def once() -> float:
        # The card spins while the host queues the run, so the events see none of Python's time.
        torch.cuda._sleep(int((2 * loop_ms + 0.5) * _CYCLES_PER_MS))
        start.record()
        run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    return _summary(_sample(once), loop_ms)


def _time_on_host(run: Task) -> Update:
    samples = [time_call(run) for _ in range(2)]
    return _summary(samples, statistics.mean(samples))


def _sample(measure: Callable[[], float]) -> list[float]:
    samples: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while len(samples) < _FEWEST_RUNS or time.perf_counter() < deadline:
        samples.append(measure())
    return samples


def _summary(samples: list[float], loop_ms: float) -> Update:
    lower, median, upper = statistics.quantiles(samples, method="inclusive")
    return {"time_ms": median, "quartiles_ms": [lower, upper], "loop_ms": loop_ms}


def _kernels(model: dml.Model, input: Array, has_gpu: bool) -> list[Update]:
    """The simulator's times are not set against a card's roofline."""
    measured = dml.CostModel().profile_measure(model, input, repeats=None if has_gpu else 1).kernels
    total = sum(kernel.time_ms for kernel in measured)
    return [
        {
            **vars(kernel),
            "share": kernel.time_ms / total,
            "roofline_ms": ideal.time_ms,
            "over_roofline": kernel.time_ms / ideal.time_ms if has_gpu else None,
        }
        for kernel, ideal in zip(measured, dml.CostModel().estimate(model).kernels, strict=True)
    ]
