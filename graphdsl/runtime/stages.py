"""A stage as it is compiled for a profile, and as one run meets it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from graphdsl.backends.interface import KernelInfo, Probe, Program
from graphdsl.compiler.target import Decision
from graphdsl.graph.schedule import Stage
from graphdsl.ir.evaluation import Sizes
from graphdsl.ir.primitives import Graph
from graphdsl.ir.tensor import Array


class CompiledStage(NamedTuple):
    """A stage, its graph for one profile, and the program that was compiled from that."""

    stage: Stage
    graph: Graph
    program: Program
    prefix: str
    """What its kernels' names start with, such as `stage_0.`, if the model is cut."""

    @property
    def decisions(self) -> Sequence[Decision]:
        return self.program.compiled.decisions if self.program.compiled else ()

    @property
    def kernels(self) -> Sequence[KernelInfo]:
        own = self.program.kernels
        return [replace(x, name=self.prefix + x.name) for x in own] if self.prefix else own


class StageRun(NamedTuple):
    """One run of a stage, with its inputs on the host, as `Engine.trace` gives it."""

    compiled: CompiledStage
    sizes: Sizes
    inputs: Sequence[Array]
    program_sizes: Sizes
    """`sizes` as the program names them."""
    buffers: Sequence[Array]
    """`inputs` as the program takes them: each state has room to grow."""
    weights: Any

    @property
    def graph(self) -> Graph:
        """The stage in the network's own tensors and symbols."""
        return self.compiled.stage.graph

    def probe(self) -> Probe | None:
        return self.compiled.program.probe(self.program_sizes, self.weights, self.buffers)
