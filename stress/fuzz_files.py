"""Fuzzes the ONNX importer and the saved-model reader: `python -m stress.fuzz_files`.

Each case damages a small valid model, then reads, builds and runs it in a worker whose memory and
time are capped. Anything but a result or a GraphDSLError is a fault. It needs Linux.
"""

import argparse
import contextlib
import faulthandler
import math
import multiprocessing
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random

import numpy as np
import onnx

import graphdsl as dml
from graphdsl.ir.control import Repeat
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.index import Index
from graphdsl.ir.primitives import Graph, Loop, Update
from graphdsl.ir.shapes import extents
from graphdsl.runtime.model import engine_of
from graphdsl.runtime.profiles import nearest
from graphdsl.runtime.sample_inputs import sample_input
from graphdsl.runtime.stages import StageRun
from stress.mutations import mutate_bytes, mutate_onnx, mutate_saved

MEMORY = 2 << 30
SECONDS = 10
MOST_WORK = 10**7
"""A valid model may ask for hours of arithmetic. One that asks for more than this is only built."""
CPU_SHARE = 0.1
_ROUND = 5000
"""What one iteration of a loop costs on the reference, in the units of `MOST_WORK`."""
_KINDS = ["ONNX fields", "saved fields"] * 3 + ["ONNX fields", "ONNX bytes"] * 2 + ["saved bytes"]

_COMPOSITE = """
    <ir_version: 10, opset_import: ["": 18, "local": 1]>
    composite (float[N, 2, 4, 4] x) => (float[N, 8] y)
    <float[2, 2, 1, 1] w = {1, 2, 3, 4}, int64[2] flat = {0, -1}, int64 rounds = {2}> {
        mixed = Conv(x, w)
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(mixed)
        rows = Reshape(pooled, flat)
        y = Loop(rounds, , rows) <body = step (int64 i, bool go, float[N, 8] a) => (go, b) {
            b = local.leak<slope = 0.5>(a)
        }>
    }
    <domain: "local", opset_import: ["": 18]>
    leak <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""


def composite() -> bytes:
    """Return a model with what the node tests lack: a symbol, a weight and a function in a loop."""
    return bytes(onnx.parser.parse_model(_COMPOSITE).SerializeToString())


def staged() -> bytes:
    """Return a model with a size from data, and a branch in a loop whose value grows."""
    builder = dml.GraphBuilder("reference")
    x, w = builder.input("x", ["N", 2]), builder.weight("w", np.eye(2, dtype=np.float32))

    def step(index: dml.Expression, rows: dml.Expression) -> tuple[dml.Expression, ...]:
        more = dml.cond(index > 0, lambda: rows[:1] @ w, lambda: x)
        return rows.sum() < 9, dml.join([rows, more], 0), more.sum(0)

    rows, sums = dml.loop(step, x[: dml.size_from((x > 0).sum() - 1)], 3, x.sum() > 0)
    builder.output("y", dml.join([rows, sums], 0))
    return bytes(dml.to_onnx(builder).SerializeToString())


def node_tests() -> list[list[bytes]]:
    """Return ONNX's small node tests by operator, with all inputs but the first as initializers."""
    groups: dict[str, list[bytes]] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        cases = sorted(collect_testcases(), key=lambda case: case.name)
    for case in cases:
        assert case.model and case.data_sets
        graph = case.model.graph
        for info, array in list(zip(graph.input, case.data_sets[0][0], strict=False))[1:]:
            if isinstance(array, np.ndarray | np.generic):
                graph.initializer.append(onnx.numpy_helper.from_array(np.array(array), info.name))
        if "_expanded" not in case.name and case.model.ByteSize() < 20_000:
            try:
                dml.from_onnx(case.model, "reference").build()
            except dml.GraphDSLError:
                continue
            groups.setdefault(graph.node[-1].op_type, []).append(case.model.SerializeToString())
    return list(groups.values())


def fuzz(seeds: Sequence[Sequence[bytes]], cases: range) -> Iterator[tuple[int, str, str]]:
    """Yield each case's number, kind and outcome. A worker that dies is replaced."""
    context = multiprocessing.get_context("fork")
    while cases:
        receiver, sender = context.Pipe(duplex=False)
        with tempfile.TemporaryDirectory() as folder, receiver:
            worker = context.Process(target=_work, args=(seeds, cases, Path(folder), sender))
            worker.start()
            sender.close()
            for case in cases:
                try:
                    outcome = receiver.recv()
                except EOFError:
                    yield case, _kind(case), "FAULT: it crashed or ran out of time"
                    break
                yield case, _kind(case), outcome
            worker.join()
        cases = range(case + 1, cases.stop)


def _kind(case: int) -> str:
    return _KINDS[case % len(_KINDS)]


def _work(seeds: Sequence[Sequence[bytes]], cases: range, folder: Path, sender: Connection) -> None:
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + MEMORY, in_use + MEMORY))
    warnings.simplefilter("error")
    faulthandler.enable()
    for case in cases:
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        try:
            outcome = _run(_damaged(seeds, case, folder / "model"))
        except dml.GraphDSLError:
            outcome = "refused"
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[-3:]
            places = " > ".join(f"{Path(x.filename).name}:{x.lineno}" for x in frames)
            outcome = f"FAULT: {places}: {error!r:.150}"
        sender.send(outcome)


def _damaged(seeds: Sequence[Sequence[bytes]], case: int, path: Path) -> dml.Model:
    """Damage one of the seed models, chosen by the case's number, and read and build it."""
    random, (form, level) = Random(case), _kind(case).split()
    data = random.choice(random.choice(seeds))
    device = "cpu" if random.random() < CPU_SHARE else "reference"
    if form == "ONNX":
        path.write_bytes((mutate_bytes if level == "bytes" else mutate_onnx)(data, random))
        return dml.from_onnx(path, device).build()
    model = dml.from_onnx(data, "reference").build()
    if symbols := engine_of(model).signature.symbols:
        profile = dml.Profile({symbol.name: (1, 2, 4) for symbol in symbols})
        model = dml.from_onnx(data, "reference").build(profiles=[profile])
    model.save(path, overwrite=True)  # The last case's file is no saved model.
    data = path.read_bytes()
    path.write_bytes((mutate_bytes if level == "bytes" else mutate_saved)(data, random))
    return dml.load(path, device)


class _TooLong(Exception):
    """A valid model asks for more work than a case may do."""


def _run(model: dml.Model) -> str:
    engine, work = engine_of(model), 0
    sizes: Sizes = dict.fromkeys(engine.signature.symbols, 2)
    sizes = {**sizes, **engine.signature.fixed}

    def charge(amount: int) -> None:
        nonlocal work
        if (work := work + amount) > MOST_WORK:
            raise _TooLong

    def visit(run: StageRun) -> None:
        charge(_ROUND + _work_of(run.graph, run.sizes))

    sources = engine.signature.sources
    has_loop = any(isinstance(y, Repeat) for x in engine.network.declarations for y in x.controls)
    try:
        charge(sum(_volume(x.buffer.shape, sizes) for x in sources))
        inputs = {x.name: sample_input(x.buffer, sizes) for x in sources}
        # A loop may be valid and never end, with no stage in it to charge for.
        with _time_limit(SECONDS / 3 if has_loop else 0):
            if engine.schedule.prelude and not model.states:
                engine.signature.check(sizes)
                profile = nearest(engine.profiles, sizes)
                visit(
                    engine.trace(profile, sizes, {x.buffer: inputs[x.name] for x in sources}, visit)
                )
            elif not engine.schedule.prelude:
                charge(_work_of(engine.network.graph, sizes))
            model.run(inputs)
    except _TooLong:
        return "built"
    return "ran"


def _work_of(graph: Graph, sizes: Sizes) -> int:
    shapes = []
    for primitive in graph.primitives:
        shapes.append(extents(primitive.loops()))
        if isinstance(primitive, Loop):
            shapes.append((primitive.step.count, _ROUND))
        elif isinstance(primitive, Update):
            shapes.append((*extents(primitive.over), _ROUND))
    return sum(_volume(shape, sizes) for shape in shapes)


def _volume(shape: Sequence[Index], sizes: Sizes) -> int:
    return math.prod(max(evaluate(x, sizes), 1) for x in shape)


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise `_TooLong` in the block after some seconds, unless that is 0."""

    def stop(*_: object) -> None:
        raise _TooLong

    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="a case's number is also its seed")
    parser.add_argument("--cases", type=int, default=20_000)
    options = parser.parse_args()
    seeds = [*node_tests(), *[[composite(), staged()]] * 40]
    counts: Counter[tuple[str, str]] = Counter()
    for case, kind, outcome in fuzz(seeds, range(options.first, options.first + options.cases)):
        counts[kind, outcome.partition(":")[0]] += 1
        if outcome.startswith("FAULT"):
            print(f"case {case} ({kind}) {outcome}", flush=True)
    print(f"From {len({seed for group in seeds for seed in group})} models:")
    for (kind, outcome), count in sorted(counts.items()):
        print(f"{kind:14}{outcome:9}{count:7}")
    return any(outcome == "FAULT" for _, outcome in counts)


if __name__ == "__main__":
    sys.exit(main())
