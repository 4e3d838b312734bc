"""Times quantised ONNX files on the CPU, beside ONNX Runtime and beside the float original."""

import argparse
import functools
import itertools
import statistics
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import graphdsl as dml
from benchmarks.cpu import kernels, memory
from benchmarks.cpu.cases import CASES, Case, Inputs
from benchmarks.cpu.peers import import_peer, onnx_runtime
from benchmarks.cpu.speed import judge
from benchmarks.cpu.tables import Row, Table, parse_with_shared_options, report, verdict
from benchmarks.timing import short_turns, three_digits
from graphdsl.cache import cache_folder
from graphdsl.files import replacing
from models import hub, imagenet, resnet
from models.command_line import DATA, command
from models.weights import Array

_FURTHEST = 1.5
"""A quantised network is chaotic, so a result is judged by its distance from the float one. That
may be this many times ONNX Runtime's."""


def pictures() -> list[Inputs]:
    """A photograph, its mirror image and its middle, to calibrate on and to classify."""
    cat = dml.read_picture(DATA / "cat.png")
    views = cat, cat[:, ::-1], cat[len(cat) // 6 : -len(cat) // 6]
    return [{"input": np.ascontiguousarray(imagenet.to_input(x))} for x in views]


def _resnet(device: dml.Device) -> dml.GraphBuilder:
    builder = dml.GraphBuilder(device)
    resnet.declare(builder, resnet.published_weights(18))
    return builder


def _quantized(name: str, form: str) -> bytes:
    """The file from ONNX Runtime's quantiser, which is made once and kept.

    Its weights have 7 bits, as that engine's products otherwise saturate without VNNI.
    """
    path = cache_folder() / "benchmarks" / f"{name}.{form}.onnx"
    if path.is_file():
        return path.read_bytes()
    tools, feeds = import_peer("onnxruntime.quantization"), iter(pictures())
    with tempfile.TemporaryDirectory() as folder:
        plain, folded, result = (Path(folder, f"{x}.onnx") for x in range(3))
        plain.write_bytes(ORIGINALS[name].onnx())
        tools.quant_pre_process(plain, folded, skip_symbolic_shape=True)
        tools.quantize_static(
            folded,
            result,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            quant_format=tools.QuantFormat[form],
            per_channel=True,
            reduce_range=True,
            activation_type=tools.QuantType.QUInt8,
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(result.read_bytes())
    return path.read_bytes()


def _dynamic_minilm() -> bytes:
    file = "onnx/model_quantized.onnx"
    return hub.fetch("Xenova/all-MiniLM-L6-v2", file, "Leave it out of --networks.").read_bytes()


def case_for(name: str, form: str) -> Case:
    original = ORIGINALS[name]
    file = _dynamic_minilm if form == "dynamic" else functools.partial(_quantized, name, form)
    case = replace(original, title=f"{original.title}, {form}", target=1.0, published=file)
    return replace(case, builder=lambda device: dml.from_onnx(case.onnx(), device))


ORIGINALS = {
    "squeezenet": CASES["squeezenet"],
    "resnet18": Case("ResNet-18", 1.0, _resnet, lambda: pictures()[0]),
    "minilm": CASES["minilm"],
}
FORMS = {
    "squeezenet": ["QDQ", "QOperator"],
    "resnet18": ["QDQ", "QOperator"],
    "minilm": ["dynamic"],
}


@command
def main(argv: Sequence[str] | None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quantized", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=_TABLES, default=["speed", "memory"])
    parser.add_argument("--networks", nargs="+", choices=FORMS, default=list(FORMS))
    report(_TABLES, parse_with_shared_options(parser, argv), {})


def _chosen(options: Namespace) -> Iterator[tuple[Case, Case, int]]:
    for name in options.networks:
        for form, threads in itertools.product(FORMS[name], options.threads):
            yield ORIGINALS[name], case_for(name, form), threads


def _first(model: dml.Model, inputs: Inputs) -> Array:
    result: Array = next(iter(model.run(inputs).values()))
    return result


def _speeds(options: Namespace) -> Iterator[Row]:
    for original, case, threads in _chosen(options):
        model, exact = case.build(threads), original.build(threads)
        peer, inputs = onnx_runtime(case.onnx(), threads), case.inputs()
        feeds = pictures() if "input" in inputs else [inputs]
        ours, theirs, floats = (
            np.concatenate([run(x) for x in feeds])
            for run in (
                functools.partial(_first, model),
                lambda x, peer=peer: peer(x)[0],
                functools.partial(_first, exact),
            )
        )
        errors = [
            float(np.linalg.norm(x - floats) / np.linalg.norm(floats)) for x in (ours, theirs)
        ]
        if not errors[0] <= _FURTHEST * errors[1]:
            raise dml.GraphDSLError(f"{case.title} is off by {errors[0]:.1e}, not {errors[1]:.1e}")
        classes = [x.reshape(len(feeds), -1).argmax(1) for x in (ours, floats)]
        kept = f"{np.equal(*classes).sum()} of {len(feeds)}" if "input" in inputs else ""
        tasks = [functools.partial(run, inputs) for run in (model.run, peer, exact.run)]
        times = short_turns(tasks, options.rounds)
        judged, figures = judge([b / a for a, b in zip(times[0], times[1], strict=True)], 1.0)
        cells = [three_digits(statistics.median(x)) for x in times]
        yield Row(
            [case.title, threads, *cells, *judged, ", ".join(f"{x:.3f}" for x in errors), kept],
            {"network": case.title, "threads": threads, **figures}
            | {"milliseconds": times, "errors": errors},
        )


def _footprints(options: Namespace) -> Iterator[Row]:
    for _, case, threads in _chosen(options):
        ours = memory.growth(case.build(threads), case.inputs(), threads)
        theirs = memory.peer_growth(case.onnx(), case.inputs(), threads)
        cells = f"{ours / 1e6:.1f}", f"{theirs / 1e6:.1f}", f"{ours / theirs:.2f}"
        yield Row(
            [case.title, threads, *cells, verdict(ours <= theirs)],
            {"network": case.title, "threads": threads, "bytes": [ours, theirs]},
        )


def _profiles(options: Namespace) -> Iterator[Row]:
    for _, case, threads in _chosen(options):
        cost = dml.CostModel().profile_measure(case.build(threads), case.inputs())
        yield from kernels.kernel_rows(case.title, threads, cost.kernels)


_TIMES = "graphdsl, ms", "ONNX Runtime, ms", "graphdsl in float32, ms"
_JUDGED = "Speed ratio (range)", "Target", "Verdict", "Errors, ours and theirs", "Top class kept"
_MEMORY = "graphdsl, MB", "ONNX Runtime, MB", "Ratio", "Verdict"
_TABLES = {
    "speed": lambda options: Table(("Network", "Threads", *_TIMES, *_JUDGED), _speeds(options)),
    "memory": lambda options: Table(("Network", "Threads", *_MEMORY), _footprints(options)),
    "kernels": lambda options: Table(kernels.COLUMNS, _profiles(options)),
}

if __name__ == "__main__":
    sys.exit(main(None))
