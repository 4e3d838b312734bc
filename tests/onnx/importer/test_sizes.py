"""Sizes that the data decides. Each model is built once, and matches ONNX Runtime on several."""

import itertools

import numpy as np
import pytest

import graphdsl as dml
from tests.onnx.support import assert_matches, onnx_runtime, parse
from tests.support import noise

END = 2**63 - 1
STORED = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "back": [-2],
    "first": 0,
    "second": 1,
    "third": 2,
    "values": np.float32([0, 5]),
    "places": [1, -1],
}
BOUNDS = list(itertools.product([-END, -7, -2, 0, 3, END], repeat=2))
ITEMS = "a = Gather(s, first) b = Gather(s, second) "


def model_of(nodes, length):
    return parse(f"g (float[N, 6] x, int64[{length}] s) => (float[] y) {{ {nodes} }}", **STORED)


@pytest.mark.slow_on("cuda-sim")
@pytest.mark.parametrize(
    ("nodes", "cases"),
    [
        ("y = Reshape(x, s)", [(3, 8), (0, -1), (-1, 12), (24, 1), (0, 0)]),
        ("y = Reshape<allowzero = 1>(x, s)", [(3, 8), (2, -1)]),
        ("y = Expand(x, s)", [(2, 1, 1), (0, 4, 6), (1, 1, 6)]),
        ("r = ReduceMax(x, one) y = Expand(r, s)", [(1, 3), (4, 0)]),
        ("a, b = Split<num_outputs = 2>(s) y = Slice(x, a, b, one)", BOUNDS),
        ("a, b = Split<num_outputs = 2>(s) y = Slice(x, a, b, zero, two)", BOUNDS),
        (
            "a, b = Split<num_outputs = 2>(s) y = Slice(x, a, b, zero, back)",
            [pair for pair in BOUNDS if pair[1] != END],  # ONNX Runtime reads that end as -END.
        ),
        ("y = Pad(x, s)", [(1, 0, 2, 3), (-1, 2, 1, -5), (0, -3, 0, -3)]),
        ('y = Pad<mode = "reflect">(x, s)', [(1, 0, 2, 3), (0, 0, 0, 0)]),
        ("y = Tile(x, s)", [(1, 2), (3, 0)]),
        ("y = ConstantOfShape(s)", [(2, 3), (0, 1)]),
        ("y, i = TopK(x, s)", [(1,), (6,), (3,)]),
        ("y = OneHot(places, s, values)", [(2,), (5,)]),
        ("r, y = Split<axis = 1>(x, s)", [(2, 4), (6, 0)]),
        ("y = Resize(x, , , s)", [(4, 6), (8, 3)]),
        ("a = Gather(s, first) y = Trilu(x, a)", [(-2,), (0,), (3,), (2**40,)]),
        (
            ITEMS + "c = Gather(s, third) r = Range(a, b, c) y = Cast<to = 1>(r)",
            [(0, 5, 2), (4, -3, -3), (2, 1, 1)],
        ),
        (
            "f = Cast<to = 1>(s) " + ITEMS.replace("(s", "(f") + "c = Sqrt(b) y = Range(a, b, c)",
            [(0, 5), (-9, 4), (7, 2)],
        ),
    ],
)
def test_an_input_gives_the_sizes(device, nodes, cases):
    feeds = [{"x": noise(4, 6), "s": np.int64(case)} for case in cases]
    assert_matches(model_of(nodes, len(cases[0])), device, *feeds)


def test_known_elements_stay_known_and_a_value_has_one_symbol():
    nodes = """shape = Shape(x) target = Concat<axis = 0>(shape, s, two)
        filled = ConstantOfShape(target)
        n = Gather(s, first) steps = Range(first, n, second) column = Unsqueeze(steps, one)
        floats = Cast<to = 1>(column) y = Add(filled, floats)"""
    builder = assert_matches(model_of(nodes, 1), "cpu", {"x": noise(2, 6), "s": np.int64([3])})
    assert [str(size) for size in builder.outputs["y"].shape] == ["N", "6", "u0", "2"]
    assert [x.sizes for x in builder.operators if x.sizes] == [("u0",)]


def test_weights_that_data_passes_through_stay_weights():
    text = """g (float[2] x) => (float[] y) {
        scaled = Mul(x, gain) size = Cast<to = 7>(scaled) y = ConstantOfShape(size)
    }"""
    model = dml.from_onnx(parse(text, gain=np.float32(2)), "reference").build()
    model.bind({"gain": np.float32(3)})
    assert model(np.float32([1, 2])).shape == (3, 6)


@pytest.mark.parametrize(
    ("nodes", "case", "message"),
    [
        ("y = ConstantOfShape(s)", (2, -1), "must be from 0"),
        ("y = ConstantOfShape(s)", (2**30, 2**30), "passes the limit"),
        ("y = Reshape(x, s)", (5, -1), "cannot be reshaped"),
        ("y = Reshape(x, s)", (-1, -1), "must be from 0"),
        ("y = Expand(x, s)", (4, 3), "does not broadcast"),
        ("y, i = TopK(x, s)", (7,), "top_k"),
        ("t = ConstantOfShape(s) y = Add(x, t)", (1, 6), "do not broadcast"),
    ],
)
def test_sizes_that_do_not_fit_raise(nodes, case, message):
    model = dml.from_onnx(model_of(nodes, len(case)), "cpu").build()
    with pytest.raises(dml.ShapeError, match=message):
        model(noise(4, 6), np.int64(case))


def test_a_resize_to_a_rounded_fraction_of_a_symbolic_width(device):
    text = """g (float[1, 2, W] x) => (float[] y) {
        width = Shape<start = 2>(x) real = Cast<to = 1>(width) scaled = Mul(real, ratio)
        whole = Floor(scaled) last = Cast<to = 7>(whole) front = Shape<end = 2>(x)
        sizes = Concat<axis = 0>(front, last) y = Resize<mode = "linear">(x, , , sizes)
    }"""
    feeds = [{"x": noise(1, 2, width)} for width in (10, 13, 30)]
    builder = assert_matches(parse(text, ratio=np.float32(0.7)), device, *feeds)
    assert builder.outputs["y"].shape[:2] == (1, 2)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    "form", [None, "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners"]
)
def test_a_resize_takes_scales_from_data(mode, form):
    call = f', coordinate_transformation_mode = "{form}">(x, , ' if form else ">(x, "
    text = f"""g (float[1, 2, H, 7] x, float[2] s) => (float[] y) {{
        scales = Concat<axis = 0>(ones, s) y = Resize<mode = "{mode}"{call}scales)
    }}"""
    model = parse(text, 19 if form else 10, ones=np.float32([1, 1]))
    feeds = [{"x": noise(1, 2, 5, 7), "s": np.float32(s)} for s in [(2, 1.7), (0.3, 0.61)]]
    assert_matches(model, "reference", *feeds)


def test_squeeze_with_no_axes_takes_a_symbolic_size_not_to_be_one():
    model = parse("g (float[1, 1, T, 4] x) => (float[] y) { y = Squeeze(x) }")
    assert_matches(model, "reference", {"x": noise(1, 1, 3, 4)}, {"x": noise(1, 1, 0, 4)})
    with pytest.raises(dml.ShapeError, match=r"need another number of axes, when T = 1"):
        dml.from_onnx(model, "reference").build()(noise(1, 1, 1, 4))


def test_a_range_of_floats_is_counted_in_double_precision():
    model = parse("g (float a, float b, float c) => (float[] y) { y = Range(a, b, c) }")
    cases = np.float32([[0.1, 5, 0.1], [0, 1.2, 0.3], [-1, 0.4, 0.2]])
    feeds = [dict(zip("abc", map(np.array, case), strict=True)) for case in cases]
    assert_matches(model, "reference", *feeds)


def test_a_target_from_data_may_take_in_the_whole_batch():
    model = model_of("t = Concat<axis = 0>(one, s) y = Reshape(x, t)", 1)
    assert_matches(model, "reference", *({"x": noise(4, 6), "s": np.int64([k])} for k in (24, -1)))


def test_an_exported_reshape_from_data_does_not_divide_by_zero():
    exported = dml.to_onnx(dml.from_onnx(model_of("y = Reshape(x, s)", 2), "reference"))
    assert onnx_runtime(exported)({"x": noise(0, 6), "s": np.int64([0, 0])})["y"].shape == (0, 6)


@pytest.mark.parametrize("width", [100, "W"])
def test_a_resize_multiplies_its_size_and_scale_in_float32(device, width):
    text = f'g (float[2, {width}] x) => (float[] y) {{ y = Resize<mode = "linear">(x, , scales) }}'
    feeds = [{"x": noise(2, size)} for size in ([100, 30] if width == "W" else [100])]
    assert_matches(parse(text, scales=np.float32([1, 1.05])), device, *feeds, tolerance=1e-4)


def test_squeeze_takes_empty_axes_for_none():
    model = parse("g (float[1, 3] x) => (float[] y) { y = Squeeze(x, axes) }", axes=np.int64([]))
    assert_matches(model, "reference", {"x": noise(1, 3)})
