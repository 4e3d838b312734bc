"""Converters for Fourier transforms and mel filters. ONNX's windows are expanded as functions."""

from graphdsl.onnx.importer.node import Node
from graphdsl.onnx.importer.registry import converter
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression


@converter("DFT")
def dft(node: Node) -> Expression:
    length, axis = node.integer("dft_length"), node.integer("axis", -2)
    return dml.dft(node.input(0), length, axis, bool(node["inverse"]), bool(node["onesided"]))


@converter("STFT")
def stft(node: Node) -> Expression:
    signal, step, length = node.input(0), node.size("frame_step"), node.integer("frame_length")
    if signal.ndim == 2:  # PyTorch's exporters leave out the last axis of a real signal.
        signal = signal[..., None]
    return dml.stft(signal, step, node.optional("window"), length, bool(node["onesided"]))


@converter("MelWeightMatrix")
def mel_weight_matrix(node: Node) -> Expression:
    arguments = (node.number(place) for place in range(5))
    return dml.mel_weight_matrix(node.builder, *arguments, node.dtype("output_datatype"))
