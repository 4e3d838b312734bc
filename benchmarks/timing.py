"""What the benchmarks share: checking a result, timing calls, and printing tables."""

import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import numpy as np

import graphdsl as dml
from models.weights import Array

T = TypeVar("T")
Task = Callable[[], object]
Timer = Callable[[], float]
"""Takes one turn, and gives its milliseconds."""

TOLERANCE = 1e-4
_BURST_SECONDS, _SHORT_BURST_SECONDS = 0.3, 0.15
_SETTLING_SECONDS = 0.1
"""The peers' idle threads spin for a while, and would slow whatever ran next."""


def check(title: str, result: Array, expected: Array, oracle: str) -> float:
    """The relative error. A wrong result is not worth timing."""
    error = float(np.linalg.norm(result - expected) / np.linalg.norm(expected))
    if not error <= TOLERANCE:
        raise dml.GraphDSLError(f"{title} differs from {oracle} by {error:.1e}")
    return error


def time_call(task: Task) -> float:
    """The milliseconds of one call."""
    start = time.perf_counter()
    task()
    return 1000 * (time.perf_counter() - start)


def time_burst(task: Task) -> float:
    """The median milliseconds of a burst of calls, after one that is not counted."""
    time.sleep(_SETTLING_SECONDS)
    task()
    times: list[float] = []
    deadline = time.perf_counter() + _BURST_SECONDS
    while len(times) < 3 or time.perf_counter() < deadline:
        times.append(time_call(task))
    return statistics.median(times)


def take_turns(first: Task, second: Task, rounds: int) -> list[tuple[float, float]]:
    """A pair of times for each round. Taking turns lets drift affect both alike."""
    return [(time_burst(first), time_burst(second)) for _ in range(rounds)]


def short_turns(tasks: Sequence[Task], rounds: int) -> list[list[float]]:
    """Each task's milliseconds in each round, after one call that is not counted."""
    for task in tasks:
        task()
    return rotate([functools.partial(time_short_burst, task) for task in tasks], rounds)


def rotate(timers: Sequence[Timer], rounds: int) -> list[list[float]]:
    """Each timer's result in each round. The order rotates, so that none is always first."""
    times: list[list[float]] = [[] for _ in timers]
    for round in range(rounds):
        for turn in range(len(timers)):
            number = (round + turn) % len(timers)
            time.sleep(_SETTLING_SECONDS)
            times[number].append(timers[number]())
    return times


def time_short_burst(task: Task) -> float:
    """The first call wakes threads and fills caches. It counts only if it outlasts the burst."""
    deadline = time.perf_counter() + _SHORT_BURST_SECONDS
    times = [time_call(task)]
    while time.perf_counter() < deadline:
        times.append(time_call(task))
    return statistics.median(times[1:] or times)


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def medians(pairs: Sequence[tuple[float, float]]) -> list[str]:
    return [three_digits(statistics.median(times)) for times in zip(*pairs, strict=True)]


def spread(values: Sequence[float]) -> str:
    """The median and the range."""
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def three_digits(value: float) -> str:
    return f"{float(f'{value:.3g}'):g}"


def print_heading(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
