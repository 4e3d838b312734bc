"""Sizes from data, branches and loops, beside the same thing in Python and NumPy."""

import collections
import pickle
import signal
import threading
import tracemalloc

import numpy as np
import pytest

import graphdsl as dml
from tests.support import assert_close, build, noise

MATRIX = noise(4, 4) / 2


def declare(device, network, *inputs, **options):
    """Build a network on inputs that are each a shape, or a shape and a type."""
    builder = dml.GraphBuilder(device)
    given = [x if isinstance(x, tuple) else (x,) for x in inputs]
    results = network(*(builder.input(f"x{i}", *x) for i, x in enumerate(given)))
    outputs = results if isinstance(results, tuple | list) else [results]
    return builder.build(outputs=list(outputs), **options)


def test_a_size_from_data_is_a_size_like_any_other(device):
    def network(x, lengths):
        n = dml.size_from(lengths.max())
        return x[:n] @ MATRIX, np.arange(2 * n, like=x), np.broadcast_to(x[0], (n, 4)).sum(0)

    model, x = declare(device, network, ["N", 4], ([3], "int32")), noise(6, 4)
    for n in (3, 0, 6, 9, 3):
        product, counted, total = model(x, np.array([0, n, 0], "int32"))
        assert product.shape == x[:n].shape
        assert_close(product, x[:n] @ MATRIX)
        np.testing.assert_array_equal(counted, np.arange(2 * n), strict=True)
        assert_close(total, n * x[0])


def test_one_size_from_data_can_decide_another(device):
    def network(x):
        kept = x[: dml.size_from(x[0])]
        return np.arange(dml.size_from(kept.sum()), like=x) + kept.shape[0]

    model = declare(device, network, ([5], "int64"))
    assert model(np.array([2, 1, 9, 9, 9])).tolist() == [2, 3, 4]
    assert model(np.array([0, 1, 9, 9, 9])).tolist() == []


@pytest.mark.parametrize(
    ("size", "message"),
    [
        (-1, r"size_from 'n' \(test_control.py:\d+\): a size must be from 0 .* gives -1"),
        (2**62, "a size must be from 0 to 1,099,511,627,776"),
        (2**30, r"makes a tensor \[u0, u0\] that passes the limit .* u0 = 1073741824"),
    ],
)
def test_a_size_that_is_negative_or_too_large_is_refused(device, size, message):
    def network(x):
        n = dml.size_from(x, name="n")
        return np.ones((n, n), like=x)

    model = declare(device, network, ([], "int64"))
    with pytest.raises(dml.ShapeError, match=message):
        model(size)
    assert model(2).shape == (2, 2)


def test_a_condition_on_a_size_from_data_is_checked(device):
    model = declare(device, lambda x, n: x + np.arange(dml.size_from(n), like=x), [3], ([], "int8"))
    assert model(np.zeros(3), 3).tolist() == [0, 1, 2]
    with pytest.raises(dml.ShapeError, match=r"do not broadcast, when u0 = 1"):
        model(np.zeros(3), 1)


def test_a_formula_of_sizes_is_worked_out_on_the_host(device):
    def network(x):
        width = np.floor(np.array(x.shape[0], "float32", like=x) * 0.7).astype("int64")
        return x[: dml.size_from(width)] * 2

    model = declare(device, network, ["W"])
    assert [len(model(noise(x))) for x in (10, 13, 30)] == [7, 9, 21]
    assert {x.name.partition(".")[0] for x in model.kernels} == {"stage_0"}


def test_only_what_a_size_needs_is_computed_before_it():
    def network(x, n):
        y = dml.exp(x)
        return (y + 1)[: dml.size_from(n + 1), : dml.size_from(n)]

    model = declare("cpu", network, [4, 4], ([], "int64"))
    assert {x.name.partition(".")[0] for x in model.kernels} == {"stage_0", "stage_1"}
    assert any("exp" in name for name in model.kernels[-1].operators)


def test_a_branch_computes_only_the_side_that_it_takes(device):
    def network(x, place):
        inside = (place >= 0) & (place < x.shape[0])
        return dml.cond(inside, lambda: x[place] @ MATRIX, lambda: np.zeros(4))

    model, x = declare(device, network, ["N", 4], ([], "int64")), noise(3, 4)
    assert_close(model(x, 2), x[2] @ MATRIX)
    assert model(x, 7).tolist() == model(x[:0], 0).tolist() == [0] * 4


def test_the_sizes_of_a_side_are_checked_only_if_it_is_taken(device):
    def network(x, flag):
        return dml.cond(flag, lambda y: y.reshape(-1, 2).sum(1), lambda y: y, x)

    model = declare(device, network, ["N"], ([1], "bool"))
    assert model([1, 2, 3, 4], [True]).tolist() == [3, 7]
    assert model([1, 2, 3], [False]).tolist() == [1, 2, 3]
    with pytest.raises(dml.ShapeError, match="reshape"):
        model([1, 2, 3], [True])


def test_results_keep_their_nesting_and_numbers_take_the_other_sides_type():
    builder, pair = dml.GraphBuilder("reference"), collections.namedtuple("Pair", "a b")
    x = builder.input("x", ["N"], "float16")
    result = dml.cond(
        x[0] > 0,
        lambda: {"pair": pair(x[0], x.shape[0]), "nothing": None},
        lambda: {"nothing": None, "pair": pair(-1, 0)},
    )
    assert list(result) == ["pair", "nothing"]
    assert [y.dtype for y in result["pair"]] == ["float16", "int64"]
    assert [y.eval(np.array([-2, 1])) for y in result["pair"]] == [-1, 0]
    assert result["pair"].b.eval(np.array([2, 1])) == 2


def test_a_long_chain_of_branches_compiles_each_operator_once():
    def network(x):
        for _ in range(30):
            x = dml.cond(x.sum() > 20, lambda y: y / 2, lambda y: y * 3 + 1, x)
        return x

    model, expected = declare("reference", network, [2]), np.array([1, 2], "float32")
    result = model(expected)
    for _ in range(30):
        expected = expected / 2 if expected.sum() > 20 else expected * 3 + 1
    assert_close(result, expected)
    assert sum("divide" in name for x in model.kernels for name in x.operators) == 30


def test_a_loop_runs_while_its_condition_holds(device):
    def network(x):
        def step(value):
            n, steps = value
            return dml.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

        return dml.while_loop(lambda value: value[0] != 1, step, (x, 0))[1]

    model = declare(device, network, ([], "int32"))
    assert [int(model(x)) for x in (1, 6, 7)] == [0, 8, 16]


def test_a_carried_value_can_grow(device):
    def network(x):
        def append(y):
            return np.concatenate([y, y[-2:].sum(keepdims=True)])

        return dml.while_loop(lambda y: y[-1] < 20, append, x)

    model = declare(device, network, [2])
    assert model([1, 1]).tolist() == [1, 1, 2, 3, 5, 8, 13, 21]
    assert model([1, 30]).tolist() == [1, 30]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_over_a_symbolic_length_is_not_unrolled(device, reverse):
    def step(state, x):
        state = np.tanh(state @ MATRIX + x)
        return state, (state, x.sum())

    def network(xs, first):
        last, (states, sums) = dml.scan(step, first, xs, reverse=reverse)
        assert states.shape == xs.shape
        return last, states, sums

    model, first = declare(device, network, ["T", 2, 4], [2, 4]), noise(2, 4)
    for xs in (noise(5, 2, 4), noise(0, 2, 4), noise(1, 2, 4)):
        state, states = first, np.zeros_like(xs)
        for t in range(len(xs))[:: -1 if reverse else 1]:
            state = states[t] = step(state, xs[t])[0]
        for result, expected in zip(model(xs, first), (state, states, xs.sum((1, 2))), strict=True):
            assert result.shape == expected.shape
            assert_close(result, expected)


def test_loops_nest_and_swap_their_values(device):
    def network(x):
        def outer(total, n):
            a, _ = dml.scan(
                lambda v, _: ((v[1], v[0] + v[1]), None),
                (n * 0, n * 0 + 1),
                length=dml.size_from(n),
            )[0]
            return total + a, a

        return dml.scan(outer, 0, x)

    total, each = declare(device, network, (["N"], "int64"))(np.array([5, 0, 10]))
    assert (int(total), each.tolist()) == (60, [5, 0, 55])


def test_what_every_round_shares_is_computed_once_and_only_if_there_is_a_round():
    def network(xs, table, place):
        return dml.scan(lambda total, x: (total + x * dml.exp(table[place]), None), 0.0, xs)[0]

    model = declare("cpu", network, ["T"], [2], ([], "int64"))
    assert_close(model([1, 2], [0, 1], 1), 3 * np.e)
    assert model([], [0, 1], 5) == 0
    with pytest.raises(dml.IndexRangeError):
        model([1], [0, 1], 5)
    outline = model.explain().split("\n\n")[0].splitlines()[1:]
    assert [x.split()[0] for x in outline] == [
        "stage",
        "before",
        "stage",
        "repeat",
        "stage",
        "stage",
    ]


def test_rows_of_a_size_from_data_must_agree(device):
    def network(xs):
        return dml.scan(lambda _, n: (None, np.arange(dml.size_from(n), like=n)), None, xs)[1]

    model = declare(device, network, (["T"], "int64"))
    assert model([2, 2, 2]).tolist() == [[0, 1]] * 3
    assert model(np.zeros(0, "int64")).shape == (0, 0)
    with pytest.raises(dml.ShapeError, match=r"must keep its shape, but \[2\] became \[3\]"):
        model([2, 3])


def test_a_recurrent_layer_runs_inside_a_loop(device):
    weights = noise(1, 4, 4), MATRIX[None]

    def layer(x):
        return dml.rnn(x, *weights).sequence[:, 0]

    x = noise(3, 1, 4)
    looped = declare(
        device, lambda x: dml.scan(lambda y, _: (layer(y), None), x, length=2)[0], ["T", 1, 4]
    )
    assert_close(looped(x), build("reference", lambda x: layer(layer(x)), x)(x))


def test_ctrl_c_stops_a_loop_that_never_ends():
    model = declare("cpu", lambda x: dml.while_loop(lambda y: y > 0, lambda y: y + 1, x), [])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            model(1)
    finally:
        signal.signal(signal.SIGINT, before)
    assert model(-1) == -1


def everything(device):
    builder = dml.GraphBuilder(device)
    x, w = builder.input("x", ["N", 4]), builder.weight("w", MATRIX)
    rows = x[: dml.size_from((x[:, 0] > 0).sum())] @ w
    grown = dml.while_loop(lambda y: y.sum() < 9, lambda y: np.concatenate([y, abs(x @ w)]), rows)
    builder.output("y", dml.cond(x[0, 0] > 0, lambda: grown, lambda: w))
    return builder


def expected_of_everything(x, w):
    y = x[: (x[:, 0] > 0).sum()] @ w
    while y.sum() < 9:
        y = np.concatenate([y, abs(x @ w)])
    return y if x[0, 0] > 0 else w


def test_it_saves_binds_and_specialises(device, tmp_path):
    model = everything(device).build(profiles=[dml.Profile(N=(1, 2, 3)), dml.Profile(N=5)])
    model.save(tmp_path / "model.gdsl")
    models = dml.load(tmp_path / "model.gdsl", device), model.specialize(N=3)
    for each in (model, pickle.loads(pickle.dumps(model)), *models):
        assert each.outputs["y"].sizes == model.outputs["y"].sizes
        for x in (abs(noise(3, 4)), -abs(noise(3, 4))):
            assert_close(each(x), expected_of_everything(x, MATRIX))
    model.bind({"w": MATRIX.T})
    x = abs(noise(5, 4))
    assert_close(model(x), expected_of_everything(x, MATRIX.T))


def test_an_output_of_a_size_from_data_is_unknown_until_the_run_and_takes_a_buffer(device):
    model = declare(device, lambda n: np.arange(dml.size_from(n), like=n), ([], "int64"))
    assert model.create_context().get_binding_shape(1) == (-1,)
    out = np.zeros(3, "int64")
    assert model(3, out=out) is out
    assert out.tolist() == [0, 1, 2]
    with pytest.raises(dml.ShapeError, match=r"is \[3\], not \[2\]"):
        model(2, out=out)


def test_a_state_can_decide_a_branch_and_a_failed_run_leaves_it(device):
    builder = dml.GraphBuilder(device)
    x, n = builder.input("x", ["B", 1]), builder.input("n", [], "int64")
    past, total = builder.state("past", ["B", "P"]), builder.state("total", ["B", 1], initial=1)
    joined = builder.update("past", np.concatenate([past, x], 1))
    builder.update("total", dml.cond(total.sum() > 5, lambda: x, lambda: total + x))
    builder.output("y", joined[:, : dml.size_from(n)] + total)
    model = builder.build()
    context, x = model.create_context(), np.ones((2, 1), "float32")
    results = [context(x * step, 2)[0].tolist() for step in (1, 2, 3, 4)]
    assert results == [[2], [3, 4], [5, 6], [4, 5]]
    with pytest.raises(dml.ShapeError):
        context(x, -1)
    assert context.state["past"].tolist() == [[1, 2, 3, 4]] * 2
    assert "appended to in place" in model.explain() or device.name == "reference"


def leak(x):
    inside = []
    dml.scan(lambda y, z: (inside.append(y + z) or inside[0], None), x[0], x)
    return inside[0]


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda x: dml.size_from(x[0]), "must be an integer, not float32"),
        (lambda x: dml.size_from(x > 0), r"a size is one number, not \[3\]"),
        (lambda x: dml.cond(x[0], abs, abs, x), "must be a bool expression"),
        (lambda x: dml.cond(x > 0, abs, abs, x), r"must be one bool; use \.any"),
        (lambda x: dml.cond(x[0] > 0, x, x), "takes functions"),
        (lambda x: dml.cond(x[0] > 0, lambda: x, lambda: (x, x)), r"\*, but false_fn gives \(\*"),
        (lambda x: dml.cond(x[0] > 0, lambda: x, lambda: x[0]), "one number of axes"),
        (lambda x: dml.cond(x[0] > 0, lambda: x, lambda: x > 0), r"bool\[3\] if false"),
        (lambda x: dml.while_loop(lambda y: y < 9, lambda y: y + x[0], 0), "must be an Expr"),
        (lambda x: dml.scan(lambda y, z: (y + z, None), 0, x), r"int64\[\] before a round"),
        (lambda x: dml.scan(lambda y, z: y + z, 0.0, x), r"must return \(carry, y\)"),
        (lambda x: dml.scan(lambda y, z: (y, y), x), "or else a length"),
        (lambda x: dml.scan(lambda y, z: (y, y), x, (x, x[1:])), r"\[3, 2\] must be equal"),
        (leak, "is inside a loop, but is used outside it"),
    ],
)
def test_misuse_gets_a_clear_error(network, message):
    with pytest.raises(dml.GraphDSLError, match=message):
        declare("reference", network, [3])


def test_an_input_or_a_state_cannot_have_a_size_from_data():
    builder = dml.GraphBuilder("reference")
    state = builder.state("state", ["u0"], "int64")
    size = dml.size_from(state.sum())
    assert str(size) != "u0"
    with pytest.raises(dml.ShapeError, match="must be known when a run starts"):
        builder.input("x", [size])
    with pytest.raises(dml.ShapeError, match="must be known when a run starts"):
        builder.update("state", state[:size])


def test_branches_that_only_one_another_need_have_a_limit():
    def chain(length):
        builder = dml.GraphBuilder("reference")
        y = x = builder.input("x", [])
        for step in range(length):
            y = dml.cond(x > step, lambda y: y + 1, lambda _: x, y)
        builder.output("y", y)
        return builder

    assert chain(96).build()(100) == 196
    with pytest.raises(dml.UnsupportedError, match="only inside 96 other branches and loops"):
        chain(97).build()
    with pytest.raises(dml.UnsupportedError, match="subgraphs that are over 30 deep"):
        dml.to_onnx(chain(31))


def test_a_general_loop_stops_at_its_count_or_its_condition(device):
    def network(x, first):
        return dml.loop(lambda i, v: (v < 10, v * 2, v + i), x, 3, first)

    model = declare(device, network, ([], "int64"), ([], "bool"))
    results = [[y.tolist() for y in model(*x)] for x in [(1, True), (5, True), (5, False)]]
    assert results == [[8, [1, 3, 6]], [20, [5, 11]], [5, []]]


@pytest.mark.parametrize("use", [lambda n: np.ones(n, like=n), lambda n: n.repeat(n)])
def test_a_size_that_two_branches_guard_is_checked_only_in_them(use):
    def network(n):
        return [dml.cond(n >= least, lambda: use(n).shape[0], lambda: -1) for least in (0, 3)]

    model = declare("reference", network, ([1], "int64"))
    assert [[int(x) for x in model([n])] for n in (-1, 2, 3)] == [[-1, -1], [2, -1], [3, 3]]


def test_a_size_in_a_loop_that_is_declared_twice_is_not_checked_without_a_round():
    def network(x, n):
        def grow(y, _):
            return np.concatenate([y, x]), np.ones(n, like=n)

        return dml.scan(grow, x[:0], x)[1]

    model = declare("reference", network, ["N"], ([], "int64"))
    assert (model([1, 2], 3).shape, model([], -1).size) == ((2, 3), 0)


@pytest.mark.parametrize(
    "use",
    [
        lambda y, encoded: dml.cond(y.sum() > 0, lambda: y + encoded, lambda: -y),
        lambda y, encoded: dml.scan(lambda z, _: (z + encoded / 2, None), y, length=2)[0],
    ],
)
def test_what_is_declared_before_a_loop_is_computed_before_it(use):
    def network(x):
        encoded = dml.exp(x, name="encoder")
        return dml.scan(lambda y, _: (use(y, encoded), None), x, length=3)[0]

    model = declare("cpu", network, [2])
    assert_close(model([0, 1]), [3, 1 + 3 * np.e])
    (stage,) = (x.name.partition(".")[0] for x in model.kernels if "encoder" in x.operators)
    outline = model.explain()
    assert outline.index(stage.replace("_", " ")) < outline.index("repeat")


@pytest.mark.parametrize("length", ["N", 500])
def test_a_mask_that_rounding_decides_selects_as_many_as_it_counts(device, length):
    def network(x):
        tenths = np.arange(x.shape[0], dtype="float32", like=x) * 0.1
        mask = np.sin(tenths) ** 2 + np.cos(tenths) ** 2 < 1
        return mask, x[mask], x.repeat(mask.astype("int64"))

    x = noise(500)
    mask, *selected = declare(device, network, [length])(x)
    for each in selected:
        np.testing.assert_array_equal(each, x[mask])


def test_a_scan_of_a_known_length_of_zero_gives_its_first_carry(device):
    model = declare(device, lambda xs, y: dml.scan(lambda y, x: (y + x, x), y, xs), [0, 2], [2])
    last, rows = model(noise(0, 2), [1, 2])
    assert (last.tolist(), rows.shape) == ([1, 2], (0, 2))


def test_a_count_may_be_a_loops_only_expression():
    def network(n):
        total, _ = dml.loop(lambda i, total: (True, total + i, None), 0, n)
        return total, dml.scan(lambda y, _: (2 * y, None), 1, length=n)[0]

    assert [int(x) for x in declare("reference", network, ([], "int64"))(5)] == [10, 32]


def test_a_state_cannot_be_updated_where_a_run_may_not_go():
    builder = dml.GraphBuilder("reference")
    x, total = builder.input("x", ["N"]), builder.state("total", [])
    with pytest.raises(dml.ArgumentError, match="not inside a branch or a loop"):
        dml.cond(x[0] > 0, lambda: builder.update("total", total + 1), lambda: total)
    with pytest.raises(dml.ArgumentError, match="not inside a branch or a loop"):
        dml.scan(lambda y, _: (y, builder.update("total", total + 1)), 0, x)
    builder.output(
        "y", builder.update("total", dml.cond(x[0] > 0, lambda: total + 1, lambda: total))
    )
    context = builder.build().create_context()
    assert [context([x]) for x in (1, -1, 1)] == [1, 1, 2]


def test_a_run_frees_what_later_stages_do_not_read():
    def network(x):
        for _ in range(20):
            x = dml.cond(x[0] > 0, lambda y: y + 1, lambda y: y, x)[::-1]
        return x

    model, x = declare("reference", network, ["N"]), np.ones(2**18, "float32")
    model(x)
    tracemalloc.start()
    try:
        assert model(x)[0] == 21
        assert tracemalloc.get_traced_memory()[1] < 12 * x.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", [(0, 3), (1, 3)])
def test_a_loop_of_kernels_whose_results_are_constant_builds(device, shape):
    builder, x = dml.GraphBuilder(device), noise(*shape)
    sources = builder.input("x", shape), builder.weight("w", x), builder.constant(x)
    for result in builder.build(outputs=[np.unique(y, axis=0) for y in sources])(x):
        np.testing.assert_array_equal(result, x, strict=True)
