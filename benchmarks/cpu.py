"""Times the CPU back end beside ONNX Runtime: float32, batch 1, NumPy arrays in and out."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np

import graphdsl as dml
from benchmarks.networks import NETWORKS, Network
from models.weights import Array

Engine = Callable[[Array], Array]

TOLERANCE = 1e-4
_BURST_SECONDS = 0.3
_SETTLING_SECONDS = 0.1
"""ONNX Runtime's idle threads spin for a while, and would slow whatever ran next."""


def onnx_runtime(network: Network, threads: int) -> Engine:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    providers = ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(network.onnx(), options, providers=providers)
    return lambda input: np.asarray(session.run(None, {"input": input})[0])


def check(title: str, result: Array, expected: Array) -> float:
    """The relative error. A wrong result is not worth timing."""
    error = float(np.linalg.norm(result - expected) / np.linalg.norm(expected))
    if not error <= TOLERANCE:
        raise dml.GraphDSLError(f"{title} differs from ONNX Runtime by {error:.1e}")
    return error


def time_burst(engine: Engine, input: Array) -> float:
    """The median milliseconds of a burst of calls, after one that is not counted."""
    time.sleep(_SETTLING_SECONDS)
    engine(input)
    times: list[float] = []
    deadline = time.perf_counter() + _BURST_SECONDS
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        engine(input)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def compare(network: Network, threads: int, rounds: int) -> str:
    """One row of the table. The engines take turns, so that drift affects both alike."""
    input = np.ascontiguousarray(network.input())
    ours, peer = network.build(dml.Device("cpu", threads=threads)), onnx_runtime(network, threads)
    error = check(network.title, ours(input), peer(input))
    pairs = [(time_burst(ours, input), time_burst(peer, input)) for _ in range(rounds)]
    our_time, peer_time = map(statistics.median, zip(*pairs, strict=True))
    ratios = [theirs / mine for mine, theirs in pairs]
    speed = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    cells = (
        network.title,
        threads,
        *map(_three_digits, (our_time, peer_time)),
        speed,
        f"{error:.0e}",
    )
    return f"| {' | '.join(map(str, cells))} |"


def _three_digits(value: float) -> str:
    return f"{float(f'{value:.3g}'):g}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5, help="bursts for each engine")
    options = parser.parse_args(argv)
    print("| Network | Threads | graphdsl, ms | ONNX Runtime, ms | Speed ratio (range) | Error |")
    print("| --- | --- | --- | --- | --- | --- |")
    try:
        for name in options.networks:
            for threads in options.threads:
                print(compare(NETWORKS[name], threads, max(options.rounds, 1)), flush=True)
    except dml.GraphDSLError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
