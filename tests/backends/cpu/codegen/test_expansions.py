import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cpu.codegen.angles import Shortcut
from graphdsl.backends.cpu.codegen.expansions import expand
from graphdsl.ir.functions import MATHS
from graphdsl.ir.interpreter import compute
from graphdsl.ir.primitives import Map, each_element
from graphdsl.ir.scalar import call, select
from graphdsl.ir.tensor import Tensor
from tests.support import assert_close, noise, run

SPECIAL = np.float32([0, 1e-45, 1e-38, 0.5, 1, 2, 3, 2**24 - 1, 2**24, 3e38, np.inf, np.nan])
SPECIAL = np.concatenate([SPECIAL, -SPECIAL])
ULPS = {
    "acos": 4,
    "acosh": 3,
    "asin": 4,
    "asinh": 3,
    "atanh": 3,
    "tan": 0.6,
    "atan": 2,
    "cos": 0.6,
    "cosh": 3,
    "erf": 4,
    "exp": 1.5,
    "expm1": 2,
    "log": 1,
    "log1p": 1.5,
    "sin": 0.6,
    "sinh": 3,
    "tanh": 3,
}
DOUBLE_ULPS = ULPS | {"cos": 3, "sin": 3, "tan": 5}


def unfused(name, *arrays):
    """As on a processor with no fused multiply-add."""
    sources = {Tensor(f"x{i}", x.shape, x.dtype): x for i, x in enumerate(arrays)}
    formula = expand(node := call(name, *map(each_element, sources)))
    if isinstance(formula, Shortcut):
        usual, is_rare, rare = formula
        formula = select(is_rare, node if rare is None else rare, usual)
    output = Tensor("y", arrays[0].shape, arrays[0].dtype)
    return compute(Map("", (output,), (formula,)), sources, {})[0]


def compiled(name, *arrays):
    return run("cpu", getattr(dml, name), *arrays)


def exactly(name, *arrays):
    """In a wider type, if there is one. `erf` has none, but C's is within an ulp."""
    wide = np.longdouble if arrays[0].dtype == np.float64 and name != "erf" else np.float64
    return MATHS[name](*(x.astype(wide) for x in arrays))


def assert_within(ulps, evaluate, name, *arrays):
    with np.errstate(all="ignore"):
        result, exact = evaluate(name, *arrays), exactly(name, *arrays)
        rounded = exact.astype(result.dtype)
    ulps += exact.itemsize == result.itemsize
    finite, number = np.isfinite(rounded), ~np.isnan(rounded)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(result[number]), np.signbit(rounded[number]))
    assert np.max(abs(result[finite] - exact[finite]) / np.spacing(abs(rounded[finite]))) <= ulps


@pytest.mark.parametrize("evaluate", [unfused, compiled])
@pytest.mark.parametrize("name", ULPS)
def test_polynomials_are_within_a_few_units_in_the_last_place(name, evaluate):
    everywhere = np.arange(0, 2**32, 65_537).astype(np.uint32).view(np.float32)
    usual = np.linspace(-110, 88.7, 200_001, dtype=np.float32)
    assert_within(ULPS[name], evaluate, name, np.concatenate([everywhere, usual, SPECIAL]))


@pytest.mark.parametrize("evaluate", [unfused, compiled])
@pytest.mark.parametrize("name", ULPS)
def test_float64_is_within_a_few_units_in_the_last_place_too(name, evaluate):
    everywhere = np.random.default_rng(0).integers(0, 2**64, 20_000, np.uint64).view(np.float64)
    usual = [np.linspace(-end, end, 20_001) for end in (1.001, 7, 45, 750, 2**21)]
    near_one = 1 + np.outer([-1, 1], np.geomspace(1e-16, 1, 999)).ravel()
    x = np.concatenate([everywhere, *usual, near_one, SPECIAL, [5e-324, 710.4, 1.7e308, -1.7e308]])
    assert_within(DOUBLE_ULPS[name], evaluate, name, x)


@pytest.mark.parametrize("evaluate", [unfused, compiled])
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_angles_are_reduced_exactly_beside_multiples_of_a_right_angle(name, evaluate):
    nearest_of_all = 16367173 * 2.0**72
    x = np.float32([*(np.arange(20_000) * np.pi / 2), nearest_of_all, 2 * nearest_of_all])
    assert_within(0.6, evaluate, name, np.concatenate([x, -x]))
    x = np.arange(0, 700_000, 3) * np.pi / 2
    assert_within(0.6, evaluate, name, np.float32(x))
    assert_within(DOUBLE_ULPS[name], evaluate, name, x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_large_angle_does_not_change_its_neighbours(dtype):
    x = noise(999, dtype=dtype) * 9
    mixed = np.where(np.arange(999) % 3, x, 1e30).astype(dtype)
    np.testing.assert_array_equal(compiled("sin", mixed)[1::3], compiled("sin", x)[1::3])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_remainders_are_exact(dtype):
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    y = np.append(noise(50_000, dtype=dtype), np.nextafter(np.ones(999, dtype), 0))
    multiples = y * np.floor(2 ** random.uniform(0, 30, y.size)).astype(dtype)
    x = np.concatenate(
        [multiples, *(np.nextafter(multiples, 9e9 * end) for end in (-1, 1)), y[::-1]]
    )
    ends = np.array([*SPECIAL, limits.max, limits.max / 3, limits.smallest_subnormal * 7], dtype)
    x, y = (
        np.append(a, b) for a, b in zip((x, np.tile(y, 4)), np.meshgrid(ends, ends), strict=True)
    )
    with np.errstate(invalid="ignore"):
        result, expected = run("cpu", np.fmod, x, y), np.fmod(x, y)
    np.testing.assert_array_equal(result, expected)
    assert (np.signbit(result) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("evaluate", [unfused, compiled])
def test_powers_are_accurate_from_the_denormals_to_overflow(evaluate):
    generator = np.random.default_rng(0)
    x = np.float32([*np.geomspace(1e-45, 3e38, 20_000), *generator.uniform(0.5, 2, 20_000)])
    y = np.float32(generator.uniform(-155, 130, x.size) / np.log2(x))
    assert_within(0.6, evaluate, "pow", np.append(x, -x), np.append(y, np.rint(y)))


@pytest.mark.parametrize("evaluate", [unfused, compiled])
def test_powers_have_the_special_values_of_c(evaluate):
    assert_within(0.6, evaluate, "pow", *(x.ravel() for x in np.meshgrid(SPECIAL, SPECIAL)))


@pytest.mark.parametrize("evaluate", [unfused, compiled])
def test_the_angle_of_a_point_is_accurate_and_has_the_special_values_of_c(evaluate):
    y, x = (x.ravel() for x in np.meshgrid(SPECIAL, SPECIAL))
    y, x = np.append(y, noise(200_000) ** 3), np.append(x, noise(200_000, seed=1))
    assert_within(2.5, evaluate, "atan2", y, x)
    assert_within(2.5, evaluate, "atan2", np.float64(y), np.float64(x))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("target", ["int32", "uint32", "int64", "uint64"])
def test_a_cast_to_a_wide_integer_saturates(dtype, target):
    powers = np.array([2**31, 2**32, 2**63, 2**64], dtype)
    x = np.array([*powers, *np.nextafter(powers, 0), 0.5, 1.9, 3e38, np.inf, np.nan], dtype)
    x, limits = np.append(x, -x), np.iinfo(target)
    expected = [min(max(int(y), limits.min), limits.max) for y in np.nan_to_num(x)]
    assert run("cpu", lambda x: x.astype(target), x).tolist() == expected


def test_a_copy_keeps_every_bit_of_every_half():
    bits = np.arange(2**16, dtype=np.uint16)[1:]
    flipped = run("cpu", lambda x: x[::-1], bits.view(np.float16))
    np.testing.assert_array_equal(flipped.view(np.uint16), bits[::-1])


def test_exact_powers_are_exact():
    x, y = (x.ravel() for x in np.meshgrid(np.arange(-15, 16), np.arange(7)))
    np.testing.assert_array_equal(compiled("pow", np.float32(x), np.float32(y)), x**y)


def test_the_tail_of_gelu_is_exactly_zero():
    assert not run("cpu", dml.activation_gelu, np.float32([-6, -100, -1e30])).any()


def test_polynomials_carry_nan_and_infinity():
    x = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30])
    tanh, sigmoid = run("cpu", lambda x: (dml.activation_tanh(x), dml.activation_sigmoid(x)), x)
    np.testing.assert_array_equal(tanh, [np.nan, 1, -1, 1, -1])
    np.testing.assert_array_equal(sigmoid, [np.nan, 1, 0, 1, 0])


def test_every_half_widens_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(run("cpu", lambda x: x.astype("float32"), halves), halves)


def test_rounding_to_half_is_numpys_at_every_tie_and_beside_it():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    x = np.concatenate(
        [ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [np.inf, np.nan, 1e9]]
    )
    x = np.concatenate([x, -x]).astype(np.float32)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(
            run("cpu", lambda x: x.astype("float16"), x), x.astype(np.float16)
        )


@pytest.mark.parametrize("function", [dml.erf, dml.tanh, dml.sin])
def test_a_long_chain_of_expanded_functions_builds(function):
    def network(x):
        for _ in range(100):
            x = function(x)
        return x

    x = np.linspace(-2, 2, 8, dtype=np.float32)
    assert_close(run("cpu", network, x), run("reference", network, x))
