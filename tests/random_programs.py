"""Seeded programs of nested branches, loops and sizes from data, which also run on arrays."""

from random import Random
from types import SimpleNamespace

import numpy as np

import graphdsl as dml


def _loop(fn, value, count, condition):
    rows = []
    for index in range(count):
        if not condition:
            break
        condition, value, row = fn(np.int64(index), value)
        rows.append(row)
    return value, np.array(rows, "int64")


def _while_loop(cond_fn, body_fn, value):
    while cond_fn(value):
        value = body_fn(value)
    return value


PYTHON = SimpleNamespace(
    cond=lambda condition, first, second: first() if condition else second(),
    scan=lambda fn, carry, xs: _loop(lambda i, x: (True, *fn(x, xs[i])), carry, len(xs), True),
    loop=_loop,
    while_loop=_while_loop,
    size_from=int,
    non_zero=np.nonzero,
)
"""What `dml`'s functions mean, for arrays."""


def random_program(seed, vectors, control=dml):
    """Return some results of int64 vectors. Any value in reach may be used at any depth."""

    def block(seed, pool, depth):
        random, pool = Random(seed), list(pool)
        for _ in range(random.randint(0 if depth else 3, 3 if depth else 5)):
            pool += step(random, pool, depth)
        return [pool[-1], random.choice(pool)]

    def step(random, pool, depth):
        a, b, c = (random.choice(pool[-random.choice([2, 99]) :]) for _ in range(3))
        kind, one, other = (
            random.randrange(13 if depth < 3 else 7),
            random.random(),
            random.random(),
        )

        def inner(*more, seed=one):
            return block(seed, [*pool, *more], depth + 1)

        match kind:
            case 0:
                return [(a * 3 + b.sum()) % 11]
            case 1:
                return [np.concatenate([a, b])[:5]]
            case 2:
                return [a[: control.size_from(b.sum() % 4)]]
            case 3:
                return [np.arange(b.shape[0] + 1, like=a)]
            case 4:
                return [np.arange(control.size_from(a.sum() % 3), like=a) + b.shape[0]]
            case 5:
                return [a[control.non_zero(a % 2)[0]]]
            case 6:
                return [np.broadcast_to(a.sum() % 7, (b.shape[0],))]
            case 7 | 8:
                return list(control.cond(a.sum() % 2 == 0, inner, lambda: inner(seed=other)))
            case 9 | 10:

                def scanned(carry, x):
                    first, second = inner(*carry, (carry[0] + x) % 11)
                    return [second, first], first.sum() % 11

                carry, rows = control.scan(scanned, [a, b], c[:3])
                return [*carry, rows]
            case 11:

                def advance(value):
                    return inner(value[0])[0], value[1] + 1

                return [control.while_loop(lambda x: x[1] < 3, advance, (a, b.sum() % 4))[0]]

        def general(index, value):
            first, second = inner((value + index) % 11)
            return second.sum() % 3 > 0, first, second.sum() % 11

        return list(control.loop(general, a, 2, b.sum() % 4 > 0))

    return block(seed, vectors, 0)
