"""Declares a network again on another builder, with some of its tensors replaced."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from graphdsl.builder import GraphBuilder, expression_of, graph_of
from graphdsl.graph.attributes import from_json
from graphdsl.graph.operator_graph import Network
from graphdsl.graph.records import Declaration, Operand, Operator, Source
from graphdsl.ir.control import Branch, Entry, Repeat
from graphdsl.ir.tensor import FLOAT32, Array, Tensor, is_float
from graphdsl.ops.core.expression import Expression, tensor_of
from graphdsl.ops.core.operator import declared_in
from graphdsl.ops.core.recording import Invocation, each_operand, record
from graphdsl.ops.library import OPERATORS
from graphdsl.runtime.device import Device
from graphdsl.runtime.manifest import Saved


class NetworkCopy:
    """Takes the network's declarations in order, and then `finish`.

    A tensor's stand-in may be float32 where it was another float. Readers convert it as they need.
    """

    def __init__(self, network: Network, builder: GraphBuilder) -> None:
        self.builder, self._network, self._graph = builder, network, graph_of(builder)
        self._names = {name for x in network.declarations for name in x.results}
        self._new: dict[Tensor, Tensor] = {}

    def __getitem__(self, old: Tensor) -> Expression:
        return expression_of(self.builder, self._new.get(old, old))

    def __setitem__(self, old: Tensor, new: Expression) -> None:
        self._new[old] = tensor_of(new)

    @contextmanager
    def beside(self, declaration: Declaration, reader: Declaration | None = None) -> Iterator[None]:
        """Within the block, new operators take a declaration's name, scope and location.

        A source has no location, so they then take that of its `reader`.
        """
        cause = (reader or declaration).subject
        assert isinstance(cause, Operator)
        name, scope = declaration.subject.name, declaration.subject.scope
        with self._graph.naming(name, self._names, scope), declared_in(cause.location):
            yield

    def unused(self, name: str) -> str:
        """Return a name like this one that the network does not have."""
        return self.unused(f"{name}_") if name in self._names else name

    def add_source(self, declaration: Declaration, value: Array | None) -> None:
        self._graph.add(declaration, value)

    def add_operator(
        self, declaration: Declaration, given: Mapping[Tensor, Expression], in_float32: bool
    ) -> None:
        """Declare an operator again. `given` has others to put in place of some of its operands."""
        operator = declaration.subject
        assert isinstance(operator, Operator)
        control = next(iter(declaration.controls), None)

        def operand(old: Operand) -> Operand:
            value, dtype = old.value, FLOAT32 if in_float32 and is_float(old.dtype) else old.dtype
            if isinstance(value, Tensor):
                value = tensor_of(given[value] if value in given else self[value])
                if operator.kind == "cast":  # It need not round to the old type first.
                    dtype = value.dtype
                if value.dtype != dtype and isinstance(control, Branch | Entry | Repeat):
                    with self.beside(declaration):  # It must be converted in its arm or its body.
                        value = tensor_of(expression_of(self.builder, value).astype(dtype))
            return Operand(value, dtype)

        arguments = each_operand(declaration.arguments, operand)
        attributes = {key: from_json(value) for key, value in operator.attributes.items()}
        if "builder" in inspect.signature(OPERATORS[operator.kind]).parameters:
            attributes["builder"] = None
        call = Invocation(
            *(operator.kind, operator.name, operator.location, arguments, attributes),
            *(operator.scope, declaration.source_line, operator.sizes),
        )
        results = record(self._graph, call)[1].results
        self._new.update(zip(declaration.results.values(), results.values(), strict=True))

    def finish(self) -> None:
        """Carry over the conditions on sizes, the updates of states and the outputs."""
        for tensor, requirement in self._network.further_requirements:
            self._graph.require(tensor_of(self[tensor]), requirement)
        for state in (x for x in self._network.states if x.is_updated):
            self.builder.update(state.name, self._in_own_type(state.update))
        for name, tensor in self._network.outputs.items():
            self.builder.output(name, self._in_own_type(tensor))

    def _in_own_type(self, old: Tensor) -> Expression:
        return self[old] if self[old].dtype == old.dtype else self[old].astype(old.dtype)


def builder_from(saved: Saved, device: Device | str | None) -> GraphBuilder:
    """Return a builder with a saved model's network and weights."""
    copy = NetworkCopy(saved.network, GraphBuilder(device))
    for declaration in saved.network.declarations:
        if isinstance(declaration.subject, Source):
            copy.add_source(declaration, saved.weights.get(declaration.subject))
        else:
            copy.add_operator(declaration, {}, in_float32=False)
    copy.finish()
    return copy.builder
