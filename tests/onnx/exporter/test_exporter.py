import numpy as np
import onnx
import pytest

import graphdsl as dml
from graphdsl.graph.size_text import parse_size
from graphdsl.ir.index import Symbol, maximum, minimum
from models import mnist, mobilenet, resnet, squeezenet, style_transfer, super_resolution
from tests.models.networks import random_weights, run_onnx
from tests.onnx.exporter.checks import check_export, declare, feed, open_session
from tests.onnx.support import onnx_runtime
from tests.support import assert_close, noise, onnx_folder


def ramp(x):
    """Halves that differ from their neighbours, at places that a half cannot number."""
    return x[0, 0, 0, 0].astype("float16") * (np.arange(2060.0) % 2)


SYMBOLIC = {
    "reshape": lambda x: (x.reshape(-1, x.shape[3]), x.reshape(x.shape[0], -1)),
    "subscript": lambda x: (x[:, :, 1:-1, ::-2], x[-1, :, x.shape[2] // 2 :]),
    "slice": lambda x: dml.slice(x, [0, 0, 1, 0], [1, 2, x.shape[2] - 1, 3], [1, 1, -2, 1]),
    "size_as_operand": lambda x: (x / (x.shape[2] * x.shape[3]), x + (3 - x.shape[3]) // 2),
    "size_as_index": lambda x: dml.take(ramp(x), x.shape[3] + 2044),
    "remainder": lambda x: x * (x.shape[3] % x.shape[2] + 1),
    "padding": lambda x: dml.padding(x, dml.EDGE, 0, [0] * 4, [0, 0, -x.shape[2] % 4, 0]),
    "split": lambda x: dml.split(x, 3, [x.shape[3] // 2, x.shape[3] - x.shape[3] // 2]),
    "global_pooling": lambda x: dml.average_pooling(x, [], x.shape[2:]),
    "resample": lambda x: dml.resample(x, [*x.shape[:2], x.shape[3], 3], dml.LINEAR),
    "group_normalization": lambda x: dml.group_normalization(x, 2),
    "argmax": lambda x: dml.argmax(x, [2, 3]),
    "attention": lambda x: dml.attention(x, x, x, causal=True),
    "attention_on_a_cache": lambda x: dml.attention(x[:, :, :2], x, x, causal=True),
    "attention_on_few_keys": lambda x: dml.attention(x, x[:, :, 2:], x[:, :, 2:], causal=True),
    "cropping": lambda x: [
        dml.padding(x, mode, 3, [0, 0, -1, 15 - 2 * x.shape[3]], [0, 0, 9 - 2 * x.shape[2], -2])
        for mode in (dml.CONSTANT, dml.EDGE, dml.REFLECTION, dml.PaddingMode.WRAP)
    ],
    "fill": lambda builder, x: dml.fill_value_sequence(builder, x.shape, "int32", x.shape[0]),
    "convolution_padding": lambda x: dml.convolution(
        x, noise(3, 2, 3, 3), strides=[2, 2], end_padding=[1 + x.shape[2] % 2, 0]
    ),
    "transposed_convolution": lambda x: dml.convolution(
        x,
        noise(2, 1, 3, 3),
        direction=dml.ConvolutionDirection.BACKWARD,
        strides=[2, 2],
        output_sizes=[x.shape[0], 1, 3 * x.shape[2], 2 * x.shape[3] + 2],
    ),
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_one_file_serves_every_size(name):
    builder = declare(SYMBOLIC[name], noise(), shapes=[["N", 2, "H", "W"]])
    check_export(builder, feed(noise(1, 2, 5, 8)), feed(noise(3, 2, 4, 7)))


def test_a_symbol_is_solved_from_a_compound_axis():
    n = Symbol("N")
    builder = declare(lambda x: x[:n], noise(), shapes=[[2 * n + 1]])
    check_export(builder, feed(noise(7)), feed(noise(3)))


def test_a_printed_size_is_read_back():
    a, b, c = map(Symbol, ["None", "min", "größe_2"])
    for size in [3 - a, a * b * 2 - c // 3, a // (b * c), minimum(a, 4) % (maximum(b, c) + 1)]:
        assert parse_size(str(size)) is size


@pytest.mark.parametrize(
    ("sample", "sizes", "shapes"),
    [
        (mnist, [], [(1, 1, 28, 28), (3, 1, 28, 28)]),
        (squeezenet, [], [(2, 3, 224, 224)]),
        pytest.param(mobilenet, [], [(2, 3, 224, 224)], marks=pytest.mark.slow),
        pytest.param(resnet, [], [(2, 3, 224, 224)], marks=pytest.mark.slow),
        (style_transfer, ["H", "W"], [(1, 3, 41, 46), (2, 3, 44, 41)]),
        (super_resolution, ["H", "W"], [(1, 1, 9, 7), (2, 1, 4, 12)]),
    ],
)
def test_the_samples_are_exported(sample, sizes, shapes):
    builder = dml.GraphBuilder("reference")
    sample.declare(builder, random_weights, "N", *sizes)
    check_export(builder, *({"input": noise(*shape)} for shape in shapes), tolerance=1e-4)


def test_inputs_weights_and_outputs_keep_their_names():
    builder = dml.GraphBuilder("reference")
    x = builder.input("image", ["N", 3])
    builder.output("scaled", x * builder.weight("gain", np.arange(3.0)))
    graph = dml.to_onnx(builder).graph
    names = [[x.name for x in part] for part in (graph.input, graph.initializer, graph.output)]
    assert names == [["image"], ["gain"], ["scaled"]]
    assert graph.output[0].type.tensor_type.shape.dim[0].dim_param == "N"
    check_export(builder, {"image": noise(2, 3)})


def test_any_value_may_be_an_output_under_any_name():
    builder = dml.GraphBuilder("reference")
    x, w = builder.input("x", [3]), builder.weight("w", noise(3))
    y = dml.add(x, w, name="y")
    for name, value in {"x": x, "copy": x, "w": y, "again": y, "y": w, "y/Add": -y}.items():
        builder.output(name, value)
    check_export(builder, {"x": noise(3, seed=1)})


def test_an_output_cannot_take_the_name_of_another_input():
    builder = dml.GraphBuilder("reference")
    builder.output("x", -builder.input("x", [3]))
    with pytest.raises(dml.ArgumentError, match="'x' cannot name an input and an output"):
        dml.to_onnx(builder)


def test_a_weight_with_no_value_becomes_an_input():
    builder = dml.GraphBuilder("reference")
    builder.output(
        "y", -dml.input_tensor(builder, 0, dml.TensorDesc("int32", dml.OWNED_BY_DML, [1]))
    )
    session = open_session(dml.to_onnx(builder))
    assert session.run(None, {"input_0": np.array([4], np.int32)}) == [-4]


def test_one_error_lists_every_refusal_and_ignores_unused_operators():
    builder = dml.GraphBuilder("reference")
    x = dml.input_tensor(builder, 0, dml.TensorDesc("float32", [2, 3], [1, 2]))
    whole = x.astype("int32")
    dml.bit_count(whole, name="unused")
    builder.output("y", dml.bit_count(dml.bit_count(whole, name="a"), name="b"))
    with pytest.raises(dml.UnsupportedError) as caught:
        dml.to_onnx(builder)
    lines = str(caught.value).splitlines()[1:]
    assert [line.split("'")[1] for line in lines] == ["input_0", "a", "b"]


def test_an_output_of_a_replaced_declaration_is_refused():
    builder = declare(lambda x: -x, noise(3))
    builder.input("x0", [4])
    with pytest.raises(dml.ArgumentError, match="earlier 'x0'"):
        dml.to_onnx(builder)


def test_it_needs_a_builder_with_outputs():
    with pytest.raises(dml.ArgumentError, match=r"builder\.output"):
        dml.to_onnx(dml.GraphBuilder("reference"))
    with pytest.raises(dml.ArgumentTypeError, match="not Model"):
        dml.to_onnx(declare(lambda x: -x, noise(3)).build())


@pytest.mark.parametrize("name", ["mnist.onnx", "superres.onnx"])
def test_an_imported_network_is_exported_again(name):
    batch = noise(2, 1, 28, 28)
    again = dml.to_onnx(dml.from_onnx(onnx_folder() / name, device="reference"))
    assert_close(run_onnx(again, batch), run_onnx(onnx.load(onnx_folder() / name), batch))


def test_an_exported_scale_gives_the_same_size_in_float32():
    builder = dml.GraphBuilder("reference")
    x = builder.input("x", [2, "N"])
    mode = dml.InterpolationMode.LINEAR
    builder.output("y", dml.resample(x, [2, x.shape[1] * 13 // 10], mode, [1, 1.3]))
    exported = onnx_runtime(dml.to_onnx(builder))
    for size in range(1, 200):
        assert exported({"x": noise(2, size)})["y"].shape == (2, size * 13 // 10)
