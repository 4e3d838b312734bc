"""Times Fourier transforms on the CPU, beside ONNX Runtime and NumPy. NumPy has one thread."""

import argparse
import statistics
import sys
from collections.abc import Iterator, Sequence

import numpy as np

import graphdsl as dml
from benchmarks.cpu.peers import import_peer, onnx_runtime
from benchmarks.cpu.tables import Row, Table, parse_with_shared_options, report
from benchmarks.timing import check, short_turns, three_digits
from models.command_line import command

_SAMPLES = 2**17
"""About how many numbers a batch has."""


def _row(length: int, is_real: bool, threads: int, rounds: int) -> Row:
    shape = (max(_SAMPLES // length, 1), length, 1 if is_real else 2)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    builder = dml.GraphBuilder(dml.Device("cpu", threads=threads))
    builder.output("y", dml.dft(builder.input("x", shape), onesided=is_real))
    model, peer = builder.build(), onnx_runtime(dml.to_onnx(builder).SerializeToString(), threads)
    fft = np.fft.rfft if is_real else np.fft.fft
    numbers = (x if is_real else x.view(np.complex64))[..., 0]
    expected = fft(numbers.astype(np.result_type(numbers, np.float64)))
    pairs = np.stack([expected.real, expected.imag], -1, dtype=np.float32)
    title = f"{shape[0]} x {length:,}, {'real' if is_real else 'complex'}"
    error = check(title, model(x), pairs, "NumPy in float64")
    times = short_turns([lambda: model(x), lambda: peer({"x": x}), lambda: fft(numbers)], rounds)
    ours, *others = map(statistics.median, times)
    cells = [title, threads, *map(three_digits, [ours, *others])]
    cells += [*(f"{each / ours:.2f}" for each in others), f"{error:.1e}"]
    return Row(cells, {"transform": title, "threads": threads, "ms": times, "error": error})


def _speed(options: argparse.Namespace) -> Table:
    def rows() -> Iterator[Row]:
        for length in options.lengths:
            for is_real in (True, False):
                yield from (_row(length, is_real, x, options.rounds) for x in options.threads)

    times = ["graphdsl, ms", "ONNX Runtime, ms", "NumPy, ms"]
    speeds = ["Speed over ONNX Runtime", "Speed over NumPy"]
    return Table(["Transforms", "Threads", *times, *speeds, "Error"], rows())


@command
def main(argv: Sequence[str] | None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fourier", description=__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, default=[400, 512, 4096, 65536, 100_003])
    parser.set_defaults(tables=["speed"])
    options = parse_with_shared_options(parser, argv)
    versions = {"onnxruntime": import_peer("onnxruntime").__version__, "numpy": np.__version__}
    report({"speed": _speed}, options, versions)


if __name__ == "__main__":
    sys.exit(main(None))
