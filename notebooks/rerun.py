"""Runs notebooks on the CPU, and stores them with small outputs.

    python notebooks/rerun.py [NOTEBOOK...]

The default is all of them. It needs the `dev` extra.
"""

import os
import sys
from pathlib import Path

import nbclient
import nbformat

# A stored output keeps the first of these that it has. No widget works without its kernel.
RICH_FORMATS = "text/html", "image/jpeg", "image/png"
# A cell with this tag stores only what it prints, since its pictures may not be redistributed.
UNSTORED = "personal-use"


def run(path: Path) -> nbformat.NotebookNode:
    """Return a notebook after running it in its own folder."""
    notebook = nbformat.read(path, as_version=4)
    options = {"timeout": 300, "record_timing": False, "store_widget_state": False}
    return nbclient.execute(notebook, cwd=str(path.parent), coalesce_streams=True, **options)


def trim(notebook: nbformat.NotebookNode) -> None:
    """Drop spare formats, and what differs between machines: versions and downloads' progress."""
    notebook.metadata.language_info = {"name": "python"}
    for cell in (x for x in notebook.cells if x.cell_type == "code"):
        cell.outputs = [x for x in cell.outputs if x.get("name") != "stderr"]
        if UNSTORED in cell.metadata.get("tags", ()):
            cell.outputs = [x for x in cell.outputs if "data" not in x]
        for output in (x for x in cell.outputs if "data" in x):
            kept = ["text/plain", *[x for x in RICH_FORMATS if x in output.data][:1]]
            output.data = {x: output.data[x] for x in kept}


def main() -> None:
    os.environ["GRAPHDSL_DEVICE"] = "cpu"
    for path in list(map(Path, sys.argv[1:])) or sorted(Path(__file__).parent.glob("*.ipynb")):
        trim(notebook := run(path))
        nbformat.write(notebook, path)
        print(f"{path.name}: {path.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
