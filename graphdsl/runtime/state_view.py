"""`Context.state`: a context's states by name, to read and to set."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from graphdsl.errors import ArgumentError, ArgumentTypeError
from graphdsl.graph.arguments import as_array, as_dtype, as_mapping
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import Array, is_float
from graphdsl.runtime.signature import Signature
from graphdsl.runtime.state_dict import listed
from graphdsl.runtime.state_store import StateStore


class StateView(Mapping[str, Array]):
    """Reading a state gives a read-only copy in host memory, and setting one copies the value.

    The states need agree on their symbols only by the next run.
    """

    def __init__(
        self, signature: Signature, locked: Callable[[], AbstractContextManager[StateStore]]
    ) -> None:
        self._signature, self._locked = signature, locked

    def __getitem__(self, name: str) -> Array:
        if name not in self:
            raise KeyError(self._unknown(name))
        with self._locked() as store:
            array = store.read(name)
        array.flags.writeable = False  # Or `context.state["h"][0] = 0` would silently do nothing.
        return array

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, values: Mapping[str, Any]) -> None:
        """Set several states. If one is refused, none changes."""
        arrays = {x: self._checked(x, value) for x, value in as_mapping(values, "state").items()}
        if arrays:
            with self._locked() as store:
                store.assign(arrays)

    def __contains__(self, name: object) -> bool:
        return name in self._signature.states

    def __iter__(self) -> Iterator[str]:
        return iter(self._signature.states)

    def __len__(self) -> int:
        return len(self._signature.states)

    def __repr__(self) -> str:
        if not self:
            return "<no state>"
        with self._locked() as store:
            shapes = store.shapes()
        return f"<state {', '.join(x + describe(n or 0 for n in y) for x, y in shapes.items())}>"

    def _checked(self, name: str, value: Any) -> Array:
        if name not in self:
            raise ArgumentError(self._unknown(name))
        what, dtype = f"the state {name!r}", as_dtype(self._signature.states[name].data_type)
        array = as_array(value, what)
        if is_float(array.dtype) and not is_float(dtype):
            raise ArgumentTypeError(f"{what} is {dtype}, but was given {array.dtype} data")
        self._signature.solve({name: array.shape})
        return as_array(array, what, dtype, copy="weight")

    def _unknown(self, name: object) -> str:
        return f"the model has no state {name!r}; it has {listed(list(self)) or 'none'}"
