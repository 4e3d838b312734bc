"""Runs the binding plans of a model's profiles and stages, and shares what they have in common.

A weight is uploaded once, for the first program that needs it, and dropped after the last unless
runs read it. Packed copies that would be alike are one allocation.
"""

from collections.abc import Hashable, Sequence

from graphdsl.backends.cuda.executable import Executable
from graphdsl.backends.cuda.runner import CudaRunner
from graphdsl.backends.cuda.runtime.driver import Driver, Memory
from graphdsl.backends.interface import Call
from graphdsl.backends.recipes import find_recipes
from graphdsl.compiler.passes.arena import byte_size
from graphdsl.compiler.pipeline import Compiled
from graphdsl.ir.tensor import Array


def bind(
    programs: Sequence[tuple[Compiled, Executable]],
    weights: Sequence[Array],
    driver: Driver,
    isolated: bool,
) -> list[tuple[Memory, ...]]:
    """Return the weights of each program's running plan. Each executable is a binding plan."""
    needs = [_sources_needed(compiled, len(weights)) for compiled, _ in programs]
    last_user = {key: number for number, need in enumerate(needs) for key in need.values()}
    uploaded: dict[Hashable, Memory] = {}
    packed: dict[Hashable, Memory] = {}
    prepared = []
    with driver.current():
        unread = driver.allocate(0)
        for number, (compiled, executable) in enumerate(programs):
            runner, given = (
                CudaRunner(executable, isolated),
                [unread] * len(compiled.binding.weights),
            )
            for place, key in needs[number].items():
                if key not in uploaded:
                    constant = place - len(weights)
                    array = weights[place] if constant < 0 else compiled.constants[constant]
                    uploaded[key] = runner.upload(array)
                given[place] = uploaded[key]
            uploaded = {key: x for key, x in uploaded.items() if last_user[key] > number}
            recipes, count = find_recipes(compiled), len(packed)
            for buffer, key in recipes.items():
                if key not in packed:
                    packed[key] = driver.allocate(byte_size(buffer, {}))
            outputs = [packed[recipes[x]] for x in compiled.binding.outputs]
            if len(packed) > count:
                runner.launch(Call({}, ()), given, [memory.address for memory in outputs])
            runner.synchronize()
            everything = (*given, *outputs)
            prepared.append(tuple(everything[place] for place in compiled.weight_sources))
    return prepared


def _sources_needed(compiled: Compiled, count: int) -> dict[int, Hashable]:
    """Return the places of the weights and constants that a program reads, each with a key."""
    plan, kept = compiled.binding, set(compiled.weight_sources)
    read = {x for kernel in plan.kernels for x in kernel.buffers}
    return {
        place: place if place < count else ("constant", id(compiled.constants[place - count]))
        for place, buffer in enumerate(plan.weights)
        if buffer in read or place in kept
    }
