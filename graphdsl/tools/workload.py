"""Turns the arguments of `check` and of the cost model into a model and the inputs of one run."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphdsl.builder import GraphBuilder, saved_from
from graphdsl.errors import ArgumentError, ArgumentTypeError, IndexRangeError
from graphdsl.graph.arguments import as_mapping
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.forking import cached_property
from graphdsl.ir.interpreter import interpret
from graphdsl.ir.primitives import Graph
from graphdsl.ir.scalar import Lookup, walk
from graphdsl.ir.tensor import Array, Tensor
from graphdsl.runtime.arrays import as_input
from graphdsl.runtime.device import Device, as_device
from graphdsl.runtime.engine import Engine
from graphdsl.runtime.model import Model, compile_saved, engine_of
from graphdsl.runtime.profiles import nearest
from graphdsl.runtime.sample_inputs import sample_input, sample_weight
from graphdsl.runtime.size_checks import describe_sizes
from graphdsl.runtime.stages import StageRun


@dataclass(frozen=True)
class Workload:
    """A model, the inputs and states of one run, the symbols' values, and the profile to use."""

    model: Model
    inputs: list[Array]
    profile: int
    sizes: Sizes
    states: Mapping[str, Array]

    @property
    def engine(self) -> Engine:
        return engine_of(self.model)

    def trace(self, visit: Callable[[StageRun], Sequence[Array] | None]) -> StageRun:
        """Visit the stages that the run takes before its last, and return that one."""
        engine = self.engine
        given = {x.buffer: y for x, y in zip(engine.signature.sources, self.inputs, strict=True)}
        given |= {x.source.buffer: self.states[x.name] for x in engine.network.states}
        return engine.trace(self.profile, self.sizes, given, visit)

    def run(self) -> list[Array]:
        """Run the model, and return its outputs and then its states, as the graph does."""
        inputs = dict(zip(self.model.inputs, self.inputs, strict=True))
        return _run(self.model, inputs | dict(self.states))

    def run_on_reference(self, change: Callable[[Graph], Graph] = lambda x: x) -> list[Array]:
        """Return what `run` would on the reference, which takes its own branches.

        Each stage's graph goes through `change` first.
        """

        def compute(run: StageRun) -> list[Array]:
            return interpret(change(run.graph), self.sources(run), run.sizes)

        return compute(self.trace(compute))

    def sources(self, run: StageRun) -> dict[Tensor, Array]:
        """Return the data of a stage's inputs, weights and constants."""
        inputs = dict(zip(run.graph.inputs, run.inputs, strict=True))
        return {**run.graph.constants, **self._weights, **inputs}

    @cached_property
    def _weights(self) -> Mapping[Tensor, Array]:
        return {source.buffer: data for source, data in self.engine.arrays.items()}


def as_model(subject: Any, device: Device | str | None = None) -> Model:
    """Return a model, or build a builder's marked outputs, on `device` if one is given.

    A builder's weights that have no value yet get sample values.
    """
    if isinstance(subject, Model):
        engine_of(subject).expect_open()
        return subject if device is None or device is subject.device else subject.to(device)
    if not isinstance(subject, GraphBuilder):
        raise ArgumentTypeError(f"expected a Model or a GraphBuilder, not {type(subject).__name__}")
    saved = saved_from(subject)
    lacking = {x: sample_weight(x.buffer) for x in saved.network.weights if x not in saved.weights}
    chosen = subject.device if device is None else as_device(device)
    return compile_saved(replace(saved, weights={**saved.weights, **lacking}), chosen)


def prepare_workload(model: Model, inputs: Any, sizes: Mapping[str, int] | None) -> Workload:
    """Check `inputs`, a dict by name or the only input. For None, generate samples at `sizes`.

    The dict may give states too. The others have their initial values.
    """
    engine, signature = engine_of(model), engine_of(model).signature
    given_sizes = {} if sizes is None else as_mapping(sizes, "sizes")
    if inputs is None:
        _, chosen = engine.choose_sizes(given_sizes)
        everything = {**chosen, **signature.fixed}
        signature.check(everything)
        inputs = _sample_inputs(model, everything)
    elif given_sizes:
        raise ArgumentError("give inputs or sizes, and not both: the inputs decide the sizes")
    elif not isinstance(inputs, Mapping) and len(signature.inputs) == 1:
        inputs = dict.fromkeys(signature.inputs, inputs)
    layout, states = engine.layout, {}
    if layout.states and isinstance(inputs, Mapping):
        named = (x.source for x in layout.states.values() if x.name in inputs)
        states = {source.name: as_input(source, inputs[source.name], None) for source in named}
        inputs = {name: x for name, x in inputs.items() if name not in states}
    given = zip(signature.sources, engine.in_order(inputs), strict=True)
    arrays = {source.name: as_input(source, data, None) for source, data in given}
    shapes = {name: array.shape for name, array in (states | arrays).items()}
    solved = signature.solve(shapes)
    initial = {name: layout.initial_shape(x, solved) for name, x in layout.states.items()}
    solved = signature.solve(initial | shapes)
    profile = nearest(engine.profiles, solved)
    signature.check(solved)
    for name in layout.states.keys() - states.keys():
        shape = [evaluate(size, solved) for size in signature.buffers[name]]
        states[name] = layout.initial_value(layout.states[name], shape).copy()
    in_order = {name: states[name] for name in layout.states}
    return Workload(model, list(arrays.values()), profile, solved, in_order)


def _run(model: Model, arrays: Mapping[str, Array]) -> list[Array]:
    """Run on inputs and states by name, and return the outputs and then the states."""
    if not model.states:
        return list(model.run(arrays).values())
    with model.create_context(None) as context:
        context.state = {name: arrays[name] for name in model.states}
        outputs = context.run({name: arrays[name] for name in model.inputs})
        return [*outputs.values(), *context.state.values()]


def _sample_inputs(model: Model, sizes: Sizes) -> dict[str, Array]:
    """Generate inputs and states. Integers are 1, or 0 if 1 is out of range for some gather."""
    engine = engine_of(model)
    sources = (*engine.signature.sources, *(state.source for state in engine.network.states))
    ones = {x.name: sample_input(x.buffer, sizes) for x in sources}
    nodes = walk(*(value for x in engine.network.graph.primitives for value in x.values))
    if not any(isinstance(node, Lookup) and node.checked for node in nodes):
        return ones
    zeros = {name: np.zeros_like(x) if x.dtype.kind in "iu" else x for name, x in ones.items()}
    with contextlib.suppress(IndexRangeError):
        _run(model, ones)
        return ones
    try:
        _run(model, zeros)
    except IndexRangeError as error:
        at = f", at {describe_sizes(sizes)}" if sizes else ""
        raise IndexRangeError(
            f"give inputs or other sizes. With made-up ones{at}: {error}"
        ) from None
    return zeros
