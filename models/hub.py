"""Files from the Hugging Face Hub, which its own client downloads once and keeps."""

from pathlib import Path

from graphdsl.errors import missing_package
from models.published import PublishedFileError


def fetch(repository: str, name: str, remedy: str) -> Path:
    """The local copy of a file. `remedy` tells the user how to do without the download."""
    try:
        import huggingface_hub
    except ImportError as error:
        raise missing_package("huggingface_hub", "samples") from error
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name))
    # The client passes on the errors of whichever HTTP library it uses, which share no base.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise PublishedFileError(
            f"{name} of {repository} could not be downloaded from Hugging Face. {reason}\n{remedy}"
        ) from error
