import numpy as np
import pytest

import graphdsl as dml
from graphdsl.graph.arguments import as_array


@pytest.mark.parametrize(
    ("values", "dtype"), [([2**63 + 1, 1], "uint64"), ([[2**53 + 1], [1.0]], "int64"), ([], "int8")]
)
def test_a_list_of_integers_keeps_every_digit(values, dtype):
    array = as_array(values, "x", np.dtype(dtype))
    assert (array.tolist(), array.dtype) == (values, dtype)


@pytest.mark.parametrize("value", [0.5, -1.0, 256.0, np.float32(256), np.nan, np.inf])
def test_a_list_is_never_truncated_or_wrapped(value):
    with pytest.raises(dml.ArgumentTypeError, match="uint8 cannot hold"):
        as_array([1, value], "x", np.dtype("uint8"))
