"""`dml.quantize`. Expected values come from NumPy, on weights that are rebuilt from the codes."""

import io
import pickle
import sys

import numpy as np
import pytest
import safetensors.numpy

import graphdsl as dml
import graphdsl.functional as F
from graphdsl.compiler.passes.dequantization import multiply_as_integers
from graphdsl.compiler.passes.simplify import fold_constants
from graphdsl.ir.primitives import Contract
from tests.onnx.support import onnx_runtime
from tests.support import assert_close, graph_of, noise, relative_error

W, V, BIAS = noise(96, 192) / 10, noise(10, 192) / 14, noise(192)
X = noise(5, 96)


def quantize(builder, *arguments, **options):
    return dml.quantize(builder, *arguments, progress=False, **options)


def perceptron(device="cpu", dtype="float32"):
    builder = dml.GraphBuilder(device)
    x = builder.input("x", ["N", 96], dtype)
    with builder.scope("hidden"):
        x = F.relu(x @ builder.weight("w", W, dtype) + builder.weight("b", BIAS, dtype))
    builder.output("y", F.linear(x, builder.weight("head.w", V, dtype)))
    return builder


def exact(x, w=W, v=V):
    return np.maximum(x.astype(np.float64) @ w + BIAS, 0) @ v.T


def decoded(builder, name, depth_axis, block=32):
    """The floats that a quantised matrix stands for, by the documented format."""
    codes, scales = (builder.weights[f"{name}.{x}"].eval() for x in ("codes", "scales"))
    if codes.dtype == np.int8:
        return codes * np.expand_dims(scales.astype(np.float64), depth_axis)
    pairs, steps = (np.moveaxis(x, depth_axis, -1) for x in (codes, scales.astype(np.float64)))
    numbers = np.stack([pairs % 16, pairs // 16], -1).reshape(len(pairs), -1) - 8.0
    spread = np.repeat(steps, block, -1)[:, : numbers.shape[1]]
    return np.moveaxis(numbers * spread, -1, depth_axis)


def single(network, weight, shape, *arguments, **options):
    """Quantise `network(x, w)`, and return the copy and the error of its result."""
    builder = dml.GraphBuilder("cpu")
    builder.output("y", network(builder.input("x", shape), builder.weight("w", weight)))
    copy = quantize(builder, *arguments, **options)
    assert "w" not in copy.weights
    x = noise(*shape)
    return copy, relative_error(copy.build()(x), builder.build()(x))


@pytest.mark.parametrize(("bits", "most"), [(8, 0.008), (4, 0.1)])
def test_weights_are_rounded_and_the_rest_is_computed_in_floats(device, bits, most):
    copy = quantize(perceptron(device), bits)
    w, v = decoded(copy, "hidden.w", 0), decoded(copy, "head.w", 1)
    model = copy.build()
    for rows in (1, 5):
        assert_close(model(X[:rows]), exact(X[:rows], w, v))
    errors = {"hidden.w": relative_error(w, W), "head.w": relative_error(v, V)}
    assert copy.report.weight_errors == pytest.approx(errors, rel=1e-3)
    assert max(errors.values()) < most
    assert copy.report.bytes_before == W.nbytes + V.nbytes
    assert bits / 32 < copy.report.bytes_after / copy.report.bytes_before < (bits + 0.6) / 32


def test_the_original_is_untouched_and_names_and_scopes_are_kept():
    builder = perceptron()
    before = builder.operators
    copy = quantize(builder, 8, X)
    assert builder.operators == before and list(builder.outputs) == ["y"]
    assert_close(builder.build()(X), exact(X))
    assert {(x.name, x.scope) for x in before} < {(x.name, x.scope) for x in copy.operators}
    assert {x.scope for x in copy.operators if x.name.startswith("hidden.")} == {("hidden",)}
    assert {x.location for x in copy.operators} == {x.location for x in before}
    model = copy.build()
    model.bind({"hidden.b": np.full(192, -1e3)})
    assert not model(X).any()


def test_activations_are_rounded_over_their_calibrated_ranges(device):
    samples = [noise(rows, 96) for rows in (3, 5, 40)]
    copy = quantize(perceptron(device), 8, iter(samples))
    seen = np.concatenate(samples)

    def rounded(x, like):
        low, high = min(like.min(), 0), like.max()
        zero = round(-low / (step := (high - low) / 255))
        return ((np.rint(x / step) + zero).clip(0, 255) - zero) * step

    hidden = np.maximum(rounded(2 * X, seen) @ decoded(copy, "hidden.w", 0) + BIAS, 0)
    expected = rounded(hidden, np.maximum(seen @ W + BIAS, 0)) @ decoded(copy, "head.w", 1).T
    model = copy.build()
    assert_close(model(2 * X), expected, 1e-3)
    error = relative_error(model(seen), exact(seen))
    assert copy.report.output_errors == pytest.approx({"y": error}, rel=1e-2) and error < 0.02
    assert copy.report.activations == 2


def test_calibrated_convolutions_are_summed_as_integers():
    builder = dml.GraphBuilder("cpu")
    x = builder.input("x", ["N", 8, "H", 9])
    for name, shape, groups in (
        ("a", (16, 8, 3, 3), 1),
        ("b", (16, 1, 3, 3), 16),
        ("c", (4, 16, 1, 1), 1),
    ):
        x = F.relu(F.conv2d(x, builder.weight(name, noise(*shape)), padding=1, groups=groups))
    builder.output("y", x)
    copy = quantize(builder, 8, {"x": noise(2, 8, 7, 9)})
    assert copy.report.activations == 2 and copy.report.output_errors["y"] < 0.03
    primitives = multiply_as_integers(fold_constants(graph_of(copy))).primitives
    sums = [x.output.dtype for x in primitives if isinstance(x, Contract)]
    assert sums == ["int32", "float32", "int32"]


def test_samples_measure_the_error_of_weights_alone():
    for copy in (quantize(perceptron(), 4, X), quantize(perceptron(), 8, X, activations=False)):
        error = relative_error(copy.build()(X), exact(X))
        assert copy.report.output_errors == pytest.approx({"y": error}, rel=1e-3)
        assert copy.report.activations == 0


@pytest.mark.parametrize("arguments", [(8,), (4,), (8, X)], ids=["8", "4", "calibrated"])
def test_a_copy_is_saved_and_exported(arguments):
    copy = quantize(perceptron(), *arguments)
    expected = (model := copy.build())(X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(X), expected)
    proto = dml.to_onnx(copy)
    assert proto.ByteSize() < (W.nbytes + V.nbytes) * (arguments[0] + 3) / 32
    assert_close(onnx_runtime(proto)({"x": X})["y"], expected, 1e-3)
    assert_close(dml.from_onnx(proto, "cpu").build()(X), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_large_weight_stays_narrow_and_the_types_of_results_are_kept(bits, dtype):
    model = quantize(perceptron(dtype=dtype), bits).build()
    assert f"{bits}-bit" in model.explain()
    result = model(X)
    assert result.dtype.name == dtype
    assert_close(result, exact(X), 0.15 if bits == 4 else 0.02)


# Each channel has another magnitude, so a scale along the wrong axis loses the small ones.
SPREAD = 4.0 ** np.arange(6, dtype=np.float32)


@pytest.mark.parametrize(
    ("network", "shape", "weight", "axis"),
    [
        (lambda x, w: x @ w.T, (3, 64), (6, 64), 0),
        (lambda x, w: (w @ x).T, (64, 3), (6, 64), 0),
        (lambda x, w: x @ w[1, :32], (3, 32), (2, 64, 6), 2),
        (lambda x, w: x @ w.reshape(6, 64).T, (3, 64), (6, 2, 32), 0),
        (lambda x, w: x @ w.astype("float16").astype("float32"), (3, 64), (64, 6), 1),
        (lambda x, w: dml.einsum("bk,nk->bn", x, w), (3, 64), (6, 64), 0),
        (lambda x, w: F.conv1d(x, w, groups=2).mT, (1, 64, 5), (6, 32, 3), 0),
        (lambda x, w: F.conv_transpose1d(x, w, stride=2).mT, (1, 32, 5), (32, 6, 4), 1),
    ],
)
@pytest.mark.parametrize(("bits", "most"), [(8, 0.02), (4, 0.2)])
def test_each_output_channel_has_its_own_scales(network, shape, weight, axis, bits, most):
    w = np.moveaxis(np.moveaxis(noise(*weight), axis, -1) * SPREAD, -1, axis)
    copy, error = single(lambda x, w: network(x, w) / SPREAD, w, shape, bits)
    assert 0 < error < most
    assert copy.weights["w.codes"].dtype == ("uint8" if bits == 4 else "int8")


def test_the_errors_of_a_filter_cancel_on_an_even_input():
    w = noise(6, 64, 3, 3)
    copy, _ = single(F.conv2d, w, (1, 64, 3, 3))
    steps = np.abs(w).max((1, 2, 3)) / 127
    misses = copy.build()(np.ones((1, 64, 3, 3))).ravel() - w.sum((1, 2, 3), np.float64)
    assert np.abs(misses / steps).max() < 0.51  # Rounding each to the nearest gives about 7.
    assert copy.report.weight_errors["w"] < 0.009


def test_a_float64_weight_beside_float32_is_quantised():
    copy, error = single(lambda x, w: x @ w.T, noise(6, 64, dtype=np.float64), (3, 64))
    assert 0 < error < 0.02 and copy.outputs["y"].dtype == "float32"


def test_a_recurrent_layers_matrices_are_quantised():
    def network(x, w):
        return dml.rnn(x, w, noise(1, 8, 8) / 4)[0]

    copy, error = single(network, noise(1, 8, 16) / 4, (5, 2, 16), 8, noise(5, 2, 16))
    assert 0 < error < 0.02 and len(copy.report.weight_errors) == 2


@pytest.mark.parametrize(("depth", "block", "codes"), [(70, 16, 35), (33, 32, 33), (24, 32, 24)])
def test_a_last_block_may_be_short_but_an_odd_or_short_axis_takes_8_bits(depth, block, codes):
    w = noise(6, depth)
    w[2] = 0
    copy, _ = single(lambda x, w: x @ w.T, w, (3, depth), 4, block_size=block)
    assert copy.weights["w.codes"].shape == (6, codes)
    assert_close(rebuilt := decoded(copy, "w", 1, block), w, 0.1)
    assert_close(copy.build()(noise(3, depth)), noise(3, depth) @ rebuilt.T)


def test_a_table_takes_4_bits_only_if_a_product_reads_it_too():
    builder = dml.GraphBuilder("cpu")
    tokens = builder.input("tokens", ["T"], "int64")
    tied, places = builder.weight("tied", W), builder.weight("places", V)
    builder.output("y", (dml.take(tied, tokens) + dml.take(places, tokens)) @ tied.T)
    copy = quantize(builder, 4)
    assert [copy.weights[f"{x}.codes"].shape for x in ("tied", "places")] == [(96, 96), (10, 192)]
    w, v = decoded(copy, "tied", 1), decoded(copy, "places", 1)
    assert_close(copy.build()([9, 2]), (w[[9, 2]] + v[[9, 2]]) @ w.T)


def test_the_rows_of_a_16_bit_table_are_not_rounded_on_their_way_to_float32():
    builder = dml.GraphBuilder("cpu")
    rows = dml.take(builder.weight("w", V, "bfloat16"), builder.input("tokens", [2], "int64"))
    builder.output("y", rows.astype("float32"))
    assert_close((copy := quantize(builder)).build()([9, 2]), decoded(copy, "w", 1)[[9, 2]])


def test_a_state_is_kept_and_carries_on_through_the_calibration_runs():
    builder = dml.GraphBuilder("cpu")
    total = builder.update("sum", builder.state("sum", [96]) + builder.input("x", [96]))
    builder.output("y", total @ builder.weight("w", W))
    context = quantize(builder, 8, [X[0]] * 4).build().create_context()
    for count in range(1, 5):
        assert_close(context(X[0]), count * X[0] @ W, 0.05)


def test_an_activation_that_was_only_ever_zero_stays_a_float():
    builder = dml.GraphBuilder("cpu")
    before = builder.state("last", [96])
    builder.update("last", builder.input("x", [96]))
    builder.output("y", before @ builder.weight("w", W))
    quantised = quantize(builder, 8, [X[0]])
    context = quantised.build().create_context()
    context(X[0])
    assert quantised.report.activations == 0
    assert_close(context(X[1]), X[0] @ W, 0.02)


def test_an_empty_sample_changes_no_range():
    with_empty, without = (quantize(perceptron(), 8, x).build() for x in ([X[:0], X], [X]))
    np.testing.assert_array_equal(with_empty(X), without(X))


def test_weights_that_have_no_values_yet_are_given_or_else_named(tmp_path):
    builder = dml.GraphBuilder("cpu")
    x, w = builder.input("x", ["N", 96]), builder.weight("w", shape=W.shape)
    builder.output("y", x @ w + builder.weight("b", shape=[192]))
    with pytest.raises(dml.ArgumentError, match="no value to quantise for 'w': pass weights="):
        quantize(builder)
    with pytest.raises(dml.GraphDSLError, match="'b'"):
        quantize(builder, 8, X, weights={"w": W})
    safetensors.numpy.save_file({"w": W}, path := tmp_path / "w.safetensors")
    later = quantize(builder, weights=path).build()
    later.bind({"b": BIAS})
    assert_close(later(X), X @ W + BIAS, 0.01)
    np.testing.assert_array_equal(
        quantize(builder, weights=[path, {"b": BIAS}]).build()(X), later(X)
    )


def test_excluded_weights_stay_and_no_weight_is_replaced_by_a_namesake():
    builder = perceptron()
    builder.output("z", builder.weight("hidden.w.scales", BIAS) + 1)
    copy = quantize(builder, 8, X, exclude="head.*")
    assert list(copy.report.weight_errors) == ["hidden.w"] and copy.report.activations == 1
    y, z = (model := copy.build())(X)
    np.testing.assert_array_equal(model.weights["head.w"], V)
    assert_close(y, exact(X), 0.02)
    assert_close(z, BIAS + 1)


def test_a_terminal_gets_a_bar_and_anything_gets_the_report(monkeypatch, capsys):
    copy = dml.quantize(perceptron(), 8, X)
    assert capsys.readouterr() == ("", f"{copy.report}\n")
    assert f"'y' is {copy.report.output_errors['y']:.2%}" in str(copy.report)
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    monkeypatch.setattr(screen, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    quantize(perceptron(), 8, X)
    assert not screen.getvalue()
    dml.quantize(perceptron(), 8, X)
    assert "Calibrating" in screen.getvalue()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 2}, "bits must be 8 or 4"),
        ({"bits": 4, "block_size": 12}, "a multiple of 8"),
        ({"activations": True}, "needs calibration inputs"),
        ({"bits": 4, "calibration": X, "activations": True}, "bits=8"),
        ({"calibration": []}, "calibration is empty"),
        ({"calibration": 3}, "calibration must hold the inputs"),
        ({"calibration": [(X, X)]}, r"has 2 of the inputs \['x'\]"),
        ({"calibration": [X, X.T]}, "calibration sample 1: the input 'x'"),
        ({"calibration": [X, X * np.inf]}, "sample 1 makes 'x' NaN or infinite"),
        ({"exclude": "tail.*"}, "matches none of 'hidden.w', 'head.w'"),
        ({"exclude": [3]}, "names of weights"),
        ({"exclude": "*"}, "nothing to quantise"),
        ({"weights": {"w": W}}, "no weight 'w'"),
        ({"weights": {"head.w": V * np.nan}}, "'head.w' holds NaN"),
    ],
)
def test_a_wrong_argument_is_explained(options, message):
    with pytest.raises(dml.GraphDSLError, match=message):
        quantize(perceptron(), **options)
