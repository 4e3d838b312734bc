"""What can be known of a network's CUDA kernels without a GPU."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import graphdsl as dml
from benchmarks.kernels.machine_code import MachineCode, inspect
from graphdsl.backends.cuda.codegen.tiling import CudaTarget
from graphdsl.backends.cuda.executable import Executable
from graphdsl.backends.cuda.runner import CudaRunner
from graphdsl.backends.cuda.simulator import SIMULATED_CARD
from graphdsl.backends.cuda.simulator.counting import (
    SECTOR_BYTES,
    CountingDriver,
    Counts,
    Site,
    total,
)
from graphdsl.backends.interface import Call
from graphdsl.compiler.passes.arena import byte_size
from graphdsl.compiler.pipeline import compile_graph
from graphdsl.compiler.plan import ContractKernel, Kernel, Plan
from graphdsl.ir.primitives import Precision
from graphdsl.ops.core.expression import scope_of, tensor_of

ARCHITECTURES = (80, 90)
LEAST_USE = 0.9
FEATURES = {
    "HMMA": r"HMMA",
    "LDSM": r"LDSM",
    "LDGSTS": r"LDGSTS",
    "LDG.128": r"LDG\..*128",
    "LDS.128": r"LDS\..*128",
}
# The main loop is whatever runs under one of these calls, with the copies that prime it.
_MAIN_LOOPS = ("multiply(staging, microkernel)", "visit_keys(softmax)")


@dataclass(frozen=True)
class Audit:
    """One launch."""

    number: int
    kernel: Kernel
    counts: Counts
    machine_codes: Mapping[int, MachineCode]
    text: Sequence[str]
    """The kernel's lines."""

    @property
    def is_contraction(self) -> bool:
        return isinstance(self.kernel, ContractKernel)

    def in_main_loop(self, lines: Iterable[int]) -> bool:
        return any(call in self.text[line - 1] for line in lines for call in _MAIN_LOOPS)

    def has(self, feature: str) -> bool:
        """Whether the main loop has it on every architecture."""
        pattern = re.compile(FEATURES[feature])
        return all(
            any(pattern.match(x.opcode) and self.in_main_loop(x.lines) for x in code.instructions)
            for code in self.machine_codes.values()
        )

    def divisions(self, *, main_loop: bool) -> set[tuple[int, ...]]:
        """The places that divide an integer by a run-time value."""
        every = (x for code in self.machine_codes.values() for x in code.instructions)
        return {x.lines for x in every if x.divides and self.in_main_loop(x.lines) == main_loop}

    def shared_sites(self, *, main_loop: bool) -> list[Site]:
        shared = (site for site in self.counts.sites if site.memory == "shared")
        return [site for site in shared if self.in_main_loop(site.lines) == main_loop]

    def global_sites(self, *accesses: str) -> list[Site]:
        return [x for x in self.counts.sites if x.memory == "global" and x.access in accesses]

    def estimate(self, sites: Iterable[Site], counter: str) -> float:
        """A counter of `Traffic`, scaled from the sampled blocks to the whole launch."""
        counted: int = getattr(total(sites), counter)
        return counted * self.counts.launch.blocks / self.counts.sampled_blocks

    def misses(self) -> Iterator[str]:
        for architecture, code in self.machine_codes.items():
            if code.spilled_bytes:
                yield f"{code.spilled_bytes} bytes of spills for sm_{architecture}"
        for lines in sorted(self.divisions(main_loop=True)):
            yield f"a division in the main loop, at {self._quote(lines)}"
        for main_loop, place in ((True, "in"), (False, "outside")):
            for site in self.shared_sites(main_loop=main_loop):
                if conflicts := site.traffic.conflicts:
                    share = f"{conflicts} of {site.traffic.wavefronts} wavefronts are conflicts"
                    culprit = f"{site.access} at {self._quote(site.lines)}"
                    yield f"{share} {place} the main loop: {culprit}"
        for accesses in (("load", "copy_async"), ("store",)):
            if (use := share_used([self], *accesses)) is not None and use < LEAST_USE:
                worst = max(self.global_sites(*accesses), key=_wasted_bytes)
                yield f"{use:.1%} of bytes used: {worst.access} at {self._quote(worst.lines)}"

    def _quote(self, lines: Sequence[int]) -> str:
        return " < ".join(f"{line} `{self.text[line - 1].strip()[:70]}`" for line in lines[:2])


def share_used(audits: Iterable[Audit], *accesses: str, cached: bool = True) -> float | None:
    """Of the global bytes that these accesses move. With `cached`, loads have an L1 cache."""
    counters = ("new_bytes", "new_sectors") if cached else ("used_bytes", "sectors")
    sites = [(audit, audit.global_sites(*accesses)) for audit in audits]
    used, sectors = (sum(x.estimate(some, name) for x, some in sites) for name in counters)
    return used / (sectors * SECTOR_BYTES) if sectors else None


def plan_of(
    builder: dml.GraphBuilder, precision: Precision, target: type[CudaTarget] = CudaTarget
) -> Plan:
    """The kernels of a run on an H100."""
    outputs = {name: tensor_of(x) for name, x in builder.outputs.items()}
    graph = scope_of(next(iter(builder.outputs.values()))).graph.extract(outputs).graph
    return compile_graph(graph, target(SIMULATED_CARD, precision)).running


def audit(plan: Plan, sample: int, architectures: Sequence[int] = ARCHITECTURES) -> list[Audit]:
    """The launches of a run, for a network of fixed sizes whose addresses depend on no data."""
    driver = CountingDriver(sample=sample)
    executable = Executable(plan, driver)
    weights, io_buffers = (
        [driver.allocate(byte_size(buffer, {})) for buffer in buffers]
        for buffers in (plan.weights, executable.io_buffers)
    )
    numbers = {id(function): number for number, function in enumerate(executable.functions)}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        builds = {
            source: {x: pool.submit(inspect, source, x) for x in architectures}
            for source in dict.fromkeys(code.text.source for code in executable.codes)
        }
        addresses = [memory.address for memory in io_buffers]
        CudaRunner(executable, isolated=True).launch(Call({}, ()), weights, addresses)
    audits = []
    for counts in driver.counts:
        number, source = numbers[id(counts.launch.function)], counts.launch.function.text.source
        codes = {x: build.result() for x, build in builds[source].items()}
        audits.append(Audit(number, plan.kernels[number], counts, codes, source.split("\n")))
    return audits


def _wasted_bytes(site: Site) -> int:
    return site.traffic.new_sectors * SECTOR_BYTES - site.traffic.new_bytes
