import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.numpy_api.dispatch import FUNCTIONS
from graphdsl.numpy_api.ufuncs import UFUNCS
from tests.numpy_api.cases import ANY_SIZE, KNOWN_SIZES, NEWER
from tests.ops.checks import declare, refused
from tests.support import noise


@pytest.mark.parametrize(
    ("call", "phrases"),
    [
        (lambda x: np.median(x), ["np.median", "not supported"]),
        (lambda x: np.sort(x, kind="bubble"), ["np.sort", "kind"]),
        (lambda x: np.linalg.svd(x), ["np.linalg.svd", "not supported"]),
        (lambda x: np.fft.rfft(x), ["np.fft.rfft", "not supported"]),
        (lambda x: np.nextafter(x, 1), ["np.nextafter", "not supported"]),
        (lambda x: np.maximum.accumulate(x), ["np.maximum.accumulate", "not supported"]),
        (lambda x: np.exp(x, out=np.ones((2, 3))), ["np.exp", "out="]),
        (lambda x: np.exp(x, np.ones((2, 3))), ["np.exp", "out="]),
        (lambda x: np.exp(x, where=x > 0, out=None), ["np.exp", "where="]),
        (lambda x: np.add(x, x, dtype="int32"), ["np.add", "dtype=int32"]),
        (lambda x: np.sum(x, 0, None, np.ones(3)), ["np.sum", "out="]),
        (lambda x: np.ones(3).__iadd__(x), ["np.add", "out=", "a = a + x"]),
        (lambda x: x.mean(dim=1), ["np.mean", "dim="]),
        (lambda x: np.zeros_like(x, order="F"), ["np.zeros_like", "order="]),
        (lambda x: np.pad(x, 1, "mean", stat_length=1), ["np.pad", "stat_length="]),
        (lambda x: np.pad(x, 1, "median"), ["np.pad", "'median'"]),
        (lambda x: np.pad(x, -1), ["np.pad", "negative"]),
        (lambda x: np.linalg.norm(x, 2), ["np.linalg.norm", "ord=2"]),
        (lambda x: x.mean(dim=1), ["np.mean", "NumPy calls it axis="]),
        (lambda x: x.view(-1, 3), ["np.ndarray.view", "use .reshape"]),
        (lambda x: np.where(x > 0, x), ["np.where", "both x and y"]),
        (lambda x: np.repeat(x, x.max()), ["np.repeat", "must be one integer", "astype"]),
        (lambda x: np.concatenate([x, x.T]), ["np.concatenate", "[2, 3], [3, 2]"]),
        (lambda x: np.tensordot(x, x[:1], (0, 0)), ["np.tensordot", "differ"]),
        (lambda x: np.dot(x, declare([3])), ["np.dot", "another GraphBuilder"]),
        (lambda x: x.sum(2), ["np.sum", "no axis 2"]),
        (lambda x: np.ones(-1, like=x), ["np.ones", "negative"]),
    ],
)
def test_what_cannot_be_done_is_an_error_with_its_name_and_the_users_line(call, phrases):
    name, *rest = phrases
    with refused(
        dml.GraphDSLError, f"{name} (test_dispatch.py:{call.__code__.co_firstlineno})", *rest
    ):
        call(declare([2, 3]))


def test_a_size_that_a_run_gets_wrong_names_the_users_line():
    largest, line = declare(["N", 3]).max(0), inspect.currentframe().f_lineno
    with refused(dml.ShapeError, f"test_dispatch.py:{line}", "nothing to choose", "N = 0"):
        largest.eval(noise(0, 3))


def test_a_real_function_of_a_symbolic_size_says_what_to_write():
    (size,) = declare(["N"]).shape
    for call in (np.sqrt, np.arange, lambda n: np.minimum(n, 0.5), lambda n: np.float32(2) * n):
        with refused(dml.ArgumentTypeError, "the size N", "like=x"):
            call(size)
    assert np.int64(2) != size


def test_an_array_on_the_left_gives_what_it_does_on_the_right():
    flags = declare([2], dtype="bool")
    assert (np.array([True, False]) + flags).dtype == (flags + np.array([True, False])).dtype


def test_a_view_of_a_double_weight_does_not_drift():
    builder = dml.GraphBuilder("reference")
    x, w = builder.input("x", [2, 3]), builder.weight("w", np.ones((4, 3)))
    results = [x @ w.T, x + w[:2], np.hypot(x, w[0]), np.dot(w, x.T), np.vstack([x, w[0]])]
    assert {result.dtype.name for result in results} == {"float32"}
    assert (x @ w.astype("float64").T).dtype == np.float64


@pytest.mark.slow_on("cuda-sim")
def test_logarithms_and_roots_that_are_whole_come_out_whole(device):
    def exact(function, powers):
        return function(dml.GraphBuilder(device).input("x", powers.shape)).eval(powers).tolist()

    assert exact(np.log2, 2.0 ** np.arange(-60, 60)) == list(range(-60, 60))
    assert exact(np.log10, 10.0 ** np.arange(11)) == list(range(11))
    assert exact(np.cbrt, np.arange(-50.0, 50) ** 3) == list(range(-50, 50))


def test_every_function_is_compared_with_numpy():
    used = set(re.findall(r"[\w.]+", " ".join([*ANY_SIZE, *KNOWN_SIZES, *NEWER.values()])))
    by_another_name = {"lib.stride_tricks.sliding_window_view", "ndarray.view"}
    untested = {name for name in [*FUNCTIONS, *UFUNCS] if f"np.{name}" not in used}
    assert untested == by_another_name


def test_the_manual_lists_exactly_what_is_supported():
    page = (Path(__file__).parents[2] / "docs" / "numpy.md").read_text("utf-8")
    rows = dict(
        re.findall(r"^\| (\w[^|]*) \| (`.*) \|$", page.split("## What is supported")[1], re.M)
    )
    members = set(re.findall(r"`(\w+)`", rows.pop("Methods and attributes")))
    members.add("sort")  # It only says what to write instead.
    assert members == {name for name in dir(np.ndarray) if name[0] != "_"} & set(
        dir(dml.Expression)
    )
    listed = set(re.findall(r"`([\w.]+)`", " ".join(rows.values())))
    assert listed == {*FUNCTIONS, *UFUNCS} - {"ndarray.view"}


def test_astype_keeps_to_the_casting_rule():
    with refused(dml.ArgumentTypeError, "casting='safe' forbids", "int32"):
        declare([2]).astype("int32", casting="safe")
