"""Generates and compiles the CUDA kernels for a plan."""

from typing import assert_never

from graphdsl.backends.cuda.codegen.attention import attention_code
from graphdsl.backends.cuda.codegen.contraction import contract_code
from graphdsl.backends.cuda.codegen.depthwise import depthwise_code
from graphdsl.backends.cuda.codegen.hooks import Indirect, KernelCode
from graphdsl.backends.cuda.codegen.loop import loop_code
from graphdsl.backends.cuda.codegen.map_reduce import map_code, reduce_code, update_code
from graphdsl.backends.cuda.runtime.driver import Card, Driver
from graphdsl.backends.index_flags import count_flags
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
from graphdsl.errors import IndexRangeError
from graphdsl.ir.evaluation import Formulas
from graphdsl.ir.forking import cached_property
from graphdsl.ir.primitives import TiledDepthwise


def generate(kernel: Kernel, indirect: Indirect, card: Card) -> KernelCode:
    match kernel:
        case MapKernel():
            return map_code(kernel, indirect)
        case ReduceKernel():
            return reduce_code(kernel, indirect, card)
        case UpdateKernel():
            return update_code(kernel, indirect)
        case ContractKernel(contract=TiledDepthwise()):
            return depthwise_code(kernel, indirect)
        case ContractKernel():
            return contract_code(kernel, indirect)
        case AttentionKernel():
            return attention_code(kernel, indirect)
        case LoopKernel():
            return loop_code(kernel, indirect, card)
        case _:
            assert_never(kernel)


class Executable:
    def __init__(self, plan: Plan, driver: Driver) -> None:
        self.plan, self.driver = plan, driver
        self.io_buffers = plan.io_buffers
        used = (x for kernel in plan.kernels for x in kernel.symbols if x is not kernel.step)
        self.table_symbols = tuple(dict.fromkeys(used)) if plan.carries else ()
        """These follow `io_buffers` in the table, so that one graph serves many sizes."""
        indirect: Indirect = {*self.io_buffers, *self.table_symbols}
        self.codes = [generate(kernel, indirect, driver.card) for kernel in plan.kernels]
        self.functions = driver.compile([code.text for code in self.codes])
        self.flag_count = count_flags(plan)
        self.deferred_errors: dict[int, IndexRangeError] = {}
        """The errors that asynchronous runs found, by the thread that started the run."""

    @cached_property
    def formulas(self) -> Formulas:
        """The sizes that a job depends on: its grids, and the lengths of its temporaries."""
        lengths = (buffer.shape[0] for buffer in self.plan.temporaries)
        return Formulas([*(code.blocks for code in self.codes), *lengths])
