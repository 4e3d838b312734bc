"""Implements `Backend` and `Program` for CUDA, on a GPU or on the simulator."""

from collections.abc import Sequence
from functools import partial

from graphdsl.backends.cuda.binding import bind
from graphdsl.backends.cuda.codegen.tiling import CudaTarget
from graphdsl.backends.cuda.executable import Executable
from graphdsl.backends.cuda.probe import CudaProbe
from graphdsl.backends.cuda.runner import CudaRunner
from graphdsl.backends.cuda.runtime.cupy_driver import CupyDriver
from graphdsl.backends.cuda.runtime.driver import Driver, Memory
from graphdsl.backends.cuda.runtime.rates import nominal_rates
from graphdsl.backends.cuda.simulator import SimulatedDriver
from graphdsl.backends.cuda.storage import CudaStorage
from graphdsl.backends.interface import Rates, Release, describe_kernels
from graphdsl.compiler.pipeline import Compiled, compile_graph
from graphdsl.compiler.target import Choices
from graphdsl.ir.evaluation import Sizes
from graphdsl.ir.primitives import Graph, Precision
from graphdsl.ir.tensor import Array


def open_cuda(index: int) -> "CudaBackend":
    return CudaBackend(CupyDriver(index), isolated=False)


def open_simulator() -> "CudaBackend":
    return CudaBackend(SimulatedDriver(), isolated=True)


class CudaBackend:
    def __init__(self, driver: Driver, *, isolated: bool) -> None:
        self.driver, self.isolated = driver, isolated
        self.description = driver.card.name
        self.clock, self.gpu_array_type = driver.clock, driver.array_type

    def rates(self, precision: Precision) -> Rates:
        return nominal_rates(self.driver, precision)

    def create_storage(self) -> CudaStorage:
        return CudaStorage(self.driver)

    def compile(
        self, graph: Graph, precision: Precision, choices: Choices | None = None
    ) -> "CudaProgram":
        compiled = compile_graph(graph, CudaTarget(self.driver.card, precision), choices)
        return CudaProgram(compiled, self.driver, self.isolated)

    def prepare(
        self,
        programs: Sequence["CudaProgram"],
        weights: Sequence[Array],
        release: Release | None = None,
    ) -> list[tuple[Memory, ...]]:
        """Release nothing, as the packed weights are in device memory."""
        return bind([program.binder() for program in programs], weights, self.driver, self.isolated)


class CudaProgram:
    def __init__(self, compiled: Compiled, driver: Driver, isolated: bool) -> None:
        self.compiled, self._driver, self._isolated = compiled, driver, isolated
        self._binding = Executable(compiled.binding, driver)
        self._running = Executable(compiled.running, driver)
        self.kernels = describe_kernels(
            compiled.running, [partial(str, x.text.source) for x in self._running.codes]
        )

    def binder(self) -> tuple[Compiled, Executable]:
        return self.compiled, self._binding

    def create_runner(self) -> CudaRunner:
        return CudaRunner(self._running, self._isolated)

    def probe(self, sizes: Sizes, weights: Sequence[Memory], inputs: Sequence[Array]) -> CudaProbe:
        return CudaProbe(self._running, self._isolated, sizes, weights, inputs)
