"""The on-disk cache of compiled kernels. A fault in it costs time and nothing else."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

from graphdsl.files import replacing

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    """Where compiled kernels are kept: `GRAPHDSL_CACHE`, or the user's cache folder."""
    return Path(os.environ.get("GRAPHDSL_CACHE") or platformdirs.user_cache_dir("graphdsl"))


def cached(source: str, suffix: str, toolchain: str, build: Callable[[], bytes]) -> bytes:
    """The binary for `source`, from the cache or else from `build`.

    `toolchain` describes everything else that affects the binary. The source is kept beside it,
    under `suffix`, for people to read.
    """
    key = hashlib.sha256(f"{toolchain}\0{source}".encode()).hexdigest()[:32]
    path = cache_folder() / "kernels" / f"{key}.bin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            return entry[_DIGEST_BYTES:]
    binary = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        entries = {".bin": hashlib.sha256(binary).digest() + binary, suffix: source.encode()}
        for ending, content in entries.items():
            with replacing(path.with_suffix(ending), durable=False) as file:
                file.write(content)
    return binary
