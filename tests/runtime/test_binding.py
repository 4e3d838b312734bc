"""Scripts in PyDirectML's style."""

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.runtime.device import backend_of
from tests.ops.checks import assert_same, refused
from tests.ops.oracles import convolve, max_pool, softmax
from tests.support import assert_close, noise

OWNED = dml.TensorFlags.OWNED_BY_DML


def read_back(desc, data, device="reference"):
    """The tensor that `data` gives when it is bound to an input of this description."""
    builder = dml.GraphBuilder(device)
    x = dml.input_tensor(builder, 0, desc)
    model = builder.build(dml.ExecutionFlags.NONE, [x])
    return builder.device.compute(model, [dml.Binding(x, data)], [x])[0]


class Scaler:
    """`input * weight`."""

    def __init__(self, device="reference"):
        builder = dml.GraphBuilder(device)
        self.device = builder.device
        self.input = dml.input_tensor(builder, 0, dml.TensorDesc(dml.FLOAT32, [2]))
        self.weight = dml.input_tensor(builder, 1, dml.TensorDesc(dml.FLOAT32, OWNED, [2]))
        self.output = dml.multiply(self.input, self.weight)
        self.model = builder.build(dml.ExecutionFlags.NONE, [self.output])

    def compute(self, *bindings):
        return self.device.compute(self.model, bindings, [self.output])[0].tolist()


def test_a_pydirectml_script_runs(device):
    builder, bindings = dml.GraphBuilder(device), []

    def bound(data, *description):
        desc = dml.TensorDesc(dml.TensorDataType.FLOAT32, *description)
        tensor = dml.input_tensor(builder, len(bindings), desc)
        bindings.append(dml.Binding(tensor, data))
        return tensor

    image, w, bias, dense = noise(6, 6, dtype="float64"), noise(4, 1, 3, 3), noise(4), noise(5, 16)
    x = dml.convolution(
        bound(image, [1, 1, 6, 6]), bound(w, OWNED, [4, 1, 3, 3]), strides=[1, 1], group_count=1
    )
    x = dml.activation_relu(dml.add(x, bound(bias, [1, 4, 4, 4], [4, 1, 0, 0])))
    x = dml.max_pooling(x, strides=[2, 2], window_sizes=[2, 2]).values
    x = dml.reinterpret(x, dml.TensorDataType.FLOAT32, [1, 1, 1, 16], [16, 16, 16, 1])
    logits = dml.gemm(x, bound(dense.T, OWNED, [1, 1, 16, 5]))
    scores = dml.activation_soft_max(logits)
    model = builder.build(dml.ExecutionFlags.NONE, [logits, scores])
    results = device.compute(model, bindings[::-1], [scores, logits])

    features = np.maximum(convolve(image[None, None], w) + bias[:, None, None], 0)
    expected = max_pool(features, [2, 2], [2, 2])[0].reshape(1, 1, 1, 16) @ dense.T
    assert_close(np.array(results[0], np.float32), softmax(expected))
    assert_close(results[1], expected)


def test_an_interleaved_input_takes_channels_last_data(device):
    desc = dml.TensorDesc(dml.UINT8, [1, 3, 2, 4], dml.TensorPolicy.interleaved_channel)
    picture = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    assert_same(read_back(desc, picture, device), picture.transpose(2, 0, 1)[None])


def test_a_buffer_may_have_gaps_and_room_to_spare():
    desc = dml.TensorDesc(dml.INT32, dml.TensorFlags.NONE, [2, 2], [4, 2], 32, 0)
    assert_same(read_back(desc, range(8)), np.int32([[0, 2], [4, 6]]))


@pytest.mark.parametrize("shape", [(6,), (2, 3), (1, 2, 3, 1), (2, 1, 3)])
def test_data_may_be_flat_or_differ_in_unit_axes(shape):
    result = read_back(dml.TensorDesc(dml.FLOAT16, [1, 2, 1, 3]), np.arange(6.0).reshape(shape))
    assert_same(result, np.arange(6, dtype=np.float16).reshape(1, 2, 1, 3))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (2, 0, 3)])
def test_scalars_and_empty_tensors_can_be_bound(shape):
    assert_same(read_back(dml.TensorDesc(dml.FLOAT32, shape), noise(*shape)), noise(*shape))


@pytest.mark.parametrize("shape", [[4, 5, 3], [59], [61], [12, 5]])
def test_data_of_another_shape_is_refused(shape):
    with refused(dml.ShapeError, "'input_0'", str(shape), "[1, 3, 4, 5]"):
        read_back(dml.TensorDesc(dml.FLOAT32, [1, 3, 4, 5]), noise(*shape))


@pytest.mark.parametrize("value", [256, -1, 0.5, np.nan])
def test_values_that_the_type_cannot_hold_are_refused(value):
    with refused(dml.ArgumentTypeError, "uint8 cannot hold"):
        read_back(dml.TensorDesc(dml.UINT8, [1]), [value])


def test_a_binding_and_tensor_data_are_copies():
    scaler, array = Scaler(), np.float32([1, 2])
    binding, data = dml.Binding(scaler.input, array), dml.TensorData(array)
    array[:] = 0
    assert scaler.compute(binding, dml.Binding(scaler.weight, data)) == [1, 4]


def test_an_owned_tensor_is_prepared_again_only_for_a_new_binding(device, monkeypatch):
    scaler, prepared = Scaler(device), []
    backend = type(backend_of(device))
    prepare = backend.prepare
    monkeypatch.setattr(backend, "prepare", lambda *given: prepared.append(1) or prepare(*given))
    first, second = dml.Binding(scaler.weight, [2, 3]), dml.Binding(scaler.weight, [4, 5])
    assert scaler.compute(dml.Binding(scaler.input, [1, 1]), first) == [2, 3]
    assert scaler.compute(dml.Binding(scaler.input, [2, 2]), first) == [4, 6]
    assert len(prepared) == 1
    assert scaler.compute(dml.Binding(scaler.input, [1, 1]), second) == [4, 5]
    assert scaler.compute(dml.Binding(scaler.input, [1, 1]), first) == [2, 3]
    assert len(prepared) == 3


def test_missing_repeated_and_foreign_bindings_are_refused():
    scaler = Scaler()
    x, w = dml.Binding(scaler.input, [1, 1]), dml.Binding(scaler.weight, [1, 1])
    for bindings, phrase in [
        ([x], "no data for the weights ['input_1']"),
        ([w], "no data for the inputs ['input_0']"),
        ([x, w, dml.Binding(scaler.input, [2, 2])], "bound twice"),
        ([w, dml.Binding(Scaler().input, [1, 1])], "not this model's"),
        ([w, noise(2)], "expected a Binding"),
    ]:
        with refused(dml.GraphDSLError, phrase):
            scaler.compute(*bindings)
    with refused(dml.ArgumentError, "not among the outputs"):
        scaler.device.compute(scaler.model, [x, w], [scaler.input])
    with refused(dml.ArgumentError, "only inputs and weights"):
        dml.Binding(scaler.output, [1, 1])
