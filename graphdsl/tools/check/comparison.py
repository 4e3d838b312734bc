"""`check`: finds the first kernel whose numbers are wrong, and the operator to blame."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphdsl.builder import GraphBuilder
from graphdsl.compiler.passes.binding_time import varying_tensors
from graphdsl.errors import ArgumentError
from graphdsl.graph.arguments import as_number
from graphdsl.graph.records import Operator
from graphdsl.ir.interpreter import compute, interpret
from graphdsl.ir.primitives import Graph, Map, Primitive
from graphdsl.ir.tensor import FLOAT16, Array, Tensor, is_float
from graphdsl.runtime.accuracy import default_tolerance, relative_error
from graphdsl.runtime.model import Model
from graphdsl.tools.check.report import CheckReport, KernelCheck
from graphdsl.tools.single_operator import SingleOperator
from graphdsl.tools.workload import Workload, as_model, prepare_workload

_LARGEST_HALF = float(np.finfo(np.float16).max)

Arrays = dict[Tensor, Array]


class _Verdict(NamedTuple):
    """The fields of a `CheckReport` that say what is wrong."""

    problem: str | None
    operator: str | None
    message: str


def check(
    model: Model | GraphBuilder,
    inputs: Any = None,
    *,
    sizes: Mapping[str, int] | None = None,
    tolerance: float | None = None,
) -> CheckReport:
    """Run a model one kernel at a time, and compare each kernel with the NumPy reference.

    The reference is given the kernel's own inputs, so earlier errors do not count against it. The
    report names the first operator that diverges, overflows half precision or makes a NaN.

    Without `inputs`, sample data is generated, at `sizes` for a symbolic model. The `tolerance` on
    the relative error is 1e-4, or 1e-2 where there is lower precision.
    """
    if tolerance is not None and not as_number(tolerance, "tolerance") >= 0:
        raise ArgumentError(f"tolerance must be 0 or more, not {tolerance}")
    workload = prepare_workload(as_model(model), inputs, sizes)
    if tolerance is None:
        tolerance = default_tolerance(workload.engine.network.graph, workload.engine.precision)
    with np.errstate(all="ignore"):
        return _Checker(workload, float(tolerance)).report()


class _Checker:
    def __init__(self, workload: Workload, tolerance: float) -> None:
        self._workload, self._tolerance = workload, tolerance
        self._engine, self._graph = workload.engine, workload.engine.network.graph
        self._known = workload.sources()
        """The sources, and what the device has computed so far. The reference starts from these."""
        primitives = self._graph.primitives
        self._producers = {x: i for i, each in enumerate(primitives) for x in each.outputs}
        """For each computed tensor, the position of its primitive in the graph."""
        self._declarations = {x.subject.name: x for x in self._engine.network.declarations}

    def report(self) -> CheckReport:
        checked: list[KernelCheck] = []
        for name, operators, results in self._kernels():
            needed, expected = self._reference(list(results))
            found = {x: expected[x] if array is None else array for x, array in results.items()}
            errors = {x: relative_error(array, expected[x]) for x, array in found.items()}
            checked.append(KernelCheck(name, operators, max(errors.values(), default=None)))
            for tensor, array in found.items():
                if verdict := self._diagnose(tensor, array, errors[tensor], needed, expected):
                    return self._report(verdict, checked, name, {})
            self._known |= found
        return self._compare_outputs(checked)

    def _kernels(self) -> Iterator[tuple[str, tuple[str, ...], Mapping[Tensor, Array | None]]]:
        """Launch each kernel, and yield its name, its operators and the tensors that it stored.

        The reference device has no kernels, so there each operator is yielded, with None as data.
        """
        workload, engine = self._workload, self._engine
        program, probe = engine.programs[workload.profile], workload.probe()
        if not probe or not program.compiled:  # On the reference, only look for NaN and overflow.
            for name, declaration in self._declarations.items():
                if isinstance(declaration.subject, Operator):
                    yield name, (name,), dict.fromkeys(declaration.results.values())
            return
        plan, sizes = program.compiled.running, workload.compiled_sizes
        # A profile's graph is a copy of the network's, with tensors of its own.
        pairs = zip(
            engine.stages[workload.profile][-1].graph.primitives,
            self._graph.primitives,
            strict=True,
        )
        originals = {
            x: y
            for a, b in pairs
            for x, y in zip(a.outputs, b.outputs, strict=True)
            if y not in self._graph.loop_steps
        }
        launches = [number for number, _ in plan.launches(sizes)]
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
                yield program.kernels[number].name, program.kernels[number].operators, results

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
        arrays = interpret(Graph((), (), tuple(needed), outputs), self._known, self._workload.sizes)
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
        varying, sizes = varying_tensors(self._graph), self._workload.sizes
        for name in dict.fromkeys(x.operator for x in needed if x.operator):
            declaration = self._declarations[name]
            wanted = [*declaration.operands, *declaration.results.values()]
            arrays = self._reference([x for x in wanted if x not in self._known])[1] | expected
            single = SingleOperator(self._engine, declaration, arrays, varying, sizes)
            for tensor, array in single.results.items():
                if not relative_error(array, arrays[tensor]) <= self._tolerance:
                    return tensor
        return None

    def _compare_outputs(self, checked: list[KernelCheck]) -> CheckReport:
        """Compare a whole run with the reference, as errors that each pass may still add up."""
        workload, network = self._workload, self._engine.network
        expected = interpret(self._graph, workload.sources(), workload.sizes)
        measured = map(relative_error, workload.run(), expected)
        by_tensor, results = dict(zip(self._graph.outputs, measured, strict=True)), network.results
        errors = {name: by_tensor[tensor] for name, tensor in results.items()}
        verdict = _Verdict(None, None, "every kernel agrees with the reference")
        for name, error in errors.items():
            if not error <= self._tolerance:
                text = "no kernel is wrong alone, but together they make {} differ by "
                verdict = self._blame("diverges", results[name], f"{text}{error:.1e}")
                break
        return self._report(verdict, checked, None, errors)

    def _blame(self, problem: str, tensor: Tensor, text: str) -> _Verdict:
        """Blame the operator or source that gives `tensor`, whose name goes in `text`'s `{}`."""
        place = self._producers.get(tensor)
        name = "" if place is None else self._graph.primitives[place].operator
        subject = self._declarations[name or tensor.name].subject
        who = subject if isinstance(subject, Operator) else f"the {subject.role} {subject.name!r}"
        return _Verdict(problem, subject.name, text.format(who))

    def _report(
        self,
        verdict: _Verdict,
        checked: list[KernelCheck],
        kernel: str | None,
        outputs: Mapping[str, float],
    ) -> CheckReport:
        problem, operator, message = verdict
        device, tolerance = str(self._engine.device), self._tolerance
        return CheckReport(
            device, tolerance, problem, operator, kernel, message, tuple(checked), outputs
        )
