import numpy as np
import onnx
from PIL import Image

import graphdsl as dml
from graphdsl.tools.images import read_picture, resize
from models import super_resolution
from models.command_line import DATA
from tests.models.networks import random_weights, run_onnx
from tests.support import assert_close, onnx_folder, published_folder


def test_one_model_matches_onnx_runtime_at_every_size(device):
    published_folder()
    description = onnx.load(onnx_folder() / "superres.onnx")
    builder = dml.GraphBuilder(device)
    super_resolution.declare(builder, super_resolution.published_weights(), "N", "H", "W")
    model = builder.build()
    for size in [(1, 1), (23, 30)]:
        picture = super_resolution.to_input(resize(read_picture(DATA / "cat.png"), *size))
        batch = np.concatenate([picture, 1 - picture])
        assert_close(model(batch), run_onnx(description, batch))


def test_it_takes_at_most_5_cuda_kernels(cuda_device):
    builder = dml.GraphBuilder(cuda_device)
    super_resolution.declare(builder, random_weights)
    assert len(builder.build().kernels) <= 5


def test_the_network_gives_the_brightness_and_the_original_the_colour():
    original = np.full((1, 1, 3), [150, 90, 60], np.uint8)
    picture = super_resolution.to_picture(np.full((1, 1, 3, 3), 140 / 255, np.float32), original)
    before, after = (np.array(Image.fromarray(x).convert("YCbCr")) for x in (original, picture))
    np.testing.assert_allclose(after, np.full((3, 3, 3), [140, *before[0, 0, 1:]]), atol=1)
