"""The records that a builder keeps of each source and operator that a user declares."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from graphdsl.graph.descriptions import TensorDesc
from graphdsl.ir.control import Control, Repeat
from graphdsl.ir.forking import cached_property
from graphdsl.ir.index import Index, Symbol
from graphdsl.ir.primitives import Primitive
from graphdsl.ir.shapes import Conditions, symbols_in
from graphdsl.ir.tensor import Array, DType, Tensor

Role = Literal["input", "state", "weight", "constant"]
ScopePath = tuple[str, ...]
"""The scopes around a declaration, outermost first, as in ("layer1", "0"). None holds a dot."""


def name_prefix(scope: ScopePath) -> str:
    """Return what a scope puts before names: "layer1.0.", or "" at the top level."""
    return "".join(f"{part}." for part in scope)


@dataclass(frozen=True)
class Operator:
    """One call of an operator, as plain data."""

    name: str
    kind: str
    """The operator's function, such as "convolution"."""
    inputs: Mapping[str, str | list[str]]
    """For each parameter that takes tensors, their names."""
    attributes: Mapping[str, Any]
    """The other arguments, as JSON values."""
    outputs: tuple[str, ...]
    location: str
    """The user's file and line."""
    scope: ScopePath = ()
    sizes: tuple[str, ...] = ()
    """The names of the sizes from data that it defines."""

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r} ({self.location})"


@dataclass(frozen=True)
class Requirement:
    """Something that symbolic sizes must satisfy, checked before each run at new sizes."""

    conditions: Conditions
    message: str


@dataclass(frozen=True, eq=False)
class Source:
    """A tensor whose data comes from outside the graph."""

    name: str
    role: Role
    desc: TensorDesc
    buffer: Tensor
    """The data as it is bound: flat if `desc` has strides."""
    array: Array | None = None
    """The value of a constant, or the initial value of a state that has one."""
    scope: ScopePath = ()
    is_frozen: bool = False
    """Whether this constant was a weight, until its value decided a shape or an attribute."""

    @property
    def varies(self) -> bool:
        """Whether its data may differ at each run, as that of an input or a state does."""
        return self.role in ("input", "state")


@dataclass(frozen=True)
class Operand:
    """A tensor or a size that was passed to an operator, and the type that it is promoted to."""

    value: Tensor | Index
    dtype: DType


@dataclass(frozen=True, eq=False)
class Declaration:
    """A source or an operator, with the primitives that it lowers to."""

    subject: Source | Operator
    results: Mapping[str, Tensor]
    arguments: Mapping[str, Operand | list[Operand]] = field(default_factory=dict)
    primitives: tuple[Primitive, ...] = ()
    requirements: tuple[Requirement, ...] = ()
    views: Mapping[Tensor, tuple[Tensor, TensorDesc]] = field(default_factory=dict)
    """For a result that is a strided view: the buffer under it, and how it lies there."""
    source_line: str = ""
    """The text of the user's line, for the interactive view. It is not saved with a model."""
    controls: tuple[Control, ...] = ()

    @property
    def defined_sizes(self) -> list[Symbol]:
        return [symbol for control in self.controls for symbol in control.symbols]

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """Every symbol that its primitives, its results or its requirements have."""
        sizes = [size for tensor in self.results.values() for size in tensor.shape]
        sizes += [x for requirement in self.requirements for x in requirement.conditions]
        sizes += [x.count or 0 for x in self.controls if isinstance(x, Repeat)]
        return symbols_in(sizes).union(*(x.symbols for x in self.primitives))

    @property
    def passed(self) -> list[tuple[str, Tensor | Index]]:
        """Each tensor or size among the arguments, with its parameter."""
        groups = ((key, x if isinstance(x, list) else [x]) for key, x in self.arguments.items())
        return [(key, x.value) for key, group in groups for x in group]

    @property
    def operands(self) -> list[Tensor]:
        return [value for _, value in self.passed if isinstance(value, Tensor)]
