import itertools

import graphdsl as dml
from graphdsl.backends.cpu.codegen.machine import host
from graphdsl.backends.cpu.contraction.ranking import CpuTarget
from graphdsl.compiler.passes.arena import byte_size, place_buffers
from graphdsl.compiler.pipeline import compile_graph
from tests.models.networks import declare
from tests.support import graph_of


def test_buffers_share_memory_only_when_their_lifetimes_do_not_meet():
    graph = graph_of(declare("squeezenet", dml.Device("reference")))
    plan = compile_graph(graph, CpuTarget(host())).running
    arena = place_buffers(plan, {})

    def meet(a, b):
        return a[0] < b[1] and b[0] < a[1]

    def life(buffer):
        uses = [i for i, kernel in enumerate(plan.kernels) if buffer in kernel.buffers]
        return uses[0], uses[-1] + 1

    def place(buffer):
        return arena.offsets[buffer], arena.offsets[buffer] + byte_size(buffer, {})

    for a, b in itertools.combinations(plan.temporaries, 2):
        assert not (meet(life(a), life(b)) and meet(place(a), place(b)))
    assert max(place(buffer)[1] for buffer in plan.temporaries) <= arena.size
    assert arena.size < sum(byte_size(buffer, {}) for buffer in plan.temporaries) / 2
