"""ONNX's standard back-end interface: `prepare(model, device).run(inputs)`.

ONNX lets an input decide an axis or a rank, and a compiled model does not. Such inputs are fixed
when their values are first seen, and other values compile another model.
"""

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

import graphdsl.limits as limits
from graphdsl.errors import ArgumentError, ArgumentTypeError, GraphDSLError, ShapeError
from graphdsl.graph.arguments import as_array
from graphdsl.onnx.importer import from_onnx
from graphdsl.onnx.importer.folding import NotKnownError
from graphdsl.onnx.importer.model import run_time_inputs
from graphdsl.onnx.importer.reading import NIBBLES, as_bytes, is_nibbles
from graphdsl.onnx.importer.refusals import RefusedModelError
from graphdsl.runtime.device import Device, as_device
from graphdsl.runtime.model import Model

_REMEMBERED_MODELS = 16

Shapes = tuple[tuple[str, tuple[int, ...]], ...]
Values = tuple[tuple[str, str, tuple[int, ...], bytes], ...]


class PreparedModel(BackendRep):
    """An ONNX model that is compiled once for each value of the inputs that a build must know."""

    def __init__(self, model: onnx.ModelProto, device: Device, precision: str) -> None:
        self._proto, self._device, self._precision = model, device, precision
        inputs = run_time_inputs(model.graph)
        self._names = [info.name for info in inputs]
        self._outputs = [info.name for info in model.graph.output]
        codes = {info.name: info.type.tensor_type.elem_type for info in model.graph.output}
        self._nibbles = {name: code for name, code in codes.items() if code in NIBBLES}
        self._fixed_values: set[str] = set()
        self._fixed_shapes = {
            info.name
            for info in inputs
            if info.type.HasField("tensor_type") and not info.type.tensor_type.HasField("shape")
        }
        self._compile = functools.lru_cache(_REMEMBERED_MODELS)(self._build)
        if not self._fixed_shapes:
            self._attempt({})

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name, for a list or a dict of inputs."""
        given = self._by_name(inputs)
        while (model := self._attempt(given)) is None:
            pass
        try:
            results = model.run({x: y for x, y in given.items() if x not in self._fixed_values})
        except ShapeError as error:
            results = self._run_specialised(given, error)
        for name, code in self._nibbles.items():
            array = as_array(results[name], f"the output {name!r}")
            results[name] = array.astype(onnx.helper.tensor_dtype_to_np_dtype(code))
        outputs = namedtupledict("Outputs", self._outputs)
        return outputs(*(results[name] for name in self._outputs))

    def _by_name(self, inputs: Any) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) != len(self._names):
                raise ArgumentTypeError(f"the model takes {self._names}, but got {len(listed)}")
            inputs = dict(zip(self._names, listed, strict=True))
        if missing := [name for name in self._names if name not in inputs]:
            raise ArgumentError(f"there is no data for the inputs {missing}")
        return {name: as_bytes(x) if is_nibbles(x) else x for name, x in inputs.items()}

    def _attempt(self, given: Mapping[str, Any]) -> Model | None:
        """Compile for these inputs, or note more inputs to fix and return None, for a retry."""
        try:
            return self._compile_for(given, self._fixed_shapes, self._fixed_values)
        except RefusedModelError as error:
            causes = [x.error for x in error.refusals if isinstance(x.error, NotKnownError)]
            if len(causes) < len(error.refusals):
                raise
            before = len(self._fixed_values) + len(self._fixed_shapes)
            for cause in causes:
                self._fixed_values |= cause.inputs
                self._fixed_shapes |= set() if cause.inputs else set(self._names)
            if len(self._fixed_values) + len(self._fixed_shapes) == before:
                raise
            return None

    def _run_specialised(self, given: Mapping[str, Any], error: ShapeError) -> dict[str, Any]:
        """Run a model made for these shapes and short lists of integers, or else raise `error`.

        That serves a run in which a symbolic size of 1 has to broadcast, or to change a rank.
        """
        arrays = {name: as_array(given[name], f"the input {name!r}") for name in self._names}
        short = {x for x, y in arrays.items() if y.dtype.kind == "i" and y.size <= limits.RANK}
        fixed = self._fixed_values | short
        infos = run_time_inputs(self._proto.graph)
        if all(_fits(info, arrays[info.name].shape) for info in infos):
            with contextlib.suppress(GraphDSLError):
                model = self._compile_for(given, self._names, fixed)
                return model.run({x: y for x, y in given.items() if x not in fixed})
        raise error

    def _compile_for(
        self, given: Mapping[str, Any], shapes: Iterable[str], values: Iterable[str]
    ) -> Model:
        arrays = {x: as_array(given[x], f"the input {x!r}") for x in sorted(values)}
        return self._compile(
            tuple((name, np.shape(given[name])) for name in sorted(shapes)),
            tuple((name, x.dtype, x.shape, x.tobytes()) for name, x in arrays.items()),
        )

    def _build(self, shapes: Shapes, values: Values) -> Model:
        arrays = {name: np.frombuffer(data, t).reshape(shape) for name, t, shape, data in values}
        builder = from_onnx(self._proto, self._device, shapes=dict(shapes), values=arrays)
        return builder.build(precision=self._precision)


def _fits(info: onnx.ValueInfoProto, shape: Sequence[int]) -> bool:
    """Whether a shape has the rank and the known sizes that the file declares for an input."""
    declared = info.type.tensor_type.shape.dim
    pairs = zip(declared, shape, strict=False)
    return not info.type.tensor_type.HasField("shape") or (
        len(declared) == len(shape) and all(x.dim_value <= 0 or x.dim_value == y for x, y in pairs)
    )


class GraphDSLBackend(Backend):
    """A device is ONNX's "CPU", "CUDA" or "CUDA:1", any other name for one, or a `Device`."""

    @classmethod
    def prepare(
        cls, model: Any, device: Any = "CPU", precision: str = "float32", **options: Any
    ) -> PreparedModel:
        if not isinstance(model, onnx.ModelProto):
            raise ArgumentTypeError(f"expected a ModelProto, not {type(model).__name__}")
        return PreparedModel(model, as_device(device), precision)

    @classmethod
    def run_model(
        cls, model: Any, inputs: Any, device: Any = "CPU", **options: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **options).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: Any = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """The outputs of one node, by the rules of `opset_version` or else the newest."""
        helper, names = onnx.helper, [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise ArgumentTypeError(f"the node takes {names}, but got {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        arrays = {
            name: x if is_nibbles(x) else as_array(x, f"the input {name!r}")
            for name, x in inputs.items()
        }
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        version = options.pop("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], node.op_type, declared, outputs),
            opset_imports=[helper.make_opsetid("", version)],
        )
        return cls.run_model(model, arrays, device, **options)

    @classmethod
    def supports_device(cls, device: Any) -> bool:
        try:
            as_device(device)
        except GraphDSLError:
            return False
        return True

    @classmethod
    def is_compatible(cls, model: Any, device: Any = "CPU", **options: Any) -> bool:
        try:
            cls.prepare(model, device, **options)
        except GraphDSLError:
            return False
        return True


prepare = GraphDSLBackend.prepare
run_model = GraphDSLBackend.run_model
run_node = GraphDSLBackend.run_node
supports_device = GraphDSLBackend.supports_device
is_compatible = GraphDSLBackend.is_compatible
