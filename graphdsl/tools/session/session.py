"""`Session`, which wraps `from_onnx`, `load` and `Model.run` in Bolt's Python interface."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from graphdsl.backends.interface import Affinity
from graphdsl.builder import saved_from
from graphdsl.errors import ArgumentError
from graphdsl.files import as_path
from graphdsl.graph.arguments import as_array, as_choice, as_dtype, as_integer, as_mapping
from graphdsl.graph.descriptions import TensorDesc
from graphdsl.ir.evaluation import Sizes
from graphdsl.ir.primitives import Precision
from graphdsl.onnx.importer import from_onnx
from graphdsl.runtime.binding_indices import known_shape
from graphdsl.runtime.device import Device
from graphdsl.runtime.model import Model, engine_of, load
from graphdsl.runtime.profiles import Profile
from graphdsl.tools.quantize.copying import builder_from
from graphdsl.tools.quantize.quantizer import quantize
from graphdsl.tools.session.shape_inference import infer_shapes

_PRECISIONS: dict[str, tuple[Precision, str]] = {
    "FP32": ("float32", "_f32.gdsl"),
    "FP16": ("float16", "_f16.gdsl"),
    "INT8": ("float32", "_int8_q.gdsl"),
}
_AFFINITIES: dict[str, tuple[str, Affinity | None]] = {
    "CPU_HIGH_PERFORMANCE": ("cpu", "performance"),
    "CPU_LOW_POWER": ("cpu", "efficiency"),
    "CPU": ("cpu", None),
    "GPU": ("cuda", None),
}


class Session:
    """Runs an ONNX file in three steps: `convert` it, `load` the result, and `infer`."""

    def __init__(self) -> None:
        self._threads: int | None = None
        self._affinity: Affinity | None = None
        self._model: Model | None = None

    def convert(
        self,
        modelDirectory: str | os.PathLike[str],
        modelName: str | os.PathLike[str],
        precision: str = "FP32",
        *,
        shapes: Mapping[str, Sequence[Any]] | None = None,
        values: Mapping[str, Any] | None = None,
        profiles: Sequence[Profile] = (),
        overwrite: bool = False,
        calibration: Any = None,
    ) -> str:
        """Save `<modelName>.onnx` beside itself as a model for any device, and return its path.

        `precision` is "FP32", "FP16" or "INT8". That quantises the weights and, given
        `calibration` as for `quantize`, the activations. `shapes` and `values` are as for
        `from_onnx`, `profiles` as for `GraphBuilder.build`, and `overwrite` as for `Model.save`.
        """
        precision = _as_upper_choice(precision, _PRECISIONS, "precision")
        if calibration is not None and precision != "INT8":
            raise ArgumentError(f"calibration is for the precision 'INT8', and not {precision!r}")
        permitted, ending = _PRECISIONS[precision]
        folder = as_path(modelDirectory, "modelDirectory")
        name = str(as_path(modelName, "modelName")).removesuffix(".onnx")
        # A saved model holds no code, so only calibration needs a device that compiles.
        builder = from_onnx(folder / f"{name}.onnx", "reference", shapes=shapes, values=values)
        if precision == "INT8":
            on_cpu = builder_from(saved_from(builder), Device("cpu", threads=self._threads))
            builder = builder_from(saved_from(quantize(on_cpu, 8, calibration)), "reference")
        path = folder / f"{name}{ending}"
        with builder.build(precision=permitted, profiles=profiles) as model:
            model.save(path, overwrite=overwrite)
        return str(path)

    def set_num_threads(self, threads: int) -> None:
        """Set the number of CPU threads, for the loaded model and for later ones."""
        threads = as_integer(threads, "threads", 1)
        if self._model and self._model.device.name == "cpu" and threads != self._threads:
            device = Device("cpu", threads=threads, affinity=self._affinity)
            self._model = self._model.to(device)
        self._threads = threads

    def load(self, boltModelPath: str | os.PathLike[str], affinity: str = "CPU") -> None:
        """Load a saved model for "CPU_HIGH_PERFORMANCE", "CPU_LOW_POWER", "CPU" or "GPU"."""
        name, cores = _AFFINITIES[_as_upper_choice(affinity, _AFFINITIES, "affinity")]
        path = as_path(boltModelPath, "boltModelPath")
        if path.suffix in (".onnx", ".bolt"):
            raise ArgumentError(f"cannot load {path}: give the ONNX model to convert first")
        device = Device(name, threads=self._threads, affinity=cores)
        self._model, self._affinity = load(path, device), cores

    @property
    def model(self) -> Model:
        """The model that is loaded."""
        if self._model is None:
            raise ArgumentError("no model is loaded; call load(path, affinity) first")
        return self._model

    def get_input_info(self) -> dict[str, list[int]]:
        """Return the shape of each input, with -1 for a size that varies."""
        return _info(self.model.inputs, _fixed_sizes(self.model))

    def get_output_info(self) -> dict[str, list[int]]:
        """Return the shape of each output, with -1 for a size that varies."""
        return _info(self.model.outputs, _fixed_sizes(self.model))

    def infer(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run the model, and return its outputs by name.

        They are flat lists if every input is a flat list, and otherwise arrays.
        """
        model, given = self.model, as_mapping(inputs, "inputs")
        descs = model.inputs
        if not descs.keys() <= given.keys():
            return model.run(given)  # It raises, and says which names are wrong.
        arrays = {name: _as_input(name, given[name], desc) for name, desc in descs.items()}
        shapes = infer_shapes(
            {name: tuple(desc.sizes) for name, desc in descs.items()},
            {name: tuple(array.shape) for name, array in arrays.items()},
            _fixed_sizes(model),
        )
        shaped = {name: array.reshape(shapes[name]) for name, array in arrays.items()}
        results = model.run({**given, **shaped})
        if any(hasattr(given[name], "shape") or array.ndim > 1 for name, array in arrays.items()):
            return results
        return {name: result.ravel().tolist() for name, result in results.items()}

    def close(self) -> None:
        """Free the model now. Another may be loaded afterwards."""
        model, self._model = self._model, None
        if model is not None:
            model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _as_input(name: str, data: Any, desc: TensorDesc) -> Any:
    """Convert a list to the input's type. An array, which may be on a GPU, is left as it is."""
    if hasattr(data, "shape") and hasattr(data, "reshape"):
        return data
    return as_array(data, f"the input {name!r}", as_dtype(desc.data_type))


def _fixed_sizes(model: Model) -> Sizes:
    """Return the symbols for which the model's profiles allow only one value."""
    first, *others = engine_of(model).profiles
    return {
        symbol: limits.opt
        for symbol, limits in first.of.items()
        if limits.min == limits.max and all(x.of[symbol] == limits for x in others)
    }


def _info(descs: Mapping[str, TensorDesc], sizes: Sizes) -> dict[str, list[int]]:
    return {name: list(known_shape(desc, sizes)) for name, desc in descs.items()}


def _as_upper_choice(value: Any, choices: Collection[str], what: str) -> str:
    return as_choice(value.upper() if isinstance(value, str) else value, choices, what)
