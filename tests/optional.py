"""A pytest plugin that skips a test, or a file of tests, for want of an optional package.

A test need only import the package, or call code that does. Where the code under test hides the
`ImportError`, the test is marked, as in `@pytest.mark.needs("pooch")`. A test that opens
the CUDA simulator with no C++ compiler is skipped too. In CI, nothing is skipped.
"""

import contextlib
import importlib.metadata
import importlib.util
import os
import sys

import pytest

from graphdsl.errors import DeviceError
from tests.support import missing

EXTRAS = {
    "notebook": ["anywidget", "fast_sugiyama", "pygments"],
    "samples": [
        "pooch",
        "requests",
        "tqdm",
        "huggingface_hub",
        "tokenizers",
        "jinja2",
        "matplotlib",
    ],
    "test": ["einops", "hypothesis", "onnxruntime", "xdist"],
    "torch": ["torch", "onnxscript"],
    "peers": ["openvino", "transformers", "gguf"],
    "ray": ["ray"],
    "dev": ["cupy", "nbclient", "nbformat", "ipykernel", "playwright"],
}
"""The modules that each extra installs. The want of any other module is a failure."""

_EXTRA_OF = {module: extra for extra, modules in EXTRAS.items() for module in modules}


def require(module):
    """Skip the test unless this optional module is installed."""
    # A test may have hidden an installed module, by putting None in `sys.modules`.
    if module not in sys.modules and importlib.util.find_spec(module) is None:
        missing(f'{module} is not installed: pip install ".[{_EXTRA_OF[module]}]"')


@contextlib.contextmanager
def _skipping_for_absent_packages():
    try:
        yield
    except Exception as error:
        cause = error
        while cause:
            if isinstance(cause, ModuleNotFoundError) and cause.name in _EXTRA_OF:
                require(cause.name)
            if isinstance(cause, DeviceError) and "needs a C++ compiler" in str(cause):
                missing(str(cause))
            cause = cause.__cause__
        raise


class _Module(pytest.Module):
    def collect(self):
        with _skipping_for_absent_packages():
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        for module in mark.args:
            require(module)
    with _skipping_for_absent_packages():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with _skipping_for_absent_packages():
        return (yield)


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*modules): skipped without these optional packages")
    try:
        importlib.metadata.distribution("graphdsl")
    except importlib.metadata.PackageNotFoundError:
        # The processes that tests start must find the checkout too, from any folder.
        folders = [str(config.rootpath), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
