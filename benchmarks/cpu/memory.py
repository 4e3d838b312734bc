"""How far a model raises the peak resident memory of a fresh process, beyond its imports."""

import importlib
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import graphdsl as dml
from benchmarks.cpu.cases import CASES, Inputs
from benchmarks.cpu.peers import import_peer, onnx_runtime
from benchmarks.cpu.tables import Row, Table, verdict
from benchmarks.timing import in_new_process
from graphdsl.compiler.passes.arena import byte_size
from graphdsl.runtime.model import engine_of

_TARGET = 1.0
_RUNS = 3
"""ONNX Runtime plans its memory from the first run, and allocates that in the second."""


def table(options: Namespace) -> Table:
    columns = "Network", "Threads", "graphdsl, MB", "Of that, Winograd's filters"
    return Table((*columns, "ONNX Runtime, MB", "Ratio", "Target", "Verdict"), _rows(options))


def growth(model: dml.Model, inputs: Inputs, threads: int) -> int:
    """The bytes to load and run a model. Having been built, its kernels are in the cache."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model"))
        return in_new_process(_graphdsl_growth, path, inputs, threads)


def peer_growth(file: bytes, inputs: Inputs, threads: int) -> int:
    """The bytes that ONNX Runtime takes to load and run a file."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(file)
        return in_new_process(_onnx_runtime_growth, path, inputs, threads)


def _rows(options: Namespace) -> Iterator[Row]:
    for case in (CASES[name] for name in options.networks):
        for threads in options.threads:
            model, inputs = case.build(threads), case.inputs()
            theirs = peer_growth(case.onnx(), inputs, threads)
            ours, filters = growth(model, inputs, threads), _transformed_bytes(model)
            sizes = {"graphdsl": ours, "transformed_filters": filters, "onnxruntime": theirs}
            megabytes = [f"{size / 1e6:.1f}" for size in sizes.values()]
            ratio = ours / theirs
            met = ratio <= _TARGET
            yield Row(
                [case.title, threads, *megabytes, f"{ratio:.2f}", _TARGET, verdict(met)],
                {"network": case.title, "threads": threads, "bytes": sizes}
                | {"ratio": ratio, "target": _TARGET, "met": met},
            )


def _transformed_bytes(model: dml.Model) -> int:
    compiled = engine_of(model).programs[0].compiled
    assert compiled
    return sum(
        byte_size(x, {}) for x in compiled.running.weights if x.name.endswith(".transformed")
    )


def _graphdsl_growth(path: Path, inputs: Inputs, threads: int) -> int:
    before = resident_after_imports()
    model = dml.load(path, dml.Device("cpu", threads=threads))
    for _ in range(_RUNS):
        model.run(inputs)
    return resident("VmHWM") - before


def _onnx_runtime_growth(path: Path, inputs: Inputs, threads: int) -> int:
    import_peer("onnxruntime")
    before = resident("VmRSS")
    engine = onnx_runtime(str(path), threads)
    for _ in range(_RUNS):
        engine(inputs)
    return resident("VmHWM") - before


def resident_after_imports() -> int:
    importlib.import_module("graphdsl.backends.cpu.backend")  # With LLVM, which is deferred.
    return resident("VmRSS")


def resident(field: str) -> int:
    """Not from `getrusage`, whose peak begins as that of the parent process."""
    if not (status := Path("/proc/self/status")).is_file():
        raise dml.GraphDSLError("memory is measured on Linux only; leave that table out")
    fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
    return 1024 * int(fields[field].split()[0])
