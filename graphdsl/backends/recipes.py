"""Recognises the packed weights that several profiles, stages or layers would make alike."""

from collections import Counter
from collections.abc import Hashable

from graphdsl.compiler.pipeline import Compiled
from graphdsl.ir.tensor import Tensor


def find_recipes(compiled: Compiled) -> dict[Tensor, Hashable]:
    """Return a key for each output of a binding plan, equal for outputs that are computed alike.

    A key describes a buffer by its kernel and what that reads, if one launch makes all of it.
    """
    plan = compiled.binding
    writers = Counter(x for each in plan.kernels for x in each.writes)
    count = len(plan.weights) - len(compiled.constants)
    found: dict[Tensor, Hashable] = {x: ("weight", y) for y, x in enumerate(plan.weights[:count])}
    for buffer, array in zip(plan.weights[count:], compiled.constants, strict=True):
        found[buffer] = "constant", id(array)
    for kernel, fingerprint in zip(plan.kernels, plan.fingerprints, strict=True):
        # A set remembers its hash, which keeps a long chain of kernels linear.
        read = frozenset(enumerate(found.get(x) or object() for x in kernel.reads))
        for number, buffer in enumerate(kernel.writes):
            is_whole = writers[buffer] == 1 and not kernel.step
            found[buffer] = (fingerprint, number, read) if is_whole else object()
    return {buffer: found.get(buffer) or object() for buffer in plan.outputs}
