"""The data files of DirectML's Python samples: downloaded once, or read from `GRAPHDSL_DATA`."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import platformdirs

import graphdsl as dml
from models.extras import from_extra

COMMIT = "a9614e82c9226b09826d18c5e63926a774ca5ab5"
ADDRESS = f"https://raw.githubusercontent.com/microsoft/DirectML/{COMMIT}/Python/samples/"
REGISTRY = Path(__file__).with_suffix(".sha256")
CONNECT_SECONDS, READ_SECONDS = 5, 30


class PublishedFileError(dml.GraphDSLError):
    """A published file is missing or altered, and cannot be downloaded."""


def fetch(*entries: str, unchecked: Sequence[str] = ()) -> list[Path]:
    """Return the local paths of some published files, downloading those that are missing.

    Each entry names a file or a whole folder, whose checksums are verified. The paths of the
    `unchecked` files, which have no known checksum, come last.
    """
    checksums = {**_checksums(entries), **dict.fromkeys(unchecked)}
    chosen = os.environ.get("GRAPHDSL_DATA")
    cache = os.environ.get("GRAPHDSL_CACHE") or platformdirs.user_cache_dir("graphdsl")
    root = (Path(chosen) if chosen else Path(cache, "samples")).expanduser()
    lacking = {name: sha for name, sha in checksums.items() if not _is_intact(root / name, sha)}
    if lacking and chosen:
        # That folder is the user's, so nothing is downloaded into it.
        first = root / next(iter(lacking))
        fault = "differs from the published file" if first.exists() else "is missing"
        raise PublishedFileError(
            f"GRAPHDSL_DATA is set, but {first} {fault}.\n{_instructions(lacking, root)}\n"
            "Or unset GRAPHDSL_DATA to have them downloaded."
        )
    if lacking:
        _download(lacking, root)
    return [root / name for name in checksums]


def _checksums(entries: tuple[str, ...]) -> dict[str, str]:
    rows = [line.split() for line in REGISTRY.read_text("utf-8").splitlines()]
    return {
        name: digest for entry in entries for digest, name in rows if name.split("/")[0] == entry
    }


def _is_intact(path: Path, checksum: str | None) -> bool:
    try:
        return checksum in (None, hashlib.sha256(path.read_bytes()).hexdigest())
    except OSError:
        return False


def _download(checksums: Mapping[str, str | None], root: Path) -> None:
    with from_extra("samples"):
        import pooch
        from tqdm import tqdm  # type: ignore[import-untyped]

    # One bar for all the files takes the place of pooch's line for each.
    pooch.get_logger().setLevel("WARNING")
    store = pooch.create(root, ADDRESS, registry=checksums)
    # A network that drops packets is given up on sooner than a server that is merely slow.
    downloader = pooch.HTTPDownloader(timeout=(CONNECT_SECONDS, READ_SECONDS))
    with tqdm(checksums, desc="Downloading", unit="file", leave=False) as names:
        for name in names:
            try:
                store.fetch(name, downloader=downloader)
            except (OSError, ValueError) as error:
                raise PublishedFileError(
                    f"{name} could not be downloaded: {_reason(error)}.\n"
                    f"{_instructions(checksums, root)}\n"
                    "Or set GRAPHDSL_DATA to a folder that holds them."
                ) from error


def _reason(error: OSError | ValueError) -> str:
    """Say in a few words why a download failed. pooch and requests give paragraphs."""
    import requests

    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the server answered {error.response.status_code}"
    if isinstance(error, requests.RequestException):
        return "the server cannot be reached"
    if isinstance(error, OSError):
        return "the cache cannot be written (GRAPHDSL_CACHE moves it)"
    return "what arrived has the wrong checksum"


def _instructions(checksums: Mapping[str, str | None], root: Path) -> str:
    """Tell the user which files to copy where, with one line for a whole folder."""
    entries: dict[str, list[str]] = {}
    for name, checksum in checksums.items():
        entries.setdefault(name.split("/")[0] if checksum else name, []).append(name)
    lines = [
        names[0] if len(names) == 1 else f"{entry}/ ({len(names)} files, named in {REGISTRY})"
        for entry, names in entries.items()
    ]
    return "\n  ".join([f"Copy these from {ADDRESS}\nto {root}, under the same names:", *lines])
