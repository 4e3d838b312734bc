"""Random numbers are checked bit for bit, against Philox in Python's integers."""

import functools
from statistics import NormalDist

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.ir.building import Fragment, map_over
from graphdsl.ir.interpreter import compute
from graphdsl.ir.scalar import constant
from graphdsl.ir.tensor import UINT32, bfloat16
from graphdsl.ops.core import draws
from graphdsl.ops.tracing import builder_for
from tests.onnx.exporter.checks import declare as declare_network
from tests.onnx.exporter.checks import feed, open_session
from tests.ops.checks import assert_same, declare, refused
from tests.support import build, noise, run

MASK = 2**32 - 1
KNOWN_ANSWERS = [  # Counter, key and result, from the Random123 library's test vectors
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([MASK] * 4, [MASK] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def philox(counter, key):
    (a, b, c, d), (k, m) = counter, key
    for _ in range(10):
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = q >> 32 ^ b ^ k, q & MASK, p >> 32 ^ d ^ m, p & MASK
        k, m = (k + 0x9E3779B9) & MASK, (m + 0xBB67AE85) & MASK
    return [a, b, c, d]


def words(seed, count):
    key = [seed & MASK, seed >> 32 & MASK]
    return np.array([philox([x, 0, 0, 0], key) for x in range(count)]).T


def value_of(formula):
    """Evaluate a formula of constants."""
    with (fragment := Fragment(name="formula")).writing():
        map_over((), formula.dtype, lambda _: formula)
    return compute(fragment.primitives[0], {}, {})[0].item()


def as_words(numbers):
    return [constant(x, UINT32) for x in numbers]


@pytest.mark.parametrize(("counter", "key", "expected"), KNOWN_ANSWERS)
def test_philox_gives_its_published_answers(counter, key, expected):
    assert philox(counter, key) == expected
    assert list(map(value_of, draws.philox(as_words(counter), as_words(key)))) == expected


@pytest.mark.parametrize("seed", [0, -5, 2**40 + 3])
def test_a_uniform_number_is_the_top_bits_of_its_offsets_words(device, seed):
    def network(seed):
        draw = functools.partial(dml.random_uniform, builder_for(seed), [3, 13], seed)
        return draw(), draw(dtype="float64")

    single, double = run(device, network, np.array(seed))
    first, second, *_ = words(seed, 39).reshape(4, 3, 13)
    assert_same(single, np.float32((first >> 8) / 2**24))
    assert_same(double, (first << 21 | second >> 11) / 2**53)


def test_a_normal_number_is_the_quantile_of_its_word():
    extremes = [2**x + y for x in range(32) for y in (-1, 0)] + [MASK]
    for word in extremes[::3] + words(1, 10)[0].tolist():
        formula = draws.normal(as_words([word, MASK]), 0, 1, np.dtype("float64"))
        assert abs(value_of(formula) - NormalDist().inv_cdf((2 * word + 1) / 2**34)) < 5e-8


def every_kind(x, seed):
    builder = builder_for(x)
    return (
        dml.random_uniform(builder, x.shape, seed, -0.3, 7.1),
        dml.random_uniform(builder, x.shape, seed, 0.1, 0.7, "float64"),
        dml.random_normal(builder, x.shape, seed, 0.3, 1.7),
        dml.random_normal(builder, x.shape, seed, dtype="float16"),
        dml.random_categorical(x, seed, 5),
    )


@pytest.mark.slow_on("cuda-sim")
def test_every_device_gives_the_same_bits_at_symbolic_sizes(compiling_device):
    seed = np.array([3, -1, 2**50])
    model = build(compiling_device, every_kind, ["N", "C"], seed)
    assert "random_normal" in model.explain()
    for x in (noise(7, 101), noise(0, 3)):
        expected = run("reference", every_kind, x, seed)
        for result, wanted in zip(model(x, seed), expected, strict=True):
            assert_same(result, wanted)


def test_an_exported_file_gives_the_same_bits():
    arrays = noise(7, 101), np.array([3, -1], np.int32)
    builder = declare_network(every_kind, *arrays, shapes=[["N", "C"], [2]])
    results = open_session(dml.to_onnx(builder)).run(None, feed(*arrays))
    for result, expected in zip(results, builder.build()(*arrays), strict=True):
        assert_same(result, expected)


def test_the_number_of_threads_changes_no_bit():
    def network(seed):
        return dml.random_normal(builder_for(seed), [100_003], seed)

    assert_same(*(run(dml.Device("cpu", threads=x), network, np.array(1)) for x in (1, 3)))


def test_normal_numbers_follow_the_distribution_and_differ_with_each_part_of_the_seed():
    count = 20_000
    model = build("cpu", lambda s: dml.random_normal(builder_for(s), [count], s, 2, 3), np.r_[0, 0])
    rows = np.array([model(np.array(x)) for x in ([0, 0], [0, 1], [1, 0], [1, 1])])
    assert abs(np.corrcoef([*rows, np.roll(rows[0], 1)]) - np.eye(5)).max() < 4 / count**0.5
    chances = np.array([NormalDist(2, 3).cdf(x) for x in np.sort(rows[0]).tolist()])
    assert abs(chances - np.arange(count) / count).max() < 1.95 / count**0.5  # Kolmogorov, 0.1%


@pytest.mark.parametrize("dtype", [np.dtype("float16"), bfloat16(), np.dtype("float32")], ids=str)
def test_rounding_never_reaches_the_upper_end(dtype):
    builder = dml.GraphBuilder("reference")
    high = 1 + 4 * float(np.nextafter(dtype.type(1), dtype.type(2)) - 1)
    values = np.unique(
        np.float64(dml.random_uniform(builder, [500], 2**64 - 1, 1, high, dtype).eval())
    )
    assert (len(values), values.min()) == (4, 1)
    assert values.max() < high


def test_categories_are_drawn_with_the_softmax_of_their_logits():
    logits = np.float32([[0, 1, -np.inf, -2], [1e9, 1e9, 1e9, 0]])
    drawn = run("cpu", lambda x: dml.random_categorical(x, 5, 20_000), logits)
    shares = np.array([np.bincount(row, minlength=4) for row in drawn]) / 20_000
    weights = np.exp(logits - logits.max(1, keepdims=True))
    np.testing.assert_allclose(shares, weights / weights.sum(1, keepdims=True), atol=0.012)
    assert shares[0, 2] == shares[1, 3] == 0


def test_a_state_and_a_loops_round_draw_afresh():
    builder = dml.GraphBuilder("cpu")
    step = builder.state("step", [], "int64")

    def body(count, _):
        return count + 1, dml.random_uniform(builder, [4], np.stack([step, count]))

    builder.output("y", dml.scan(body, step * 0, length=3)[1])
    builder.update("step", step + 1)
    context = builder.build().create_context()
    first, second = context(), context()
    assert len(np.unique([first, second])) == 24
    context.reset()
    assert_same(context(), first)


def test_bad_arguments_are_refused():
    x = declare([2, 3])
    builder = builder_for(x)
    with refused(dml.ArgumentTypeError, "random_uniform", "the seed must be an integer"):
        dml.random_uniform(builder, [2], 1.5)
    with refused(dml.ShapeError, "the seed is [1, 2]"):
        dml.random_normal(builder, [2], [[1, 2]])
    with refused(dml.ArgumentTypeError, "dtype must be a float"):
        dml.random_normal(builder, [2], 1, dtype="int32")
    with refused(dml.ArgumentError, "must not be less than low"):
        dml.random_uniform(builder, [2], 1, 3, 2)
    with refused(dml.ArgumentError, "high must be finite in float16"):
        dml.random_uniform(builder, [2], 1, 0, 1e5, "float16")
    with refused(dml.ShapeError, "no class to draw"):
        dml.random_categorical(x[:, :0], 1)
