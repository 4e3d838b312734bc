"""Fuzzes the CPU's kernels between guard pages, and compares them with the reference.

Each seed is a problem, a vector width, a number of threads, and any of the tiles on offer. The
seeds run in a child process, which is started again after a fault.
"""

import argparse
import dataclasses
import math
import random
import subprocess
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, get_args
from unittest import mock

import numpy as np

import graphdsl as dml
from graphdsl.backends.cpu import backend
from graphdsl.backends.cpu.codegen.machine import ByteProduct, host
from graphdsl.backends.cpu.contraction.ranking import CpuTarget
from graphdsl.compiler.target import Option
from graphdsl.ir.tensor import Array
from stress.guard_pages import SIDES, guard_pages
from stress.kernel_cases import Case

_WIDTHS = [(4, 16), (4, 32), (8, 16), (16, 32)]
_BYTE_PRODUCTS = get_args(ByteProduct)
_TOLERANCE = 1e-4
_RANK = CpuTarget.rank


def check(seed: int) -> int:
    """Raise if a result is wrong. Returns the number of guarded runs."""
    builder = dml.GraphBuilder("reference")
    feeds = Case(builder, seed).feeds()
    reference = builder.build()
    expected = [reference.run(feed) for feed in feeds]
    dice = random.Random(f"width {seed}")
    (lanes, registers), product = dice.choice(_WIDTHS), dice.choice(_BYTE_PRODUCTS)
    machine = dataclasses.replace(host(), lanes=lanes, registers=registers, byte_product=product)
    for side in SIDES:
        with (
            guard_pages(side),
            mock.patch.object(backend, "host", return_value=machine),
            mock.patch("graphdsl.compiler.plan_cache._FEWEST_PRIMITIVES", math.inf),
            # Small filters then stay narrow, are streamed and are merged, as large ones are.
            mock.patch("graphdsl.ir.size_limits._FEWEST_ELEMENTS", 0 if seed % 3 else 2**14),
            mock.patch.object(CpuTarget, "rank", lambda *given: _any_option(seed, *given)),
        ):
            builder = dml.GraphBuilder(dml.Device("cpu", threads=1 + (seed % 4 == 0)))
            with builder.build(profiles=Case(builder, seed).profiles) as model:
                for feed, results in zip(feeds, expected, strict=True):
                    for name, result in model.run(feed).items():
                        _compare(result, results[name], f"{name}{list(result.shape)}")
    return len(SIDES) * len(feeds)


def _any_option(seed: int, *given: Any) -> list[Option]:
    """Each method and form is as likely as any other, however few tiles it has."""
    dice, kinds = random.Random(seed), dict[tuple[int, ...], list[Option]]()
    for option in _RANK(*given):
        tile = option.tile
        kinds.setdefault((option.form, tile.winograd, tile.run, tile.skips_zeros), []).append(
            option
        )
    return [dice.choice(dice.choice(list(kinds.values())))]


def _compare(result: Array, expected: Array, what: str) -> None:
    if result.dtype.kind != "f":
        np.testing.assert_array_equal(result, expected, what, strict=True)
        return
    scale = float(np.abs(np.nan_to_num(expected)).max(initial=1))
    np.testing.assert_allclose(result, expected, 0, _TOLERANCE * scale, err_msg=what)


def _work(seeds: range) -> None:
    for seed in seeds:
        try:
            outcome = str(check(seed))
        except Exception as error:
            traceback.print_exc()
            outcome = " ".join(repr(error).split())[:200]
        print(outcome, flush=True)


def outcomes(seeds: range) -> Iterator[tuple[int, str]]:
    """For each seed, its number of runs or else what went wrong."""
    seed = seeds.start
    while seed < seeds.stop:
        arguments = ["--child", f"--first={seed}", f"--count={seeds.stop - seed}"]
        command = [sys.executable, "-m", "stress.kernels", *arguments]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            for line in child.stdout or ():
                yield seed, line.strip()
                seed += 1
        if child.returncode:
            yield seed, f"the process ended with status {child.returncode}"
            seed += 1


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=500, help="the number of seeds")
    parser.add_argument("--child", action="store_true", help="work in this process, to debug")
    options = parser.parse_args(arguments)
    seeds = range(options.first, options.first + options.count)
    if options.child:
        _work(seeds)
        return 0
    runs = failures = 0
    for seed, outcome in outcomes(seeds):
        if outcome.isdigit():
            runs += int(outcome)
        else:
            failures += 1
            print(f"seed {seed}: {outcome}", flush=True)
    print(f"{len(seeds)} problems, {runs} guarded runs, {failures} failures")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
