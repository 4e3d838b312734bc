"""From a builder's operator records to a PyTorch module, as a careful user would write it.

It knows the operators of the benchmarked networks, and refuses any other operator or argument.
"""

import inspect
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

import graphdsl as dml
from graphdsl.builder import graph_of
from graphdsl.errors import UnsupportedError
from graphdsl.graph.attributes import from_json
from graphdsl.graph.records import Operator

Value = Any
"""A tensor if it depends on weights alone, and otherwise the tracer's proxy for one."""
Pair = Sequence[int]


def translate(builder: dml.GraphBuilder, device: str, dtype: Any, *, tidy: bool = True) -> Any:
    """A module from the builder's one input to its one output, with channels-last weights.

    `tidy` folds batch normalisation into the convolution before it, and applies ReLU in place.
    """
    if len(builder.inputs) != 1 or len(builder.outputs) != 1:
        raise UnsupportedError("only a network with one input and one output can be translated")
    graph = torch.fx.Tracer().trace(root := _Root(_Translation(builder, device, dtype, tidy).run))
    module = torch.fx.GraphModule(root, graph)
    if tidy:
        _apply_relu_in_place(module)
    return module.eval()


def place(tensor: Any, device: str, dtype: Any) -> Any:
    layout = torch.channels_last if tensor.ndim == 4 else torch.preserve_format
    return tensor.to(device=device, dtype=dtype, memory_format=layout)


class _Root(torch.nn.Module):  # type: ignore[misc]
    """The tracer leaves the weights here, and they become the traced module's buffers."""

    def __init__(self, run: Callable[[Value], Value]) -> None:
        super().__init__()
        self._run = run

    def forward(self, input: Value) -> Value:
        return self._run(input)


class _Translation:
    def __init__(self, builder: dml.GraphBuilder, device: str, dtype: Any, tidy: bool) -> None:
        self._builder, self._device, self._dtype = builder, device, dtype
        graph = graph_of(builder)
        stored = {
            x.name: graph.value_of(x)
            for x in (*graph.sources("weight"), *graph.sources("constant"))
        }
        self._values = {name: torch.tensor(x, dtype=torch.float32) for name, x in stored.items()}
        self._operators = builder.operators
        self._folds = self._find_folds() if tidy else {}

    def run(self, input: Value) -> Value:
        self._values[next(iter(self._builder.inputs))] = input
        for record in self._operators:
            self._values[record.outputs[0]] = self._apply(record)
        (result,) = self._builder.outputs.values()
        return next(x for name, x in self._values.items() if self._builder.tensor(name) is result)

    def _find_folds(self) -> dict[str, Operator]:
        """The batch normalisations that alone read a convolution, by that one's result."""
        readers = Counter(name for x in self._operators for name in _operand_names(x))
        (result,) = self._builder.outputs.values()
        return {
            name: record
            for convolution in self._operators
            if convolution.kind == "convolution" and "direction" not in convolution.attributes
            if readers[name := convolution.outputs[0]] == 1
            if self._builder.tensor(name) is not result
            for record in self._operators
            if record.kind == "batch_normalization" and record.inputs["input"] == name
            if all(x in self._values for x in _operand_names(record) if x != name)
        }

    def _apply(self, record: Operator) -> Value:
        function, arguments = _function_for(record), self._arguments(record)
        if record in self._folds.values():
            return arguments["input"]
        if normalization := self._folds.get(record.outputs[0]):
            arguments |= _folded(arguments, **self._arguments(normalization))
        if record.kind == "average_pooling" and self._is_global(record, arguments):
            # Libraries' networks ask for it this way, which has a much better kernel.
            return arguments["input"].mean((2, 3), keepdim=True)
        if any(isinstance(x, torch.fx.Proxy | list) for x in map(arguments.get, record.inputs)):
            arguments = {key: self._placed(x) for key, x in arguments.items()}
        return function(**arguments)

    def _is_global(self, pooling: Operator, arguments: dict[str, Any]) -> bool:
        sides = self._builder.tensor(str(pooling.inputs["input"])).shape[2:]
        padding = [*arguments.get("start_padding", ()), *arguments.get("end_padding", ())]
        return list(sides) == arguments["window_sizes"] and not any(padding)

    def _arguments(self, record: Operator) -> dict[str, Any]:
        arguments = {key: from_json(value) for key, value in _attributes(record).items()}
        for key, names in record.inputs.items():
            find = self._values.get
            arguments[key] = [find(x) for x in names] if isinstance(names, list) else find(names)
        return arguments

    def _placed(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._placed(x) for x in value]
        if not isinstance(value, torch.Tensor):
            return value
        return place(value, self._device, self._dtype) if value.ndim else value.item()


def _operand_names(record: Operator) -> list[str]:
    return [name for x in record.inputs.values() for name in (x if isinstance(x, list) else [x])]


def _attributes(record: Operator) -> dict[str, Any]:
    """A record's attributes, without those that only spell out a default."""
    defaults = {"dilations": [1, 1], "ceil_mode": False, "output_indices": False}
    return {key: x for key, x in record.attributes.items() if x not in (None, defaults.get(key))}


def _function_for(record: Operator) -> Callable[..., Value]:
    if record.kind not in _FUNCTIONS:
        raise UnsupportedError(f"{record} has no translation to PyTorch")
    function = _FUNCTIONS[record.kind]
    known = inspect.signature(function).parameters
    if unknown := {*record.inputs, *_attributes(record)} - {*known}:
        raise UnsupportedError(f"{record} has no translation to PyTorch with {sorted(unknown)}")
    return function


def _folded(
    convolution: dict[str, Any],
    mean: Value,
    variance: Value,
    scale: Value,
    bias: Value,
    epsilon: float = 1e-5,
    **_: Any,
) -> dict[str, Value]:
    gain = scale / torch.sqrt(variance + epsilon)
    return {
        "filter": convolution["filter"] * gain.reshape(-1, 1, 1, 1),
        "bias": (convolution.get("bias", 0) - mean) * gain + bias,
    }


def _apply_relu_in_place(module: Any) -> None:
    fresh = (torch.conv2d, torch.conv_transpose2d, functional.instance_norm, operator.add)
    for node in module.graph.nodes:
        if node.target is torch.relu and node.args[0].target in fresh:
            node.target = torch.relu_ if len(node.args[0].users) == 1 else torch.relu
    module.recompile()


def _expect(condition: bool, what: str) -> None:
    if not condition:
        raise UnsupportedError(f"there is no translation to PyTorch of {what}")


def _symmetric(start: Pair, end: Pair) -> Pair:
    _expect(list(start) == list(end), "padding that differs between the two ends of an axis")
    return start


def _convolution(
    input: Value,
    filter: Value,
    bias: Value = None,
    direction: dml.ConvolutionDirection = dml.ConvolutionDirection.FORWARD,
    strides: Pair = (1, 1),
    start_padding: Pair = (0, 0),
    end_padding: Pair = (0, 0),
    output_padding: Pair = (0, 0),
    group_count: int = 1,
) -> Value:
    padding = _symmetric(start_padding, end_padding)
    if direction is dml.ConvolutionDirection.FORWARD:
        _expect(not any(output_padding), "output padding on a forward convolution")
        return torch.conv2d(input, filter, bias, strides, padding, (1, 1), group_count)
    return torch.conv_transpose2d(
        input, filter, bias, strides, padding, output_padding, group_count
    )


def _max_pooling(
    input: Value,
    window_sizes: Pair,
    strides: Pair = (1, 1),
    start_padding: Pair = (0, 0),
    end_padding: Pair = (0, 0),
) -> Value:
    return torch.max_pool2d(input, window_sizes, strides, _symmetric(start_padding, end_padding))


def _average_pooling(
    input: Value,
    strides: Pair,
    window_sizes: Pair,
    start_padding: Pair = (0, 0),
    end_padding: Pair = (0, 0),
    include_padding: bool = False,
) -> Value:
    padding = _symmetric(start_padding, end_padding)
    return functional.avg_pool2d(input, window_sizes, strides, padding, False, include_padding)


def _batch_normalization(
    input: Value,
    mean: Value,
    variance: Value,
    scale: Value,
    bias: Value,
    spatial: bool = True,
    epsilon: float = 1e-5,
) -> Value:
    return functional.batch_norm(input, mean, variance, scale, bias, eps=epsilon)


def _instance_normalization(
    input: Value, scale: Value = None, bias: Value = None, epsilon: float = 1e-5
) -> Value:
    return functional.instance_norm(input, weight=scale, bias=bias, eps=epsilon)


def _padding(
    input: Value,
    padding_mode: dml.PaddingMode,
    padding_value: float,
    start_padding: Sequence[int],
    end_padding: Sequence[int],
) -> Value:
    (*outer_start, top, left), (*outer_end, bottom, right) = start_padding, end_padding
    _expect(padding_mode is dml.PaddingMode.REFLECTION, "any padding but reflection")
    _expect(not any(outer_start + outer_end), "padding beyond the last two axes")
    return functional.pad(input, (left, right, top, bottom), "reflect")


def _depth_to_space(input: Value, block_size: int, order: Any = None) -> Value:
    _expect(order is dml.DepthSpaceOrder.COLUMN_ROW_DEPTH, "depth_to_space in this order")
    return torch.pixel_shuffle(input, block_size)


def _gemm(
    a: Value, b: Value, c: Value = None, trans_b: dml.MatrixTransform = dml.MatrixTransform.NONE
) -> Value:
    if trans_b is dml.MatrixTransform.TRANSPOSE:
        return functional.linear(a, b, c)
    return a @ b if c is None else torch.addmm(c, a, b)


def _transpose(input: Value, axes: Sequence[int] | None = None) -> Value:
    return input.t() if axes is None else input.permute(axes)


def _layer_normalization(input: Value, scale: Value, bias: Value, epsilon: float = 1e-5) -> Value:
    return functional.layer_norm(input, scale.shape, scale, bias, epsilon)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "activation_gelu": lambda input: functional.gelu(input),
    "activation_relu": lambda input: torch.relu(input),
    "activation_soft_max": lambda input, axis=-1: torch.softmax(input, axis),
    "activation_tanh": lambda input: torch.tanh(input),
    "add": lambda a, b: a + b,
    "attention": lambda query, key, value: functional.scaled_dot_product_attention(
        query, key, value
    ),
    "average_pooling": _average_pooling,
    "batch_normalization": _batch_normalization,
    "convolution": _convolution,
    "depth_to_space": _depth_to_space,
    "gemm": _gemm,
    "instance_normalization": _instance_normalization,
    "join": lambda input, axis: torch.cat(input, axis),
    "layer_normalization": _layer_normalization,
    "matmul": lambda a, b: a @ b,
    "max_pooling": _max_pooling,
    "multiply": lambda a, b: a * b,
    "padding": _padding,
    "reshape": lambda input, shape: input.reshape(shape),
    "subscript": lambda input, key: input[tuple(key)],
    "subtract": lambda a, b: a - b,
    "transpose": _transpose,
}
