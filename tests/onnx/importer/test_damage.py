"""A short run of the fuzzer, and the smallest file of each kind that has got past the importer."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphdsl as dml
from tests.onnx.support import parse

MOST = 2**63 - 1


@pytest.mark.skipif(sys.platform != "linux", reason="the caps need Linux")
@pytest.mark.slow
def test_damaged_files_give_a_result_or_the_librarys_error():
    code = (
        "from stress.fuzz_files import composite, fuzz, staged\n"
        "for _, kind, x in fuzz([[composite(), staged()]], range(110)): print(kind, x)"
    )
    root = Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=root)
    outcomes = done.stdout.splitlines()
    assert len(outcomes) == 110, done.stderr
    assert {x.split(maxsplit=2)[2] for x in outcomes} <= {"ran", "refused", "built"}
    assert {f"{x} fields {y}" for x in ("ONNX", "saved") for y in ("ran", "refused")} <= {*outcomes}


@pytest.mark.parametrize("word", [b"Elu", b"alpha", b"batch", b"image", b"result"])
def test_a_name_that_is_not_utf_8(word):
    model = parse(
        "g (float[batch] image) => (float[1] result) { result = Elu<alpha = 2.0>(image) }"
    )
    with pytest.raises(dml.ArgumentError, match="is not text"):
        dml.from_onnx(model.SerializeToString().replace(word, b"\xff" + word[1:]), "reference")


def test_a_comment_need_not_be_utf_8():
    model = parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    model.doc_string = "cafe"
    data = model.SerializeToString().replace(b"cafe", b"caf\xe9")
    assert dml.from_onnx(data, "reference").build()([1]) == -1


@pytest.mark.parametrize(("domain", "version"), [("", -(2**40)), ("local", 2**40)])
def test_a_version_past_32_bits(domain, version):
    model = parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    model.graph.node[0].domain = domain
    model.opset_import.add(domain=domain, version=version)
    with pytest.raises(dml.UnsupportedError, match="Neg 'y'"):
        dml.from_onnx(model, "reference")


@pytest.mark.parametrize(
    ("body", "argument", "message"),
    [
        ("y = Reshape(x, a)", [np.inf], "must be integers"),
        (
            f'y = MaxPool<auto_pad = "SAME_UPPER", kernel_shape = [3], dilations = [{MOST}]>(x)',
            0,
            "passes 64 bits",
        ),
        ("y, i = TopK(x, a)", [1, 1], "must be one number"),
        ("y = MaxUnpool<kernel_shape = [2, 2]>(x, a)", [[[0, 1]]], "each spatial axis"),
        ("y = TensorScatter(x, x, a)", 0, "need one axis"),
        ("s = SplitToSequence(x, a) y = SequenceLength(s)", np.nan, "must be integers"),
        ("s = SequenceConstruct(x) y = SequenceAt(s, a)", np.nan, "must be integers"),
        (
            'y = Loop(a, "") <body = g (int64 i, bool go) => (go, s) { s = SequenceEmpty() }>',
            1,
            "needs a tensor",
        ),
    ],
)
def test_an_argument_of_the_wrong_form(body, argument, message):
    model = parse(f"g (float[1, 1, 2] x) => (float[1] y) {{ {body} }}", 24, a=argument)
    with pytest.raises(dml.UnsupportedError, match=message):
        dml.from_onnx(model, "reference")


def test_a_stored_tensor_of_negative_size():
    model = parse("g (float[1] x) => (float[1] y) { y = Add(x, a) }", a=np.float32([1]))
    model.graph.initializer[0].dims[0] = -1
    with pytest.raises(dml.UnsupportedError, match="must not be negative"):
        dml.from_onnx(model, "reference")
