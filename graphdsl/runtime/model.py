"""Model: a compiled graph with its weights."""

import functools
import threading
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from graphdsl.backends.interface import Backend, Call, KernelInfo, Precision, Runner, is_gpu_array
from graphdsl.display.explain import explain
from graphdsl.errors import ArgumentError, ArgumentTypeError
from graphdsl.graph.arguments import as_bool, as_integer
from graphdsl.graph.operator_graph import Network
from graphdsl.graph.records import Source
from graphdsl.ir.index import Symbolic
from graphdsl.ir.shapes import describe, estimate, symbols_in
from graphdsl.ir.tensor import Array
from graphdsl.ops.expression import tensor_of
from graphdsl.runtime.arrays import allocate, as_destinations, as_input, by_position
from graphdsl.runtime.binding import Binding, as_buffer, contents
from graphdsl.runtime.sizes import needed_inputs, solve

_REMEMBERED_SHAPES = 64


class Model:
    """Made by `GraphBuilder.build`. Call it with inputs by position, or `run` it with a dict."""

    def __init__(self, network: Network, backend: Backend, precision: Precision) -> None:
        self._network, self._backend, self._precision = network, backend, precision
        self._inputs = needed_inputs(network)
        self._read = [i for i, x in enumerate(self._inputs) if x.buffer in network.graph.inputs]
        self._names = tuple(network.outputs)
        self._solve = functools.lru_cache(_REMEMBERED_SHAPES)(
            functools.partial(solve, network, self._inputs)
        )
        self._program = backend.compile(network.graph, precision)
        self._idle: list[Runner] = []
        self._closed = False
        self._lock = threading.RLock()
        self._arrays: dict[Source, Array] = {}
        self._prepared: Any = None
        self._replace({x: x.array for x in network.weights if x.array is not None})

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """The output, or a tuple of several. Inputs that no output needs may be left out."""
        declared = self._network.inputs
        if len(inputs) != len(self._inputs):
            if len(inputs) != len(declared):
                names = [source.name for source in self._inputs]
                raise ArgumentTypeError(
                    f"the model takes the inputs {names}, but got {len(inputs)}"
                )
            inputs = tuple(
                x for x, source in zip(inputs, declared, strict=True) if source in self._inputs
            )
        results = self._execute(inputs, out)
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, inputs: Mapping[str, Any] | None = None, *, out: Any = None) -> dict[str, Any]:
        """The outputs by name. `out` is an array, a tuple or a dict of buffers to write into."""
        given = {} if inputs is None else _as_mapping(inputs, "inputs")
        _refuse_unknown(given, self._network.inputs, "input")
        if missing := [source.name for source in self._inputs if source.name not in given]:
            raise ArgumentError(f"there is no data for the inputs {missing}")
        results = self._execute([given[source.name] for source in self._inputs], out)
        return dict(zip(self._names, results, strict=True))

    def bind(self, weights: Mapping[str, Any], strict: bool = True) -> None:
        """Replace some or all weights. A run in another thread sees all the old or all the new."""
        given = _as_mapping(weights, "weights")
        if as_bool(strict, "strict"):
            _refuse_unknown(given, self._network.weights, "weight")
        named = [source for source in self._network.weights if source.name in given]
        self._replace({x: as_buffer(x, given[x.name], copy=True) for x in named})

    @property
    def weights(self) -> Mapping[str, Array]:
        """The weights that have values, as read-only arrays."""
        return MappingProxyType({source.name: x.view() for source, x in self._arrays.items()})

    @property
    def kernels(self) -> tuple[KernelInfo, ...]:
        """The launches of one run, in order."""
        return self._program.kernels

    def explain(self, **sizes: int) -> str:
        """Each kernel with its operators, tile, layout and cost, and why fusions were refused.

        Figures for a symbolic model are at the sizes given here, as in `explain(N=8)`.
        """
        shapes = (size for source in self._inputs for size in source.buffer.shape)
        symbols = {x.name: x for x in sorted(symbols_in(shapes), key=lambda symbol: symbol.name)}
        if unknown := [name for name in sizes if name not in symbols]:
            raise ArgumentError(f"the model's symbols are {list(symbols)}, and not {unknown}")
        values: dict[Symbolic, int] = {
            x: as_integer(sizes.get(name, estimate(x)), name, 0) for name, x in symbols.items()
        }
        heading = f"{self!r} on {self._backend.description}, precision {self._precision}"
        return explain(self._program, heading, values)

    def close(self) -> None:
        """Free the model's memory now. It cannot run afterwards."""
        with self._lock:
            self._closed, self._prepared, self._idle = True, None, []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        inputs = ", ".join(f"{x.name}{describe(x.desc.sizes)}" for x in self._inputs)
        outputs = ", ".join(f"{n}{describe(x.shape)}" for n, x in self._network.outputs.items())
        return f"<Model {inputs} -> {outputs}>"

    def _replace(self, changes: Mapping[Source, Array]) -> None:
        with self._lock:
            self._expect_open()
            for array in changes.values():
                array.flags.writeable = False
            arrays = {**self._arrays, **changes}
            by_buffer = {source.buffer: array for source, array in arrays.items()}
            if all(buffer in by_buffer for buffer in self._network.graph.weights):
                needed = [by_buffer[buffer] for buffer in self._network.graph.weights]
                self._prepared = self._program.prepare(needed)
            self._arrays = arrays

    def _execute(self, given: Sequence[Any], out: Any) -> Sequence[Any]:
        weights = self._prepared
        if weights is None:
            self._expect_open()
            used = set(self._network.graph.weights)
            missing = [
                x.name for x in self._network.weights if x.buffer in used and x not in self._arrays
            ]
            raise ArgumentError(f"there is no data for the weights {missing}; bind them first")
        gpu = self._backend.takes_gpu_arrays
        inputs = [as_input(source, x, gpu) for source, x in zip(self._inputs, given, strict=True)]
        call = self._solve(tuple([tuple(array.shape) for array in inputs]))
        stays_on_gpu = gpu and any(map(is_gpu_array, inputs))
        if out is None:
            outputs = [None if stays_on_gpu else allocate(*output) for output in call.outputs]
            return self._launch(call, weights, inputs, outputs)

        buffers = by_position(out, self._names)
        views = as_destinations(buffers, self._names, call, inputs, gpu)
        outputs = [
            view if _is_direct(view, stays_on_gpu) else allocate(*output)
            for view, output in zip(views, call.outputs, strict=True)
        ]
        results = self._launch(call, weights, inputs, outputs)
        for view, output in zip(views, outputs, strict=True):
            if view is not None and view is not output:
                view[...] = output
        return [x if buffer is None else buffer for x, buffer in zip(results, buffers, strict=True)]

    def _launch(
        self, call: Call, weights: Any, inputs: list[Any], outputs: list[Any]
    ) -> Sequence[Any]:
        idle = self._idle
        try:
            runner = idle.pop()
        except IndexError:
            runner = self._program.create_runner()
        results = runner.run(call, weights, [inputs[i] for i in self._read], outputs)
        idle.append(runner)
        return results

    def _expect_open(self) -> None:
        if self._closed:
            raise ArgumentError("the model has been closed")


def compute(model: Model, bindings: Sequence[Any], expressions: Sequence[Any]) -> list[Array]:
    """`Device.compute`. Weights are prepared again only if one has a different `Binding`."""
    network = model._network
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
    if strangers := [x for x in expressions if tensor_of(x) not in names]:
        raise ArgumentError(f"{strangers[0]!r} is not among the outputs that were built")
    with model._lock:
        weights = {x: array for x, array in data.items() if x.role == "weight"}
        if any(model._arrays.get(source) is not array for source, array in weights.items()):
            model._replace(weights)
        results = model.run({x.name: array for x, array in data.items() if x.role == "input"})
    return [results[names[tensor_of(expression)]] for expression in expressions]


def _is_direct(view: Any, stays_on_gpu: bool) -> bool:
    """Whether a runner can be given this destination as it is."""
    if isinstance(view, np.ndarray):
        return bool(view.flags.c_contiguous and view.flags.aligned)
    return view is not None or stays_on_gpu


def _as_mapping(values: Any, what: str) -> Mapping[str, Any]:
    if not isinstance(values, Mapping):
        raise ArgumentTypeError(f"{what} must be a dict by name, not {type(values).__name__}")
    return values


def _refuse_unknown(given: Mapping[str, Any], sources: Sequence[Source], role: str) -> None:
    names = [source.name for source in sources]
    if unknown := list(given.keys() - names):
        listed = ", ".join(map(repr, names[:8])) + ", ..." * (len(names) > 8)
        raise ArgumentError(f"the model has no {role} {unknown[0]!r}; it has {listed or 'none'}")
