"""Integer expressions as sizes, bounds and offsets."""

import pickle

import numpy as np
import pytest

import graphdsl as dml
import graphdsl.functional as F
from tests.numpy_api.oracle import assert_like_numpy
from tests.onnx.exporter.checks import check_export
from tests.ops.checks import assert_same, refused
from tests.support import build, noise

ZERO = np.int64(0)
SIGNED = [
    "x[:a], x[a:], x[a:b], x[:, a:b:2], x[a:b:-1], x[..., None, :b:-2], x[a::-1], x[1:b, [0, 2]]",
    "np.arange(a, like=a), np.arange(a, b, like=a), np.arange(b, a, -2, like=a)",
    "np.arange(0, 5, a | 1, like=a), np.arange(a, b, 0.75, like=a)",
    "np.roll(x, a, 0), np.tril(x, a), np.triu(x, b), np.diagonal(x, a), *np.split(x, [a, b])",
    "np.eye(3, k=a, like=x), np.tri(3, 4, b, like=x), np.insert(x, a % 8 - 4, 7, 0)",
]
SIZES = [
    "x[:a].reshape(np.minimum(a, 4), 2, 3), np.tile(x, (a, b)), np.broadcast_to(x, (a, *x.shape))",
    "np.pad(x, (0, a)), np.pad(x, [(a, 1), (0, b)], 'edge'), np.pad(x, np.stack([a, b]))",
    "np.ones((a, 2), like=x), np.zeros_like(x, shape=b), np.full((a,), x[0, 0], like=x)",
    "x.reshape(a % 4 + 1, -1), x.repeat(a, 1), np.linspace(x[0], 1, b), x[:2].repeat([a, b], 0)",
]


def declared(line, shape, device="reference"):
    builder = dml.GraphBuilder(device)
    names = {"x": builder.input("x", shape), **{k: builder.input(k, [], "int64") for k in "ab"}}
    for place, result in enumerate(eval(f"[{line}]", {"np": np, **names})):
        builder.output(f"y{place}", result)
    return builder


@pytest.mark.parametrize(
    ("device", "shape"),
    [
        ("reference", [4, 6]),
        ("reference", ["N", "M"]),
        pytest.param("cpu", ["N", 6], marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("line", SIGNED + SIZES)
def test_an_integer_expression_does_what_its_value_would(line, device, shape):
    model, x = pickle.loads(pickle.dumps(declared(line, shape, device).build())), noise(4, 6)
    values = [-9, -4, -1, 0, 1, 3, 4, 9] if line in SIGNED else [0, 1, 2, 7]
    for a in values:
        for b in values[a % 2 :: 2]:
            feed = {"x": x, "a": np.array(a), "b": np.array(b)}
            expected = eval(f"[{line}]", {"np": np, **feed})
            for result, wanted in zip(model.run(feed).values(), expected, strict=True):
                assert_like_numpy(result, wanted, f"a={a}, b={b}")


def test_they_are_exported():
    line = "x[a:b], x[b::-1], np.arange(a, b, like=a), x.reshape(b, -1), x[x > 0], np.roll(x, a)"
    check_export(declared(line, ["N", 6]), {"x": noise(4, 6), "a": np.array(-3), "b": np.array(3)})


def test_bounds_at_the_ends_of_their_types_clip():
    x = noise(5)
    for bound in (np.int64(2**63 - 1), np.int64(-(2**63)), np.uint64(2**64 - 1), np.int8(-128)):
        results = build("reference", lambda x, n: (x[:n], x[n::-1]), x, bound)(x, bound)
        assert [y.tolist() for y in results] == [x[:bound].tolist(), x[bound::-1].tolist()]


def test_an_expression_that_is_used_twice_gives_one_symbol():
    builder = dml.GraphBuilder("reference")
    x, n = builder.input("x", ["N", 6]), builder.input("n", [], "int32")
    size = dml.size_from(n)
    assert x.reshape(n, -1).shape[0] == dml.top_k(x, 1, n).values.shape[1] == size
    assert np.pad(x, (0, n)).shape[1] == size + 6
    assert x[:n].shape == (x * 2)[:n].shape
    assert np.arange(n, like=n).shape == np.arange(n, like=x).shape
    assert sum(record.kind == "size_from" for record in builder.operators) == 3


@pytest.mark.slow_on("cuda-sim")
def test_operators_and_pytorch_functions_take_them_too(device):
    def network(x, n):
        hot = F.one_hot(x.argmax(1))
        return dml.top_k(x, 1, n).values, F.pad(x, (-n, n)), hot

    x = np.float32([[1, 5, 2, 0], [7, 3, 4, 0]])
    best, shifted, hot = build(device, network, x, ZERO)(x, 2)
    assert best.tolist() == [[5, 2], [7, 4]]
    assert shifted.tolist() == [[2, 0, 0, 0], [4, 0, 0, 0]]
    assert_same(hot, np.array([[0, 1], [1, 0]]))


@pytest.mark.parametrize(
    ("network", "value"),
    [
        (lambda x, n: np.pad(x, n), -1),
        (lambda x, n: x.reshape(n, -1), 3),
        (lambda x, n: dml.top_k(x, 0, n).values, 5),
        (lambda x, n: np.arange(0, 4, n, like=n), 0),
        (lambda x, n: x.repeat([3, 3, 3, n]), -1),
        (lambda x, n: np.bincount(np.stack([n, n + 5])), -1),
    ],
)
def test_a_value_that_numpy_would_refuse_is_refused_by_the_run(network, value):
    model = build("reference", network, [4], ZERO)
    with refused(dml.ShapeError, "test_bounds.py"):
        model(noise(4), value)


def test_a_size_that_passes_the_limits_is_refused_before_memory_is_taken():
    with refused(dml.ShapeError, "passes the limit"):
        build("cpu", np.tile, [4], ZERO)(noise(4), 2**39)


def test_a_size_is_one_integer():
    builder = dml.GraphBuilder("reference")
    x, several = builder.input("x", [4]), builder.input("several", [2], "int64")
    with refused(dml.ArgumentTypeError, "test_bounds.py", "must be one integer", "astype"):
        x[: x.max()]
    with refused(dml.ArgumentTypeError, "reshape", "must be one integer", "int64[2]"):
        x.reshape(several)
    with refused(dml.ArgumentTypeError, "stride must be an integer"):
        x[several[0] :: several[1]]
    with refused(dml.ArgumentTypeError, "like="):
        np.arange(several[0])
    other = dml.GraphBuilder("reference").input("n", [], "int64")
    for misuse in (lambda: x[:other], lambda: x.reshape(other), lambda: np.roll(x, other)):
        with refused(dml.ArgumentError, "another GraphBuilder"):
            misuse()
