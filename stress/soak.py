"""Memory and threads over many runs and builds. It needs Linux: `python -m stress.soak`."""

import gc
import mmap
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np

import graphdsl as dml


def usage() -> str:
    gc.collect()
    process = Path("/proc/self")
    resident = int((process / "statm").read_text().split()[1]) * mmap.PAGESIZE
    threads, files = (len(list((process / name).iterdir())) for name in ("task", "fd"))
    return f"{resident / 2**20:.1f} MiB, {threads} threads, {files} open files"


def network(number: int) -> dml.Model:
    """On a device of its own, with a kernel that no other number has."""
    builder = dml.GraphBuilder(dml.Device("cpu", threads=2))
    x = builder.input("x", ["N", 256]) @ builder.weight("w", np.ones((256, 64), np.float32))
    return builder.build(outputs=[dml.activation_relu(x + number)])


def hold(name: str, count: int, work: Callable[[int], object]) -> None:
    for number in range(1, count + 1):
        work(number)
        if number % max(count // 5, 1) == 0:
            click.echo(f"{number:>6,} {name}: {usage()}")


@click.command()
@click.option("--runs", default=10_000, help="Of one model, at 200 batch sizes in turn.")
@click.option("--builds", default=500, help="Each of a different graph, which is run once.")
def main(runs: int, builds: int) -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["GRAPHDSL_CACHE"] = cache
        model, x = network(0), np.ones((200, 256), np.float32)
        hold("runs", runs, lambda number: model(x[: 1 + number % 200]))
        hold("builds", builds, lambda number: network(number)(x))


if __name__ == "__main__":
    main()
