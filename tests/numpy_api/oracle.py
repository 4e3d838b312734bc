"""Evaluates one line of NumPy code on arrays and on expressions, and compares the results."""

import contextlib
import functools
import warnings
import zlib

import numpy as np
import pytest

import graphdsl as dml

OPERANDS = {
    "x": ("ABC", "float32"),
    "y": ("ABC", "float32"),
    "m": ("BC", "float32"),
    "q": ("CC", "float32"),
    "v": ("C", "float32"),
    "w": ("B", "float32"),
    "s": ("", "float32"),
    "f": ("ABC", "special"),
    "g": ("ABC", "special"),
    "h": ("ABC", "float16"),
    "i": ("ABC", "int32"),
    "j": ("BC", "int32"),
    "u": ("ABC", "uint8"),
    "b": ("ABC", "bool"),
    "c": ("BC", "bool"),
}
"""The axes and the type of each name that a line may use. "special" is float32 with odd values."""
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 7, -7])
SIZES = [(3, 4, 5), (2, 1, 3), (4, 3, 2), (1, 2, 1), (2, 0, 3)]


def sample(name, sizes, rng):
    axes, kind = OPERANDS[name]
    shape = [sizes["ABC".index(axis)] for axis in axes]
    match kind:
        case "special":
            return rng.choice(SPECIAL, shape)
        case "int32" | "uint8" | "bool":
            least, most = {"int32": (-9, 10), "uint8": (0, 256), "bool": (0, 2)}[kind]
            return rng.integers(least, most, shape).astype(kind)
    return np.asarray(rng.standard_normal(shape), kind)


def random_arguments(rng):
    """The other names that a line may use. Axes are among those of `x`."""
    first, second, third = (int(axis - 3 * rng.integers(2)) for axis in rng.permutation(3))
    choices = [None, first, first, (first, second), (first, second, third), ()]
    return {
        "np": np,
        "windows": np.lib.stride_tricks.sliding_window_view,
        "axis": first,
        "other": second,
        "axes": choices[rng.integers(len(choices))],
        "keep": bool(rng.integers(2)),
        "k": int(rng.integers(-4, 5)),
        "n": int(rng.integers(4)),
    }


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def declared(line, sizes, arguments, device="reference"):
    """A builder with the line's results as outputs. `sizes` may be the symbols "ABC"."""
    builder = dml.GraphBuilder(device)
    for name in OPERANDS.keys() & set(names_in(line)):
        axes, kind = OPERANDS[name]
        shape = [sizes["ABC".index(axis)] for axis in axes]
        builder.input(name, shape, kind.replace("special", "float32"))
    for place, result in enumerate(as_tuple(eval(compiled(line), arguments | builder.inputs))):
        builder.output(f"result{place}", result)
    return builder


@functools.cache
def compiled(line):
    return compile(f"({line})", "<line>", "eval")


def names_in(line):
    return compiled(line).co_names


def assert_like_numpy(result, expected, note=""):
    """NumPy's shape, values and type, but with float32 where NumPy drifts to float64."""
    expected = np.asarray(expected)
    if expected.dtype == np.float64 and "float64" not in note:
        expected = expected.astype(np.float32)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype), note
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(result, expected, note)
        return
    bound = 1e-2 if expected.dtype == np.float16 else 1e-5
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(result, expected, bound, bound * min(scale, 10), err_msg=note)


def assert_follows_numpy(line, *, symbolic=True, device="reference", rounds=2, sizes=SIZES):
    """Compare at known sizes, and with one model at symbolic ones. Raise wherever NumPy does."""
    rng, answers = np.random.default_rng(zlib.crc32(line.encode())), 0
    is_random = bool({"axis", "other", "axes", "keep", "k", "n"} & set(names_in(line)))
    for turn in range(rounds if is_random else 1):
        arguments, shared = random_arguments(rng), None
        for place, actual in enumerate(sizes):
            arrays = {x: sample(x, actual, rng) for x in names_in(line) if x in OPERANDS}
            note = f"{line} at {actual} with {list(arguments.items())[2:]}"
            try:
                with quietly():
                    expected = as_tuple(eval(compiled(line), arguments | arrays))
            except ZeroDivisionError:  # `np.average` finds that in the data, where we give NaN.
                continue
            except (ValueError, IndexError):
                expected = None
            for shape in [actual] * (place == turn or not symbolic) + ["ABC"] * symbolic:
                with pytest.raises(dml.GraphDSLError) if expected is None else quietly():
                    if shape == actual:
                        model = declared(line, shape, arguments, device).build()
                    else:
                        model = shared = shared or declared(line, shape, arguments, device).build()
                    results = model.run(arrays).values()
                for result, wanted in zip(results, expected, strict=True) if expected else ():
                    assert_like_numpy(result, wanted, note)
                    answers += 1
    assert answers, "NumPy refused every case"
