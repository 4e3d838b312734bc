"""Times the CUDA back end beside PyTorch with cuDNN and torch.compile, against the targets."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import graphdsl as dml
from benchmarks.gpu.cases import CASES, ENGINES, NETWORKS, PRECISIONS, Row
from benchmarks.gpu.engines import Settings, oracle
from benchmarks.gpu.report import (
    describe_machine,
    print_progress,
    print_tables,
    restore_timings,
    write_json,
)
from benchmarks.gpu.schedule import Schedule
from benchmarks.gpu.worker import oracle_path
from graphdsl.files import expect_replaceable, json_format
from models.style_transfer import BORDER


def main(argv: Sequence[str] | None = None) -> int:
    """The status is 1 if anything failed. What was skipped for lack of time is only marked."""
    options = _parse(argv)
    rows = _choose_rows(options)
    try:
        _benchmark(rows, options)
    except (dml.GraphDSLError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    problems = [result.problem or "" for row in rows for result in row.results.values()]
    return int(any(problem.startswith("failed") for problem in problems))


def _benchmark(rows: Sequence[Row], options: argparse.Namespace) -> None:
    deadline = time.monotonic() + options.budget
    if not rows:
        raise dml.GraphDSLError("those networks are measured in float16 only: add it")
    device = dml.Device(options.device)
    if device.name == "cuda" and not torch.cuda.is_available():
        raise dml.GraphDSLError(f"PyTorch {torch.__version__} sees no GPU: install a CUDA build")
    heading = {**describe_machine(device), "tune": options.tune, "budget_seconds": options.budget}
    print(heading.get("warning") or device, heading["versions"], sep="\n", flush=True)
    path, logs = options.output / "results.json", options.output / "logs"
    kind = json_format("a report of this benchmark", "device")
    expect_replaceable(path, kind, overwrite=options.force)
    logs.mkdir(parents=True, exist_ok=True)
    if options.resume:
        restore_timings(path, heading, rows)
    unfinished = [row for row in rows if set(options.engines) - set(row.results)]

    def report(row: Row, engine: str) -> None:
        write_json(path, heading, rows)
        print_progress(row, engine)

    with tempfile.TemporaryDirectory() as scratch:
        settings = Settings(options.device, options.tune, Path(scratch, "card.lock"))
        for case in {row.case.network: row.case for row in unfinished}.values():
            np.save(oracle_path(case, settings), oracle(case))
        engines = [engine for engine in ENGINES if engine in options.engines]
        try:
            Schedule(settings, logs, options.jobs, deadline, report).run(rows, engines)
        finally:
            print_tables(heading, rows, options.kernels)
    print(f"Every figure is in {path}")


def _choose_rows(options: argparse.Namespace) -> list[Row]:
    return [
        Row(
            replace(
                case,
                batch=options.batch if options.batch and case.batch > 1 else case.batch,
                side=options.side if NETWORKS[case.network].resizable else None,
            )
        )
        for case in CASES
        if case.network in options.networks and case.precision in options.precisions
    ]


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    add("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    add("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    add("--device", choices=["cuda", "cuda-sim"], default="cuda")
    add("--tune", action="store_true", help="build with tune=True")
    add("--budget", type=float, default=430, help="seconds; what is late is skipped (%(default)s)")
    add("--resume", action="store_true", help="keep the timings that are in the output folder")
    add("--jobs", type=int, default=os.cpu_count() or 1, help="cases prepared at once")
    add(
        "--side",
        type=int,
        help="a picture size for style and super_resolution, and a length for attention and bert",
    )
    add("--batch", type=int, help="for resnet50 (32), attention (4) and bert (32)")
    add("--kernels", type=int, default=8, help="how many to print for each case (%(default)s)")
    add("--output", type=Path, default=Path("build", "gpu"), help="a folder (%(default)s)")
    add("-f", "--force", action="store_true", help="replace a results.json of another kind")
    options = parser.parse_args(argv)
    if options.jobs < 1 or (options.batch is not None and options.batch < 1) or options.kernels < 0:
        parser.error("--jobs and --batch must be at least 1, and --kernels at least 0")
    if not 0 < options.budget <= 86400:
        parser.error("--budget must be above 0, and at most a day")
    if options.side is not None and options.side <= BORDER:
        parser.error(f"--side must be above {BORDER}")
    return options
