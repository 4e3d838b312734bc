"""`Context.state`: a context's states by name, to read and to set."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from graphdsl.errors import ArgumentError, ArgumentTypeError
from graphdsl.graph.arguments import as_array, as_dtype, as_mapping
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import Array, is_float
from graphdsl.runtime.numpy_files import with_saved_type
from graphdsl.runtime.signature import Signature
from graphdsl.runtime.state_dict import listed
from graphdsl.runtime.state_store import StateStore


class StateView(Mapping[str, Array]):
    """The states as they were when this was made, each as a read-only array in host memory.

    It copies a state when that is read, and all of them only if it is still alive when the context
    is about to change. Setting a state sets the context's too. It copies and pickles as a dict.
    """

    def __init__(
        self,
        signature: Signature,
        store: StateStore | None,
        views: "LiveViews",
        open_store: Callable[[], StateStore],
    ) -> None:
        """`open_store` returns the context's store, or raises if that or its model is closed."""
        self._signature, self._views, self._open_store = signature, views, open_store
        self._store = store
        """Where the values are until they are copied, even if the model is closed meanwhile."""
        self._copies: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self:
            raise KeyError(self._unknown(name))
        if self._store:
            with self._views.lock:
                if self._store:  # Another thread's run may have come first.
                    return _read_only(self._store.read(name))
        return self._copies[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, values: Mapping[str, Any]) -> None:
        """Set several states. If one is refused, none changes."""
        arrays = {x: self._checked(x, value) for x, value in as_mapping(values, "state").items()}
        if arrays:
            with self._views.lock:
                store = self._open_store()
                self._views.detach(store, self)
                store.assign(arrays)
                if self._copies:
                    self._copies |= {name: _read_only(x.copy()) for name, x in arrays.items()}

    def __contains__(self, name: object) -> bool:
        return name in self._signature.states

    def __iter__(self) -> Iterator[str]:
        return iter(self._signature.states)

    def __len__(self) -> int:
        return len(self._signature.states)

    def copy(self) -> dict[str, Array]:
        return dict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # The context would not know of a second view, which would then change with each run.
        return dict, (self.copy(),)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}{describe(array.shape)}" for name, array in self.items())
        return f"<state {shapes}>" if shapes else "<no state>"

    def _checked(self, name: str, value: Any) -> Array:
        if name not in self:
            raise ArgumentError(self._unknown(name))
        what, dtype = f"the state {name!r}", as_dtype(self._signature.states[name].data_type)
        array = as_array(with_saved_type(value) if type(value) is np.ndarray else value, what)
        if is_float(array.dtype) and not is_float(dtype):
            raise ArgumentTypeError(f"{what} is {dtype}, but was given {array.dtype} data")
        self._signature.solve({name: array.shape})
        return as_array(array, what, dtype, copy="weight")

    def _unknown(self, name: object) -> str:
        return f"the model has no state {name!r}; it has {listed(list(self)) or 'none'}"


class LiveViews(list[weakref.ref[StateView]]):
    """The views that still read from a context. `lock` is the context's, and guards this list."""

    def __init__(self, lock: AbstractContextManager[Any]) -> None:
        super().__init__()
        self.lock = lock

    def add(self, view: StateView) -> StateView:
        self[:] = [*(x for x in self if x() is not None), weakref.ref(view)]
        return view

    def detach(self, store: StateStore, writer: StateView | None = None) -> None:
        """Give each view but `writer` copies of the states, which are about to change."""
        views = [view for x in self if (view := x()) is not None and view is not writer]
        copies = {name: _read_only(store.read(name)) for name in views[0]} if views else {}
        for view in views:
            view._copies, view._store = dict(copies), None
        self[:] = [x for x in self if writer is not None and x() is writer]


def _read_only(array: Array) -> Array:
    array.flags.writeable = False  # Or `context.state["h"][0] = 0` would silently do nothing.
    return array
