"""Checks that a plan is well formed, to catch a pass that has broken it."""

from collections import defaultdict

from graphdsl.compiler.plan import ContractKernel, LoopKernel, Plan, UpdateKernel, tile_number
from graphdsl.ir.index import Step, variables
from graphdsl.ir.scalar import InnerProduct, Lookup, walk
from graphdsl.ir.tensor import Tensor


def verify_plan(plan: Plan) -> None:
    """Assert that variables are bound, buffers written before use, and inputs left unchanged."""
    ready = {*plan.inputs, *plan.weights}
    read_only = ready - set(plan.outputs)  # A state that is appended to is among both.
    looped: dict[Step | None, list[Tensor]] = defaultdict(list)
    for kernel in plan.kernels:
        looped[kernel.step].extend(kernel.writes)
    for kernel in plan.kernels:
        bound = set(kernel.loops())
        if isinstance(kernel, ContractKernel):
            bound |= {*kernel.contract.positions, tile_number(kernel.contract)}
        bound |= {node.variable for node in walk(*kernel.values()) if isinstance(node, Lookup)}
        bound |= {node.k for node in walk(*kernel.values()) if isinstance(node, InnerProduct)}
        if kernel.step:
            ready.update(looped.pop(kernel.step, ()))
        if isinstance(kernel, UpdateKernel | LoopKernel):  # A step reads what earlier ones wrote.
            ready.update(kernel.writes)
        name = kernel.operators
        assert all(variables(x) <= bound for x in kernel.indices()), f"{name}: an unbound variable"
        assert all(x in ready or x.shape == (0,) for x in kernel.reads), f"{name} runs too early"
        assert read_only.isdisjoint(kernel.writes), f"{name} overwrites an input or a weight"
        ready.update(kernel.writes)
    assert all(x in ready or x.shape == (0,) for x in plan.outputs), "an output is never written"
