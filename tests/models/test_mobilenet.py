"""MobileNetV2 up to its features. The tests' data does not hold the published classifier."""

import onnx
import pytest

import graphdsl as dml
from models import imagenet, mobilenet
from models.command_line import DATA
from tests.models.networks import random_weights, run_onnx
from tests.support import TARGETS, assert_close, onnx_folder, planned_kernels, published_folder


def check_features(device, count):
    batch = imagenet.read_batch([published_folder() / "dog2.jpg", DATA / "cat.png"][:count])
    builder = dml.GraphBuilder(device)
    mobilenet.declare_features(builder, mobilenet.published_weights(classifier=False), count)
    expected = run_onnx(onnx.load(onnx_folder() / "mobilenet_features.onnx"), batch)
    assert_close(builder.build()(batch), expected, tolerance=1e-4)


def test_the_features_of_a_batch_match_onnx_runtime():
    check_features("cpu", 2)


@pytest.mark.exhaustive
def test_the_features_match_onnx_runtime_on_every_device(device):
    check_features(device, 1)


def test_the_features_take_at_most_56_cuda_kernels():
    builder = dml.GraphBuilder("reference")
    mobilenet.declare_features(builder, random_weights)
    assert len(planned_kernels(builder, TARGETS["cuda"])) <= 56
