"""Writing a file so that it is never seen in part, and saying what a wrong file really is."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from graphdsl.errors import ArgumentError, ArgumentTypeError

_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the model itself with `git lfs pull`",
    b"<!doctype html": "an HTML page; download the raw file, not the page that shows it",
    b"<html": "an HTML page; download the raw file, not the page that shows it",
    b"<?xml": "an XML document",
    b"{": "JSON text",
    b"pk\x03\x04": "a zip archive, perhaps a PyTorch checkpoint or a model for dml.load",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    b"\x89hdf": "an HDF5 file, perhaps a Keras model",
    b"\x93numpy": "a NumPy array",
}


def as_path(value: Any, what: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ArgumentTypeError(f"{what} must be a path, not {type(value).__name__}")
    return Path(os.fsdecode(value))


def mended_npy(data: bytes) -> bytes:
    """DirectML's files pad their header after its newline, which NumPy fails on in Python 3.12."""
    end = 10 + int.from_bytes(data[8:10], "little")
    is_version_1 = data.startswith(b"\x93NUMPY\x01")
    return data[:10] + data[10:end].replace(b"\n", b" ") + data[end:] if is_version_1 else data


def identify(data: bytes) -> str | None:
    """What a file that begins with `data` is, if it is something often mistaken for a model."""
    start = data[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    found = (kind for signature, kind in _SIGNATURES.items() if start.startswith(signature))
    return next(found, None) if data else "empty"


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block succeeds.

    If `durable`, it reaches the disk first, so that a power cut too leaves the old or the new.
    """
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(OSError):
                partial.chmod(target.stat().st_mode & 0o777)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(target)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def saving(path: Path) -> Iterator[BinaryIO]:
    """`replacing`, for a file that the user asked for, and who is told if it cannot be written."""
    try:
        with replacing(path) as file:
            yield file
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None
