"""A language model's time for each token, beside `transformers` and llama.cpp."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import graphdsl as dml
from benchmarks.cpu.memory import resident, resident_after_imports
from benchmarks.cpu.peers import import_peer
from benchmarks.timing import Timer, check, in_new_process, rotate, time_call
from benchmarks.transformers import llama_cpp
from benchmarks.transformers.work import Footprint, Outcome, Rival
from models import generate, llama
from models.checkpoint import Checkpoint

_OVER_PYTORCH, _OVER_LLAMA_CPP = 2.0, 1.0
_OVER_SIXTEEN_BITS, _OVER_Q4_0 = 2.0, 0.8
_MEMORY_RATIO = 1.2

Step = Callable[[int], Any]
"""Feeds a model one token, and gives its logits."""


@dataclass(frozen=True)
class Decoding:
    title: str
    repository: str
    depth: int
    """The tokens that are in the cache when a turn starts."""
    steps: int = 32
    """The tokens that are timed in a turn. They are given, so that no engine has to choose."""
    bits: int | None = None
    """With 4, the weights are quantised, and the first rival is graphdsl on the original ones."""

    def time(self, threads: int, rounds: int) -> Outcome:
        checkpoint = Checkpoint.find(self.repository)
        prompt, (first, *later) = self._tokens(checkpoint)
        ours = _restarting(_load(checkpoint, threads, self.bits), prompt)
        bench = functools.partial(llama_cpp.fastest, checkpoint, threads, self.depth, self.steps)
        if self.bits:
            expected = _restarting(_dequantized(checkpoint, threads, self.bits), prompt)()(first)
            error = check(self.title, ours()(first), expected, "its weights as floats")
            others = {"graphdsl unquantised": _restarting(_load(checkpoint, threads), prompt)}
            targets = _OVER_SIXTEEN_BITS, _OVER_Q4_0
            bench = functools.partial(bench, llama_cpp.FOUR_BITS)
        else:
            others, targets = (
                _pytorch(checkpoint, threads, prompt),
                (_OVER_PYTORCH, _OVER_LLAMA_CPP),
            )
            error = check(self.title, ours()(first), others["PyTorch float32"]()(first), "PyTorch")

        def timer(restart: Callable[[], Step]) -> Timer:
            def turn() -> float:
                (step := restart())(first)
                return time_call(lambda: [step(token) for token in later]) / len(later)

            return turn

        rivals = [({name: timer(x) for name, x in others.items()}, targets[0])]
        if llama_cpp.is_installed():
            rivals.append((bench(), targets[1]))
        else:
            print(llama_cpp.ABSENT, file=sys.stderr)
        peers = {name: x for timers, _ in rivals for name, x in timers.items()}
        mine, *theirs = rotate([timer(ours), *peers.values()], rounds)
        times = dict(zip(peers, theirs, strict=True))
        return Outcome(
            mine, [Rival({x: times[x] for x in names}, target) for names, target in rivals], error
        )

    def profile(self, threads: int) -> dml.CostData:
        model = _load(Checkpoint.find(self.repository), threads, self.bits)
        return dml.CostModel().profile_measure(model, sizes={"T": 1, "P": self.depth})

    def _tokens(self, checkpoint: Checkpoint) -> tuple[list[int], list[int]]:
        """The prompt, and the tokens of a turn. The first of those warms up, and is not timed."""
        random = np.random.default_rng(0)
        count = self.depth + 1 + self.steps
        tokens = random.integers(checkpoint.config().vocab_size, size=count).tolist()
        return tokens[: self.depth], tokens[self.depth :]


class WeighedDecoding(Decoding):
    """Decoding on a checkpoint's own weights, which also has a target for memory."""

    def weigh(self, threads: int) -> Footprint:
        # The fresh process then finds its files and its kernels in the caches.
        generate.load(checkpoint := Checkpoint.find(self.repository), "cpu").close()
        return in_new_process(self._footprint, checkpoint, threads)

    def _footprint(self, checkpoint: Checkpoint, threads: int) -> Footprint:
        before = resident_after_imports()
        prompt, later = self._tokens(checkpoint)
        context = _having_read(_load(checkpoint, threads), prompt)
        for token in later:
            context([token])
        growth = resident("VmHWM") - before
        weights = sum(path.stat().st_size for path in checkpoint.weight_files())
        data = weights + sum(x.nbytes for x in context.state.values())
        return Footprint(growth, data, _MEMORY_RATIO * data)


def _load(checkpoint: Checkpoint, threads: int, bits: int | None = None) -> dml.Model:
    return generate.load(checkpoint, dml.Device("cpu", threads=threads), bits=bits)


def _dequantized(checkpoint: Checkpoint, threads: int, bits: int) -> dml.Model:
    """A float32 model of the numbers that the 4-bit codes stand for, which NumPy works out."""
    builder = dml.GraphBuilder(dml.Device("cpu", threads=threads))
    llama.declare(builder, replace(checkpoint.config(), dtype="float32"))
    stored = generate.load(checkpoint, "reference", bits=bits).weights

    def floats(name: str, shape: Sequence[Any]) -> Any:
        if name in stored:
            return stored[name]
        codes, scales = stored[f"{name}.codes"], stored[f"{name}.scales"].astype(np.float32)
        if codes.dtype == np.int8:
            return codes * scales[:, None]
        numbers = np.stack([codes & 15, codes >> 4], -1).reshape(shape) - np.float32(8)
        return numbers * scales.repeat(32, 1)[:, : shape[1]]

    model = builder.build()
    model.bind({name: floats(name, x.shape) for name, x in builder.weights.items()})
    return model


def _having_read(model: dml.Model, prompt: Sequence[int]) -> dml.Context:
    next(generate.generate(context := model.create_context(), prompt))
    return context


def _restarting(model: dml.Model, prompt: Sequence[int]) -> Callable[[], Step]:
    """A function that goes back to the end of the prompt."""
    context = _having_read(model, prompt)
    cache = dict(context.state)

    def restart() -> Step:
        context.state = cache
        return lambda token: context([token])

    return restart


def _pytorch(
    checkpoint: Checkpoint, threads: int, prompt: Sequence[int]
) -> dict[str, Callable[[], Step]]:
    """The same for two types. Only float32 reads the prompt, as bfloat16 may take minutes."""
    torch, transformers = import_peer("torch"), import_peer("transformers")
    torch.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    load = functools.partial(transformers.LlamaForCausalLM.from_pretrained, checkpoint.folder)
    modules = {name: load(dtype=name) for name in ("float32", "bfloat16")}
    with torch.inference_mode():
        layers = modules["float32"](torch.tensor([prompt]), logits_to_keep=1).cache.layers

    def restart(module: Any) -> Step:
        cache = transformers.DynamicCache()
        for number, layer in enumerate(layers):
            cache.update(layer.keys.to(module.dtype), layer.values.to(module.dtype), number)

        def step(token: int) -> Any:
            with torch.inference_mode():
                logits = module(torch.tensor([[token]]), cache=cache).logits
            return logits[0, -1].float().numpy()

        return step

    return {f"PyTorch {name}": functools.partial(restart, x) for name, x in modules.items()}


DECODINGS = {
    f"decode_{depth}": WeighedDecoding(f"SmolLM2, a token after {depth:,}", generate.SMOLLM2, depth)
    for depth in (128, 1024)
} | {
    "decode_4_bits": Decoding("SmolLM2 in 4 bits, a token after 128", generate.SMOLLM2, 128, bits=4)
}
