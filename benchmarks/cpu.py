"""Times the CPU back end beside ONNX Runtime: float32, batch 1, NumPy arrays in and out."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence

import numpy as np

import graphdsl as dml
from benchmarks.networks import NETWORKS, Network
from benchmarks.timing import check, medians, print_heading, print_row, spread, take_turns
from models.weights import Array

Engine = Callable[[Array], Array]


def onnx_runtime(network: Network, threads: int) -> Engine:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    providers = ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(network.onnx(), options, providers=providers)
    return lambda input: np.asarray(session.run(None, {"input": input})[0])


def compare(network: Network, threads: int, rounds: int) -> None:
    """Print one row of the table."""
    input = np.ascontiguousarray(network.input())
    ours, peer = network.build(dml.Device("cpu", threads=threads)), onnx_runtime(network, threads)
    error = check(network.title, ours(input), peer(input), "ONNX Runtime")
    pairs = take_turns(lambda: ours(input), lambda: peer(input), rounds)
    speed = spread([theirs / mine for mine, theirs in pairs])
    print_row(network.title, threads, *medians(pairs), speed, f"{error:.0e}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5, help="bursts for each engine")
    options = parser.parse_args(argv)
    print_heading(
        "Network", "Threads", "graphdsl, ms", "ONNX Runtime, ms", "Speed ratio (range)", "Error"
    )
    try:
        for name in options.networks:
            for threads in options.threads:
                compare(NETWORKS[name], threads, max(options.rounds, 1))
    except dml.GraphDSLError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
