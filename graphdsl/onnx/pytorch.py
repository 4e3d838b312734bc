"""`from_torch`: PyTorch's ONNX exporter, and then our importer. Nothing else imports PyTorch."""

import contextlib
import importlib
import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphdsl.builder import GraphBuilder, builder_of, graph_of
from graphdsl.errors import ArgumentTypeError, MissingDependencyError, UnsupportedError
from graphdsl.garbage import collecting_rarely
from graphdsl.ir.tensor import is_bfloat16
from graphdsl.limits import reporting_exhaustion
from graphdsl.ops.core.operator import declared_in
from graphdsl.runtime.device import Device


def from_torch(
    module: Any,
    example_inputs: Any,
    device: Device | str | None = None,
    dynamic_shapes: Any = None,
) -> GraphBuilder:
    """A builder that holds a PyTorch module in eval mode, with its weights' names and its scopes.

    `example_inputs` is a tensor, a tuple of `forward`'s arguments, or a dict of its keywords.
    `dynamic_shapes` is as for `torch.onnx.export`: `{"x": {0: "N"}}` makes the batch of `x` the
    symbol N. The results are named `output`, or `output_0` and so on, or by their keys in a dict.
    """
    from graphdsl.onnx.importer.model import import_model

    builder, torch = GraphBuilder(device), _import_pytorch()
    if not isinstance(module, torch.nn.Module):
        raise ArgumentTypeError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    state = {x: y for x, y in module.state_dict(keep_vars=True).items() if torch.is_tensor(y)}
    program = _export(torch, module, example_inputs, dynamic_shapes)
    if changed := list(program.exported_program.graph_signature.buffers_to_mutate.values()):
        message = f"forward changes the buffers {changed}, but a model keeps no state"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    first_names = {id(tensor): name for name, tensor in reversed(state.items())}
    _name_weights(program.model.graph, {x: first_names[id(y)] for x, y in state.items()})

    with (
        tempfile.TemporaryDirectory() as folder,
        reporting_exhaustion("import the PyTorch module"),
        declared_in(type(module).__name__),
        collecting_rarely(),
    ):
        # A model in memory cannot pass 2 GB, but one with its weights in a second file can.
        program.save(path := Path(folder, "model.onnx"), external_data=True)
        results = list(import_model(path, builder, None, None, weight_names=state).outputs.values())
    # Weights that `forward` does not read are declared too, so that the whole state dict binds.
    for name in reversed(first_names.values()):
        if not graph_of(builder).find(name) and not name.endswith("num_batches_tracked"):
            with graph_of(builder).naming("", (), tuple(name.split(".")[:-1])):
                builder.weight(name, state[name])
    builder = builder_of(results[0])
    for name, result in zip(_output_names(program, len(results)), results, strict=True):
        builder.output(name, result)
    return builder


def _import_pytorch() -> Any:
    try:
        importlib.import_module("onnxscript")
        return importlib.import_module("torch")
    except ImportError as error:
        raise MissingDependencyError(
            f"from_torch needs PyTorch and its exporter ({error}): pip install torch onnxscript"
        ) from error


def _export(torch: Any, module: Any, example_inputs: Any, dynamic_shapes: Any) -> Any:
    """Return the module's `ONNXProgram`. The optimiser would merge weights and lose their names."""

    def as_tensor(value: Any) -> Any:
        if isinstance(value, np.ndarray) and is_bfloat16(value.dtype):
            return torch.tensor(value.view(np.int16)).view(torch.bfloat16)
        return torch.tensor(value) if isinstance(value, np.ndarray) else value

    arguments = example_inputs
    keywords: Mapping[str, Any] = {}
    if isinstance(example_inputs, Mapping):
        arguments, keywords = (), example_inputs
    elif not isinstance(example_inputs, tuple | list):
        arguments = (example_inputs,)
    try:
        with _in_eval_mode(module), torch.no_grad(), _quietly():
            return torch.onnx.export(
                module,
                tuple(map(as_tensor, arguments)),
                kwargs={key: as_tensor(value) for key, value in keywords.items()},
                dynamic_shapes=dynamic_shapes,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
    except Exception as error:  # The module's own code runs, and may raise anything.
        cause = error.__cause__ or error
        raise UnsupportedError(
            f"PyTorch cannot export the {type(module).__name__}: {type(cause).__name__}: {cause}"
        ) from error


@contextlib.contextmanager
def _in_eval_mode(module: Any) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hide the exporter's notes that torchvision is absent, and that it uses deprecated calls."""
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.disabled = was_disabled


def _name_weights(graph: Any, names: Mapping[str, str]) -> None:
    """Rename the exported weights, and whatever else has the name of one.

    Of a tied weight's names, files keep the first and the exporter the last. It also lets an
    argument of `forward` share its name with a parameter, which would then replace it.
    """
    for value in (*graph.inputs, *(x for node in graph for x in node.outputs)):
        while value.name in names or value.name in graph.initializers:
            value.name += "_"
    for name, initializer in list(graph.initializers.items()):
        initializer.name = names.get(name, name)


def _output_names(program: Any, count: int) -> list[str]:
    structure = program.exported_program.call_spec.out_spec
    returned = structure.unflatten(range(structure.num_leaves))
    if isinstance(returned, Mapping) and list(returned.values()) == list(range(count)):
        return list(map(str, returned))
    return ["output"] if count == 1 else [f"output_{place}" for place in range(count)]
