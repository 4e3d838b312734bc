"""Where a network's weights come from.

A network asks for each weight by name and shape. So it states its whole architecture itself, and
the values may be published, trained here or made up.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

import graphdsl as dml

Array = NDArray[np.float32]
Weights = Callable[[str, tuple[int, ...]], Array]
Declarer = Callable[..., dml.Expression]

_HEADER_BYTES = 128


def from_arrays(arrays: Mapping[str, Array]) -> Weights:
    def look_up(name: str, shape: tuple[int, ...]) -> Array:
        if name not in arrays or arrays[name].shape != shape:
            raise dml.GraphDSLError(f"These weights have no {name!r} of shape {list(shape)}")
        return arrays[name]

    return look_up


def from_archive(path: Path) -> Weights:
    """Return the arrays of an `.npz` file, widened to float32 if they are stored narrower."""
    with np.load(path) as arrays:
        return from_arrays({name: array.astype(np.float32) for name, array in arrays.items()})


def from_published(paths: Iterable[Path]) -> Weights:
    """Return the weights in some of DirectML's `.npy` files, each named as its file is.

    Each is a header of 128 bytes and then float32 values. Half of the headers break the format's
    rule on padding, so `np.load` refuses them from Python 3.12 on.
    """
    files = {path.stem: path for path in paths}

    def look_up(name: str, shape: tuple[int, ...]) -> Array:
        if name not in files:
            raise dml.GraphDSLError(f"These weights have no {name!r}")
        if files[name].stat().st_size != _HEADER_BYTES + 4 * math.prod(shape):
            raise dml.ArgumentError(f"{files[name]} is damaged, or is not float32{list(shape)}")
        return np.fromfile(files[name], "<f4", offset=_HEADER_BYTES).reshape(shape)

    return look_up


def from_safetensors(path: Path) -> Weights:
    """Return the arrays of a `.safetensors` file."""
    try:
        return from_arrays(safetensors.numpy.load(path.read_bytes()))
    # A type that NumPy lacks, such as bfloat16, gives a KeyError.
    except (safetensors.SafetensorError, KeyError) as error:
        raise dml.ArgumentError(f"{path} cannot be read as safetensors: {error}") from error


def declarer(builder: dml.GraphBuilder, weights: Weights, scope: str = "") -> Declarer:
    """Return a function `weight(name, *shape)` that declares one of `weights` on `builder`.

    For use inside `builder.scope(scope)`, give `scope` here too: `weights` knows only full names.
    """

    def weight(name: str, *shape: int) -> dml.Expression:
        return builder.weight(name, weights(f"{scope}.{name}" if scope else name, shape))

    return weight
