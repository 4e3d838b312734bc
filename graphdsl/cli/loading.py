"""Opens an ONNX file or a saved model, whichever it is."""

from collections.abc import Sequence
from dataclasses import replace

import click

from graphdsl.builder import saved_from
from graphdsl.cli.options import ModelOptions
from graphdsl.cli.terminal import progress
from graphdsl.errors import ArgumentError, UnsupportedError
from graphdsl.onnx.importer import from_onnx
from graphdsl.runtime import archive
from graphdsl.runtime.device import Device
from graphdsl.runtime.manifest import Saved
from graphdsl.runtime.model import Model, compile_saved
from graphdsl.runtime.profiles import Profile


def open_model(
    source: ModelOptions, device: str | None = None, profiles: Sequence[Profile] = ()
) -> Model:
    """Read and compile a model. A precision or `profiles` replace those it was saved with."""
    chosen = Device(device or source.device, threads=source.threads)
    with progress(f"Reading {source.path.name}"):
        saved = _read_saved(source) if _is_saved(source) else _read_onnx(source)
    with progress(f"Compiling for {chosen.name}"):
        saved = replace(saved, precision=source.precision or saved.precision)
        return compile_saved(saved, chosen, profiles)


def _is_saved(source: ModelOptions) -> bool:
    # A pipe can be read only once.
    is_archive = source.path.is_file() and archive.SAVED_MODEL.matches(source.path)
    return is_archive or source.path.suffix.lower() == ".gdsl"


def _read_saved(source: ModelOptions) -> Saved:
    if source.shapes:
        raise click.UsageError("--shape is for ONNX files: a saved model's shapes are settled")
    if source.state:
        raise click.UsageError("--state is for ONNX files: a saved model has its states already")
    return archive.load(source.path)


def _read_onnx(source: ModelOptions) -> Saved:
    shapes, state = dict(source.shapes) or None, dict(source.state)
    try:
        builder = from_onnx(source.path, "reference", shapes=shapes, state=state)
    except UnsupportedError as error:  # Its remedies are Python's arguments.
        message = str(error).replace("shapes=", "--shape").replace(", in .refusals", "")
        raise UnsupportedError(message.replace("values=", "values= of dml.from_onnx")) from None
    if not builder.outputs and not state:
        raise ArgumentError(f"{source.path} has no outputs")
    return saved_from(builder)
