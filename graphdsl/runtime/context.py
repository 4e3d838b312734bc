"""Context: one arena and one stream, for running a model on one of its profiles."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from graphdsl.backends.interface import KernelInfo
from graphdsl.display.source import ShownKernel
from graphdsl.errors import ArgumentError, ArgumentTypeError
from graphdsl.graph.arguments import as_integer, as_list
from graphdsl.ir.forking import freed_by_fork
from graphdsl.runtime.engine import Engine
from graphdsl.runtime.numbering import BindingTable, known_shape
from graphdsl.runtime.profiles import nearest


class Context:
    """Made by `Model.create_context`. It sees the model's weights, and any that are bound later.

    Threads that share a context take turns. Give each its own to run them at once.
    """

    def __init__(self, engine: Engine, profile: int) -> None:
        engine.expect_open()
        self._engine, self._table = engine, BindingTable(engine)
        self._profile = self._table.profile(profile)
        self._idle = {self._profile: [engine.create_runner(self._profile)]}
        self._shapes: dict[str, Sequence[int]] = {}
        self._packed = {name for name, x in engine.signature.inputs.items() if x.strides is None}
        self._lock = freed_by_fork(threading.Lock())

    @property
    def profile(self) -> int:
        return self._profile

    @property
    def kernels(self) -> tuple[KernelInfo, ...]:
        """The launches of one run, as compiled for this context's profile."""
        return tuple(map(ShownKernel.of, self._engine.programs[self._profile].kernels))

    def __call__(self, *inputs: Any, out: Any = None, stream: Any = None) -> Any:
        """Like `run`, but by position."""
        with self._lock:
            self._expect_open()
            results = self._engine.call(inputs, out, self._idle, self._profile, stream)
            declared, needed = self._engine.network.inputs, self._engine.signature.sources
            sources = needed if len(inputs) == len(needed) else declared
            shapes = {}
            for place, source in enumerate(sources):
                if source.name in self._packed:
                    shapes[source.name] = _shape(inputs[place])
            self._shapes = shapes
        return results

    def run(
        self, inputs: Mapping[str, Any] | None = None, *, out: Any = None, stream: Any = None
    ) -> dict[str, Any]:
        """The outputs by name, at whatever sizes the inputs have.

        On CUDA, `stream` is a CuPy or PyTorch stream, or a raw handle. The run is ordered in it,
        and does not wait for the GPU if `out` gives a GPU array for every output.
        """
        with self._lock:
            self._expect_open()
            results = self._engine.run(inputs, out, self._idle, self._profile, stream)
            self._shapes = {name: _shape((inputs or {})[name]) for name in self._packed}
        return results

    def set_binding_shape(self, binding: int | str, shape: Sequence[int]) -> bool:
        """Announce an input's shape, so that `get_binding_shape` can give those of the outputs.

        A shape that cannot be used is an error, so unlike TensorRT's the result is always True.
        """
        position = self._table.position(binding, self._profile)
        if position >= self._table.inputs:
            raise ArgumentError(f"the binding {binding!r} is an output; only inputs can be set")
        sizes = [as_integer(size, "each size", 0) for size in as_list(shape, "shape")]
        signature = self._engine.signature
        given = signature.as_buffers({self._table.rows[position][0]: sizes})
        # Other inputs are not compared yet, as they may be about to change too.
        nearest(self._engine.profiles, signature.solve(given), self._profile)
        self._shapes = {**self._shapes, **given}
        return True

    def get_binding_shape(self, binding: int | str) -> tuple[int, ...]:
        """By the shapes that were last set or run. A size that is still open is -1."""
        position, signature = self._table.position(binding, self._profile), self._engine.signature
        name, desc = self._table.rows[position]
        if position < self._table.inputs and name in self._shapes and desc.strides is None:
            return tuple(self._shapes[name])
        sizes = signature.solve(self._shapes)
        signature.check(sizes)
        return known_shape(desc, sizes)

    def close(self) -> None:
        """Free the context's memory now. The model and its other contexts go on."""
        with self._lock:
            self._idle = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("a context cannot be pickled; send the model, and create one there")

    def __repr__(self) -> str:
        return f"<Context on profile {self._profile} of {self._engine.signature}>"

    def _expect_open(self) -> None:
        if not self._idle:
            raise ArgumentError("the context has been closed")


def _shape(data: Any) -> Sequence[int]:
    """Quicker than `np.shape` for an array, which matters beside a run of microseconds."""
    return tuple(data.shape) if hasattr(data, "shape") else np.shape(data)
