"""Piper, a speech synthesiser whose output has a length that it works out from its input."""

from pathlib import Path

import numpy as np

from models import hub
from models.weights import Array

_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_PHONEMES = 130


def piper_file() -> Path:
    return hub.fetch("rhasspy/piper-voices", _VOICE, "Leave piper out of --networks.")


def utterance(length: int) -> dict[str, Array]:
    """Return the inputs for seeded phonemes, at the usual speed and with both noises at 0."""
    return {
        "input": np.random.default_rng(length).integers(0, _PHONEMES, (1, length)),
        "input_lengths": np.array([length], np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }
