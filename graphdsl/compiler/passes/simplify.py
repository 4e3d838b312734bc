"""Constant folding, common subexpression elimination and dead code elimination."""

import functools
from dataclasses import fields, replace

import graphdsl.limits as limits
from graphdsl.compiler.passes.patterns import formula_for
from graphdsl.ir.interpreter import compute
from graphdsl.ir.primitives import Concat, Graph, Loop, Map, Primitive, Update, each_element
from graphdsl.ir.scalar import Load, Scalar, constant
from graphdsl.ir.size_limits import interpreter_cost, is_large
from graphdsl.ir.tensor import Array, Tensor, is_byte

_MOST_COMPARED_BYTES = 2**16


def fold_constants(graph: Graph) -> Graph:
    """Compute what depends on constants alone, and inline scalars and patterns into readers."""
    constants, budget = dict(graph.constants), limits.FOLDING

    def literal(load: Load) -> Scalar:
        array = constants.get(load.tensor)
        if array is None or not _is_one_number(array):
            return load
        return constant(array.item(0), load.dtype)

    @functools.cache
    def patterned(load: Load) -> Scalar:
        formula = formula_for(constants[load.tensor], load) if load.tensor in constants else None
        return literal(load) if formula is None else formula

    kept: list[Primitive] = []
    for primitive in graph.primitives:
        known = all(tensor in constants for tensor in primitive.inputs)
        # Updates and loops are left for binding, as the interpreter takes their steps one by one.
        is_quick = not isinstance(primitive, Update | Loop) and not primitive.is_broadcast
        # So is anything large. Taking at most half of what is left keeps room for small ones.
        if (
            known
            and is_quick
            and not _dequantises(primitive)
            and not primitive.is_symbolic
            and 2 * interpreter_cost(primitive) <= budget
        ):
            budget -= interpreter_cost(primitive)
            constants.update(zip(primitive.outputs, compute(primitive, constants, {}), strict=True))
        elif isinstance(primitive, Concat):
            kept.append(primitive)
        else:
            kept.append(primitive.with_loads(patterned if isinstance(primitive, Map) else literal))
    return replace(graph, primitives=tuple(kept), constants=constants)


def _is_one_number(array: Array) -> bool:
    """Whether a constant has one element, or is a row of equal bytes, as zero points often are."""
    is_row_of_bytes = array.ndim == 1 and array.size > 1 and is_byte(array.dtype)
    return array.size == 1 or (is_row_of_bytes and array.min() == array.max())


def _dequantises(primitive: Primitive) -> bool:
    """Whether this widens a matrix of bytes, which a contraction would rather read as it is.

    Any work on a large one counts, since it may split each byte into two 4-bit numbers.
    """
    matrices = [x for x in primitive.inputs if len(x.shape) > 1 and is_byte(x.dtype)]
    widens = isinstance(primitive, Map) and primitive.output.dtype.itemsize > 1
    return any(widens or is_large(*x.shape, 2) for x in matrices)


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    """Compute equal primitives on equal operands once, and point their readers at that result.

    Scalars and indices are hash-consed, so two primitives are equal if their fields are.
    """
    firsts: dict[tuple[object, ...], Primitive] = {}
    merged = _repeated_constants(graph)
    constants = {x: array for x, array in graph.constants.items() if x not in merged}
    outputs, kept = set(graph.outputs), list[Primitive]()

    def redirect(load: Load) -> Scalar:
        return Load(merged.get(load.tensor, load.tensor), load.indices)

    for primitive in graph.primitives:
        if not merged.keys().isdisjoint(primitive.inputs):
            primitive = primitive.with_loads(redirect)
            if isinstance(primitive, Update) and primitive.initial:
                initial = merged.get(primitive.initial, primitive.initial)
                primitive = replace(primitive, initial=initial)
        first = firsts.setdefault(_value_number(primitive), primitive)
        # A loop's body has read its outputs already. A broadcast costs nothing to repeat.
        if first is primitive or isinstance(primitive, Loop) or primitive.is_broadcast:
            kept.append(primitive)
            continue
        for repeat, original in zip(primitive.outputs, first.outputs, strict=True):
            merged[repeat] = original
            if repeat in outputs:
                kept.append(Map(primitive.operator, (repeat,), (each_element(original),)))
    return replace(graph, primitives=tuple(kept), constants=constants)


def _repeated_constants(graph: Graph) -> dict[Tensor, Tensor]:
    """Map each small constant to an earlier one with the same bits, unless it is an output.

    A function that is called for each layer declares its constants anew each time.
    """
    firsts: dict[tuple[object, ...], Tensor] = {}
    repeats = {}
    for tensor, array in graph.constants.items():
        if array.nbytes <= _MOST_COMPARED_BYTES and tensor not in graph.outputs:
            first = firsts.setdefault((tensor.shape, tensor.dtype, array.tobytes()), tensor)
            if first is not tensor:
                repeats[tensor] = first
    return repeats


def _value_number(primitive: Primitive) -> tuple[object, ...]:
    """Return a key that is equal for primitives with equal results, whatever their names."""
    names = (x.name for x in fields(primitive) if x.name not in ("operator", "outputs"))
    types = tuple((output.shape, output.dtype) for output in primitive.outputs)
    return type(primitive), types, *(getattr(primitive, name) for name in names)


def remove_unused(graph: Graph) -> Graph:
    """Drop primitives and constants that no output needs. Inputs and weights keep their places."""
    needed = set(graph.outputs)
    kept = []
    for primitive in reversed(graph.primitives):
        if not needed.isdisjoint(primitive.outputs):
            kept.append(primitive)
            needed.update(primitive.inputs)
    # Ordered by use, so that a graph always compiles to the same plan.
    used = [*(tensor for primitive in kept for tensor in primitive.inputs), *graph.outputs]
    constants = {tensor: graph.constants[tensor] for tensor in used if tensor in graph.constants}
    return replace(graph, primitives=tuple(reversed(kept)), constants=constants)
