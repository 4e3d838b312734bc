"""Generates and compiles the CUDA kernels for a plan."""

from collections.abc import Set
from typing import assert_never

from graphdsl.backends.cuda.codegen.contraction import contract_code
from graphdsl.backends.cuda.codegen.depthwise import depthwise_code
from graphdsl.backends.cuda.codegen.hooks import KernelCode
from graphdsl.backends.cuda.codegen.map_reduce import map_code, reduce_code, update_code
from graphdsl.backends.cuda.runtime.driver import Card, Driver
from graphdsl.backends.index_flags import count_flags
from graphdsl.compiler.plan import (
    AttentionKernel,
    ContractKernel,
    Kernel,
    MapKernel,
    Plan,
    ReduceKernel,
    UpdateKernel,
)
from graphdsl.errors import IndexRangeError
from graphdsl.ir.primitives import TiledDepthwise
from graphdsl.ir.tensor import Tensor


def generate(kernel: Kernel, io_buffers: Set[Tensor], card: Card) -> KernelCode:
    match kernel:
        case MapKernel():
            return map_code(kernel, io_buffers)
        case ReduceKernel():
            return reduce_code(kernel, io_buffers, card)
        case UpdateKernel():
            return update_code(kernel, io_buffers)
        case ContractKernel(contract=TiledDepthwise()):
            return depthwise_code(kernel, io_buffers)
        case ContractKernel():
            return contract_code(kernel, io_buffers)
        case AttentionKernel():
            raise AssertionError("this target offers no tile for attention")
        case _:
            assert_never(kernel)


class Executable:
    def __init__(self, plan: Plan, driver: Driver) -> None:
        self.plan, self.driver = plan, driver
        self.io_buffers = (*plan.inputs, *plan.outputs)
        self.codes = [
            generate(kernel, set(self.io_buffers), driver.card) for kernel in plan.kernels
        ]
        self.functions = driver.compile([code.text for code in self.codes])
        self.flag_count = count_flags(plan)
        self.deferred_errors: dict[int, IndexRangeError] = {}
        """The errors that asynchronous runs found, by the thread that started the run."""
