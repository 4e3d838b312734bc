import inspect
import pickle

import numpy as np
import pytest
import torch

import graphdsl as dml
import graphdsl.functional as F
from tests.functional.cases import CASES, Data, Draw, compare, declared, in_pytorch
from tests.onnx.support import onnx_runtime
from tests.support import assert_close, noise

COMPOSED = [
    *("adaptive_avg_pool2d", "adaptive_max_pool2d", "interpolate", "max_unpool2d", "unfold"),
    *("embedding", "embedding_bag", "one_hot", "pad", "linear", "multi_head_attention_forward"),
]
"""Those that are more than one operator under another name."""


def compare_each(name, seeds, device):
    compared = [compare(name, seed, device, symbolic=seed % 2) for seed in seeds]
    assert any(compared), "PyTorch refused every draw"


@pytest.mark.parametrize("name", F.__all__)
def test_random_arguments_give_pytorch_s_results(name):
    compare_each(name, range(30 if name == "interpolate" else 4), "reference")


@pytest.mark.slow
@pytest.mark.parametrize("name", F.__all__)
def test_more_random_arguments_give_pytorch_s_results(name):
    compare_each(name, range(30, 400 if name == "interpolate" else 60), "reference")


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPOSED)
def test_compiled_kernels_give_pytorch_s_results(name, compiling_device):
    compare_each(name, range(1, 7 if compiling_device.name == "cpu" else 2), compiling_device)


@pytest.mark.parametrize("name", COMPOSED)
def test_the_records_can_be_saved_and_exported(name):
    options = CASES[name](Draw(name, 1))
    builder, feeds = declared(name, options, "reference", symbolic=True)
    saved, exported = pickle.loads(pickle.dumps(builder.build())), dml.to_onnx(builder)
    for results in (saved.run(feeds), onnx_runtime(exported)(feeds)):
        for result, expected in zip(results.values(), in_pytorch(name, options), strict=True):
            assert_close(result, expected)


@pytest.mark.parametrize("name", F.__all__)
def test_parameters_have_pytorch_s_names_order_and_defaults(name):
    theirs = getattr(torch.nn.functional, name)
    theirs = getattr(torch.nn.functional, f"{name}_with_indices", theirs)
    if inspect.isfunction(theirs):  # The others are written in C++, and have no signature.
        ours, wanted = (
            [(x.name, x.default) for x in inspect.signature(each).parameters.values()]
            for each in (getattr(F, name), theirs)
        )
        assert ours == [x for x in wanted if x[0] not in ("_stacklevel", "out")]


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_neighbours_are_chosen_as_float32_chooses_them(mode):
    """At sizes such as 26 to 22, float32 falls just short of a whole number."""
    builder = dml.GraphBuilder("cpu")
    x, like = builder.input("x", [1, 1, "W"]), builder.input("like", ["V"])
    model = builder.build(outputs=[F.interpolate(x, like.shape, mode=mode)])
    for size, count in np.ndindex(50, 50):
        row = torch.arange(size + 1.0)
        # PyTorch's kernel for planar pictures fuses a multiply and an add on some processors.
        picture = row.expand(1, 4, 2, -1).contiguous(memory_format=torch.channels_last)
        expected = torch.nn.functional.interpolate(picture, (2, count + 1), mode=mode)[0, 0, 0]
        np.testing.assert_array_equal(model(row[None, None], np.empty(count + 1))[0, 0], expected)


@pytest.mark.parametrize("symbolic", [False, True])
def test_an_adaptive_window_is_untouched_by_its_neighbour_s_infinity(symbolic):
    x = np.float32([[[1, 2, np.inf, 4, 5, 6, -np.inf]]])
    for name in ("adaptive_avg_pool1d", "adaptive_max_pool1d"):
        options = {"input": Data(x, {2: "W"}), "output_size": 5}
        builder, feeds = declared(name, options, "reference", symbolic)
        np.testing.assert_array_equal(builder.build().run(feeds)["y0"], *in_pytorch(name, options))


@pytest.mark.parametrize("name", COMPOSED)
def test_halves_stay_halves(name):
    options = CASES[name](Draw(name, 1))
    for data in (x for x in options.values() if isinstance(x, Data) and x.array.dtype.kind == "f"):
        data.array = data.array.astype(np.float16)
    builder, feeds = declared(name, options, "reference", symbolic=False)
    results = builder.build().run(feeds).values()
    for result, expected in zip(results, in_pytorch(name, options), strict=True):
        assert result.dtype == expected.dtype
        assert_close(result, expected, 3e-3)


def test_a_weight_may_be_an_array_a_parameter_or_float64():
    builder = dml.GraphBuilder("reference")
    x, array = builder.input("x", [4]), noise(3, 4, dtype=np.float64)
    for weight in (array, torch.nn.Parameter(torch.tensor(array)), builder.weight("w", array)):
        y = F.linear(x, weight)
        assert y.dtype == np.float32
        assert_close(y.eval(noise(4)), array @ noise(4))
