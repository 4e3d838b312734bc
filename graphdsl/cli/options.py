"""The options that several commands share, and the parsers of their values."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import click

from graphdsl.files import expect_replaceable

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

FILE = click.Path(dir_okay=False, path_type=Path)


@dataclass(frozen=True)
class ModelOptions:
    path: Path
    shapes: Sequence[tuple[str, list[int | str]]] = ()
    state: Sequence[tuple[str, str]] = ()
    precision: Literal["float32", "tf32", "float16"] | None = None
    device: str | None = None
    threads: int | None = None


@dataclass(frozen=True)
class PictureOptions:
    """How pictures are resized, scaled and normalised for a network."""

    white: float
    mean: Sequence[float] | None
    std: Sequence[float] | None
    imagenet: bool
    bgr: bool
    resize: tuple[int, int] | None
    crop: bool


class Parsed(click.ParamType):  # type: ignore[type-arg]  # Older clicks take no parameter.
    """An option's type, given a function that parses its text or raises `ValueError`."""

    def __init__(self, name: str, example: str, parse: Callable[[str], Any]) -> None:
        self.name, self._example, self._parse = name, example, parse

    def get_metavar(self, *arguments: Any, **keywords: Any) -> str:
        return self.name

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError:
            self.fail(f"{value!r} is not like {self._example}", param, ctx)


def named(text: str) -> tuple[str, str]:
    """Split `NAME=VALUE` at its last `=`."""
    name, _, value = text.rpartition("=")
    if not name or not value:
        raise ValueError(text)
    return name, value


def whole_number(text: str, least: int = 0) -> int:
    if not least <= (number := int(text)) < 2**31:
        raise ValueError(text)
    return number


def refuse_to_overwrite(path: Path, force: bool) -> None:
    """Raise if `path` exists or has no folder. Commands call this before doing any work."""
    expect_replaceable(path, None, overwrite=force)
    if not path.parent.is_dir():
        raise click.ClickException(f"cannot write {path}: there is no folder {path.parent}")


def _shape(text: str) -> tuple[str, list[int | str]]:
    name, sizes = named(text)
    parts = [x.strip() for x in sizes.strip("[]").split(",")]
    return name, [int(x) if re.fullmatch(r"-?\d+", x) else x for x in parts]


def _size(text: str) -> tuple[str, int]:
    name, size = named(text)
    return name, whole_number(size)


def _sides(text: str) -> tuple[int, int]:
    height, width = (whole_number(side, 1) for side in text.lower().split("x"))
    return height, width


def _positive(text: str) -> float:
    if not 0 < (number := float(text)) < math.inf:
        raise ValueError(text)
    return number


def _numbers(text: str) -> list[float]:
    numbers = [float(x) for x in text.split(",")]
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
        raise ValueError(text)
    return numbers


def _bundled(keyword: str, bundle: Any, *options: Decorator) -> Decorator:
    """Add options to a command, which receives them as one dataclass."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def gathered(**values: Any) -> Any:
            names = [x.name for x in dataclasses.fields(bundle) if x.name in values]
            parts = {name: values.pop(name) for name in names}
            return command(**values, **{keyword: bundle(**parts)})

        decorated: Callable[..., Any] = gathered
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


_MODEL_OPTIONS = (
    click.argument("path", metavar="MODEL", type=FILE),
    click.option(
        "--shape",
        "shapes",
        multiple=True,
        type=Parsed("INPUT=SIZES", "data=N,3,224,224", _shape),
        help="Replace an ONNX input's shape, as in data=N,3,224,224.",
    ),
    click.option(
        "--state",
        multiple=True,
        type=Parsed("INPUT=OUTPUT", "past=present", named),
        help="Make an ONNX input a state that an output updates, as in past=present.",
    ),
    click.option(
        "--precision",
        type=click.Choice(["float32", "tf32", "float16"], case_sensitive=False),
        metavar="NAME",
        help="float32, tf32 or float16. A saved model has its own.",
    ),
)
stored_model = _bundled("source", ModelOptions, *_MODEL_OPTIONS)
running_model = _bundled(
    "source",
    ModelOptions,
    *_MODEL_OPTIONS,
    click.option("-d", "--device", help="cuda, cuda:1, cpu, cuda-sim or reference."),
    click.option(
        "--threads", type=click.IntRange(1, 1024), metavar="N", help="A limit for the CPU."
    ),
)

_CHANNELS = Parsed("R,G,B", "0.5 or 0.485,0.456,0.406", _numbers)
pictures = _bundled(
    "pictures",
    PictureOptions,
    click.option(
        "--white",
        type=Parsed("NUMBER", "255", _positive),
        default=1.0,
        help="The value of a white pixel: 1 (the default) or, say, 255.",
    ),
    click.option("--mean", type=_CHANNELS, help="Subtract this from pixels."),
    click.option("--std", type=_CHANNELS, help="Then divide them by this."),
    click.option("--imagenet", is_flag=True, help="Use ImageNet's mean and deviation."),
    click.option("--bgr", is_flag=True, help="The network has blue first and red last."),
    click.option(
        "--resize",
        type=Parsed("HEIGHTxWIDTH", "480x640", _sides),
        help="Resize pictures, if the model does not fix their size.",
    ),
    click.option("--crop", is_flag=True, help="Resize by cropping and not by stretching."),
)

inputs = click.argument("files", metavar="[[INPUT=]FILE]...", nargs=-1)
sizes = click.option(
    "--size",
    "sizes",
    multiple=True,
    type=Parsed("SYMBOL=NUMBER", "N=8", _size),
    callback=lambda context, parameter, pairs: dict(pairs),
    help="Give a symbolic size a value, as in N=8.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
force = click.option("-f", "--force", is_flag=True, help="Overwrite files.")
