"""What the samples' commands share: their options, the timed run and the way that they fail."""

import argparse
import functools
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from PIL import Image

import graphdsl as dml
from models.weights import Array

DATA = Path(__file__).parent.parent / "data"

Arguments = Sequence[str] | None

# Neither of these runs the way that a user's hardware would, so their times carry a caution.
CAUTIONS = {
    "cuda-sim": " (simulated on the CPU: not a GPU's time)",
    "reference": " (the NumPy interpreter, which is slow by design)",
}


def make_parser(
    sample: str, description: str | None, picture: str, *, several: bool = False
) -> argparse.ArgumentParser:
    """Return a parser with every sample's options. `picture` is the default input, in `data/`."""
    parser = argparse.ArgumentParser(f"python -m models.{sample}", description=description)
    default, note = DATA / picture, f"default: data/{picture}"
    if several:
        parser.add_argument("pictures", nargs="*", type=Path, default=[default], help=note)
    else:
        parser.add_argument("picture", nargs="?", type=Path, default=default, help=note)
    add_device(parser)
    return parser


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        help="cuda, cpu, cuda-sim or reference (default: the GPU if there is one, else the CPU)",
    )
    parser.add_argument(
        "--precision",
        choices=["float32", "tf32", "float16"],
        default="float32",
        help="the least precision that a GPU may use (default: float32)",
    )


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-f", "--force", action="store_true", help="replace even an input, or another kind of file"
    )


def check_destination(output: Path, inputs: Sequence[Path], force: bool) -> None:
    """Raise, before any work is done, if `output` is in no folder or is one of the inputs."""
    if not output.parent.is_dir():
        raise dml.ArgumentError(f"cannot write {output}: there is no folder {output.parent}")
    if not force and output.is_file() and any(map(output.samefile, inputs)):
        raise dml.ArgumentError(f"{output} is the input; choose another name, or give --force")


def check_picture_destination(output: Path, picture: Path, force: bool) -> None:
    """Like `check_destination`, and also raise if the suffix is not a picture's."""
    check_destination(output, [picture], force)
    if output.suffix.lower() not in Image.registered_extensions():
        raise dml.ArgumentError(f"{output} names no picture format: end it with .png or .jpg")


def run_timed(builder: dml.GraphBuilder, precision: str, batch: Array) -> Array:
    """Compile a network and run it once, printing where and for how long."""
    print(f"Device: {builder.device}", flush=True)
    started = time.perf_counter()
    model = builder.build(precision=precision)
    built = time.perf_counter()
    result: Array = model.run({"input": batch})["output"]
    finished = time.perf_counter()
    print(
        f"Time: {built - started:.2f} s to build, {(finished - built) * 1000:.1f} ms for the first "
        f"run{CAUTIONS.get(builder.device.name, '')}"
    )
    return result


def command(body: Callable[[Arguments], None]) -> Callable[[Arguments], int]:
    """Make `body` return an exit status, and report what a user can mend without a traceback."""

    @functools.wraps(body)
    def main(argv: Arguments = None) -> int:
        try:
            body(argv)
        except (dml.GraphDSLError, OSError, MemoryError) as error:
            print(f"error: {str(error) or 'out of memory'}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
        return 0

    return main
