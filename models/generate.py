"""Answer a prompt with SmolLM2, or with another language model of Llama's shape."""

import argparse
import io
import itertools
import math
import sys
import time
from collections.abc import Iterator, Sequence

import numpy as np

import graphdsl as dml
from models import llama
from models.chat import Chat
from models.checkpoint import Checkpoint
from models.command_line import CAUTIONS, Arguments, add_device, command
from models.weights import Array

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK = 128
"""A prompt is read this many tokens at a time, which bounds the memory for activations."""


def load(
    checkpoint: Checkpoint,
    device: dml.Device | str | None = None,
    precision: str = "float32",
    bits: int | None = None,
) -> dml.Model:
    """Build the one model that both reads a prompt and decodes, and bind its weights.

    With `bits`, its matrices are quantised as they are read.
    """
    builder = dml.GraphBuilder(device)
    llama.declare(builder, checkpoint.config())
    if bits:
        quantized = dml.quantize(builder, bits, weights=checkpoint.weight_files())
        return quantized.build(precision=precision)
    model = builder.build(precision=precision)
    for path in checkpoint.weight_files():
        model.bind(path)
    return model


def generate(
    context: dml.Context, prompt: Sequence[int], temperature: float = 0, seed: int = 0
) -> Iterator[int]:
    """Yield the tokens that follow what the context has seen and then `prompt`, without end."""
    random = np.random.default_rng(seed)
    for start in range(0, len(prompt), CHUNK):
        logits = context(prompt[start : start + CHUNK])
    while True:
        yield (token := choose(logits, temperature, random))
        logits = context([token])


def choose(logits: Array, temperature: float, random: np.random.Generator) -> int:
    """Draw a token from `softmax(logits / temperature)`. At 0, take the likeliest."""
    # The largest after adding Gumbel noise has just that distribution, and nothing can overflow.
    noise = temperature * random.gumbel(size=len(logits)) if temperature else 0
    token = int(np.argmax(logits + noise))
    if not math.isfinite(logits[token]):
        raise dml.GraphDSLError("the logits are not finite: check the weights and --precision")
    return token


@command
def main(argv: Arguments) -> None:
    options = _parse(argv)
    device = dml.Device(options.device, threads=options.threads)
    checkpoint = Checkpoint.find(options.model)
    longest, ends = checkpoint.config().max_position_embeddings, checkpoint.end_tokens()
    chat = Chat(checkpoint)
    prompt = (
        chat.encode(options.prompt) if options.raw else chat.ask(options.prompt, options.system)
    )
    if not 0 < len(prompt) < longest:
        raise dml.ArgumentError(
            f"the prompt has {len(prompt)} tokens, but this model takes from 1 to {longest - 1}"
        )

    # Only the answer goes to standard output, so that it can be piped.
    print(f"Device: {device}", file=sys.stderr)
    started = time.perf_counter()
    context = load(checkpoint, device, options.precision, options.bits).create_context()
    times = [time.perf_counter()]

    def answer() -> Iterator[int]:
        tokens = generate(context, prompt, options.temperature, options.seed)
        for token in itertools.islice(tokens, min(options.max_tokens, longest - len(prompt))):
            times.append(time.perf_counter())
            if token in ends:
                return
            yield token

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A pipe on Windows may lack most of Unicode.
    try:
        print(options.prompt * options.raw, end="")
        for text in chat.stream(prompt, answer()):
            print(text, end="", flush=True)
    finally:
        print(flush=True)
    _report(started, times, len(prompt), CAUTIONS.get(device.name, ""))


def _report(started: float, times: Sequence[float], read: int, caution: str) -> None:
    """`times` are when the model was ready, and when each token was chosen."""
    ready, first, *later = times
    parts = [
        f"{ready - started:.2f} s to build",
        f"{read} tokens read at {read / (first - ready):.1f} tokens/s",
    ]
    if later:
        parts.append(f"{1 + len(later)} written at {len(later) / (later[-1] - first):.1f} tokens/s")
    print(f"Time: {', '.join(parts)}{caution}", file=sys.stderr)


def _parse(argv: Arguments) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m models.generate", description=__doc__)
    add = parser.add_argument
    add("prompt", help="a question or an instruction")
    add("--model", default=SMOLLM2, help="a folder, or a name on Hugging Face (%(default)s)")
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--system", help="instructions that come before the prompt")
    style.add_argument("--raw", action="store_true", help="continue the text, with no chat format")
    add("--max-tokens", type=int, default=256, help="the most to write (%(default)s)")
    add("--temperature", type=float, default=0, help="above 0, tokens are drawn at random (0)")
    add("--seed", type=int, default=0, help="for those draws (%(default)s)")
    add("--bits", type=int, choices=[4, 8], help="quantise the weights (default: as they are)")
    add("--threads", type=int, help="for the CPU (default: every core)")
    add_device(parser)
    options = parser.parse_args(argv)
    if options.max_tokens < 1 or options.seed < 0 or not 0 <= options.temperature < math.inf:
        parser.error("--max-tokens must be at least 1, and --temperature and --seed at least 0")
    return options


if __name__ == "__main__":
    sys.exit(main(None))
