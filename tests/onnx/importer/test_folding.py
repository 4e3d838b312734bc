"""Shape arithmetic becomes symbolic sizes, so each model here is built once for several."""

import numpy as np
import pytest

from tests.onnx.support import assert_matches, parse
from tests.support import noise

NUMBERS = {
    name: np.int64([value])
    for name, value in {"zero": 0, "one": 1, "two": 2, "three": 3, "rest": -1, "ten": 10}.items()
}


def test_a_chain_from_shape_to_reshape(device):
    text = """g (float[50, N, 12, 64] x) => (float[] y) {
        shape = Shape(x)
        batch = Gather(shape, one)
        heads = Gather(shape, two)
        merged = Mul(batch, heads)
        first = Slice(shape, zero, one)
        target = Concat<axis = 0>(first, merged, rest)
        y = Reshape(x, target)
    }"""
    feeds = [{"x": noise(50, n, 12, 64)} for n in (1, 3)]
    builder = assert_matches(parse(text, **NUMBERS), device, *feeds)
    assert builder.outputs["y"].shape == (50, 12 * builder.inputs["x"].shape[1], 64)


@pytest.mark.parametrize(
    "steps",
    [
        "size = Div(n, two)",
        "t = Sub(n, ten) u = Div(t, three) size = Abs(u)",
        "size = Mod(n, three)",
        "t = Sub(n, ten) size = Mod(t, three)",
        "t = Sub(n, ten) u = Mod<fmod = 1>(t, three) size = Add(u, two)",
        "t = Min(n, ten) size = Max(t, three)",
        "size = ReduceProd(shape)",
        "size = ReduceSum(shape)",
        "size = ReduceMax(shape)",
        "t = Size(x) size = Unsqueeze(t, zero)",
        "t = Cast<to = 6>(n) size = Cast<to = 7>(t)",
        "t = Equal(n, rest) size = Where(t, one, n)",
        "t = Less(n, zero) u = Not(t) size = Where(u, n, one)",
        "t = Equal(n, three) size = Where(t, ten, n)",
        "t = Greater(n, two) u = Less(n, ten) v = Xor(t, u) size = Cast<to = 7>(v)",
        "a, size = Split<num_outputs = 2>(shape)",
        "t = Cast<to = 1>(n) u = Mul(t, ratio) v = Floor(u) size = Cast<to = 7>(v)",
        "t = Cast<to = 1>(n) u = Div(t, ratio) v = Ceil(u) size = Cast<to = 7>(v)",
        "t = Cast<to = 1>(n) u = Add(t, ratio) size = Cast<to = 7>(u)",
    ],
)
def test_arithmetic_on_sizes(steps):
    text = f"""g (float[N, M] x) => (float[] y) {{
        shape = Shape(x)
        n = Shape<end = 1>(x)
        {steps}
        y = ConstantOfShape(size)
    }}"""
    feeds = [{"x": noise(n, 4)} for n in range(1, 15)]
    assert_matches(parse(text, ratio=np.float32(1.5), **NUMBERS), "reference", *feeds)


def test_sizes_are_also_data(device):
    text = """g (float[N, 3] x) => (int64[2] shape, float[N] y) {
        shape = Shape(x)
        n = Gather(shape, first)
        steps = Range(first, n, step)
        a = Cast<to = 1>(steps)
        b = Cast<to = 1>(n)
        root = Sqrt(b)
        y = Div(a, root)
    }"""
    model = parse(text, first=np.int64(0), step=np.int64(2))
    assert_matches(model, device, {"x": noise(1, 3)}, {"x": noise(7, 3)})


@pytest.mark.parametrize(
    ("ends", "delta"), [("half, n", 1), ("m, n", 2), ("half, n", 0.75), ("n, m", -1.5)]
)
def test_a_range_of_floats_between_sizes(ends, delta):
    text = f"""g (float[N, M] x) => (float[] y) {{
        shape = Shape(x)
        sizes = Cast<to = 1>(shape)
        n = Gather(sizes, first)
        m = Gather(sizes, second)
        y = Range({ends}, delta)
    }}"""
    model = parse(text, first=0, second=1, half=np.float32(0.5), delta=np.float32(delta))
    assert_matches(model, "reference", *({"x": noise(n, 3)} for n in range(11)))


def test_any_operator_is_folded_on_known_values():
    text = """g (float[24] x) => (float[] y) {
        sums = CumSum(counts, first)
        largest, places = TopK(sums, two)
        y = Reshape(x, largest)
    }"""
    model = parse(text, counts=np.int64([1, 3, 2]), first=np.int64(0), **NUMBERS)
    assert assert_matches(model, "reference", {"x": noise(24)}).outputs["y"].shape == (6, 4)


def test_a_float_initializer_that_decides_a_shape_is_not_a_weight():
    text = """g (float[6] x) => (float[] y) {
        target = Cast<to = 7>(sizes)
        scaled = Mul(x, gain)
        y = Reshape(scaled, target)
    }"""
    model = parse(text, sizes=np.float32([2, 3]), gain=np.float32(2))
    assert list(assert_matches(model, "reference", {"x": noise(6)}).weights) == ["gain"]


@pytest.mark.parametrize(
    "steps",
    [
        "t = Cast<to = 1>(n) u = Sqrt(t) size = Cast<to = 7>(u)",
        "t = Cast<to = 1>(n) u = Mul(t, inexact) size = Cast<to = 7>(u)",
        "t = Expand(two, n) size = ReduceSum(t)",
    ],
)
def test_a_formula_that_is_not_index_arithmetic_keeps_the_files_rounding(device, steps):
    text = f"g (float[N] x) => (float[] y) {{ n = Shape(x) {steps} y = ConstantOfShape(size) }}"
    model = parse(text, inexact=np.float32(0.7), **NUMBERS)
    feeds = [{"x": noise(n)} for n in (0, 10, 13, 30, 90, 170, 2049)]
    builder = assert_matches(model, device, *feeds)
    assert ("inexact" in builder.weights) == ("inexact" not in steps)
