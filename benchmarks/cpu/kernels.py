"""Each kernel's share of a run's time, and of the processor's measured peak."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict

import graphdsl as dml
from benchmarks.cpu.cases import CASES
from benchmarks.cpu.tables import Row, Table
from benchmarks.timing import three_digits
from graphdsl.backends.cpu.codegen.machine import host
from graphdsl.backends.cpu.runtime.rates import measure_rates
from graphdsl.display.markup import shorten
from graphdsl.tools.cost.data import KernelCost

COLUMNS = (
    *("Network", "Threads", "Kernel", "Operators"),
    *("ms", "Of the time", "GFLOP/s", "Of the peak", "GB/s"),
)


def table(options: Namespace) -> Table:
    return Table(COLUMNS, _rows(options))


def _rows(options: Namespace) -> Iterator[Row]:
    for case in (CASES[name] for name in options.networks):
        for threads in options.threads:
            cost = dml.CostModel().profile_measure(case.build(threads), case.inputs())
            yield from kernel_rows(case.title, threads, cost.kernels)


def kernel_rows(title: str, threads: int, kernels: Sequence[KernelCost]) -> Iterator[Row]:
    peak = measure_rates(host(), threads).flops_per_second
    whole = sum(kernel.time_ms for kernel in kernels)
    for kernel in kernels:
        # A kernel that is quicker than the clock has no rate to speak of.
        per_second = 1000 / kernel.time_ms if kernel.time_ms else 0
        share, rate = kernel.time_ms / whole, kernel.flops * per_second
        names = title, threads, kernel.name, shorten(", ".join(kernel.operators), 50)
        times = three_digits(kernel.time_ms), f"{share:.1%}"
        traffic = three_digits(kernel.bytes * per_second / 1e9)
        yield Row(
            [*names, *times, three_digits(rate / 1e9), f"{rate / peak:.0%}", traffic],
            {"network": title, "threads": threads, **asdict(kernel)}
            | {"share_of_time": share, "share_of_peak": rate / peak},
        )
