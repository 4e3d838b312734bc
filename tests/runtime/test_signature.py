import numpy as np
import pytest

import graphdsl as dml
from tests.ops.checks import assert_same, declare, refused
from tests.support import build, noise


@pytest.mark.parametrize("shape", [[3], [1, 2, 3], [2, 4]])
def test_an_input_needs_its_exact_rank_and_known_sizes(shape):
    with refused(dml.ShapeError, f"'x0' is {shape}", "must be [N, 3]"):
        build("reference", abs, ["N", 3])(noise(*shape))


def test_a_symbol_has_one_value():
    with refused(dml.ShapeError, "'x1' is [1]", "N = 4 since 'x0' is [4]"):
        build("reference", dml.add, ["N"], ["N"])(noise(4), noise(1))


def test_a_violated_condition_names_its_operator_and_leaves_the_model_usable(device):
    model = build(device, lambda a, b: dml.add(a, b, name="sum"), ["A"], ["B"])
    with refused(dml.ShapeError, "add 'sum' (test_signature.py:", "[A] and [B]", "A = 3, B = 1"):
        model(noise(3), noise(1))
    assert_same(model(noise(3), noise(3)), noise(3) * 2)


def test_a_picture_smaller_than_the_window_is_refused():
    model = build("reference", lambda x: dml.convolution(x, noise(1, 1, 5)), [1, 1, "W"])
    with refused(dml.ShapeError, "convolution", "does not fit", "W = 4"):
        model(noise(1, 1, 4))


def test_an_input_size_may_be_a_formula():
    builder = dml.GraphBuilder("reference")
    (n,) = builder.input("unused", ["N"]).shape
    model = builder.build(outputs=[builder.input("x", [2 * n + 1])[n]])
    assert model(np.arange(7)) == 3
    with refused(dml.ShapeError, "'x' is [6]", "[2*N + 1]"):
        model(np.arange(6))


def test_an_input_may_give_only_its_size(device):
    model = build(device, lambda x, like: x[: like.shape[0]], [5], ["N"])
    assert_same(model(noise(5), np.zeros(2)), noise(5)[:2])


def test_a_symbol_that_no_input_gives_is_refused():
    with refused(dml.ShapeError, "no input gives the size M"):
        declare(["N", 4]).reshape("M", 2).eval(noise(2, 4))


def test_an_axis_may_be_written_as_a_formula(device):
    model = build(device, lambda x, half: x[::2] + half, ["H"], ["(H + 1)//2"])
    assert_same(model(noise(5), noise(3)), noise(5)[::2] + noise(3))
    with refused(dml.ShapeError, "'x1' is [2]", "H = 5 since 'x0' is [5]"):
        model(noise(5), noise(2))


@pytest.mark.parametrize("text", ["N/2", "1.5*N", "N**2", "N//0", "f(N)", "?", "", "3", "a b"])
def test_text_that_is_no_size_is_refused(text):
    with pytest.raises(dml.ArgumentError):
        declare([text])


def test_heads_merged_into_a_symbolic_batch_run_at_any_size(device):
    model = build(device, lambda x: x.reshape(50, "12*N", 64) + 1, [50, "N", 12, 64])
    for n in (1, 3):
        assert_same(model(noise(50, n, 12, 64)), noise(50, n, 12, 64).reshape(50, 12 * n, 64) + 1)
