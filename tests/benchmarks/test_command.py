import json
import multiprocessing
import time

import numpy as np
import pytest

import graphdsl as dml
from benchmarks.gpu.cases import Case, Row

MNIST = ["--device", "cuda-sim", "--networks", "mnist"]


def run(gpu, folder, *arguments):
    status = gpu.command.main([*MNIST, "--output", str(folder), *arguments])
    return status, json.loads((folder / "results.json").read_text())


@pytest.fixture
def settings(gpu, tmp_path):
    return gpu.engines.Settings("cuda-sim", False, tmp_path / "card.lock")


@pytest.mark.slow
def test_a_simulated_run_fills_the_tables_and_judges_nothing(gpu, tmp_path, capsys):
    status, saved = run(gpu, tmp_path, "--precisions", "float16", "--engines", "graphdsl", "cudnn")
    assert status == 0
    assert capsys.readouterr().out.count("NOT GPU TIMINGS") == 2
    assert (saved["gpu_timings"], saved["card"]) == (False, None)
    assert {target["verdict"] for target in saved["targets"]} == {"not measured"}
    ours, peer = saved["rows"][0]["engines"].values()
    assert saved["rows"][0]["speed_ratio"] == peer["time_ms"] / ours["time_ms"]
    assert 0 < ours["error"] < 1e-2
    assert sum(kernel["share"] for kernel in ours["kernels"]) == pytest.approx(1)
    assert {kernel["over_roofline"] for kernel in ours["kernels"]} == {None}


@pytest.mark.parametrize("name", ["attention", pytest.param("bert", marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_a_transformer_is_checked_and_timed_at_a_small_size(gpu, tmp_path, name):
    small = "--networks", name, "--side", "41", "--batch", "1", "--engines", "graphdsl"
    status, saved = run(gpu, tmp_path, *small)
    result = saved["rows"][0]["engines"]["graphdsl"]
    assert (status, result["problem"]) == (0, None)
    assert 0 < result["error"] < 1e-2 and result["kernels"]


@pytest.mark.exhaustive
def test_the_compiled_peer_is_checked_and_timed(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    status, saved = run(gpu, tmp_path, "--precisions", "float32", "--engines", "compile")
    result = saved["rows"][0]["engines"]["compile"]
    assert (status, result["problem"]) == (0, None)
    assert result["error"] < 1e-5 and result["time_ms"] > 0


def test_what_the_budget_leaves_out_is_marked(gpu, tmp_path, capsys):
    status, saved = run(gpu, tmp_path, "--budget", "1")
    problems = [x["problem"] for row in saved["rows"] for x in row["engines"].values()]
    assert status == 0
    assert [x.partition(":")[0] for x in problems] == ["skipped"] * 9
    assert "| MNIST, tf32 | skipped | skipped | skipped | - |" in capsys.readouterr().out


def test_resuming_keeps_the_finished_timings_of_the_same_set_up(gpu, tmp_path):
    def times(*arguments):
        engines = run(gpu, tmp_path, "--budget", "1", *arguments)[1]["rows"][0]["engines"]
        return {engine: result["time_ms"] for engine, result in engines.items()}

    _, saved = run(gpu, tmp_path, "--budget", "1")
    saved["rows"][0]["engines"]["cudnn"] |= {"problem": None, "time_ms": 7}
    saved["rows"][0]["engines"]["compile"] |= {"problem": "failed: late", "time_ms": 8}
    for arguments, kept in [(["--resume"], 7), ([], None), (["--resume", "--tune"], None)]:
        (tmp_path / "results.json").write_text(json.dumps(saved))
        assert times(*arguments) == {"graphdsl": None, "cudnn": kept, "compile": None}


@pytest.mark.slow
def test_a_wrong_result_is_not_timed_and_loses_no_other_row(gpu, settings, tmp_path):
    rows = [Row(Case("super_resolution", "float32", side=8)), Row(Case("mnist", "float32"))]
    for row, factor in zip(rows, (1.01, 1), strict=True):
        np.save(gpu.worker.oracle_path(row.case, settings), gpu.engines.oracle(row.case) * factor)
    schedule = gpu.schedule.Schedule(settings, tmp_path, 2, time.monotonic() + 300, print)
    schedule.run(rows, ["cudnn"])
    wrong, right = (row.results["cudnn"] for row in rows)
    assert "differs" in wrong.problem and wrong.time_ms is None
    assert right.problem is None and right.time_ms > 0


@pytest.mark.parametrize(("dies", "problem"), [(True, "exit code -9"), (False, "out of time")])
def test_a_worker_that_dies_or_is_late_is_marked(gpu, settings, tmp_path, dies, problem):
    others = set(multiprocessing.active_children())
    worker = gpu.schedule.Worker(Row(Case("mnist", "tf32")), "cudnn", settings, tmp_path)
    (process,) = set(multiprocessing.active_children()) - others
    if dies:
        process.kill()
    gpu.schedule.attend([worker], time.monotonic() + 60 * dies)
    assert problem in worker.result.problem
    assert not process.is_alive()


@pytest.mark.parametrize("result", [np.full(4, np.nan), np.full(4, 1.02), np.ones((1, 4))])
def test_the_check_refuses(gpu, result):
    with pytest.raises(dml.GraphDSLError, match="the result"):
        gpu.worker.check(result, np.ones(4), "float16", "graphdsl")


def test_a_part_with_no_cases_is_an_error(gpu, capsys):
    assert gpu.command.main(["--networks", "style", "--precisions", "tf32"]) == 1
    assert "float16 only" in capsys.readouterr().err
