"""`build(tune=True)`, with injected timings."""

import json
import pickle
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

import graphdsl as dml
import graphdsl.cache as cache
from graphdsl.backends.cuda.backend import CudaProgram
from graphdsl.compiler.target import Decision
from graphdsl.runtime import candidates, tuning
from graphdsl.runtime.device import backend_of
from graphdsl.runtime.model import engine_of
from tests.support import assert_close, missing, noise


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Two candidates for each product. `seconds` and `wrong` go by (product, candidate)."""
    try:
        device = dml.Device("cuda-sim")
    except dml.DeviceError as error:
        missing(str(error))
    bench = SimpleNamespace(device=device, seconds={}, wrong=set(), jitter=0, run=None, probes=0)
    real_probe, real_path = CudaProgram.probe, cache._path

    def probe(program, *arguments):
        bench.probes += 1
        real, picks = real_probe(program, *arguments), list(enumerate(picked(program.compiled)))
        operators = [decision.operator for decision in program.compiled.decisions]
        times = {operators[x]: bench.seconds.get((x, pick), 1.0) for x, pick in picks}
        # The first kernel of an operator takes all of its time.
        launches = np.array([times.pop(x.anchor, 0) for x in program.compiled.running.kernels])
        jitters = iter([0, bench.jitter, -bench.jitter] * 100)
        is_default = not any(pick for _, pick in picks)
        return SimpleNamespace(
            read=lambda buffer: real.read(buffer) * (1.01 if bench.wrong & set(picks) else 1),
            time_launches=lambda: launches + next(jitters),
            time_run=lambda: sum(launches) if is_default else bench.run or sum(launches),
        )

    def path(key, section):
        real = real_path(key, section)
        return tmp_path / section / real.name if section == "tuning" else real

    monkeypatch.setattr(CudaProgram, "probe", probe)
    monkeypatch.setattr(cache, "_path", path)
    monkeypatch.setattr(candidates, "_MOST_CANDIDATES", 2)
    return bench


def picked(compiled):
    """For each product, 0 for the default and else the number of its candidate."""
    return [
        [x.options[0], *candidates.shortlist(x.options)].index(x.chosen) for x in compiled.decisions
    ]


def picks_of(model, profile=0):
    return picked(engine_of(model).programs[profile].compiled)


def tuned(device, rows=20, **options):
    builder = dml.GraphBuilder(device)
    hidden = dml.activation_relu(builder.input("x", [rows, 24]) @ noise(24, 40))
    builder.output("y", hidden @ builder.weight("w", noise(40, 16)))
    return builder.build(tune=True, **options)


def assert_right(model):
    x = noise(20, 24, seed=3)
    assert_close(model(x), np.maximum(x @ noise(24, 40), 0) @ noise(40, 16))


def saved_tuning(model, path):
    model.save(path)
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("model.json")).get("tuning")


def test_each_product_gets_its_own_fastest_candidate_quietly(bench, capfd):
    bench.seconds = {(0, 1): 0.5, (0, 2): 0.7, (1, 1): 3, (1, 2): 0.8}
    model = tuned(bench.device)
    assert picks_of(model) == [1, 2]
    assert_right(model)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("seconds", "jitter"), [(0.99, 0), (0.8, 0.3)])
def test_a_gain_within_the_noise_keeps_the_default(bench, seconds, jitter):
    bench.seconds, bench.jitter = {(0, 1): seconds}, jitter
    assert picks_of(tuned(bench.device)) == [0, 0]


def test_winners_that_slow_the_whole_run_are_dropped(bench):
    bench.seconds, bench.run = {(0, 1): 0.5}, 2.1
    assert picks_of(tuned(bench.device)) == [0, 0]


def test_a_wrong_candidate_is_reported_and_spoils_no_other(bench):
    bench.seconds, bench.wrong = {(0, 1): 0.1, (0, 2): 0.7, (1, 1): 0.5}, {(0, 1)}
    with pytest.warns(RuntimeWarning, match="left out.*changes the result by 1.0e-02") as caught:
        assert picks_of(tuned(bench.device)) == [2, 1]
    assert len(caught) == 1


def test_a_warm_cache_times_nothing_and_a_damaged_one_is_mended(bench, tmp_path):
    bench.seconds = {(0, 2): 0.5}
    tuned(bench.device)
    for damage in (False, True, False):
        bench.probes = 0
        for entry in (tmp_path / "tuning").iterdir() if damage else ():
            entry.write_bytes(entry.read_bytes()[:-1])
        assert picks_of(tuned(bench.device)) == [2, 0]
        assert bool(bench.probes) == damage


def test_the_simulators_winners_are_not_a_real_clocks(bench):
    bench.seconds = {(0, 2): 0.5}
    tuned(bench.device)
    bench.seconds, backend_of(bench.device).clock = {}, "CUDA events"
    assert picks_of(tuned(bench.device)) == [0, 0]


def test_choices_travel_with_the_model_and_not_the_cache(bench, tmp_path):
    bench.seconds = {(0, 1): 0.5, (1, 2): 0.5}
    model = tuned(bench.device)
    assert list(saved_tuning(model, tmp_path / "model")) == ["simulated sm_90"]
    copies = [
        dml.load(tmp_path / "model", bench.device),
        pickle.loads(pickle.dumps(model)),
        model.to("reference").to(bench.device),
        model.specialize(),
    ]
    assert [picks_of(copy) for copy in copies] == [[1, 2]] * 4
    assert picks_of(tuned(bench.device).to("cpu")) == [0, 0]


def test_specializing_keeps_choices_at_the_sizes_that_were_timed(bench):
    bench.seconds = {(0, 1): 0.5}
    model = tuned(bench.device, "N", profiles=[dml.Profile(N=(1, 20, 32))])
    first, same, other = (
        engine_of(x).decisions()[0] for x in (model, model.specialize(N=20), model.specialize(N=3))
    )
    assert same.chosen == first.chosen != first.options[0]
    assert other.chosen == other.options[0]


def test_stale_choices_are_dropped(bench, tmp_path):
    bench.seconds = {(0, 1): 0.5, (1, 2): 0.5}
    model = tuned(bench.device)
    choices = engine_of(model).tuning["simulated sm_90"]
    first, second = choices
    choices[first], choices["an older version's"] = "0 no such tile", choices[second]
    loaded = pickle.loads(pickle.dumps(model))
    assert picks_of(loaded) == [0, 2]
    assert saved_tuning(loaded, tmp_path / "m") == {"simulated sm_90": {second: choices[second]}}


def test_it_works_with_real_timings_on_every_device(device, monkeypatch, tmp_path):
    monkeypatch.setattr(
        cache,
        "read",
        lambda key, section, read=cache.read: None if section == "tuning" else read(key, section),
    )
    monkeypatch.setattr(candidates, "_MOST_CANDIDATES", 2)
    assert_right(tuned(device))


def test_an_untuned_model_saves_no_tuning(tmp_path):
    assert saved_tuning(tuned("reference"), tmp_path / "model") is None


def test_sizes_that_cannot_be_guessed_ask_for_a_profile(bench):
    builder = dml.GraphBuilder(bench.device)
    rows = dml.slice(builder.input("x", ["N", 24]), [0, 0], [200, 24], [1, 1])
    builder.output("y", rows @ noise(24, 40))
    with pytest.raises(dml.ShapeError, match="tune=True needs a profile"):
        builder.build(tune=True)


def test_a_terminal_shows_progress(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with tuning._progress("Tuning", 4) as advance:
        advance()
    assert "25%" in capsys.readouterr().err


def test_candidates_are_more_varied_than_the_top_of_the_ranking(cuda_device):
    builder = dml.GraphBuilder(cuda_device)
    builder.output("y", dml.convolution(builder.input("x", [1, 32, 28, 28]), noise(64, 32, 3, 3)))
    options = engine_of(builder.build(precision="float16")).decisions()[0].options
    chosen = candidates.shortlist(options)

    def twins(group):
        return sum(candidates._differences(a, b) == 1 for a in group for b in group)

    assert len({options[0], *chosen}) == 13
    assert {x.form for x in [options[0], *chosen]} == {x.form for x in options}
    assert twins(chosen) < twins(options[1:13])


def test_an_operator_pays_for_its_finishing_kernel_and_for_what_it_fails_to_fuse():
    decisions = [Decision(name, name.upper(), (), None) for name in "ab"]
    fused = [("a", ("a", "norm")), ("b", ("norm", "b")), ("pool", ("pool",))]
    split = [fused[0], ("", ("norm",)), ("b", ("b",)), ("b", ("b",)), fused[2]]
    assert candidates.time_shares(fused, split, decisions) == {"A": [1, 0, 0], "B": [0, 1, 0]}
    assert candidates.time_shares(split, fused, decisions) == {
        "A": [1, 0, 0, 0, 0],
        "B": [0, 1, 1, 1, 0],
    }


def test_every_stage_is_tuned(bench):
    builder = dml.GraphBuilder(bench.device)
    x, w = builder.input("x", [20, 24]), builder.weight("w", noise(24, 24) / 5)
    looped, _ = dml.scan(lambda y, _: (y @ w, None), x, length=2)
    builder.output("y", looped[: dml.size_from((x[:, 0] > 0).sum())] @ noise(24, 16))
    bench.seconds = {(0, 1): 0.5}
    model, x = builder.build(tune=True), noise(20, 24)
    for each in (model, pickle.loads(pickle.dumps(model))):
        picks = [pick for x in engine_of(each).stages[0] for pick in picked(x.program.compiled)]
        assert picks == [1, 1]
    expected = x @ (noise(24, 24) / 5) @ (noise(24, 24) / 5) @ noise(24, 16)
    assert_close(model(x), expected[: (x[:, 0] > 0).sum()])
