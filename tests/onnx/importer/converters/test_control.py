import numpy as np
import pytest

import graphdsl as dml
from tests.onnx.support import assert_matches, parse
from tests.support import assert_close, noise

COUNTER = """g (float[N] x) => (float[N] y, float[] rows) {
    y, rows = Loop(limit, yes, x) <
        body = step (int64 i, bool go, float[N] state) => (bool more, float[] next, float[] row) {
            more = Less(i, last)
            count = Cast<to = 1>(i)
            next = Add(state, count)
            row = Mul(next, x)
        }>
}"""


def test_only_the_branch_that_is_taken_has_to_be_supported():
    text = """g (float[N, 2] x) => (float[] y) {
        width = Shape<start = 1>(x)
        narrow = Equal(width, two)
        y = If(narrow) <
            then_branch = yes () => (float[] a) <float gain = {3}> { a = Mul(x, gain) },
            else_branch = no () => (float[] b) { b = Det(x) }>
    }"""
    model = parse(text, two=[2])
    assert list(assert_matches(model, "reference", {"x": noise(3, 2)}).weights) == ["gain"]
    with pytest.raises(dml.UnsupportedError, match="Det 'b' in If 'y'"):
        dml.from_onnx(model, "reference", shapes={"x": [3, 3]})


def squeezing(count, then="Squeeze(part, one)"):
    """What PyTorch writes for `x[:, :count].squeeze(1)`."""
    text = f"""g (float[N, L] x) => (float[] y) {{
        part = Slice(x, zero, count, one)
        width = Shape<start = 1>(part)
        is_one = Equal(width, one)
        y = If(is_one) <
            then_branch = yes () => (float[] a) {{ a = {then} }},
            else_branch = no () => (float[] b) {{ b = Identity(part) }}>
    }}"""
    return parse(text, zero=[0], one=[1], count=[count])


def test_a_condition_that_only_an_empty_tensor_changes_is_checked_on_each_run():
    feeds = [{"x": noise(*shape)} for shape in [(2, 1), (1, 5), (0, 3)]]
    assert_matches(squeezing(1), "reference", *feeds)
    model = dml.from_onnx(squeezing(1, then="ReduceSum(part, one)"), "reference").build()
    with pytest.raises(dml.ShapeError, match="an empty tensor takes the other branch"):
        model(noise(2, 0))


def test_branches_of_different_ranks_are_built_for_the_usual_one():
    assert_matches(squeezing(2), "reference", {"x": noise(3, 2)}, {"x": noise(1, 5)})
    with pytest.raises(dml.ShapeError, match=r"If 'y.*built for else_branch alone.*L = 1"):
        dml.from_onnx(squeezing(2), "reference").build()(noise(3, 1))


def branching(then, otherwise, test="total = ReduceSum<keepdims = 0>(x) c = Greater(total, nil)"):
    text = f"""g (float[N, 2] x) => (float[] y) {{
        {test}
        y = If(c) <
            then_branch = yes () => (float[] a) {{ {then} }},
            else_branch = no () => (float[] b) {{ {otherwise} }}>
    }}"""
    return parse(text, nil=np.float32(0), zero=[0], one=[1], three=[3], far=[7])


def test_a_branch_on_data_runs_only_the_side_that_it_takes(device):
    model = branching("a = Slice(x, zero, one)", "b = Gather(x, far)")
    assert_matches(model, device, {"x": abs(noise(3, 2))}, {"x": -abs(noise(9, 2))})


def test_a_branch_on_a_size_that_ordinary_runs_change():
    model = branching("a = Neg(x)", "b = Abs(x)", "n = Shape<end = 1>(x) c = Less(n, three)")
    assert_matches(model, "reference", *({"x": noise(n, 2)} for n in range(5)))


def test_a_branch_on_whether_a_size_from_data_is_zero():
    test = """s = ReduceSum(x) t = Cast<to = 7>(s) k = Reshape(t, one) part = Slice(x, zero, k)
        n = Shape<end = 1>(part) c = Equal(n, zero)"""
    model = branching("a = Neg(x)", "b = Abs(part)", test)
    assert_matches(model, "reference", *({"x": np.float32([[k, 0], [0, 0]])} for k in range(3)))


def test_a_run_that_data_sends_to_another_rank_raises():
    model = branching("a = ReduceSum<keepdims = 0>(x)", "b = Identity(x)")
    assert_matches(model, "reference", {"x": -abs(noise(3, 2))})
    with pytest.raises(dml.ShapeError, match="this run takes the other"):
        dml.from_onnx(model, "reference").build()(abs(noise(3, 2)))


@pytest.mark.parametrize(("limit", "last"), [(3, 9), (9, 1)])
def test_a_loop_ends_at_its_count_or_its_condition(device, limit, last):
    assert_matches(parse(COUNTER, limit=limit, last=last, yes=True), device, {"x": noise(4)})


@pytest.mark.parametrize(("limit", "last"), [(2**63 - 1, 299), (300, 2**62)])
def test_a_long_loop_is_not_unrolled(limit, last):
    model = parse(COUNTER, limit=limit, last=last, yes=True)
    assert_matches(model, "reference", {"x": np.float32([1, 2])})


def test_a_loop_takes_its_count_and_its_conditions_from_data(device):
    model = parse(COUNTER.replace("x) =>", "x, int64 limit, int64 last, bool yes) =>"))
    built, x = dml.from_onnx(model, device).build(), noise(4)
    cases = [(3, 9, True, 3), (2**63 - 1, 4, True, 5), (-2, 9, True, 0), (5, 9, False, 0)]
    for limit, last, yes, rounds in cases:
        y, rows = built(x, np.int64(limit), np.int64(last), np.bool_(yes))
        states = x + np.arange(rounds).cumsum()[:, None]
        assert_close(y, states[-1] if rounds else x)
        assert_close(rows, states * x)


def test_a_loop_over_a_symbolic_length_that_builds_a_sequence(device):
    text = """g (float[T, 2] x) => (float[] y, float[] stacked, float[] joined, int64 count) {
        shape = Shape(x)
        length = Gather(shape, first)
        items = SplitToSequence<keepdims = 0>(x)
        none = SequenceConstruct(start)
        y, all = Loop(length, yes, start, none) <
            body = step (int64 i, bool go, float[2] h, seq(float[2]) list)
                => (bool more, float[2] next, seq(float[2]) longer) {
                more = Identity(yes)
                item = SequenceAt(items, i)
                at = Unsqueeze(i, zero)
                after = Add(at, one)
                row = Slice(x, at, after)
                table = Mul(row, x)
                top = ReduceMax<keepdims = 0>(table, zero)
                next = Sum(h, item, top)
                long = SequenceInsert(list, next)
                longer = SequenceInsert(long, h)
            }>
        stacked = ConcatFromSequence<axis = 1, new_axis = 1>(all)
        joined = ConcatFromSequence<axis = 0>(all)
        count = SequenceLength(all)
    }"""
    model = parse(text, first=0, zero=[0], one=[1], yes=True, start=np.float32([1, 2]))
    builder = assert_matches(model, device, {"x": noise(1, 2)}, {"x": noise(5, 2)})
    assert builder.outputs["stacked"].shape == (2, 2 * builder.inputs["x"].shape[0] + 1)


@pytest.mark.parametrize("start", [1.0, [1.0]])
def test_the_first_round_may_broadcast_a_carried_value(start):
    text = """g (float[T, 3] x, int64 count) => (float[] y, float[] rows) {
        y, rows = Loop(count, yes, start) <
            body = step (int64 i, bool go, float[] a) => (bool more, float[] b, float[] row) {
                more = Identity(go)
                item = Gather(x, i)
                row = ReduceSum<keepdims = 0>(a)
                b = Add(a, item)
            }>
    }"""
    model = parse(text, yes=True, start=np.float32(start))
    feeds = [{"x": noise(4, 3), "count": np.array(count)} for count in (1, 4)]
    builder = assert_matches(model, "reference", *feeds)
    with pytest.raises(dml.ShapeError, match="needs at least one round"):
        builder.build()(noise(4, 3), np.int64(0))


def test_a_carried_value_may_grow():
    text = """g (float[N] x) => (float[] y) {
        y = Loop("", yes, x) <body = step (int64 i, bool go, float[] a) => (bool more, float[] b) {
            b = Concat<axis = 0>(a, x)
            total = ReduceSum<keepdims = 0>(b)
            more = Less(total, most)
        }>
    }"""
    model = parse(text, yes=True, most=np.float32(10))
    assert_matches(model, "reference", {"x": np.float32([1, 2])}, {"x": np.float32([20])})


@pytest.mark.parametrize("length", [3, "T"])
def test_a_scan_follows_its_axes_and_directions(device, length):
    text = """g (float[N] start, float[N, T] x) => (float[N] total, float[N, T] sums) {
        total, sums = Scan(start, x) <
            num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = step (float[N] before, float[N] item) => (float[N] after, float[N] row) {
                after = Add(before, item)
                row = Identity(after)
            }>
    }"""
    feed = {"start": noise(2), "x": noise(2, 3)}
    assert_matches(parse(text), device, feed, shapes={"x": ["N", length]})


@pytest.mark.parametrize("split", ["<keepdims = 0, axis = 1>(x)", "<axis = 1>(x, two)"])
def test_sequences_inside_a_model(split):
    text = f"""g (float[N, 5] x) => (float[] y, int64 count) {{
        parts = SplitToSequence{split}
        first = SequenceAt(parts, zero)
        shorter = SequenceErase(parts, zero)
        inserted = SequenceInsert(shorter, first, back)
        longer = SequenceInsert(inserted, first)
        negated = SequenceMap(longer) <body = f (float[] a) => (float[] b) {{ b = Neg(a) }}>
        y = ConcatFromSequence<axis = -1>(negated)
        count = SequenceLength(longer)
    }}"""
    model = parse(text, zero=np.int64(0), two=np.int64(2), back=np.int64(-1))
    assert_matches(model, "reference", {"x": noise(3, 5)})


@pytest.mark.parametrize("limit", ["limit", "five", '""'])
def test_the_bodys_condition_ends_a_loop_that_has_no_first_one(limit):
    text = COUNTER.replace("x) =>", "x, int64 limit) =>").replace("limit, yes", f'{limit}, ""')
    feed = {"x": noise(4), "limit": np.array(5)}
    assert_matches(parse(text, five=5, last=1), "reference", feed)


def test_a_loop_cannot_pass_one_sequence_on_as_another():
    text = """g (float[2] x, int64 n) => (float[] y) {
        p = SequenceConstruct(x)
        q = SequenceConstruct(x, x)
        u, v = Loop(n, yes, p, q) <
            body = step (int64 i, bool go, seq(float[2]) a, seq(float[2]) b)
                => (bool more, seq(float[2]) c, seq(float[2]) d) {
                more = Identity(go)
                c = SequenceInsert(b, x)
                d = Identity(a)
            }>
        y = ConcatFromSequence<axis = 0>(u)
    }"""
    with pytest.raises(dml.UnsupportedError, match="can only append to a sequence"):
        dml.from_onnx(parse(text, yes=True), "reference")


@pytest.mark.parametrize("length", [3, "N"])
def test_what_pytorch_writes_for_unbind_drops_the_axis(length):
    text = f"""g (float[{length}, 2] x) => (float[] y) {{
        parts = SplitToSequence<keepdims = 0>(x, one)
        y = SequenceAt(parts, one)
    }}"""
    assert_matches(parse(text, one=1), "reference", {"x": noise(3, 2)})


def test_two_branches_each_guard_their_own_use_of_a_size():
    branch = """If(c) <
        then_branch = yes () => (float[] a) { a = OneHot(places, k, values) },
        else_branch = no () => (float[] b) { b = Identity(x) }>"""
    text = f"""g (float[1, 2] x, int64 k) => (float[] y, float[] z) {{
        c = Greater(k, zero) y = {branch} z = {branch}
    }}"""
    model = parse(text, zero=0, places=[1], values=np.float32([0, 5]))
    assert_matches(model, "reference", *({"x": noise(1, 2), "k": np.array(k)} for k in (3, -1)))
