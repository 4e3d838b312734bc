"""Times attention, encoders and a language model on the CPU, each beside its peers."""

import argparse
import contextlib
import statistics
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import metadata

from benchmarks.cpu import kernels
from benchmarks.cpu.speed import Comparison, judge
from benchmarks.cpu.tables import Row, Table, parse_with_shared_options, report, verdict
from benchmarks.timing import three_digits
from benchmarks.transformers import quality
from benchmarks.transformers.attention import ATTENTIONS, LONG
from benchmarks.transformers.decoding import DECODINGS, Decoding
from benchmarks.transformers.encoders import ENCODERS
from benchmarks.transformers.work import Weighed, Work
from graphdsl.tools.cost.data import KernelCost
from models.command_line import command

WORKS: dict[str, Work] = {**ATTENTIONS, "long": LONG, **ENCODERS, **DECODINGS}


@command
def main(argv: Sequence[str] | None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.transformers", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=_TABLES, default=["speed", "memory"])
    parser.add_argument("--rows", nargs="+", choices=WORKS, default=list(WORKS))
    options = parse_with_shared_options(parser, argv)
    versions = {}
    for name in ("torch", "transformers", "onnxruntime", "openvino"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    report(_TABLES, options, versions)


def _chosen(options: Namespace) -> list[tuple[Work, int]]:
    return [(WORKS[name], threads) for name in options.rows for threads in options.threads]


def _speeds(options: Namespace) -> Iterator[Row]:
    for work, threads in _chosen(options):
        if work is LONG:  # Its only target is for memory.
            continue
        outcome = work.time(threads, options.rounds)
        error = outcome.error
        for rival in outcome.rivals:
            ratios = Comparison(outcome.ours, list(rival.times.values()), error).ratios
            judged, figures = judge(ratios, rival.target)
            peers = ", ".join(f"{name} {_median(x)}" for name, x in rival.times.items())
            times = {"graphdsl": outcome.ours, **rival.times}
            yield Row(
                [work.title, threads, _median(outcome.ours), peers, *judged, f"{error:.0e}"],
                {"network": work.title, "threads": threads, **figures}
                | {"milliseconds": times, "error": error},
            )


def _median(times: Sequence[float]) -> str:
    return three_digits(statistics.median(times))


def _footprints(options: Namespace) -> Iterator[Row]:
    for work, threads in _chosen(options):
        if isinstance(work, Weighed):
            sizes = work.weigh(threads)
            beyond, met = sizes.growth - sizes.unavoidable, sizes.growth <= sizes.allowed
            cells = [
                f"{x / 1e6:.1f}" for x in (sizes.growth, sizes.unavoidable, beyond, sizes.allowed)
            ]
            ratio = sizes.growth / sizes.unavoidable
            yield Row(
                [work.title, threads, *cells[:3], f"{ratio:.2f}", cells[3], verdict(met)],
                {"network": work.title, "threads": threads, "bytes": vars(sizes), "met": met},
            )


def _qualities(options: Namespace) -> Iterator[Row]:
    works = (WORKS[name] for name in options.rows)
    for repository in dict.fromkeys(x.repository for x in works if isinstance(x, Decoding)):
        for x in quality.measure(repository):
            cells = f"{x.perplexity:.1f}", f"{x.divergence:.3f}", f"{x.agreement:.0%}"
            yield Row(
                [repository, x.bits or "As stored", *cells], {"model": repository, **x._asdict()}
            )


def _profiles(options: Namespace) -> Iterator[Row]:
    for work, threads in _chosen(options):
        yield from kernels.kernel_rows(work.title, threads, _merged(work.profile(threads).kernels))


def _merged(launches: Sequence[KernelCost]) -> list[KernelCost]:
    """Add up the kernels of one kind that do equal work, as layers repeat. The slowest is first."""
    alike = defaultdict(list)
    for kernel in launches:
        alike[kernel.name.rpartition("_")[0], kernel.flops, kernel.bytes].append(kernel)
    merged = [
        replace(
            group[0],
            name=group[0].name + f" and {len(group) - 1} like it" * (len(group) > 1),
            time_ms=sum(x.time_ms for x in group),
            flops=flops * len(group),
            bytes=traffic * len(group),
        )
        for (_, flops, traffic), group in alike.items()
    ]
    return sorted(merged, key=lambda kernel: -kernel.time_ms)


_SPEED = "graphdsl, ms", "Peers, ms", "Speed ratio (range)", "Target", "Verdict", "Error"
_MEMORY = "Peak, MB", "Its data, MB", "Beyond that", "Ratio", "Target for the peak", "Verdict"
_QUALITY = "Model", "Bits", "Perplexity", "KL divergence", "Same likeliest token"
_TABLES = {
    "speed": lambda options: Table(("Work", "Threads", *_SPEED), _speeds(options)),
    "memory": lambda options: Table(("Work", "Threads", *_MEMORY), _footprints(options)),
    "quality": lambda options: Table(_QUALITY, _qualities(options)),
    "kernels": lambda options: Table(kernels.COLUMNS, _profiles(options)),
}
