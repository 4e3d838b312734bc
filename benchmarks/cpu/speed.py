"""The main table: graphdsl's speed over that of the faster peer."""

import functools
import statistics
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.cpu.cases import CASES, MEAN_TARGET, Case
from benchmarks.cpu.peers import PEERS, TITLES
from benchmarks.cpu.tables import Row, Table, verdict
from benchmarks.networks import NETWORKS
from benchmarks.timing import check, short_turns, spread, three_digits

_MEAN = "Geometric mean of the samples"


@dataclass(frozen=True)
class Comparison:
    """The milliseconds of each round."""

    ours: Sequence[float]
    peers: Sequence[Sequence[float]]
    error: float

    @property
    def ratios(self) -> list[float]:
        """One peer is the rival throughout. The better of each round would be the luckier."""
        rival = min(self.peers, key=statistics.median)
        return [theirs / mine for mine, theirs in zip(self.ours, rival, strict=True)]


def compare(case: Case, threads: int, peers: Sequence[str], rounds: int) -> Comparison:
    inputs, model, file = case.inputs(), case.build(threads), case.onnx()
    engines = [PEERS[name](file, threads) for name in peers]
    error = max(
        check(case.title, result, expected, TITLES[name])
        for name, engine in zip(peers, engines, strict=True)
        for result, expected in zip(model.run(inputs).values(), engine(inputs), strict=True)
    )
    tasks = [functools.partial(engine, inputs) for engine in engines]
    ours, *theirs = short_turns([functools.partial(model.run, inputs), *tasks], rounds)
    return Comparison(ours, theirs, error)


def table(options: Namespace) -> Table:
    times = [f"{title}, ms" for title in ("graphdsl", *(TITLES[x] for x in options.peers))]
    columns = "Network", "Threads", *times, "Speed ratio (range)", "Target", "Verdict", "Error"
    return Table(columns, _rows(options))


def _rows(options: Namespace) -> Iterator[Row]:
    ratios = {}
    for name in options.networks:
        case = CASES[name]
        for threads in options.threads:
            result = compare(case, threads, options.peers, options.rounds)
            ratios[name, threads] = result.ratios
            times = dict(
                zip(("graphdsl", *options.peers), (result.ours, *result.peers), strict=True)
            )
            cells = [three_digits(statistics.median(x)) for x in times.values()]
            judged, figures = judge(result.ratios, case.target)
            yield Row(
                [case.title, threads, *cells, *judged, f"{result.error:.0e}"],
                {"network": case.title, "threads": threads, **figures}
                | {"milliseconds": times, "error": result.error},
            )
    if NETWORKS.keys() <= set(options.networks):
        for threads in options.threads:
            rounds = zip(*(ratios[name, threads] for name in NETWORKS), strict=True)
            judged, figures = judge(list(map(statistics.geometric_mean, rounds)), MEAN_TARGET)
            blanks = [""] * (1 + len(options.peers))
            yield Row(
                [_MEAN, threads, *blanks, *judged, ""],
                {"network": _MEAN, "threads": threads, **figures},
            )


def judge(ratios: Sequence[float], target: float) -> tuple[list[object], dict[str, object]]:
    ratio = statistics.median(ratios)
    figures = {"ratio": ratio, "ratios": ratios, "target": target, "met": ratio >= target}
    return [spread(ratios), target, verdict(ratio >= target)], figures
