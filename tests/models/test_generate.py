"""`python -m models.generate`, on a tiny model with random weights."""

import io
import itertools
import json
import re
import sys

import numpy as np
import pytest
import safetensors.numpy

from models import generate
from models.chat import Chat
from tests.models import tiny_llama
from tests.models.tiny_llama import END
from tests.support import relative_error


@pytest.fixture
def checkpoint(tmp_path):
    return tiny_llama.write(tmp_path)


@pytest.fixture
def run(checkpoint, capsys):
    """Gives the status, the output and the messages."""

    def run(*arguments):
        chosen = "--model", str(checkpoint.folder), "--device", "reference"
        return generate.main([*chosen, *arguments]), *capsys.readouterr()

    return run


def greedy(checkpoint, prompt, count):
    context = generate.load(checkpoint, "reference").create_context()
    return list(itertools.islice(generate.generate(context, prompt), count))


def test_the_answer_alone_goes_to_standard_output_and_the_rates_follow(checkpoint, run):
    chat = Chat(checkpoint)
    text = "".join(chat.stream(prompt := chat.ask("Hi"), greedy(checkpoint, prompt, 6)))
    status, output, messages = run("Hi", "--max-tokens", "6")
    assert text and (status, output) == (0, f"{text}\n")
    assert re.search(r"7 tokens read at [\d.]+ tokens/s, 6 written at [\d.]+ tokens/s", messages)


@pytest.mark.parametrize(("bits", "most"), [(8, 0.03), (4, 0.4)])
def test_bits_quantises_the_matrices(checkpoint, run, bits, most):
    exact, rounded = (
        generate.load(checkpoint, "reference", bits=x).create_context()([3, 1, 4])
        for x in (None, bits)
    )
    assert 0 < relative_error(rounded, exact) < most
    status, _, messages = run("Hi", "--max-tokens", "2", "--bits", str(bits))
    assert status == 0 and "Quantised" in messages


def test_it_stops_at_the_end_of_its_turn(checkpoint, run):
    first, *_, last = greedy(checkpoint, Chat(checkpoint).ask("Hi"), 3)
    assert last != first
    (checkpoint.folder / "generation_config.json").write_text(
        f'{{"eos_token_id": [{END}, {last}]}}'
    )
    assert "3 written" in run("Hi")[2]


def test_it_stops_when_the_positions_run_out(run):
    status, output, messages = run("x" * 57, "--raw")
    assert status == 0 and output.startswith("x" * 57) and "3 written" in messages


def test_a_seed_repeats_its_text(run):
    texts = [run("Hi", "--max-tokens=4", "--temperature=2", f"--seed={x}")[1] for x in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_tokens_are_drawn_from_the_softmax_at_the_temperature():
    logits, random = np.log(np.float32([1, 4, 49])), np.random.default_rng(0)
    draws = [generate.choose(logits, 2, random) for _ in range(4000)]
    assert np.bincount(draws) / 4000 == pytest.approx([0.1, 0.2, 0.7], abs=0.02)


def test_a_prompt_may_be_longer_than_a_chunk(checkpoint, monkeypatch):
    whole = greedy(checkpoint, range(11), 4)
    monkeypatch.setattr(generate, "CHUNK", 4)
    assert greedy(checkpoint, range(11), 4) == whole


def test_the_chat_format_is_the_models_own(checkpoint):
    chat = Chat(checkpoint)
    assert chat.ask("Hi", "Be brief") == chat.encode("s:Be brief<end>u:Hi<end>a:")
    (checkpoint.folder / "chat_template.jinja").write_text("Q {{ messages[0].content }}")
    assert Chat(checkpoint).ask("Hi") == chat.encode("Q Hi")


def test_a_character_of_several_tokens_is_streamed_whole(checkpoint):
    chat = Chat(checkpoint)
    assert list(chat.stream(chat.encode("x"), chat.encode("é🐈<end>!"))) == ["é", "🐈", "!"]


def test_a_character_that_the_output_cannot_hold_is_replaced(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "ascii"))
        assert run("café", "--raw", "--max-tokens", "1")[0] == 0
    assert output.buffer.getvalue().startswith(b"caf?")


def test_weights_keep_the_type_that_they_have_in_the_file(checkpoint):
    assert {x.dtype.name for x in generate.load(checkpoint, "reference").weights.values()} == {
        "bfloat16"
    }
    mixed = tiny_llama.weights() | {"model.norm.weight": np.ones(24, np.float32)}
    safetensors.numpy.save_file(mixed, checkpoint.folder / "model.safetensors")
    assert checkpoint.config().dtype == "float32"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x" * 60, "--raw"], "has 60 tokens, but this model takes from 1 to 59"),
        (["", "--raw"], "has 0 tokens"),
        (["caf\udce9"], "not valid text"),
        (["Hi", "--model", "./nowhere"], "neither a folder nor"),
    ],
)
def test_a_bad_argument_is_named(run, arguments, message):
    status, output, messages = run(*arguments)
    assert (status, output) == (1, "") and message in messages


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "qwen2"}, 'model_type = "qwen2"'),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type"),
        ({"hidden_size": None}, "number for hidden_size, not null"),
        ({"num_attention_heads": 0}, "number for num_attention_heads"),
        ({"num_hidden_layers": 1}, "model.layers.1."),
        ({"num_hidden_layers": 3}, "model.layers.2."),
        ({"tie_word_embeddings": False}, "lm_head.weight"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(checkpoint, run, change, message):
    (checkpoint.folder / "config.json").write_text(json.dumps(tiny_llama.SETTINGS | change))
    status, output, messages = run("Hi")
    assert (status, output.strip()) == (1, "") and message in messages


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_file_that_is_cut_short_or_missing_is_named(checkpoint, run, name):
    path = checkpoint.folder / name
    for damage in (lambda: path.write_bytes(path.read_bytes()[:50]), path.unlink):
        damage()
        status, _, messages = run("Hi")
        assert status == 1 and name in messages


@pytest.mark.parametrize("template", [None, "{% if", "{{ raise_exception('no') }}"])
def test_without_a_chat_format_that_works_raw_text_is_suggested(checkpoint, run, template):
    (checkpoint.folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": template})
    )
    assert "--raw" in run("Hi")[2]


def test_weights_that_are_not_numbers_are_an_error_and_not_text(checkpoint, run):
    broken = tiny_llama.weights()
    broken["model.norm.weight"][3] = np.nan
    safetensors.numpy.save_file(broken, checkpoint.folder / "model.safetensors")
    assert "not finite" in run("Hi")[2]


def test_a_missing_extra_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert 'pip install ".[samples]"' in run("Hi")[2]


def test_with_no_network_it_says_how_to_do_without(run, unreachable_hub):
    status, _, messages = run("Hi", "--model", generate.SMOLLM2)
    assert status == 1
    assert re.fullmatch(r"error: http.*/SmolLM2.* could not be .*\n.*--model.*\n", messages)


def test_a_model_that_was_downloaded_whole_needs_no_network(run, unreachable_hub):
    repository, commit = unreachable_hub / "models--someone--tiny", "0" * 40
    (folder := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    tiny_llama.write(folder)
    assert run("Hi", "--model", "someone/tiny", "--max-tokens", "1")[0] == 0
    (folder / "model.safetensors").unlink()
    assert "could not be downloaded" in run("Hi", "--model", "someone/tiny")[2]
