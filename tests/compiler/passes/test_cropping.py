"""Bounds inference."""

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.compiler.passes.cropping import crop_unread
from graphdsl.ir.primitives import Contract
from tests.support import TARGETS, assert_close, build, graph_of, noise, planned_kernels

PADDED = {"start_padding": [1, 1], "end_padding": [1, 1]}
BACKWARD = {"direction": dml.ConvolutionDirection.BACKWARD, "strides": [2, 2]}


def layer(x, **options):
    return dml.activation_relu(dml.convolution(x, noise(8, 8, 3, 3), noise(8), **options))


def pooled(x, side):
    return dml.max_pooling(x, [side, side], strides=[side, side]).values


NETWORKS = {
    "a corner": (lambda x: layer(x, **PADDED)[:, :, :3, 9:], [(3, 5, 8)]),
    "some channels": (lambda x: layer(x)[:, 5:7], [(12, 12, 2)]),
    "what a pooling leaves over": (lambda x: pooled(layer(x, **PADDED), 3), [(12, 12, 8)]),
    "through a stride": (
        lambda x: layer(layer(x), strides=[2, 2], dilations=[1, 2])[:, :, 2:4, 1:2],
        [(5, 5, 8), (2, 1, 8)],
    ),
    "through a pooling": (lambda x: pooled(layer(x), 2)[:, :, -1], [(2, 12, 8)]),
    "backwards": (lambda x: layer(x)[:, :, 8:2:-2], [(5, 12, 8)]),
    "two readers": (lambda x: (y := layer(x))[:, :, 2] + y[:, :, 5], [(4, 12, 8)]),
    "a part of a join": (
        lambda x: dml.join([layer(x), -layer(-x)], 1)[:, :, :2],
        [(12, 12, 8)] * 2,
    ),
    "also read whole": (lambda x: (y := layer(x))[:, :, :1] - dml.reduce_max(y), [(12, 12, 8)]),
    "too little to save": (lambda x: layer(x)[:, :, 1:], [(12, 12, 8)]),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_contraction_is_cropped_to_what_is_read(name):
    network, shapes = NETWORKS[name]
    builder = dml.GraphBuilder("reference")
    builder.output("y", network(builder.input("x", ["N", 8, 14, 14])))
    primitives = crop_unread(graph_of(builder)).primitives
    assert [x.output.shape[-3:] for x in primitives if isinstance(x, Contract)] == shapes

    x = noise(2, 8, 14, 14)
    model, reference = (build(each, network, ["N", 8, 14, 14]) for each in ("cpu", "reference"))
    assert_close(model(x), reference(x))


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
@pytest.mark.parametrize("rows", [slice(5, 12), slice(6, 7)])
def test_a_cropped_transposed_convolution_keeps_its_phases(device, rows):
    def network(x):
        return layer(x, **BACKWARD)[:, :, rows, 3:]

    x = noise(1, 8, 9, 7)
    assert_close(build(device, network, x)(x), build("reference", network, x)(x))


@pytest.mark.parametrize(("rows", "computed"), [(50, "1"), ("T", "T")])
def test_only_the_last_row_of_a_product_is_computed_if_its_place_is_known(rows, computed):
    x, matrix = noise(50, 16), noise(16, 40)
    builder = dml.GraphBuilder("cpu")
    builder.output("y", dml.tanh(builder.input("x", [rows, 16]) @ matrix)[-1])
    (kernel,) = planned_kernels(builder, TARGETS["cpu"])
    assert str(kernel.axes[-2].extent) == computed
    assert_close(builder.build()(x), np.tanh(x[-1] @ matrix))
