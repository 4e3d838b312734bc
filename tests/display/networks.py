"""Graphs to draw. Their weights have no values, since nothing runs them."""

import contextlib
import itertools
import random

import graphdsl as dml


def transformer(layers=12, *, scoped=True, width=8):
    """Declare embeddings, equal layers of attention and a perceptron that share a mask, a head."""
    builder, numbers = dml.GraphBuilder("reference"), itertools.count()
    scope = builder.scope if scoped else contextlib.nullcontext

    def linear(x, name, size):
        with scope(name):
            weight = builder.weight(f"weight{next(numbers)}", shape=[x.shape[-1], size])
            return x @ weight + builder.weight(f"bias{next(numbers)}", shape=[size])

    x = linear(builder.input("tokens", ["N", "S", 3]), "embed", width)
    mask = builder.input("mask", ["N", 1, "S"])
    for layer in range(layers):
        with scope(f"encoder.layer.{layer}"):
            with scope("attention"):
                query, key, value = (linear(x, name, width) for name in ("query", "key", "value"))
                scores = dml.activation_soft_max(query @ key.transpose(0, 2, 1) + mask, axis=2)
                x = x + scores @ value
            with scope("mlp"):
                x = x + linear(dml.activation_relu(linear(x, "up", 4 * width)), "down", width)
    builder.output("logits", linear(x, "head", 5))
    return builder


def tangle(count, seed, *, scopes=()):
    """Declare operators that read earlier ones at random, each in a scope chosen at random."""
    builder, chance = dml.GraphBuilder("reference"), random.Random(seed)
    values = [builder.input("x", [2])]
    for _ in range(count):
        operator = chance.choice([dml.add, dml.subtract, dml.multiply])
        with builder.scope(chance.choice(scopes)) if scopes else contextlib.nullcontext():
            values.append(operator(*chance.choices(values[-12:], k=2)))
    return builder
