"""Writes a graph as a Python script that declares it again, with its weights beside it."""

import os
import sys
from pathlib import Path

from graphdsl.builder import GraphBuilder, saved_from
from graphdsl.errors import ArgumentError, ArgumentTypeError
from graphdsl.files import as_path, expect_replaceable, saving
from graphdsl.graph.arguments import as_bool
from graphdsl.runtime.manifest import Saved
from graphdsl.runtime.model import Model, saved_of
from graphdsl.runtime.numpy_files import write_arrays
from graphdsl.tools.script.module import write_module

_IMPORTED = {*sys.stdlib_module_names, "graphdsl", "numpy", "llvmlite", "platformdirs", "cupy"}


def to_script(
    source: GraphBuilder | Model, path: str | os.PathLike[str], *, overwrite: bool = False
) -> list[Path]:
    """Write a script that declares a builder's marked outputs, or a model, and return the paths.

    Weights and large constants go into an .npz file of the same name. The script has the functions
    `declare(device=None)`, which gives a builder, and `build(device=None)`, which gives a model.
    """
    script = as_path(path, "the script's file")
    if script.suffix != ".py":
        raise ArgumentError(f"the script's name must end with .py, but is {script}")
    if script.stem in _IMPORTED:
        raise ArgumentError(f"{script} would hide the module {script.stem}; choose another name")
    text, arrays = write_module(_contents(source))
    paths = [script, script.with_suffix(".npz")] if arrays else [script]
    for each in paths:  # Even an earlier script is kept, since it may have been edited.
        expect_replaceable(each, None, overwrite=as_bool(overwrite, "overwrite"))
    with saving(script, None, overwrite=overwrite) as file:
        file.write(text.encode("ascii"))
        if arrays:
            with saving(paths[1], None, overwrite=overwrite) as archive:
                write_arrays(archive, arrays)
    return paths


def _contents(source: GraphBuilder | Model) -> Saved:
    if isinstance(source, Model):
        return saved_of(source)
    if not isinstance(source, GraphBuilder):
        raise ArgumentTypeError(f"expected a GraphBuilder or a Model, not {type(source).__name__}")
    return saved_from(source)
