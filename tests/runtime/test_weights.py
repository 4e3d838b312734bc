"""A model keeps no second copy of a packed weight, and can still give it back bit for bit."""

import gc
import pickle
import weakref

import numpy as np
import onnx
import pytest

import graphdsl as dml
from graphdsl.backends.cpu.runtime.pool import Pool
from graphdsl.runtime import archive
from graphdsl.runtime.binding import as_buffer
from graphdsl.runtime.model import engine_of
from tests.support import assert_close, noise

X, FIRST, SECOND = noise(3, 150), noise(150, 130), noise(140, 130)


def two_layers():
    builder = dml.GraphBuilder("cpu")
    hidden = builder.input("x", ["N", 150]) @ builder.weight("first", FIRST)
    builder.output("y", hidden @ builder.weight("second", SECOND).transpose())
    return builder


def resident(model):
    references = engine_of(model).arrays._references
    return [source.name for source, reference in references.items() if reference() is not None]


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
def test_packed_weights_are_freed_with_their_builder(tmp_path):
    model = (builder := two_layers()).build()
    assert resident(model) == ["first", "second"]
    onnx.save(dml.to_onnx(two_layers()), tmp_path / "model.onnx")
    model.save(tmp_path / "model.gdsl")
    del builder
    imported = dml.from_onnx(tmp_path / "model.onnx", "cpu").build()
    for each in (model, imported, dml.load(tmp_path / "model.gdsl", "cpu")):
        assert not resident(each)
        assert_close(each(X), X @ FIRST @ SECOND.T)


@pytest.mark.usefixtures("no_collector")
def test_loading_frees_each_weight_before_it_packs_the_next(tmp_path, monkeypatch):
    two_layers().build().save(tmp_path / "model.gdsl")
    load, run, arrays, alive = archive.load, Pool.run, [], []

    def watched_load(path):
        saved = load(path)
        arrays.extend(map(weakref.ref, saved.weights.values()))
        return saved

    def watched_run(*given):
        alive.append(sum(x() is not None for x in arrays))
        run(*given)

    monkeypatch.setattr(archive, "load", watched_load)
    monkeypatch.setattr(Pool, "run", watched_run)
    assert_close(dml.load(tmp_path / "model.gdsl", "cpu")(X), X @ FIRST @ SECOND.T)
    assert list(dict.fromkeys(alive)) == [2, 1, 0]


def test_a_weight_with_two_packed_copies_is_kept_for_both_and_for_every_profile():
    builder = dml.GraphBuilder("cpu")
    x, w = builder.input("x", ["N", 150]), builder.weight("w", np.zeros_like(FIRST))
    profiles = [dml.Profile(N=(1, 1, 2)), dml.Profile(N=(3, 64, 64))]
    model = builder.build(outputs=[(x @ w) @ w.transpose()], profiles=profiles)
    model.bind({"w": FIRST})
    for rows in (X[:1], X):
        assert_close(model(rows), rows @ FIRST @ FIRST.T)
    assert not resident(model)


def prepared_bytes(model):
    """The memory that the weights of all the profiles' running plans take."""
    return sum(
        {
            x.ctypes.data: x.nbytes for each in engine_of(model)._prepared.values() for x in each
        }.values()
    )


def language_model(builder, dtype, widen):
    """Tied embeddings round Q, K and V, and a layer that is used twice."""

    def weight(name, *shape):
        declared = builder.weight(name, shape=shape, dtype=dtype)
        return declared.astype("float32") if widen else declared

    tokens = builder.input("tokens", ["T"], "int64")
    x = dml.take(weight("table", 300, 192), tokens, 0).astype("float32")
    parts = [np.tanh(x @ weight(name, 96, 192).T) for name in "qkv"]
    x = dml.join(parts, 1) @ weight("out", 288, 192)
    x = np.tanh(x @ weight("twice", 192, 192)) @ weight("twice", 192, 192)
    builder.output("logits", x @ weight("table", 300, 192).T)
    return builder


@pytest.mark.parametrize(
    ("dtype", "widen", "profiles"),
    [
        ("bfloat16", False, [dml.Profile(T=(1, 1, 1)), dml.Profile(T=(2, 200, 512))]),
        ("float16", True, []),
        ("float32", False, [dml.Profile(T=(1, 1, 5)), dml.Profile(T=(6, 49, 64))]),
    ],
)
def test_a_language_model_holds_each_weight_once_in_its_own_type(dtype, widen, profiles):
    builder = language_model(dml.GraphBuilder("cpu"), dtype, widen)
    shapes = {name: x.shape for name, x in builder.weights.items()}
    arrays = {x: (noise(*y, seed=ord(x[0])) / 16).astype(dtype) for x, y in shapes.items()}
    reference = language_model(dml.GraphBuilder("reference"), dtype, widen).build()
    for each in (model := builder.build(profiles=profiles), reference):
        each.bind(arrays)
    assert not resident(model)
    assert prepared_bytes(model) < 1.1 * sum(x.nbytes for x in arrays.values())
    for tokens in ([299], [0, -1, 17], range(40)):
        assert_close(model(tokens), reference(tokens))
    with pytest.raises(dml.ArgumentError, match="take"):
        model([300])
    for name, array in arrays.items():
        assert (model.weights[name].dtype, model.weights[name].tobytes()) == (
            dtype,
            array.tobytes(),
        )


@pytest.mark.slow_on("cuda-sim")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_language_model_with_tied_embeddings_is_right_on_cuda(cuda_device, dtype):
    builders = [
        language_model(dml.GraphBuilder(x), dtype, True) for x in (cuda_device, "reference")
    ]
    arrays = {x: noise(*y.shape, seed=ord(x[0])) / 16 for x, y in builders[0].weights.items()}
    model, reference = (builder.build() for builder in builders)
    for each in (model, reference):
        each.bind(arrays)
    assert_close(model([0, -1, 17]), reference([0, -1, 17]))


@pytest.mark.usefixtures("no_collector")
def test_binding_reads_a_weight_only_when_the_last_is_packed(monkeypatch):
    model, read, alive = two_layers().build(), [], []

    def watched(*given, **options):
        alive.append(sum(x() is not None for x in read))
        read.append(weakref.ref(array := as_buffer(*given, **options)))
        return array

    monkeypatch.setattr("graphdsl.runtime.model.as_buffer", watched)
    model.bind({"first": FIRST, "second": SECOND})
    assert alive == [0, 0]
    with pytest.raises(dml.ShapeError, match="second"):
        model.bind({"first": 2 * FIRST, "second": SECOND[1:]})
    assert_close(model(X), X @ FIRST @ SECOND.T)


@pytest.mark.usefixtures("no_collector")
def test_an_earlier_shard_is_freed_as_it_is_packed_and_survives_a_bad_one():
    builder = dml.GraphBuilder("cpu")
    x = builder.input("x", ["N", 150]) @ builder.weight("first", shape=FIRST.shape)
    model = builder.build(outputs=[x @ builder.weight("second", shape=SECOND.shape).T])
    model.bind({"first": FIRST})
    with pytest.raises(dml.ShapeError, match="second"):
        model.bind({"second": SECOND[1:]})
    assert not resident(model)
    model.bind({"second": SECOND})
    assert_close(model(X), X @ FIRST @ SECOND.T)


def test_a_bind_that_is_interrupted_leaves_the_old_weights(monkeypatch):
    model, run, calls = two_layers().build(), Pool.run, []

    def interrupted(*given):
        calls.append(run(*given))
        if len(calls) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Pool, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.bind({"first": 2 * FIRST, "second": 2 * SECOND})
    assert model.weights["first"].tobytes() == FIRST.tobytes()
    assert_close(model(X), X @ FIRST @ SECOND.T)


def test_everything_that_needs_the_weights_gets_them_back():
    model, expected = two_layers().build(), X @ FIRST @ SECOND.T
    first = model.weights["first"]
    assert (first.tobytes(), first.flags.writeable) == (FIRST.tobytes(), False)
    assert resident(model) == ["first"]
    for other in (model.to("reference"), model.specialize(N=3), pickle.loads(pickle.dumps(model))):
        assert other.weights["second"].tobytes() == SECOND.tobytes()
        assert_close(other(X), expected)
    assert dml.check(model, {"x": X}).ok


def test_binding_some_weights_keeps_the_others():
    model = two_layers().build()
    before = model.weights
    model.bind({"second": 2 * SECOND})
    assert_close(model(X), 2 * X @ FIRST @ SECOND.T)
    assert resident(model) == ["first", "second"]
    assert before["second"].tobytes() == SECOND.tobytes()
    model.bind({"first": 3 * FIRST, "second": SECOND})
    assert not resident(model)
    assert model.weights["first"].tobytes() == (3 * FIRST).tobytes()


def test_a_large_constant_is_not_taken_for_a_weight():
    builder = dml.GraphBuilder("cpu")
    y = builder.input("x", ["N", 150]) @ FIRST @ builder.weight("second", SECOND.T)
    assert_close(builder.build(outputs=[y])(X), X @ FIRST @ SECOND.T)


@pytest.mark.parametrize("shape", [(), (0, 3), (300, 300)])
@pytest.mark.parametrize("dtype", ["bool", "float16", "int64", "uint64"])
def test_a_weight_cannot_be_made_writable(shape, dtype):
    builder = dml.GraphBuilder("reference")
    weight = builder.build(outputs=[builder.weight("w", np.ones(shape, dtype))]).weights["w"]
    np.testing.assert_array_equal(weight, np.ones(shape, dtype), strict=True)
    with pytest.raises(ValueError, match="WRITEABLE"):
        weight.setflags(write=True)


def convolution(x, w, random, groups=1):
    x = x([1, w.shape[1] * groups, 19, 21])
    strides = random.integers(1, 3, 2).tolist()
    return dml.convolution(x, w, strides=strides, group_count=groups)


def transposed_convolution(x, w, random):
    backward = dml.ConvolutionDirection.BACKWARD
    return dml.convolution(x([1, w.shape[0], 5, 6]), w, direction=backward, strides=[2, 2])


USES = [
    convolution,
    lambda *given: convolution(*given, groups=2),
    transposed_convolution,
    lambda x, w, _: x([7, w.shape[0]]) @ w.reshape(w.shape[0], -1),
    lambda x, w, _: x([7, w.shape[0]]) @ w.reshape(w.shape[0], -1)[::-1],
    lambda x, w, _: x([7, w.shape[0]]) @ w.reshape(w.shape[0], -1)[:, 1:],
    lambda x, w, _: x([7, w.shape[0] // 2]) @ w.reshape(w.shape[0], -1)[::2],
    lambda x, w, _: x([7, w.shape[0]]) @ (w * 2).reshape(w.shape[0], -1),
    lambda x, w, _: (
        x([7, w.shape[0] - 1])
        @ dml.padding(w.reshape(w.shape[0], -1), dml.PaddingMode.CONSTANT, 0, [-2, 0], [1, 0])
    ),
]


@pytest.mark.parametrize("seed", range(18))
def test_any_use_of_a_weight_leaves_its_bits_unchanged(seed, monkeypatch):
    monkeypatch.setattr("graphdsl.ir.size_limits._FEWEST_ELEMENTS", 0)
    random = np.random.default_rng(seed)
    shape = 2 * random.integers(2, 20), random.integers(2, 40), *random.integers(1, 6, 2)
    bits = random.integers(0, 2**32, shape, np.uint32)  # With NaNs, denormals and all.
    builder = dml.GraphBuilder("cpu")
    weight = builder.weight("w", bits.view(np.float32))
    y = USES[seed % len(USES)](lambda sizes: builder.input("x", sizes), weight, random)
    model = builder.build(outputs=[y])
    model.bind({"w": bits.view(np.float32)})
    if seed % len(USES) in (0, 3, 4):
        assert not resident(model)
    np.testing.assert_array_equal(model.weights["w"].view(np.uint32), bits)
