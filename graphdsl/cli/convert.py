"""`graphdsl convert`, which saves a model as a .gdsl file."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import graphdsl as dml
from graphdsl.cli import info, options
from graphdsl.cli.terminal import progress, say, say_json
from graphdsl.display.markup import plain


def _ranges(text: str) -> dict[str, list[int]]:
    ranges = {}
    for name, limits in map(options.named, text.split(",")):
        numbers = [options.whole_number(x) for x in limits.split(":")]
        if len(numbers) not in (1, 3) or name.strip() in ranges:
            raise ValueError(text)
        ranges[name.strip()] = numbers * (3 // len(numbers))
    return ranges


@click.command()
@options.stored_model
@click.option("-o", "--output", type=options.FILE, help="The default is MODEL's name with .gdsl.")
@click.option(
    "--profile",
    "profiles",
    multiple=True,
    type=options.Parsed("SYMBOL=MIN:OPT:MAX,...", "N=1:32:32 or N=1:8:8,H=224", _ranges),
    help="Add an optimisation profile, as in N=1:32:32. Repeat it for more.",
)
@click.option(
    "--bits", type=click.Choice(["8", "4"]), help="Quantise the weights to this many bits."
)
@click.option(
    "--exclude",
    multiple=True,
    metavar="PATTERN",
    help="Do not quantise the weights that match, as in 'head.*'.",
)
@options.inputs
@options.pictures
@options.force
@options.as_json
def convert(
    source: options.ModelOptions,
    output: Path | None,
    profiles: Sequence[Mapping[str, list[int]]],
    bits: str | None,
    exclude: Sequence[str],
    files: Sequence[str],
    pictures: options.PictureOptions,
    force: bool,
    as_json: bool,
) -> None:
    """Save a model as a .gdsl file, which loads on any device.

    With --bits, any further files are typical inputs, as `run` takes them, on which the error is
    measured. With 8 bits they also calibrate the activations, which are then quantised too.
    """
    from graphdsl.cli.loading import open_model
    from graphdsl.cli.quantizing import quantized

    if not bits and (files or exclude):
        raise click.UsageError("input files and --exclude are for quantising, so add --bits")
    path = output or Path(f"{source.path.stem}.gdsl")
    if path.suffix.lower() == ".onnx":
        raise click.UsageError("convert writes saved models, so end the output's name with .gdsl")
    options.refuse_to_overwrite(path, force)
    # A file holds no kernels, so there is no need to compile any.
    model = open_model(source, "reference", [dml.Profile(ranges) for ranges in profiles])
    facts: dict[str, Any] = {"written": str(path)}
    if bits:
        model, report = quantized(model, int(bits), exclude, files, pictures)
        facts["quantization"] = asdict(report)
    with progress(f"Writing {path.name}"):
        model.save(path, overwrite=force)
    if as_json:
        say_json(facts | info.describe(model))
    else:
        info.show(info.describe(model))
        say(f"Wrote {plain(path)}")
