import json
from dataclasses import replace

import pytest

from benchmarks.gpu.cases import ATTENTION, BERT, CASES, STYLE, Case, Result, Row
from benchmarks.gpu.targets import TARGETS


def row(case, ours=0.5, cudnn=2.0, compile=1.0):
    times = {"graphdsl": (ours, 30), "cudnn": (cudnn, 20), "compile": (compile, 40)}
    return Row(case, {name: Result(time_ms=t, peak_bytes=b) for name, (t, b) in times.items()})


def verdicts(rows):
    return [target.verdict(rows) for target in TARGETS]


def test_ratios_are_against_the_faster_peer():
    assert (row(STYLE).speed_ratio(), row(STYLE).memory_ratio()) == (2, 0.75)
    assert (row(STYLE, cudnn=0.25).speed_ratio(), row(STYLE, cudnn=0.25).memory_ratio()) == (
        0.5,
        1.5,
    )


def test_one_slow_network_misses_the_floor_but_not_the_mean():
    slow = Case("mnist", "tf32")
    rows = [
        row(case, ours=1.25 if case == slow else 0.4 if case == STYLE else 0.5) for case in CASES
    ]
    assert TARGETS[3].measure(rows) == pytest.approx((8 * 0.8) ** 0.25)
    assert verdicts(rows) == ["met"] * 4 + ["missed"] + ["met"] * 5


def test_time_and_memory_are_ceilings():
    assert verdicts([row(case, 0.5, 1.5, 2) for case in CASES]) == [
        "met",
        "missed",
        *["met"] * 5,
        "missed",
        *["met"] * 2,
    ]


def test_attention_is_judged_by_its_rate_and_bert_against_the_compiled_peer():
    rows = [row(ATTENTION, ours=1.0), row(BERT, ours=1.0, cudnn=0.5, compile=1.5)]
    assert [x.measure(rows) for x in TARGETS[-2:]] == [pytest.approx(206.16, abs=0.01), 1.5]
    assert verdicts(rows)[-2:] == ["missed", "met"]


def test_no_verdict_is_given_without_every_peer_and_case():
    *others, bert = verdicts([row(case, compile=None) for case in CASES])
    assert (set(others), bert) == ({"incomplete"}, "not measured")
    assert TARGETS[2].verdict([row(Case("mnist", "float16"))]) == "incomplete"


def test_a_cards_report_gives_the_verdicts(gpu, tmp_path, capsys):
    heading, rows = (
        {"gpu_timings": True, "card": "a card"},
        [row(STYLE, 0.4, compile=0.8), row(CASES[1], compile=None)],
    )
    gpu.report.print_tables(heading, rows, 8)
    gpu.report.write_json(tmp_path / "results.json", heading, rows)
    printed, saved = capsys.readouterr().out, json.loads((tmp_path / "results.json").read_text())
    assert "| at least 2.0 | 2 | - | met |" in printed and "Measured on a card" in printed
    assert "| MNIST, float16 | 0.5 | 2 | - | 4 (one peer only) |" in printed
    assert [x["verdict"] for x in saved["targets"][:3]] == ["met", "met", "incomplete"]


def test_another_size_does_not_count():
    assert set(verdicts([row(replace(STYLE, side=48))])) == {"not measured"}
