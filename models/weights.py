"""Where a network's weights come from.

A network asks for each weight by name and shape. So it states its whole architecture itself, and
the values may be published, trained here or made up.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import graphdsl as dml
from graphdsl.errors import missing_package
from graphdsl.files import read_bytes
from graphdsl.tools.array_files import read_arrays

Array = NDArray[np.float32]
Weights = Callable[[str, tuple[int, ...]], Array]


def from_arrays(arrays: Mapping[str, Array]) -> Weights:
    def look_up(name: str, shape: tuple[int, ...]) -> Array:
        if name not in arrays or arrays[name].shape != shape:
            raise dml.GraphDSLError(f"These weights have no {name!r} of shape {list(shape)}")
        return arrays[name]

    return look_up


def from_archive(path: Path) -> Weights:
    """The arrays of an `.npz` file."""
    return from_arrays(read_arrays(path))


def from_files(paths: Iterable[Path]) -> Weights:
    """The arrays of some `.npy` files, each under its file's name."""
    return from_arrays({path.stem: x for path in paths for x in read_arrays(path).values()})


def from_safetensors(path: Path) -> Weights:
    """The arrays of a `.safetensors` file."""
    try:
        from safetensors import SafetensorError
        from safetensors.numpy import load
    except ImportError as error:
        raise missing_package("safetensors", "samples") from error
    try:
        return from_arrays(load(read_bytes(path)))
    # A type that NumPy lacks, such as bfloat16, gives a KeyError.
    except (SafetensorError, KeyError) as error:
        raise dml.ArgumentError(f"{path} cannot be read as safetensors: {error}") from error


def declarer(builder: dml.GraphBuilder, weights: Weights) -> Callable[..., dml.Expression]:
    """A function `weight(name, *shape)` that declares one of `weights` on `builder`."""

    def weight(name: str, *shape: int) -> dml.Expression:
        return builder.weight(name, weights(name, shape))

    return weight
