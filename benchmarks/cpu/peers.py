"""The other engines, each set up for the least latency in float32."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import graphdsl as dml
from benchmarks.cpu.cases import Inputs
from models.weights import Array

Engine = Callable[[Inputs], Sequence[Array]]

TITLES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def import_peer(name: str) -> Any:
    """With its telemetry off."""
    if importlib.util.find_spec(name) is None:
        raise dml.GraphDSLError(
            f'{TITLES.get(name, name)} is not installed. Run `pip install ".[peers]"` in the '
            "checkout, or leave out what needs it."
        )
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # OpenVINO's converter reports that it was imported, and is skipped if it cannot be.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    return importlib.import_module(name)


def onnx_runtime(model: bytes | str, threads: int) -> Engine:
    """Its defaults are its fastest: every graph optimisation, and threads that spin."""
    onnxruntime = import_peer("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: session.run(names, inputs)


def openvino(model: bytes | str, threads: int) -> Engine:
    """It would choose bfloat16 where there is any, and pin the thread that all engines share."""
    core = import_peer("openvino").Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()


PEERS = {"onnxruntime": onnx_runtime, "openvino": openvino}
