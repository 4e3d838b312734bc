"""Whatever the method, a result depends only on its own window, to within ordinary rounding."""

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cpu.codegen.machine import host
from tests.backends.cpu.contraction.test_contraction import force

BOUND = 1e-5
"""On an element's error, as a share of the sum of |x w| in its window."""

METHODS = {
    "direct": (0, (3, 3), 32, 32),
    "F(2, 3)": (2, (3, 3), 32, 32),
    "F(3, 3)": (3, (3, 3), 19, 17),
    "F(4, 3)": (4, (3, 3), 32, 32),
    "F(4, 3), few channels": (4, (3, 3), 3, 16),
    "in pieces": (3, (9, 9), 3, 16),
    "in ragged pieces, along K": (3, (5, 4), 20, 2),
}


def sparse(random, shape):
    return random.normal(size=shape) * (random.random(shape) < 10 ** random.uniform(-3.5, -1))


def sparse_pixels(random, shape):
    return random.random(shape) * (random.random(shape[2:]) < random.uniform(0.01, 0.4))


def whole_numbers(random, shape):
    return random.integers(0, random.choice([2, 256]), shape)


def outliers(random, shape):
    x = random.normal(size=shape)
    for _ in range(6):
        _, *place = map(random.integers, shape)
        place[0] = random.choice([place[0], slice(None)])
        x[0, *place] = random.choice([9.97e36 / 64, -9999, 300, 1e12])
    return x


def steep(random, shape):
    return random.normal(size=shape) * 10 ** random.uniform(-8, 8, shape[2:])


def tiny_with_outliers(random, shape):
    return outliers(random, shape).clip(-1e6, 1e6) * 1e-26


def lopsided(random, shape):
    """One channel is huge, and another has no-data values."""
    x = random.normal(size=shape)
    x[0, 0], x[0, 1] = 1e5, np.where(random.random(shape[2:]) < 0.01, -9999, x[0, 1])
    return x


def ordinary(random, shape):
    return np.maximum(random.normal(size=shape), 0)


def filters(random, shape):
    normal = random.normal(size=shape) / 8
    hollow = normal.copy()
    hollow[:, :, 1, 1] = 0
    by_channel = (
        normal * (np.arange(shape[0])[:, None] % shape[1] == np.arange(shape[1]))[..., None, None]
    )
    uneven = normal * 10 ** random.uniform(-4, 0, (1, shape[1], 1, 1))
    y, x = (np.arange(size) - size // 2 for size in shape[2:])
    peaked = random.uniform(0.5, 1, shape) * np.exp(-6 * (y[:, None] ** 2 + x**2))
    choosy = normal.copy()
    choosy[0, 0] = 0
    whole = random.integers(-3, 4, shape)
    return [normal, np.abs(normal), hollow, by_channel, uneven, whole, peaked + 1e-9, choosy]


def convolve(x, filter):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (1, 3), (2, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, filter.shape[2:], (2, 3))
    return np.einsum("nchwij,kcij->nkhw", windows, filter.astype(np.float64), optimize=True)


@pytest.fixture(params=METHODS)
def layer(request, monkeypatch):
    """A model of one convolution by each method, and the shape of its filter."""
    size, window, depth, channels = METHODS[request.param]
    force(monkeypatch, lambda tile: tile.winograd == size and (tile.run > 1) == (channels == 2))
    builder, shape = dml.GraphBuilder("cpu"), (channels, depth, *window)
    x, filter = builder.input("x", [1, depth, "H", "W"]), builder.weight("w", np.ones(shape))
    bias = builder.weight("bias", np.zeros(channels))
    y = dml.convolution(x, filter, bias, start_padding=[1, 2], end_padding=[3, 1])
    return builder.build(outputs=[y]), shape


def test_each_element_is_within_a_bound_of_its_own_window(layer):
    (model, shape), random = layer, np.random.default_rng(0)
    kinds = [sparse, sparse, sparse_pixels, whole_numbers, outliers, steep, tiny_with_outliers]
    for number, filter in enumerate(filters(random, shape)):
        model.bind({"w": (filter := filter.astype(np.float32))})
        for kind in [*kinds, lopsided, ordinary]:
            x = kind(random, (1, shape[1], *random.integers(20, 32, 2))).astype(np.float32)
            error, size = np.abs(model(x) - convolve(x, filter)), convolve(abs(x), abs(filter))
            assert (error <= BOUND * size).all(), (number, kind.__name__)


def test_counts_are_exact_and_a_window_of_zeros_gives_the_bias(layer):
    (model, shape), random = layer, np.random.default_rng(1)
    mask = (random.random((1, shape[1], 30, 29)) < 0.5).astype(np.float32)
    for filter in (np.ones(shape), random.integers(1, 9, shape), random.integers(1, 9, shape) / 16):
        model.bind({"w": filter})
        np.testing.assert_array_equal(model(mask), convolve(mask, filter))

    x, filter = sparse_pixels(random, mask.shape) * (np.arange(29) < 14), random.random(shape)
    model.bind({"w": filter, "bias": np.full(shape[0], 0.25)})
    np.testing.assert_array_equal(model(x) == 0.25, convolve(x, filter) == 0)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_ordinary_data_does_not_fall_back_on_direct_sums(monkeypatch, size):
    """The two methods round differently, so few of their results agree to the last bit."""
    random = np.random.default_rng(2)
    x, filter = ordinary(random, (1, 32, 21, 22)), random.normal(size=(16, 32, 3, 3))
    filter[3], filter[:, 5] = 0, 0
    results = []
    for method in (0, size):
        with monkeypatch.context() as patch:
            force(patch, lambda tile, method=method: tile.winograd == method)
            builder = dml.GraphBuilder("cpu")
            y = dml.convolution(builder.input("x", x.shape), filter, start_padding=[1, 1])
            results.append(builder.build(outputs=[y])(x))
    is_direct = (results[0] == results[1]).all(axis=1)[0]
    # The corner's window has four pixels. In four lanes, that is too few sums to be trusted.
    is_direct[0, :size] &= host().lanes > 4
    assert not is_direct.any()
