import numpy as np
import pytest

import graphdsl as dml
from tests.ops.checks import assert_same, declare, refused
from tests.support import assert_close, build, noise, run


@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize("flip_b", [False, True])
def test_gemm_transposes_scales_and_adds(device, flip_a, flip_b):
    a, b, c = noise(2, 1, 5, 7), noise(2, 1, 7, 3), noise(1, 3)
    transforms = [dml.MatrixTransform["TRANSPOSE" if x else "NONE"] for x in (flip_a, flip_b)]
    relu = dml.FusedActivation(dml.OperatorType.ACTIVATION_RELU)
    result = run(
        device,
        lambda a, b, c: dml.gemm(a, b, c, *transforms, 0.5, -2.0, relu),
        *(a.mT if flip_a else a, b.mT if flip_b else b, c),
    )
    assert_close(result, np.maximum(0.5 * a.astype(np.float64) @ b - 2 * c, 0))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((37, 70), (70, 33)),
        ((2, 1, 3, 4), (3, 4, 5)),
        ((6,), (2, 6, 3)),
        ((2, 3, 6), (6,)),
        ((1000,), (1000,)),
        ((3, 0), (0, 2)),
        ((0, 3), (3, 2)),
    ],
    ids=str,
)
def test_matmul_follows_numpy(device, left, right):
    a, b = noise(*left), noise(*right, seed=1)
    assert_close(run(device, lambda a, b: a @ b, a, b), a.astype(np.float64) @ b)


def test_an_array_can_be_the_left_operand(device):
    a, b = noise(3, 4, dtype="float64"), noise(4, 5)
    result = run(device, lambda b: a @ b, b)
    assert result.dtype == np.float32
    assert_close(result, a @ b)


@pytest.mark.parametrize(("dtype", "limit"), [("int8", 100), ("int64", 2**29)])
def test_integer_products_are_exact_and_wrap(device, dtype, limit):
    a, b = np.random.default_rng(0).integers(-limit, limit, (2, 5, 5), dtype)
    assert_same(run(device, dml.matmul, a, b), a @ b)


def test_half_products_are_summed_in_single_precision(device):
    ones = np.ones((2, 4096), np.float16)
    assert_same(run(device, dml.matmul, ones, ones.T), np.full((2, 2), 4096, np.float16))


def test_every_size_of_a_product_can_be_symbolic(device):
    model = build(device, dml.matmul, ["M", "K"], ["K", "N"])
    for m, k, n in [(3, 5, 2), (1, 1, 1), (2, 0, 3), (33, 70, 65)]:
        a, b = noise(m, k), noise(k, n, seed=1)
        assert_close(model(a, b), a.astype(np.float64) @ b)


def test_a_batch_can_exceed_a_grid_dimension(device):
    a, b = noise(65537, 16), noise(16, 2)
    assert_close(run(device, lambda a: a @ b, a), a.astype(np.float64) @ b)


@pytest.mark.parametrize(
    ("operator", "shapes", "phrase"),
    [
        (dml.matmul, [[2, 3], [4, 5]], "[2, 3] has 3 columns, but [4, 5] has 4 rows"),
        (dml.matmul, [[2, 3, 3], [4, 3, 3]], "[2] and [4] do not broadcast"),
        (dml.matmul, [[], [3]], "[] needs at least 1"),
        (dml.gemm, [[3], [3, 3]], "[3] needs at least 2"),
        (dml.gemm, [[2, 3], [3, 4], [2]], "c [2] does not broadcast to [2, 4]"),
        (dml.gemm, [[2, 3], [3, 4], [5, 2, 4]], "c [5, 2, 4] does not broadcast"),
    ],
)
def test_mismatched_matrices_are_refused(operator, shapes, phrase):
    with refused(dml.ShapeError, operator.__name__, phrase):
        operator(*declare(*shapes))
