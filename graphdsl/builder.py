"""GraphBuilder, on which a user declares a graph and then compiles it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn, cast, get_args
from weakref import WeakValueDictionary

import graphdsl.numpy_api as numpy_api
from graphdsl.display.markup import counted
from graphdsl.display.pages import builder_page, expression_page, shown_declarations
from graphdsl.display.summary import Summary, summarize
from graphdsl.errors import ArgumentError, ArgumentTypeError, ShapeError
from graphdsl.graph.arguments import (
    as_array,
    as_bool,
    as_dtype,
    as_integer,
    as_list,
    as_member,
    as_name,
    as_scope,
)
from graphdsl.graph.descriptions import TensorDesc
from graphdsl.graph.enums import ExecutionFlags, TensorFlags
from graphdsl.graph.operator_graph import OperatorGraph, declare_source, with_updates
from graphdsl.graph.records import Operator, Role
from graphdsl.ir.primitives import Precision
from graphdsl.ir.shapes import describe, symbols_in
from graphdsl.ir.tensor import Array, Tensor
from graphdsl.ops.core.expression import Expression, scope_of, tensor_of
from graphdsl.ops.core.lowering import BuilderBase
from graphdsl.ops.core.outputs import expect_not_outputs
from graphdsl.runtime import tuning
from graphdsl.runtime.device import Device, as_device
from graphdsl.runtime.engine import Engine
from graphdsl.runtime.manifest import Saved
from graphdsl.runtime.model import Model, compile_saved
from graphdsl.runtime.profiles import Profile


class GraphBuilder(BuilderBase):
    """Collects a graph. Operators are functions of its expressions, and `build` compiles them.

    Declaring a name again replaces it, as when a notebook cell is run twice.
    """

    def __init__(self, device: Device | str | None = None) -> None:
        self._scope: _Scope = _Scope(as_device(device))
        self._outputs: dict[str, Expression] = {}

    @property
    def device(self) -> Device:
        return self._scope.device

    def scope(self, name: str | int, *, prefix: bool = True) -> AbstractContextManager[None]:
        """Group what a `with` block declares, and put `name` and a dot before each name in it.

        Scopes nest, and `scope("layer1.0")` is `scope(0)` inside `scope("layer1")`. So weights get
        the names that a state dict gives them. Drawings and summaries follow the scopes. With
        `prefix=False` a scope only groups, and adds nothing to names.
        """
        return self._scope.graph.scoped(as_scope(name), as_bool(prefix, "prefix"))

    def input(self, name: str, shape: Sequence[Any], dtype: Any = "float32") -> Expression:
        """A run-time input. Each size is an integer, a symbol like "N" or a formula like "12*N"."""
        return self._scope.declare(self._qualified(name), "input", TensorDesc(dtype, shape))

    def weight(
        self, name: str, array: Any = None, dtype: Any = None, *, shape: Sequence[int] | None = None
    ) -> Expression:
        """A tensor that `model.bind` can replace. Work on it alone is done at binding.

        It starts as a copy of `array`. With `shape` instead it has no value until it is bound, and
        is float32 by default. Declaring a name again with the same values, or the same shape and no
        values, gives the same weight, as tied layers need.
        """
        name = self._qualified(name)
        if (array is None) == (shape is None):
            raise ArgumentTypeError(f"the weight {name!r} needs either an array or shape=")
        if shape is None:
            return self._stored(name, "weight", array, dtype)
        desc = TensorDesc("float32" if dtype is None else dtype, shape)
        if symbols_in(desc.sizes):
            raise ShapeError(f"the weight {name!r} needs known sizes, not {describe(desc.sizes)}")
        return self._weight(name, desc, None)

    def state(
        self, name: str, shape: Sequence[Any], dtype: Any = "float32", *, initial: Any = None
    ) -> Expression:
        """A tensor that a context keeps between runs. `update` says what the next run sees.

        It starts as zeros, or as `initial`, which is repeated along any leading axes that it lacks.
        A symbolic axis starts at length 0, unless the inputs give its size, as they do a batch's.
        """
        name, desc = self._qualified(name), TensorDesc(dtype, shape)
        if initial is not None:
            what = f"the initial value of {name!r}"
            initial = as_array(initial, what, as_dtype(desc.data_type), copy="weight")
        return self._scope.declare(name, "state", desc, initial)

    def update(self, name: str, value: Expression) -> Expression:
        """Make `value` the state's value in the next run, and return it.

        If it is the state with more joined on at the end, the state's elements are not copied.
        """
        graph, tensor = self._scope.graph, tensor_of(value, self._scope)
        names = self._qualified(name), name
        graph.update(next((x for x in names if graph.find_state(x)), names[0]), tensor)
        return value

    def constant(self, array: Any, dtype: Any = None) -> Expression:
        """A copy of `array` that never changes."""
        return self._stored(self._scope.graph.fresh_name("constant"), "constant", array, dtype)

    def output(self, name: str, expression: Expression) -> Expression:
        """Mark a result, and return it."""
        tensor_of(expression, self._scope)
        self._outputs[self._qualified(name)] = expression
        return expression

    @property
    def inputs(self) -> dict[str, Expression]:
        return {x.name: self.tensor(x.name) for x in self._scope.graph.sources("input")}

    @property
    def states(self) -> dict[str, Expression]:
        return {x.name: self.tensor(x.name) for x in self._scope.graph.sources("state")}

    @property
    def weights(self) -> dict[str, Expression]:
        return {x.name: self.tensor(x.name) for x in self._scope.graph.sources("weight")}

    @property
    def outputs(self) -> dict[str, Expression]:
        return dict(self._outputs)

    @property
    def operators(self) -> list[Operator]:
        return list(self._scope.graph.operators())

    def tensor(self, name: str) -> Expression:
        """The source, operator's result or output of this full name, in any scope."""
        if tensor := self._scope.graph.find(as_name(name)):
            return self._scope.expression(tensor)
        if name not in self._outputs:
            raise ArgumentError(f"nothing has been declared as {name!r}")
        return self._outputs[name]

    def build(
        self,
        flags: ExecutionFlags = ExecutionFlags.NONE,
        outputs: Sequence[Expression | str] | None = None,
        *,
        precision: str = "float32",
        profiles: Sequence[Profile] = (),
        tune: bool = False,
    ) -> Model:
        """Compile `outputs`, or else the marked ones, for this builder's device.

        `precision` is "float32", "tf32" or "float16". It permits rounding inside the model, and
        never changes the types of inputs and outputs. Each of `profiles` gets kernels of its own,
        and sizes outside them all are refused. With none, any size works. `tune` times other
        tiles for each convolution and matrix product on this device, and remembers the fastest.
        """
        if isinstance(flags, list | tuple | Expression):
            raise ArgumentTypeError("build takes flags first; to choose results, write outputs=")
        flags, choices = as_member(flags, ExecutionFlags, "flags"), get_args(Precision)
        if not isinstance(precision, str) or precision not in choices:
            raise ArgumentError(f"precision must be one of {choices}, not {precision!r}")
        if ExecutionFlags.ALLOW_HALF_PRECISION_COMPUTATION in flags:
            precision = "float16"
        saved, is_tuned = saved_from(self, outputs), as_bool(tune, "tune")
        engine = Engine(saved.network, self.device, cast(Precision, precision), profiles)
        if is_tuned:
            engine = engine.with_choices(tuning.tune(engine, saved.weights))
        return Model(engine, dict(saved.weights))

    def summary(self, /, depth: int = 2, **sizes: int) -> Summary:
        """Tabulate shapes, parameters and FLOPs by scope, to `depth` levels. Nothing is compiled.

        Symbols stay in the figures unless they are given values, as in `summary(N=8)`.
        """
        outputs = marked_tensors(self)
        declarations = shown_declarations(self._scope.graph, outputs)
        return summarize(declarations, outputs, as_integer(depth, "depth", 1), sizes)

    def __repr__(self) -> str:
        operators = counted(len(self.operators), "operator")
        return f"<GraphBuilder of {operators}: {list(self.inputs)} -> {list(self._outputs)}>"

    def _repr_html_(self) -> str:
        return builder_page(self._scope.graph, marked_tensors(self))

    def _named(self, outputs: Any) -> dict[str, Expression]:
        """Name the outputs given to `build`: as they were marked, or else `output_<position>`."""
        marked = {
            tensor_of(expression): name for name, expression in reversed(self._outputs.items())
        }
        listed = [outputs] if isinstance(outputs, str | Expression) else as_list(outputs, "outputs")
        if any(item is None for item in listed):
            expect_not_outputs(outputs)  # An operator's results will do only if all are present.
        named: dict[str, Expression] = {}
        for place, item in enumerate(listed):
            if isinstance(item, str):
                name = item
                item = self._outputs[name] if name in self._outputs else self.tensor(name)
            else:
                name = marked.get(tensor_of(item), f"output_{place}")
            while name in named:
                name = f"{name}_{place}"
            named[name] = item
        return named

    def _qualified(self, name: Any) -> str:
        return self._scope.graph.qualified(as_name(name))

    def _stored(self, name: str, role: Role, data: Any, dtype: Any) -> Expression:
        array = as_array(
            data, f"the {role} {name!r}", None if dtype is None else as_dtype(dtype), copy="weight"
        )
        desc = TensorDesc(array.dtype, array.shape)
        if role == "weight":
            return self._weight(name, desc, array)
        return self._scope.declare(name, role, desc, array)

    def _weight(self, name: str, desc: TensorDesc, array: Array | None) -> Expression:
        if tensor := self._scope.graph.find_weight(name, desc, array):
            return self._scope.expression(tensor)
        return self._scope.declare(name, "weight", desc, array)


def graph_of(builder: GraphBuilder) -> OperatorGraph:
    """Return the graph that a builder has recorded, for the library's own use."""
    return builder._scope.graph


def marked_tensors(builder: GraphBuilder) -> dict[str, Tensor]:
    """Return the tensors that a builder has marked as outputs or as updates, by name."""
    outputs = {name: tensor_of(x) for name, x in builder._outputs.items()}
    return with_updates(outputs, graph_of(builder).states())


def saved_from(builder: GraphBuilder, outputs: Any = None) -> Saved:
    """Return the network and the weights behind `outputs`, or else behind the marked outputs."""
    chosen = builder._outputs if outputs is None else builder._named(outputs)
    scope = builder._scope
    if not chosen and not any(state.is_updated for state in scope.graph.states()):
        raise ArgumentError("there is nothing to build: mark a result with builder.output")
    return scope.extract({name: tensor_of(x, scope) for name, x in chosen.items()})


def expression_of(builder: GraphBuilder, tensor: Tensor) -> Expression:
    """Return the expression for one of the tensors in a builder's graph."""
    return builder._scope.expression(tensor)


def builder_of(expression: Expression) -> GraphBuilder:
    """Return a builder that adds to the graph of `expression`, and has no outputs marked."""
    scope = scope_of(expression)
    assert isinstance(scope, _Scope)
    builder = GraphBuilder(scope.device)
    builder._scope = scope
    return builder


def input_tensor(scope: GraphBuilder, input_index: int, tensor_desc: TensorDesc) -> Expression:
    """An input called `input_<index>`. With `OWNED_BY_DML` it is a weight that has no value yet."""
    if not isinstance(scope, GraphBuilder) or not isinstance(tensor_desc, TensorDesc):
        raise ArgumentTypeError("input_tensor takes a GraphBuilder, an index and a TensorDesc")
    name = f"input_{as_integer(input_index, 'input_index', 0)}"
    owned = TensorFlags.OWNED_BY_DML in tensor_desc.flags
    if symbols_in(tensor_desc.sizes) and (owned or tensor_desc.strides):
        raise ShapeError(f"{tensor_desc} needs known sizes: only a packed input can be symbolic")
    return scope._scope.declare(name, "weight" if owned else "input", tensor_desc)


class _Scope:
    """A builder's graph and device. Expressions hold this, as they cannot import `GraphBuilder`."""

    numpy = numpy_api

    def __init__(self, device: Device) -> None:
        self.device, self.graph = device, OperatorGraph()
        # There is no cycle of references, so a dropped builder frees its weights at once.
        self._expressions: WeakValueDictionary[Tensor, Expression] = WeakValueDictionary()

    def expression(self, tensor: Tensor) -> Expression:
        """Return the tensor's only expression, so that `is` and dicts work on expressions."""
        return self._expressions.setdefault(tensor, Expression(self, tensor))

    def declare(
        self, name: str, role: Role, desc: TensorDesc, array: Array | None = None
    ) -> Expression:
        own = None if role == "weight" else array
        declaration = declare_source(name, role, desc, own, self.graph.scope)
        self.graph.add(declaration, array if role == "weight" else None)
        return self.expression(declaration.results[name])

    def extract(self, outputs: Mapping[str, Tensor], *, updates: bool = True) -> Saved:
        network = self.graph.extract(outputs, updates=updates)
        weights = {
            x: value for x in network.weights if (value := self.graph.value_of(x)) is not None
        }
        return Saved(network, weights, "float32", (), {})

    def __reduce__(self) -> NoReturn:
        """Refuse to be copied: index variables are compared by identity, which a copy loses."""
        raise ArgumentTypeError(
            "a builder and its expressions cannot be pickled or copied; build a model, which can"
        )

    def to_html(self, tensor: Tensor) -> str:
        return expression_page(self.graph, tensor)

    def evaluate(self, tensor: Tensor, inputs: Any) -> Any:
        name = self.graph.name_of(tensor)
        with compile_saved(self.extract({name: tensor}, updates=False), self.device) as model:
            runner = model.create_context() if model.states else model
            return (
                runner.run(inputs)[name] if isinstance(inputs, Mapping | None) else runner(inputs)
            )
