"""Seeded networks of matrices with weights, states and control flow, which also run on arrays.

Elements are small whole floats, so every device must give exactly NumPy's results.
"""

from random import Random

import numpy as np

import graphdsl as dml

WIDTH = 3
TABLE = np.arange(WIDTH**2, dtype="float32").reshape(WIDTH, WIDTH) % 5


def _size(x, like):
    return np.array(x, "int64", like=like)


def _whole(x):
    return x.sum().astype("int64")


def _scan(fn, carry, xs, reverse):
    rows = []
    for x in xs[:: -1 if reverse else 1]:
        carry, row = fn(carry, x)
        rows.append(row)
    return carry, np.array(rows[:: -1 if reverse else 1], "float32").reshape(-1, WIDTH, WIDTH)


def _while_loop(cond_fn, body_fn, value):
    while cond_fn(value):
        value = body_fn(value)
    return value


def _cond(condition, first, second):
    return first() if condition else second()


def _masked(a, b, _):
    mask = a[:, 0] > b.sum() % 4
    return a[mask] + (a * 2 % 3)[mask]


def _scattered(a, b, _):
    places = np.argsort(a[:, 1], stable=True)
    return (a[places] + np.cumsum(a, 0) + b.sum()) % 5


PLAIN = [
    lambda a, b, square: (a * 2 + b.sum(0)) % 5,
    lambda a, b, square: a @ square % 5,
    lambda a, b, square: (a @ b.T) @ b % 5,
    lambda a, b, square: a.T @ a % 5,
    lambda a, b, square: square.T,
    lambda a, b, square: a[::-1, ::-1],
    lambda a, b, square: a[1::2],
    lambda a, b, square: a.T.reshape(a.shape),
    lambda a, b, square: np.concatenate([a, b])[-5:],
    lambda a, b, square: np.broadcast_to(square[1], a.shape),
    lambda a, b, square: np.broadcast_to(b.sum(0) % 5, a.shape),
    lambda a, b, square: np.ones(a.shape, "float32", like=a),
    lambda a, b, square: a + (_size(b.shape[0], a) > 1),
    lambda a, b, square: a[_whole(b) % 5 - 2 :],
    lambda a, b, square: a[: _size(b.shape[0], a) * 2 // 3],
    lambda a, b, square: np.pad(a, ((_whole(b) % 2, 0), (0, 0)))[:5],
    lambda a, b, square: np.roll(a, _whole(b) % 5 - 2, 0),
    lambda a, b, square: np.unique(a, axis=0),
    lambda a, b, square: np.sort(a, 0),
    lambda a, b, square: np.repeat(a, a[:, 2].astype("int64") % 3, 0)[:5],
    _masked,
    _scattered,
]
"""Each takes two matrices of `WIDTH` columns and any number of rows, and one that is square."""


def random_network(seed, matrices, squares):
    """Return some results of `matrices` and of `squares`, which have `WIDTH` rows too."""
    is_declared = isinstance(matrices[0], dml.Expression)
    cond, scan, while_loop = (
        (dml.cond, lambda *x: dml.scan(*x[:3], reverse=x[3]), dml.while_loop)
        if is_declared
        else (_cond, _scan, _while_loop)
    )
    by_size = [_size(x.shape[0], x) > 1 for x in matrices]

    def block(seed, pool, flags, depth):
        random, pool, flags = Random(seed), list(pool), list(flags)
        for _ in range(random.randint(0, 2) if depth else random.randint(3, 5)):
            pool += step(random, pool, flags, depth)
        return [pool[-1], random.choice(pool)]

    def step(random, pool, flags, depth):
        a, b, c = (random.choice(pool[-random.choice([2, 99]) :]) for _ in range(3))
        square, one, other = random.choice(squares), random.random(), random.random()
        flags.append(random.choice([*flags, *[_whole(c) % 2 == 0] * len(flags)]))
        flag = flags[-1]

        def inner(*more, seed=one):
            return block(seed, [*pool, *more], flags, depth + 1)

        match random.randrange(9 if depth < 2 else 5):
            case 0:
                return [np.where(flag, a, 4 - a % 5)]
            case 5 | 6:
                return list(cond(flag, inner, lambda: inner(seed=other)))
            case 7:

                def scanned(carry, x):
                    first, second = inner((carry[0] + x) % 5, carry[1])
                    rows = [
                        square,
                        square.T,
                        second.T @ second % 5,
                        np.broadcast_to(x, TABLE.shape),
                    ]
                    return [second, first], Random(other).choice(rows)

                carry, rows = scan(scanned, [a, b], c[:3], one < 0.5)
                return [*carry, rows[:, 0], rows.reshape(-1, WIDTH)[:5]]
            case 8:

                def advance(value):
                    return inner(value[0])[0], value[1] + 1, value[1] < 1

                return [while_loop(lambda x: x[2], advance, (a, _whole(b) % 3, flag))[0]]
        return [random.choice(PLAIN)(a, b, square)]

    results = block(seed, [*squares, *matrices], by_size, 0)
    return [*results, block(seed + 0.5, results, by_size, 1)[0]]
