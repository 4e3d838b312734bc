"""NumPy's .npy and .npz files."""

import io
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from graphdsl.errors import ArgumentError, OutOfMemoryError
from graphdsl.files import read_bytes
from graphdsl.ir.tensor import Array


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays of an .npz file by name, or that of an .npy file as "array"."""
    file = io.BytesIO(_mended(read_bytes(path)))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # About files that Python 2 wrote.
            loaded = np.load(file, allow_pickle=False)
            return {"array": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except MemoryError as error:
        raise OutOfMemoryError(f"there is no room to read {path}. {error}".strip()) from None
    except Exception:  # NumPy passes on whatever zipfile, zlib or Python's parser raises.
        raise ArgumentError(f"{path} is damaged, or is not a NumPy file of numbers") from None


def write_arrays(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    """Like `np.savez`, which would take an array called `file` for its own argument."""
    with zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _mended(data: bytes) -> bytes:
    """DirectML's files pad their header after its newline, which NumPy fails on in Python 3.12."""
    end = 10 + int.from_bytes(data[8:10], "little")
    is_version_1 = data.startswith(b"\x93NUMPY\x01")
    return data[:10] + data[10:end].replace(b"\n", b" ") + data[end:] if is_version_1 else data
