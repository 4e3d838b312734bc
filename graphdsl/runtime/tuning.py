"""`build(tune=True)`: times other ways to compute each contraction, and keeps the fastest.

Each round compiles the whole graph with every contraction at its next candidate, so a candidate is
timed with what is fused into it, and a network needs no more rounds than one layer does.
"""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

import graphdsl.cache as cache
from graphdsl.backends.interface import Probe
from graphdsl.compiler.target import Choices, Decision
from graphdsl.errors import DeviceError, OutOfMemoryError, ShapeError
from graphdsl.graph.records import Source
from graphdsl.ir.specialization import specialize
from graphdsl.ir.tensor import Array
from graphdsl.runtime.accuracy import default_tolerance, relative_error
from graphdsl.runtime.candidates import Launch, shortlist, time_shares
from graphdsl.runtime.device import backend_of
from graphdsl.runtime.engine import Engine
from graphdsl.runtime.sample_inputs import sample_input, sample_weight
from graphdsl.runtime.stages import CompiledStage

_REPEATS = 7
_LEAST_GAIN = 0.03


def tune(engine: Engine, weights: Mapping[Source, Array]) -> Choices:
    """Return the choices that beat the defaults, timing only those that are not in the cache."""
    backend = backend_of(engine.device)
    # Naming the clock keeps the simulator's results apart from those of the card it imitates.
    scope = f"{backend.description} by {backend.clock}"
    chosen: dict[str, str] = {}
    for profile, stage in ((x, y) for x, stages in enumerate(engine.stages) for y in stages):
        undecided: dict[str, Decision] = {}
        for key, decision in {x.key: x for x in stage.decisions}.items():
            if len(decision.options) > 1 and key not in chosen:
                name = (cache.read(f"{scope} {key}", "tuning") or b"").decode(errors="replace")
                if any(option.name == name for option in decision.options):
                    chosen[key] = name
                else:
                    undecided[key] = decision
        if undecided:
            winners = _Tuner(engine, profile, stage, weights, chosen).search([*undecided.values()])
            for key, decision in undecided.items():
                chosen[key] = winners.get(key, decision.options[0].name)
                cache.write(f"{scope} {key}", "tuning", chosen[key].encode())
    defaults = {x.key: x.options[0].name for x in engine.decisions()}
    return {key: name for key, name in chosen.items() if name != defaults[key]}


def inherited_choices(old: Engine, new: Engine) -> Choices:
    """Carry tuned choices over to a specialised engine, for profiles with the same opt sizes.

    Fixing a symbol changes the decisions' keys, so they are matched by operator instead.
    """
    timed = {frozenset(old.opt_sizes(x).items()): x for x in range(len(old.profiles))}
    choices = {}
    for profile in range(len(new.profiles)):
        if (source := timed.get(frozenset(new.opt_sizes(profile).items()))) is not None:
            before, after = _by_place(old.decisions(source)), _by_place(new.decisions(profile))
            for place, decision in before.items():
                if decision.chosen != decision.options[0] and place in after:
                    choices[after[place].key] = decision.chosen.name
    return choices


def _by_place(decisions: Sequence[Decision]) -> dict[tuple[str, int], Decision]:
    groups = itertools.groupby(decisions, lambda decision: decision.operator)
    return {(name, number): x for name, group in groups for number, x in enumerate(group)}


@dataclass(frozen=True)
class _Trial:
    """The graph compiled with some choices, and its outputs on the sample inputs."""

    choices: Choices
    probe: Probe
    launches: Sequence[Launch]
    outputs: Sequence[Array]


class _Tuner:
    """Times candidates against a stage's default plan, at one profile's opt sizes."""

    def __init__(
        self,
        engine: Engine,
        profile: int,
        stage: CompiledStage,
        weights: Mapping[Source, Array],
        settled: Choices,
    ) -> None:
        self._engine, self._settled = engine, dict(settled)
        # Index checks are off, as sample indices may be out of range.
        self._graph = specialize(stage.graph, {}, checks=False)
        self._decisions = stage.decisions
        sizes, graph = engine.opt_sizes(profile), stage.stage.graph
        try:
            engine.signature.check(sizes)
        except ShapeError as error:
            raise ShapeError(f"tune=True needs a profile to say what to time: {error}") from None
        self._sizes = engine.compiled_sizes(profile, sizes)
        arrays = [sample_input(buffer, sizes) for buffer in graph.inputs]
        if count := len(stage.graph.carries):
            arrays[-count:] = engine.layout.with_room(arrays[-count:], sizes)
        self._inputs = arrays
        given = {source.buffer: array for source, array in weights.items()}
        self._weights = [given[x] if x in given else sample_weight(x) for x in graph.weights]
        self._tolerance = default_tolerance(graph, engine.precision)
        self._default = self._run_trial({})

    def search(self, undecided: Sequence[Decision]) -> Choices:
        """Return each decision's fastest candidate, or none if together they slow the run."""
        lists = {decision.key: shortlist(decision.options) for decision in undecided}
        rounds = max(map(len, lists.values()))
        winners: dict[str, str] = {}
        ratios: dict[str, float] = {}
        with _progress(f"Tuning for {self._engine.device}", rounds + 1) as advance:
            for turn in range(rounds):
                choices = {key: x[turn].name for key, x in lists.items() if turn < len(x)}
                for trial in self._valid_trials(choices):
                    for key, ratio in self._gains(trial).items():
                        if ratio < ratios.get(key, 1):
                            winners[key], ratios[key] = choices[key], ratio
                advance()
            final = self._checked(winners) if winners else None
            return winners if isinstance(final, _Trial) and self._is_no_slower(final) else {}

    def _run_trial(self, choices: Choices) -> _Trial:
        backend, precision = backend_of(self._engine.device), self._engine.precision
        program = backend.compile(self._graph, precision, {**self._settled, **choices})
        (prepared,) = backend.prepare([program], self._weights)
        probe = program.probe(self._sizes, prepared, self._inputs)
        assert probe and program.compiled
        plan = program.compiled.running
        kernels = (plan.kernels[number] for number, _ in plan.launches(self._sizes))
        launches = [(kernel.anchor, kernel.operators) for kernel in kernels]
        return _Trial(choices, probe, launches, [probe.read(x) for x in plan.outputs])

    def _checked(self, choices: Choices) -> _Trial | str:
        """Return a trial that gives the default's outputs, or else the reason why it does not."""
        try:
            trial = self._run_trial(choices)
        except OutOfMemoryError:
            return "it needs more memory than is free"
        except DeviceError as failure:
            return str(failure)
        error = max(map(relative_error, trial.outputs, self._default.outputs))
        return trial if error <= self._tolerance else f"it changes the result by {error:.1e}"

    def _valid_trials(self, choices: Choices) -> Iterator[_Trial]:
        """Yield one trial of all the choices, or bisect them to leave out those that fail."""
        if isinstance(outcome := self._checked(choices), _Trial):
            yield outcome
        elif len(pairs := list(choices.items())) > 1:
            yield from self._valid_trials(dict(pairs[: len(pairs) // 2]))
            yield from self._valid_trials(dict(pairs[len(pairs) // 2 :]))
        else:
            operator = next(x.operator for x in self._decisions if x.key in choices)
            message = f"tuning left out the candidate {pairs[0][1]!r} for {operator!r}: {outcome}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _gains(self, trial: _Trial) -> dict[str, float]:
        """Return the ratio of new time to old, for each choice that wins by more than the noise."""
        default = self._default
        before, after = _interleaved(default.probe.time_launches, trial.probe.time_launches)
        old_shares = time_shares(default.launches, trial.launches, self._decisions)
        new_shares = time_shares(trial.launches, default.launches, self._decisions)
        gains = {}
        for key in trial.choices:
            old, new = before @ old_shares[key], after @ new_shares[key]
            noise = _interquartile_range(old) + _interquartile_range(new)
            if np.median(old) - np.median(new) > max(noise, _LEAST_GAIN * np.median(old)):
                gains[key] = float(np.median(new) / np.median(old))
        return gains

    def _is_no_slower(self, trial: _Trial) -> bool:
        before, after = _interleaved(self._default.probe.time_run, trial.probe.time_run)
        return bool(np.median(after) <= np.median(before))


def _interleaved(*timers: Callable[[], object]) -> list[Array]:
    """Return each timer's samples, after a warm-up. Interleaving them cancels clock drift."""
    turns = [[timer() for timer in timers] for _ in range(_REPEATS + 1)]
    return [np.array(times) for times in zip(*turns[1:], strict=True)]


def _interquartile_range(times: Array) -> float:
    return float(np.percentile(times, 75) - np.percentile(times, 25))


@contextlib.contextmanager
def _progress(title: str, steps: int) -> Iterator[Callable[[], None]]:
    from rich.console import Console  # Slow to load, and only tuning needs it.
    from rich.progress import Progress

    console = Console(stderr=True)
    if not console.is_terminal or console.is_jupyter:
        yield lambda: None
        return
    with Progress(console=console, transient=True, auto_refresh=False) as bar:
        task = bar.add_task(title, total=steps)
        # A thread that redrew it would disturb the timings.
        yield lambda: bar.update(task, advance=1, refresh=True)
