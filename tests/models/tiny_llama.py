"""Writes a small language model with random weights, in the files that `transformers` reads."""

import json

import ml_dtypes
import numpy as np
import safetensors.numpy

from models.checkpoint import Checkpoint

END = 256
"""The one token that is not a byte."""
SETTINGS = {
    "model_type": "llama",
    "vocab_size": 257,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 60,
    "rms_norm_eps": 1e-2,
    "rope_theta": 50.0,
    "tie_word_embeddings": True,
    "eos_token_id": END,
}
TEMPLATE = (
    "{% for x in messages %}\n{{ x.role[0] }}:{{ x.content }}{{ eos_token }}{% endfor %}\n"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def write(folder, dtype=ml_dtypes.bfloat16, **changes):
    (folder / "config.json").write_text(json.dumps(settings := SETTINGS | changes))
    safetensors.numpy.save_file(weights(settings, dtype), folder / "model.safetensors")
    _write_tokenizer(folder)
    return Checkpoint(folder)


def weights(settings=SETTINGS, dtype=ml_dtypes.bfloat16):
    layer = {
        "input_layernorm": [24],
        "self_attn.q_proj": [32, 24],
        "self_attn.k_proj": [16, 24],
        "self_attn.v_proj": [16, 24],
        "self_attn.o_proj": [24, 32],
        "post_attention_layernorm": [24],
        "mlp.gate_proj": [40, 24],
        "mlp.up_proj": [40, 24],
        "mlp.down_proj": [24, 40],
    }
    shapes = {f"model.layers.{i}.{name}": x for i in range(2) for name, x in layer.items()}
    shapes |= {"model.embed_tokens": [257, 24], "model.norm": [24]}
    shapes |= {} if settings["tie_word_embeddings"] else {"lm_head": [257, 24]}
    random = np.random.default_rng(0)
    return {
        f"{name}.weight": random.normal(len(shape) == 1, 0.3, shape).astype(dtype)
        for name, shape in shapes.items()
    }


def _write_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({x: i for i, x in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "eos_token": {"content": "<end>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
