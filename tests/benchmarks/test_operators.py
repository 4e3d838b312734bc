import dataclasses

import pytest

import graphdsl as dml
from benchmarks.operators import command
from benchmarks.operators.cases import CASES, ours


def test_the_sweep_lists_the_worst_first(capsys):
    command.main(["--operators", "compare", "sum of all", "--types", "float32", "int8"])
    rows = [x.split(" | ") for x in capsys.readouterr().out.splitlines()[2:]]
    worst = [min(map(float, x[3:6])) for x in rows]
    assert len(rows) == 3
    assert worst == sorted(worst)
    assert sorted(x[7] for x in rows) == ["0.5", "0.5", "0.8"]


def test_a_wrong_result_is_not_timed(monkeypatch, capsys):
    wrong = dataclasses.replace(
        CASES["exp"], function=lambda _, x: x + isinstance(x, dml.Expression)
    )
    monkeypatch.setitem(CASES, "exp", wrong)
    assert command.main(["--operators", "exp", "--types", "float32"]) != 0
    assert "differs from PyTorch's" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_case_can_be_declared_at_symbolic_sizes(name):
    case, builder = CASES[name], dml.GraphBuilder("reference")
    types = ["int64" if i == case.indices else case.types[0] for i in range(len(case.shapes))]
    inputs = [
        builder.input(f"x{i}", *x) for i, x in enumerate(zip(case.shapes, types, strict=True))
    ]
    assert isinstance(case.function(ours(), *inputs), dml.Expression)
