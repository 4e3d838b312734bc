"""Turns on flush-to-zero for the x86 kernels that gain by it and that it cannot harm.

On Intel's cores, a product with a denormal operand or result takes over a hundred cycles. Dead
channels, decayed weights and the tails of attention are full of denormals, and they make no
difference to a sum of products or to softmax.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from graphdsl.backends.cpu.codegen.loops import KernelCode
from graphdsl.compiler.plan import AttentionKernel, ContractKernel, Kernel, ReduceKernel, result
from graphdsl.ir.reducers import Exponentials, Total
from graphdsl.ir.scalar import Call, Constant, Scalar, constant, loads, walk
from graphdsl.ir.tensor import FLOAT32, FLOAT64, Tensor

_LEAST_NORMAL = 2.0**-126
_NAN = constant(math.nan, FLOAT32)
_WRAPPER = """
define void @kernel(ptr %arguments, ptr %scratch, i64 %begin, i64 %end, i64 %resumes) nounwind {
  %callers = alloca i32
  %own = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %callers)
  %mode = load i32, ptr %callers
  %flushing = or i32 %mode, u0x8040  ; Flush results, and read operands as zero.
  store i32 %flushing, ptr %own
  call void @llvm.x86.sse.ldmxcsr(ptr %own)
  call void @flushed(ptr %arguments, ptr %scratch, i64 %begin, i64 %end, i64 %resumes)
  call void @llvm.x86.sse.ldmxcsr(ptr %callers)
  ret void
}
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
"""


def flushing(code: KernelCode) -> KernelCode:
    """Return `code` in a wrapper that sets flush-to-zero and restores the caller's mode after."""

    def write() -> str:
        return code.write().replace("void @kernel(", "internal void @flushed(", 1) + _WRAPPER

    return replace(code, write=write)


def find_flushable(kernels: Sequence[Kernel]) -> set[int]:
    """Return the numbers of the kernels that should run with denormals flushed.

    They are the sums of products and the softmaxes, except where a flushed value could reach an
    operation that magnifies the difference, such as a division or a logarithm. That operation may
    be in any later kernel, up to the next sum of products or softmax.
    """
    flushable, magnified = set(), set[Tensor]()
    for place, kernel in reversed([*enumerate(kernels)]):
        nodes = list(walk(*kernel.values()))
        total = _softmax_total(kernel)  # At least 1.
        delicate = [x for node in nodes for x in _magnified_by(node) if not _is(total, x)]
        magnified.update(load.tensor for load in loads(*delicate))
        is_delicate = delicate or not magnified.isdisjoint(kernel.writes)
        if total is None and not _sums_products(kernel):
            magnified.update(kernel.reads if is_delicate else ())
        elif not is_delicate and all(node.dtype != FLOAT64 for node in nodes):
            flushable.add(place)
    return flushable


def _softmax_total(kernel: Kernel) -> Scalar | None:
    if isinstance(kernel, ReduceKernel) and isinstance(kernel.reducer, Exponentials):
        return kernel.results[1]
    return result(1, FLOAT32) if isinstance(kernel, AttentionKernel) else None


def _is(total: Scalar | None, node: Scalar) -> bool:
    """Whether `node` is a softmax's total, unless it is replaced by NaN."""
    return node is total or (_is_call(node, "select") and node.operands[1:] == (_NAN, total))


def _sums_products(kernel: Kernel) -> bool:
    if isinstance(kernel, ReduceKernel) and kernel.reducer == Total(FLOAT32):
        return _is_call(kernel.operands[0], "multiply")
    return isinstance(kernel, ContractKernel) and kernel.tile.types.sums == FLOAT32


def _magnified_by(node: Scalar) -> list[Scalar]:
    """Return the operands of `node` for which a denormal and zero give very different results."""
    if _is_call(node, "divide", "remainder"):
        return [x for x in node.operands[1:] if _may_be_denormal(x)]
    is_steep = _is_call(node, "log", "sqrt", "pow", "atan2")
    return [x for x in node.operands if is_steep and _may_be_denormal(x)]


def _may_be_denormal(node: Scalar) -> bool:
    """Whether `node` might be denormal. A square root cannot, nor a sum like `x + 1e-5`."""
    if isinstance(node, Constant):
        return abs(node.value) < _LEAST_NORMAL
    if _is_call(node, "add"):
        return all(_may_be_denormal(x) for x in node.operands if isinstance(x, Constant))
    return not _is_call(node, "sqrt")


def _is_call(node: Scalar, *functions: str) -> bool:
    return isinstance(node, Call) and node.function in functions
