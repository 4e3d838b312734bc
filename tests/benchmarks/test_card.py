import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.card import command, processes, sample, steps
from benchmarks.card.report import Record, Report, digest_of_code

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the command is for Linux")

GPU = steps.Settings("cuda", True, None)


class Card:
    """Runs the command with steps of a test's own, on a card that it does not open."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.steps, self.turns = folder, {}, []
        self.identity, self.code = {"card": "H100", "is_gpu": True}, "one"
        monkeypatch.setattr(command, "all_steps", lambda: self.steps)
        monkeypatch.setattr(command, "_identify", lambda *_: dict(self.identity))
        monkeypatch.setattr(command, "digest_of_code", lambda _: self.code)

    def add(self, name, work):
        """`work` is an outcome, a function of the attempt, or a program's text."""

        def step(attempt):
            self.turns.append(name)
            if isinstance(work, str):
                return attempt.judge(attempt.execute(sys.executable, "-c", work))
            return work(attempt) if callable(work) else work

        self.steps[f"sample {name}"] = step

    def run(self, *arguments):
        self.turns.clear()
        return command.main(["--output", str(self.folder), *arguments])

    def statuses(self):
        saved = json.loads((self.folder / "report.json").read_text())["steps"]
        return [record["status"] for record in saved.values()]


@pytest.fixture
def card(tmp_path, monkeypatch):
    return Card(tmp_path, monkeypatch)


def attempt(folder, record=None, settings=GPU, seconds=120, save=lambda: None):
    deadline = time.monotonic() + seconds
    return steps.Attempt(settings, record or Record(), folder / "step.log", deadline, save)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def test_a_crash_loses_one_step_and_only_what_did_not_pass_is_run_again(card, capsys):
    card.add("a", "print('right')")
    card.add("b", "import os; os.kill(os.getpid(), 9)")
    card.add("c", lambda attempt: 1 / 0)
    card.add("d", ("skipped", "no tool"))
    card.add("e", ("passed", ""))
    assert card.run() == command.FAILED
    assert card.turns == list("abcde")
    assert capsys.readouterr().out.splitlines()[-6:-2] == [
        "Passed: sample a, sample e",
        "Skipped: sample d (no tool)",
        "Left: nothing",
        "Failed: sample b (crashed: Killed); sample c (ZeroDivisionError: division by zero)",
    ]
    card.add("b", ("passed", ""))
    card.add("c", ("passed", ""))
    assert card.run() == command.DONE
    assert sorted(card.turns) == list("bcd")


def test_a_failed_part_is_named_while_its_step_is_unfinished(card, capsys):
    def work(attempt):
        attempt.record.parts["one"] = {"status": "failed", "detail": ""}
        return "left", "1 failed"

    card.add("a", work)
    assert card.run() == command.FAILED
    printed = capsys.readouterr().out
    assert "Left: sample a (1 failed)\nFailed: sample a (1 failed)\n  sample a: one\n" in printed


def test_a_failure_stands_if_its_retry_runs_out_of_time(card):
    card.add("a", ("failed", "wrong"))
    card.run()
    card.add("a", steps.OUT_OF_TIME)
    assert (card.run(), card.turns) == (command.FAILED, ["a"])


def test_a_step_that_never_ends_starves_no_other(card, monkeypatch):
    now = [0.0]

    def needing(seconds):
        def work(attempt):
            fits = now[0] + seconds <= attempt.deadline
            now[0] = min(now[0] + seconds, attempt.deadline)
            return ("passed", "") if fits else steps.OUT_OF_TIME

        return work

    monkeypatch.setattr(command.time, "monotonic", lambda: now[0])
    for name, seconds in {"endless": 1e9, "long": 400, "longer": 450, "short": 10}.items():
        card.add(name, needing(seconds))
    assert card.run() == command.UNFINISHED
    assert card.statuses() == ["left", "left", "left", "passed"] and 470 < now[0] <= 480
    for _ in range(4):
        card.run()
    assert card.statuses() == ["left", "passed", "passed", "passed"]


@pytest.mark.parametrize("change", ["card", "code", "side", "afresh", "damage"])
def test_a_report_of_something_else_is_set_aside(card, change):
    card.add("a", ("passed", ""))
    card.run()
    assert (card.run(), card.turns) == (command.DONE, [])
    if change == "damage":
        (card.folder / "report.json").write_text('{"subject": ')
    before = (card.folder / "report.json").read_text()
    card.identity["card"] = "T4" if change == "card" else "H100"
    card.code = "two" if change == "code" else "one"
    card.run(*{"side": ["--side", "48"], "afresh": ["--afresh"]}.get(change, []))
    assert card.turns == ["a"]
    assert (card.folder / "previous.json").read_text() == before


def test_the_digest_follows_the_sources_and_not_the_bytecode(tmp_path):
    (tmp_path / "graphdsl" / "__pycache__").mkdir(parents=True)
    (kernel := tmp_path / "graphdsl" / "kernel.cuh").write_text("1")
    before = digest_of_code(tmp_path)
    (tmp_path / "graphdsl" / "__pycache__" / "module.pyc").write_text("1")
    assert digest_of_code(tmp_path) == before
    kernel.write_text("2")
    assert digest_of_code(tmp_path) != before


def test_a_signal_ends_the_step_and_leaves_the_report(card):
    card.add("a", ("passed", ""))
    pid = card.folder / "pid"
    card.add(
        "b",
        f"import os, time; print(os.getpid(), file=open({str(pid)!r}, 'w'), flush=True);"
        f"time.sleep(0.1); os.kill(os.getppid(), {signal.SIGTERM}); time.sleep(60)",
    )
    card.add("c", ("passed", ""))
    assert card.run() == command.UNFINISHED
    assert card.statuses() == ["passed", "left", "left"]
    assert has_ended(int(pid.read_text()))


def test_the_deadline_ends_a_whole_group_that_ignores_interrupts(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "_GRACE_SECONDS", 0.2)
    log, deadline = tmp_path / "log", time.monotonic() + 0.8
    script = "trap '' INT TERM; sleep 60 & echo $!; wait"
    assert processes.execute(["sh", "-c", script], log, deadline) is None
    assert time.monotonic() < deadline + 5
    wait_until(lambda: has_ended(int(log.read_text())))


def test_with_no_gpu_it_says_so_in_one_line(tmp_path, monkeypatch, capsys):
    (tmp_path / "cupy.py").write_text("raise ImportError('absent')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert command.main(["--output", str(tmp_path / "card")]) == command.CANNOT_START
    (line,) = "".join(capsys.readouterr()).splitlines()
    assert line.startswith("error: there is no GPU to check: ") and "CuPy" in line
    assert not (tmp_path / "card").exists()


@pytest.mark.parametrize(("precision", "status"), [("float32", 1), ("float16", 0)])
def test_a_sample_is_held_to_the_tolerance_of_its_precision(monkeypatch, precision, status):
    class Skewed:
        """Off by a thousandth on any device but the CPU."""

        def builder(self, device, side):
            self.factor = 1 if device == "cpu" else 1.001
            return self

        def build(self, precision=None):
            return lambda x, factor=self.factor: x * factor

        input = sample.SEEDED["mnist"].input

    monkeypatch.setitem(sample.SEEDED, "skewed", Skewed())
    assert sample.main(["cuda", "skewed", precision]) == status


def test_the_sanitizer_wraps_a_sample_and_its_verdict_counts(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert steps.sanitize("mnist", "tf32", attempt(tmp_path))[0] == "skipped"
    (program := tmp_path / "compute-sanitizer").write_text('#!/bin/sh\necho "$@"; exit 1')
    program.chmod(0o755)
    status, arguments = steps.sanitize("mnist", "tf32", attempt(tmp_path))
    assert status == "failed" and "--error-exitcode=1" in arguments
    assert arguments.endswith("-m benchmarks.card.sample cuda mnist tf32")


@pytest.mark.needs("torch")
def test_the_benchmark_resumes_its_own_timings_and_no_others(tmp_path, monkeypatch):
    (results := tmp_path / "benchmark" / "results.json").parent.mkdir()
    results.write_text("of another card")
    problems, resumed = {"compile": "skipped: out of time", "cudnn": "failed: wrong"}, []

    def pretend(words, log, deadline, tick):
        if "-c" in words:
            log.write_text("True\n")
            return 0
        resumed.append("--resume" in words and results.exists())
        engines = {x: {"problem": problems.get(x), "time_ms": 1, "error": 0} for x in steps.ENGINES}
        rows = [{**vars(case), "engines": engines} for case in steps.CASES]
        results.write_text(json.dumps({"rows": rows}))
        tick()
        return int(bool(problems))

    monkeypatch.setattr(steps, "execute", pretend)
    record = Record()
    assert steps.benchmark(attempt(tmp_path, record)) == ("left", "16 left, 16 failed, 16 passed")
    assert record.has_failed
    problems.clear()
    assert steps.benchmark(attempt(tmp_path, record)) == ("passed", "48 passed")
    assert resumed == [False, True]


SUITE = """
import os, pathlib, time
import pytest

HERE = pathlib.Path(__file__).parent

@pytest.mark.gpu
@pytest.mark.parametrize("name", ["passes", "skips", "fails", "crashes", "hangs", "last"])
def test(name):
    with (HERE / "ran").open("a") as file:
        print(name, file=file)
    if name == "skips":
        pytest.skip("no data")
    if not (HERE / "mended").exists():
        assert name != "fails"
        if name == "crashes":
            os.kill(os.getpid(), 9)
        if name == "hangs":
            time.sleep(600)

def test_without_the_marker():
    assert False
"""


@pytest.mark.slow
@pytest.mark.parametrize("xdist", [False, pytest.param(True, marks=pytest.mark.needs("xdist"))])
def test_tests_go_on_past_a_crash_and_a_hang_and_are_not_repeated(tmp_path, monkeypatch, xdist):
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    (ran := tmp_path / "ran").touch()
    monkeypatch.setenv("PYTEST_ADDOPTS", str(tmp_path))
    monkeypatch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "1")
    monkeypatch.setattr(steps.importlib.util, "find_spec", lambda name: xdist or name != "xdist")
    monkeypatch.setattr(processes, "_TICK_SECONDS", 0.1)
    record = Record()

    def interrupt_a_hang():
        if ran.read_text().endswith("hangs\n") and any(
            "hangs" in name and part["detail"] == "started" for name, part in record.parts.items()
        ):
            raise TimeoutError

    def named(status):
        return {name.partition("[")[2][:-1] for name in record.named(status)}

    while "last" not in named("passed"):
        assert ran.read_text().count("\n") < 12
        try:
            steps.tests(attempt(tmp_path, record, save=interrupt_a_hang))
        except TimeoutError:
            ran.write_text(ran.read_text() + "interrupted\n")
    assert (named("failed"), named("left")) == ({"fails", "crashes"}, {"hangs"})
    (tmp_path / "mended").touch()
    assert steps.tests(attempt(tmp_path, record)) == ("passed", "5 passed, 1 skipped")
    assert [ran.read_text().count(name) for name in ("passes", "skips", "last")] == [1, 1, 1]


@pytest.mark.slow
def test_a_killed_trial_leaves_a_report_that_says_it_is_not_of_a_gpu(tmp_path):
    words = "-m", "benchmarks.card", "--device", "cuda-sim", "--steps", "sample", "--output"
    report = Report(tmp_path / "report.json", {})

    def has_a_result():
        return report.path.exists() and not report.resume() and first().status != "left"

    def first():
        return report.steps["sample mnist float32"]

    with subprocess.Popen([sys.executable, *words, tmp_path], cwd=processes.ROOT) as process:
        try:
            wait_until(has_a_result, 200)
        finally:
            os.kill(process.pid, signal.SIGTERM)
    assert process.returncode == command.UNFINISHED
    assert first().status == "passed" and "differs from the CPU" in first().detail
    assert "NOT A GPU" in json.loads(report.path.read_text())["subject"]["warning"]
