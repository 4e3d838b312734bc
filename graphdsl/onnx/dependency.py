"""The `onnx` package is an optional extra."""

import importlib

from graphdsl.errors import missing_package


def require_onnx() -> None:
    """Call this before importing a module that imports `onnx`."""
    try:
        importlib.import_module("onnx")
    except ImportError:
        raise missing_package("onnx", "onnx") from None
