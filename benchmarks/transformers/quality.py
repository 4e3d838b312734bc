"""What quantising its weights does to a language model's predictions, on a page of English."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from models import generate
from models.chat import Chat
from models.checkpoint import Checkpoint
from models.weights import Array

_TEXT = Path(__file__).parents[2] / "docs" / "architecture.md"
_MOST_TOKENS = 1024


class Quality(NamedTuple):
    bits: int | None
    perplexity: float
    divergence: float
    """The mean Kullback-Leibler divergence from the original's predictions, in nats."""
    agreement: float
    """The share of positions at which the likeliest token is the original's."""


def measure(repository: str) -> Iterator[Quality]:
    """The original, and then 8 and 4 bits."""
    checkpoint = Checkpoint.find(repository)
    count = min(_MOST_TOKENS, checkpoint.config().max_position_embeddings)
    tokens = Chat(checkpoint).encode(_TEXT.read_text("utf-8"))[:count]
    original = _predictions(checkpoint, None, tokens[:-1])
    for bits in (None, 8, 4):
        logs = _predictions(checkpoint, bits, tokens[:-1]) if bits else original
        yield Quality(
            bits,
            float(np.exp(-logs[np.arange(len(logs)), tokens[1:]].mean())),
            float((np.exp(original) * (original - logs)).sum(1).mean()),
            float((logs.argmax(1) == original.argmax(1)).mean()),
        )


def _predictions(checkpoint: Checkpoint, bits: int | None, tokens: Sequence[int]) -> Array:
    """The logarithm of each token's probability, after each of `tokens` in turn."""
    context = generate.load(checkpoint, "cpu", bits=bits).create_context()
    logits = np.stack([context([token]) for token in tokens])
    logits -= logits.max(1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(1, keepdims=True))
    return logits
