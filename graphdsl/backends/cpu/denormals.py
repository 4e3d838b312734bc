"""Lets sums of products, and softmax, count denormal numbers as zero.

On Intel's cores, a product with a denormal operand or result takes over a hundred cycles. Dead
channels, decayed weights and the tails of attention are full of them, and a sum can spare them.
"""

from graphdsl.compiler.plan import ContractKernel, Kernel, ReduceKernel
from graphdsl.ir.reducers import Exponentials, Total
from graphdsl.ir.scalar import Call, Constant, Scalar, walk
from graphdsl.ir.tensor import FLOAT32, FLOAT64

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


def flushing(source: str) -> str:
    """An x86 kernel, in a wrapper that sets the thread's mode and then puts it back."""
    return source.replace("void @kernel(", "internal void @flushed(", 1) + _WRAPPER


def may_flush(kernel: Kernel) -> bool:
    """Not if something fused into it would make a great difference of so small a one."""
    nodes = list(walk(*kernel.values()))
    if isinstance(kernel, ReduceKernel) and isinstance(kernel.reducer, Exponentials):
        total = kernel.results[1]  # At least 1, and so a safe divisor.
        nodes = [x for x in nodes if not (_is_call(x, "divide") and x.operands[1] is total)]
    elif not _sums_products(kernel):
        return False
    return not any(x.dtype == FLOAT64 or _magnifies(x) for x in nodes)


def _sums_products(kernel: Kernel) -> bool:
    if isinstance(kernel, ReduceKernel) and kernel.reducer == Total(FLOAT32):
        return _is_call(kernel.operands[0], "multiply")
    return isinstance(kernel, ContractKernel)


def _magnifies(node: Scalar) -> bool:
    if not _is_call(node, "divide", "remainder"):
        return _is_call(node, "log", "pow", "atan2")
    # A sum with a constant, as in a sigmoid, is never a denormal.
    divisor = node.operands[1]
    terms = divisor.operands if _is_call(divisor, "add") else [divisor]
    return not any(isinstance(term, Constant) for term in terms)


def _is_call(node: Scalar, *functions: str) -> bool:
    return isinstance(node, Call) and node.function in functions
