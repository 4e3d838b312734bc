"""`check`: finds the first kernel whose numbers are wrong, and the operator to blame."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graphdsl.builder import GraphBuilder
from graphdsl.compiler.passes.binding_time import varying_tensors
from graphdsl.errors import ArgumentError
from graphdsl.graph.arguments import as_number
from graphdsl.graph.records import Operator, Source
from graphdsl.ir.interpreter import compute, interpret
from graphdsl.ir.primitives import Graph, Map, Primitive
from graphdsl.ir.tensor import FLOAT16, Array, Tensor, is_float
from graphdsl.runtime.accuracy import default_tolerance, relative_error
from graphdsl.runtime.model import Model
from graphdsl.runtime.stages import StageRun
from graphdsl.tools.check.report import CheckReport, KernelCheck
from graphdsl.tools.check.ties import error_beyond_ties, nudged, nudges
from graphdsl.tools.single_operator import SingleOperator, work_by_operator
from graphdsl.tools.workload import Workload, as_model, prepare_workload

_LARGEST_HALF = float(np.finfo(np.float16).max)

Arrays = dict[Tensor, Array]


class _Verdict(NamedTuple):
    """The fields of a `CheckReport` that say what is wrong."""

    problem: str | None
    operator: str | None
    message: str


class _Found(Exception):
    """Ends the run at the first kernel that is wrong. Its arguments are a verdict and that name."""


def check(
    model: Model | GraphBuilder,
    inputs: Any = None,
    *,
    sizes: Mapping[str, int] | None = None,
    tolerance: float | None = None,
) -> CheckReport:
    """Run a model one kernel at a time, and compare each kernel with the NumPy reference.

    The reference is given the kernel's own inputs, so earlier errors do not count against it. The
    report names the first operator that diverges, overflows half precision or makes a NaN. Only
    the side that each branch takes is checked, and every round of a loop.

    Without `inputs`, sample data is generated, at `sizes` for a symbolic model. The `tolerance` on
    the relative error is 1e-4, or 1e-2 where there is lower precision. A number that is that near
    a tie may be rounded either way.
    """
    if tolerance is not None and not as_number(tolerance, "tolerance") >= 0:
        raise ArgumentError(f"tolerance must be 0 or more, not {tolerance}")
    workload = prepare_workload(as_model(model), inputs, sizes)
    if tolerance is None:
        tolerance = default_tolerance(workload.engine.network.graph, workload.engine.precision)
    with np.errstate(all="ignore"):
        return _Checker(workload, float(tolerance)).report()


class _Checker:
    """Checks each stage that a run takes, and then the whole run."""

    def __init__(self, workload: Workload, tolerance: float) -> None:
        self.workload, self.tolerance = workload, tolerance
        self._checked: dict[str, KernelCheck] = {}
        self._subjects: dict[Tensor, Source | Operator] = {}
        for each in workload.engine.network.declarations:
            made = [x for primitive in each.primitives for x in primitive.outputs]
            made += [each.subject.buffer] if isinstance(each.subject, Source) else []
            self._subjects |= dict.fromkeys([*made, *each.results.values()], each.subject)

    def report(self) -> CheckReport:
        try:
            last = _StageChecker(self, self.workload.trace(self._check_stage))
            self._check_kernels(last)
        except _Found as found:
            verdict, kernel = found.args
            return self._report(verdict, kernel, {})
        return self._compare_outputs(last)

    def blame(self, problem: str, tensor: Tensor, text: str) -> _Verdict:
        """Blame the operator or source that gives `tensor`, whose name goes in `text`'s `{}`."""
        subject = self._subjects[tensor]
        who = subject if isinstance(subject, Operator) else f"the {subject.role} {subject.name!r}"
        return _Verdict(problem, subject.name, text.format(who))

    def _check_stage(self, run: StageRun) -> None:
        self._check_kernels(_StageChecker(self, run))

    def _check_kernels(self, stage: "_StageChecker") -> None:
        """Check a stage's kernels. One that a loop repeats keeps its largest error."""
        for kernel, verdict in stage.kernels():
            earlier = self._checked.get(kernel.name)
            if verdict:
                self._checked.pop(kernel.name, None)
                self._checked[kernel.name] = kernel
                raise _Found(verdict, kernel.name)
            if not earlier or (kernel.error or 0) > (earlier.error or 0):
                self._checked[kernel.name] = kernel

    def _compare_outputs(self, last: "_StageChecker") -> CheckReport:
        """Compare a whole run with the reference, as errors that each pass may still add up."""
        workload, network = self.workload, self.workload.engine.network
        found, expected = workload.run(), workload.run_on_reference()

        def errors_of(outputs: Sequence[Array]) -> dict[str, float]:
            measured = map(relative_error, outputs, expected)
            by_tensor = dict(zip(network.graph.outputs, measured, strict=True))
            return {name: by_tensor[tensor] for name, tensor in network.results.items()}

        errors, ties = errors_of(found), []
        # A step at a tie causes others in later layers, so only their size can be foreseen. They
        # excuse nothing unless the run repeats what the kernels gave when they were checked.
        if max(errors.values(), default=0) > self.tolerance and last.gave(found):
            changes = (partial(nudged, factor=x) for x in nudges(network.graph, self.tolerance))
            ties = [errors_of(workload.run_on_reference(x)) for x in changes]
        verdict = _Verdict(None, None, "every kernel agrees with the reference")
        for name, error in errors.items():
            if not error <= self.tolerance + sum(x[name] for x in ties if np.isfinite(x[name])):
                text = "no kernel is wrong alone, but together they make {} differ by "
                verdict = self.blame("diverges", network.results[name], f"{text}{error:.1e}")
                break
        return self._report(verdict, None, errors)

    def _report(
        self, verdict: _Verdict, kernel: str | None, outputs: Mapping[str, float]
    ) -> CheckReport:
        problem, operator, message = verdict
        device, checked = str(self.workload.engine.device), tuple(self._checked.values())
        return CheckReport(
            device, self.tolerance, problem, operator, kernel, message, checked, outputs
        )


class _StageChecker:
    def __init__(self, checker: _Checker, run: StageRun) -> None:
        self._run, self._graph, self._engine = run, run.graph, checker.workload.engine
        self._tolerance, self._blame = checker.tolerance, checker.blame
        self._known = checker.workload.sources(run)
        """The sources, and what the device has computed so far. The reference starts from these."""
        primitives = self._graph.primitives
        self._producers = {x: i for i, each in enumerate(primitives) for x in each.outputs}
        """For each computed tensor, the position of its primitive in the graph."""

    def kernels(self) -> Iterator[tuple[KernelCheck, _Verdict | None]]:
        """Yield each kernel's error, and what is wrong with it if anything is."""
        for name, operators, results in self._launches():
            needed, expected = self._reference(list(results))
            found = {x: expected[x] if array is None else array for x, array in results.items()}
            errors = {x: self._error(x, array, expected[x], needed) for x, array in found.items()}
            verdicts = (self._diagnose(x, y, errors[x], needed, expected) for x, y in found.items())
            checked = KernelCheck(name, operators, max(errors.values(), default=None))
            yield checked, next(filter(None, verdicts), None)
            self._known |= found

    def gave(self, outputs: Sequence[Array]) -> bool:
        """Whether the kernels, which have all been launched, led to these outputs."""
        known = self._reference([x for x in self._graph.outputs if x not in self._known])[1]
        pairs = zip(outputs, self._graph.outputs, strict=True)
        return all(relative_error(array, known[x]) <= self._tolerance for array, x in pairs)

    def _error(
        self, tensor: Tensor, found: Array, expected: Array, needed: list[Primitive]
    ) -> float:
        """Return a stored tensor's error. If that is too large, leave out what ties explain."""
        error, graph = relative_error(found, expected), Graph((), (), tuple(needed), (tensor,))
        if error <= self._tolerance or not (factors := nudges(graph, self._tolerance)):
            return error
        others = [interpret(nudged(graph, x), self._known, self._run.sizes)[0] for x in factors]
        return error_beyond_ties(found, expected, others)

    def _launches(self) -> Iterator[tuple[str, tuple[str, ...], Mapping[Tensor, Array | None]]]:
        """Launch each kernel, and yield its name, its operators and the tensors that it stored.

        The reference device has no kernels, so there each operator is yielded, with None as data.
        """
        stage, probe = self._run.compiled, self._run.probe()
        if not probe or not stage.program.compiled:  # Only look for NaN and overflow.
            for work in work_by_operator(self._graph, self._engine.network):
                if work.name:
                    yield work.name, (work.name,), dict.fromkeys(work.results)
            return
        plan, sizes = stage.program.compiled.running, self._run.program_sizes
        # A profile's graph is a copy of the stage's, with tensors of its own.
        pairs = zip(stage.graph.primitives, self._graph.primitives, strict=True)
        originals = {
            x: y
            for a, b in pairs
            for x, y in zip(a.outputs, b.outputs, strict=True)
            if y not in self._graph.loop_steps
        }
        launches, kernels = [number for number, _ in plan.launches(sizes)], stage.kernels
        last = {number: launch for launch, number in enumerate(launches)}
        for launch, number in enumerate(launches):
            probe.launch(launch)
            if last[number] == launch:
                results = {}
                for tensor, place in plan.results[number].items():
                    if tensor in originals:
                        buffer = {place.tensor: probe.read(place.tensor)}
                        (array,) = compute(Map("", (tensor,), (place,)), buffer, sizes)
                        results[originals[tensor]] = array
                yield kernels[number].name, kernels[number].operators, results

    def _reference(self, tensors: Sequence[Tensor]) -> tuple[list[Primitive], Arrays]:
        """Compute `tensors` on the reference, from what is known.

        Return the primitives that this took, and their results together with what was known.
        """
        places: set[int] = set()
        pending = [x for x in tensors if x in self._producers]
        while pending:
            if (place := self._producers[pending.pop()]) not in places:
                places.add(place)
                pending += [x for x in self._graph.primitives[place].inputs if x not in self._known]
        needed = [self._graph.primitives[place] for place in sorted(places)]
        outside = [x for x in needed if x.outputs[0] not in self._graph.loop_steps]
        outputs = tuple(tensor for primitive in outside for tensor in primitive.outputs)
        arrays = interpret(Graph((), (), tuple(needed), outputs), self._known, self._run.sizes)
        return needed, self._known | dict(zip(outputs, arrays, strict=True))

    def _diagnose(
        self, tensor: Tensor, found: Array, error: float, needed: list[Primitive], expected: Arrays
    ) -> _Verdict | None:
        """Say what is wrong with a tensor that a kernel stored as `found`, or return None."""
        touched = (x for primitive in needed for x in (*primitive.inputs, *primitive.outputs))
        values = {x: expected[x] for x in touched if x in expected and is_float(x.dtype)}
        if np.isnan(expected[tensor]).any():
            first = next((x for x, array in values.items() if np.isnan(array).any()), tensor)
            return self._overflow(values) or self._blame("nan", first, "{} gives NaN")
        is_suspect = tensor.dtype == FLOAT16 or not error <= self._tolerance
        if is_suspect and not np.isfinite(found).all() and (overflow := self._overflow(values)):
            return overflow
        if error <= self._tolerance:
            return None
        culprit = self._first_diverging_unfused(needed, expected) or tensor
        if np.isnan(found).any():
            return self._blame("nan", culprit, "{} gives NaN, and the reference does not")
        return self._blame("diverges", culprit, f"{{}} differs from the reference by {error:.1e}")

    def _overflow(self, values: Arrays) -> _Verdict | None:
        """Blame the first tensor that is, or on CUDA may be, stored as float16 and does not fit."""
        engine = self._engine
        narrows = engine.precision == "float16" and engine.device.name.startswith("cuda")
        # A large weight or constant is to blame only if nothing that is computed from it is.
        for tensor, array in sorted(values.items(), key=lambda x: x[0] not in self._producers):
            if tensor.dtype == FLOAT16 and np.isinf(array).any():
                if tensor not in self._known:
                    return self._blame("overflow", tensor, "{} overflows half precision")
            elif (
                narrows
                and (most := np.abs(array[np.isfinite(array)]).max(initial=0)) > _LARGEST_HALF
            ):
                text = (
                    f"{{}} overflows half precision: it reaches {most:.3g}, and half ends at 65,504"
                )
                return self._blame("overflow", tensor, text)
        return None

    def _first_diverging_unfused(self, needed: list[Primitive], expected: Arrays) -> Tensor | None:
        """Compile a fused kernel's operators one by one, and return the first wrong result."""
        varying, fused = varying_tensors(self._graph), {x.operator for x in needed}
        for work in work_by_operator(self._graph, self._engine.network):
            if not work.name or work.name not in fused:
                continue
            wanted = [*work.operands, *work.results]
            arrays = self._reference([x for x in wanted if x not in self._known])[1] | expected
            single = SingleOperator(self._engine, work, arrays, varying, self._run.sizes)
            for tensor, array in single.results.items():
                if not relative_error(array, arrays[tensor]) <= self._tolerance:
                    return tensor
        return None
