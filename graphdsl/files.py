"""Reads and writes users' files: none is seen in part, and an error says what is wrong."""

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


def open_to_read(path: Path) -> BinaryIO:
    with _reporting("read", path):
        return path.open("rb")


def read_bytes(path: Path, most: int = -1) -> bytes:
    with _reporting("read", path), path.open("rb") as file:
        return file.read(most)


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
    with _reporting("write", path):
        # To rename a file over a pipe or a device, such as /dev/null, would destroy it.
        is_special = path.exists() and not path.is_file()
        with path.open("wb") if is_special else replacing(path) as file:
            yield file


@contextlib.contextmanager
def _reporting(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # The second is for a name with a null in it.
        reason = getattr(error, "strerror", None) or error
        raise ArgumentError(f"cannot {action} {path}: {reason}") from None
