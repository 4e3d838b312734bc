"""What a model and its contexts share, and the path that every run takes."""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphdsl.backends.interface import Call, KernelInfo, Program
from graphdsl.compiler.target import Choices, Decision
from graphdsl.errors import ArgumentError, ArgumentTypeError
from graphdsl.garbage import collecting_rarely
from graphdsl.graph.arguments import as_mapping
from graphdsl.graph.operator_graph import Network
from graphdsl.graph.records import Source
from graphdsl.graph.schedule import Stage, each_action, schedule_of
from graphdsl.ir.evaluation import Sizes, Solution
from graphdsl.ir.forking import freed_by_fork
from graphdsl.ir.index import Symbol
from graphdsl.ir.primitives import Precision
from graphdsl.ir.shapes import estimate
from graphdsl.ir.size_limits import expect_graph_in_limits
from graphdsl.ir.specialization import specialize
from graphdsl.ir.tensor import Array, Tensor
from graphdsl.limits import reporting_exhaustion
from graphdsl.runtime.arrays import allocate, as_destination, as_input, by_position
from graphdsl.runtime.device import Device, backend_of, is_debugging
from graphdsl.runtime.manifest import Tuning
from graphdsl.runtime.prelude import Prelude
from graphdsl.runtime.profiles import Ranges, nearest, resolve
from graphdsl.runtime.runners import Runners
from graphdsl.runtime.signature import Signature
from graphdsl.runtime.stages import CompiledStage, StageRun
from graphdsl.runtime.state_dict import listed
from graphdsl.runtime.state_layout import StateLayout
from graphdsl.runtime.state_store import StateStore
from graphdsl.runtime.weights import ListedWeights, Weights

_CACHED_SHAPES = 64


class Engine:
    """A network compiled to one program for each profile and stage, with its current weights."""

    @reporting_exhaustion("build the model")
    @collecting_rarely()
    def __init__(
        self,
        network: Network,
        device: Device,
        precision: Precision,
        profiles: Any = (),
        fixed: Sizes | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        self.network, self.device, self.precision = network, device, precision
        self.schedule = schedule = schedule_of(network)
        self.signature = signature = Signature(network, schedule, fixed or {})
        signature.check(signature.fixed)
        expect_graph_in_limits(network.graph, signature.fixed)
        self.declared_profiles = resolve(profiles, network, signature)
        self.profiles = self.declared_profiles or (Ranges({}),)
        backend = backend_of(device)
        self.layout = StateLayout(network, schedule.last.graph, signature, self.profiles)
        others = dict(tuning or {})
        own = others.pop(backend.description, {})
        # Keys name the hardware, so choices saved for the same CPU with other threads apply too.
        choices = {key: name for group in (*others.values(), own) for key, name in group.items()}
        self.stages = self._compile(choices)
        """For each profile, the stages that run on the device, in order."""
        self.programs = [stages[-1].program for stages in self.stages]
        """Each profile's last stage, which is most often its only one."""
        self._preludes = [
            Prelude(schedule, x, signature.fixed) for x in self.profiles if schedule.prelude
        ]
        taken = {x.key: x.chosen.name for x in self.decisions() if own.get(x.key) == x.chosen.name}
        self.tuning: Tuning = {**others, backend.description: taken} if taken else others
        """The tuned choices by device, less those of this device that did not apply."""
        self.lock = freed_by_fork(threading.RLock())
        self.arrays = Weights({})
        self._prepared: Mapping[Program, Any] | None = None
        self._closed = False
        self._runners: weakref.WeakSet[Runners] = weakref.WeakSet()
        self._is_debugging = is_debugging(device)
        self._gpu_array_type = backend.gpu_array_type
        self._output_names = list(signature.outputs)
        read = set(network.graph.inputs)
        self._read = [place for place, x in enumerate(signature.sources) if x.buffer in read]
        # The cache must not refer to the engine, or a dropped model would wait for the collector.
        self._solve = functools.lru_cache(_CACHED_SHAPES)(
            functools.partial(_solve, signature, self.profiles)
        )

    def decisions(self, profile: int | None = None) -> list[Decision]:
        chosen = self.stages if profile is None else [self.stages[profile]]
        return [x for stages in chosen for stage in stages for x in stage.decisions]

    def kernels(self, profile: int) -> list[KernelInfo]:
        """Return the kernels of every stage. Those of several are named like `stage_0.map_1`."""
        return [x for stage in self.stages[profile] for x in stage.kernels]

    def opt_sizes(self, profile: int) -> Sizes:
        """Return the sizes that a profile's kernels are optimised for, with those from data."""
        symbols = (*self.signature.symbols, *sorted(self.schedule.sizes_from_data, key=str))
        typical: Sizes = {symbol: estimate(symbol) for symbol in symbols}
        return {**typical, **self.profiles[profile].sizes_at("opt"), **self.signature.fixed}

    def choose_sizes(self, given: Mapping[str, int]) -> tuple[int, Sizes]:
        """Return the profile nearest to `given`, and `given` completed with its opt sizes."""
        from_data = sorted(self.schedule.sizes_from_data, key=str)
        sizes = self.signature.named(given, *from_data)
        profile = nearest(self.profiles, sizes)
        self.signature.check({**sizes, **self.signature.fixed})
        opt = self.opt_sizes(profile)
        return profile, {x: sizes.get(x, opt[x]) for x in (*self.signature.symbols, *from_data)}

    def compiled_sizes(self, profile: int, sizes: Sizes) -> Sizes:
        """Return the values of a program's symbols for a run with no context, such as a probe."""
        return self.profiles[profile].compiled_sizes(
            {**sizes, **self.layout.least_capacities(sizes)}
        )

    def with_choices(self, choices: Choices) -> "Engine":
        """Return an engine recompiled with these choices and no weights, or this one if none."""
        if not choices:
            return self
        description = backend_of(self.device).description
        tuning = {**self.tuning, description: {**self.tuning.get(description, {}), **choices}}
        profiles, fixed = [x.as_profile() for x in self.declared_profiles], self.signature.fixed
        return Engine(self.network, self.device, self.precision, profiles, fixed, tuning)

    def replace_weights(self, changes: dict[Source, Any]) -> None:
        """Set some weights, and prepare them all once every one that is needed has a value.

        A change is an array, or a function that reads one when it is needed. This empties
        `changes`, so that an array that nothing else holds is freed once it is packed. A run reads
        `_prepared` once, so it sees all of the old weights or all of the new.
        """
        with self.lock:
            self.expect_open()
            kept = {x for x in self.arrays if x not in changes}
            weights = Weights(
                {x: (self.arrays if x in kept else changes)[x] for x in (*self.arrays, *changes)}
            )
            changes.clear()
            by_buffer = {source.buffer: source for source in weights}
            if not all(buffer in by_buffer for buffer in self.network.graph.weights):
                self.arrays = weights.read_all()
                return
            needed = [by_buffer[buffer] for buffer in self.network.graph.weights]

            def release(place: int, unpacker: Callable[[], Array]) -> None:
                weights.release(source := needed[place], unpacker)
                if source in kept:  # It came from an earlier shard of a checkpoint.
                    self.arrays.release(source, unpacker)

            # A partial update tends to be repeated and needs every weight, so keep them unpacked.
            is_partial = self._prepared and not kept.isdisjoint(needed)
            programs = [x.program for stages in self.stages for x in stages]
            prepared = backend_of(self.device).prepare(
                programs, ListedWeights(weights, needed), None if is_partial else release
            )
            self._prepared, self.arrays = (
                dict(zip(programs, prepared, strict=True)),
                weights.read_all(),
            )

    def create_runners(self, only: int | None = None, *, keeps_state: bool = False) -> Runners:
        """Return a new pool. Declared profiles reserve their memory here, to fail before a run.

        Only a pool that `keeps_state` can run a model that has any.
        """
        largest = {
            x.program: ranges.compiled_sizes(ranges.sizes_at("max"))
            for number, ranges in enumerate(self.declared_profiles)
            for x in self.stages[number]
            if only in (None, number) and self.schedule.sizes_from_data.isdisjoint(x.stage.symbols)
        }
        runners = Runners(only, largest)
        if self.network.states:
            if not keeps_state:
                return runners
            pool = weakref.proxy(runners)  # A dropped context must not wait for the collector.
            storage = backend_of(self.device).create_storage()
            runners.state = StateStore(
                self.network,
                self.signature,
                self.profiles,
                self.layout,
                storage,
                lambda: pool.synchronize(),
            )
        for program in largest:
            runners.idle[program].append(runners.create(program))
        with self.lock:
            self._runners.add(runners)
        return runners

    def call(self, inputs: Sequence[Any], out: Any, runners: Runners, stream: Any = None) -> Any:
        """Run on inputs given by position, and return the output or a tuple of several."""
        needed = self.signature.sources
        if len(inputs) != len(needed):
            declared = self.network.inputs
            if len(inputs) != len(declared):
                names = list(self.signature.inputs)
                raise ArgumentTypeError(
                    f"the model takes the inputs {names}, but got {len(inputs)}"
                )
            by_source = dict(zip(declared, inputs, strict=True))
            inputs = [by_source[source] for source in needed]
        results = self._execute(inputs, out, runners, stream)
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, inputs: Any, out: Any, runners: Runners, stream: Any = None) -> dict[str, Any]:
        """Run on a dict of inputs, and return a dict of outputs."""
        results = self._execute(self.in_order(inputs), out, runners, stream)
        if len(results) == 1:
            return {self._output_names[0]: results[0]}
        return dict(zip(self._output_names, results, strict=True))

    def in_order(self, inputs: Any) -> list[Any]:
        """Check the names in a dict of inputs, and return its values in the signature's order."""
        if type(inputs) is dict and inputs.keys() == self.signature.inputs.keys():
            return [inputs[name] for name in self.signature.inputs]
        given = {} if inputs is None else as_mapping(inputs, "inputs")
        names = [source.name for source in self.network.inputs]
        if unknown := [name for name in given if name not in names]:
            raise ArgumentError(
                f"the model has no input {unknown[0]!r}; it has {listed(names) or 'none'}"
            )
        if missing := [name for name in self.signature.inputs if name not in given]:
            raise ArgumentError(f"there is no data for the inputs {missing}")
        return [given[name] for name in self.signature.inputs]

    def trace(
        self,
        profile: int,
        sizes: Sizes,
        inputs: Mapping[Tensor, Array],
        visit: Callable[[StageRun], Sequence[Array] | None],
    ) -> StageRun:
        """Take one run up to its last stage, on checked inputs and states, and return that stage.

        `visit` is called before each earlier stage, in each round of a loop. It may return the
        stage's outputs, and if it does not, the device computes them.
        """
        prepared, runners = self._prepared or self._refuse_to_run(), Runners(None, {})
        stages, values = {x.stage: x for x in self.stages[profile]}, dict(inputs)

        def met(stage: Stage, call: Call, arrays: Sequence[Array]) -> StageRun:
            found: Sizes = {Symbol(str(x)): size for x, size in call.sizes.items()}
            compiled, own, buffers = stages[stage], Solution({**sizes, **found}), list(arrays)
            if count := len(compiled.graph.carries):
                buffers[-count:] = self.layout.with_room(arrays[-count:], own)
            named = self.compiled_sizes(profile, own)
            return StageRun(compiled, own, arrays, named, buffers, prepared[compiled.program])

        def launch(stage: Stage, call: Call, arrays: Sequence[Array]) -> Sequence[Array]:
            if (results := visit(run := met(stage, call, arrays))) is not None:
                return results
            outputs = [allocate(*x) for x in call.outputs]
            return runners.run(run.compiled.program, call, run.weights, arrays, outputs, None, True)

        call, last = Call(self.profiles[profile].compiled_sizes(sizes), ()), self.schedule.last
        if self._preludes:
            call = self._preludes[profile].run(call, values, launch)
        return met(last, call, [values[x] for x in last.graph.inputs])

    def close(self) -> None:
        with self.lock:
            self._closed, self._prepared, self.arrays = True, None, Weights({})
            for runners in self._runners:
                runners.clear()

    def expect_open(self) -> None:
        if self._closed:
            raise ArgumentError("the model has been closed")

    def _compile(self, choices: Choices) -> list[list[CompiledStage]]:
        """Compile the profiles from the largest down, so that its packing of matrices is shared."""
        backend, last = backend_of(self.device), self.schedule.last
        actions = each_action(self.schedule.prelude)
        graphs = {x: x.graph for x in actions if isinstance(x, Stage) and not x.is_formula}
        graphs[last] = replace(last.graph, carries=self.layout.carries)
        stages: list[list[CompiledStage]] = [[] for _ in self.profiles]
        volumes = [math.prod(x.sizes_at("opt").values()) for x in self.profiles]
        for profile in sorted(range(len(volumes)), key=lambda x: -volumes[x]):
            sizes = {**self.signature.fixed, **self.profiles[profile].replacements}
            for number, (stage, general) in enumerate(graphs.items()):
                graph = specialize(general, sizes)
                program = backend.compile(graph, self.precision, choices)
                prefix = f"stage_{number}." if self.schedule.prelude else ""
                stages[profile].append(CompiledStage(stage, graph, program, prefix))
                shared = {x.packing: "" for x in stages[profile][-1].decisions if x.packing}
                choices = {**choices, **shared}
        return stages

    def _execute(
        self, given: Sequence[Any], out: Any, runners: Runners, stream: Any
    ) -> Sequence[Any]:
        """Check the arrays, and run them on an idle runner of the profile that fits their shapes.

        The loops are plain because each comprehension or strict `zip` adds 5% to a small call.
        """
        prepared = self._prepared or self._refuse_to_run()
        gpu: Any = self._gpu_array_type
        if stream is not None and not gpu:
            raise ArgumentError(f"stream= needs a CUDA device, but this is {self.device}")
        inputs, shapes, stays_on_gpu = [], [], False
        # Overlap is checked against the caller's own arrays, as a copy would hide it.
        in_use = list(given)
        for place, source in enumerate(self.signature.sources):
            inputs.append(array := as_input(source, given[place], gpu))
            shapes.append(tuple(array.shape))
            if type(array) is not np.ndarray:
                stays_on_gpu = True
            elif array is not given[place]:
                in_use.append(array)
        if state := runners.state:
            profile, call, outcome = state.prepare(shapes, runners.only)
        else:
            profile, call = self._solve(tuple(shapes), runners.only)
        read = inputs if len(self._read) == len(inputs) else [inputs[x] for x in self._read]
        if self._preludes:
            call, read = self._run_prelude(profile, call, prepared, read, runners, stream)

        buffers = None if out is None else by_position(out, self._output_names)
        outputs: list[Any] = []
        copies = []
        for place, output in enumerate(call.outputs):
            if buffers is None or (buffer := buffers[place]) is None:
                outputs.append(None if stays_on_gpu else allocate(*output))
                continue
            if type(buffer) is gpu and (buffer.shape, buffer.dtype) == output:
                outputs.append(buffer)
                continue
            view = as_destination(buffer, self._output_names[place], output, in_use, gpu)
            in_use.append(view)
            if type(view) is np.ndarray and not view.flags.carray:
                outputs.append(packed := allocate(*output))
                copies.append((view, packed))
            else:
                outputs.append(view)

        program, waits = self.programs[profile], self._is_debugging
        results = runners.run(program, call, prepared[program], read, outputs, stream, waits)
        runners.shapes = shapes

        if buffers is not None:
            for view, packed in copies:
                view[...] = packed
            if len(buffers) != 1 or buffers[0] is None:
                buffers = [results[place] if x is None else x for place, x in enumerate(buffers)]
            results = buffers
        if state:
            state.held = outcome
        return results

    def _run_prelude(
        self,
        profile: int,
        call: Call,
        prepared: Mapping[Program, Any],
        inputs: Sequence[Any],
        runners: Runners,
        stream: Any,
    ) -> tuple[Call, list[Any]]:
        """Run the stages before the last, and return that one's call and inputs."""
        programs, gpu = {x.stage: x.program for x in self.stages[profile]}, self._gpu_array_type
        values = dict(zip(self.network.graph.inputs, inputs, strict=False))
        for source in (x.source for x in self.network.states):
            if runners.state and source.buffer in self.schedule.read_early:
                values[source.buffer] = runners.state.read_prepared(source.name)

        def launch(stage: Stage, call: Call, inputs: Sequence[Any]) -> Sequence[Any]:
            pairs, program = zip(stage.graph.outputs, call.outputs, strict=True), programs[stage]
            outputs = [None if gpu and x not in stage.for_host else allocate(*y) for x, y in pairs]
            return runners.run(program, call, prepared[program], inputs, outputs, stream, True)

        call, count = self._preludes[profile].run(call, values, launch), len(self.network.states)
        needed = self.schedule.last.graph.inputs
        call = replace(call, outputs=call.outputs[:-count]) if count else call
        return call, [values[x] for x in needed[: len(needed) - count]]

    def _refuse_to_run(self) -> Mapping[Program, Any]:
        self.expect_open()
        used, weights = set(self.network.graph.weights), self.network.weights
        missing = [x.name for x in weights if x.buffer in used and x not in self.arrays]
        raise ArgumentError(
            f"there is no data for the weights [{listed(missing)}]; bind them first"
        )


def _solve(
    signature: Signature,
    profiles: Sequence[Ranges],
    shapes: Sequence[tuple[int, ...]],
    only: int | None,
) -> tuple[int, Call]:
    """Return the profile for these input shapes, and the sizes and outputs that they imply."""
    if signature.states:
        raise ArgumentError(
            f"the model has state ({listed(list(signature.states))}), which a context keeps "
            "between runs; make one with context = model.create_context(), and call that"
        )
    sizes = signature.solve(dict(zip(signature.inputs, shapes, strict=True)))
    profile = nearest(profiles, sizes, only)
    signature.check(sizes)
    return profile, Call(profiles[profile].compiled_sizes(sizes), signature.outputs_at(sizes))
