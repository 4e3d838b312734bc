"""A language model's files as `transformers` saves them, in a folder or on Hugging Face."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors

import graphdsl as dml
from models import hub, llama

_INDEX = "model.safetensors.index.json"
_FILES = (
    *("config.json", "generation_config.json", "model*.safetensors", _INDEX),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
)
_NARROW_TYPES = {"BF16": "bfloat16", "F16": "float16"}

# The settings that would change the network, each with the one value that it is written for.
_ASSUMED = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "is_causal": True,
    "sliding_window": None,
    "quantization_config": None,
    "auto_map": None,
    "rope_scaling": None,
    "rope_type": "default",
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @classmethod
    def find(cls, name: str) -> "Checkpoint":
        """Take `name` for a folder if there is one, and else for a repository to download once."""
        if Path(name).is_dir():
            return cls(Path(name))
        if not re.fullmatch(r"\w([\w.-]*\w)?/\w([\w.-]*\w)?", name) or re.search(r"--|\.\.", name):
            raise dml.ArgumentError(f"{name} is neither a folder nor a Hugging Face owner/name")
        remedy = "Check the name and the network, or name a folder of those files with --model."
        kept = cls(hub.fetch(name, "config.json", remedy).parent)
        if all(x.is_file() for x in (kept.folder / "tokenizer.json", *kept.weight_files())):
            return kept
        kept.settings()  # A model that will be refused is not worth its download.
        return cls(hub.fetch_all(name, _FILES, remedy))

    def read(self, name: str) -> dict[str, Any]:
        """Return the contents of a JSON file, or nothing if the checkpoint lacks that file."""
        if not (path := self.folder / name).is_file():
            return {}
        try:
            contents = json.loads(path.read_bytes())
        except ValueError as error:
            raise dml.ArgumentError(f"{path} is not JSON: {error}") from None
        if not isinstance(contents, dict):
            raise dml.ArgumentError(f"{path} does not hold a JSON object")
        return contents

    def settings(self) -> dict[str, Any]:
        """Return `config.json`, flattened, or raise if it asks for another kind of network."""
        if not (settings := self.read("config.json")):
            raise dml.ArgumentError(f"{self.folder} has no config.json")
        settings |= settings.get("rope_parameters") or {}
        for key, assumed in _ASSUMED.items():
            if settings.get(key) not in (None, assumed):
                raise dml.ArgumentError(
                    f"{self.folder / 'config.json'} has {key} = {json.dumps(settings[key])}, but "
                    f"this sample supports only {json.dumps(assumed)}"
                )
        return settings

    def config(self) -> llama.Config:
        """Return the network's sizes. The defaults are those of `transformers`."""
        settings, types = self.settings(), self._weight_types()

        def positive(key: str, default: float | None = None, whole: bool = True) -> Any:
            value: Any = default if settings.get(key) is None else settings[key]
            if type(value) not in ((int,) if whole else (int, float)) or not 0 < value < math.inf:
                raise dml.ArgumentError(
                    f"{self.folder / 'config.json'} needs a positive {'whole ' * whole}number for "
                    f"{key}, not {json.dumps(value)}"
                )
            return value

        width, heads = positive("hidden_size"), positive("num_attention_heads")
        stored = {_NARROW_TYPES.get(x, "float32") for x in types.values()}
        is_tied = bool(settings.get("tie_word_embeddings")) and "lm_head.weight" not in types
        return llama.Config(
            vocab_size=positive("vocab_size"),
            hidden_size=width,
            intermediate_size=positive("intermediate_size"),
            num_hidden_layers=positive("num_hidden_layers"),
            num_attention_heads=heads,
            num_key_value_heads=positive("num_key_value_heads", heads),
            head_dim=positive("head_dim", width // heads),
            max_position_embeddings=positive("max_position_embeddings", 2048),
            rms_norm_eps=positive("rms_norm_eps", 1e-6, whole=False),
            rope_theta=positive("rope_theta", 10_000, whole=False),
            tie_word_embeddings=is_tied,
            # The files decide, since a narrower type in the config would round their values.
            dtype=stored.pop() if len(stored) == 1 else "float32",
        )

    def weight_files(self) -> list[Path]:
        shards = sorted(set(self.read(_INDEX).get("weight_map", {}).values()))
        return [self.folder / name for name in shards or ["model.safetensors"]]

    def end_tokens(self) -> set[int]:
        """Return the tokens with which the model ends its turn."""
        ends = (self.settings() | self.read("generation_config.json")).get("eos_token_id")
        return set(ends) if isinstance(ends, list) else set() if ends is None else {ends}

    def _weight_types(self) -> dict[str, str]:
        types: dict[str, str] = {}
        for path in self.weight_files():
            if not path.is_file():
                raise dml.ArgumentError(f"{self.folder} has no {path.name}")
            try:
                with safetensors.safe_open(path, "numpy") as file:
                    types |= {x: file.get_slice(x).get_dtype() for x in file.keys()}  # noqa: SIM118
            except safetensors.SafetensorError as error:
                raise dml.ArgumentError(f"{path} cannot be read as safetensors: {error}") from None
        return types
