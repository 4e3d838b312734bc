"""Padded accesses, whose vectors take one path in a picture's interior and one at its border."""

import re

import numpy as np
import pytest

import graphdsl as dml
from tests.backends.cpu.contraction.test_contraction import WIDTHS
from tests.backends.cpu.contraction.test_contraction import cpu as cpu
from tests.support import assert_close, build, in_turn, noise


def filtered(x, mode, window, **options):
    amounts = [0, 0, 1, 2], [0, 0, 2, 1]
    padded = dml.padding(x, dml.PaddingMode[mode], 0.5, *amounts)
    return dml.convolution(padded, noise(3, 1, *window), group_count=3, **options)


NETWORKS = {
    "zeros": lambda x: dml.convolution(x, noise(3, 1, 3, 5), group_count=3, end_padding=[2, 4]),
    "constant": lambda x: filtered(x, "CONSTANT", (3, 3), dilations=[1, 2]),
    "edge": lambda x: filtered(x, "EDGE", (1, 4), strides=[1, 2]),
    "reflection": lambda x: filtered(x, "REFLECTION", (3, 3)),
    "symmetric": lambda x: filtered(x, "SYMMETRIC", (2, 2)),
    "mirrored": lambda x: filtered(x, "EDGE", (3, 3))[..., ::-1],
    "dilation": lambda x: dml.max_pooling(x, [3, 3], [1, 1], start_padding=[1, 1]).values,
    "map": lambda x: dml.padding(x, dml.PaddingMode.REFLECTION, 0, [0, 0, 2, 2], [0, 0, 0, 2]),
    "planes": lambda x: dml.convolution(x, noise(9, 3, 3, 3), strides=[2, 2], end_padding=[1, 3]),
}


@pytest.mark.parametrize(("vectors", "name"), in_turn(pytest.mark.slow, WIDTHS, list(NETWORKS)))
def test_every_width_agrees_with_the_reference(cpu, name):
    model, reference = (build(x, NETWORKS[name], [1, 3, "H", "W"]) for x in (cpu, "reference"))
    for width in range(3, 53):
        x = noise(1, 3, 5, width)
        assert_close(model(x), reference(x))
    np.testing.assert_allclose(build(cpu, NETWORKS[name], x)(x), reference(x), atol=1e-5)


@pytest.mark.parametrize(("vectors", "name"), in_turn(pytest.mark.slow, WIDTHS, list(NETWORKS)))
def test_so_does_a_picture_whose_channels_are_interleaved(cpu, name):
    def network(x):
        scaled = (x - noise(3)) * noise(3, seed=1)
        return NETWORKS[name](scaled.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)

    model, reference = (build(x, network, [1, "H", "W", 3]) for x in (cpu, "reference"))
    for width in (3, 7, 8, 9, 17, 34, 51):
        x = noise(1, 5, width, 3)
        assert_close(model(x), reference(x))
    np.testing.assert_allclose(build(cpu, network, x)(x), reference(x), atol=1e-5)


@pytest.mark.parametrize(("name", "taps"), [("zeros", 5), ("reflection", 9)])
def test_the_interior_of_a_filter_loads_whole_vectors(name, taps):
    source = build("cpu", NETWORKS[name], [1, 3, "H", "W"]).kernels[0].source
    # The border's loads are masked, or of single elements.
    assert len(re.findall(r"load <\d+ x float>, ptr %v", source)) >= taps
