"""Every notebook runs from its own folder, and is stored without outputs."""

import importlib
import json
import os
from pathlib import Path

import pytest

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"
# What each notebook must show when it has run.
EXPECTED = {"introduction.ipynb": ["convolution", "Digits: [0 1 2 3 4 5 6 7 8 9]"]}

every_notebook = pytest.mark.parametrize(
    "path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.name
)


def require(module):
    return importlib.import_module(module) if os.environ.get("CI") else pytest.importorskip(module)


@every_notebook
def test_notebook_is_stored_without_outputs(path):
    for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]:
        assert not cell.get("outputs")
        assert cell.get("execution_count") is None


@every_notebook
def test_notebook_runs_from_its_own_folder(path):
    nbclient, nbformat = require("nbclient"), require("nbformat")
    require("ipykernel")
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(path.parent), timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    for text in EXPECTED[path.name]:
        assert text in printed
