"""Attention and a layer of BERT-base, with seeded weights, at any batch and length."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import graphdsl as dml
from benchmarks.seeded import seeded_weights
from models.weights import Array, declarer

_HEADS, _HEAD_WIDTH = 12, 64
_WIDTH = _HEADS * _HEAD_WIDTH


@dataclass(frozen=True)
class Transformer:
    """Is built and fed as a `SeededNetwork` is, with a length in place of a picture's side."""

    title: str
    declare: Callable[[dml.GraphBuilder, dml.Expression], dml.Expression]
    shape: Callable[[int, int], tuple[int, ...]]
    """The input's, from the batch and the length."""
    length: int
    dtype: str
    resizable: bool = True

    def builder(self, device: str, batch: int = 1, length: int | None = None) -> dml.GraphBuilder:
        builder = dml.GraphBuilder(device)
        input = builder.input("input", self.shape(batch, length or self.length), self.dtype)
        builder.output("output", self.declare(builder, input))
        return builder

    def input(self, batch: int = 1, length: int | None = None) -> Array:
        shape = self.shape(batch, length or self.length)
        return np.random.default_rng(0).standard_normal(shape, np.float32).astype(self.dtype)


def _attention(builder: dml.GraphBuilder, stacked: dml.Expression) -> dml.Expression:
    query, key, value = stacked
    return dml.attention(query, key, value)


def attention_flops(batch: int, length: int) -> int:
    """Those of its two products, which is how published figures count."""
    return 4 * batch * _HEADS * length**2 * _HEAD_WIDTH


def _bert_layer(builder: dml.GraphBuilder, input: dml.Expression) -> dml.Expression:
    # No ReLU follows these products to halve their variance.
    weight = declarer(builder, seeded_weights({".matrix": 0.5**0.5}))
    batch, length, _ = input.shape
    x = input.reshape(-1, _WIDTH)

    def linear(name: str, x: dml.Expression, outputs: int = _WIDTH) -> dml.Expression:
        matrix, bias = (
            weight(f"{name}.matrix", outputs, x.shape[1]),
            weight(f"{name}.bias", outputs),
        )
        return dml.gemm(x, matrix, bias, trans_b=dml.MatrixTransform.TRANSPOSE)

    def normalize(name: str, x: dml.Expression) -> dml.Expression:
        scale, bias = weight(f"{name}.weight", _WIDTH), weight(f"{name}.bias", _WIDTH)
        return dml.layer_normalization(x, scale, bias, epsilon=1e-12)

    query, key, value = (
        linear(name, x).reshape(batch, length, _HEADS, _HEAD_WIDTH).transpose(0, 2, 1, 3)
        for name in ("query", "key", "value")
    )
    mixed = dml.attention(query, key, value).transpose(0, 2, 1, 3).reshape(x.shape)
    x = normalize("attention_norm", x + linear("mix", mixed))
    hidden = dml.activation_gelu(linear("up", x, 4 * _WIDTH))
    return normalize("output_norm", x + linear("down", hidden)).reshape(input.shape)


TRANSFORMERS = {
    # Its operands are halves already, as they would be inside a network.
    "attention": Transformer(
        "Attention",
        _attention,
        lambda batch, length: (3, batch, _HEADS, length, _HEAD_WIDTH),
        4096,
        "float16",
    ),
    "bert": Transformer(
        "A BERT-base layer",
        _bert_layer,
        lambda batch, length: (batch, length, _WIDTH),
        128,
        "float32",
    ),
}
