import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cpu import executable as cpu
from graphdsl.backends.cuda.simulator import SimulatedDriver
from tests.ops.checks import refused
from tests.random_graphs import declare_random_network
from tests.support import assert_close, deferred, noise, with_arena

SMALL, LARGE = dml.Profile(N=(2, 3, 4)), dml.Profile({"x": [(4, 6), (8, 6), (9, 6)]})
MATRIX = noise(6, 5)


def declare(device, shape=("N", 6)):
    builder = dml.GraphBuilder(device)
    x = builder.input("x", shape)
    builder.output("y", dml.activation_tanh(x @ builder.weight("w", MATRIX)) @ MATRIX.T)
    return builder


def expected(x):
    return np.tanh(x @ MATRIX) @ MATRIX.T


def test_every_size_of_every_profile_is_right(device):
    model = declare(device).build(profiles=[SMALL, LARGE])
    for n in range(2, 10):
        assert_close(model(noise(n, 6)), expected(noise(n, 6)))


@pytest.mark.parametrize("n", [1, 10])
def test_a_size_just_outside_gives_the_ranges(device, n):
    model = declare(device).build(profiles=[SMALL, LARGE])
    out = np.full((n, 6), 7, np.float32)
    with refused(dml.ShapeError, f"N = {n}", "0 has N from 2 to 4", "1 has N from 4 to 9"):
        model(noise(n, 6), out=out)
    assert (out == 7).all()


def test_the_nearest_opt_is_chosen():
    profiles = [dml.Profile(N=(1, 2, 20)), dml.Profile(N=(1, 16, 16))]
    model = declare("cpu").build(profiles=profiles)
    chosen = [model.explain(N=n).splitlines()[1][:9] for n in (8, 10, 17)]
    assert chosen == ["Profile 0", "Profile 1", "Profile 0"]


def test_kernels_are_chosen_for_opt(compiling_device):
    def tile(opt):
        model = declare(compiling_device).build(profiles=[dml.Profile(N=(1, opt, 10**5))])
        return next(line for line in model.explain().splitlines() if "pixels" in line)

    assert tile(1) != tile(10**5)


def test_a_range_proves_that_32_bit_offsets_do(cuda_device):
    def widths(*profiles):
        sources = (x.source for x in declare(cuda_device).build(profiles=profiles).kernels)
        return {"using Index = int;" in source for source in sources}

    assert widths(SMALL) == {True}
    assert widths() == {False}


@pytest.mark.parametrize("profiles", [[], [SMALL, LARGE]])
def test_nothing_compiles_after_build(compiling_device, monkeypatch, profiles):
    model = declare(compiling_device).build(profiles=profiles)
    for owner, name in [(cpu, "generate"), (cpu, "load_all"), (SimulatedDriver, "compile")]:
        monkeypatch.delattr(owner, name)
    monkeypatch.delattr("graphdsl.backends.cuda.executable.generate")
    model.bind({"w": MATRIX})
    for n in range(2, 10):
        assert_close(model(noise(n, 6)), expected(noise(n, 6)))
    assert_close(model.create_context()(noise(3, 6)), expected(noise(3, 6)))


def test_with_a_profile_no_run_allocates_on_the_device(compiling_device, monkeypatch):
    model = declare(with_arena(compiling_device)).build(profiles=[dml.Profile(N=(1, 2, 300))])
    monkeypatch.delattr("graphdsl.backends.cpu.runner.allocate")
    monkeypatch.delattr(SimulatedDriver, "allocate")
    for n in (1, 300, 7):
        assert_close(model(noise(n, 6)), expected(noise(n, 6)))


def test_what_is_kept_for_each_shape_is_bounded(compiling_device):
    model = declare(with_arena(compiling_device)).build()
    for n in range(100, 0, -1):
        model(noise(n, 6))
    ((runner,),) = model._runners.idle.values()
    assert len(runner._jobs) == 64


@pytest.mark.parametrize(
    "seed", deferred(pytest.mark.slow_on("cpu", "cuda-sim"), range(100, 116), keep=range(100, 104))
)
def test_ranges_and_fixed_sizes_change_no_result(compiling_device, seed):
    builder = dml.GraphBuilder("reference")
    data = declare_random_network(builder, seed, symbolic=True)
    general = builder.build()
    sizes = dict(zip("NHW", (data.shape[0], *data.shape[2:]), strict=True))
    if seed % 2:
        model = general.specialize(**sizes)
    else:
        model = builder.build(
            profiles=[dml.Profile({k: (n, 2 * n, 2 * n) for k, n in sizes.items()})]
        )
    for result, reference in zip(model.to(compiling_device)(data), general(data), strict=True):
        assert_close(result, reference)


@pytest.mark.parametrize("steps", deferred(pytest.mark.slow_on("cuda-sim"), [1, 3], keep=[3]))
def test_a_loop_takes_a_range_or_a_fixed_count(device, steps):
    builder = dml.GraphBuilder(device)
    x = builder.input("x", ["T", 2, 4])
    builder.output("y", dml.lstm(x, noise(1, 12, 4), noise(1, 12, 3)).sequence)
    data, model = noise(steps, 2, 4), builder.build(profiles=[dml.Profile(T=(1, 2, 3))])
    reference = builder.outputs["y"].eval(data)
    assert_close(model(data), reference)
    assert_close(model.specialize(T=steps)(data), reference)


@pytest.mark.parametrize(
    ("arguments", "symbols", "phrase"),
    [
        ((), {"N": (1, 2)}, "(min, opt, max)"),
        ((), {"N": (3, 2, 4)}, "min <= opt <= max"),
        ((), {"N": (-1, 2, 4)}, "at least 0"),
        ((), {"N": (1, 2.5, 4)}, "integer"),
        (({"x": [(1, 6), (2,), (3, 6)]},), {}, "min <= opt <= max"),
        (([1, 2, 3],), {}, "a dict"),
        (({"N": (1, 2, 3)},), {"N": (4, 5, 6)}, "given twice"),
    ],
)
def test_an_impossible_profile_is_refused(arguments, symbols, phrase):
    with refused(dml.GraphDSLError, phrase):
        dml.Profile(*arguments, **symbols)


@pytest.mark.parametrize(
    ("profile", "phrase"),
    [
        (dml.Profile(), "no range for N"),
        (dml.Profile({"x": (2, 4, 6)}), "'x' needs three shapes"),
        (dml.Profile(N=1, M=1), "symbols are ['N'], and not ['M']"),
        (dml.Profile({"z": [(1,), (1,), (1,)]}), "inputs are ['x'], and not ['z']"),
        (dml.Profile({"x": [(2, 6), (4, 6), (6, 7)]}), "is [6, 7], but must be [2*N, 6]"),
        (dml.Profile({"x": [(2, 6), (3, 6), (6, 6)]}), "is [3, 6], but must be [2*N, 6]"),
        (dml.Profile({"x": [(2, 6), (4, 6), (6, 6)]}, N=(1, 2, 4)), "max of N 3"),
        ({"N": (1, 2, 3)}, "dml.Profile"),
    ],
)
def test_a_profile_must_fit_the_model(profile, phrase):
    with refused(dml.GraphDSLError, phrase):
        declare("reference", ["2*N", 6]).build(profiles=[profile])


def test_a_profile_whose_corner_breaks_an_operator_is_refused_at_build():
    builder = dml.GraphBuilder("reference")
    builder.output("y", dml.convolution(builder.input("x", [1, 1, "W"]), noise(1, 1, 5)))
    with refused(dml.ShapeError, "profile 1", "does not fit", "W = 4"):
        builder.build(profiles=[dml.Profile(W=(5, 6, 7)), dml.Profile(W=(4, 6, 7))])


def test_conditions_are_still_checked_inside_a_range(device):
    builder = dml.GraphBuilder(device)
    builder.output("y", builder.input("x", ["N"]).reshape(-1, 2))
    model = builder.build(profiles=[dml.Profile(N=(2, 4, 8))])
    with refused(dml.ShapeError, "reshape", "N = 5"):
        model(noise(5))


def test_a_specialized_model_is_static_and_has_its_own_weights(device):
    general = declare(device).build(profiles=[SMALL])
    general.bind({"w": -MATRIX})
    model = general.specialize(N=1)
    general.bind({"w": MATRIX})
    assert (repr(model), model.profiles) == ("<Model x[1, 6] -> y[1, 6]>", ())
    assert_close(model(noise(1, 6)), -expected(noise(1, 6)))
    with refused(dml.ShapeError, "must be [1, 6]"):
        model(noise(2, 6))


def test_specializing_some_symbols_keeps_the_ranges_of_the_rest():
    profiles = [dml.Profile(B=(1, 1, 2), N=(1, 2, 3)), dml.Profile(B=(3, 4, 5), N=(4, 5, 6))]
    model = declare("reference", ["B", "N", 6]).build(profiles=profiles).specialize(B=4)
    assert model.profiles == (dml.Profile(N=(4, 5, 6)),)
    assert_close(model.specialize(N=2)(noise(4, 2, 6)), expected(noise(4, 2, 6)))
    with refused(dml.ArgumentError, "symbols are ['N']"):
        model.specialize(B=1)
