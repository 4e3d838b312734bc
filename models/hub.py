"""Files from the Hugging Face Hub, which its own client downloads once and keeps."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from models.extras import from_extra
from models.published import PublishedFileError


def fetch(repository: str, name: str, remedy: str) -> Path:
    """Return the path of the local copy of a file. `remedy` ends the error if there is none."""
    with from_extra("samples"):
        import huggingface_hub
    if isinstance(kept := huggingface_hub.try_to_load_from_cache(repository, name), str):
        return Path(kept)
    with _downloading(repository, name, remedy):
        return Path(huggingface_hub.hf_hub_download(repository, name))


def fetch_all(repository: str, names: Sequence[str], remedy: str) -> Path:
    """Download those of some files that a repository has, and return their folder.

    The first must exist, and the others may be patterns. This always asks the network.
    """
    with from_extra("samples"):
        import huggingface_hub
    with _downloading(repository, names[0], remedy):
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=list(names)))


@contextlib.contextmanager
def _downloading(repository: str, name: str, remedy: str) -> Iterator[None]:
    import huggingface_hub

    address = huggingface_hub.hf_hub_url(repository, name)
    try:
        # With no network this fails at once, where the download would retry for half a minute.
        huggingface_hub.get_hf_file_metadata(address)
        yield
    # The client passes on the errors of whichever HTTP library it uses, which share no base.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise PublishedFileError(
            f"{address} could not be downloaded: {reason}\n{remedy}"
        ) from error
