from unittest import mock

import pytest

from graphdsl.backends.cuda import cupy_driver
from graphdsl.backends.cuda.cupy_driver import CupyDriver
from graphdsl.backends.cuda.simulator import SimulatedDriver
from graphdsl.backends.cuda.simulator.toolchain import find_compiler
from graphdsl.errors import DeviceError
from tests.backends.cuda import lazy_cupy


@pytest.fixture(scope="module", params=["simulator", "stand-in", "cupy"])
def driver(request):
    try:
        if request.param == "cupy":
            return CupyDriver()
        find_compiler()
    except DeviceError as error:
        pytest.skip(str(error))
    if request.param == "simulator":
        return SimulatedDriver()
    with mock.patch.object(cupy_driver, "_import_cupy", lambda: lazy_cupy):
        return CupyDriver()
