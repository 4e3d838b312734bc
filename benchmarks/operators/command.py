"""Times each family of operators beside PyTorch on one thread, and lists the worst first.

A job has about a million elements. It is timed at fixed and at symbolic sizes, and ten times as
large. The engines take turns, and a time is the least of a few calls.
"""

import argparse
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm  # type: ignore[import-untyped]

import graphdsl as dml
from benchmarks.cpu.peers import import_peer
from benchmarks.cpu.tables import verdict
from benchmarks.operators.cases import CASES, NUMBERS, SIZES, TARGET, Case, ours, theirs
from benchmarks.timing import Task, print_heading, print_row, three_digits, time_call
from graphdsl.graph.arguments import as_dtype
from graphdsl.ir.tensor import Array, is_float
from models.command_line import command

_CALLS, _MILLISECONDS = 15, 60
"""An engine's calls stop at whichever of these comes first, once there have been two."""
_SLOW_MILLISECONDS = 300
"""PyTorch is called only once for a job that takes it this long."""
_TOLERANCES = {"float16": 2e-2, "bfloat16": 1e-1}
"""These only show that both engines do the same job. PyTorch rounds at every step."""


class Result(NamedTuple):
    name: str
    dtype: str
    milliseconds: float
    ratios: list[float]
    """PyTorch's time over ours: at fixed sizes, at symbolic ones, and for the larger job."""
    growth: float | None
    """Our time for the larger job, over that for the usual one."""


@command
def main(argv: Sequence[str] | None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.operators", description=__doc__)
    parser.add_argument(
        "--operators", nargs="+", choices=CASES, default=list(CASES), metavar="NAME"
    )
    parser.add_argument("--types", nargs="+", choices=NUMBERS, default=list(NUMBERS))
    parser.add_argument("--no-larger", action="store_true", help="leave out the larger jobs")
    parser.add_argument("--common", action="store_true", help="only those with the higher target")
    options = parser.parse_args(argv)
    import_peer("torch").set_num_threads(1)
    names = [x for x in options.operators if CASES[x].target > TARGET or not options.common]
    jobs = [(x, y) for x in names for y in CASES[x].types if y in options.types]
    results = [_measure(x, y, not options.no_larger) for x, y in tqdm(jobs, disable=None)]
    ratios = "Speed ratio", "Symbolic", *["Ten times as large", "Growth"] * (not options.no_larger)
    print_heading("Operator", "Type", "graphdsl, ms", *ratios, "Target", "Verdict")
    for x in sorted(results, key=lambda x: min(x.ratios)):
        figures = (f"{y:.2f}" for y in (*x.ratios, x.growth) if y is not None)
        target = CASES[x.name].target
        met = min(x.ratios) >= target
        print_row(x.name, x.dtype, three_digits(x.milliseconds), *figures, target, verdict(met))


def _measure(name: str, dtype: str, larger: bool) -> Result:
    case = CASES[name]
    arrays = _operands(case, dtype, case.length)
    fixed, symbolic, peer = _race(name, arrays, [_build(case, arrays, x) for x in (False, True)])
    if not larger:
        return Result(name, dtype, fixed, [peer / fixed, peer / symbolic], None)
    arrays = _operands(case, dtype, 10 * case.length)
    large, large_peer = _race(name, arrays, [_build(case, arrays, False)])
    ratios = [peer / fixed, peer / symbolic, large_peer / large]
    return Result(name, dtype, fixed, ratios, large / fixed)


def _operands(case: Case, dtype: str, length: int) -> list[Array]:
    generator, arrays = np.random.default_rng(0), []
    for number, shape in enumerate(case.shapes):
        sizes = [SIZES.get(x, length) if isinstance(x, str) else x for x in shape]
        if number == case.indices:
            arrays.append(generator.integers(0, 1000, sizes))
        elif is_float(kind := as_dtype(dtype)):
            arrays.append(generator.standard_normal(sizes, np.float32).astype(kind))
        else:
            arrays.append(generator.integers(0, min(np.iinfo(kind).max, 2**20), sizes, kind))
    return arrays


def _build(case: Case, arrays: Sequence[Array], is_symbolic: bool) -> dml.Model:
    builder = dml.GraphBuilder(dml.Device("cpu", threads=1))
    inputs = [
        builder.input(f"x{number}", shape if is_symbolic else x.shape, x.dtype)
        for number, (shape, x) in enumerate(zip(case.shapes, arrays, strict=True))
    ]
    builder.output("y", case.function(ours(), *inputs))
    return builder.build()


def _race(name: str, arrays: Sequence[Array], models: Sequence[dml.Model]) -> list[float]:
    """Return the least milliseconds of each model and then of PyTorch, once their results agree."""
    torch, case, dtype = import_peer("torch"), CASES[name], arrays[0].dtype
    tensors = [
        torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))
        for x in arrays
    ]
    is_widened = dtype.itemsize == 1 and case.bytes_against
    if is_widened:
        tensors = [x.to(getattr(torch, str(case.bytes_against))) for x in tensors]
    library, results = theirs(), []

    def peer() -> Any:
        return case.function(library, *tensors).contiguous()

    first = time_call(lambda: results.append(peer()))
    expected = results.pop().double().numpy()
    for model in models:
        result = model(*arrays)
        if is_widened:  # Our sums wrap round.
            expected = expected.astype(np.int64).astype(result.dtype).astype(np.float64)
        error = np.linalg.norm(result.astype(np.float64) - expected)
        if not error <= _TOLERANCES.get(dtype.name, 1e-3) * np.linalg.norm(expected):
            raise dml.GraphDSLError(f"{name} in {dtype} differs from PyTorch's")
    tasks: list[Task] = [functools.partial(model, *arrays) for model in models]
    return (
        _least_times([*tasks, peer])
        if first < _SLOW_MILLISECONDS
        else [*_least_times(tasks), first]
    )


def _least_times(tasks: Sequence[Task]) -> list[float]:
    times: list[list[float]] = [[] for _ in tasks]
    for call in range(_CALLS):
        for task, taken in zip(tasks, times, strict=True):
            if call < 2 or sum(taken) < _MILLISECONDS:
                taken.append(time_call(task))
    return [min(x) for x in times]
