"""Float operators between a dequantisation and a quantisation run on the bytes."""

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.compiler.passes.dequantization import multiply_as_integers
from graphdsl.compiler.passes.simplify import fold_constants
from graphdsl.compiler.plan import ContractKernel
from graphdsl.ir.primitives import Contract
from tests.support import TARGETS, assert_close, build, graph_of, planned_kernels

RNG = np.random.default_rng(0)
PICTURE = RNG.integers(0, 256, (2, 6, 9, 7), np.uint8)
FILTER = RNG.integers(-128, 128, (6, 6, 3, 3), np.int8)
SCALES = np.linspace(0.01, 0.03, 6, dtype=np.float32)
ZEROS = np.arange(-3, 3, dtype=np.int8)
SAME = {"start_padding": [1, 1], "end_padding": [1, 1]}


def floats(x, scale=0.05, axis=1):
    return dml.dequantize_linear(x, np.float32(scale), np.uint8(131), axis)


def filter_of(x, axis=0, array=FILTER):
    return dml.dequantize_linear(np.array(array, like=x), SCALES, ZEROS, axis)


def bytes_of(x):
    return dml.quantize_linear(x, np.float32(0.31), np.uint8(120))


def by_row(x):
    return floats(x, np.linspace(1, 2, 9), 2)


NETWORKS = {
    "padded": (True, lambda x: dml.convolution(floats(x), filter_of(x), strides=[2, 1], **SAME)),
    "grouped": (
        True,
        lambda x: dml.convolution(floats(x), filter_of(x, 0, FILTER[:, :2]), group_count=3),
    ),
    "transposed": (
        True,
        lambda x: dml.convolution(
            floats(x), filter_of(x, 1), direction=dml.ConvolutionDirection.BACKWARD, strides=[2, 2]
        ),
    ),
    "product": (
        True,
        lambda x: by_row(x).transpose(0, 2, 3, 1) @ filter_of(x, 0, FILTER[:, :, 0, 0]).T,
    ),
    "two inputs": (True, lambda x: floats(x) @ floats(x[:, ::-1], 0.2).swapaxes(2, 3)),
    "no zero point": (True, lambda x: dml.convolution(x.astype("float32") * 0.1, filter_of(x))),
    "plain numbers": (
        True,
        lambda x: dml.convolution(dml.dequantize_linear(x, 0.05, 131), filter_of(x), **SAME),
    ),
    "a zero point that no byte holds": (
        False,
        lambda x: dml.convolution(dml.dequantize_linear(x, 0.05, -3), filter_of(x), **SAME),
    ),
    "a scale for each k": (False, lambda x: dml.convolution(floats(x), filter_of(x, 1))),
    "a scale for each tap": (False, lambda x: dml.convolution(by_row(x), filter_of(x))),
    "a scale beside padding": (
        False,
        lambda x: dml.convolution(by_row(x), filter_of(x, 0, FILTER[:, :, :1, :1]), **SAME),
    ),
    "no whole zero": (
        False,
        lambda x: dml.convolution((x.astype("float32") - 0.5) * 2, filter_of(x)),
    ),
    "a float filter": (False, lambda x: dml.convolution(floats(x), FILTER.astype(np.float32))),
}


def declared(network, shape):
    builder = dml.GraphBuilder("cpu")
    builder.output("y", network(builder.input("x", shape, "uint8")))
    return builder


def sums_types(network, shape=PICTURE.shape):
    graph = multiply_as_integers(fold_constants(graph_of(declared(network, shape))))
    return [x.output.dtype.name for x in graph.primitives if isinstance(x, Contract)]


@pytest.mark.parametrize("name", NETWORKS)
def test_a_scale_leaves_the_sum_only_if_it_is_the_same_throughout(name):
    is_integer, network = NETWORKS[name]
    assert sums_types(network) == ["int32" if is_integer else "float32"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["padded", "transposed", "plain numbers"])
def test_the_integers_that_are_multiplied_are_bytes(name, target):
    kernels = planned_kernels(declared(NETWORKS[name][1], PICTURE.shape), TARGETS[target])
    (contract,) = (x.contract for x in kernels if isinstance(x, ContractKernel))
    assert contract.tile.types.are_bytes


@pytest.mark.slow_on("cuda-sim")
@pytest.mark.parametrize("name", [x for x, (is_integer, _) in NETWORKS.items() if is_integer])
def test_integer_sums_keep_the_result(compiling_device, name):
    ours, expected = (
        build(x, NETWORKS[name][1], PICTURE)(PICTURE) for x in (compiling_device, "reference")
    )
    assert_close(ours, expected)


@pytest.mark.parametrize(
    ("depth", "dtype"), [(33_025, "int32"), (33_026, "float32"), ("K", "float32")]
)
def test_a_sum_that_might_overflow_stays_in_floats(depth, dtype):
    assert sums_types(lambda x: floats(x) @ floats(x).T, [2, depth]) == [dtype]


def fire(x):
    """A residual, a pooling and a join, each between bytes."""
    first, second = (
        bytes_of(dml.convolution(floats(x, y), filter_of(x), **SAME)) for y in (0.01, 0.02)
    )
    third = bytes_of(dml.convolution(floats(second, 0.31), filter_of(x), **SAME) + floats(first))
    joined = bytes_of(dml.join([floats(third), floats(first, 0.2)], 1))
    return bytes_of(dml.max_pooling(floats(joined), [3, 3], [2, 2]).values)


@pytest.mark.parametrize("shape", [PICTURE.shape, ["N", 6, "H", "W"]], ids=["known", "symbolic"])
def test_only_bytes_are_stored_between_quantised_operators(shape):
    builder = declared(fire, shape)
    kernels = planned_kernels(builder, TARGETS["cpu"])
    written = (x for kernel in kernels for x in kernel.writes)
    # The filter's zero points need a sum for each pixel, which has no axis of channels.
    assert {x.dtype.name for x in written if not x.name.endswith(("depths", "rows"))} == {"uint8"}
    ours, expected = builder.build()(PICTURE), build("reference", fire, PICTURE)(PICTURE)
    assert abs(ours.astype(int) - expected).max() <= 1
