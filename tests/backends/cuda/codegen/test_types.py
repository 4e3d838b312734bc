"""Contractions of bytes, of wider integers and of float64."""

import functools
import itertools
import random

import numpy as np
import pytest

import graphdsl as dml
from benchmarks.kernels.audit import audit, plan_of
from benchmarks.kernels.machine_code import inspect
from graphdsl.backends.cuda.codegen.tiling import CudaTarget
from graphdsl.backends.cuda.simulator import SIMULATED_CARD
from graphdsl.backends.cuda.simulator.counting import total
from graphdsl.compiler.pipeline import compile_graph
from tests.backends.cuda.codegen.test_contraction import force, offer
from tests.backends.cuda.codegen.test_nvrtc import CARDS, kernels_of
from tests.nvrtc import require_disassembler
from tests.support import assert_close, deferred, graph_of, noise

BYTES = list(itertools.product(["uint8", "int8"], repeat=2))
WIDE = ["float64", "int32", "int64", "uint32", "uint64"]
SLOW = pytest.mark.slow_on("cuda-sim")


def extremes(dtype, *shape, seed=0):
    """Numbers of which a third are the type's least and a third its greatest, or else noise."""
    if dtype == "float64":
        return noise(*shape, seed=seed, dtype=dtype)
    rng, limits = np.random.default_rng([seed, *shape]), np.iinfo(dtype)
    anywhere = rng.integers(limits.min, limits.max, shape, dtype)
    ends = (np.full(shape, end, dtype) for end in (limits.min, limits.max))
    return np.choose(rng.integers(0, 3, shape), [anywhere, *ends])


def declare(device, network, *arrays, shape=None):
    """A builder of `network`, whose first input may have a symbolic `shape`."""
    builder, shapes = dml.GraphBuilder(device), [shape or arrays[0].shape]
    shapes += [x.shape for x in arrays[1:]]
    inputs = [builder.input(f"x{i}", shapes[i], x.dtype) for i, x in enumerate(arrays)]
    builder.output("y", network(*inputs))
    return builder


def compare(device, network, *arrays, shape=None, **options):
    model = declare(device, network, *arrays, shape=shape).build(**options)
    result, expected = model(*arrays), declare("reference", network, *arrays).build()(*arrays)
    if result.dtype.kind == "f":
        assert_close(result, expected, 1e-14)
    else:
        np.testing.assert_array_equal(result, expected, strict=True)
    return model


def source_of(model):
    (source,) = (x.source for x in model.kernels if x.name.startswith("contract"))
    return source


def convolution(filter, zero=None, **options):
    """A padded convolution of a channels-last input, which may be given a zero point."""

    def network(x, x_zero=None):
        x, padding = x.transpose(0, 3, 1, 2), {"start_padding": [1, 0], "end_padding": [0, 1]}
        if filter.itemsize > 1:
            return dml.convolution(x, filter, **padding, **options)
        return dml.convolution_integer(x, x_zero, filter, zero, **padding, **options)

    return network


@pytest.mark.parametrize(("a", "b"), deferred(SLOW, BYTES, keep=[("uint8", "int8")]))
@pytest.mark.parametrize("depth", deferred(SLOW, [5, 77, 112], keep=[112]))
def test_a_product_of_bytes_is_exact_with_zero_points_by_row_and_column(cuda_device, a, b, depth):
    def network(x, zero):
        return dml.matmul_integer(x, zero, extremes(b, depth, 21), extremes(b, 21))

    model = compare(cuda_device, network, extremes(a, 37, depth), extremes(a, 37))
    assert f"{a} x {b}" in model.explain()
    assert "run_contract<TensorMicrokernel" in source_of(model)
    assert ("COPIES = true, TRANSFORMS = false" in source_of(model)) == (depth % 16 == 0)


@pytest.mark.parametrize(("a", "b"), deferred(SLOW, BYTES, keep=[("int8", "uint8")]))
@pytest.mark.parametrize("depth", deferred(SLOW, [3, 48], keep=[48]))
def test_padding_holds_a_zero_point_that_is_given_at_run_time(cuda_device, a, b, depth):
    network = convolution(extremes(b, 19, depth, 3, 3), extremes(b, 19))
    x, zero = extremes(a, 2, 19, 37, depth), np.array(99, a)
    model = compare(cuda_device, network, x, zero, shape=["N", "H", "W", depth])
    assert f"{a} x {b}" in model.explain()


@SLOW
@pytest.mark.parametrize(("a", "b"), [("uint8", "int8"), ("int8", "uint8")])
def test_a_grouped_convolution_requantises_in_its_epilogue(cuda_device, a, b):
    def network(x):
        operands = x.transpose(0, 3, 1, 2), np.float32(2**-4), np.array(3, a)
        filter = extremes(b, 48, 16, 3, 3), np.float32(2**-6), np.array(0, b)
        rest = extremes("int16", 48).astype(np.int32), np.float32(4), np.array(9, a)
        options = {"strides": [2, 1], "dilations": [1, 2], "start_padding": [1, 2]}
        return dml.quantized_linear_convolution(*operands, *filter, *rest, group_count=2, **options)

    model = compare(cuda_device, network, extremes(a, 2, 11, 13, 32), shape=["N", "H", "W", 32])
    assert [x.name for x in model.kernels] == ["contract_0"]
    assert f"{a} x {b}" in model.explain()


@pytest.mark.parametrize("is_split", deferred(SLOW, [False, True], keep=[True]))
def test_sums_of_bytes_wrap_and_do_not_saturate(cuda_device, monkeypatch, is_split):
    force(monkeypatch, lambda options: next(x for x in options if (x.tile.split_k > 1) == is_split))
    x, matrix = np.full((2, 40_000), 255, np.uint8), np.full((40_000, 8), 255, np.uint8)
    model = compare(cuda_device, lambda x: dml.matmul_integer(x, None, matrix), x)
    assert (model(x) == 255 * 255 * 40_000 - 2**32).all()


@pytest.mark.parametrize("dtype", deferred(SLOW, [*WIDE, "int8", "int16"], keep=WIDE[:3]))
def test_a_product_of_any_type_is_tiled_at_symbolic_sizes(cuda_device, dtype):
    a, b = extremes(dtype, 37, 70), extremes(dtype, 70, 21)
    model = compare(cuda_device, lambda x: x @ b, a, shape=["M", 70], precision="float16")
    assert ("run_contract<RegisterMicrokernel" in source_of(model)) == (dtype != "int8")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["uint8", *WIDE[:3]])
def test_both_operands_and_every_size_may_come_at_run_time(cuda_device, dtype):
    builder = dml.GraphBuilder(cuda_device)
    builder.output(
        "y", builder.input("a", ["M", "K"], dtype) @ builder.input("b", ["K", "N"], dtype)
    )
    model = builder.build()
    for rows, depth, columns in (1, 1, 1), (33, 2500, 9), (3, 0, 2), (70, 48, 131):
        a, b = extremes(dtype, rows, depth), extremes(dtype, depth, columns, seed=1)
        if dtype == "float64":
            np.testing.assert_allclose(model(a, b), a @ b, rtol=0, atol=1e-12)
        else:
            np.testing.assert_array_equal(model(a, b), a @ b)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["uint8", "float64"])
def test_a_reduction_of_the_results_joins_the_kernel(cuda_device, dtype):
    convolve = convolution(extremes(dtype, 24, 16, 3, 3), strides=[2, 2])
    x = extremes(dtype, 2, 35, 37, 16)
    model = compare(cuda_device, lambda x: dml.reduce_max(convolve(x), [2, 3]), x)
    assert "REDUCES = true" in source_of(model)


@pytest.mark.slow
def test_a_transposed_convolution_in_float64_shares_its_input_among_phases(
    cuda_device, monkeypatch
):
    force(monkeypatch, lambda options: next(x for x in options if x.tile.parts == 4))
    options = {"strides": [2, 2], "direction": dml.ConvolutionDirection.BACKWARD}
    network = convolution(extremes("float64", 10, 7, 3, 3), **options)
    compare(cuda_device, network, extremes("float64", 2, 11, 13, 10))


def product_or_convolution(dtype, depth, channels, is_flat):
    """A network, and the shape of its input. Wide integers have no convolution."""
    if is_flat:
        matrix = extremes(dtype, depth, channels)
        return (lambda x: x @ matrix), (531, depth)
    return convolution(extremes(dtype, channels, depth, 3, 2)), (1, 19, 21, depth)


def every_tile(dtype):
    """A tile for each block of threads at each depth, of a shape and a pipeline taken at random."""
    dice, tiles = random.Random(dtype), {}
    kinds = [True] if dtype in WIDE[1:] else [True, False]
    for sizes in itertools.product([2, 600], [4, 200], kinds):
        network, shape = product_or_convolution(dtype, *sizes)
        graph = graph_of(declare("reference", network, np.zeros(shape, dtype)))
        (decision,) = compile_graph(graph, CudaTarget(SIMULATED_CARD, "float32")).decisions
        for tile in (x.tile for x in decision.options if x.tile.split_k == 1):
            tiles.setdefault((tile.rows * tile.columns, tile.channels, tile.depth), []).append(tile)
    return [dice.choice(x) for _, x in sorted(tiles.items())]


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype", deferred(pytest.mark.exhaustive, ["uint8", *WIDE[:3]], keep=["uint8", "float64"])
)
@pytest.mark.parametrize("step", deferred(pytest.mark.exhaustive, [13, 1], keep=[13]))
def test_every_tile_that_tuning_may_choose_is_right(cuda_device, monkeypatch, dtype, step):
    for number, tile in enumerate(every_tile(dtype)[::step]):
        monkeypatch.setattr(CudaTarget, "rank", functools.partialmethod(offer, tile))
        ragged = 5 if number % 3 == 0 else 16
        sizes = 2 * tile.depth + ragged, tile.channels + ragged, tile.rows == 1
        network, shape = product_or_convolution(dtype, *sizes)
        compare(cuda_device, network, extremes(dtype, *shape))


def quantised_layers():
    """Two padded convolutions of ResNet's sizes with bytes between them, and a large product."""
    builder = dml.GraphBuilder("reference")
    x, scale = builder.input("x", [8, 56, 56, 64], "uint8").transpose(0, 3, 1, 2), np.float32(0.02)
    zero, padding = (
        builder.input("zero", [], "uint8"),
        {"start_padding": [1, 1], "end_padding": [1, 1]},
    )
    for shape in (128, 64, 3, 3), (128, 128, 3, 3):
        filter = extremes("int8", *shape)
        x = dml.quantized_linear_convolution(
            x, scale, zero, filter, scale, None, None, scale, zero, **padding
        )
    builder.output("y", x.transpose(0, 2, 3, 1))
    rows = builder.input("rows", [4096, 768], "int8")
    builder.output("z", dml.matmul_integer(rows, None, extremes("int8", 768, 768)))
    return builder


def wide_products():
    builder = dml.GraphBuilder("reference")
    for dtype in WIDE[:3]:
        x = builder.input(dtype, [2048, 2048], dtype)
        builder.output(f"{dtype}.y", x @ builder.input(f"{dtype}.other", [2048, 2048], dtype))
    return builder


def machine_codes(builder, card):
    texts = [x for _, x in kernels_of(builder, "float32", card) if x.entry == "contract"]
    assert len(texts) == 3
    assert all(text.shared_bytes <= card.shared_bytes for text in texts)
    return [inspect(text.source, card.architecture) for text in texts]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", CARDS)
def test_bytes_compile_to_the_integer_tensor_cores_with_no_spills(architecture):
    require_disassembler()
    for code in machine_codes(quantised_layers(), CARDS[architecture]):
        products = [x for x in code.instructions if x.name == "IMMA"]
        assert {x.opcode.split(".")[1] for x in products} == {
            "8816" if architecture < 80 else "16832"
        }
        assert not any("SAT" in x.modifiers for x in products)
        names = {x.name for x in code.instructions}
        assert "LDSM" in names
        assert ("LDGSTS" in names) == (architecture >= 80)
        assert code.spilled_bytes == 0


@pytest.mark.slow
@pytest.mark.parametrize("architecture", deferred(pytest.mark.exhaustive, list(CARDS), keep=[80]))
def test_wide_types_compile_with_no_spills(architecture):
    require_disassembler()
    assert [x.spilled_bytes for x in machine_codes(wide_products(), CARDS[architecture])] == [0] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "network", [quantised_layers, pytest.param(wide_products, marks=pytest.mark.exhaustive)]
)
def test_main_loops_have_no_bank_conflicts(network):
    audits = [x for x in audit(plan_of(network(), "float32"), 1, []) if x.is_contraction]
    traffic = [total(x.shared_sites(main_loop=True)) for x in audits]
    assert [(x.requests > 0, x.conflicts) for x in traffic] == [(True, 0)] * 3
