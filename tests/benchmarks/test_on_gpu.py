"""The GPU benchmark's transformers through CuPy, at a small size, against the reference."""

import pytest

from benchmarks.gpu.cases import Case
from tests.support import assert_close


@pytest.mark.parametrize("name", ["attention", "bert"])
def test_a_transformer_agrees_with_the_reference(cupy_device, name):
    case = Case(name, "float16", side=9)
    result = case.builder(cupy_device).build(precision=case.precision)(case.input())
    assert_close(result, case.builder("reference").build()(case.input()), 1e-2)
