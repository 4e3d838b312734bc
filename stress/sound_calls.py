"""One sound call of everything public, for `stress.arguments` to spoil."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import graphdsl as dml
from graphdsl.ops import library

DATA = np.ones((2, 3), np.float32)


class SoundCall(NamedTuple):
    function: Callable[..., Any]
    arguments: list[Any]


def operator_names() -> list[str]:
    return [name for name in library.__all__ if inspect.isfunction(getattr(dml, name))]


def operator_call(name: str, builder: dml.GraphBuilder) -> SoundCall:
    """A call from the table below, or else one that is guessed from the operator's annotations."""

    def x(*shape: int, dtype: str = "float32") -> dml.Expression:
        return builder.input(f"x{len(builder.inputs)}", shape, dtype)

    picture, places = functools.partial(x, 1, 4, 4, 6), functools.partial(x, dtype="int32")
    octets, linear = functools.partial(x, dtype="uint8"), dml.InterpolationMode.LINEAR
    special: dict[str, Callable[[], list[Any]]] = {
        "where": lambda: [x(6, dtype="bool"), picture(), picture()],
        "cast": lambda: [picture(), "int8"],
        "elementwise": lambda: [lambda a: a + 1, picture()],
        "value_scale_2d": lambda: [picture(), 2.0, [1.0] * 4],
        "reduce": lambda: [picture(), dml.ReduceFunction.SUM],
        "activation_linear": lambda: [picture(), 1.0, 2.0],
        "activation_parametric_softplus": lambda: [picture(), 1.0, 2.0],
        "activation_parameterized_relu": lambda: [picture(), x(4)],
        "gemm": lambda: [x(2, 3), x(3, 4)],
        "matmul": lambda: [x(2, 3), x(3, 4)],
        "convolution": lambda: [picture(), x(2, 4, 3, 3)],
        "slice": lambda: [x(4, 6), [1, 1], [2, 3], [1, 1]],
        "padding": lambda: [x(4, 6), dml.PaddingMode.REFLECTION, 0.0, [1, 1], [2, 0]],
        "split": lambda: [picture(), 1, [1, 3]],
        "tile": lambda: [x(4, 6), [2, 1]],
        "einsum": lambda: ["ij,jk", x(2, 3), x(3, 4)],
        "fill_value_constant": lambda: [builder, [2, 3], "float32", 1],
        "fill_value_sequence": lambda: [builder, [2, 3], "int32"],
        "diagonal_matrix": lambda: [builder, [2, 3], "float32"],
        "random_uniform": lambda: [builder, [2, 3], 7],
        "random_normal": lambda: [builder, [2, 3], places(2)],
        "random_categorical": lambda: [x(2, 3), 7],
        "dft": lambda: [x(3, 6, 2)],
        "stft": lambda: [x(2, 20, 1), 2, x(8)],
        "mel_weight_matrix": lambda: [builder, 4, 16, 8000, 0, 4000],
        "take": lambda: [picture(), places(3)],
        "gather": lambda: [x(4, 6), places(1, 3), 0, 1],
        "gather_elements": lambda: [x(4, 6), places(2, 6), 0],
        "gather_nd": lambda: [x(4, 6), places(3, 2)],
        "one_hot": lambda: [places(3, 1), x(2), 5, 1],
        "reverse_subsequences": lambda: [x(4, 6), places(4, 1), 1],
        "threshold": lambda: [picture(), 0.0],
        "batch_normalization": lambda: [picture(), x(4), x(4), x(4), x(4)],
        "mean_variance_normalization": lambda: [picture(), None, None, [2, 3]],
        "group_normalization": lambda: [picture(), 2],
        "local_response_normalization": lambda: [picture(), True, 3, 1.0, 0.5, 1.0],
        "scatter_elements": lambda: [x(4, 6), places(2, 6), x(2, 6)],
        "scatter_nd": lambda: [x(4, 6), places(3, 2), x(3)],
        "non_max_suppression": lambda: [x(1, 6, 4), x(1, 2, 6), 3, 0.5, 0.1],
        "size_from": lambda: [places()],
        "top_k": lambda: [picture(), 3, 2],
        "max_pooling": lambda: [picture(), [2, 2]],
        "lp_pooling": lambda: [picture(), [2, 2]],
        "average_pooling": lambda: [picture(), [1, 1], [2, 2]],
        "fold": lambda: [x(1, 4, 9), [4, 4], [2, 2]],
        "quantize_linear": lambda: [picture(), x()],
        "dequantize_linear": lambda: [octets(4, 6), x()],
        "convolution_integer": lambda: [octets(1, 2, 4, 4), None, octets(2, 2, 3, 3)],
        "quantized_linear_convolution": lambda: [
            *(octets(1, 2, 4, 4), x(), None, octets(2, 2, 3, 3), x(), None, None, x())
        ],
        "matmul_integer": lambda: [octets(2, 3), None, octets(3, 4)],
        "quantized_linear_matmul": lambda: [octets(2, 3), x(), None, octets(3, 4), x(), None, x()],
        "rnn": lambda: [x(1, 3, 2, 4), x(1, 1, 2, 4), x(1, 1, 2, 2)],
        "gru": lambda: [x(1, 3, 2, 4), x(1, 1, 6, 4), x(1, 1, 6, 2)],
        "lstm": lambda: [x(1, 3, 2, 4), x(1, 1, 8, 4), x(1, 1, 8, 2)],
        "resample": lambda: [x(4, 6), [5, 3], linear],
        "up_sample_2d": lambda: [picture(), dml.Size2D(2, 2), linear],
        "grid_sample": lambda: [picture(), x(1, 3, 3, 2)],
        "roi_align": lambda: [picture(), x(2, 4), places(2)],
        "reshape": lambda: [x(4, 6), [3, 8]],
        "broadcast_to": lambda: [x(4, 1), [4, 6]],
        "depth_to_space": lambda: [picture(), 2],
        "space_to_depth": lambda: [picture(), 2],
        "reinterpret": lambda: [x(4, 6), "float32", [6, 4], [1, 6]],
    }
    function = getattr(dml, name)
    if name in special:
        return SoundCall(function, special[name]())
    dtype = "int32" if name.startswith("bit_") else "float32"
    guesses: dict[Any, Callable[[], Any]] = {
        dml.Expression: lambda: picture(dtype=dtype),
        Sequence[dml.Expression]: lambda: [picture(), picture()],
        Sequence[int]: lambda: [1, 2],
    }
    required = [p for p in inspect.signature(function).parameters.values() if p.default is p.empty]
    # 1 serves as a number, an axis and a flag.
    return SoundCall(function, [guesses.get(p.annotation, lambda: 1)() for p in required])


def other_calls(device: str) -> dict[str, SoundCall]:
    """Everything but the operators. It writes files in the current folder."""
    builder = dml.GraphBuilder(device)
    x = builder.input("x", ["N", 3])
    y = builder.output("y", x + builder.weight("w", DATA[0]))
    dense = dml.GraphBuilder(device)
    dense.output("y", dense.input("x", ["N", 3]) @ dense.weight("w", DATA.T))
    model, feed = builder.build(profiles=[dml.Profile(N=(1, 2, 4))]), {"x": DATA}
    context, session, costs = model.create_context(), dml.Session(), dml.CostModel()
    model.save("m.graphdsl")
    session.load("m.graphdsl", "CPU")
    Path("m.onnx").write_bytes(proto := dml.to_onnx(builder).SerializeToString())
    dml.write_picture("p.png", pixels := DATA.astype(np.uint8))
    Path("labels.txt").write_text("cat")
    cost, desc = costs.estimate(model, N=2), dml.TensorDesc("float32", [2, 3])
    calls: list[list[Any]] = [
        *([dml.GraphBuilder, device], [dml.Device, device], [dml.Binding, x, DATA]),
        *([dml.TensorData, DATA], [dml.TensorDesc, "float32", [2, 3], [3, 1]], [dml.Size2D, 2, 2]),
        *([dml.FusedActivation, dml.OperatorType.ACTIVATION_RELU], [dml.Profile, None]),
        *([dml.input_tensor, builder, 0, desc], [dml.check, model, feed], [dml.feature_maps, DATA]),
        *([dml.view, model, cost], [builder.summary, 2], [dml.quantize, dense, 8, [feed]]),
        *([dml.read_picture, "p.png"], [dml.write_picture, "q.png", pixels]),
        *([dml.resize_picture, pixels, 2, 2], [dml.read_labels, "labels.txt"]),
        *([dml.from_onnx, proto, device], [dml.include_onnx, proto, {"x": x}]),
        *(
            [dml.load, "m.graphdsl", device],
            [dml.to_onnx, builder],
            [dml.to_script, builder, "s.py"],
        ),
        *([builder.input, "a", [2]], [builder.weight, "b", DATA], [builder.constant, DATA]),
        *([builder.output, "z", y], [builder.tensor, "x"], [builder.build], [y.eval, feed]),
        *([y.reshape, -1], [y.transpose, 1, 0], [y.astype, "int8"], [y.__getitem__, 0]),
        *([model.__call__, DATA], [model.run, feed], [model.bind, {"w": DATA[0]}]),
        *([model.binding_is_input, 0], [model.create_context], [model.explain], [model.specialize]),
        *([model.get_binding_index, "x"], [model.get_binding_name, 0], [model.to, device]),
        *([model.get_profile_shape, 0, "x"], [model.save, "n.graphdsl"]),
        *([context.__call__, DATA], [context.run, feed], [context.set_binding_shape, "x", [2, 3]]),
        *(
            [context.get_binding_shape, "x"],
            [model.device.compute, model, [dml.Binding(x, DATA)], [y]],
        ),
        *([session.convert, ".", "m", "FP32"], [session.load, "m.graphdsl", "CPU"]),
        *([session.infer, feed], [session.set_num_threads, 1], [costs.estimate, model]),
        *(
            [costs.profile_measure, model, feed],
            [cost.get_op_time_ms, 0],
            [cost.save_trace, "t.json"],
        ),
    ]
    return {each[0].__qualname__: SoundCall(each[0], each[1:]) for each in calls}
