import subprocess
import sys

import numpy as np
import pytest

import graphdsl as dml
import graphdsl.functional as F
from tests.ops.checks import declare, refused
from tests.support import build

W, C = np.ones((4, 4, 3, 3)), np.ones(4)


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda x: F.relu(x, inplace=True), "drop inplace=True"),
        (lambda x: F.relu(C), "must be an Expression"),
        (lambda x: F.relu(x, name="y"), "'name'"),
        (lambda x: F.dropout(x, 0.1), "training=False"),
        (lambda x: F.rrelu(x, training=True), "training=False"),
        (lambda x: F.gelu(x, approximate=True), "'none', 'tanh'"),
        (lambda x: F.glu(x, 0), "must be even"),
        (lambda x: F.conv1d(x, W), "must have 3 axes"),
        (lambda x: F.conv2d(x, W, np.ones(1)), "the bias [1] must be [4]"),
        (lambda x: F.conv2d(x, W, stride=2, padding="same"), "stride of 1"),
        (lambda x: F.conv2d(x, W, padding=(1, 1, 1, 1)), "or have 2"),
        (lambda x: F.conv2d(x, W[:, :3]), "expects 3 input channels"),
        (lambda x: F.conv_transpose2d(x, W, output_padding=1), "less than the stride"),
        (lambda x: F.max_pool2d(x, 3, padding=2), "at most half"),
        (lambda x: F.max_pool2d(x, 3, padding="same"), "a size or a list"),
        (lambda x: F.max_pool1d(x, 2), "2 or 3 axes"),
        (lambda x: F.adaptive_avg_pool2d(x, 0), "empty"),
        (lambda x: F.unfold(x, 7), "does not fit"),
        (lambda x: F.batch_norm(x, C, C, training=True), "cannot be updated"),
        (lambda x: F.batch_norm(x, None, None), "needs running_mean"),
        (lambda x: F.instance_norm(x, C, C), "use_input_stats=False"),
        (lambda x: F.layer_norm(x, [4]), "must end with"),
        (lambda x: F.linear(x, np.ones((6, 4))), "takes 4 features"),
        (lambda x: F.pad(x, [1, 1, 1]), "a pair"),
        (lambda x: F.pad(x, [1, 1], "reflect", 2), "takes no value"),
        (lambda x: F.interpolate(x), "either size or scale_factor"),
        (lambda x: F.interpolate(x, 3, mode="linear"), "must have 3 axes"),
        (lambda x: F.interpolate(x, 3, align_corners=True), "does not apply"),
        (lambda x: F.interpolate(x, 3, None, "bicubic", True, antialias=True), "not supported"),
        (lambda x: F.embedding(x, W[0, 0]), "must be integers"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), "dropout_p=0"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, x, is_causal=True), "not both"),
        (lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, :2]), "enable_gqa"),
    ],
)
def test_an_error_names_the_function_the_line_and_the_cause(call, phrase):
    with refused(dml.GraphDSLError, "functional.", "(test_refusals.py:", phrase):
        call(declare([1, 4, 6, 6]))


@pytest.mark.parametrize("dtype", ["int8", "int64"])
@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_outside_the_table_raises_even_if_it_is_negative(index, dtype):
    for network in (lambda x: F.embedding(x, np.ones((4, 2))), lambda x: F.one_hot(x, 4)):
        indices = np.array([0, index], dtype)
        with pytest.raises(dml.IndexRangeError):
            build("cpu", network, indices)(indices)


def test_a_size_that_pytorch_would_round_otherwise_is_refused_only_where_it_is_needed():
    builder = dml.GraphBuilder("reference")
    x = builder.input("x", [1, 1, "W"])
    model = builder.build(outputs=[F.interpolate(x, scale_factor=0.7)])
    assert [model(np.ones((1, 1, size))).size for size in (80, 91)] == [56, 63]
    with refused(dml.ShapeError, "functional.interpolate", "give interpolate a size"):
        model(np.ones((1, 1, 90)))
    assert builder.build(outputs=[-x])(np.ones((1, 1, 90))).size == 90
    assert F.interpolate(declare([1, 1, 90]), scale_factor=0.7).shape == (1, 1, 62)


def test_pytorch_is_not_imported():
    program = "import sys, graphdsl; graphdsl.functional.relu; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
