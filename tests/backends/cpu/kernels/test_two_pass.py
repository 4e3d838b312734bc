"""Softmax and normalisation along rows, at every length round a vector's and on every width."""

import dataclasses

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cpu import backend
from graphdsl.backends.cpu.codegen.machine import host
from tests.support import assert_close, build, noise, run

LENGTHS = [1, 3, 8, 15, 16, 17, 33, 49, 127, 128, 197, 1000]


def network(x):
    return dml.activation_soft_max(x * 2), dml.layer_normalization(x + 1)


def expected(x):
    x = x.astype(np.float64)
    powers = np.exp(2 * (x - x.max(-1, keepdims=True)))
    centred = x - x.mean(-1, keepdims=True)
    return powers / powers.sum(-1, keepdims=True), centred / np.sqrt(x.var(-1)[:, None] + 1e-5)


@pytest.mark.parametrize("length", [49, 197, "L"])
@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_rows_of_any_length_are_right_on_any_vector_width(lanes, length, monkeypatch):
    monkeypatch.setattr(backend, "host", lambda: dataclasses.replace(host(), lanes=lanes))
    model = build(dml.Device("cpu"), network, [3, length])
    for x in (noise(3, each) for each in (LENGTHS if length == "L" else [length])):
        for result, right in zip(model(x), expected(x), strict=True):
            assert_close(result, right)


def test_softmax_takes_each_exponential_once():
    def roundings(network):
        """The constant with which `exp` finds its power of two."""
        (kernel,) = build("cpu", network, [64, 1024]).kernels
        return kernel.source.count("0x3FF7154760000000")

    assert roundings(dml.activation_soft_max) == roundings(dml.exp) == 1


def test_a_symbolic_row_of_millions_keeps_its_small_terms():
    x = noise(1, 3_000_001) + 100
    for result, right in zip(build("cpu", network, [1, "L"])(x), expected(x), strict=True):
        assert_close(result, right)


@pytest.mark.parametrize("length", [17, 768])
def test_a_row_of_equal_values_is_normalised_to_zero_however_large_they_are(device, length):
    x = np.float32([[np.finfo(np.float32).min], [1e37], [1e27]]).repeat(length, 1)
    np.testing.assert_array_equal(run(device, dml.layer_normalization, x), np.zeros_like(x))


def test_empty_rows_are_not_read():
    assert build("cpu", network, [3, "L"])(noise(3, 0))[1].shape == (3, 0)


def test_what_is_not_finite_stays_in_its_own_row(device):
    x = noise(5, 37)
    x[0, 36], x[1, 0], x[2, 20], x[3] = np.nan, np.inf, -np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        rights = expected(x)
    for result, right in zip(run(device, network, x), rights, strict=True):
        np.testing.assert_allclose(result, right, 1e-4, 1e-6)
