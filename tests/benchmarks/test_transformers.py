import json
import sys

import pytest

from benchmarks.transformers import attention, command, decoding, llama_cpp
from benchmarks.transformers.work import Footprint, Outcome, Rival
from graphdsl.tools.cost.data import KernelCost
from tests.models import tiny_llama

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")


@pytest.fixture
def measure(tmp_path, monkeypatch):
    def measure(table, work):
        monkeypatch.setitem(command.WORKS, "small", work)
        path = tmp_path / "figures.json"
        quick = ["--rows", "small", "--threads", "1", "--rounds", "1"]
        assert command.main([*quick, "--tables", table, "--json", str(path)]) == 0
        return json.loads(path.read_text())[table]

    return measure


class Reported:
    title = "Work"

    def time(self, threads, rounds):
        return Outcome([2], [Rival({"a": [9], "b": [3]}, 2.0), Rival({"c": [2]}, 1.0)], 0)

    def weigh(self, threads):
        return Footprint(growth=130, unavoidable=100, allowed=120)


def test_each_rival_has_a_verdict_against_its_faster_peer(measure):
    assert [(x["ratio"], x["met"]) for x in measure("speed", Reported())] == [
        (1.5, False),
        (1, True),
    ]


def test_memory_over_the_allowance_is_a_miss(measure, capsys):
    assert not measure("memory", Reported())[0]["met"]
    assert "| 1.30 |" in capsys.readouterr().out


@pytest.mark.needs("torch")
def test_attention_is_checked_against_pytorch_and_timed(measure):
    (row,) = measure("speed", attention.Attention("Small", 9, 9, causal=True, key_heads=4))
    assert row["error"] < 1e-5
    assert list(row["milliseconds"]) == ["graphdsl", "PyTorch"]


def test_a_profile_accounts_for_all_of_the_time(measure):
    rows = measure("kernels", attention.Attention("Small", 9, 9, causal=True, key_heads=4))
    assert sum(row["share_of_time"] for row in rows) == pytest.approx(1)


def test_a_profile_adds_up_the_kernels_that_repeat():
    launches = [("map_0", 3, 5), ("contract_1", 2, 5), ("contract_2", 1, 6), ("contract_3", 2, 5)]
    merged = command._merged([KernelCost(name, (), ms, flops, 7) for name, ms, flops in launches])
    assert [(x.name, x.time_ms, x.flops, x.bytes) for x in merged] == [
        ("contract_1 and 1 like it", 4, 10, 14),
        ("map_0", 3, 5, 7),
        ("contract_2", 1, 6, 7),
    ]


@on_linux
@pytest.mark.slow
def test_long_attention_counts_its_inputs_and_its_output(measure):
    (row,) = measure("memory", attention.LongAttention("Long", 512, 512, causal=True))
    assert row["bytes"]["growth"] > row["bytes"]["unavoidable"] == 4 * 12 * 512 * 64 * 4


@pytest.fixture
def tiny_decoding(tmp_path):
    return decoding.WeighedDecoding(
        "Tiny", str(tiny_llama.write(tmp_path).folder), depth=9, steps=2
    )


@pytest.mark.needs("transformers")
def test_decoding_is_checked_and_says_that_llama_cpp_is_absent(
    measure, tiny_decoding, monkeypatch, capsys
):
    monkeypatch.setattr(llama_cpp, "is_installed", lambda: False)
    (row,) = measure("speed", tiny_decoding)
    assert row["error"] < 1e-5
    assert list(row["milliseconds"]) == ["graphdsl", "PyTorch float32", "PyTorch bfloat16"]
    assert "llama-bench is not on PATH" in capsys.readouterr().err


@pytest.mark.exhaustive
@pytest.mark.needs("transformers", "gguf")
@pytest.mark.skipif(not llama_cpp.is_installed(), reason=llama_cpp.ABSENT)
def test_llama_cpp_runs_the_converted_weights(measure, tiny_decoding, tmp_path, monkeypatch):
    monkeypatch.setattr(llama_cpp, "cache_folder", lambda: tmp_path)
    _, row = measure("speed", tiny_decoding)
    assert list(row["milliseconds"])[1].startswith("llama.cpp") and row["ratio"] > 0


def test_quantised_decoding_is_checked_and_timed_beside_the_original(
    measure, tiny_decoding, monkeypatch
):
    monkeypatch.setattr(llama_cpp, "is_installed", lambda: False)
    (row,) = measure("speed", decoding.Decoding("Tiny", tiny_decoding.repository, 9, 2, bits=4))
    assert row["error"] < 1e-5
    assert list(row["milliseconds"]) == ["graphdsl", "graphdsl unquantised"]


@pytest.mark.slow
def test_fewer_bits_diverge_further(measure, tiny_decoding):
    stored, eight, four = measure("quality", tiny_decoding)
    assert 0 == stored["divergence"] < eight["divergence"] < four["divergence"]


def test_decoding_is_profiled(measure, tiny_decoding):
    assert any("mlp" in str(x["operators"]) for x in measure("kernels", tiny_decoding))


@on_linux
@pytest.mark.slow
def test_decoding_counts_the_weights_and_the_cache(measure, tiny_decoding, tmp_path):
    (row,) = measure("memory", tiny_decoding)
    # Each token has its number, and a key and a value for 2 heads of 8 in 2 layers.
    cache = 12 * (8 + 2 * 2 * 8 * 2 * 4)
    assert row["bytes"]["unavoidable"] == (tmp_path / "model.safetensors").stat().st_size + cache


@pytest.mark.exhaustive
@pytest.mark.needs("transformers", "openvino")
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["dinov2", "whisper"])
def test_an_exported_encoder_agrees_with_both_peers(measure, name):
    (row,) = measure("speed", command.WORKS[name])
    assert list(row["milliseconds"]) == ["graphdsl", "ONNX Runtime", "OpenVINO"]
