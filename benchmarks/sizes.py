"""Times what symbolic sizes cost on the CPU, and how long a model takes to build and to load."""

import argparse
import functools
import itertools
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import graphdsl as dml
from benchmarks.timing import (
    check,
    in_new_process,
    medians,
    print_heading,
    print_row,
    spread,
    take_turns,
    time_call,
)
from models import hub, squeezenet, style_transfer

Size = int | str


@dataclass(frozen=True)
class Family:
    """A network at any size. `declare` and `inputs` take one argument for each of the `ranges`."""

    title: str
    declare: Callable[..., dml.GraphBuilder]
    inputs: Callable[..., dict[str, Any]]
    ranges: Mapping[str, tuple[int, int, int]]

    @property
    def opt(self) -> tuple[int, ...]:
        return tuple(opt for _, opt, _ in self.ranges.values())

    def build(self, device: dml.Device, profiled: bool) -> dml.Model:
        profiles = [dml.Profile(**self.ranges)] if profiled else []
        return self.declare(device, *self.ranges).build(profiles=profiles)

    def other_sizes(self, count: int) -> list[tuple[int, ...]]:
        """Up to `count` different sizes in the ranges, in an order that is random but fixed."""
        spans = (range(least, most + 1) for least, _, most in self.ranges.values())
        sizes = [x for x in itertools.product(*spans) if x != self.opt]
        return random.Random(0).sample(sizes, min(count, len(sizes)))


def _squeezenet(device: dml.Device, batch: Size) -> dml.GraphBuilder:
    builder = dml.GraphBuilder(device)
    squeezenet.declare(builder, squeezenet.published_weights(), batch)
    return builder


def _style(device: dml.Device, batch: Size, height: Size, width: Size) -> dml.GraphBuilder:
    builder = dml.GraphBuilder(device)
    style_transfer.declare(builder, style_transfer.published_weights(), batch, height, width)
    return builder


def minilm_file() -> Path:
    remedy = "Leave minilm out of --networks."
    return hub.fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", remedy)


def _minilm(device: dml.Device, batch: Size, length: Size) -> dml.GraphBuilder:
    shapes = {name: [batch, length] for name in _tokens(1, 1)}
    return dml.from_onnx(minilm_file(), device, shapes=shapes)


def _pictures(largest: float, batch: int, height: int = 224, width: int = 224) -> dict[str, Any]:
    generator = np.random.default_rng(0)
    return {"input": generator.random((batch, 3, height, width), np.float32) * largest}


def _tokens(batch: int, length: int) -> dict[str, Any]:
    tokens = np.random.default_rng(0).integers(0, 30522, (batch, length))
    return {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "token_type_ids": np.zeros_like(tokens),
    }


FAMILIES = {
    "squeezenet": Family(
        "SqueezeNet", _squeezenet, functools.partial(_pictures, 2), {"N": (1, 32, 32)}
    ),
    "style": Family(
        "Style transfer",
        _style,
        functools.partial(_pictures, 255),
        {"N": (1, 1, 2), "H": (64, 256, 384), "W": (64, 256, 384)},
    ),
    "minilm": Family("MiniLM", _minilm, _tokens, {"batch": (1, 4, 8), "length": (1, 64, 128)}),
}


def against_static(families: Sequence[Family], options: argparse.Namespace) -> None:
    print_heading("Network", "Opt size", "Static, ms", "Symbolic, ms", "Time ratio (range)")
    device = dml.Device("cpu", threads=options.threads)
    for family in families:
        inputs = family.inputs(*family.opt)
        models = family.declare(device, *family.opt).build(), family.build(device, profiled=True)
        static, symbolic = (functools.partial(model.run, inputs) for model in models)
        for result, expected in zip(symbolic().values(), static().values(), strict=True):
            check(family.title, result, expected, "the static model")
        pairs = take_turns(static, symbolic, options.rounds)
        size = ", ".join(f"{name}={opt}" for name, (_, opt, _) in family.ranges.items())
        print_row(family.title, size, *medians(pairs), spread([b / a for a, b in pairs]))


def first_runs(families: Sequence[Family], options: argparse.Namespace) -> None:
    """Each model has run once, at its opt size, before it meets the new ones."""
    print_heading(
        "Network", "Profile", "New sizes", "First run, ms", "Second, ms", "Time ratio (range)"
    )
    device = dml.Device("cpu", threads=options.threads)
    for family, profiled in itertools.product(families, (True, False)):
        model = family.build(device, profiled)
        model.run(family.inputs(*family.opt))
        pairs = []
        for size in family.other_sizes(options.sizes):
            run = functools.partial(model.run, family.inputs(*size))
            pairs.append((time_call(run), time_call(run)))
        ratios = spread([first / second for first, second in pairs])
        print_row(family.title, "yes" if profiled else "no", len(pairs), *medians(pairs), ratios)


def starts(families: Sequence[Family], options: argparse.Namespace) -> None:
    """SqueezeNet's. Starting Python and `import graphdsl` are not counted; importing LLVM is."""
    print_heading("SqueezeNet", "Build with an empty cache, s", "Load with a warm one, s")
    for title, profiled in (("N=1", False), ("Symbolic N, two profiles", True)):
        rounds = []
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as folder:
                build = in_new_process(_time_build, Path(folder), options.threads, profiled)
                rounds.append((build, in_new_process(_time_load, Path(folder), options.threads)))
        print_row(title, *map(spread, zip(*rounds, strict=True)))


def _time_build(folder: Path, threads: int | None, profiled: bool) -> float:
    """The seconds to open the device, declare the network and build it."""
    weights = squeezenet.published_weights()  # While downloads still go to the usual cache.
    profiles = [dml.Profile(N=(1, 32, 32)), dml.Profile(N=(32, 64, 64))] if profiled else []
    os.environ["GRAPHDSL_CACHE"] = str(folder)
    start = time.perf_counter()
    builder = dml.GraphBuilder(dml.Device("cpu", threads=threads))
    squeezenet.declare(builder, weights, "N" if profiled else 1)
    model = builder.build(profiles=profiles)
    seconds = time.perf_counter() - start
    model.save(folder / "squeezenet.gdsl")
    return seconds


def _time_load(folder: Path, threads: int | None) -> float:
    os.environ["GRAPHDSL_CACHE"] = str(folder)
    path = folder / "squeezenet.gdsl"
    return time_call(lambda: dml.load(path, dml.Device("cpu", threads=threads))) / 1000


TABLES = {"static": against_static, "first": first_runs, "start": starts}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.sizes", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--networks", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--threads", type=int, help="default: every core")
    parser.add_argument("--rounds", type=int, default=5, help="bursts, or pairs of new processes")
    parser.add_argument("--sizes", type=int, default=30, help="new sizes for each model")
    options = parser.parse_args(argv)
    if min(options.rounds, options.sizes) < 1:
        parser.error("--rounds and --sizes must be at least 1")
    try:
        for name in options.tables:
            TABLES[name]([FAMILIES[network] for network in options.networks], options)
            print()
    except dml.GraphDSLError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
