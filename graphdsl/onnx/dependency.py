"""The `onnx` package is an optional extra."""

import importlib

from graphdsl.errors import MissingDependencyError


def require_onnx() -> None:
    """Call this before importing a module that imports `onnx`."""
    try:
        importlib.import_module("onnx")
    except ImportError:
        raise MissingDependencyError(
            'onnx is not installed. In graphdsl\'s source folder, run: pip install ".[onnx]"'
        ) from None
