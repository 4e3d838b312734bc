"""Reads the files on a command line into a model's inputs."""

from collections.abc import Sequence
from pathlib import Path

from graphdsl.cli.options import PictureOptions
from graphdsl.cli.pixels import to_tensor
from graphdsl.errors import ArgumentError
from graphdsl.ir.tensor import Array
from graphdsl.runtime.model import Model
from graphdsl.runtime.numpy_files import read_arrays
from graphdsl.tools.images import read_picture


def each_run(model: Model, files: Sequence[str]) -> list[list[str]]:
    """Return the files of each run. A model with one input runs once for each file."""
    return [[x] for x in files] if len(model.inputs) == 1 and files else [list(files)]


def read_feed(model: Model, files: Sequence[str], pictures: PictureOptions) -> dict[str, Array]:
    """Return the inputs of one run. Files without `INPUT=` fill the remaining inputs in order."""
    feed: dict[str, Array] = {}

    def give(name: str, array: Array) -> None:
        if name in feed:
            raise ArgumentError(f"the input {name!r} is given twice")
        feed[name] = array

    def next_name(path: Path) -> str:
        if free := [name for name in model.inputs if name not in feed]:
            return free[0]
        raise ArgumentError(f"no input is left for {path}: the model takes {list(model.inputs)}")

    pairs = [split_name(model, text) for text in files]
    for name, path in sorted(
        pairs, key=lambda pair: (not pair[0], not _has_suffix(pair[1], ".npz"))
    ):
        if not _has_suffix(path, ".npy", ".npz"):
            name = name or next_name(path)
            give(name, to_tensor(read_picture(path), name, model.inputs[name], pictures))
            continue
        arrays = read_arrays(path)
        if name in arrays:
            give(name, arrays[name])
        elif len(arrays) == 1 and (name or arrays.keys().isdisjoint(model.inputs)):
            give(name or next_name(path), *arrays.values())
        elif name or arrays.keys().isdisjoint(model.inputs):
            wanted = [name] if name else list(model.inputs)
            raise ArgumentError(f"{path} holds {list(arrays)}, and not {wanted}")
        else:
            for key in arrays.keys() & model.inputs.keys():
                give(key, arrays[key])
    return feed


def split_name(model: Model, text: str) -> tuple[str, Path]:
    """Split `INPUT=FILE`, giving "" as the name of a bare `FILE`. Either part may contain `=`."""
    for name in sorted(model.inputs, key=len, reverse=True):
        if text.startswith(f"{name}="):
            return name, Path(text.removeprefix(f"{name}="))
    if "=" in text and not Path(text).exists():
        raise ArgumentError(f"{text!r} names no file, and none of the inputs {list(model.inputs)}")
    return "", Path(text)


def _has_suffix(path: Path, *suffixes: str) -> bool:
    return path.suffix.lower() in suffixes
