import numpy as np
import pytest
from einops.array_api import pack, rearrange, reduce, repeat, unpack

from tests.ops.checks import declare
from tests.support import assert_close, build, noise


def with_einops(x):
    packed, shapes = pack([x, x[:, 0], x[:, :, 0]], "n * w")
    return [
        rearrange(x, "n c (h p) (w q) -> n (h w) (p q c)", p=2, q=2),
        rearrange([x, 2 * x], "two n c h w -> n (two c) h w"),
        repeat(x, "n c h w -> n c (h 2) w k", k=3),
        *(reduce(x, "n c (h 2) w -> n h c", how) for how in ("mean", "max", "min", "sum", "prod")),
        reduce(x > 0, "n ... -> n", "any"),
        packed,
        *unpack(packed, shapes, "n * w"),
    ]


@pytest.mark.parametrize("shape", [(2, 3, 4, 6), ("N", 3, "H", "W")], ids=["known", "symbolic"])
def test_einops_works_on_expressions(shape):
    x = noise(2, 3, 4, 6)
    for result, expected in zip(
        build("reference", with_einops, shape)(x), with_einops(x), strict=True
    ):
        assert_close(result, expected)


def test_operators_that_einops_declares_have_the_users_line():
    x = declare([2, 3])
    rearrange(x, "a b -> b a")
    assert next(x._scope.graph.operators()).location.startswith("test_namespace.py:")


def test_code_for_the_array_api_runs_unchanged():
    def standardize(x):
        xp = x.__array_namespace__()
        x = xp.astype(xp.asarray(x), xp.float32) * xp.asarray([1.0, 2.0], dtype=xp.float32)
        spread = xp.std(x, axis=0, correction=1) + xp.finfo(x.dtype).eps
        return xp.concat([x / spread, xp.linalg.vector_norm(x, axis=1, keepdims=True)], axis=1)

    x = np.int32([[1, 2], [3, 5], [0, -4]])
    assert_close(build("reference", standardize, x)(x), standardize(x))
