"""The on-disk cache of compiled kernels and tuning. A fault in it costs time and nothing else."""

import contextlib
import hashlib
import os
import secrets
from collections.abc import Callable
from importlib import resources
from pathlib import Path

import platformdirs

from graphdsl.files import replacing

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    """Where compiled kernels are kept: `GRAPHDSL_CACHE`, or the user's cache folder."""
    return Path(os.environ.get("GRAPHDSL_CACHE") or platformdirs.user_cache_dir("graphdsl"))


def digest_of_sources(*packages: str) -> str:
    """Part of the key of whatever these packages generate, so that no edit leaves it stale."""
    files = [x for name in packages for x in resources.files(name).iterdir() if x.is_file()]
    contents = sorted(file.read_bytes() for file in files)
    # A frozen application has no sources, and then never trusts an earlier process's work.
    return (
        hashlib.sha256(b"".join(contents)).hexdigest()
        if len(files) > len(packages)
        else secrets.token_hex()
    )


def cached(
    key: str, suffix: str, write_source: Callable[[], str], build: Callable[[str], bytes]
) -> bytes:
    """A binary from the cache, or else `build(write_source())`.

    `key` describes everything that affects the binary. The source is kept beside it, under
    `suffix`, for people to read.
    """
    if (binary := read(key, "kernels")) is None:
        binary = build(source := write_source())
        write(key, "kernels", binary)
        _replace(_path(key, "kernels").with_suffix(suffix), source.encode())
    return binary


def read(key: str, section: str) -> bytes | None:
    """What `write` stored, unless it is missing or damaged."""
    with contextlib.suppress(OSError):
        entry = _path(key, section).read_bytes()
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            return entry[_DIGEST_BYTES:]
    return None


def write(key: str, section: str, content: bytes) -> None:
    _replace(_path(key, section), hashlib.sha256(content).digest() + content)


def _path(key: str, section: str) -> Path:
    return cache_folder() / section / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.bin"


def _replace(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path, durable=False) as file:
            file.write(content)
