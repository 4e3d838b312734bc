"""`graphdsl view`, which writes the interactive view of a model as one HTML file."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import click

import graphdsl as dml
from graphdsl.cli import options
from graphdsl.cli.terminal import progress, say
from graphdsl.display.markup import plain


@click.command()
@options.running_model
@options.inputs
@options.sizes
@click.option("-o", "--output", type=options.FILE, help="The default is MODEL's name with .html.")
@click.option("--graph-only", is_flag=True, help="Compile and run nothing: no kernels or times.")
@options.pictures
@options.force
def view(
    source: options.ModelOptions,
    files: Sequence[str],
    sizes: Mapping[str, int],
    output: Path | None,
    graph_only: bool,
    pictures: options.PictureOptions,
    force: bool,
) -> None:
    """Write a page in which to explore a model, its kernels and their times.

    The model is timed as by `profile`. An output that ends in .svg is a picture of the graph.
    """
    from graphdsl.cli import feeds, loading
    from graphdsl.tools.viewing import require_layout

    path = output or Path(f"{source.path.stem}.html")
    if path.suffix.lower() not in (".html", ".htm", ".svg"):
        raise click.UsageError(f"the output must end in .html or .svg, unlike {path}")
    graph_only = graph_only or path.suffix.lower() == ".svg"
    if graph_only and (files or sizes):
        raise click.UsageError("--graph-only and .svg run nothing, so take no files or --size")
    options.refuse_to_overwrite(path, force)
    require_layout()  # Before the model is compiled and timed, which may take minutes.
    model, cost = loading.open_model(source, "reference" if graph_only else None), None
    if not graph_only:
        inputs = feeds.read_feed(model, files, pictures) if files else None
        try:
            with progress("Measuring"):
                cost = dml.CostModel().profile_measure(model, inputs, sizes=sizes)
        except dml.GraphDSLError as error:
            raise type(error)(f"{error}. For a view with no run, give --graph-only") from None
    with progress(f"Writing {path.name}"):
        dml.view(model, cost).save(path, overwrite=force)
    say(f"Wrote {plain(path)}")
