"""`graphdsl run`, which runs a model on files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from graphdsl.cli import options
from graphdsl.cli.options import ModelOptions, PictureOptions
from graphdsl.cli.terminal import progress, say_json
from graphdsl.errors import ArgumentError


@click.command()
@options.running_model
@options.inputs
@click.option(
    "-o",
    "--output",
    type=options.FILE,
    help="Write a picture, a .npy or a .npz. {} stands for the input's name.",
)
@click.option("--select", metavar="OUTPUT", multiple=True, help="Keep only these outputs.")
@click.option("--labels", type=options.FILE, help="A text file that names a class on each line.")
@click.option("--top", type=click.IntRange(1), default=5, help="How many classes to list (5).")
@options.pictures
@options.force
@options.as_json
def run(
    source: ModelOptions,
    files: Sequence[str],
    output: Path | None,
    select: Sequence[str],
    labels: Path | None,
    top: int,
    pictures: PictureOptions,
    force: bool,
    as_json: bool,
) -> None:
    """Run a model on pictures, .npy or .npz files.

    A model with one input runs once for each file. Pictures are resized to fit, and by default
    become RGB or grey from 0 to 1. A picture that is written is converted back in the same way.
    A model's state passes from each of those runs to the next.
    """
    from graphdsl.cli import feeds, loading, results
    from graphdsl.tools.images import read_labels

    names = read_labels(labels) if labels else None
    model = loading.open_model(source)
    if unknown := [name for name in select if name not in model.outputs]:
        raise ArgumentError(f"the model's outputs are {list(model.outputs)}, and not {unknown}")
    chosen = list(dict.fromkeys(select or model.outputs))
    runs = feeds.each_run(model, files)
    stems = [feeds.split_name(model, each[0])[1].stem if each else "output" for each in runs]
    paths = [Path(str(output).replace("{}", stem)) for stem in stems] if output else []
    if len(set(paths)) < len(paths):
        raise ArgumentError("each input needs a file of its own: put {} in the output's name")
    for path in paths:
        results.expect_writable(path, chosen)
        options.refuse_to_overwrite(path, force)

    reports: list[dict[str, Any]] = []
    runner = model.create_context(None) if model.states else model
    try:
        with progress("Running", len(runs)) as advance:
            for place, each in enumerate(runs):
                everything = runner.run(feeds.read_feed(model, each, pictures))
                outputs = {name: everything[name] for name in chosen}
                if names is not None:
                    results.expect_labelled(outputs, names)
                if paths:
                    results.write(paths[place], outputs, pictures, force)
                summaries = {name: results.summarize(x, top, names) for name, x in outputs.items()}
                written = str(paths[place]) if paths else None
                reports.append({"files": each, "outputs": summaries, "written": written})
                advance()
    finally:  # One bad file must not lose the results of those before it.
        if not as_json:
            results.show_runs(reports, with_files=len(runs) > 1)
        elif reports:
            say_json({"device": str(model.device), "runs": reports})
