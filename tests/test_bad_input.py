"""What a careless user might do, across the packages. `stress.arguments` tries much more."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import graphdsl as dml
from tests.ops.checks import assert_same, declare, refused
from tests.support import assert_close, build, noise


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[::-1], lambda x: x.view(np.int32)])
def test_out_may_not_overlap_an_input_even_if_that_is_copied(device, view):
    x = noise(2, 3)
    with refused(dml.ArgumentError, "overlaps an input"):
        build(device, abs, x)(view(x), out=x)
    assert_same(x, noise(2, 3))


@pytest.mark.parametrize("strides", [(0, 4), (12, 0), (4, 4), (8, 4)])
def test_out_may_not_overlap_itself(strides):
    out = as_strided(np.zeros(6, np.float32), (2, 3), strides)
    with refused(dml.ArgumentError, "overlaps itself"):
        build("reference", abs, out)(noise(2, 3), out=out)


def test_out_may_interleave_its_rows():
    out = as_strided(np.zeros(8, np.float32), (2, 3), (12, 8))
    assert_same(build("reference", abs, out)(noise(2, 3), out=out), abs(noise(2, 3)))


def test_masked_values_are_not_read_as_data():
    model = build("reference", abs, [2])
    assert model(np.ma.masked_equal([-1, 2], 9)).tolist() == [1, 2]
    with refused(dml.ArgumentError, "'x0'", "masked", "filled"):
        model(np.ma.masked_equal([-1, 9], 9))


def test_an_input_too_large_to_pack_is_the_librarys_error():
    with refused(dml.OutOfMemoryError, "'x0'"):
        build("reference", abs, ["N"])(np.broadcast_to(np.float32(1), 2**60))


def test_offsets_never_wrap_round_at_the_sizes_of_a_run(device):
    def network(x, like):
        return dml.tile(x, [like.shape[1] * 2**20])[-1]

    model = build(device, network, ["N"], [0, "M"])
    assert model([1, 2, 3], np.zeros((0, 1))) == 3
    with refused(dml.ShapeError, "tile", "too large", "M = "):
        model([1, 2, 3], np.zeros((0, 2**43)))


def test_a_dict_is_not_taken_for_the_list_of_its_keys():
    with refused(dml.ArgumentTypeError, "must be a list"):
        dml.tile(declare([2, 3]), {0: 2, 1: 4})


@pytest.mark.parametrize("misuse", [np.asarray, float, int, lambda x: x.__setitem__(0, 1)])
def test_an_expression_is_not_an_array(misuse):
    with refused(dml.ArgumentTypeError, "'x0'"):
        misuse(declare([1]))


@pytest.mark.parametrize(
    "misuse",
    [int, float, range, lambda n: n / 2, lambda n: 0.5 * n, lambda n: n**2, lambda n: n > 1],
)
def test_a_symbolic_size_says_what_it_allows(misuse):
    with refused(dml.ArgumentTypeError, "size N", "only + - * // %"):
        misuse(declare(["N"]).shape[0])


def test_a_symbolic_size_still_meets_an_expression_on_either_side():
    model = build("reference", lambda x: (x.shape[0] / x, x.shape[0] > x), ["N"])
    assert [x.tolist() for x in model([1, 4])] == [[2, 0.5], [True, False]]


@pytest.mark.parametrize("name", ["\ud800", "nul\0", "*/ #error\n", '"%0 = \\', "../../x"])
def test_any_name_works_in_any_kind_of_kernel(device, name, tmp_path):
    builder = dml.GraphBuilder(device)
    x = builder.input(name, ["N", 3])
    y = dml.take(x, [2, 0], 1, name=f"{name}a")
    y = dml.matmul(y, builder.weight(f"{name}b", noise(2, 4)), name=f"{name}c")
    builder.output(name, dml.cumulative_summation(y, 1, name=f"{name}d"))
    builder.build().save(tmp_path / "model")
    result = dml.load(tmp_path / "model", device).run({name: noise(5, 3)})[name]
    assert_close(result, (noise(5, 3)[:, [2, 0]] @ noise(2, 4)).cumsum(1))
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_bytes_may_pass_two_gigabytes_while_elements_do_not(device):
    if device.name == "cuda-sim":
        pytest.skip("the simulator needs several copies of the tensor")
    x = np.zeros((2**14 + 1, 2**15), np.float32)  # Pages that are never touched take no memory.
    x[:: 2**13, -8:] = noise(3, 8)

    def network(x):
        corner = x[:: 2**13, -8:]
        return corner @ noise(8, 4), dml.reduce_sum(corner, [1]), dml.take(x[:, -1], [-1])

    expected = noise(3, 8) @ noise(8, 4), noise(3, 8).sum(1), noise(3, 8)[-1:, -1]
    for pair in zip(build(device, network, x)(x), expected, strict=True):
        assert_close(*pair)
