"""The memory that one large run took is given back."""

import numpy as np

import graphdsl as dml
from graphdsl.backends.shrinking import ShrinkPolicy
from tests.support import assert_close, with_arena

LARGE = 1 << 13


def model_of(device, **options):
    builder = dml.GraphBuilder(with_arena(device))
    rows = builder.input("x", ["N", 1]) * np.ones(4, "f4")
    return builder.build(outputs=[dml.cumulative_summation(rows, 1)[:, -1]], **options)


def held_after(model, rows):
    assert_close(model(np.ones((rows, 1), "f4")), np.full(rows, 4))
    ((runner,),) = model._runners.idle.values()
    if model.device.name == "cpu":
        return runner._memory.size
    return sum(size for _, size in runner._blocks.values())


def test_a_small_run_gives_back_a_large_arena(compiling_device, monkeypatch):
    for backend in ("cpu", "cuda"):
        monkeypatch.setattr(f"graphdsl.backends.{backend}.runner.LEAST_BYTES", LARGE)
    model = model_of(compiling_device)
    small, large = held_after(model, 2), held_after(model, LARGE)
    assert large >= 16 * LARGE
    assert [held_after(model, x) for x in (LARGE // 2, 2, 2, LARGE)] == [large, small, small, large]

    reserved = model_of(compiling_device, profiles=[dml.Profile(N=(1, 2, LARGE))])
    assert held_after(reserved, LARGE) == held_after(reserved, 2) >= large


def test_a_steady_mix_of_sizes_soon_stops_shrinking():
    policy = ShrinkPolicy()
    shrinks = [policy.should_shrink(volume) for volume in [1000, *[1] * 9] * 20]
    assert sum(shrinks) == 4
    assert not any(shrinks[40:])
    assert any(policy.should_shrink(1) for _ in range(16))
