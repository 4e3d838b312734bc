"""The graph of sources and operators that one builder has recorded."""

import itertools
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from graphdsl.errors import ArgumentError, ShapeError
from graphdsl.graph.arguments import as_dtype
from graphdsl.graph.descriptions import TensorDesc, packed_strides, storage_size
from graphdsl.graph.records import (
    Declaration,
    Operator,
    Requirement,
    Role,
    ScopePath,
    Source,
    name_prefix,
)
from graphdsl.graph.states import State, expect_initial_fits, update_name
from graphdsl.ir.forking import cached_property
from graphdsl.ir.index import Symbol, as_extent, total
from graphdsl.ir.primitives import Graph, Map
from graphdsl.ir.scalar import Load
from graphdsl.ir.shapes import axes_over, position, symbols_in
from graphdsl.ir.size_limits import expect_shape_in_limits
from graphdsl.ir.tensor import Array, Tensor
from graphdsl.limits import SCOPE_DEPTH

T = TypeVar("T")


@dataclass(frozen=True)
class Network:
    """A snapshot of the part of an `OperatorGraph` that some outputs need, ready to compile."""

    graph: Graph
    """Its last inputs are the states, and its last outputs are their updates."""
    inputs: tuple[Source, ...]
    """Every declared input, whether or not `graph` reads it."""
    weights: tuple[Source, ...]
    outputs: Mapping[str, Tensor]
    declarations: tuple[Declaration, ...]
    """Those of `inputs`, `states`, `weights` and `frozen`, then of the rest that is needed."""
    further_requirements: tuple[tuple[Tensor, Requirement], ...]
    """The conditions that `OperatorGraph.require` added, each with its tensor."""
    operators: tuple[Operator, ...]
    """Every declared operator, whether or not it is needed."""
    states: tuple[State, ...] = ()

    @property
    def frozen(self) -> list[Source]:
        """The constants that were weights, and so may be in a state dict."""
        subjects = (x.subject for x in self.declarations)
        return [x for x in subjects if isinstance(x, Source) and x.is_frozen]

    @property
    def requirements(self) -> list[Requirement]:
        own = [requirement for x in self.declarations for requirement in x.requirements]
        own += [state.requirement() for state in self.states]
        return own + [requirement for _, requirement in self.further_requirements]

    def requirements_of(self, declaration: Declaration) -> list[Requirement]:
        further = (self._further.get(x, ()) for x in declaration.results.values())
        return [*declaration.requirements, *itertools.chain(*further)]

    @cached_property
    def _further(self) -> Mapping[Tensor, list[Requirement]]:
        groups = itertools.groupby(self.further_requirements, lambda x: x[0])
        return {tensor: [x for _, x in group] for tensor, group in groups}

    @property
    def results(self) -> dict[str, Tensor]:
        """The outputs, and then the updates of the states that have one, named like `keys.next`."""
        return with_updates(self.outputs, self.states)


@dataclass(frozen=True)
class _Naming:
    """Where new declarations go, and how they are named."""

    scope: ScopePath = ()
    prefix: str = ""
    stem: str = ""
    reserved: Container[str] = ()


class OperatorGraph:
    """A builder's declarations, in order, with their tensors' names.

    Declaring a name again replaces it, as when a notebook cell is run twice. Whatever was computed
    from the replaced declaration can then not be built.
    """

    def __init__(self) -> None:
        self._history: dict[Declaration, int] = {}
        self._current: dict[str, Declaration] = {}
        self._declaration_of: dict[Tensor, Declaration] = {}
        self._name_of: dict[Tensor, str] = {}
        self._tensors: dict[str, Tensor] = {}
        self._counts: dict[bool, int] = {False: 0, True: 0}
        self._aliases: dict[str, Tensor] = {}
        self._further: dict[Tensor, tuple[Requirement, ...]] = {}
        self._weight_values: dict[Tensor, Array] = {}
        """Not in the sources, which a model shares, so that the model need not keep them."""
        self._updates: dict[Source, Tensor] = {}
        self._symbols: set[Symbol] = set()
        self._definers: dict[Symbol, Declaration] = {}
        """For each size from data, the operator that finds it."""
        self._made_once: dict[Hashable, Any] = {}
        self._is_guarded = False
        self._naming = _Naming()

    @property
    def scope(self) -> ScopePath:
        """The scope that new declarations belong to."""
        return self._naming.scope

    def qualified(self, name: str) -> str:
        """Return the full name of what is declared as `name` in the current scope."""
        return self._naming.prefix + name

    def add(self, declaration: Declaration, weight_value: Array | None = None) -> None:
        if isinstance(declaration.subject, Source):
            self._expect_no_size_from_data(declaration.symbols, repr(declaration.subject.name))
        self._symbols.update(declaration.symbols, declaration.defined_sizes)
        self._definers |= dict.fromkeys(declaration.defined_sizes, declaration)
        earlier = self._current.get(declaration.subject.name)
        if earlier and isinstance(earlier.subject, Source):  # No build can use it again.
            self._weight_values.pop(earlier.subject.buffer, None)
        if isinstance(declaration.subject, Source) and weight_value is not None:
            self._weight_values[declaration.subject.buffer] = weight_value
        self._history[declaration] = len(self._history)
        self._counts[isinstance(declaration.subject, Operator)] += 1
        self._current[declaration.subject.name] = declaration
        for name, tensor in declaration.results.items():
            self._declaration_of[tensor] = declaration
            self._name_of[tensor] = name
            self._tensors[name] = tensor

    def fresh_name(self, kind: str, taken: Container[str] = ()) -> str:
        """Return an unused name like `convolution_3`. Operators and sources are numbered apart."""
        number = self._counts[kind != "constant"]
        stem, reserved = self._naming.stem, self._naming.reserved
        base = f"{stem}/{kind}" if stem else self.qualified(kind)
        name = base if stem else f"{base}_{number}"
        while name in self._current or name in taken or name in reserved:
            number += 1
            name = f"{base}_{number}"
        return name

    def new_size(self, name: str | None, taken: Container[Symbol]) -> Symbol:
        """Return an unused symbol for a size from data: the one of this name, or else like `u3`."""
        names = (f"u{x}" for x in itertools.count(len(self._definers))) if name is None else [name]
        for symbol in map(Symbol, names):
            if symbol.name.isidentifier() and symbol not in self._symbols and symbol not in taken:
                return symbol
        raise ArgumentError(f"{name!r} cannot name a new size")

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` gave when this key was first used, so that it declares nothing twice.

        Two sizes from data are known to be equal only if they are one symbol.
        """
        if key not in self._made_once:
            self._made_once[key] = make()
        result: T = self._made_once[key]
        return result

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Declare an arm or a loop's body, and afterwards forget what `once` made in it.

        What two of them shared would be computed outside both, where neither guards it.
        """
        before = dict(self._made_once), self._is_guarded
        self._is_guarded = True
        try:
            yield
        finally:
            self._made_once, self._is_guarded = before

    def definer_of(self, symbol: Symbol) -> Declaration | None:
        """Return the operator that finds a size from data, or None for any other symbol."""
        return self._definers.get(symbol)

    def scoped(self, inner: ScopePath, is_prefix: bool) -> AbstractContextManager[None]:
        """Within the block, declare in a scope inside the current one, which may prefix names."""
        scope = self.scope + inner
        if len(scope) > SCOPE_DEPTH:
            raise ArgumentError(f"scopes are nested more than {SCOPE_DEPTH} deep")
        prefix = self.qualified(name_prefix(inner) if is_prefix else "")
        return self._using(replace(self._naming, scope=scope, prefix=prefix))

    def naming(
        self, stem: str, reserved: Container[str], inner: ScopePath = ()
    ) -> AbstractContextManager[None]:
        """Within the block, make fresh names like `stem/convolution`, and avoid `reserved`.

        Declarations go in the scope `inner`, but names come from a file and so get no prefix.
        """
        return self._using(_Naming((self.scope + inner)[:SCOPE_DEPTH], "", stem, reserved))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """If the block fails, whatever it declared is forgotten."""
        before = {field: copy(value) for field, value in vars(self).items()}
        try:
            yield
        except BaseException:
            vars(self).update(before)
            raise

    def alias(self, name: str, tensor: Tensor) -> None:
        """Let `find` know a tensor by one more name, unless something is declared as that."""
        self._aliases[name] = tensor

    def require(self, tensor: Tensor, requirement: Requirement) -> None:
        """Add a condition on sizes, which any model that needs `tensor` checks when it runs."""
        # One on a size from data that is found later belongs to the operator that finds that.
        owners = [self._declaration_of[tensor], *self._finding(symbols_in(requirement.conditions))]
        if (latest := self.in_order(owners)[-1]) is not owners[0]:
            tensor = next(iter(latest.results.values()))
        self._further[tensor] = (*self._further.get(tensor, ()), requirement)

    def update(self, name: str, tensor: Tensor) -> None:
        """Make `tensor` the next value of the state that has this full name."""
        if not (source := self.find_state(name)):
            names = [source.name for source in self.sources("state")]
            known = f"the states are {names}" if names else "declare it with builder.state"
            raise ArgumentError(f"there is no state {name!r} to update; {known}")
        if self._is_guarded:
            raise ArgumentError(
                f"the state {name!r} is updated once in every run, so not inside a branch or a "
                "loop; return its next value from the function, and update it afterwards"
            )
        State(source, tensor).requirement()
        self._expect_no_size_from_data(symbols_in(tensor.shape), f"the state {name!r}")
        self._updates[source] = tensor

    def find_state(self, name: str) -> Source | None:
        subject = self._current[name].subject if name in self._current else None
        return subject if isinstance(subject, Source) and subject.role == "state" else None

    def states(self) -> list[State]:
        return [State(x, self._updates.get(x, x.buffer)) for x in self.sources("state")]

    def freeze(self, tensor: Tensor) -> None:
        """Make a weight a constant, because its value has decided a shape or an attribute."""
        old = self._declaration_of[tensor]
        assert isinstance(old.subject, Source)
        value = self.value_of(old.subject)
        frozen = replace(old.subject, role="constant", array=value, is_frozen=True)
        new = replace(old, subject=frozen)
        self._history[new] = self._history.pop(old)
        self._declaration_of[tensor] = self._current[new.subject.name] = new

    def find(self, name: str) -> Tensor | None:
        """Return the tensor of this name or alias, unless its declaration has been replaced."""
        known = (self._tensors.get(name), self._aliases.get(name))
        return next((x for x in known if x and self._is_current(self._declaration_of[x])), None)

    def declaration_of(self, tensor: Tensor) -> Declaration:
        return self._declaration_of[tensor]

    def name_of(self, tensor: Tensor) -> str:
        return self._name_of[tensor]

    def source_of(self, tensor: Tensor) -> Source | None:
        """Return the input, weight or constant that `tensor` is, or None if it is computed."""
        subject = self._declaration_of[tensor].subject
        return subject if isinstance(subject, Source) else None

    def value_of(self, source: Source) -> Array | None:
        """Return the array that a weight or a constant was declared with, if there was one."""
        return self._weight_values.get(source.buffer, source.array)

    def find_weight(self, name: str, desc: TensorDesc, array: Array | None) -> Tensor | None:
        """Return the weight of this name if it has this description and these bits, or no value."""
        tensor = self.find(name)
        source = self.source_of(tensor) if tensor else None
        if not source or (source.name, source.role) != (name, "weight"):
            return None
        own = source.desc
        if (own.data_type, own.sizes, own.strides) != (desc.data_type, desc.sizes, None):
            return None
        if (value := self.value_of(source)) is None or array is None:
            return tensor if value is array else None
        bits = f"u{array.itemsize}"  # NaN then equals itself, and -0.0 differs from 0.0.
        return tensor if np.array_equal(value.view(bits), array.view(bits)) else None

    def view_of(self, tensor: Tensor) -> tuple[Tensor, TensorDesc]:
        """Return the buffer that holds `tensor`, and the tensor's sizes and strides in it."""
        declaration = self._declaration_of.get(tensor)
        if declaration and tensor in declaration.views:
            return declaration.views[tensor]
        return tensor, TensorDesc(tensor.dtype, tensor.shape)

    def sources(self, role: Role) -> Iterator[Source]:
        subjects = (declaration.subject for declaration in self._current.values())
        return (x for x in subjects if isinstance(x, Source) and x.role == role)

    def operators(self) -> Iterator[Operator]:
        subjects = (x.subject for x in self._history if self._is_current(x))
        return (subject for subject in subjects if isinstance(subject, Operator))

    def in_order(self, declarations: Iterable[Declaration]) -> list[Declaration]:
        """Sort declarations into the order in which they were made, which is a topological one."""
        return sorted(declarations, key=self._history.__getitem__)

    def extract(self, outputs: Mapping[str, Tensor], *, updates: bool = True) -> Network:
        """Return the network that computes these named outputs, without unused operators.

        It also updates every state. Without `updates` it only reads those that the outputs need.
        """
        states = tuple(self.states() if updates else ())
        needed = self.in_order(self._ancestors(with_updates(outputs, states)))
        used = {x.subject for x in needed if isinstance(x.subject, Source)}
        states = states or tuple(State(x, x.buffer) for x in self.sources("state") if x in used)
        kept = tuple(state.source for state in states)
        inputs, weights = tuple(self.sources("input")), tuple(self.sources("weight"))
        graph = Graph(
            inputs=tuple(x.buffer for x in (*(x for x in inputs if x in used), *kept)),
            weights=tuple(source.buffer for source in weights if source in used),
            primitives=tuple(primitive for x in needed for primitive in x.primitives),
            outputs=(*outputs.values(), *(state.update for state in states)),
            constants={
                x.buffer: x.array for x in used if x.role == "constant" and x.array is not None
            },
        )
        frozen = (source for source in self.sources("constant") if source.is_frozen)
        named = [self._current[source.name] for source in (*inputs, *kept, *weights, *frozen)]
        needed.sort(key=lambda x: isinstance(x.subject, Operator))
        declarations = tuple(dict.fromkeys(named + needed))
        results = (tensor for x in needed for tensor in x.results.values())
        further = tuple((tensor, x) for tensor in results for x in self._further.get(tensor, ()))
        operators = tuple(self.operators())
        return Network(
            graph, inputs, weights, dict(outputs), declarations, further, operators, states
        )

    @contextmanager
    def _using(self, naming: _Naming) -> Iterator[None]:
        before, self._naming = self._naming, naming
        try:
            yield
        finally:
            self._naming = before

    def _finding(self, symbols: Iterable[Symbol]) -> list[Declaration]:
        return [self._definers[x] for x in symbols if x in self._definers]

    def _expect_no_size_from_data(self, symbols: Iterable[Symbol], what: str) -> None:
        for definer in self.in_order(self._finding(symbols)):
            raise ShapeError(
                f"the sizes of {what} must be known when a run starts, but one is found by "
                f"{definer.subject}"
            )

    def _needed_by(self, declaration: Declaration) -> list[Declaration]:
        """Return what gives a declaration its operands, and its sizes from data."""
        needed = [self._declaration_of[x] for x in declaration.operands]
        if self._definers:
            further = (x for y in declaration.results.values() for x in self._further.get(y, ()))
            checked = symbols_in(x for each in further for x in each.conditions)
            needed += self._finding(declaration.symbols | checked)
        return needed

    def _is_current(self, declaration: Declaration) -> bool:
        return self._current[declaration.subject.name] is declaration

    def _ancestors(self, outputs: Mapping[str, Tensor]) -> set[Declaration]:
        found: set[Declaration] = set()
        for output, tensor in outputs.items():
            pending = [self._declaration_of[tensor]]
            while pending:
                declaration = pending.pop()
                if not self._is_current(declaration):
                    name = declaration.subject.name
                    raise ArgumentError(
                        f"the output {output!r} depends on an earlier {name!r}, which has since "
                        "been declared again. Declare what follows it again too, or give the two "
                        "different names."
                    )
                if declaration not in found:
                    found.add(declaration)
                    pending += self._needed_by(declaration)
        return found


def with_updates(outputs: Mapping[str, Tensor], states: Iterable[State]) -> dict[str, Tensor]:
    """Return the outputs and then the states' updates, each of those under an unused name."""
    results = dict(outputs)
    for state in (x for x in states if x.is_updated):
        name = update_name(state.name)
        while name in results:
            name += "_"
        results[name] = state.update
    return results


def declare_source(
    name: str, role: Role, desc: TensorDesc, array: Array | None, scope: ScopePath
) -> Declaration:
    """Declare a source. A strided one is a view of a flat buffer."""
    shape, strides, dtype = tuple(desc.sizes), desc.strides, as_dtype(desc.data_type)
    expect_shape_in_limits(shape)
    buffer = tensor = Tensor(name, shape, dtype)
    if role == "state" and array is not None:
        expect_initial_fits(tensor, array)
    primitives: tuple[Map, ...] = ()
    if strides is not None and tuple(strides) != packed_strides(shape):
        buffer = Tensor(name, (storage_size(shape, strides),), dtype)
        expect_shape_in_limits(buffer.shape)
        indices = position(axes_over(shape))
        offset = total(i * as_extent(stride) for i, stride in zip(indices, strides, strict=True))
        primitives = (Map("", (tensor,), (Load(buffer, (offset,)),)),)
    source = Source(name, role, desc, buffer, array, scope)
    return Declaration(source, {name: tensor}, {}, primitives, views={tensor: (buffer, desc)})
