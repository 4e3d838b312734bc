"""Fourier transforms and mel filters."""

from typing import Any

from graphdsl.graph.arguments import as_size
from graphdsl.ir.index import product
from graphdsl.ir.tensor import FLOAT32, INT64, computed_as
from graphdsl.onnx.exporter.graph import Inexpressible, Value, element_type
from graphdsl.onnx.exporter.registry import Result, writer


@writer
def dft(
    result: Result, input: Value, length: int | None, axis: int, inverse: bool, onesided: bool
) -> Value:
    graph, axis = result.graph, axis % input.rank
    if inverse and onesided and length:  # ONNX Runtime mirrors the bins before it crops or pads.
        amounts = graph.sizes([0, length // 2 + 1 - input.shape[axis]])
        input = input.apply("Pad", amounts, None, graph.sizes([axis]))
    return input.astype(computed_as(input.dtype)).apply(
        "DFT",
        None if length is None else graph.number(length, INT64),
        graph.number(axis, INT64),
        inverse=int(inverse),
        onesided=int(onesided),
    )


@writer
def stft(
    result: Result,
    input: Value,
    frame_step: Any,
    window: Value | None,
    frame_length: int | None,
    onesided: bool,
) -> Value:
    graph, dtype = result.graph, computed_as(input.dtype)
    *batch, samples, parts = input.shape
    length = frame_length or (window.shape[0] if window else samples)
    frames = (
        input.astype(dtype)
        .fit([product(batch), samples, parts])
        .apply(
            "STFT",
            graph.number(as_size(frame_step, "frame_step"), INT64),
            window and window.astype(dtype),
            graph.number(length, INT64),
            onesided=int(onesided),
        )
    )
    return frames if len(batch) == 1 else frames.reshape(result.shape)


@writer
def mel_weight_matrix(
    result: Result,
    bands: int,
    dft_length: int,
    sample_rate: float,
    lower_hertz: float,
    upper_hertz: float,
    **_: Any,
) -> Value:
    if sample_rate != int(sample_rate):
        raise Inexpressible("MelWeightMatrix takes only a whole sample rate")
    graph = result.graph
    return graph.emit(
        "MelWeightMatrix",
        *(graph.number(x, INT64) for x in (bands, dft_length, sample_rate)),
        *(graph.number(x, FLOAT32) for x in (lower_hertz, upper_hertz)),
        output_datatype=element_type(computed_as(result.dtype)),
    )
