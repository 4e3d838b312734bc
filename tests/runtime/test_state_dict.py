"""`Model.bind` with PyTorch's state dicts, and with files."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import graphdsl as dml
from tests.ops.checks import assert_same, refused
from tests.support import noise

ARRAYS = {"fc.weight": noise(3, 4), "fc.bias": noise(3)}
SAVERS = {
    "weights.npz": lambda arrays, path: np.savez(path, **arrays),
    "weights.safetensors": safetensors.numpy.save_file,
}


def unbound(arrays=ARRAYS):
    builder = dml.GraphBuilder("reference")
    return builder.build(outputs=[builder.weight(x, shape=y.shape) for x, y in arrays.items()])


def assert_holds(model, arrays):
    for result, expected in zip(model(), arrays.values(), strict=True):
        assert_same(result, np.asarray(expected, np.float32))


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", SAVERS)
def test_a_file_is_bound_whatever_its_type_of_float(tmp_path, name, dtype):
    arrays = {key: x.astype(dtype) for key, x in ARRAYS.items()}
    SAVERS[name](arrays, tmp_path / name)
    for source in (tmp_path / name, str(tmp_path / name), arrays):
        model = unbound()
        assert model.bind(source) == ([], [])
        assert_holds(model, arrays)


def test_shards_are_bound_one_after_another(tmp_path):
    model = unbound()
    for name, array in ARRAYS.items():
        with refused(dml.ArgumentError, "no data for the weights", name):
            model()
        safetensors.numpy.save_file({name: array}, tmp_path / "shard.safetensors")
        model.bind(tmp_path / "shard.safetensors")
    assert_holds(model, ARRAYS)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_state_dict_is_bound_without_its_counters(dtype):
    import torch

    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
    state = module.to(getattr(torch, dtype)).state_dict(keep_vars=True)
    needed = {key: x.detach().float() for key, x in state.items() if "num_batches" not in key}
    model = unbound(needed)
    assert model.bind(state) == ([], [])
    assert_holds(model, {key: x.numpy() for key, x in needed.items()})
    with refused(dml.ArgumentTypeError, "Sequential", ".state_dict()"):
        model.bind(module)
    with refused(dml.ArgumentTypeError, "'0.weight'", "meta"):
        model.bind(module.to("meta").state_dict())


@pytest.mark.parametrize("declared", [["a.weight"], ["b.weight"], ["a.weight", "b.weight"]])
def test_a_tied_weight_is_bound_by_any_of_its_names(tmp_path, declared):
    import safetensors.torch
    import torch

    torch.manual_seed(0)
    module = torch.nn.ModuleDict({"a": torch.nn.Embedding(3, 4), "b": torch.nn.Embedding(3, 4)})
    module.b.weight = module.a.weight
    safetensors.torch.save_model(module, tmp_path / "tied.safetensors")
    arrays = dict.fromkeys(declared, module.a.weight.detach().numpy())
    for source in (module.state_dict(), tmp_path / "tied.safetensors"):
        model = unbound(arrays)
        assert model.bind(source) == ([], [])
        for name in declared:
            assert_same(model.weights[name], arrays[name])


def test_equal_values_or_overlapping_memory_do_not_make_a_tie():
    import torch

    tensor = torch.ones(2, 2)
    for other in (tensor.clone(), tensor.T, tensor[:1]):
        with refused(dml.ArgumentError, "no weight 'b'"):
            unbound({"a": tensor}).bind({"a": tensor, "b": other})


def test_pytorch_s_types_declare_weights():
    import torch

    builder = dml.GraphBuilder("reference")
    assert builder.weight("w", shape=torch.Size([2]), dtype=torch.float16).dtype == np.float16
    assert builder.weights["w"].astype(torch.int64).dtype == np.int64
    assert builder.weight("v", shape=[2], dtype=torch.bfloat16).dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize(
    ("given", "phrases"),
    [
        ({f"module.{x}": y for x, y in ARRAYS.items()}, ["prefix 'module.'", "scope('module')"]),
        ({x[3:]: y for x, y in ARRAYS.items()}, ["model's names have the prefix 'fc.'"]),
        ({"fc.wieght": 0, "fc.bias": noise(3)}, ["to 'fc.wieght' is 'fc.weight'"]),
        ({"epoch": 3, "state_dict": ARRAYS}, ["'state_dict' is itself a dict"]),
        (ARRAYS | {f"head.{i}": 0 for i in range(10)}, ["'head.7' and 2 more", "strict=False"]),
        ({3: 0}, ["no weight 3"]),
        ({"fc.weight": noise(4, 3)}, ["'fc.weight'", "[4, 3]", "[3, 4]", "transpose"]),
    ],
)
def test_a_mismatch_is_explained(given, phrases):
    with refused(dml.ArgumentError, *phrases):
        unbound().bind(given)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_nothing_is_unpickled(tmp_path):
    np.savez(tmp_path / "objects.npz", **{"fc.bias": np.array([Trap()])})
    for name in ("model.pth", "model.npz", "model.safetensors"):
        (tmp_path / name).write_bytes(pickle.dumps(Trap()))
    for path in tmp_path.iterdir():
        with refused(dml.ArgumentError, path.name, "weights_only" * (path.suffix == ".pth")):
            unbound().bind(path)


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_that_is_absent_or_cut_short_is_named(tmp_path, name):
    with refused(dml.ArgumentError, "cannot read", name):
        unbound().bind(path := tmp_path / name)
    SAVERS[name](ARRAYS, path)
    path.write_bytes(path.read_bytes()[:-5])
    with refused(dml.ArgumentError, name, "damaged"):
        unbound().bind(path)


def test_a_type_that_is_not_read_is_named(tmp_path):
    arrays = {"fc.bias": noise(3).astype(ml_dtypes.float8_e4m3fn)}
    safetensors.numpy.save_file(arrays, tmp_path / "narrow.safetensors")
    with refused(dml.ArgumentTypeError, "'fc.bias'", "F8_E4M3"):
        unbound().bind(tmp_path / "narrow.safetensors")


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_tensor_is_refused_by_name():
    import torch

    builder = dml.GraphBuilder("reference")
    model = builder.build(outputs=[-builder.weight("w", shape=[2, 2])])
    with refused(dml.ArgumentTypeError, "'w' cannot be read"):
        model.bind({"w": torch.eye(2).to_sparse_csr()})


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_a_value_too_many_is_refused_though_directmls_buffer_has_room_for_it(dtype):
    builder = dml.GraphBuilder("reference")
    bias = builder.weight("bias", shape=[3], dtype=dtype)
    builder.output("y", -bias)
    with refused(dml.ShapeError, "'bias' is [4], but the tensor is [3]"):
        builder.build().bind({"bias": np.ones(4, dtype)})
    dml.Binding(bias, np.ones(4, dtype))  # PyDirectML's programs may give the whole buffer.
