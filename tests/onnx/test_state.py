"""States to and from ONNX, where each is an input and an output."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import graphdsl as dml
from tests.ops.checks import refused
from tests.runtime.test_state_memory import decoder, rows_written
from tests.support import assert_close, noise

LAYER = """
    <ir_version: 10, opset_import: ["": 21]>
    layer (float16[batch, 4, length] x, float16[batch, 4, past_length] past, float[2] count)
        => (float16[batch, 4, 1] y, float16[batch, 4, total] present, float[2] counted)
        <float[2] count = {10, 20}, float one = {1}, int64[1] last = {-1}> {
        joined = Concat<axis = -1>(past, x)
        present = Identity(joined)
        y = ReduceMax(joined, last)
        counted = Add(count, one)
    }"""
TIES = {"past": "present", "count": "counted"}


def test_a_past_that_is_tied_to_its_present_is_appended_to_in_place(compiling_device):
    model = dml.from_onnx(onnx.parser.parse_model(LAYER), compiling_device, state=TIES).build()
    assert (list(model.inputs), list(model.outputs)) == (["x"], ["y"])
    assert rows_written(model) == [{"batch", "length"}]
    context, x = model.create_context(), noise(3, 4, 9, dtype="float16")
    for start, stop in [(0, 5), (5, 6), (6, 9)]:
        assert np.array_equal(context(x[..., start:stop]), x[..., :stop].max(-1, keepdims=True))
    assert np.array_equal(context.state["past"], x)
    assert context.state["past"].dtype == np.float16
    assert context.state["count"].tolist() == [13, 23]


@pytest.mark.parametrize("shapes", [None, {"x": [3, "T"]}])
def test_a_batch_axis_without_a_name_takes_the_size_of_the_input(shapes):
    source = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        chain (float[?, ?] x, float[?, ?] a, float[?, ?] b)
            => (float[?, ?] y, float[?, ?] c, float[?, ?] d) {
            c = Concat<axis = 1>(a, x)
            d = Concat<axis = 1>(b, c)
            y = Neg(d)
        }""")
    builder = dml.from_onnx(source, "reference", shapes=shapes, state={"a": "c", "b": "d"})
    context, x = builder.build().create_context(), noise(3, 2)
    assert dml.check(builder, x).ok
    assert np.array_equal(context(x), -x)
    assert np.array_equal(context(x), -np.tile(x, 3))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"state": {"pest": "present"}}, "the model's inputs are"),
        ({"state": {"past": "joined"}}, "the model's outputs are"),
        ({"state": TIES, "values": {"count": [0, 0]}}, "both state and values"),
        ({"state": TIES, "shapes": {"past": [1, 4, 2], "x": [1, 4, 1]}}, "shapes="),
    ],
)
def test_a_wrong_tie_is_refused(options, words):
    with refused(dml.ArgumentError, words):
        dml.from_onnx(onnx.parser.parse_model(LAYER), "reference", **options)


def test_an_exported_state_is_an_input_and_an_output_that_can_be_tied_again():
    builder = decoder("reference")
    exported, context = dml.to_onnx(builder), builder.build().create_context()
    ties = {name: f"{name}.next" for name in context.state}
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    again = dml.from_onnx(exported, "cpu", state=ties).build()
    assert rows_written(again) == [{"T"}] * 2
    state, imported = dict(context.state), again.create_context()
    for length in (3, 1, 2):
        x = noise(1, 2, length, 8)
        y, *updates = session.run(["y", *ties.values()], {"x": x, **state})
        state = dict(zip(ties, updates, strict=True))
        assert_close(context(x), y)
        assert_close(imported(x), y)
        for name, array in state.items():
            assert_close(context.state[name], array)
