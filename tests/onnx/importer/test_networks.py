"""Whole networks against ONNX Runtime."""

import math
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphdsl as dml
from benchmarks.transformers.encoders import optimised_bert
from tests.onnx.support import assert_matches, onnx_runtime
from tests.support import assert_close, deferred, missing, noise, onnx_folder

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"

# The shape of an input at full size, a small one for the simulator, and the range of its values.
SAMPLES = {
    "mnist": ((3, 1, 28, 28), (2, 1, 28, 28), 1),
    "squeezenet": ((2, 3, 224, 224), (1, 3, 35, 35), 2),
    "mobilenet_features": ((2, 3, 224, 224), (1, 3, 32, 32), 2),
    "style_candy": ((1, 3, 224, 160), (1, 3, 44, 41), 255),
    "superres": ((2, 1, 224, 224), (1, 1, 12, 9), 1),
}
PUBLISHED = {
    "mnist": ((1, 1, 28, 28), (1, 1, 28, 28), 1),
    "SqueezeNet_fp16": ((1, 3, 224, 224), (1, 3, 35, 35), 100),
    "candy": ((1, 3, 720, 720), (1, 3, 48, 48), 255),
}
FILES = [("onnx", x) for x in SAMPLES] + [("published", x) for x in PUBLISHED]


def check_file(folder, name, device, small):
    path = (onnx_folder() if folder == "onnx" else onnx_folder().parent / folder) / f"{name}.onnx"
    if not path.exists():
        missing(f"there is no {path}")
    *shapes, largest = (SAMPLES if folder == "onnx" else PUBLISHED)[name]
    model, shape = onnx.load(path), shapes[small]
    ((input_name, declared),) = dml.from_onnx(model, "reference").inputs.items()
    x = np.random.default_rng(0).uniform(0, largest, shape).astype(declared.dtype)
    pairs = zip(declared.shape, shape, strict=True)
    fits = all(size == actual or not isinstance(size, int) for size, actual in pairs)
    for attribute in (x for node in model.graph.node for x in node.attribute):
        if attribute.name == "output_shape":  # The published candy's, each with a border of 1.
            attribute.ints[:] = [(size - 2) * shape[-1] // 720 + 2 for size in attribute.ints]
    built = dml.from_onnx(model, device, shapes=None if fits else {input_name: shape}).build()
    (expected,) = onnx_runtime(without_shapes(model))({input_name: x}).values()
    assert_close(built(x), expected, 1e-2 if x.dtype == np.float16 else 1e-4)


def without_shapes(model):
    """ONNX Runtime holds a model to the shapes that it declares."""
    stored = {tensor.name for tensor in model.graph.initializer}
    del model.graph.value_info[:]
    for info in (*model.graph.input, *model.graph.output):
        if info.name not in stored:
            info.type.tensor_type.ClearField("shape")
    return model


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "name"), FILES)
def test_the_sample_files(folder, name):
    check_file(folder, name, "cpu", small=False)


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "name"), FILES)
def test_the_sample_files_at_small_sizes_with_cuda(cuda_device, folder, name):
    check_file(folder, name, cuda_device, small=True)


def test_a_published_file_for_one_picture_takes_a_batch():
    path = onnx_folder().parent / "published" / "mnist.onnx"
    batch, oracle = noise(5, 1, 28, 28), onnx_runtime(path)
    model = dml.from_onnx(path, "cpu", shapes={"Input3": ["N", 1, 28, 28]}).build()
    expected = [row for x in batch for row in oracle({"Input3": x[None]})["Plus214_Output_0"]]
    assert_close(model(batch), expected, 1e-4)


def with_random_weights(name):
    """A light model has fills in place of weights. The result ends before the softmax."""
    model = onnx.load(LIGHT / f"light_{name}.onnx")
    graph, generator = model.graph, np.random.default_rng(0)
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    factors = {x.input[i] for x in graph.node if x.op_type == "BatchNormalization" for i in (1, 4)}
    spread = {x.output[0]: x.input[0] for x in graph.node if x.op_type == "Unsqueeze"}
    factors |= {spread.get(x.input[1]) for x in graph.node if x.op_type == "Mul"}
    for node in [x for x in graph.node if x.op_type == "ConstantOfShape"]:
        shape = stored[node.input[0]].tolist()
        values = generator.random(shape, np.float32) - 0.5
        fan_in = shape[-1] if shape[:2] == [1, 1] else math.prod(shape[1:])
        values *= math.sqrt(20 / fan_in) if len(shape) > 1 else 0.2
        values += node.output[0] in factors
        graph.initializer.append(onnx.numpy_helper.from_array(values, node.output[0]))
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":
        graph.output[0].name = graph.node.pop().input[0]
    model.ir_version = 7  # The first ones need every initializer to be an input too.
    return without_shapes(model)


def features_only(model):
    """The model up to its classifier, which is tied to 224 pixels, and with shuffles for 32."""
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for end, node in enumerate(graph.node):
        window = next((x.ints for x in node.attribute if x.name == "kernel_shape"), [0])
        target = stored[node.input[1]] if node.op_type == "Reshape" else None
        if target and target.dims[0] > 2:
            *outer, height, width = onnx.numpy_helper.to_array(target)
            smaller = np.array([*outer, height // 7, width // 7])
            target.CopyFrom(onnx.numpy_helper.from_array(smaller, target.name))
        elif target or (node.op_type == "AveragePool" and window[0] > 3):
            graph.output[0].name = node.input[0]
            del graph.node[end:]
            break
    return model


def check_architecture(model, device, side):
    name = next(node for node in model.graph.node if node.op_type == "Conv").input[0]
    shape = (1, 3, side, side)
    assert_matches(model, device, {name: noise(*shape)}, tolerance=1e-4, shapes={name: shape})


# The side of a small picture that each one's convolutions and pools still fit.
ARCHITECTURES = {
    "bvlc_alexnet": 67,
    "densenet121": 32,
    "inception_v1": 64,
    "inception_v2": 32,
    "resnet50": 32,
    "shufflenet": 32,
    "squeezenet": 35,
    "vgg19": 32,
    "zfnet512": 80,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    deferred(
        pytest.mark.exhaustive, ARCHITECTURES, keep=ARCHITECTURES.keys() - {"densenet121", "vgg19"}
    ),
)
def test_the_classic_architectures(name):
    check_architecture(with_random_weights(name), "cpu", 224)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", deferred(pytest.mark.exhaustive, ARCHITECTURES, keep=["bvlc_alexnet", "shufflenet"])
)
def test_the_classic_architectures_at_small_sizes_with_cuda(cuda_device, name):
    check_architecture(features_only(with_random_weights(name)), cuda_device, ARCHITECTURES[name])


def minilm():
    try:
        from huggingface_hub import hf_hub_download

        return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except (ImportError, OSError) as error:
        return missing(f"cannot download all-MiniLM-L6-v2: {error}")


def sentences(batch, length):
    generator = np.random.default_rng(length)
    lengths = generator.integers(1, length + 1, (batch, 1))
    return {
        "input_ids": generator.integers(0, 30522, (batch, length)),
        "attention_mask": (np.arange(length) < lengths).astype(np.int64),
        "token_type_ids": generator.integers(0, 2, (batch, length)),
    }


@pytest.mark.slow
def test_a_transformer_builds_once_for_any_batch_and_length():
    feeds = [sentences(3, 37), sentences(1, 1), sentences(2, 512)]
    builder = assert_matches(minilm(), "cpu", *feeds, tolerance=1e-4)
    assert builder.outputs["last_hidden_state"].shape == (*builder.inputs["input_ids"].shape, 384)


@pytest.mark.slow
def test_a_transformer_at_a_small_size_with_cuda(cuda_device):
    assert_matches(minilm(), cuda_device, sentences(2, 5), tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.needs("transformers")
def test_a_transformer_that_onnx_runtime_has_optimised_gives_the_plain_files_embeddings():
    optimised = optimised_bert(minilm())
    assert {"Attention", "EmbedLayerNormalization"} < {x.op_type for x in optimised.graph.node}
    model, plain = dml.from_onnx(optimised, "cpu").build(), onnx_runtime(minilm())
    for inputs in (sentences(3, 37), sentences(1, 1), sentences(2, 512)):
        assert_close(*model.run(inputs).values(), *plain(inputs).values(), 1e-4)
    assert len(re.findall(r"attention_\d+:", model.explain())) == 6
