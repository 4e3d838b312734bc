"""Made-up weights that keep a network's activations near 1, as trained ones do."""

import math
import re
import zlib
from collections.abc import Mapping

import numpy as np

from models.weights import Array, Weights

_FACTORS = re.compile("running_var|gamma|Normalization_scale|Mul_B|weight")
"""Among the weights with a value for each channel, those that multiply. The others are added."""


def seeded_weights(gains: Mapping[str, float]) -> Weights:
    """Each depends only on its name and shape. `gains` scale those whose names end with a key."""

    def make(name: str, shape: tuple[int, ...]) -> Array:
        generator = np.random.default_rng(zlib.crc32(name.encode()))
        noise = generator.standard_normal(shape, np.float32)
        if sum(size > 1 for size in shape) > 1:
            # He's variance, which a ReLU then halves.
            values = noise * math.sqrt(2 / math.prod(shape[1:]))
        else:
            values = np.exp(noise / 10) if _FACTORS.search(name) else noise / 10
        gain = math.prod(gain for ending, gain in gains.items() if name.endswith(ending))
        return np.asarray(values * gain, np.float32)

    return make
