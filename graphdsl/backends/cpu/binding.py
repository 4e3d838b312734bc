"""Runs the binding plans of a model's profiles, with as few weights in memory as can be.

A weight is asked for when the first kernel needs it, and released after the last. A packed copy
that two profiles or two layers would make alike is made once, and shared.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial

from graphdsl.backends.cpu.runner import CpuRunner, Part
from graphdsl.backends.cpu.runtime.memory import address, allocate_together
from graphdsl.backends.interface import Release
from graphdsl.backends.recipes import find_recipes
from graphdsl.compiler.passes.arena import byte_size
from graphdsl.compiler.pipeline import Compiled
from graphdsl.ir.evaluation import evaluate
from graphdsl.ir.interpreter import interpret
from graphdsl.ir.primitives import Graph
from graphdsl.ir.tensor import Array, Tensor


def bind(
    programs: Sequence[tuple[Compiled, CpuRunner]],
    weights: Sequence[Array],
    release: Release | None,
) -> list[tuple[Array, ...]]:
    """Return the weights of each program's running plan. Each runner runs a binding plan."""
    bindings = [_Binding(compiled, weights) for compiled, _ in programs]
    sizes = {key: byte_size(x, {}) for each in bindings for x, key in each.recipes.items()}
    memory = dict(zip(sizes, allocate_together([*sizes.values()]), strict=True))
    made = set[Hashable]()
    for binding in bindings:
        binding.plan_work(memory, made)

    read_by_runs = {place for compiled, _ in programs for place in compiled.weight_sources}
    unpackers = {x: y for each in bindings for x, y in each.unpackers() if x not in read_by_runs}
    readers = Counter(x for each in bindings for read in each.work.values() for x in read)

    def finish_reading(place: int) -> None:
        readers[place] -= 1
        if release and not readers[place] and place in unpackers:
            release(place, unpackers[place])

    for binding, (_, runner) in zip(bindings, programs, strict=True):
        runner.run_in_parts(binding.parts(finish_reading))
    return [binding.running_weights() for binding in bindings]


class _Binding:
    """One program's share of the work."""

    def __init__(self, compiled: Compiled, weights: Sequence[Array]) -> None:
        self._compiled, self._weights, self._plan = compiled, weights, compiled.binding
        buffers, count = self._plan.weights, len(weights)
        self._places = {buffer: place for place, buffer in enumerate(buffers[:count])}
        self._arrays = dict(zip(buffers[count:], compiled.constants, strict=True))
        everything = buffers + self._plan.outputs
        self._prepared = [everything[place] for place in compiled.weight_sources]
        self.recipes = find_recipes(compiled)
        self.work: dict[int, list[int]] = {}
        """Each kernel to run, by number, and the places of the weights that it reads or packs."""

    def plan_work(self, memory: Mapping[Hashable, Array], made: set[Hashable]) -> None:
        """Place the outputs, and leave out each kernel whose results have been `made` before."""
        self._arrays |= {buffer: memory[key] for buffer, key in self.recipes.items()}
        # A weight is not released until its copy is whole, as binding may yet be interrupted.
        held = defaultdict[Tensor, list[int]](list, {x: [y] for x, y in self._places.items()})
        for x in self._compiled.unpackings:
            held[self._prepared[x.packed]].append(x.weight)
        for number, kernel in enumerate(self._plan.kernels):
            keys = [self.recipes.get(buffer) for buffer in kernel.writes]
            if not all(isinstance(key, tuple) and key in made for key in keys):
                made.update(keys)
                self.work[number] = [place for x in kernel.buffers for place in held[x]]

    def parts(self, finish_reading: Callable[[int], None]) -> Iterator[Part]:
        """Yield the work in parts, and report the weights that each one used once it has run."""
        for numbers in self._cut():
            buffers = (x for number in numbers for x in self._plan.kernels[number].buffers)
            stored = (x for x in buffers if x in self._places or x in self._arrays)
            yield numbers, {buffer: address(self._array(buffer)) for buffer in stored}
            for place in (x for number in numbers for x in self.work[number]):
                finish_reading(place)

    def unpackers(self) -> Iterator[tuple[int, Callable[[], Array]]]:
        for x in self._compiled.unpackings:
            yield x.weight, partial(_unpack, x.graph, self._arrays[self._prepared[x.packed]])

    def running_weights(self) -> tuple[Array, ...]:
        return tuple(map(self._array, self._prepared))

    def _array(self, buffer: Tensor) -> Array:
        place = self._places.get(buffer)
        return self._arrays[buffer] if place is None else self._weights[place]

    def _cut(self) -> Iterator[list[int]]:
        """Cut the work after each kernel that packs a large weight, but not inside a loop."""
        large, part = {x.weight for x in self._compiled.unpackings}, list[int]()
        for number, read in self.work.items():
            part.append(number)
            if not large.isdisjoint(read) and not self._plan.kernels[number].step:
                yield part
                part = []
        yield part


def _unpack(graph: Graph, packed: Array) -> Array:
    """Recover a weight from its packed bytes, by interpreting the graph that undoes the packing."""
    (tensor,) = graph.weights
    array = packed.view(tensor.dtype).reshape([evaluate(size, {}) for size in tensor.shape])
    return interpret(graph, {tensor: array}, {})[0]
