"""Where a network's weights come from.

A network asks for each weight by name and shape. So it states its whole architecture itself, and
the values may be published, trained here or made up.
"""

import io
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import graphdsl as dml
from graphdsl.files import mended_npy
from graphdsl.tools.images import FileFormatError, missing_package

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
    with np.load(path) as archive:
        return from_arrays(dict(archive))


def from_files(paths: Iterable[Path]) -> Weights:
    """The arrays of some `.npy` files, each under its file's name."""
    return from_arrays({path.stem: _read_array(path) for path in paths})


def _read_array(path: Path) -> Array:
    try:
        array: Array = np.load(io.BytesIO(mended_npy(path.read_bytes())))
    except (ValueError, EOFError) as error:
        raise FileFormatError(f"{path} is not a whole NumPy file: delete or replace it") from error
    return array


def from_safetensors(path: Path) -> Weights:
    """The arrays of a `.safetensors` file."""
    try:
        from safetensors import SafetensorError
        from safetensors.numpy import load
    except ImportError as error:
        raise missing_package("safetensors") from error
    try:
        return from_arrays(load(path.read_bytes()))
    # A type that NumPy lacks, such as bfloat16, gives a KeyError.
    except (SafetensorError, KeyError) as error:
        raise FileFormatError(f"{path} cannot be read as safetensors: {error}") from error


def declarer(builder: dml.GraphBuilder, weights: Weights) -> Callable[..., dml.Expression]:
    """A function `weight(name, *shape)` that declares one of `weights` on `builder`."""

    def weight(name: str, *shape: int) -> dml.Expression:
        return builder.weight(name, weights(name, shape))

    return weight
