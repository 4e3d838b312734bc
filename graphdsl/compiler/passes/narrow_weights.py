"""The pass that keeps a large float16 or bfloat16 weight narrow through a cast to float32.

ONNX files widen such a weight with a cast, and may then transpose or reshape it. Binding would
store the result. But every load widens, so these tensors can have the weight's own type.
"""

from dataclasses import replace

from graphdsl.compiler.passes.binding_time import early_tensors
from graphdsl.ir.primitives import Concat, Graph, Map, Primitive, Update, each_element
from graphdsl.ir.scalar import Load, Scalar, narrow_type_of
from graphdsl.ir.size_limits import is_large
from graphdsl.ir.tensor import FLOAT32, Tensor


def keep_weights_narrow(graph: Graph) -> Graph:
    """Return the graph with each float32 tensor that only holds a narrow weight made narrow."""
    # These share memory with tensors whose types are settled.
    pinned = {*graph.outputs}
    for primitive in graph.primitives:
        if isinstance(primitive, Concat):
            pinned.update(primitive.parts)
        elif isinstance(primitive, Update) and primitive.initial:
            pinned.add(primitive.initial)
    free = {x for x in early_tensors(graph) - pinned if x.dtype == FLOAT32 and is_large(*x.shape)}
    narrowed: dict[Tensor, Tensor] = {}

    def redirect(load: Load) -> Scalar:
        return Load(narrowed.get(load.tensor, load.tensor), load.indices)

    primitives: list[Primitive] = []
    for primitive in graph.primitives:
        if not narrowed.keys().isdisjoint(primitive.inputs):
            primitive = primitive.with_loads(redirect)
        if isinstance(primitive, Map) and (wide := primitive.output) in free:
            dtype = narrow_type_of(primitive.value)
            if dtype is not None:
                source = primitive.inputs[0]
                if source.shape == wide.shape and primitive.value is each_element(source):
                    narrowed[wide] = source
                    continue
                narrowed[wide] = replace(wide, dtype=dtype)
                primitive = replace(primitive, outputs=(narrowed[wide],))
        primitives.append(primitive)
    return replace(graph, primitives=tuple(primitives))
