"""Engines draw different numbers, so random nodes are checked by their statistics."""

import numpy as np
import pytest

import graphdsl as dml
from tests.onnx.support import parse

COUNT = 4000
ZEROS = np.zeros(COUNT, np.float32)


def built(body, outputs="float y", device="reference"):
    return dml.from_onnx(parse(f"g (float[N] x) => ({outputs}) {{ {body} }}"), device).build()


def assert_independent(*rows):
    assert abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 4 / COUNT**0.5


@pytest.mark.parametrize(
    ("node", "dtype", "mean", "deviation"),
    [
        (f"RandomUniform <shape = [{COUNT}], low = -1.0, high = 5.0> ()", "float32", 2, 3**0.5),
        ("RandomUniformLike <dtype = 10> (x)", "float16", 0.5, 12**-0.5),
        (f"RandomNormal <shape = [{COUNT}], dtype = 11, seed = 0.5> ()", "float64", 0, 1),
        ("RandomNormalLike <mean = 3.0, scale = 0.5> (x)", "float32", 3, 0.5),
        ("Bernoulli (x)", "float32", 0.2, 0.4),
        ("Bernoulli <dtype = 9> (x)", "bool", 0.2, 0.4),
    ],
)
def test_a_node_has_its_type_mean_and_deviation(node, dtype, mean, deviation):
    y = built(f"y = {node}")(ZEROS + 0.2)
    assert (y.dtype, y.shape) == (dtype, (COUNT,))
    assert abs(y.mean(dtype=float) - mean) < 4 * deviation / COUNT**0.5
    assert abs(y.std(dtype=float) / deviation - 1) < 0.05


def test_multinomial_takes_logarithms_of_chances():
    text = f"g (float[N, 2] x) => (int32 y) {{ y = Multinomial <sample_size = {COUNT}> (x) }}"
    y = dml.from_onnx(parse(text), "reference").build()(np.log([[1, 3], [9, 1]]))
    assert (y.dtype, y.shape) == ("int32", (2, COUNT))
    np.testing.assert_allclose(y.mean(1), [0.75, 0.1], atol=0.025)


def test_dropout_in_training_scales_what_it_keeps():
    body = """ratio = Constant <value = float {0.75}> ()
        on = Constant <value = bool {1}> ()
        y, mask = Dropout(x, ratio, on)"""
    y, mask = built(body, "float y, bool mask")(ZEROS + 2)
    np.testing.assert_array_equal(y, np.float32(8) * mask, strict=True)
    assert abs(mask.mean() - 0.25) < 0.025


def test_nodes_are_independent_unless_they_share_a_seed_and_repeat_until_it_is_bound():
    seeds = {"a": "", "b": "", "c": "<seed = 1.0>", "d": "<seed = 1.5>", "e": "<seed = 1.0>"}
    body = " ".join(f"{name} = RandomUniformLike {seed} (x)" for name, seed in seeds.items())
    model = built(body, ", ".join(f"float {name}" for name in seeds), "cpu")
    first = model(ZEROS)
    np.testing.assert_array_equal(first[2], first[4])
    np.testing.assert_array_equal(model(ZEROS), first)
    model.bind({"random_seed": 1})
    assert_independent(*first[:4], *model(ZEROS)[:4])


@pytest.mark.parametrize("seed", ["", "<seed = 2.0>"])
@pytest.mark.parametrize("is_unrolled", [True, False])
def test_the_rounds_of_a_loop_are_independent(seed, is_unrolled):
    rounds = "Constant <value = int64 {3}> ()" if is_unrolled else "Cast <to = 7> (largest)"
    body = f"""largest = ReduceMax <keepdims = 0> (x)
        rounds = {rounds}
        y = Loop (rounds, "") <body = b (int64 i, bool c) => (bool d, float row) {{
            d = Identity(c)
            row = RandomNormalLike {seed} (x)
        }}>"""
    assert_independent(*built(body)(ZEROS + 3))


def test_included_models_and_the_rounds_of_a_scan_round_them_are_independent():
    source = parse("g (float[N] x) => (float y) { y = RandomUniformLike(x) }")
    builder = dml.GraphBuilder("reference")
    x = builder.input("x", ["T", COUNT])

    def noise_like(row):
        return dml.include_onnx(source, {"x": row})["y"]

    _, rows = dml.scan(lambda _, row: (None, noise_like(row)), None, x)
    rows, *others = builder.build(outputs=[rows, noise_like(x[0]), noise_like(x[0])])([ZEROS] * 3)
    assert_independent(*rows, *others)
