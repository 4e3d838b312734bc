"""`Context` runs a model on one of its profiles, with its own arena, stream and state."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

from graphdsl.backends.interface import KernelInfo
from graphdsl.display.source import ShownKernel
from graphdsl.errors import ArgumentError, ArgumentTypeError
from graphdsl.graph.arguments import as_integer, as_list
from graphdsl.ir.forking import freed_by_fork
from graphdsl.runtime.binding_indices import BindingTable, known_shape
from graphdsl.runtime.engine import Engine
from graphdsl.runtime.profiles import nearest
from graphdsl.runtime.state_store import StateStore
from graphdsl.runtime.state_view import LiveViews, StateView


class Context:
    """Runs a model on one profile, and keeps its state. Make one with `Model.create_context`.

    It shares the model's weights, including any that are bound later. Threads that share a
    context take turns, so give each its own to run them at once.
    """

    def __init__(self, engine: Engine, profile: int | None) -> None:
        engine.expect_open()
        self._engine, self._table = engine, BindingTable(engine)
        self._profile = 0 if profile is None else self._table.profile(profile)
        only = None if profile is None else self._profile
        self._runners = engine.create_runners(only, keeps_state=True)
        self._input_shapes: dict[str, Sequence[int]] = {}
        self._closed = False
        self._lock = freed_by_fork(threading.Lock())
        self._views = LiveViews(self._lock)

    @property
    def profile(self) -> int | None:
        """The number of its profile, or None if each run takes the one that suits it."""
        return self._runners.only

    @property
    def state(self) -> StateView:
        """The states by name, as they are now: no later run changes what this gives.

        Set one with `context.state[name] = array`, or several by assigning a mapping.
        """
        with self._lock:
            signature, views = self._engine.signature, self._views
            store = self._open_store() if signature.states else None
            return views.add(StateView(signature, store, views, self._open_store))

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        self.state.update(values)

    def reset(self) -> None:
        """Give every state its initial value again."""
        with self._lock:
            self._begin_change()
            if self._runners.state:
                self._runners.state.reset()

    @property
    def kernels(self) -> tuple[KernelInfo, ...]:
        """The kernels of one run, as compiled for this context's profile."""
        return tuple(map(ShownKernel.of, self._engine.kernels(self._profile)))

    def __call__(self, *inputs: Any, out: Any = None, stream: Any = None) -> Any:
        """Run on inputs given by position, and return the output or a tuple of several."""
        with self._lock:
            self._begin_change()
            return self._engine.call(inputs, out, self._runners, stream)

    def run(
        self, inputs: Mapping[str, Any] | None = None, *, out: Any = None, stream: Any = None
    ) -> dict[str, Any]:
        """Run on a dict of inputs, and return a dict of outputs. `out` is as for `Model.run`.

        On CUDA, `stream` is a CuPy or PyTorch stream, or a raw handle. The run is queued in it,
        and waits for the GPU only to return a host array.
        """
        with self._lock:
            self._begin_change()
            return self._engine.run(inputs, out, self._runners, stream)

    def synchronize(self) -> None:
        """Wait for the runs that are still on the GPU, and raise any error that they found."""
        with self._lock:
            self._runners.synchronize()

    def set_binding_shape(self, binding: int | str, shape: Sequence[int]) -> bool:
        """Set an input's shape, so that `get_binding_shape` can give those of the outputs.

        An unusable shape raises an error, so unlike in TensorRT the result is always True.
        """
        position = self._table.position(binding, self._profile)
        if position >= self._table.inputs:
            raise ArgumentError(f"the binding {binding!r} is an output; only inputs can be set")
        sizes = [as_integer(size, "each size", 0) for size in as_list(shape, "shape")]
        signature = self._engine.signature
        given = signature.as_buffers({self._table.rows[position][0]: sizes})
        # Other inputs are not compared yet, as they may be about to change too.
        nearest(self._engine.profiles, signature.solve(given), self.profile)
        self._input_shapes = {**self._shapes(), **given}
        return True

    def get_binding_shape(self, binding: int | str) -> tuple[int, ...]:
        """Return a binding's shape, from the input shapes last set or run. Unknown sizes are -1."""
        position, signature = self._table.position(binding, self._profile), self._engine.signature
        name, desc = self._table.rows[position]
        shapes = self._shapes()
        if position < self._table.inputs and name in shapes and desc.strides is None:
            return tuple(shapes[name])
        sizes = signature.solve(shapes)
        if state := self._runners.state:
            sizes = signature.solve({**state.shapes(sizes), **shapes})
        signature.check(sizes)
        return known_shape(desc, sizes)

    def close(self) -> None:
        """Free the context's memory. The model and its other contexts stay usable."""
        with self._lock:
            if not self._closed:
                self._begin_change()
            self._closed = True
            self._runners.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("a context cannot be pickled; send the model, and create one there")

    def __repr__(self) -> str:
        where = "any profile" if self.profile is None else f"profile {self.profile}"
        return f"<Context on {where} of {self._engine.signature}>"

    def _begin_change(self) -> None:
        """Check that the context is open, and let whatever `state` gave keep its values."""
        if self._closed:
            raise _closed_error()
        if self._views and self._runners.state:
            self._views.detach(self._runners.state)

    def _open_store(self) -> StateStore:
        if self._closed:
            raise _closed_error()
        store = self._runners.state  # Read first, as another thread may be closing the model.
        self._engine.expect_open()
        assert store
        return store

    def _shapes(self) -> dict[str, Sequence[int]]:
        """Return the input shapes that were last set or run."""
        if last := self._runners.shapes:
            self._input_shapes = dict(zip(self._engine.signature.inputs, last, strict=True))
            self._runners.shapes = ()
        return self._input_shapes


def _closed_error() -> ArgumentError:
    return ArgumentError("the context has been closed")
