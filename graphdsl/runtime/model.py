"""`Model` is a compiled graph with its weights."""

import io
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, Self

from graphdsl.backends.interface import KernelInfo
from graphdsl.display.diagram import Card, operator_cards
from graphdsl.display.explain import explain
from graphdsl.display.kernel_diagram import kernel_cards
from graphdsl.display.pages import model_page
from graphdsl.display.source import ShownKernel
from graphdsl.errors import ArgumentError, ArgumentTypeError
from graphdsl.files import as_path
from graphdsl.graph.arguments import as_bool
from graphdsl.graph.descriptions import TensorDesc
from graphdsl.graph.records import Source
from graphdsl.ir.tensor import Array
from graphdsl.ops.core.expression import tensor_of
from graphdsl.runtime import archive
from graphdsl.runtime.binding import Binding, as_buffer, contents
from graphdsl.runtime.binding_indices import BindingQueries
from graphdsl.runtime.context import Context
from graphdsl.runtime.device import Device, as_device
from graphdsl.runtime.engine import Engine
from graphdsl.runtime.manifest import Saved
from graphdsl.runtime.profiles import Profile
from graphdsl.runtime.state_dict import UnmatchedNames, as_state_dict, match_names, unchanged
from graphdsl.runtime.tuning import inherited_choices
from graphdsl.runtime.weights import NamedWeights


class Model(BindingQueries):
    """A compiled graph with its weights. Make one with `GraphBuilder.build` or `dml.load`.

    Call it with inputs by position, or `run` it with a dict, from any number of threads at once.
    A model that has state runs only through `create_context`.
    """

    def __init__(self, engine: Engine, weights: dict[Source, Array]) -> None:
        super().__init__(engine)
        engine.replace_weights(weights)
        self._runners = engine.create_runners()

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """Run on inputs given by position, and return the output or a tuple of several.

        Pass either every declared input, or only those in `inputs`.
        """
        return self._engine.call(inputs, out, self._runners)

    def run(self, inputs: Mapping[str, Any] | None = None, *, out: Any = None) -> dict[str, Any]:
        """Run on a dict of inputs, and return a dict of outputs.

        `out` is an array, or a tuple or a dict of arrays, to write the outputs into.
        """
        return self._engine.run(inputs, out, self._runners)

    def synchronize(self) -> None:
        """Wait for the calls that returned GPU arrays, and raise any error that they found."""
        self._runners.synchronize()

    def bind(
        self, weights: Mapping[str, Any] | str | os.PathLike[str], strict: bool = True
    ) -> UnmatchedNames:
        """Replace some or all weights, and return the missing and the unexpected names.

        `weights` is a dict of arrays, a PyTorch state dict, or the path of a .safetensors or .npz
        file. An unexpected name is an error if `strict`. Otherwise it is an error only if no name
        matches. A run in another thread sees all the old weights or all the new.
        """
        given, sources = as_state_dict(weights), {x.name: x for x in self._engine.network.weights}
        settled = unchanged(given, self._engine.network.frozen, as_bool(strict, "strict"))
        unmatched = match_names(given, sources, settled, strict)

        def read(source: Source) -> Array:
            return as_buffer(source, given[source.name], copy="weight")

        named = [source for name, source in sources.items() if name in given]
        self._engine.replace_weights({source: partial(read, source) for source in named})
        return unmatched

    @property
    def device(self) -> Device:
        return self._engine.device

    @property
    def precision(self) -> str:
        return self._engine.precision

    @property
    def inputs(self) -> Mapping[str, TensorDesc]:
        """The inputs that a run needs, in order."""
        return MappingProxyType(self._engine.signature.inputs)

    @property
    def outputs(self) -> Mapping[str, TensorDesc]:
        return MappingProxyType(self._engine.signature.outputs)

    @property
    def states(self) -> Mapping[str, TensorDesc]:
        """The tensors that a context keeps between runs."""
        return MappingProxyType(self._engine.signature.states)

    @property
    def weights(self) -> Mapping[str, Array]:
        """The weights that have values, as read-only arrays."""
        self._engine.expect_open()
        return NamedWeights(self._engine.arrays)

    @property
    def profiles(self) -> tuple[Profile, ...]:
        """The profiles that the model was built with, each as ranges of symbols."""
        return tuple(ranges.as_profile() for ranges in self._engine.declared_profiles)

    @property
    def kernels(self) -> tuple[KernelInfo, ...]:
        """The kernels of one run, in order. With several profiles, these are the first one's."""
        return tuple(map(ShownKernel.of, self._engine.kernels(0)))

    def explain(self, /, **sizes: int) -> str:
        """Describe each kernel's operators, tile, layout and cost, and why fusions were refused.

        Figures for a symbolic model are at the sizes given here, as in `explain(N=8)`.
        """
        engine = self._engine
        profile, values = engine.choose_sizes(sizes)
        heading = f"{self!r} on {engine.device}, precision {engine.precision}"
        if engine.declared_profiles:
            heading += f"\nProfile {profile}: {engine.profiles[profile]}"
        states = [state.source.buffer for state in engine.network.states]
        programs = {x.stage: x.program for x in engine.stages[profile]}
        text = explain(engine.schedule, programs, engine.compiled_sizes(profile, values), states)
        return f"{heading}\n{text}"

    def create_context(self, profile: int | None = 0) -> Context:
        """Return a context with its own memory, stream and state. Several may share a profile.

        With None, each run takes the profile that suits its sizes, as a call of the model does.
        """
        return Context(self._engine, profile)

    def specialize(self, /, **sizes: int) -> "Model":
        """Return a new model with the same weights and some symbols fixed: `specialize(N=8)`.

        Other symbols keep their ranges from the profiles that contain these sizes, or from every
        profile if none does.
        """
        engine = self._engine
        engine.expect_open()
        fixed, declared = engine.signature.named(sizes), engine.declared_profiles
        kept = [x.without(fixed) for x in [x for x in declared if x.holds(fixed)] or declared]
        profiles = list(dict.fromkeys(ranges.as_profile() for ranges in kept if ranges.of))
        fixed |= engine.signature.fixed
        specialized = Engine(
            engine.network, engine.device, engine.precision, profiles, fixed, engine.tuning
        )
        return Model(
            specialized.with_choices(inherited_choices(engine, specialized)), dict(engine.arrays)
        )

    def to(self, device: Device | str) -> "Model":
        """Return a copy of this model, with its current weights, compiled for another device."""
        return compile_saved(saved_of(self), as_device(device))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the graph, current weights, profiles and tuning to a file for `dml.load`.

        An earlier saved model is replaced. Any other file is replaced only with `overwrite`.
        """
        target = as_path(path, "the model's file")
        archive.save(saved_of(self), target, overwrite=as_bool(overwrite, "overwrite"))

    def close(self) -> None:
        """Free the memory of the model and its contexts now. None of them can run afterwards."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        archive.write(saved_of(self), file := io.BytesIO())
        return _unpickle, (file.getvalue(), self.device)

    def __repr__(self) -> str:
        return f"<Model {self._engine.signature}>"

    def _repr_html_(self) -> str:
        engine = self._engine
        setting = f"{engine.precision} on {engine.device}"
        return model_page(engine.network, len(self.kernels), model_cards(self), setting)

    def _compute(self, bindings: Sequence[Any], expressions: Sequence[Any]) -> list[Any]:
        """Implement `Device.compute`. Weights are prepared again only if a `Binding` changed."""
        engine, network = self._engine, self._engine.network
        known = {*network.inputs, *network.weights}
        data: dict[Source, Array] = {}
        for binding in bindings:
            if not isinstance(binding, Binding):
                raise ArgumentTypeError(f"expected a Binding, not {type(binding).__name__}")
            source, array = contents(binding)
            if source not in known:
                raise ArgumentError(f"the {source.name!r} that is bound is not this model's")
            if data.setdefault(source, array) is not array:
                raise ArgumentError(f"{source.name!r} is bound twice")
        names = {tensor: name for name, tensor in network.outputs.items()}
        if unknown := [x for x in expressions if tensor_of(x) not in names]:
            raise ArgumentError(f"{unknown[0]!r} is not among the outputs that were built")
        with engine.lock:
            weights = {x: array for x, array in data.items() if x.role == "weight"}
            if not all(engine.arrays.holds(source, array) for source, array in weights.items()):
                engine.replace_weights(weights)
            results = self.run({x.name: array for x, array in data.items() if x.role == "input"})
        return [results[names[tensor_of(expression)]] for expression in expressions]


def load(path: str | os.PathLike[str], device: Device | str | None = None) -> Model:
    """Open a file that `Model.save` wrote on any device, and compile it for `device`."""
    return _compile_read(lambda: archive.load(as_path(path, "the model's file")), device)


def engine_of(model: Model) -> Engine:
    return model._engine


def model_cards(model: Model) -> list[Card]:
    """Return the cards of the first profile's kernels or, on the reference, of the operators."""
    engine = model._engine
    network, fixed = engine.network, engine.signature.fixed
    stages = {
        x.stage: (y.running, x.kernels) for x in engine.stages[0] if (y := x.program.compiled)
    }
    if not stages:
        return operator_cards(network.declarations, network.results, fixed)
    return kernel_cards(network, engine.schedule, stages, fixed)


def saved_of(model: Model) -> Saved:
    engine = model._engine
    with engine.lock:
        engine.expect_open()
        fixed, profiles = engine.signature.fixed, engine.declared_profiles
        return Saved(
            engine.network, engine.arrays, engine.precision, profiles, fixed, engine.tuning
        )


def compile_saved(saved: Saved, device: Device, profiles: Sequence[Profile] = ()) -> Model:
    """Compile a saved model. `profiles`, if given, replace the saved ones."""
    return Model(_engine_for(saved, device, profiles), dict(saved.weights))


def _compile_read(read: Callable[[], Saved], device: Device | str | None) -> Model:
    """Compile the model that `read` gives, keeping no hold on its weights while they are packed."""
    saved = read()
    engine, weights = _engine_for(saved, as_device(device)), dict(saved.weights)
    del saved
    return Model(engine, weights)


def _engine_for(saved: Saved, device: Device, profiles: Sequence[Profile] = ()) -> Engine:
    profiles = profiles or [ranges.as_profile() for ranges in saved.profiles]
    return Engine(saved.network, device, saved.precision, profiles, saved.fixed, saved.tuning)


def _unpickle(data: bytes, device: Device) -> Model:
    return _compile_read(lambda: archive.read(io.BytesIO(data), "the pickled model"), device)
