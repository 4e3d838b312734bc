"""Generates, compiles and loads the machine code for a plan."""

import functools
from dataclasses import replace
from typing import assert_never

from graphdsl.backends.cpu.attention.template import attention_code
from graphdsl.backends.cpu.codegen.denormals import find_flushable, flushing
from graphdsl.backends.cpu.codegen.loops import KernelCode
from graphdsl.backends.cpu.codegen.machine import Machine
from graphdsl.backends.cpu.contraction.direct import Direct
from graphdsl.backends.cpu.contraction.sparse import Sparse
from graphdsl.backends.cpu.contraction.winograd import Winograd
from graphdsl.backends.cpu.kernels.map_reduce import map_code, reduce_code, update_code
from graphdsl.backends.cpu.pipelining.analysis import find_pipelines
from graphdsl.backends.cpu.pipelining.schedule import PipelineSchedule
from graphdsl.backends.cpu.runtime.job import Launcher, PipelineLauncher
from graphdsl.backends.cpu.runtime.library import load_all
from graphdsl.cache import digest_of_sources
from graphdsl.compiler.plan import (
    AttentionKernel,
    ContractKernel,
    Kernel,
    LoopKernel,
    MapKernel,
    Plan,
    ReduceKernel,
    UpdateKernel,
)
from graphdsl.ir.evaluation import Formulas, Sizes

_GENERATORS = digest_of_sources("graphdsl.ir", "graphdsl.compiler", "graphdsl.backends.cpu")


def generate(kernel: Kernel, machine: Machine) -> KernelCode:
    match kernel:
        case MapKernel():
            return map_code(kernel, machine)
        case ReduceKernel():
            return reduce_code(kernel, machine)
        case UpdateKernel():
            return update_code(kernel, machine)
        case ContractKernel():
            tile = kernel.tile
            template = Winograd if tile.winograd else Sparse if tile.skips_zeros else Direct
            return template.code_for(kernel, machine)
        case AttentionKernel():
            return attention_code(kernel, machine)
        case LoopKernel():
            raise AssertionError("only a target with a fusion model is given a persistent kernel")
        case _:
            assert_never(kernel)


def _is_symbolic(schedule: PipelineSchedule, plan: Plan) -> bool:
    return any(plan.kernels[number].symbols for number in schedule.pipeline.numbers)


class Executable:
    """A plan's kernels and row pipelines, compiled on up to `threads` cores and loaded."""

    def __init__(self, plan: Plan, machine: Machine, threads: int = 1) -> None:
        self.codes = [generate(kernel, machine) for kernel in plan.kernels]
        keys = [_GENERATORS + fingerprint for fingerprint in plan.fingerprints]
        for place in find_flushable(plan.kernels) if machine.is_x86 else ():
            self.codes[place], keys[place] = flushing(self.codes[place]), f"{keys[place]} flushing"
        schedules = [
            PipelineSchedule(x, plan.kernels, self.codes) for x in find_pipelines(plan, self.codes)
        ]
        # A stateful run changes its sizes under one job, and a pipeline suits only some of them.
        schedules = [x for x in schedules if not (plan.carries and _is_symbolic(x, plan))]
        writers = {key: code.write for key, code in zip(keys, self.codes, strict=True)}
        # Equal kernels share their text as they do their machine code, so it is written once.
        shared = {key: functools.cache(write) for key, write in writers.items()}
        self.writers = [shared[key] for key in keys]
        writers |= {x.key(keys): x.write for x in schedules}
        libraries = load_all(writers, machine, ["kernel"], threads)
        self.launchers = [
            Launcher(kernel, code, libraries[key])
            for kernel, code, key in zip(plan.kernels, self.codes, keys, strict=True)
        ]
        self.schedules = [PipelineLauncher(x, libraries[x.key(keys)]) for x in schedules]
        self.plan = replace(
            plan, pipelines=tuple(schedule.pipeline.numbers for schedule in schedules)
        )
        self.scratches = {code.scratch for code in self.codes}
        counts = (count for launcher in self.launchers for count in (launcher.items, launcher.work))
        lengths = (buffer.shape[0] for buffer in plan.temporaries)
        pipelined = (
            size for x in schedules for size in (x.items, x.scratch, x.pipeline.working_set)
        )
        self.formulas = Formulas([*counts, *self.scratches, *lengths, *pipelined])

    def schedules_for(self, sizes: Sizes, threads: int) -> list[PipelineLauncher]:
        return [x for x in self.schedules if x.schedule.pipeline.is_profitable(sizes, threads)]
