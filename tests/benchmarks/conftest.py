import importlib
import importlib.util

import pytest

from tests.support import missing


@pytest.fixture
def torch():
    if importlib.util.find_spec("torch") is None:
        missing('PyTorch is not installed: pip install ".[peers]"')
    return importlib.import_module("torch")


@pytest.fixture
def gpu(torch):
    """The benchmark's package, with the modules that need PyTorch loaded."""
    importlib.import_module("benchmarks.gpu.command")
    return importlib.import_module("benchmarks.gpu")
