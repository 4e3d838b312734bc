"""Zero points are taken out of a product of bytes, whichever signs the target multiplies."""

import dataclasses

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cpu import backend
from graphdsl.backends.cpu.codegen.machine import host
from graphdsl.backends.cpu.contraction.ranking import CpuTarget
from tests.support import build, planned_kernels


def extremes(rng, shape, dtype):
    limits = np.iinfo(dtype)
    values = [limits.min, limits.min, limits.max, limits.max, limits.min + 1, 0, 1, 77]
    return rng.choice(np.array(values, dtype), shape)


def assert_exact(device, network, *arrays):
    found, expected = (build(each, network, *arrays)(*arrays) for each in (device, "reference"))
    for pair in zip(found, expected, strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


@pytest.mark.parametrize(
    ("a_type", "b_type", "instruction"), [("uint8", "uint8", "sdot"), ("int8", "uint8", "vpdpbusd")]
)
def test_zero_points_are_corrected_exactly(monkeypatch, a_type, b_type, instruction):
    machine = dataclasses.replace(host(), byte_product=instruction)
    monkeypatch.setattr(backend, "host", lambda: machine)
    rng = np.random.default_rng(0)
    filter, matrix = extremes(rng, (10, 3, 3, 2), b_type), extremes(rng, (7, 10), b_type)
    zeros = extremes(rng, 10, b_type)

    def network(x, zero, row_zeros):
        window = {"start_padding": [2, 1], "end_padding": [1, 0], "strides": [1, 2]}
        return (
            dml.convolution_integer(x, zero, filter, zeros, group_count=2, **window),
            dml.matmul_integer(x, row_zeros, matrix, zeros),
            x.astype(b_type) @ matrix,
        )

    shapes = (2, 6, 5, 7), (1,), (5,)
    assert_exact("cpu", network, *(extremes(rng, x, a_type) for x in shapes))


@pytest.mark.parametrize(("zeros", "kernels"), [([0] * 8, 1), ([0] * 7 + [1], 3)])
def test_a_filter_whose_zero_points_are_0_needs_no_sums_of_the_input(zeros, kernels):
    builder = dml.GraphBuilder("reference")
    x, filter = builder.input("x", [1, 4, 9, 9], "uint8"), np.ones((8, 4, 3, 3), "int8")
    builder.output("y", dml.convolution_integer(x, 3, filter, np.array(zeros, "int8")))
    target = CpuTarget(dataclasses.replace(host(), byte_product="vpdpbusd"))
    assert len(planned_kernels(builder, target)) == kernels


def test_a_zero_point_for_each_input_channel_stays_in_the_sum():
    rng = np.random.default_rng(1)
    filter, zeros = extremes(rng, (5, 3, 2, 2), "int8"), np.array([3, 255, 0], "uint8")

    def network(x):
        padding = {"start_padding": [1, 1]}
        return (
            dml.convolution_integer(x, zeros, filter, **padding),
            dml.convolution_integer(x, np.array([1000], "int32"), filter, **padding),
        )

    assert_exact("cpu", network, extremes(rng, (1, 3, 4, 4), "uint8"))
