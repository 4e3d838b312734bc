"""A language model of Llama's shape, such as SmolLM2, which keeps its keys and values as state.

Its weights and scopes are named as in `transformers`, so a checkpoint binds as it is.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

import graphdsl as dml
import graphdsl.functional as F


@dataclass(frozen=True)
class Config:
    """The sizes of a model, named as in its `config.json`."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    rope_theta: float
    tie_word_embeddings: bool
    dtype: str
    """The weights' type. Activations, keys and values are float32."""


def declare(builder: dml.GraphBuilder, config: Config) -> None:
    """Declare the network, from some further `tokens` to the `logits` of the one that follows.

    `T` is the number of tokens in a run, and `P` the number that the context has seen before.
    """
    tokens = builder.input("tokens", ["T"], "int64")
    builder.output("logits", Llama(builder, config).forward(tokens))


@dataclass(frozen=True)
class Llama:
    builder: dml.GraphBuilder
    config: Config

    def forward(self, tokens: dml.Expression) -> dml.Expression:
        shape = self.config.vocab_size, self.config.hidden_size
        angles = self.angles(tokens)
        with self.builder.scope("model"):
            table = self.weight("embed_tokens", *shape)
            x = F.embedding(tokens, table).astype("float32")
            for number in range(self.config.num_hidden_layers):
                with self.builder.scope(f"layers.{number}"):
                    x = x + self.attention(self.normalize("input_layernorm", x), angles)
                    x = x + self.mlp(self.normalize("post_attention_layernorm", x))
            last = self.normalize("norm", x[-1])
        head = table if self.config.tie_word_embeddings else self.weight("lm_head", *shape)
        return F.linear(last, head)

    def angles(self, tokens: dml.Expression) -> dml.Expression:
        """Give each token an angle for each pair of a head's channels, from its position."""
        history = self.builder.state("history", ["P"], "int64")
        self.builder.update("history", dml.join([history, tokens], axis=0))
        past, width = history.shape[0], self.config.head_dim
        positions = dml.fill_value_sequence(self.builder, tokens.shape, "float32") + past
        frequencies = self.config.rope_theta ** -(np.arange(0, width, 2) / width)
        return positions[:, None] * frequencies

    def attention(self, x: dml.Expression, angles: dml.Expression) -> dml.Expression:
        length, width = x.shape[0], self.config.head_dim
        heads, groups = self.config.num_attention_heads, self.config.num_key_value_heads

        def project(name: str, count: int) -> dml.Expression:
            """Give each of `count` heads its vectors, as `[count, T, width]`."""
            return self.linear(name, x, count * width).reshape(length, count, width).swapaxes(0, 1)

        with self.builder.scope("self_attn"):
            keys = self.builder.state("keys", [groups, "P", width])
            values = self.builder.state("values", [groups, "P", width])
            keys = dml.join([keys, rotate(project("k_proj", groups), angles)], axis=1)
            values = dml.join([values, project("v_proj", groups)], axis=1)
            self.builder.update("keys", keys)
            self.builder.update("values", values)

            queries = rotate(project("q_proj", heads), angles)
            mixed = dml.attention(queries, keys, values, causal=True)
            mixed = mixed.swapaxes(0, 1).reshape(length, heads * width)
            return self.linear("o_proj", mixed, self.config.hidden_size)

    def mlp(self, x: dml.Expression) -> dml.Expression:
        with self.builder.scope("mlp"):
            gate = self.linear("gate_proj", x, self.config.intermediate_size)
            up = self.linear("up_proj", x, self.config.intermediate_size)
            return self.linear("down_proj", F.silu(gate) * up, self.config.hidden_size)

    def normalize(self, name: str, x: dml.Expression) -> dml.Expression:
        return F.rms_norm(x, x.shape[-1:], self.weight(name, x.shape[-1]), self.config.rms_norm_eps)

    def linear(self, name: str, x: dml.Expression, outputs: int) -> dml.Expression:
        return F.linear(x, self.weight(name, outputs, x.shape[-1]))

    def weight(self, name: str, *shape: Any) -> dml.Expression:
        return self.builder.weight(f"{name}.weight", shape=shape, dtype=self.config.dtype)


def rotate(x: dml.Expression, angles: dml.Expression) -> dml.Expression:
    """The rotary embedding: turn each pair of channels, half a head apart, by its angle."""
    cos, sin, half = np.cos(angles), np.sin(angles), angles.shape[-1]
    first, second = x[..., :half], x[..., half:]
    return dml.join([first * cos - second * sin, second * cos + first * sin], axis=-1)
