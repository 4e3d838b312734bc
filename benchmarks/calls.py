"""Times a repeated call to a graph of one operator, which is nearly all Python's time.

On a GPU, each way to call is set beside the least that CuPy itself must do: launch the CUDA graph,
allocate any new GPU array, and for host arrays copy them and wait.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import graphdsl as dml
from benchmarks.timing import Task, check, print_heading, print_row, spread
from models.weights import Array

_TARGET_MICROSECONDS = 10
_CALLS = 200

Ways = dict[str, tuple[Task, Task]]
"""Each way to call, and the work in it that is not graphdsl's."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.calls", description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: the GPU if there is one"
    )
    parser.add_argument("--rounds", type=int, default=51, help=f"of {_CALLS} calls (%(default)s)")
    options = parser.parse_args(argv)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        _report(dml.Device(options.device), options.rounds)
    except dml.GraphDSLError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _report(device: dml.Device, rounds: int) -> None:
    builder = dml.GraphBuilder(device)
    builder.output("y", dml.activation_relu(builder.input("x", [16])))
    model, x = builder.build(), np.linspace(-1, 1, 16, dtype=np.float32)
    check("ReLU", model(x), np.maximum(x, 0), "NumPy")
    ways, wait = _on_gpu(model, x) if device.name == "cuda" else (_on_host(model, x), _nothing)
    print(device)
    print_heading("Call", "Microseconds", "CuPy's share", "graphdsl's share (range)", "Verdict")
    for way, tasks in ways.items():
        times = [[_microseconds(task, wait) for task in tasks] for _ in range(rounds)]
        own = [whole - least for whole, least in times]
        is_met = statistics.median(own) <= _TARGET_MICROSECONDS
        medians = (f"{statistics.median(column):.1f}" for column in zip(*times, strict=True))
        print_row(f"`{way}`", *medians, spread(own), "met" if is_met else "MISSED")


def _microseconds(task: Task, wait: Task) -> float:
    start = time.perf_counter()
    for _ in range(_CALLS):
        task()
    seconds = time.perf_counter() - start
    wait()
    return 1e6 * seconds / _CALLS


def _nothing() -> None:
    pass


def _on_host(model: dml.Model, x: Array, least: Task = _nothing) -> Ways:
    context = model.create_context()
    return {
        "model(x)": (partial(model, x), least),
        "model(x, out=y)": (partial(model, x, out=np.empty_like(x)), least),
        "model.run(inputs)": (partial(model.run, {"x": x}), least),
        "context(x)": (partial(context, x), least),
    }


def _on_gpu(model: dml.Model, x: Array) -> tuple[Ways, Task]:
    import cupy

    runtime, stream = cupy.cuda.runtime, cupy.cuda.Stream(non_blocking=True)
    source, target, context = cupy.asarray(x), cupy.asarray(x), model.create_context()
    for _ in range(2):
        context(source, out=target).get()
    launch = partial(_graph_of(context).launch, stream)
    host = x.copy()
    up = source.data.ptr, host.ctypes.data, x.nbytes, runtime.memcpyDefault, stream.ptr
    down = host.ctypes.data, target.data.ptr, x.nbytes, runtime.memcpyDefault, stream.ptr

    def round_trip(kept: object = host) -> None:
        runtime.memcpyAsync(*up)
        launch()
        runtime.memcpyAsync(*down)
        stream.synchronize()

    def allocate_and_launch() -> None:
        cupy.ndarray(x.shape, x.dtype)
        launch()

    ways: Ways = {
        **_on_host(model, x, round_trip),
        "model(gpu_x)": (partial(model, source), allocate_and_launch),
        "model(gpu_x, out=gpu_y)": (partial(model, source, out=target), launch),
        "context(gpu_x, out=gpu_y, stream=s)": (
            partial(context, source, out=target, stream=stream),
            launch,
        ),
    }
    return ways, runtime.deviceSynchronize


def _graph_of(context: Any) -> Any:
    """The `cupy.cuda.Graph` that a context has captured, so that both sides run one kernel."""
    ((runner,),) = context._runners.idle.values()
    (job,) = runner._jobs.values()
    return job.graph.value[0]


if __name__ == "__main__":
    sys.exit(main())
