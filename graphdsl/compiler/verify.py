"""The invariants of a plan."""

from graphdsl.compiler.plan import ContractKernel, Plan, tile_number
from graphdsl.ir.index import variables


def verify_plan(plan: Plan) -> None:
    ready = {*plan.inputs, *plan.weights}
    read_only = frozenset(ready)
    for kernel in plan.kernels:
        bound = set(kernel.loops())
        if isinstance(kernel, ContractKernel):
            bound |= {*kernel.contract.positions, tile_number(kernel.contract)}
        name = kernel.operators
        assert all(variables(x) <= bound for x in kernel.indices()), f"{name}: a loose variable"
        assert all(x in ready or x.shape == (0,) for x in kernel.reads), f"{name} runs too early"
        assert read_only.isdisjoint(kernel.writes), f"{name} overwrites an input or a weight"
        ready.update(kernel.writes)
    assert all(x in ready or x.shape == (0,) for x in plan.outputs), "an output is never written"
