"""Opens an ONNX file or a saved model, whichever it is."""

from collections.abc import Sequence

import click

from graphdsl.builder import graph_of
from graphdsl.cli.options import ModelOptions
from graphdsl.cli.terminal import progress
from graphdsl.errors import ArgumentError
from graphdsl.files import read_bytes
from graphdsl.onnx.importing import from_onnx
from graphdsl.ops.expression import tensor_of
from graphdsl.runtime import archive
from graphdsl.runtime.device import Device
from graphdsl.runtime.engine import Engine
from graphdsl.runtime.manifest import Saved
from graphdsl.runtime.model import Model
from graphdsl.runtime.profiles import Profile


def open_model(
    source: ModelOptions, device: str | None = None, profiles: Sequence[Profile] = ()
) -> Model:
    """The options' precision and these profiles replace those that a model was saved with."""
    chosen = Device(device or source.device, threads=source.threads)
    with progress(f"Reading {source.path.name}"):
        saved = _read_saved(source) if _is_saved(source) else _read_onnx(source)
    profiles = profiles or [ranges.as_profile() for ranges in saved.profiles]
    precision = source.precision or saved.precision
    with progress(f"Compiling for {chosen.name}"):
        engine = Engine(saved.network, chosen, precision, profiles, saved.fixed, saved.tuning)  # type: ignore[arg-type]
        return Model(engine, saved.weights)


def _is_saved(source: ModelOptions) -> bool:
    is_archive = read_bytes(source.path, 4) == b"PK\x03\x04"
    return is_archive or source.path.suffix.lower() == ".gdsl"


def _read_saved(source: ModelOptions) -> Saved:
    if source.shapes:
        raise click.UsageError("--shape is for ONNX files: a saved model's shapes are settled")
    return archive.load(source.path)


def _read_onnx(source: ModelOptions) -> Saved:
    builder = from_onnx(source.path, "reference", shapes=dict(source.shapes) or None)
    if not builder.outputs:
        raise ArgumentError(f"{source.path} has no outputs")
    network = graph_of(builder).extract({name: tensor_of(x) for name, x in builder.outputs.items()})
    weights = {x: x.array for x in network.weights if x.array is not None}
    return Saved(network, weights, "float32", (), {})
