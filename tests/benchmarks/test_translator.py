import numpy as np
import pytest

import graphdsl as dml
from benchmarks.gpu.cases import Case
from benchmarks.networks import SEEDED
from tests.support import assert_close, deferred, noise, relative_error


def translated(gpu, torch, builder, input, dtype=None, tidy=True):
    dtype = dtype or torch.float32
    with torch.inference_mode():
        module = gpu.translator.translate(builder, "cpu", dtype, tidy=tidy)
        return module(gpu.translator.place(torch.tensor(input), "cpu", dtype)).float().numpy()


def small(network):
    builder = dml.GraphBuilder("reference")
    builder.output("output", network(builder.input("input", [2, 4, 6, 6])))
    return builder


@pytest.mark.parametrize("name", deferred(pytest.mark.slow, SEEDED, keep=["mnist"]))
def test_a_translated_network_equals_ours(gpu, torch, name):
    builder, input = SEEDED[name].builder("cpu", 2, 44), SEEDED[name].input(2, 44)
    expected = builder.build()(input)
    for tidy in (True, False):
        assert_close(translated(gpu, torch, builder, input, tidy=tidy), expected, 1e-4)
    # Seeded weights must let the input through, or a check at 1e-2 would prove little.
    assert relative_error(expected[0], expected[1]) > 0.03


@pytest.mark.parametrize(
    "name", deferred(pytest.mark.slow, ["attention", "bert"], keep=["attention"])
)
def test_a_translated_transformer_equals_ours(gpu, torch, name):
    case = Case(name, "float16", batch=2, side=9)
    builder, input = case.builder("reference"), case.input()
    # Attention's result is a half.
    tolerance = {"attention": 1e-3, "bert": 1e-5}[name]
    assert_close(builder.build()(input).astype("f4"), gpu.engines.oracle(case), tolerance)
    assert (
        0
        < relative_error(
            translated(gpu, torch, builder, input, torch.half), gpu.engines.oracle(case)
        )
        < 1e-2
    )


@pytest.mark.parametrize("name", deferred(pytest.mark.slow, ["mnist", "style"], keep=["mnist"]))
def test_a_peer_in_half_precision_rounds_but_is_near(gpu, torch, name):
    builder, input = SEEDED[name].builder("reference", 1, 44), SEEDED[name].input(1, 44)
    half, single = (translated(gpu, torch, builder, input, x) for x in (torch.half, torch.float))
    assert 0 < relative_error(half, single) < 1e-2


def test_the_peer_is_written_as_a_careful_user_would(gpu, torch):
    module = gpu.translator.translate(SEEDED["mobilenet"].builder("reference"), "cpu", torch.half)
    assert "relu_(" in module.code
    for slow in ("batch_norm", "relu(", "avg_pool", ".t()"):
        assert slow not in module.code
    filters = [x for x in module.buffers() if x.ndim == 4]
    assert len(filters) == 53
    assert all(x.is_contiguous(memory_format=torch.channels_last) for x in filters)
    assert {x.dtype for x in module.buffers()} == {torch.half}


def test_a_convolution_that_is_read_again_is_neither_folded_nor_overwritten(gpu, torch):
    def network(x):
        x = dml.convolution(x, noise(4, 4, 3, 3), noise(4))
        normalized = dml.batch_normalization(x, noise(4), abs(noise(4)), noise(4), noise(4, seed=1))
        return dml.activation_relu(x) + normalized + x

    builder, input = small(network), noise(2, 4, 6, 6)
    assert_close(translated(gpu, torch, builder, input), builder.build()(input))


@pytest.mark.parametrize(
    "network",
    [
        dml.exp,
        lambda x: dml.convolution(x, np.ones((4, 4, 3, 3)), dilations=[2, 2]),
        lambda x: dml.convolution(x, np.ones((4, 4, 3, 3)), start_padding=[1, 1]),
        lambda x: dml.depth_to_space(x, 2),
        lambda x: dml.padding(x, dml.PaddingMode.EDGE, 0, [0, 0, 1, 1], [0, 0, 1, 1]),
    ],
)
def test_what_has_no_translation_is_refused(gpu, torch, network):
    with pytest.raises(dml.GraphDSLError, match="no translation"):
        gpu.translator.translate(small(network), "cpu", torch.float32)
