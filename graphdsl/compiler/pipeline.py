"""The compiler's entry point: its passes, in order."""

from collections.abc import Set
from dataclasses import dataclass, replace
from functools import partial

from graphdsl.compiler.attention.fusing import fuse_attention
from graphdsl.compiler.contraction.depthwise import tile_depthwise
from graphdsl.compiler.contraction.integers import multiply_bytes
from graphdsl.compiler.contraction.quantized_weights import inline_dequantization
from graphdsl.compiler.contraction.siblings import merge_siblings
from graphdsl.compiler.contraction.sparsity import mark_sparse_inputs
from graphdsl.compiler.contraction.tiling import Tiler, tile_contractions
from graphdsl.compiler.fingerprint import fingerprint
from graphdsl.compiler.fusion.fuse import fuse
from graphdsl.compiler.ordering.scatters import sort_scatters
from graphdsl.compiler.passes.appends import expose_appends
from graphdsl.compiler.passes.binding_time import split_binding
from graphdsl.compiler.passes.components import join_plans, split_components
from graphdsl.compiler.passes.cropping import crop_unread
from graphdsl.compiler.passes.dequantization import multiply_as_integers, narrow_before_joining
from graphdsl.compiler.passes.destinations import claim_destinations
from graphdsl.compiler.passes.half_copies import copy_operands_as_half
from graphdsl.compiler.passes.layout import choose_layouts
from graphdsl.compiler.passes.loops import order_loops
from graphdsl.compiler.passes.narrow_weights import keep_weights_narrow
from graphdsl.compiler.passes.partial_states import interleave_states
from graphdsl.compiler.passes.simplify import (
    eliminate_common_subexpressions,
    fold_constants,
    remove_unused,
)
from graphdsl.compiler.passes.unpacking import Unpacking, find_unpackings, gather_from_packed
from graphdsl.compiler.persistent_loops import (
    choose_persistent_loops,
    count_sliced_axes,
    gather_persistent_loops,
)
from graphdsl.compiler.plan import Plan
from graphdsl.compiler.plan_cache import PlanCache
from graphdsl.compiler.target import Choices, Decision, Target
from graphdsl.compiler.verify import verify_plan
from graphdsl.ir.index import Step
from graphdsl.ir.primitives import Graph
from graphdsl.ir.tensor import Array
from graphdsl.ir.verify import verify


@dataclass(frozen=True)
class Compiled:
    """A graph as two plans: one that prepares its weights, and one that runs it."""

    binding: Plan
    """Runs when weights are bound. Its weights are the graph's, and then `constants`."""
    running: Plan
    weight_sources: tuple[int, ...]
    """For each weight of `running`, its place among the weights and then outputs of `binding`."""
    unpackings: tuple[Unpacking, ...]
    decisions: tuple[Decision, ...]
    constants: tuple[Array, ...]


def compile_graph(graph: Graph, target: Target, choices: Choices | None = None) -> Compiled:
    """Run every pass, or take what it can from the plan cache."""
    graph = _checked(fold_constants(graph))
    graph = _checked(remove_unused(graph))
    graph = _checked(eliminate_common_subexpressions(graph))
    # No later pass sees the value of a weight or a constant, so the cache need not either.
    cache, choices = PlanCache(graph), choices or {}
    settings = target.identity, sorted(choices.items())
    compiled = cache.get(graph, settings, partial(_lower, graph, target, choices, cache))
    return replace(compiled, constants=tuple(graph.constants.values()))


def _lower(graph: Graph, target: Target, choices: Choices, cache: PlanCache) -> Compiled:
    constants = graph.constants
    if target.sorts_scatters:
        graph = _checked(sort_scatters(graph))
    graph = _checked(multiply_as_integers(narrow_before_joining(graph)))
    graph, refusals = fuse_attention(_checked(crop_unread(graph)), target)
    graph = mark_sparse_inputs(_checked(graph))
    graph = _checked(inline_dequantization(keep_weights_narrow(graph)))
    graph = _checked(multiply_bytes(graph, target))
    graph, persistent, launched = choose_persistent_loops(graph, target.fusion_model)
    tiler = Tiler(graph, target, choices, cache)
    if model := target.fusion_model:
        graph = _checked(tile_depthwise(graph, tiler, model))
    graph = _checked(merge_siblings(graph, tiler, target))
    graph = _checked(tile_contractions(graph, tiler))
    graph = _checked(gather_from_packed(graph))
    # Constants are bound by place, so a pass that drops or reorders them must leave no trace.
    binding, running = split_binding(replace(graph, constants=constants))
    claimed = claim_destinations(expose_appends(running), reads_outputs=False)
    plan = _plan(claimed, target, persistent)
    parts = split_components(binding)
    plans = [cache.get(x, "binding", partial(_binding_plan, x), by_name=False) for x in parts]
    places = {tensor: place for place, tensor in enumerate(binding.weights + binding.outputs)}
    return Compiled(
        binding=join_plans(binding, parts, plans),
        running=_with_refusals(plan, refusals + launched + tiler.missed_fusions),
        weight_sources=tuple(places[weight] for weight in running.weights),
        unpackings=tuple(find_unpackings(graph.weights, binding, running)),
        decisions=tuple(tiler.decisions),
        constants=(),
    )


def _with_refusals(plan: Plan, refusals: list[str]) -> Plan:
    """Add the reasons why contractions stay apart. They replace `fuse`'s for the same pair."""
    pairs = {refusal.partition(": ")[0] for refusal in refusals}
    others = (x for x in plan.missed_fusions if x.partition(": ")[0] not in pairs)
    return replace(plan, missed_fusions=(*refusals, *others))


def _binding_plan(graph: Graph) -> Plan:
    return _plan(claim_destinations(graph, reads_outputs=True), None)


def _plan(graph: Graph, target: Target | None, persistent: Set[Step] = frozenset()) -> Plan:
    """Return a graph's kernels, with the storage that `target` prefers if one is given."""
    fused = fuse(_checked(graph))
    plan = copy_operands_as_half(choose_layouts(fused, half=bool(target and target.stores_half)))
    plan = gather_persistent_loops(plan, count_sliced_axes(fused, persistent))
    plan = order_loops(interleave_states(plan) if target and target.interleaves_states else plan)
    verify_plan(plan)
    return replace(plan, fingerprints=tuple(map(fingerprint, plan.kernels)))


def _checked(graph: Graph) -> Graph:
    verify(graph)
    return graph
