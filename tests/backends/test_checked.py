import numpy as np
import pytest

import graphdsl as dml
from tests.support import build, noise

TABLE = noise(5, 3)


def network(x, indices):
    return dml.take(x, indices[0], name="rows"), dml.gather_nd(x, indices.transpose(), name="cells")


@pytest.fixture
def model(device):
    checking = dml.Device(device.name, use_debug_layer=True)
    return build(checking, network, TABLE, np.zeros((2, 2), np.int64))


def test_the_debug_layer_changes_no_result(model):
    rows, cells = model(TABLE, [[4, -5], [2, -3]])
    np.testing.assert_array_equal(rows, TABLE[[4, 0]])
    np.testing.assert_array_equal(cells, TABLE[[4, 0], [2, 0]])


@pytest.mark.parametrize(
    ("indices", "culprit"),
    [([[5, 0], [0, 0]], "rows"), ([[0, -6], [0, 0]], "rows"), ([[0, 0], [0, 3]], "cells")],
)
def test_the_debug_layer_names_the_gather_whose_index_is_outside(model, indices, culprit):
    with pytest.raises(dml.ArgumentError, match=f"'{culprit}' was given an index outside"):
        model(TABLE, indices)
    assert model(TABLE, [[1, 1], [1, 1]])[1][0] == TABLE[1, 1]
