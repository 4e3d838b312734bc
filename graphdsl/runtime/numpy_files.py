"""Reads and writes NumPy's .npy and .npz files."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from graphdsl.errors import ArgumentError, OutOfMemoryError
from graphdsl.files import read_bytes
from graphdsl.ir.tensor import Array, bfloat16


def read_arrays(path: Path) -> dict[str, Array]:
    """Return the arrays of an .npz file by name. That of an .npy file is named "array"."""
    file = io.BytesIO(read_bytes(path))
    try:
        loaded = np.load(file, allow_pickle=False)
        arrays = {"array": loaded} if isinstance(loaded, np.ndarray) else loaded
        return {name: with_saved_type(array) for name, array in arrays.items()}
    except MemoryError as error:
        raise OutOfMemoryError(f"there is no room to read {path}. {error}".strip()) from None
    except Exception:  # NumPy passes on whatever zipfile, zlib or Python's parser raises.
        raise ArgumentError(f"{path} is damaged, or is not a NumPy file of numbers") from None


def with_saved_type(array: Array) -> Array:
    """Restore bfloat16, which NumPy has no name for and saves as two bytes with no type."""
    return array.view(bfloat16()) if array.dtype == np.dtype("V2") else array


def write_arrays(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    """Write an .npz file. `np.savez` cannot, if one of the arrays is named "file"."""
    with zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
