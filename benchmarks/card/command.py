"""Checks graphdsl on this machine's GPU within a time budget, and goes on from where it stopped.

The exit status is 0 if all is done, 1 if anything failed, 2 if it cannot start, as when there is
no GPU, and 3 if steps are left.
"""

import argparse
import contextlib
import json
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.card.processes import ROOT, describe_exit, execute, last_lines
from benchmarks.card.report import Record, Report, digest_of_code
from benchmarks.card.steps import GROUPS, OUT_OF_TIME, Attempt, Settings, Step, all_steps
from graphdsl.errors import DeviceError
from models.style_transfer import BORDER

DONE, FAILED, CANNOT_START, UNFINISHED = range(4)
NOT_A_GPU = "NOT A GPU: this is a trial of the command, and says nothing of any hardware."
_START_UP_SECONDS = 2.0
"""What is set aside for this process to start and to end."""
_SHORTEST_TURN_SECONDS, _SHORTEST_SHARE_SECONDS = 3.0, 30.0
_OUTPUT_LINES, _FAILURES_SHOWN = 80, 10


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    deadline = time.monotonic() + options.budget - _START_UP_SECONDS
    steps = {name: x for name, x in all_steps().items() if name.split()[0] in options.steps}
    # Steps have process groups of their own, so a signal to this one must be passed on.
    signals = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    with contextlib.ExitStack() as stack:
        for number in signals:
            if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
                before = signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, before)
        try:
            report = _open_report(options, deadline)
        except (DeviceError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            return CANNOT_START
        settings = Settings(options.device, report.subject["is_gpu"], options.side)
        with contextlib.suppress(KeyboardInterrupt):
            run_steps(steps, settings, report, deadline)
    return summarize(report, list(steps))


def run_steps(
    steps: Mapping[str, Step], settings: Settings, report: Report, deadline: float
) -> None:
    """Give a turn to each step that has not passed, and then another to those that are left.

    The step that has had least time goes first, which at first is their own order. A first turn is
    at most half of the time that remains, so that a long step or one that hangs starves no other.
    """
    records = {name: report.steps.setdefault(name, Record()) for name in steps}
    report.save()
    for wanted in (("left", "failed", "skipped"), ("left",)):
        waiting = [name for name in steps if records[name].status in wanted]
        for name in sorted(waiting, key=lambda name: records[name].seconds):
            seconds = deadline - time.monotonic()
            if seconds < _SHORTEST_TURN_SECONDS:
                return
            if not records[name].seconds and len(waiting) > 1:
                seconds = min(seconds, max(seconds / 2, _SHORTEST_SHARE_SECONDS))
            _take_turn(name, steps[name], settings, report, seconds)
            waiting.remove(name)


def summarize(report: Report, names: Sequence[str]) -> int:
    """Print how these steps stand, and return the exit status."""
    records = {name: report.steps.get(name, Record()) for name in names}
    print()
    for status in ("passed", "skipped", "left", "failed"):
        alike: dict[str, list[str]] = {}
        for name, record in records.items():
            if record.status == status or (status == "failed" and record.has_failed):
                has_detail = status != "passed" or record.parts
                alike.setdefault(f" ({record.detail})" if has_detail else "", []).append(name)
        listed = "; ".join(", ".join(group) + detail for detail, group in alike.items())
        print(f"{status.capitalize()}: {listed or 'nothing'}")
    failures = [f"{name}: {x}" for name, record in records.items() for x in record.named("failed")]
    for failure in failures[:_FAILURES_SHOWN]:
        print(f"  {failure}")
    if len(failures) > _FAILURES_SHOWN:
        print(f"  and {len(failures) - _FAILURES_SHOWN} more")
    print(f"The report is {report.path}")
    if warning := report.subject.get("warning"):
        print(warning)
    if any(record.has_failed for record in records.values()):
        print("FAILED. Run it again to retry, and to go on with anything that is left.")
        return FAILED
    if any(record.status == "left" for record in records.values()):
        print("UNFINISHED. Nothing has failed so far. Run it again to go on.")
        return UNFINISHED
    print("DONE. Nothing failed.")
    return DONE


def _take_turn(name: str, step: Step, settings: Settings, report: Report, seconds: float) -> None:
    record, log = report.steps[name], report.path.parent / f"{name.replace(' ', '-')}.log"
    start, spent = time.monotonic(), record.seconds
    if not spent:
        log.unlink(missing_ok=True)

    def save() -> None:
        record.seconds = round(spent + time.monotonic() - start, 3)
        record.output = last_lines(log, _OUTPUT_LINES)
        report.save()

    print(f"{name}: ", end="", flush=True)
    if record.status != "failed":  # A failure stands until a retry ends.
        record.status, record.detail = "left", "interrupted"
    try:
        outcome = step(Attempt(settings, record, log, start + seconds, save))
        if outcome != OUT_OF_TIME or record.status != "failed":
            record.status, record.detail = outcome
    except Exception as error:
        traceback.print_exc()
        record.status, record.detail = "failed", f"{type(error).__name__}: {error}"
    finally:
        save()
    print(f"{record.status} after {record.seconds - spent:.0f} s: {record.detail}", flush=True)


def _open_report(options: argparse.Namespace, deadline: float) -> Report:
    subject = _identify(options.device, deadline)
    subject |= {"code": digest_of_code(ROOT), "side": options.side}
    subject |= {} if subject["is_gpu"] else {"warning": NOT_A_GPU}
    print(subject["card"], flush=True)
    options.output.mkdir(parents=True, exist_ok=True)
    report = Report(options.output.resolve() / "report.json", subject)
    if report.path.exists() and (reason := "is not wanted" if options.afresh else report.resume()):
        kept = report.path.replace(report.path.with_name("previous.json"))
        print(f"Starting afresh: the last report {reason}. It is now {kept}")
    return report


def _identify(device: str, deadline: float) -> dict[str, Any]:
    """Ask another process, so that this one holds no context and outlives a broken driver."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "probe.log")
        status = execute([sys.executable, "-m", "benchmarks.card.probe", device], log, deadline)
        if status is None:
            raise DeviceError(f"{device} did not open within the budget")
        if status:
            raise DeviceError(f"there is no GPU to check: {describe_exit(status, log)}")
        answer = next(x for x in last_lines(log, _OUTPUT_LINES) if x.startswith('{"card"'))
        return dict(json.loads(answer))


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.card", description=__doc__)
    add = parser.add_argument
    add("--budget", type=float, default=480, help="seconds (%(default)s)")
    add("--afresh", action="store_true", help="do not go on from the last report")
    add("--steps", nargs="+", choices=GROUPS, default=GROUPS, help="run only these")
    add("--output", type=Path, default=Path("build", "card"), help="a folder (%(default)s)")
    add("--device", choices=["cuda", "cuda-sim"], default="cuda")
    add("--side", type=int, help="a size for pictures that may have any, and for sequences")
    options = parser.parse_args(argv)
    if not 0 < options.budget <= 86400:
        parser.error("--budget must be above 0, and at most a day")
    if options.side is not None and options.side <= BORDER:
        parser.error(f"--side must be above {BORDER}")
    return options
