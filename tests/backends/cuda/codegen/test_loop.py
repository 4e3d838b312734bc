"""A recurrent layer as one persistent kernel."""

import itertools

import pytest

import graphdsl as dml
from benchmarks.kernels.machine_code import inspect
from graphdsl.backends.cuda.codegen.fusion_model import CudaFusionModel
from graphdsl.runtime.device import backend_of
from tests.backends.cuda.codegen.test_nvrtc import CARDS, kernels_of
from tests.nvrtc import require_disassembler
from tests.support import TARGETS, assert_close, deferred, noise, planned_kernels

BOTH = dml.RecurrentNetworkDirection.BIDIRECTIONAL
SLOW = pytest.mark.slow_on("cuda-sim")
LAYERS = {
    "lstm": (dml.lstm, 4, {}),
    "gru": (dml.gru, 3, {}),
    "gru that resets first": (dml.gru, 3, {"linear_before_reset": False}),
    "rnn": (dml.rnn, 1, {}),
}


def declare(device, kind, units, shape=("T", "B", 5), dtype="float32", sides=2):
    builder, (layer, gates, options) = dml.GraphBuilder(device), LAYERS[kind]
    sizes = (gates * units, shape[-1]), (gates * units, units), (2 * gates * units,)
    weights = [(noise(sides, *x) / units**0.5).astype(dtype) for x in sizes]
    options = {**options, "direction": BOTH} if sides == 2 else options
    for number, y in enumerate(layer(builder.input("x", shape, dtype), *weights, **options)):
        builder.output(f"y{number}", y)
    return builder


def compare(model, reference, *inputs, tolerance=1e-5):
    for pair in zip(model(*inputs), reference(*inputs), strict=True):
        assert_close(*pair, tolerance)


@pytest.fixture
def launches(cuda_device, monkeypatch):
    """Every launch that is queued by itself, as those of a run at new sizes are."""
    seen, stream = [], type(backend_of(cuda_device).driver.create_stream())
    launch = stream.launch
    monkeypatch.setattr(stream, "launch", lambda self, x: (seen.extend(x), launch(self, x))[1])
    return seen


@pytest.mark.parametrize("kind", deferred(SLOW, list(LAYERS), keep=["lstm"]))
def test_the_launches_do_not_grow_with_the_length(cuda_device, launches, kind):
    model, reference = (declare(x, kind, 20).build() for x in (cuda_device, "reference"))
    assert "persistent, with 2 x B blocks that each take T steps" in model.explain()
    for steps, batch in (1, 1), (40, 3), (0, 2), (3, 0):
        launches.clear()
        compare(model, reference, noise(steps, batch, 5))
        assert len(launches) <= 5
        assert not (steps and batch) or len(launches) == len(model.kernels)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "units", "dtype", "precision", "tolerance"),
    [
        ("lstm", 256, "float32", "float32", 1e-5),
        ("lstm", 1, "float32", "float32", 1e-5),
        ("rnn", 131, "float32", "float16", 2e-3),
        ("gru", 64, "float16", "float32", 2e-3),
        ("gru that resets first", 33, "float64", "float32", 1e-13),
    ],
)
def test_any_size_and_type_that_fits(cuda_device, kind, units, dtype, precision, tolerance):
    builders = [declare(x, kind, units, (5, 2, 5), dtype, 1) for x in (cuda_device, "reference")]
    model = builders[0].build(precision=precision)
    assert "persistent, with 1 x 2 blocks" in model.explain()
    compare(model, builders[1].build(), noise(5, 2, 5, dtype=dtype), tolerance=tolerance)


@pytest.mark.parametrize(
    ("kind", "batch", "most"),
    [
        *(("lstm", 66, 257), ("gru", 66, 297), ("rnn", 66, 515)),
        *(("lstm", 132, 182), ("gru", 132, 210), ("rnn", 132, 364)),
    ],
)
def test_a_layer_keeps_its_launches_beyond_the_documented_size(kind, batch, most):
    for units in (most, most + 1):
        kernels = planned_kernels(
            declare("reference", kind, units, ("T", batch, 5)), TARGETS["cuda"]
        )
        assert any(x.kind == "loop" for x in kernels) == (units == most)
        assert any(x.kind == "contract" and x.step for x in kernels) == (units > most)


@SLOW
@pytest.mark.parametrize("kind", ["lstm", "gru that resets first"])
def test_a_layer_that_keeps_its_launches_is_right(cuda_device, monkeypatch, launches, kind):
    monkeypatch.setattr(CudaFusionModel, "keeps_launches", lambda *_: "it is too large")
    model, reference = (declare(x, kind, 20).build() for x in (cuda_device, "reference"))
    assert "are not one kernel: it is too large" in model.explain()
    launches.clear()
    compare(model, reference, noise(9, 3, 5))
    assert len(launches) > 2 * 9


def test_the_estimate_counts_the_wait_of_every_step(cuda_device):
    model = declare(cuda_device, "lstm", 20).build()
    short, long = (dml.CostModel().estimate(model, T=x, B=1) for x in (1000, 2000))
    # Each of the thousand further steps has three stages, of a fraction of a microsecond.
    assert 0.5 < long.get_whole_time_ms() - short.get_whole_time_ms() < 3


@SLOW
def test_a_wild_index_that_the_loop_reads_is_reported(cuda_device):
    builder = dml.GraphBuilder(cuda_device)
    x, speaker = builder.input("x", [1, 1, 5]), builder.input("speaker", [1], "int64")
    bias = dml.take(noise(7, 72), speaker, 0, name="speakers")
    builder.output("y", dml.gru(x, noise(1, 36, 5), noise(1, 36, 12), bias).sequence)
    assert [x.checked for x in planned_kernels(builder, TARGETS["cuda"]) if x.kind == "loop"] == [
        ("speakers",)
    ]
    model, x = builder.build(), noise(1, 1, 5)
    assert_close(model(x, [6]), model.to("reference")(x, [6]))
    with pytest.raises(dml.IndexRangeError, match="speakers"):
        model(x, [7])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "kind"),
    deferred(
        pytest.mark.exhaustive,
        list(itertools.product(CARDS, LAYERS)),
        keep=list(zip(CARDS, LAYERS, strict=True)),
    ),
)
def test_the_kernel_compiles_with_no_spills_and_no_atomics(architecture, kind):
    require_disassembler()
    builder = declare("reference", kind, 128, ("T", 8, 5))
    kernels = kernels_of(builder, "float32", CARDS[architecture])
    (code,) = (inspect(x.source, architecture) for _, x in kernels if x.entry == "loop")
    assert code.spilled_bytes == 0
    assert not {x.name for x in code.instructions} & {"ATOM", "ATOMG", "RED"}
