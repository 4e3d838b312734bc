import numpy as np

import graphdsl as dml
from tests.support import build


def test_offsets_past_two_gigabytes_are_right(compiling_device):
    if compiling_device.name == "cuda-sim":
        # The simulator would poison and compare all of it, so only the choice of type is checked.
        small, large = (
            build(compiling_device, lambda x: x[:, -1], (n, 2**20)) for n in (8, 2**11 + 1)
        )
        assert "using Index = int;" in small.kernels[0].source
        assert "using Index = long long;" in large.kernels[0].source
        return
    data = np.zeros((2**11 + 1, 2**20), np.uint8)  # Untouched pages cost nothing.
    data[:, -1] = np.arange(len(data)) % 251
    builder = dml.GraphBuilder(compiling_device)
    builder.output("last", builder.input("x", data.shape, "uint8")[:, -1])
    np.testing.assert_array_equal(builder.build()(data), data[:, -1])
