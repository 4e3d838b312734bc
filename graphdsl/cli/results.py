"""Summarises a run's outputs, and writes them to files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphdsl.cli.options import PictureOptions
from graphdsl.cli.pixels import to_picture
from graphdsl.cli.terminal import say, say_table, tensor_text
from graphdsl.display.markup import plain
from graphdsl.errors import ArgumentError
from graphdsl.files import saving
from graphdsl.ir.tensor import Array, is_float
from graphdsl.runtime.numpy_files import write_arrays
from graphdsl.tools.images import pillow_format, write_picture

_MOST_ROWS_SHOWN = 16


def summarize(array: Array, top: int, labels: Sequence[str] | None) -> dict[str, Any]:
    """Return an output's range and, if it holds class scores, the `top` best of each row."""
    summary: dict[str, Any] = {"dtype": array.dtype.name, "shape": list(array.shape)}
    if array.size:
        with np.errstate(all="ignore"):
            mean = array.mean(dtype=np.float64).item()
        summary |= {"min": array.min().item(), "max": array.max().item(), "mean": mean}
    if (rows := _as_scores(array)) is not None:
        names = labels if labels and len(labels) == rows.shape[1] else None
        summary["top"] = [
            [
                {"index": i, "label": names[i] if names else None, "score": row[i].item()}
                for i in np.argsort(-row, kind="stable")[:top].tolist()
            ]
            for row in rows
        ]
    return summary


def expect_labelled(outputs: Mapping[str, Array], labels: Sequence[str]) -> None:
    scores = (_as_scores(array) for array in outputs.values())
    if len(labels) not in (counts := [rows.shape[1] for rows in scores if rows is not None]):
        found = " or ".join(map(str, counts)) or "no"
        raise ArgumentError(f"there are {len(labels)} labels, but the model scores {found} classes")


def show_runs(reports: Sequence[Mapping[str, Any]], *, with_files: bool) -> None:
    for report in reports:
        if with_files:
            say(f"{plain(report['files'][0])}:")
        for name, summary in report["outputs"].items():
            _show_output(name, summary)
        if report["written"]:
            say(f"Wrote {plain(report['written'])}")


def _show_output(name: str, summary: Mapping[str, Any]) -> None:
    figures = "".join(f"  {x} {summary[x]:.5g}" for x in ("min", "max", "mean") if x in summary)
    say(f"{plain(name)}  {tensor_text(summary['dtype'], summary['shape'])}{figures}")
    rows = summary.get("top", [])
    for place, best in enumerate(rows[:_MOST_ROWS_SHOWN]):
        if len(rows) > 1:
            say(f"  item {place}")
        say_table(([x["index"], f"{x['score']:.4g}", x["label"] or ""] for x in best), "    ")
    if len(rows) > _MOST_ROWS_SHOWN:
        say(f"  and {len(rows) - _MOST_ROWS_SHOWN} more items, which --json lists")


def expect_writable(path: Path, names: Sequence[str]) -> None:
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".npz"):
        pillow_format(path)
    if suffix != ".npz" and len(names) > 1:
        raise ArgumentError(
            f"{path} can hold only one of the outputs {list(names)}; choose one with --select, or "
            "write a .npz file"
        )


def write(path: Path, outputs: Mapping[str, Array], pictures: PictureOptions, force: bool) -> None:
    suffix, (name, first) = path.suffix.lower(), next(iter(outputs.items()))
    if suffix not in (".npy", ".npz"):
        write_picture(path, to_picture(first, name, pictures), overwrite=force)
        return
    with saving(path, None, overwrite=force) as file:
        if suffix == ".npz":
            write_arrays(file, outputs)
        else:
            np.save(file, first, allow_pickle=False)


def _as_scores(array: Array) -> Array | None:
    """Return `[classes]`, `[N, classes]` or `[N, classes, 1, 1]` floats as rows, and else None."""
    shape = array.shape if array.ndim > 1 else (1, *array.shape, 1)
    if not is_float(array.dtype) or shape[1] < 2 or any(size != 1 for size in shape[2:]):
        return None
    return array.reshape(shape[:2])
