"""One suite runs on every device that this machine has."""

import functools

import pytest

import graphdsl as dml
from tests.support import missing


@functools.cache
def _open(name):
    """The device, or why it is not here."""
    try:
        return dml.Device(name)
    except dml.DeviceError as error:
        return str(error)


def _devices(*names):
    return [name for name in names if name != "cuda" or isinstance(_open(name), dml.Device)]


def _device(name):
    device = _open(name)
    return missing(device) if isinstance(device, str) else device


def pytest_report_header():
    gpu = _open("cuda")
    return f"GPU: {gpu}" if isinstance(gpu, dml.Device) else f"GPU: none, so not tested ({gpu})"


@pytest.fixture(params=_devices("reference", "cpu", "cuda-sim", "cuda"))
def device(request):
    return _device(request.param)


@pytest.fixture(params=_devices("cpu", "cuda-sim", "cuda"))
def compiling_device(request):
    return _device(request.param)


@pytest.fixture(params=_devices("cuda-sim", "cuda"))
def cuda_device(request):
    return _device(request.param)
