import itertools

import numpy as np
import pytest

import graphdsl as dml
from tests.numpy_api.oracle import assert_follows_numpy
from tests.ops.checks import assert_same, declare, refused
from tests.support import build, noise, run


def random_key(rng):
    """A subscript for a tensor of four axes, each of at least 3, with at least one array in it."""
    kinds = [
        lambda: int(rng.integers(-3, 3)),
        lambda: slice(*rng.choice([None, -4, -1, 1, 2], 2), rng.choice([None, -1, 2])),
        lambda: rng.integers(-3, 3, 2).tolist(),
        lambda: rng.integers(0, 3, (3, 1)).astype("uint8"),
    ]
    key = [kinds[rng.integers(4)]() for _ in range(rng.integers(4))]
    for item in [kinds[rng.integers(2, 4)](), *[None] * rng.integers(2), *[...] * rng.integers(2)]:
        key.insert(rng.integers(len(key) + 1), item)
    return tuple(key)


@pytest.mark.parametrize("shape", [(3, 4, 5, 6), "ABCD"], ids=["known", "symbolic"])
def test_arrays_in_a_subscript_put_their_axes_where_numpy_does(shape):
    rng, x = np.random.default_rng(0), noise(3, 4, 5, 6)
    keys = [random_key(rng) for _ in range(150)]
    keys += [np.s_[:, [0, 1], ..., [1, 2], :], np.s_[[]], np.s_[:, range(2)], np.s_[:, (0, 2)]]
    results = build("reference", lambda x: [x[key] for key in keys], list(shape))(x)
    for key, result in zip(keys, results, strict=True):
        np.testing.assert_array_equal(result, x[key], str(key), strict=True)


@pytest.mark.slow_on("cuda-sim")
def test_integer_tensors_are_indices(device):
    def network(x, i, j):
        return x[i], x[:, i, j], x[j, :, i[0, 0]], x[np.arange(3), j, [j[0], 1, x.shape[2] - 1]]

    arrays = noise(3, 4, 5), np.int32([[2], [-3]]), np.uint8([1, 0, 2])
    for result, expected in zip(run(device, network, *arrays), network(*arrays), strict=True):
        assert_same(result, expected)


def test_an_index_outside_is_refused_as_soon_as_it_is_known():
    with refused(dml.IndexRangeError, "subscript (test_indexing.py:", "-4", "size 3"):
        declare([2, 3])[:, [0, -4]]
    model = build("reference", lambda x: x[[0, 2], [1, 1]], ["N", 2])
    with refused(dml.IndexRangeError, "outside"):
        model(noise(2, 2))


def with_masks(rng, key):
    """A subscript with some of its items replaced by masks, of as many axes as there are left."""
    masks = [rng.random(shape) < 0.5 for shape in [(), (3,), (3,), (3, 3)]]
    key = list(key)
    key[rng.integers(len(key))] = masks[rng.integers(4)]
    return tuple(key)


@pytest.mark.parametrize("shape", [(3, 3, 3, 3), "ABCD"], ids=["known", "symbolic"])
def test_masks_mix_with_other_indices_as_in_numpy(shape):
    rng, x, tried = np.random.default_rng(1), noise(3, 3, 3, 3), 0
    for key in (with_masks(rng, random_key(rng)) for _ in range(50)):
        builder = dml.GraphBuilder("reference")
        given = builder.input("x", list(shape))
        try:
            expected = x[key]
        except IndexError:
            with pytest.raises(dml.GraphDSLError):
                given[key].eval(x)
            continue
        assert_same(given[key].eval(x), expected)
        (place,) = (i for i, y in enumerate(key) if getattr(y, "dtype", None) == np.bool_)
        if key[place].sum() != 1:  # A size from data that is 1 does not broadcast.
            mask = builder.input("mask", key[place].shape, "bool")
            result = given[(*key[:place], mask, *key[place + 1 :])]
            assert_same(result.eval({"x": x, "mask": key[place]}), expected)
            tried += 1
    assert tried > 10


@pytest.mark.slow_on("cuda-sim")
def test_one_mask_selects_from_several_tensors_with_one_size(device):
    def network(x, y):
        keep = y > 0
        assert x[:, keep].shape[1] == y[keep].shape[0]
        return x[:, keep] * y[keep], x[x > 1]

    model = build(device, network, [2, "N"], ["N"])
    for y in (noise(70), -abs(noise(5)), noise(0)):
        x = noise(2, len(y))
        for result, expected in zip(model(x, y), network(x, y), strict=True):
            assert_same(result, expected)


def test_a_mask_must_match_its_axes():
    with refused(dml.ShapeError, "test_indexing.py", "the mask [2] does not match the axes [3]"):
        declare([2, 3])[:, [True, False]]
    model = build("reference", lambda x, y: x[y > 0], ["N"], ["M"])
    with refused(dml.ShapeError, "test_indexing.py", "does not match"):
        model(noise(4), noise(3))


def test_floats_are_not_indices():
    x = declare([2, 3])
    for index in (x, [0.0], np.ones(2)):
        with refused(dml.ArgumentTypeError, "must be integers"):
            x[index]
    with refused(dml.ShapeError, "does not broadcast"):
        x[[0, 1], [0, 1, 2]]


def assert_slices_follow_python(keys_for):
    """`keys_for(n, m)` gives slices of an axis of size n. Their bounds may use another size, m."""
    model = build(
        "reference", lambda x, y: [x[key] for key in keys_for(*x.shape, *y.shape)], ["N"], ["M"]
    )
    for n, m in [(0, 0), (0, 2), (1, 0), (1, 4), (2, 1), (3, 3), (4, 9), (7, 2)]:
        for key, result in zip(keys_for(n, m), model(noise(n), noise(m)), strict=True):
            assert result.tolist() == noise(n)[key].tolist(), (key, n)


def test_every_slice_of_a_symbolic_axis_clips():
    bounds = [None, -5, -2, -1, 0, 1, 3]
    keys = [slice(*parts) for parts in itertools.product(bounds, bounds, [None, 2, -1, -3])]
    assert_slices_follow_python(lambda n, m: keys)


def test_symbolic_bounds_clip_and_count_from_the_end_when_they_are_negative():
    def keys_for(n, m):
        bounds = [None, m, -m, n - 1, n - 2, n - 3, n - m, n // 2]
        return [slice(*parts) for parts in itertools.product(bounds, bounds, [None, -2])]

    assert_slices_follow_python(keys_for)


def test_slices_of_slices_clip_and_keep_a_short_size():
    assert_follows_numpy("x[1:][:-1], x[:, -3:][:, 1:2], x[..., 1:][..., ::-2][..., :2]")
    x = declare(["N"])
    for _ in range(200):
        x = x[1:]
    assert str(x.shape) == "(max(N - 200, 0),)"


def test_a_whole_slice_keeps_its_size():
    x = declare(["N"])
    shorter = dml.slice(x, [0], [x.shape[0] - 2], [1])
    assert shorter[:].shape == shorter[::-1].shape == shorter.shape


@pytest.mark.slow_on("cuda-sim")
def test_a_slice_of_one_element_broadcasts(device):
    def network(x):
        return (x - x[:1]) * x[:, -1:] + np.broadcast_to(x[:, 1:2], x.shape)

    model = build(device, network, ["H", "W"])
    for x in (noise(3, 4), noise(1, 2), noise(0, 3)):
        np.testing.assert_allclose(model(x), network(x), atol=1e-6)
    with refused(dml.ShapeError, "broadcast", "W = 1"):
        model(noise(2, 1))


def test_a_clipped_size_gives_way_to_the_plain_one_that_it_meets():
    x, table = declare(["T", 4], [64, 4])
    assert (table[: x.shape[0]] + x).shape == x.shape
    assert (x[:3] + table[:3]).shape == (3, 4)
