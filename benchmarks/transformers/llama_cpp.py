"""llama.cpp on a checkpoint's own weights, in 16 bits or 4, as its `llama-bench` times it.

The build that is first on PATH is used. On x86-64, conda-forge's uses nothing beyond SSE3, so one
that is compiled for the machine is a much stronger rival.
"""

import functools
import hashlib
import itertools
import json
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import graphdsl as dml
from benchmarks.cpu.peers import import_peer
from benchmarks.timing import Timer
from graphdsl.cache import cache_folder
from graphdsl.runtime.state_dict import as_state_dict
from models.checkpoint import Checkpoint

ABSENT = "llama.cpp is left out: llama-bench is not on PATH. conda-forge has it, as llama.cpp."

_TYPES = {"F16": np.float16, "BF16": ml_dtypes.bfloat16}
FOUR_BITS = ["Q4_0"]
"""Every matrix takes this type, as ours do. `llama-quantize` gives the embeddings more bits."""


def is_installed() -> bool:
    return shutil.which("llama-bench") is not None


def fastest(
    checkpoint: Checkpoint, threads: int, depth: int, steps: int, kinds: Iterable[str] = _TYPES
) -> dict[str, Timer]:
    """The best of these types and forms of attention, by its title.

    Each turn is a new process that reads the whole prompt, so the others drop out after one heat.
    """
    runs = {
        f"llama.cpp {kind}{' with flash attention' * flash}": functools.partial(
            _bench, _converted(checkpoint, kind), threads, depth, steps, flash
        )
        for kind, flash in itertools.product(kinds, (False, True))
    }
    winner = min(runs, key=lambda title: min(runs[title](3)))
    # Like the other engines, it has run at this depth before the run that counts.
    return {winner: lambda: runs[winner](2)[-1]}


def _bench(
    file: Path, threads: int, depth: int, steps: int, flash: bool, repeats: int
) -> list[float]:
    """The milliseconds for a token, in each repeat."""
    settings = {"m": file, "t": threads, "d": depth, "p": 0, "n": steps, "r": repeats}
    settings |= {"fa": int(flash), "ngl": 0, "o": "json"}
    arguments = [text for flag, value in settings.items() for text in (f"-{flag}", str(value))]
    done = subprocess.run(["llama-bench", *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise dml.GraphDSLError(f"llama-bench failed: {done.stderr.strip()[-500:]}")
    (result,) = json.loads(done.stdout)
    return [nanoseconds / 1e6 / steps for nanoseconds in result["samples_ns"]]


def _converted(checkpoint: Checkpoint, kind: str) -> Path:
    """A GGUF file, which is made once and kept."""
    # On Hugging Face, the folder's name is the commit.
    key = hashlib.sha256(bytes(checkpoint.folder.resolve())).hexdigest()[:16]
    path = cache_folder() / "benchmarks" / f"{key}-{kind}.gguf"
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            _write(checkpoint, kind, partial := Path(scratch, path.name))
            partial.replace(path)
    return path


def _write(checkpoint: Checkpoint, kind: str, path: Path) -> None:
    gguf, config = import_peer("gguf"), checkpoint.config()
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_theta)
    # `llama-bench` feeds it random numbers, so it needs only the vocabulary's size.
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    code = gguf.GGMLQuantizationType[kind]
    for file in checkpoint.weight_files():
        for name, array in as_state_dict(file).items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                array = _with_pairs_together(array, config.head_dim)
            renamed = names.get_name(name, try_suffixes=[".weight"])
            if array.ndim == 1:  # It takes a normalisation's gains only in float32.
                writer.add_tensor(renamed, array.astype(np.float32))
            elif kind in _TYPES:
                writer.add_tensor(
                    renamed, array.astype(_TYPES[kind]).view(np.uint16), raw_dtype=code
                )
            else:
                writer.add_tensor(
                    renamed, gguf.quantize(array.astype(np.float32), code), raw_dtype=code
                )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _with_pairs_together(rows: Any, width: int) -> Any:
    """Its rotary embedding turns neighbouring channels, and not those half a head apart."""
    return rows.reshape(-1, 2, width // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
