"""Where a network's weights come from.

A network asks for each weight by name and shape. So it states its whole architecture itself, and
the values may be published, trained here or made up.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import graphdsl as dml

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
    with warnings.catch_warnings():
        # NumPy asks for files written by Python 2 to be saved again, which users cannot do.
        warnings.filterwarnings("ignore", ".*created on Python 2", UserWarning)
        return from_arrays({path.stem: np.load(path) for path in paths})


def declarer(builder: dml.GraphBuilder, weights: Weights) -> Callable[..., dml.Expression]:
    """A function `weight(name, *shape)` that declares one of `weights` on `builder`."""

    def weight(name: str, *shape: int) -> dml.Expression:
        return builder.weight(name, weights(name, shape))

    return weight
