"""Attention alone, beside PyTorch's `scaled_dot_product_attention`."""

import functools
from dataclasses import dataclass, replace

import numpy as np

import graphdsl as dml
from benchmarks.cpu.memory import resident, resident_after_imports
from benchmarks.cpu.peers import import_peer
from benchmarks.timing import check, in_new_process, short_turns
from benchmarks.transformers.work import Footprint, Outcome, Rival
from models.weights import Array

_HEADS, _WIDTH = 12, 64
_TARGET = 1.2
_SPARE_BYTES = 50e6


@dataclass(frozen=True)
class Attention:
    title: str
    queries: int
    keys: int
    causal: bool = False
    key_heads: int = _HEADS

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shared = 1, self.key_heads, self.keys, _WIDTH
        return {"query": (1, _HEADS, self.queries, _WIDTH), "key": shared, "value": shared}

    def inputs(self) -> dict[str, Array]:
        random = np.random.default_rng(0)
        return {name: random.standard_normal(x, np.float32) for name, x in self.shapes().items()}

    def build(self, device: dml.Device | str) -> dml.Model:
        builder = dml.GraphBuilder(device)
        operands = [builder.input(name, shape) for name, shape in self.shapes().items()]
        builder.output("output", dml.attention(*operands, causal=self.causal))
        return builder.build()

    def time(self, threads: int, rounds: int) -> Outcome:
        torch = import_peer("torch")
        torch.set_num_threads(threads)
        arrays = self.inputs().values()
        ours = functools.partial(self.build(dml.Device("cpu", threads=threads)), *arrays)
        theirs = functools.partial(
            torch.nn.functional.scaled_dot_product_attention,
            *map(torch.from_numpy, arrays),
            is_causal=self.causal,
            enable_gqa=self.key_heads < _HEADS,
        )
        with torch.inference_mode():
            error = check(self.title, ours(), theirs().numpy(), "PyTorch")
            times, peer = short_turns([ours, theirs], rounds)
        return Outcome(times, [Rival({"PyTorch": peer}, _TARGET)], error)

    def profile(self, threads: int) -> dml.CostData:
        model = self.build(dml.Device("cpu", threads=threads))
        return dml.CostModel().profile_measure(model, self.inputs())


class LongAttention(Attention):
    """Its target is for memory."""

    def weigh(self, threads: int) -> Footprint:
        self.build("cpu")  # The fresh process then finds its kernels in the cache.
        return in_new_process(self._footprint, threads)

    def _footprint(self, threads: int) -> Footprint:
        before = resident_after_imports()
        query, key, value = self.inputs().values()
        output = self.build(dml.Device("cpu", threads=threads))(query, key, value)
        growth = resident("VmHWM") - before
        # The last queries see the most keys, and a few are enough to show that the work was done.
        expected = replace(self, queries=8).build("reference")(query[:, :, -8:], key, value)
        check(self.title, output[:, :, -8:], expected, "the reference device")
        data = sum(x.nbytes for x in (query, key, value, output))
        return Footprint(growth, data, data + _SPARE_BYTES)


ATTENTIONS = {
    "attention": Attention("Attention, 200 tokens", 200, 200),
    "causal": Attention("Causal attention, 4,096 tokens", 4096, 4096, causal=True),
    "one_query": Attention("One query on 2,048 keys", 1, 2048),
    "grouped": Attention("One query on 2,048 keys in 4 groups", 1, 2048, key_heads=4),
}
LONG = LongAttention("Causal attention, 16,384 tokens", 16384, 16384, causal=True)
