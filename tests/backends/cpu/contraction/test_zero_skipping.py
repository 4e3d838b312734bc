"""Contractions that leave out the zeros of a rectified input."""

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.compiler.contraction.sparsity import mark_sparse_inputs
from graphdsl.compiler.passes.simplify import fold_constants
from graphdsl.ir.primitives import Contract
from graphdsl.runtime.candidates import shortlist
from graphdsl.runtime.model import engine_of
from tests.backends.cpu.contraction.test_contraction import WIDTHS, compare, force
from tests.backends.cpu.contraction.test_contraction import cpu as cpu
from tests.support import assert_close, build, graph_of, in_turn, noise


def patchy(*shape):
    """Noise in which some channels are negative everywhere, and others over whole regions."""
    x = noise(*shape)
    x[:, ::3] -= 9
    x[:, 1::3, : shape[2] // 2] -= 9
    return x


@pytest.mark.parametrize(
    ("vectors", "depth", "channels", "window", "stride", "winograd", "symbolic"),
    in_turn(
        pytest.mark.slow,
        WIDTHS,
        [
            (8, 70, 1, 1, 0, False),
            (700, 33, 1, 1, 0, True),
            (64, 9, 1, 2, 0, False),
            (27, 40, 3, 2, 0, True),
            (70, 64, 2, 1, 0, False),
            (17, 40, 3, 1, 4, True),
            (130, 41, 3, 1, 3, False),
            (9, 33, 3, 1, 2, False),
        ],
    ),
)
def test_skipping_changes_no_sum(
    cpu, monkeypatch, depth, channels, window, stride, winograd, symbolic
):
    force(monkeypatch, lambda tile: tile.skips_zeros and tile.winograd == winograd, seed=depth)

    def network(x):
        filter = noise(channels, depth, window, window)
        options = {"strides": [stride] * 2, "start_padding": [window // 2] * 2}
        y = dml.convolution(dml.activation_relu(x), filter, **options)
        return y, dml.reduce_max(y, [2, 3])

    model = compare(cpu, network, patchy(2, depth, 13, 19), symbolic)
    assert "zero skipping" in model.explain()


def test_each_phase_of_a_transposed_convolution_takes_only_its_own_taps(monkeypatch):
    force(monkeypatch, lambda tile: tile.skips_zeros and tile.rows > 1)

    def network(x):
        backward = {"direction": dml.ConvolutionDirection.BACKWARD, "strides": [2, 2]}
        y = dml.convolution(dml.activation_relu(x), noise(24, 20, 3, 3), **backward)
        return y, dml.reduce_max(y, [2, 3])

    compare("cpu", network, patchy(1, 24, 11, 14), symbolic=False)


def test_an_input_that_is_read_in_place_keeps_its_nan_and_its_last_channels(monkeypatch):
    force(monkeypatch, lambda tile: tile.skips_zeros or tile.depth == 5)
    x, first, second = noise(31, 5), noise(5, 100), noise(100, 40)
    x[3], x[7, 0] = 0, np.nan
    result = build("cpu", lambda x: dml.activation_relu(x @ first) @ second, x)(x)
    np.testing.assert_allclose(result, np.maximum(x @ first, 0) @ second, atol=1e-4)


@pytest.mark.parametrize("winograd", [0, 4])
@pytest.mark.parametrize("weight", [np.inf, np.nan])
def test_a_zero_is_not_skipped_once_a_weight_is_not_finite(monkeypatch, winograd, weight):
    force(monkeypatch, lambda tile: tile.skips_zeros and tile.winograd == winograd)
    x, filter = patchy(1, 24, 12, 12), noise(64, 24, 3, 3)
    builder = dml.GraphBuilder("cpu")
    input = dml.activation_relu(builder.input("x", x.shape))
    # Whole patches lie in the padding.
    output = dml.convolution(input, builder.weight("w", filter), start_padding=[7, 7])
    model = builder.build(outputs=[output])
    before = model(x)
    assert np.isfinite(before).all()

    filter[5, 3, 1, 1] = weight  # It meets only zeros.
    model.bind({"w": filter})
    after = model(x)
    assert np.isnan(after[:, 5]).all()
    assert_close(np.delete(after, 5, 1), np.delete(before, 5, 1))


def test_winograd_gives_the_same_bits_whether_or_not_a_tile_has_enough_to_skip(monkeypatch):
    x, filter = patchy(1, 40, 20, 20), noise(64, 40, 3, 3)
    results = []
    for skips in (False, True):
        with monkeypatch.context() as patch:
            force(patch, lambda x, skips=skips: x.skips_zeros == skips and x.winograd == 4)
            model = build("cpu", lambda x: dml.convolution(dml.activation_relu(x), filter), x)
        results.append([model(x), model(abs(x))])
    np.testing.assert_array_equal(*results)


def test_a_sum_of_many_chunks_keeps_its_accuracy(monkeypatch):
    force(monkeypatch, lambda tile: tile.skips_zeros)
    x, matrix = np.full((6, 30_001), 0.1, np.float32), np.ones((30_001, 16), np.float32)
    result = build("cpu", lambda x: dml.activation_relu(x) @ matrix, x)(x)
    assert_close(result, np.full((6, 16), 3000.1))


def test_tuning_does_not_judge_skipping_by_its_sample_inputs():
    builder = dml.GraphBuilder("cpu")
    builder.output("y", dml.activation_relu(builder.input("x", [96, 256])) @ noise(256, 96))
    (decision,) = engine_of(builder.build()).decisions()
    assert {x.tile.skips_zeros for x in decision.options} == {False, True}
    assert {x.tile.skips_zeros for x in shortlist(decision.options)} == {True}


def pooled(x, side):
    return dml.max_pooling(x, [side, side], strides=[1, 1], end_padding=[side - 1] * 2).values


@pytest.mark.parametrize(
    ("prologue", "is_sparse"),
    [
        (dml.activation_relu, True),
        (lambda x: dml.clip(x, 0, 6), True),
        (lambda x: dml.join([dml.activation_relu(x), dml.activation_relu(-x)], 0) * 2, True),
        (lambda x: dml.join([dml.activation_relu(x), x], 0), False),
        (lambda x: pooled(dml.activation_relu(x), 2), True),
        (lambda x: pooled(dml.activation_relu(x), 3), False),
        (lambda x: dml.activation_relu(x) + 1, False),
        (dml.activation_leaky_relu, False),
    ],
)
def test_only_a_rectified_input_counts_as_sparse(prologue, is_sparse):
    builder = dml.GraphBuilder("reference")
    builder.output("y", prologue(builder.input("x", [1, 1, 4, 16])) @ noise(16, 8))
    graph = mark_sparse_inputs(fold_constants(graph_of(builder)))
    assert [x.is_sparse for x in graph.primitives if isinstance(x, Contract)] == [is_sparse]
