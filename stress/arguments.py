"""Gives each parameter of everything public each of many wrong values.

A call may work or raise a GraphDSLError. Anything else is a failure, and so is a warning or a hang.
What an operator accepts is also built and run, and compared with the reference. It is then run on
extreme data, where a stray access ends this process: the CPU's buffers lie between guard pages.
"""

import argparse
import collections
import contextlib
import inspect
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import graphdsl as dml
from graphdsl.builder import builder_of, graph_of
from graphdsl.ir.index import Symbol
from graphdsl.ir.size_limits import interpreter_cost
from graphdsl.ir.tensor import Array, DType
from graphdsl.ops.core.expression import tensor_of
from stress.guard_pages import SIDES, guard_pages
from stress.sound_calls import DATA, SoundCall, operator_call, operator_names, other_calls

_SECONDS = 5
_MOST_EFFORT = 10**6
"""A window of 2**31 elements is valid, but would take all the memory to interpret."""


class HangError(BaseException):
    """Not an Exception, so that the library cannot mistake it for a refusal."""


def wrong_values() -> list[Any]:
    """A function stands for the expression that it declares on the call's builder."""
    shapes: list[list[Any]] = [[], [0], [3], [4, 0], ["N"], ["N", "C", "H", "W"], [1, 4, 0, 6]]
    return [
        *(None, True, 0, -1, 3, -(2**63), 2**31, 2**62, 10**400, 0.5, -2.5, 1e300, np.nan, np.inf),
        *(1j, "", "x", "N", "no\0name", "\ud800", b"x", ..., object(), int, slice(0, 9, 0), {1, 2}),
        *([], [0], [0, 0], [-1, -1], [9, 9], [2**40] * 2, [0.5, 0.5], [np.nan] * 2, [None] * 2),
        *(
            ["N", "M"],
            [[1, 2], [3]],
            [[1, 2], [3, 4]],
            [1] * 4,
            [1] * 70,
            {},
            {0: 1},
            {0: 1, "a": 1},
        ),
        *({"x": None}, {"x": [1, 2]}, {"x": "N"}, {"w": 1}, {"N": -1}, {"N": 0.5}, {"y": 0}),
        *(np.array(2), np.array([1, 2]), DATA.T, np.array(["a"]), np.ma.masked_equal(DATA, 1)),
        *(dml.TensorDataType.UNKNOWN, dml.PaddingMode.EDGE, "float16", "bool"),
        dml.GraphBuilder("reference").input("foreign", [2]),
        *(_declaring(shape, "float32") for shape in shapes),
        *(_declaring([1, 4, 4, 6], dtype) for dtype in ("bool", "int8", "uint64", "float64")),
    ]


def _declaring(shape: list[Any], dtype: str) -> Callable[[dml.GraphBuilder], dml.Expression]:
    return lambda builder: builder.input("wrong", shape, dtype)


def _places(call: SoundCall) -> list[int | str]:
    """The positions of the arguments that are given, and the keywords of the others."""
    signature = inspect.signature(call.function)
    given = signature.bind(*call.arguments).arguments
    others = [x for x in signature.parameters.values() if x.name not in given]
    keywords = [
        "N" if x.kind is x.VAR_KEYWORD else x.name for x in others if x.kind != x.VAR_POSITIONAL
    ]
    # A run that is repeated 2**62 times is slow because it was asked to be.
    return [*range(len(call.arguments)), *(x for x in keywords if x != "repeats")]


def _spoil(call: SoundCall, place: int | str, value: Any, builder: dml.GraphBuilder) -> Any:
    value = value(builder) if inspect.isfunction(value) else value
    if isinstance(place, str):
        return call.function(*call.arguments, **{place: value})
    return call.function(*call.arguments[:place], value, *call.arguments[place + 1 :])


def _try_operator(name: str, place: int | str, value: Any, device: str) -> None:
    builder = dml.GraphBuilder("reference")
    result = _spoil(operator_call(name, builder), place, value, builder)
    if isinstance(result, Symbol):  # A size from data is tried by making a tensor of it.
        result = dml.fill_value_sequence(builder, [result], "int64")
    outputs = [
        x for x in (result if isinstance(result, list | tuple) else [result]) if x is not None
    ]
    builder = builder_of(outputs[0])  # It is the foreign one, if that gave the only operand.
    graph = graph_of(builder).extract({x.name: tensor_of(x) for x in outputs}).graph
    if sum(map(interpreter_cost, graph.primitives)) > _MOST_EFFORT:
        return
    model, rng = builder.build(outputs=outputs), np.random.default_rng(0)
    feed = {
        key: rng.uniform(0.5, 3, _sizes(x)).astype(x.dtype) for key, x in builder.inputs.items()
    }
    expected = model.run(feed)
    wild = {key: rng.choice(_extremes(x.dtype), x.shape) for key, x in feed.items()}
    for side in {"reference": (), "cpu": SIDES}.get(device, SIDES[:1]):
        with guard_pages(side), model.to(device) as compiled:
            for key, array in compiled.run(feed).items():
                np.testing.assert_allclose(array, expected[key], 1e-3, 1e-3)
            compiled.run(wild)


def _extremes(dtype: DType) -> Array:
    if dtype.kind == "f":
        return np.array([np.nan, np.inf, -np.inf, np.finfo(dtype).max, -6e4, 0, 1], dtype)
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array([least, most, 0, max(least, -1)], dtype)


def _sizes(x: dml.Expression) -> list[int]:
    return [size if isinstance(size, int) else 4 for size in x.shape]


def _outcome(attempt: Callable[..., Any], *arguments: Any) -> str:
    def give_up(*_: Any) -> None:
        raise HangError

    # Processor time is counted, so that a busy machine is not taken for a hang.
    previous = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS)
    try:
        with warnings.catch_warnings(action="error"):
            warnings.filterwarnings("ignore", "running on the CPU")  # `True` asks for any GPU.
            attempt(*arguments)
    except dml.GraphDSLError:
        return "refused"
    except (Exception, HangError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = [frames[0], *(x for x in frames if "graphdsl" in x.filename)][-1]
        text = " ".join(str(error).split())[:70]
        return f"{type(error).__name__} in {frame.name}:{frame.lineno}: {text!a}"
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    return "accepted"


def operator_outcomes(names: Sequence[str], device: str) -> Iterator[tuple[str, str]]:
    for name in names:
        sound = operator_call(name, dml.GraphBuilder("reference"))
        try:
            sound.function(*sound.arguments)
        except dml.GraphDSLError as error:
            yield name, f"it needs a valid call in stress/sound_calls.py: {error}"
            continue
        for place in _places(sound):
            for value in wrong_values():
                outcome = _outcome(_try_operator, name, place, value, device)
                yield _describe(name, place, value), outcome


def other_outcomes(device: str) -> Iterator[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in other_calls(device):
            sound = other_calls(device)[name]
            sound.function(*sound.arguments)
            for place in _places(sound):
                call = other_calls(device)[name]
                for value in wrong_values():
                    outcome = _outcome(_spoil, call, place, value, dml.GraphBuilder("reference"))
                    yield _describe(name, place, value), outcome


def _describe(name: str, place: int | str, value: Any) -> str:
    shown = value(dml.GraphBuilder("reference")) if inspect.isfunction(value) else value
    return f"{name}({place}={' '.join(ascii(shown).split())[:48]})"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help='operators, or "others" for the rest; default: all'
    )
    parser.add_argument("--device", default="reference")
    options = parser.parse_args(arguments)
    names = options.names or [*operator_names(), "others"]
    counts = collections.Counter[str]()
    for name in names:
        is_operator, device = name != "others", options.device
        for call, outcome in (
            operator_outcomes([name], device) if is_operator else other_outcomes(device)
        ):
            if outcome not in ("accepted", "refused"):
                print(f"{call}: {outcome}", flush=True)
                outcome = "failed"
            counts[outcome] += 1
    print(
        f"{counts.total()} calls: "
        + ", ".join(f"{counts[x]} {x}" for x in ("refused", "accepted", "failed"))
    )
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
