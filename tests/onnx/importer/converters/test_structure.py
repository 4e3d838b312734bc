"""What the node tests leave out: older versions, symbolic sizes and edges."""

import itertools

import numpy as np
import pytest

import graphdsl as dml
from tests.onnx.support import assert_matches, parse
from tests.support import assert_close, noise


@pytest.mark.parametrize("step", [1, 2, -1, -3])
@pytest.mark.parametrize("length", ["N", 5])
def test_a_slice_is_clamped_as_in_python(step, length):
    bounds = [-(2**63), -7, -2, 0, 3, 7, 2**63 - 1]
    text = f"g (float[{length}] x) => (float[] y) {{ y = Slice(x, start, end, axis, step) }}"
    for start, end in itertools.product(bounds, bounds):
        numbers = {"start": [start], "end": [end], "axis": [0], "step": [step]}
        model = dml.from_onnx(parse(text, **numbers), "reference").build()
        for x in map(noise, (0, 1, 5, 9) if length == "N" else (5,)):
            # Going backwards from before the start, ONNX takes the first element and Python none.
            first = max(start, -len(x)) if step < 0 else start
            assert model(x).tolist() == x[first:end:step].tolist()


def test_a_flip_keeps_its_symbolic_size():
    text = "g (float[N] x) => (float[] y) { y = Slice(x, back, end, axis, back) }"
    builder = dml.from_onnx(parse(text, back=[-1], end=[-(2**63)], axis=[0]), "reference")
    assert builder.outputs["y"].shape == builder.inputs["x"].shape


def test_a_slice_with_bounds_computed_from_sizes(device):
    text = """g (float[N] x, float[M] other) => (float[] head, float[] tail) {
        count = Shape(other)
        back = Neg(count)
        head = Slice(x, zero, count)
        tail = Slice(x, back, end)
    }"""
    feeds = [{"x": noise(5), "other": noise(m)} for m in (0, 2, 8)]
    assert_matches(parse(text, zero=[0], end=[2**63 - 1]), device, *feeds)


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (7, "y = Slice<starts = [1], ends = [-1], axes = [2]>(x)"),
        (7, "y = Squeeze<axes = [1]>(x)"),
        (7, "y = Dropout<ratio = 0.3>(x)"),
        (7, "t = Constant<value = int64[2] {0, -1}>() y = Reshape(x, t)"),
        (7, "t, y = Split<axis = 2, split = [1, 5]>(x)"),
        (11, "y = Unsqueeze<axes = [-1, 0]>(x)"),
        (11, "y = Flatten<axis = -1>(x)"),
        (13, "t, u, y = Split<axis = -1>(x)"),
        (13, "t = Constant<value_ints = [2, 1, 3, 1]>() y = Expand(x, t)"),
        (18, "t, y = Split<num_outputs = 2>(x)"),
    ],
)
def test_each_version_by_its_own_rules(opset, nodes):
    model = parse(f"g (float[N, 1, 6] x) => (float[] y) {{ {nodes} }}", opset)
    assert_matches(model, "reference", {"x": noise(2, 1, 6)}, {"x": noise(5, 1, 6)})


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Flatten<axis = 4>(x)", "no axis 4"),
        ("t = Constant<value_ints = [2]>() y = Squeeze(x, t)", "cannot be reshaped"),
        ("t = Constant<value_ints = [0, 0, 0, 0]>() y = Reshape(x, t)", "copies an axis"),
        ("t = Constant<value_ints = [5]>() y = Expand(x, t)", "does not broadcast"),
        ("t, u, v, y = Split<axis = 2>(x)", "Split 't'"),
    ],
)
def test_shapes_that_do_not_fit(nodes, message):
    with pytest.raises(dml.GraphDSLError, match=message):
        model = parse(f"g (float[N, 1, 6] x) => (float[] y) {{ {nodes} }}", 13)
        dml.from_onnx(model, "reference").build()(noise(2, 1, 6))


def test_a_transposed_convolution_with_same_upper_is_cropped_at_the_end(device):
    text = """g (float[1, 1, 3, 3] x) => (float[] y) {
        y = ConvTranspose<strides = [2, 2], auto_pad = "SAME_UPPER">(x, w)
    }"""
    x, w, full = noise(1, 1, 3, 3), noise(1, 1, 3, 3, seed=1), np.zeros((1, 1, 7, 7))
    for row, column in np.ndindex(3, 3):
        full[..., 2 * row : 2 * row + 3, 2 * column : 2 * column + 3] += x[0, 0, row, column] * w
    assert_close(dml.from_onnx(parse(text, w=w), device).build()(x), full[..., :6, :6])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_computed_from_sizes_may_change_sign(mode):
    model = parse(
        f"""fit (float[T] x, float[S] skip) => (float[?] eight, float[?] matched) {{
            length = Shape(x)
            wanted = Shape(skip)
            short = Sub(most, length)
            gap = Sub(wanted, length)
            at_end = Concat<axis = 0>(zero, short)
            at_start = Concat<axis = 0>(gap, zero)
            eight = Pad<mode = "{mode}">(x, at_end)
            matched = Pad<mode = "{mode}">(x, at_start)
        }}""",
        opset=19,
        most=[8],
        zero=[0],
    )
    feeds = [{"x": noise(t), "skip": noise(s)} for t, s in [(5, 7), (8, 8), (13, 6)]]
    assert_matches(model, "cpu", *feeds)
