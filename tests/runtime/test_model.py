from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphdsl as dml
from tests.ops.checks import assert_same, refused
from tests.support import assert_close, build, noise

W, B = noise(4, 3), noise(3)


def affine(device="reference"):
    """A builder of `y = x @ (2 * w) + b`, whose product is work for bind time."""
    builder = dml.GraphBuilder(device)
    x = builder.input("x", ["N", 4])
    builder.output("y", x @ (2 * builder.weight("w", W)) + builder.weight("b", B))
    return builder


def expected(x, w=W, b=B):
    return x.astype(np.float64) @ (2 * w) + b


def pair(device="reference"):
    return build(device, lambda x: (-x, x.transpose()), [2, 3])


def test_results_are_the_callers(device):
    model, batches = affine(device).build(), [noise(4, 4), noise(1, 4), noise(4, 4, seed=1)]
    for x, result in zip(batches, [model(x) for x in batches], strict=True):
        assert_close(result, expected(x))


def test_outputs_share_memory_with_nothing(device):
    builder = dml.GraphBuilder(device)
    x, w = builder.input("x", [3]), builder.weight("w", B)
    model = builder.build(outputs=[x, x, w, builder.constant(-B)])
    data = noise(3, seed=1)
    for _ in range(2):
        for result, value in zip(model(data), [noise(3, seed=1)] * 2 + [B, -B], strict=True):
            assert_same(result, value)
            result[:] = 0


def test_any_layout_of_input_gives_the_same_result(device):
    model, x = affine(device).build(), noise(4, 4)
    misaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(4, 4)
    read_only = np.frombuffer(x.tobytes(), np.float32).reshape(4, 4)
    views = [noise(4, 9)[:, :4], x.T, x[::-1], np.broadcast_to(x[0], (5, 4))]
    converted = [np.asfortranarray(x), x.astype(">f4"), x.astype(np.float64), x.tolist(), x > 0]
    for data in [misaligned, read_only, *views, *converted]:
        assert_same(model(data), model(np.array(data, np.float32, order="C")))


@pytest.mark.parametrize(
    ("data", "phrase"),
    [([0.0, 1.0], "float64"), ([0, 300], "cannot hold"), ("ab", "str"), (None, "NoneType")],
)
def test_an_input_is_never_truncated_or_guessed(data, phrase):
    with refused(dml.ArgumentTypeError, "'x0'", phrase):
        build("reference", abs, np.zeros(2, np.uint8))(data)


def test_inputs_that_no_output_needs_may_be_left_out():
    model = build("reference", lambda a, b, c: a - c, [], [], [])
    assert model(5, 1) == model(5, 100, 1) == model.run({"x2": 1, "x0": 5})["output_0"] == 4


def test_missing_and_unknown_inputs_are_named():
    model = affine().build()
    with refused(dml.ArgumentTypeError, "['x']", "got 2"):
        model(noise(1, 4), noise(1, 4))
    with refused(dml.ArgumentError, "no input 'X'", "'x'"):
        model.run({"X": noise(1, 4)})
    with refused(dml.ArgumentTypeError, "dict"):
        model.run(noise(1, 4))


def test_binding_changes_one_model_and_copies_the_data(device):
    builder, x, w = affine(device), noise(2, 4), noise(4, 3, seed=1)
    model, sibling = builder.build(), builder.build()
    model(x)
    given = w.copy()
    model.bind({"w": given})
    given[:] = 0
    assert_close(model(x), expected(x, w))
    assert_close(sibling(x), expected(x))
    assert_close(builder.build()(x), expected(x))
    assert_same(model.weights["w"], w)


def test_weights_read_back_cannot_be_written():
    with pytest.raises(ValueError, match="read-only"):
        affine().build().weights["b"][0] = 1


def test_a_refused_bind_changes_nothing():
    model = affine().build()
    with refused(dml.ShapeError, "'b'", "[4]", "[3]"):
        model.bind({"w": W * 0, "b": noise(4)})
    with refused(dml.ShapeError, "'w'", "[3, 4]", "[4, 3]"):
        model.bind({"w": W.T})
    with refused(dml.ArgumentError, "no weight 'c'", "'w', 'b'"):
        model.bind({"w": W * 0, "c": B})
    model.bind({"b": -B, "c": B}, strict=False)
    assert_close(model(noise(2, 4)), expected(noise(2, 4), b=-B))


def test_bind_returns_the_missing_and_the_unexpected_names():
    model = affine().build()
    result = model.bind({"z": B, "b": B, "c": B}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["w"], ["z", "c"])
    assert model.bind({"w": W}) == (["b"], [])
    assert model.bind({"w": W, "b": B}) == ([], [])


def test_a_lenient_bind_that_matches_nothing_is_refused():
    model = affine().build()
    with refused(dml.ArgumentError, "'module.w' is 'w'", "'module.b' is 'b'"):
        model.bind({"module.w": W, "module.b": B}, strict=False)
    with refused(dml.ArgumentError, "no weights were given"):
        model.bind({}, strict=False)
    with refused(dml.ArgumentError, "the model has no weights"):
        pair().bind({"w": W}, strict=False)


def test_out_buffers_are_filled_and_returned(device):
    model, x = pair(device), noise(2, 3)
    room = np.zeros((2, 6), np.float32)
    buffers = room[:, ::2], np.zeros((3, 2), np.float32)
    assert all(a is b for a, b in zip(model(x, out=buffers), buffers, strict=True))
    assert_same(room[:, ::2], -x)
    assert not room[:, 1::2].any()
    results = model.run({"x0": 2 * x}, out={"output_1": buffers[1]})
    assert results["output_1"] is buffers[1]
    assert_same(buffers[1], 2 * x.T)
    assert_same(results["output_0"], -2 * x)


@pytest.mark.parametrize(
    ("out", "phrase"),
    [
        (lambda x: x.copy(), "has 1 buffers"),
        (lambda x: {"y": x.copy()}, "['y']"),
        (lambda x: (None, x.copy()), "is [2, 3], not [3, 2]"),
        (lambda x: (x.astype(np.float64), None), "must be float32"),
        (lambda x: (x.tolist(), None), "must be an array"),
        (lambda x: (np.broadcast_to(x.copy(), x.shape), None), "read-only"),
        (lambda x: (None, x.T), "overlaps"),
        (lambda x: (y := x.copy(), y.T), "overlaps"),
    ],
)
def test_unfit_out_buffers_are_refused(out, phrase):
    x = noise(2, 3)
    with refused(dml.GraphDSLError, "out=", phrase):
        pair()(x, out=out(x))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_pytorch_buffer_may_record_gradients_but_not_be_sparse(dtype):
    import torch

    model = build("reference", lambda x: x.astype(dtype), [2])
    out = torch.zeros(2, dtype=getattr(torch, dtype), requires_grad=True)
    assert model([1, 2], out=out) is out
    assert out.tolist() == [1, 2]
    with refused(dml.ArgumentTypeError, "out=", "cannot be written to"):
        model([1, 2], out=out.to_sparse())


def test_threads_see_their_own_data_and_whole_sets_of_weights(device):
    model = affine(device).build()

    def work(number):
        sign, x = (-1) ** number, noise(1 + number % 5, 4, seed=number)
        model.bind({"w": sign * W, "b": sign * B})
        result = model(x)
        assert_close(result * np.sign(np.vdot(result, expected(x))), expected(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(60)))


def test_a_closed_model_refuses_work_but_its_results_remain(device):
    with affine(device).build() as model:
        result = model(noise(2, 4))
    model.close()
    assert_close(result, expected(noise(2, 4)))
    with refused(dml.GraphDSLError, "closed"):
        model(noise(2, 4))
    with refused(dml.GraphDSLError, "closed"):
        model.bind({"b": B})


def test_a_result_too_large_for_memory_is_the_librarys_error():
    model = build("reference", lambda x: dml.reinterpret(x, x.dtype, [2**20] * 2, [0, 0]), [1])
    with refused(dml.OutOfMemoryError, "float32[1048576, 1048576]"):
        model([0])


@pytest.mark.parametrize("sizes", [{"M": 1}, {"N": -1}, {"N": "8"}])
def test_explain_checks_its_sizes(sizes):
    with refused(dml.GraphDSLError, *sizes):
        affine().build().explain(**sizes)


def test_offsets_past_two_gigabytes_are_right(device):
    if device.name == "cuda-sim":
        pytest.skip("the simulator needs 20 seconds and several copies of the tensor")
    x = np.zeros((2**15 + 1, 2**16), np.uint8)  # Pages that are never touched take no memory.
    x[-1, -1], x[2**14, -1] = 7, 5
    assert build(device, lambda x: x[:: 2**14, -1], x)(x).tolist() == [0, 5, 7]
