"""Kernels that take turns must give the very bits that they give one after another."""

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cpu.pipelining import analysis, schedule
from graphdsl.backends.cpu.runtime import job
from graphdsl.compiler.passes.arena import byte_size, place_buffers
from graphdsl.runtime.model import engine_of
from tests.support import assert_close, build, in_turn, noise


def convolve(x, channels, size, stride=1, groups=1):
    padding = {"start_padding": [size // 2] * 2, "end_padding": [size // 2] * 2}
    filter = noise(channels, x.shape[1] // groups, size, size) / size
    return dml.convolution(x, filter, strides=[stride] * 2, group_count=groups, **padding)


def bottleneck(x):
    """Its input is read again at the end, and so must outlive the pipeline."""
    x = convolve(x, 8, 1)
    wide = dml.activation_relu(convolve(x, 40, 1))
    return convolve(convolve(wide, 40, 3, groups=40), 8, 1) + x


def stem(x):
    pooled = dml.max_pooling(convolve(x, 24, 3, stride=2), [3, 3], strides=[2, 2]).values
    return convolve(pooled, 5, 1)


def halos(x):
    """Winograd's method reads a row more than a filter of five has."""
    x = convolve(convolve(convolve(x, 16, 3), 16, 5), 16, 5, stride=2, groups=16)
    return dml.instance_normalization(convolve(x, 16, 1))


def products_round_a_reduction(x):
    return dml.activation_log_soft_max(x @ x.transpose(0, 1, 3, 2) / 16) @ x


NETWORKS = [bottleneck, stem, halos, products_round_a_reduction]


def pipelines_of(model):
    return engine_of(model).programs[0].compiled.running.pipelines


@pytest.fixture
def pipelined(monkeypatch):
    """Small buffers are pipelined too, in the tightest windows. Lists each step of a schedule."""
    monkeypatch.setattr(analysis, "_CACHED_BYTES", 0)
    monkeypatch.setattr(analysis, "_FEWEST_WINDOWS", 0)
    monkeypatch.setattr(analysis, "_HIDING_FLOPS", 2**62)
    monkeypatch.setattr(schedule, "_SLACK_BYTES", 0)
    monkeypatch.setattr(job, "_WAKING_CYCLES", 0)
    steps, make = [], job.Job._schedule_step
    monkeypatch.setattr(job.Job, "_schedule_step", lambda *x: steps.append(make(*x)) or steps[-1])
    return steps


@pytest.mark.parametrize(
    ("shape", "network"), in_turn(pytest.mark.slow, [("N", 3, "H", "W"), (2, 3, 131, 53)], NETWORKS)
)
def test_a_pipeline_gives_the_same_bits_on_any_number_of_threads(
    network, shape, pipelined, monkeypatch
):
    sizes = [(2, 3, 131, 53), (1, 3, 7, 9), (3, 3, 200, 17)][: 3 if "N" in shape else 1]
    pictures = [noise(*size) for size in sizes]
    with monkeypatch.context() as unpipelined:
        unpipelined.setattr(analysis, "_MOST_KERNELS", 1)
        plain = build(dml.Device("cpu", threads=1), network, shape)
    expected = [plain(x) for x in pictures]
    assert not pipelined
    assert_close(expected[0], build("reference", network, shape)(pictures[0]), 1e-4)
    for threads in (1, 5):
        model = build(dml.Device("cpu", threads=threads), network, shape)
        for x, result in zip(pictures, expected, strict=True):
            # Other data first, so that a window left from the last run would be wrong.
            model(-x)
            np.testing.assert_array_equal(model(x), result)
        assert max(map(len, pipelines_of(model))) >= 3


def test_a_pipeline_that_is_cut_into_chunks_starts_each_afresh(pipelined, monkeypatch):
    x = noise(2, 3, 61, 53)
    expected = build("cpu", bottleneck, x)(x)
    monkeypatch.setattr(job, "_CHUNK_CYCLES", 1)
    np.testing.assert_array_equal(build("cpu", bottleneck, x)(x), expected)
    assert len(pipelined) == 2


@pytest.mark.usefixtures("pipelined")
@pytest.mark.parametrize(
    "reader",
    [
        lambda y: [convolve(y, 8, 3, groups=8), convolve(y, 8, 1)],
        lambda y: [y, convolve(y, 8, 1)],
        lambda y: convolve(
            dml.padding(y, dml.PaddingMode.REFLECTION, 0, [0, 0, 9, 0], [0] * 4), 8, 3
        ),
    ],
    ids=["two readers", "an output", "read backwards"],
)
def test_what_cannot_be_read_through_a_window_is_stored_whole(reader):
    assert not pipelines_of(build("cpu", lambda x: reader(convolve(x, 8, 3)), [1, 3, 64, 64]))


@pytest.mark.usefixtures("pipelined")
def test_what_a_pipeline_reads_is_not_overwritten_by_what_it_writes():
    def network(x):
        x = dml.cumulative_summation(x, 0)
        y = convolve(convolve(x, 8, 3), 8, 3)
        return y + y[:, :, ::-1]

    plan = engine_of(build("cpu", network, [2, 8, 64, 64])).programs[0].compiled.running
    offsets = place_buffers(plan, {}).offsets
    pipeline = plan.pipelines[-1]
    (read,) = (x for x in plan.kernels[pipeline[0]].reads if x in offsets)
    (written,) = plan.kernels[pipeline[-1]].writes
    lower, upper = sorted([read, written], key=offsets.get)
    assert offsets[lower] + byte_size(lower, {}) <= offsets[upper]


def test_a_pipeline_runs_only_where_a_threads_share_outgrows_its_cache(monkeypatch):
    verdicts, is_profitable = [], analysis.RowPipeline.is_profitable
    monkeypatch.setattr(
        analysis.RowPipeline,
        "is_profitable",
        lambda *x: verdicts.append(is_profitable(*x)) or verdicts[-1],
    )
    for threads, batch, expected in [(1, 8, True), (32, 8, False), (4, 1, False)]:
        model = build(dml.Device("cpu", threads=threads), bottleneck, ["N", 3, 56, 56])
        verdicts.clear()
        model(noise(batch, 3, 56, 56))
        assert set(verdicts) == {expected}
    assert "pipelined with reduce_" in model.explain()


@pytest.mark.usefixtures("pipelined")
def test_each_kernel_of_a_pipeline_can_still_be_checked_and_timed():
    x = noise(2, 3, 61, 53)
    model = build("cpu", bottleneck, x)
    report = dml.check(model, x)
    assert report and len(report.kernels) == len(model.kernels)
    assert all(x.time_ms > 0 for x in dml.CostModel().profile_measure(model, x, repeats=3).kernels)
