"""The samples show users what to write, so they use nothing that a user should not."""

import ast
import json
from pathlib import Path

import pytest

import graphdsl as dml

ROOT = Path(__file__).parents[2]


def private_uses(code):
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.ImportFrom(module=str(module)) if module.split(".")[0] == "graphdsl":
                yield module
            case ast.alias(name, alias) if name.split(".")[0] == "graphdsl":
                if (name, alias) not in [("graphdsl", "dml"), ("graphdsl.functional", "F")]:
                    yield name
            case ast.Attribute(ast.Name("dml"), name) if name not in dir(dml):
                yield f"dml.{name}"


def code_in(path):
    text = path.read_text("utf-8")
    if path.suffix == ".py":
        return text
    cells = json.loads(text)["cells"]
    return "\n".join("".join(x["source"]) for x in cells if x["cell_type"] == "code")


@pytest.mark.parametrize("pattern", ["models/**/*.py", "notebooks/*.ipynb"])
def test_the_samples_use_only_the_public_interface(pattern):
    found = {path.name: list(private_uses(code_in(path))) for path in ROOT.glob(pattern)}
    assert found
    assert {name: uses for name, uses in found.items() if uses} == {}


@pytest.mark.parametrize(
    "code", ["from graphdsl.files import saving", "import graphdsl.files", "dml.files.saving"]
)
def test_a_private_use_is_noticed(code):
    assert list(private_uses(code))
