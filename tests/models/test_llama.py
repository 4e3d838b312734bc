"""The language model beside `transformers`, which computes in float32 from the same files."""

import itertools
import json

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from models import generate
from models.chat import Chat
from models.checkpoint import Checkpoint
from tests.models import tiny_llama
from tests.support import assert_close

TOKENS = np.random.default_rng(0).integers(257, size=13).tolist()


def peer(checkpoint):
    torch.set_num_threads(1)  # Its idle threads would spin on the cores of other tests.
    return transformers.LlamaForCausalLM.from_pretrained(checkpoint.folder, dtype="float32")


def check_logits(checkpoint, device):
    """A prompt, single tokens, and then several tokens on top of the cache."""
    with torch.inference_mode():
        expected = peer(checkpoint)(torch.tensor([TOKENS])).logits[0].numpy()
    context = generate.load(checkpoint, device).create_context()
    for start, end in itertools.pairwise([0, 7, 8, 9, 13]):
        assert_close(context(TOKENS[start:end]), expected[end - 1])


@pytest.mark.slow_on("cuda-sim")
def test_logits_match_however_the_tokens_are_fed(device, tmp_path):
    check_logits(tiny_llama.write(tmp_path), device)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_head_of_its_own_and_other_types_match(tmp_path, dtype):
    checkpoint = tiny_llama.write(tmp_path, dtype, tie_word_embeddings=False)
    check_logits(checkpoint, "reference")


@pytest.mark.slow
def test_what_transformers_saves_in_shards_matches(tmp_path):
    peer(tiny_llama.write(tmp_path)).save_pretrained(tmp_path / "saved", max_shard_size="30KB")
    checkpoint = Checkpoint(tmp_path / "saved")
    assert len(checkpoint.weight_files()) > 1
    check_logits(checkpoint, "reference")


def test_settings_that_are_left_out_mean_what_they_do_to_transformers(tmp_path):
    checkpoint = tiny_llama.write(tmp_path)
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 7, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"num_attention_heads": 2}))
    safetensors.numpy.save_file({"x": np.ones(1, "f4")}, tmp_path / "model.safetensors")
    theirs = transformers.LlamaConfig.from_pretrained(tmp_path).to_dict()
    theirs |= theirs["rope_parameters"] | {"dtype": "float32"}
    assert vars(checkpoint.config()).items() <= theirs.items()


@pytest.mark.slow
def test_greedy_decoding_of_smollm2_gives_the_same_64_tokens():
    checkpoint, question = (
        Checkpoint.find(generate.SMOLLM2),
        "Why is the sky blue? Explain at length.",
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
    messages = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    expected = peer(checkpoint).generate(**inputs, max_new_tokens=64, do_sample=False)[0].tolist()

    prompt, model = Chat(checkpoint).ask(question), generate.load(checkpoint, "cpu")
    answer = itertools.islice(generate.generate(model.create_context(), prompt), 64)
    assert [*prompt, *answer] == expected
