"""A U-Net and a vision transformer, each in PyTorch and ported by hand as docs/pytorch.md says."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import graphdsl as dml
import graphdsl.functional as F
from tests.support import assert_close, noise


def affine(builder, *shape):
    return builder.weight("weight", shape=shape), builder.weight("bias", shape=shape[:1])


class DoubleConv(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__()
        for depth in (inputs, outputs):
            self.append(nn.Conv2d(depth, outputs, 3, padding=1, bias=False))
            self.extend([nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])


def double_conv(builder, x, outputs):
    for first in (0, 3):
        with builder.scope(first):
            x = F.conv2d(x, builder.weight("weight", shape=[outputs, x.shape[1], 3, 3]), padding=1)
        with builder.scope(first + 1):
            statistics = (builder.weight(f"running_{x}", shape=[outputs]) for x in ("mean", "var"))
            x = F.relu(F.batch_norm(x, *statistics, *affine(builder, outputs)))
    return x


class UNet(nn.Module):
    """One level is enlarged by a transposed convolution, and the other by interpolation."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([DoubleConv(3, 8), DoubleConv(8, 16), DoubleConv(16, 32)])
        self.enlarge = nn.ConvTranspose2d(32, 16, 2, stride=2)
        self.up = nn.ModuleList([DoubleConv(32, 16), DoubleConv(24, 8)])
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        fine = self.down[0](x)
        coarse = self.down[1](nn.functional.max_pool2d(fine, 2))
        x = self.enlarge(self.down[2](nn.functional.max_pool2d(coarse, 2)))
        rows, columns = coarse.shape[2] - x.shape[2], coarse.shape[3] - x.shape[3]
        x = nn.functional.pad(
            x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2]
        )
        x = self.up[0](torch.cat([coarse, x], dim=1))
        x = nn.functional.interpolate(x, fine.shape[2:], mode="bilinear", align_corners=True)
        return self.head(self.up[1](torch.cat([fine, x], dim=1)))


def unet(builder, x):
    with builder.scope("down.0"):
        fine = double_conv(builder, x, 8)
    with builder.scope("down.1"):
        coarse = double_conv(builder, F.max_pool2d(fine, 2), 16)
    with builder.scope("down.2"):
        x = double_conv(builder, F.max_pool2d(coarse, 2), 32)
    with builder.scope("enlarge"):
        weight = builder.weight("weight", shape=[32, 16, 2, 2])
        x = F.conv_transpose2d(x, weight, builder.weight("bias", shape=[16]), stride=2)
    rows, columns = coarse.shape[2] - x.shape[2], coarse.shape[3] - x.shape[3]
    x = F.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
    with builder.scope("up.0"):
        x = double_conv(builder, np.concatenate([coarse, x], axis=1), 16)
    x = F.interpolate(x, fine.shape[2:], mode="bilinear", align_corners=True)
    with builder.scope("up.1"):
        x = double_conv(builder, np.concatenate([fine, x], axis=1), 8)
    with builder.scope("head"):
        return F.conv2d(x, *affine(builder, 2, 8, 1, 1))


WIDTH, HEADS, PATCH, GRID = 32, 4, 4, 4


class VisionTransformer(nn.Module):
    """Its positions are resized to the picture, so it takes any size."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.token = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.positions = nn.Parameter(torch.randn(1, WIDTH, GRID, GRID))
        options = {"activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, **options) for _ in range(2))
        )
        self.norm, self.head = nn.LayerNorm(WIDTH, eps=1e-6), nn.Linear(WIDTH, 10)

    def forward(self, x):
        x = self.patches(x)
        x = x + nn.functional.interpolate(self.positions, x.shape[2:], mode="bicubic")
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x.flatten(2).transpose(1, 2)], dim=1)
        return self.head(self.norm(self.layers(x))[:, 0])


def linear(builder, name, x, outputs):
    with builder.scope(name):
        return F.linear(x, *affine(builder, outputs, x.shape[-1]))


def layer_norm(builder, name, x, **options):
    with builder.scope(name):
        return F.layer_norm(x, [WIDTH], *affine(builder, WIDTH), **options)


def self_attention(builder, x):
    weight = builder.weight("in_proj_weight", shape=[3 * WIDTH, WIDTH])
    packed = F.linear(x, weight, builder.weight("in_proj_bias", shape=[3 * WIDTH]))
    query, key, value = packed.reshape(*x.shape[:2], 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(query, key, value)
    return linear(builder, "out_proj", mixed.swapaxes(1, 2).reshape(x.shape), WIDTH)


def vision_transformer(builder, x):
    with builder.scope("patches"):
        x = F.conv2d(x, *affine(builder, WIDTH, 3, PATCH, PATCH), stride=PATCH)
    positions = builder.weight("positions", shape=[1, WIDTH, GRID, GRID])
    x = x + F.interpolate(positions, x.shape[2:], mode="bicubic")
    token = np.broadcast_to(builder.weight("token", shape=[1, 1, WIDTH]), (x.shape[0], 1, WIDTH))
    x = np.concatenate([token, x.reshape(x.shape[0], WIDTH, -1).swapaxes(1, 2)], axis=1)
    for i in range(2):
        with builder.scope(f"layers.{i}"):
            y = layer_norm(builder, "norm1", x)
            with builder.scope("self_attn"):
                x = x + self_attention(builder, y)
            y = F.gelu(linear(builder, "linear1", layer_norm(builder, "norm2", x), 2 * WIDTH))
            x = x + linear(builder, "linear2", y, WIDTH)
    return linear(builder, "head", layer_norm(builder, "norm", x, eps=1e-6)[:, 0], 10)


NETWORKS = pytest.mark.parametrize(
    ("kind", "port"), [(UNet, unet), (VisionTransformer, vision_transformer)]
)


def trained(kind, seed=0):
    """A module in which no normalisation has its neutral values."""
    torch.manual_seed(seed)
    module = kind().eval()
    for tensor in module.state_dict().values():
        if tensor.ndim == 1:
            tensor += torch.rand_like(tensor) / 2
    return module


def assert_matches(model, module):
    for shape in [(2, 3, 16, 16), (1, 3, 23, 30)]:
        assert_close(model(noise(*shape)), module(torch.tensor(noise(*shape))).detach())


@NETWORKS
@pytest.mark.slow_on("cpu", "cuda-sim")
def test_a_port_by_hand_takes_the_state_dict_and_gives_the_same_numbers(
    device, kind, port, tmp_path
):
    builder = dml.GraphBuilder(device)
    builder.output("y", port(builder, builder.input("x", ["N", 3, "H", "W"])))
    model, module = builder.build(), trained(kind)
    assert model.bind(module.state_dict()) == ([], [])
    assert_matches(model, module)
    other = trained(kind, seed=1).bfloat16()
    safetensors.torch.save_file(other.state_dict(), tmp_path / "other.safetensors")
    assert model.bind(tmp_path / "other.safetensors") == ([], [])
    assert_matches(model, other.float())


@NETWORKS
@pytest.mark.slow
def test_an_import_has_the_port_s_weights_and_gives_the_same_numbers(kind, port):
    module, sizes = trained(kind), {"x": {0: "N", 2: "H", 3: "W"}}
    imported = dml.from_torch(module, torch.ones(2, 3, 21, 26), "cpu", sizes)
    ported = dml.GraphBuilder("reference")
    port(ported, ported.input("x", ["N", 3, "H", "W"]))
    assert imported.weights.keys() == ported.weights.keys()
    assert_matches(imported.build(), module)
