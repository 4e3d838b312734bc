"""States mean the same on every device. test_state_memory.py shows that they are not copied."""

import copy
import pickle

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.runtime.device import backend_of
from graphdsl.runtime.model import engine_of
from tests.ops.checks import refused
from tests.support import assert_close, build, noise


def cache(device, dtype="float32"):
    """Appends twice `x` to `keys`, and gives the sum of all the keys so far."""
    builder = dml.GraphBuilder(device)
    x, keys = builder.input("x", ["N", "T", 4], dtype), builder.state("keys", ["N", "P", 4], dtype)
    builder.output("y", builder.update("keys", dml.join([keys, x * 2], 1)).sum(axis=1))
    return builder


def counter(device):
    """Adds a row of a table to `total`, and notes the row's number in `seen`."""
    builder = dml.GraphBuilder(device)
    index, table = builder.input("index", [1], "int64"), builder.constant(noise(3, 4))
    total, seen = builder.state("total", [4], initial=1), builder.state("seen", ["P"], "int64")
    builder.update("seen", dml.join([seen, index], 0))
    builder.output("y", builder.update("total", total + table[index][0]) * 2)
    return builder


def contents(context):
    return {name: x.tolist() for name, x in context.state.items()}


def test_a_cache_grows_past_its_capacity_and_keeps_every_element(device):
    context, parts = cache(device).build().create_context(), []
    assert context.state["keys"].shape == (0, 0, 4)
    for step, length in enumerate([3, 1, 1, 0, 70, 1, 1, 9, 1, 100, 1]):
        parts.append(x := noise(2, length, 4, seed=step))
        assert_close(context(x), 2 * np.concatenate(parts, 1).sum(1, np.float64))
    assert np.array_equal(context.state["keys"], 2 * np.concatenate(parts, 1))


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.slow_on("cuda-sim")
def test_any_axis_can_grow_by_several_parts(device, axis):
    builder, shape = dml.GraphBuilder(device), [2, 3, 5]
    x = builder.input("x", shape)
    past = builder.state("past", [*shape[:axis], "P", *shape[axis + 1 :]])
    present = dml.join([dml.join([dml.identity(past), x], axis), -x], axis)
    builder.output("y", present)
    builder.output("before", past + 1)
    builder.update("past", dml.identity(present))
    context, expected = builder.build().create_context(), np.delete(noise(*shape), np.s_[:], axis)
    assert engine_of(builder.build()).layout.carries[0].axis == axis
    for step in range(22):
        y, before = context(x := noise(*shape, seed=step))
        assert np.array_equal(before, expected + 1)
        assert np.array_equal(y, expected := np.concatenate([expected, x, -x], axis))


def test_a_float16_cache_stays_float16(device):
    context, x = cache(device, "float16").build().create_context(), noise(1, 3, 4, dtype="float16")
    context(x), context(x)
    assert context.state["keys"].dtype == np.float16
    assert np.array_equal(context.state["keys"], 2 * np.tile(x, (1, 2, 1)))


def test_a_sliding_window_keeps_the_last_elements(device):
    builder = dml.GraphBuilder(device)
    joined = dml.join([builder.state("window", [2, "P"]), builder.input("x", [2, "T"])], 1)
    builder.update("window", joined[:, -5:])
    builder.output("y", joined.sum(axis=1))
    context, window = builder.build().create_context(), np.zeros((2, 0), np.float32)
    for step, length in enumerate([1, 2, 1, 3, 1, 8, 1]):
        window = np.concatenate([window[:, -5:], x := noise(2, length, seed=step)], 1)
        assert_close(context(x), window.sum(1))
        assert np.array_equal(context.state["window"], window[:, -5:])


def test_updates_all_see_the_states_of_the_same_run(device):
    builder = dml.GraphBuilder(device)
    a, b = builder.state("a", [], "int32", initial=1), builder.state("b", [], "int32")
    builder.update("a", a + b)
    builder.update("b", a)
    builder.output("y", a * builder.state("never_updated", [], "int32", initial=10))
    context = builder.build().create_context()
    assert [context() for _ in range(6)] == [10, 10, 20, 30, 50, 80]
    context.state["never_updated"] = 1
    assert [context() for _ in range(3)] == [13, 21, 34]


def test_a_loop_over_each_chunk_carries_on_from_the_last(device):
    def network(builder, h):
        x = builder.input("x", ["T", 1, 3])
        w, r = builder.weight("w", noise(1, 4, 3)), builder.weight("r", noise(1, 4, 4) / 2)
        return dml.rnn(x, w, r, hidden_init=h)

    whole, streaming, x = dml.GraphBuilder("reference"), dml.GraphBuilder(device), noise(22, 1, 3)
    expected = network(whole, None)[0].eval(x)
    sequence, last = network(streaming, streaming.state("h", [1, 1, 4]))
    streaming.output("y", sequence)
    streaming.update("h", last)
    context = streaming.build().create_context()
    assert_close(np.concatenate([context(part) for part in np.split(x, [10, 19, 20])]), expected)


def test_a_slice_of_a_table_may_be_empty_at_the_rounded_length(compiling_device):
    builder, table = dml.GraphBuilder(compiling_device), noise(40, 4)
    x, past = builder.input("x", ["T", 4]), builder.state("past", ["P", 4])
    start = past.shape[0]
    rows = builder.constant(table)[start : start + x.shape[0]]
    builder.update("past", dml.join([past, x], 0))
    builder.output("y", (rows - rows.max(axis=0)) @ builder.constant(noise(4, 4)))
    context, reference = builder.build().create_context(), builder.build().to("reference")
    expected = reference.create_context()
    for length in [1, 9, 10, 9, 10]:
        assert_close(context(x := noise(length, 4)), expected(x))


def test_contexts_are_independent_and_reset_starts_again(device):
    model = counter(device).build()
    first, second, index = model.create_context(), model.create_context(), np.array([2])
    initial, results = contents(first), [first(index) for _ in range(3)]
    assert contents(second) == initial == {"total": [1, 1, 1, 1], "seen": []}
    assert np.array_equal(second(index), results[0])
    second.state = first.state
    assert np.array_equal(second(index), first(index))
    assert contents(first) == contents(second)
    first.reset()
    assert contents(first) == initial != contents(second)
    assert np.array_equal(first(index), results[0])


def test_what_state_gave_keeps_its_values_and_can_be_put_back(device):
    with counter(device).build().create_context() as context:
        context(np.array([1]))
        saved, expected = context.state, context(np.array([2]))
        second = context.state
        context.state["seen"] = [9]
        third = context.state
        context.reset()
        context.state = saved
        assert np.array_equal(context(np.array([2])), expected)
        last = context.state
    seen = [x["seen"].tolist() for x in (saved, second, third, last)]
    assert seen == [[1], [1, 2], [9], [1, 2]]


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda x: x.copy(), lambda x: pickle.loads(pickle.dumps(x))],
)
def test_a_copy_of_the_state_does_not_follow_later_runs(duplicate):
    context = counter("reference").build().create_context()
    context([1])
    saved = duplicate(context.state)
    context([2])
    context.state = saved
    assert contents(context)["seen"] == [1]


def test_what_state_gave_outlasts_the_model(device):
    with counter(device).build() as model:
        context = model.create_context()
        context([1])
        saved = context.state
    assert saved["seen"].tolist() == [1]
    with pytest.raises(dml.ArgumentError, match="the model has been closed"):
        saved["seen"] = [2]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_states_go_to_a_file_and_back(tmp_path, dtype):
    first, second = (cache("reference", dtype).build().create_context() for _ in range(2))
    first(x := noise(2, 3, 4))
    np.savez(tmp_path / "state.npz", **first.state)
    with np.load(tmp_path / "state.npz") as file:
        second.state = file
    assert np.array_equal(first(x), second(x))


def test_the_shape_of_an_output_is_known_before_the_run():
    builder = cache("reference")
    builder.output("all", dml.join([builder.states["keys"], builder.inputs["x"]], 1))
    context = builder.build().create_context()
    context(noise(2, 3, 4))
    context.set_binding_shape("x", (2, 1, 4))
    assert context.get_binding_shape("all") == (2, 4, 4)


def test_a_model_may_have_updates_and_no_outputs():
    builder = dml.GraphBuilder("cpu")
    builder.update("total", builder.state("total", [2]) + builder.input("x", [2]))
    context = builder.build().create_context()
    assert (context([1, 2]), context.run({"x": [3, 4]})) == ((), {})
    assert contents(context) == {"total": [4, 6]}


def test_a_wild_index_leaves_the_state_as_it_was(device):
    context, twin = (counter(device).build().create_context() for _ in range(2))
    for index in [7, 0, 1, 7, 7, 2]:
        before = contents(context)
        if index == 7:
            with pytest.raises(dml.IndexRangeError):
                context(np.array([index]))
            assert contents(context) == before
        else:
            assert np.array_equal(context(np.array([index])), twin(np.array([index])))


def test_a_run_on_the_gpu_raises_its_own_index_error(cuda_device):
    context = counter(cuda_device).build().create_context()
    driver, wild = backend_of(cuda_device).driver, np.array([7])
    with driver.current():
        index = driver.empty((1,), np.int64).array
    build(cuda_device, lambda x: x + 0, wild)(wild, out=index)
    with pytest.raises(dml.IndexRangeError):
        context(index)
    assert contents(context) == {"total": [1, 1, 1, 1], "seen": []}


def test_a_set_state_is_copied_and_can_be_cut_short(device):
    context, keys, x = cache(device).build().create_context(), noise(2, 90, 4), noise(2, 1, 4)
    context.state["keys"] = given = keys.copy()
    given[...] = 0
    assert_close(context(x), keys.sum(1) + 2 * x[:, 0])
    context.state["keys"] = context.state["keys"][:, :5]
    assert_close(context(x), keys[:, :5].sum(1) + 2 * x[:, 0])
    with pytest.raises(ValueError, match="read-only"):
        context.state["keys"][0] = 0


def test_one_state_passes_between_profiles(device):
    profiles = [dml.Profile(N=2, T=1, P=(1, 8, 20)), dml.Profile(N=2, T=(2, 4, 8), P=(0, 0, 12))]
    context, parts = cache(device).build(profiles=profiles).create_context(None), []
    for step, length in enumerate([5, 1, 1, 8, 1]):
        parts.append(x := noise(2, length, 4, seed=step))
        assert_close(context(x), 2 * np.concatenate(parts, 1).sum(1))
    with refused(dml.ShapeError, "P = 16", "outside every profile"):
        context(noise(2, 2, 4))
    assert context.state["keys"].shape == (2, 16, 4)


def test_an_empty_past_is_read_by_what_is_joined_to_it(device):
    builder = dml.GraphBuilder(device)
    x, past = builder.input("x", [2, "T"]), builder.state("past", [2, "P"])
    scaled = past * 2
    joined = dml.join([scaled, x + scaled.sum(1, keepdims=True)], 1)
    builder.output("y", builder.update("past", joined))
    profiles = [dml.Profile(T=(1, 2, 4), P=0), dml.Profile(T=1, P=(1, 2, 4))]
    context = builder.build(profiles=profiles).create_context(None)
    assert context([[1, 2], [3, 4]]).tolist() == [[1, 2], [3, 4]]
    assert context([[1], [2]]).tolist() == [[2, 4, 7], [6, 8, 16]]


def test_the_first_run_that_succeeds_decides_the_batch():
    builder = dml.GraphBuilder("reference")
    index, h = builder.input("index", ["N"], "int64"), builder.state("h", ["N", 2], initial=[1, 2])
    builder.output("y", builder.update("h", h + builder.constant(np.eye(2, dtype="f"))[index]))
    context = builder.build().create_context()
    fresh = context.state
    with pytest.raises(dml.IndexRangeError):
        context(np.array([9]))
    assert context(np.array([0, 1, 1])).tolist() == [[2, 2], [1, 3], [1, 3]]
    with refused(dml.ShapeError, "the input 'index' is [1]", "N = 3 since 'h' is [3, 2]"):
        context(np.array([0]))
    context.reset()
    assert context(np.array([0])).tolist() == [[2, 2]]
    context.state = fresh
    assert context(np.array([0, 0])).tolist() == [[2, 2]] * 2


def test_a_saved_model_keeps_its_states_and_their_initial_values(tmp_path):
    builder = counter("reference")
    builder.update("long", dml.join([builder.state("long", ["L"], initial=[5, 6])] * 2, 0))
    (model := builder.build()).save(tmp_path / "model.gdsl")
    for twin in (dml.load(tmp_path / "model.gdsl", "reference"), pickle.loads(pickle.dumps(model))):
        assert repr(twin.states) == repr(model.states)
        ours, theirs = model.create_context(), twin.create_context()
        for index in np.array([[1], [2]]):
            assert np.array_equal(ours(index), theirs(index))
        assert contents(theirs) == contents(ours)
        assert contents(theirs)["long"] == [5, 6] * 4


def test_scopes_qualify_states_and_their_updates():
    builder = dml.GraphBuilder("reference")
    x = builder.input("x", [2])
    for layer in range(2):
        with builder.scope(f"layers.{layer}"):
            x = builder.update("h", builder.state("h", [2]) + x)
    builder.output("y", x)
    context = builder.build().create_context()
    context(np.ones(2)), context(np.ones(2))
    assert contents(context) == {"layers.0.h": [2, 2], "layers.1.h": [3, 3]}
    assert list(builder.states) == list(context.state)
    assert x.eval(np.ones(2)).tolist() == [1, 1]


def test_a_stateful_model_says_to_make_a_context():
    model = cache("reference").build()
    for run in (model, lambda x: model.run({"x": x})):
        with refused(dml.ArgumentError, "has state", "'keys'", "create_context"):
            run(noise(1, 1, 4))


def test_bad_declarations_are_refused():
    builder = dml.GraphBuilder("reference")
    h, x = builder.state("h", [2, "P"], "float16"), builder.input("x", [3, 1], "float16")
    with refused(dml.ArgumentError, "no state 'x'", "['h']"):
        builder.update("x", h)
    with refused(dml.ArgumentTypeError, "float16, but its update is float32", "astype"):
        builder.update("h", dml.join([h, builder.input("wide", [2, 1])], 1))
    for wrong in (x, h[0]):
        with refused(dml.ShapeError, "'h' is [2, P], but its update is"):
            builder.update("h", wrong)
    with refused(dml.ShapeError, "initial value is [3]"):
        builder.state("c", [2], initial=[1, 2, 3])
    with pytest.raises(dml.GraphDSLError, match="another"):
        builder.update("h", dml.GraphBuilder("reference").state("h", [2, "P"], "float16"))


def test_bad_values_are_refused_and_change_nothing():
    builder = counter("reference")
    builder.update(
        "also", dml.join([builder.state("also", ["P"]), builder.constant([0.0], "f")], 0)
    )
    context = builder.build().create_context()
    before = contents(context)
    with refused(dml.ArgumentError, "no state 'totl'", "'total'"):
        context.state["totl"] = 0
    with refused(dml.ShapeError, "the state 'total' is [3], but must be [4]"):
        context.state = {"seen": [1], "total": np.zeros(3)}
    with refused(dml.ArgumentTypeError, "'seen' is int64", "float64"):
        context.state["seen"] = [0.5]
    assert contents(context) == before
    context.state["seen"] = [1]
    with refused(dml.ShapeError, "the state 'also' is [0]", "P = 1 since 'seen' is [1]"):
        context(np.array([0]))
    context.close()
    with refused(dml.ArgumentError, "closed"):
        context.state["seen"]
