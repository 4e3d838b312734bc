"""Networks with sizes from data, branches and loops, for the tests of everything that takes one."""

import numpy as np

import graphdsl as dml
from tests.support import noise

MATRIX = noise(4, 4) / 2


def cut(builder, x, n):
    size = dml.size_from(n)
    kept = x[:size] @ builder.weight("w", MATRIX)
    return kept, np.arange(2 * size + 1, like=x), np.ones((size, 2), like=x)


def branch(builder, x, n):
    """The first arm reads outside `x` unless it is taken, and the arms' sizes differ."""
    w, inside = builder.weight("w", MATRIX), n < x.shape[0]
    y, mark = dml.cond(inside, lambda: (x[n][None] @ w, 1), lambda: (dml.exp(x), x.shape[0]))
    return y.reshape(-1) * 2, mark


def scanned(builder, x, n):
    w = builder.weight("w", MATRIX)

    def step(state, row):
        state = np.tanh(state @ w.T + row)
        return state, (state, x[:, 0] * row[1])

    last, (states, products) = dml.scan(step, np.ones(4), x)
    return last, states, products


def backwards(builder, x, n):
    return dml.scan(lambda total, row: (total + row,) * 2, np.zeros(4), x, reverse=True)


def counted(builder, x, n):
    return dml.scan(lambda y, _: (y * 2, y.T), x, length=dml.size_from(n))


def growing(builder, x, n):
    w = builder.weight("w", MATRIX)

    def grow(value):
        rows, left = value
        return np.concatenate([rows, (rows.sum(0, keepdims=True) + 1) @ w]), left - 1

    rows, _ = dml.while_loop(lambda value: value[1] > 0, grow, (x, n))
    return (rows[1:],)


def nested(builder, x, n):
    """A value from outside is shared by an arm, a loop in the other arm, and an output."""
    shared = abs(x).sum(0) + 1

    def step(total, row):
        def repeated():
            length = dml.size_from((row > 0).sum() + n)
            return dml.scan(lambda y, _: (y / 2 + shared, None), total, length=length)[0]

        with builder.scope("choice"):
            total = dml.cond(row[0] > 0, repeated, lambda: total - shared * row)
        return total, total > 0

    with builder.scope("outer"):
        return *dml.scan(step, shared, x), shared


def passed_on(builder, x, n):
    """Arms and a body that compute nothing."""
    a, b = dml.cond(n > 1, lambda: (x, builder.weight("w", MATRIX)), lambda: (x[:1], MATRIX.T))
    return a, *dml.scan(lambda pair, _: (pair[::-1], None), (b, -b), length=3)[0]


def limited(builder, x, n):
    """A loop with a count and a condition, which stacks rows and reads the number of its round."""

    def step(index, y):
        return index + 1 < n, y[1:] * 2, (y.sum(0) + index, x[:, 1])

    last, (sums, columns) = dml.loop(step, x, 4, n > 0, name="halving")
    return last.reshape(2 * last.shape[0], 2), sums, columns


NETWORKS = [limited, cut, branch, scanned, backwards, counted, growing, nested, passed_on]
FEEDS = [{"x": noise(rows, 4), "n": np.array(n)} for rows, n in [(5, 2), (3, 0), (0, 3), (2, 7)]]


def declare(network, device="reference", dtype="float32"):
    builder = dml.GraphBuilder(device)
    x, n = builder.input("x", ["N", 4], dtype), builder.input("n", [], "int64")
    for number, result in enumerate(network(builder, x, n)):
        builder.output(f"y{number}", result)
    return builder
