"""Every notebook runs from its own folder, and is stored with small outputs."""

import itertools
import json
import re
from pathlib import Path

import pytest

from tests.support import published_folder

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"
# What each notebook must show when it has run.
EXPECTED = {
    "1_first_graph.ipynb": ["<img", "contract_0", "add up to 1.0", "<pre"],
    "2_mnist.ipynb": ["Digits: [0 1 2 3 4 5 6 7 8 9]", "8 channels, 14 by 14"],
    "3_feature_maps.ipynb": ["Egyptian cat", "8 of 64 channels"],
    "4_swapping_weights.ipynb": ["Bound la_muse"],
    "5_dynamic_batch.ipynb": ["N = 100 gives (100, 16)", "N = 65 is outside every profile"],
    "6_roofline.ipynb": ["Every kernel, in order", "The graph&#x27;s operators", "N = 32"],
    "7_style_by_hand.ipynb": ["becomes 1.0", "3 of 64 channels", "of the sample: True"],
    "8_language_model.ipynb": ["A compiler is", "Each row adds up to 1: True", "' owl': "],
}

every_notebook = pytest.mark.parametrize(
    "path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.name
)


def expect_outputs(cells, name):
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    # A display that raises does not stop its cell.
    assert not [output for output in outputs if output["output_type"] == "error"]
    printed = "".join("".join(x.get("text") or x["data"].get("text/html", "")) for x in outputs)
    for text in EXPECTED[name]:
        assert text in printed


@every_notebook
def test_notebook_is_stored_with_small_outputs_that_any_reader_can_see(path):
    stored = path.read_text(encoding="utf-8")
    cells = [x for x in json.loads(stored)["cells"] if x["cell_type"] == "code"]
    assert [x["execution_count"] for x in cells] == list(range(1, len(cells) + 1))
    expect_outputs(cells, path.name)
    assert len(stored) < 400_000
    assert not re.search(r"<svg|<script|widget-view|[ \"'](/(home|Users|root|tmp)/|C:\\)", stored)


@every_notebook
def test_nothing_painted_in_a_published_style_is_stored(path):
    """Those styles are for personal use only. From the cell that reads one, none may show data."""
    stored = path.read_text(encoding="utf-8")
    cells = [x for x in json.loads(stored)["cells"] if x["cell_type"] == "code"]
    restricted = itertools.dropwhile(lambda x: "published_weights" not in str(x["source"]), cells)
    for cell in restricted if "style_transfer" in stored else ():
        assert "personal-use" in cell["metadata"].get("tags", ())
        assert not [x for x in cell["outputs"] if "data" in x]


@pytest.mark.slow
@pytest.mark.needs("ipykernel", "fast_sugiyama", "anywidget", "tokenizers", "matplotlib")
@every_notebook
def test_notebook_runs_from_its_own_folder(path):
    from notebooks.rerun import run

    if "published" in path.read_text(encoding="utf-8"):
        published_folder()
    expect_outputs(run(path).cells, path.name)
