"""Everyday NumPy programs, which run unchanged on arrays and on expressions."""

import pickle

import numpy as np
import onnxruntime
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import graphdsl as dml
from tests.support import assert_close, build, noise


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer_norm_and_gelu(x):
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def causal_attention(x):
    length = x.shape[0]
    qkv = x @ noise(24, 8).T + noise(64, 24)[:5].mean(0)
    q, k, v = qkv.reshape(length, 3, 2, 4).transpose(1, 2, 0, 3)
    scores = np.where(np.tri(length, dtype=bool, like=x), q @ k.mT / np.sqrt(q.shape[-1]), -np.inf)
    return np.hstack(softmax(scores) @ v)[-2:]


def rotary_embedding(x):
    angles = np.outer(np.arange(x.shape[0], like=x), 100.0 ** -np.linspace(0, 1, 4))
    even, odd = x[:, ::2], x[:, 1::2]
    turned = [
        even * np.cos(angles) - odd * np.sin(angles),
        even * np.sin(angles) + odd * np.cos(angles),
    ]
    return np.stack(turned, axis=-1).reshape(x.shape)


def sobel(x):
    taps = np.array([[1, 0, -1], [2, 0, -2], [1, 0, -1]])
    patches = sliding_window_view(np.pad(x, 1, mode="edge"), (3, 3))
    return np.hypot(np.einsum("hwij,ij->hw", patches, taps), (patches * taps.T).sum(axis=(2, 3)))


def diffusion_step(x):
    around = sum(np.roll(x, shift, axis) for shift in (-1, 1) for axis in (0, 1))
    return (x + 0.1 * (around - 4 * x))[1:-1, 1:-1] + x[2:, 2:] - x[:-2, :-2]


def k_means_step(x):
    centres = x[[0, 1, -1]]
    nearest = np.linalg.norm(x[:, None] - centres, axis=2).argmin(axis=1)
    members = nearest[:, None] == np.arange(3)
    return members.T @ x / np.maximum(members.sum(0), 1)[:, None]


def cross_entropy(x):
    labels = x.argmin(1)
    return -np.log(softmax(x))[np.arange(x.shape[0], like=x), labels].mean()


def box_overlaps(x):
    low, high = x[:, :2], x[:, :2] + np.abs(x[:, 2:4]) + 1
    sides = np.minimum(high[:, None], high) - np.maximum(low[:, None], low)
    shared, area = sides.clip(min=0).prod(-1), np.prod(high - low, axis=1)
    return shared / (np.add.outer(area, area) - shared)


def moving_average(x):
    signal = x.ravel()
    smooth = np.convolve(signal, np.ones(5) / 5, mode="same")
    return 20 * np.log10(np.abs(np.diff(smooth, prepend=0)) + 1) + np.cumsum(signal)[::-1]


PROGRAMS = [
    *(layer_norm_and_gelu, causal_attention, rotary_embedding, sobel, diffusion_step),
    *(k_means_step, cross_entropy, box_overlaps, moving_average),
]


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.slow_on("cuda-sim")
def test_a_program_gives_what_it_does_in_numpy_at_any_size(device, program):
    model = build(device, program, ["N", 8])
    for x in (noise(3, 8), noise(21, 8)):
        result = model(x)
        assert result.dtype == np.float32
        assert_close(result, program(x.astype(np.float64)))


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_can_be_saved_and_exported(program):
    builder, x = dml.GraphBuilder("reference"), noise(6, 8)
    builder.output("y", program(builder.input("x", ["N", 8])))
    session = onnxruntime.InferenceSession(dml.to_onnx(builder).SerializeToString())
    assert_close(session.run(None, {"x": x})[0], program(x))
    assert_close(pickle.loads(pickle.dumps(builder.build()))(x), program(x))
