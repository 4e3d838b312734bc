"""Implements `Backend` and `Program` for the CPU."""

from collections.abc import Sequence
from dataclasses import replace

from graphdsl.backends.cpu.binding import bind
from graphdsl.backends.cpu.codegen.machine import Machine, host
from graphdsl.backends.cpu.contraction.ranking import CpuTarget
from graphdsl.backends.cpu.executable import Executable
from graphdsl.backends.cpu.probe import CpuProbe
from graphdsl.backends.cpu.runner import CpuRunner
from graphdsl.backends.cpu.runtime.pool import Pool
from graphdsl.backends.cpu.runtime.rates import measure_rates
from graphdsl.backends.host_storage import HostStorage
from graphdsl.backends.interface import Affinity, Rates, Release, describe_kernels
from graphdsl.compiler.pipeline import Compiled, compile_graph
from graphdsl.compiler.target import Choices
from graphdsl.ir.evaluation import Sizes
from graphdsl.ir.primitives import Graph, Precision
from graphdsl.ir.tensor import Array


class CpuBackend:
    gpu_array_type = None
    clock = "the CPU's clock"

    def __init__(
        self,
        threads: int | None = None,
        affinity: Affinity | None = None,
        machine: Machine | None = None,
    ) -> None:
        self._machine = machine or host()
        self._pool = Pool(threads, affinity)
        plural = "s" * (self._pool.threads > 1)
        self.description = f"{self._machine.cpu}, {self._pool.threads} thread{plural}"

    def rates(self, precision: Precision) -> Rates:
        return measure_rates(self._machine, self._pool.threads)

    def create_storage(self) -> HostStorage:
        return HostStorage()

    def compile(
        self, graph: Graph, precision: Precision, choices: Choices | None = None
    ) -> "CpuProgram":
        """Compile a graph. `precision` is ignored, as the CPU never narrows float32."""
        return CpuProgram(
            compile_graph(graph, CpuTarget(self._machine), choices), self._machine, self._pool
        )

    def prepare(
        self,
        programs: Sequence["CpuProgram"],
        weights: Sequence[Array],
        release: Release | None = None,
    ) -> list[tuple[Array, ...]]:
        return bind([program.binder() for program in programs], weights, release)


class CpuProgram:
    def __init__(self, compiled: Compiled, machine: Machine, pool: Pool) -> None:
        self._pool = pool
        self._running = Executable(compiled.running, machine, pool.threads)
        self._binding = Executable(compiled.binding, machine, pool.threads)
        self.compiled = replace(compiled, binding=self._binding.plan, running=self._running.plan)
        self.kernels = describe_kernels(self._running.plan, self._running.writers)

    def binder(self) -> tuple[Compiled, CpuRunner]:
        return self.compiled, CpuRunner(self._binding, self._pool)

    def create_runner(self) -> CpuRunner:
        return CpuRunner(self._running, self._pool)

    def probe(self, sizes: Sizes, weights: Sequence[Array], inputs: Sequence[Array]) -> CpuProbe:
        return CpuProbe(self._running, self._pool, sizes, weights, inputs)
