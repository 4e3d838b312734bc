"""Rewrites a contraction into the forms that kernel templates can compute.

A form has exactly two windows, of known size. A 1-D convolution gets there by gaining a row axis.
Any contraction gets there as a matrix product, by folding its taps into K (implicit im2col).
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from graphdsl.ir.index import Index, Replacements, Variable, variables
from graphdsl.ir.primitives import Contract, Contraction, Form, Graph, Map, Reduce, Window
from graphdsl.ir.scalar import Scalar, at, guard, rewrite
from graphdsl.ir.shapes import (
    Conditions,
    estimate,
    extents,
    flatten,
    position,
    symbols_in,
    unflatten,
    unproven,
    volume,
)
from graphdsl.ir.tensor import Tensor

_FEW_PIXELS = 64
"""Pictures with fewer pixels than this always share tiles, if they share a filter."""


@dataclass(frozen=True)
class Candidate:
    """One form that a contraction can take, and how to rewrite it into that form."""

    form: Form
    operands: Callable[[], tuple[Scalar, Scalar]]
    """Builds the input and the filter in the form's variables, if this candidate is chosen."""
    pixel: tuple[Index, ...]
    """Where each pixel of the original output is in the form's: every index but the channel."""


def candidates_for(original: Contract, longest_reduction: int) -> list[Candidate]:
    """Return the forms worth trying for a contraction. The last is always a matrix product.

    They are, where each applies: a convolution with sliding windows, a matrix product for each
    picture (implicit GEMM), and one matrix product for the whole batch. `longest_reduction` comes
    from `longest_reductions`.
    """
    sizes = [window.size for window in original.windows]
    has_windows = len(sizes) <= 2 and not symbols_in(sizes) and _needs_rows(original)
    pixels, needed = estimate(*extents(original.pixels)), used_by_filter(original, original.filter)
    separate = [original.outer] * (pixels >= _FEW_PIXELS)
    # A tile that mixes pictures cannot take their statistics.
    can_mix = longest_reduction < pixels and any(
        x.extent != 1 for x in original.outer if x not in needed
    )
    kept = separate + [needed] * (can_mix or not separate)
    products = [_as_matrix_product(original, outer) for outer in kept]
    return [with_two_windows(original), *products] if has_windows else products


def _needs_rows(contract: Contract) -> bool:
    """Whether a contraction gains by keeping its rows of pixels apart.

    With no window it does so only if it has phases, whose results interleave. Flattened, a row of
    symbolic length would then cost a division for each pixel.
    """
    phases = set(used_by_filter(contract, contract.filter)) - contract.input.variables
    has_rows = len(contract.windows) == 2 and bool(symbols_in(extents(contract.pixels)))
    return not contract.is_pointwise or (has_rows and bool(phases))


def longest_reductions(graph: Graph) -> Mapping[Tensor, int]:
    """Return, for each tensor, the length of the longest reduction that reads it.

    Reads through maps count too. Such a reduction may be fused as a side reduction, which rules out
    tiles that mix pictures.
    """
    longest: defaultdict[Tensor, int] = defaultdict(int)
    for primitive in reversed(graph.primitives):
        if isinstance(primitive, Reduce):
            length = estimate(*extents(primitive.over))
        else:
            length = longest[primitive.output] if isinstance(primitive, Map) else 0
        for tensor in primitive.inputs:
            longest[tensor] = max(longest[tensor], length)
    return longest


def with_two_windows(old: Contract) -> Candidate:
    """Return the form that keeps the sliding windows, adding unit ones to make two."""
    added = 2 - len(old.windows)
    shape = (*extents(old.outer), *[1] * added, *extents(old.pixels), old.n.extent)
    down, across = (Window(),) * added + old.windows
    new = Form(shape, (down, across), old.depth)

    def operands() -> tuple[Scalar, Scalar]:
        return (
            at(old.input, old.positions, position(new.positions[added:])),
            at(old.filter, (*old.taps, old.n), position((*new.taps[added:], new.n))),
        )

    return Candidate(new, operands, (*position(old.outer), *[0] * added, *position(old.pixels)))


def _as_matrix_product(old: Contract, kept: Sequence[Variable]) -> Candidate:
    """Return the form with taps folded into K, and pixels merged into one long row.

    The outer axes that are not in `kept` are merged into that row too.
    """
    merged = (*(axis for axis in old.outer if axis not in kept), *old.pixels)
    summed = (*old.taps, old.k)
    shape = (*extents(kept), 1, volume(extents(merged)), old.n.extent)
    new = Form(shape, (Window(), Window()), volume(extents(summed)))

    def operands() -> tuple[Scalar, Scalar]:
        pixel = unflatten(new.positions[1].index, extents(merged))
        places = (*position(new.outer), *pixel, new.n.index)
        return folded_operands(old, dict(zip((*kept, *merged, old.n), places, strict=True)), new.k)

    return Candidate(
        new, operands, (*position(kept), 0, flatten(position(merged), extents(merged)))
    )


def folded_operands(old: Contract, element: Replacements, k: Variable) -> tuple[Scalar, Scalar]:
    """Return the input and the filter for one `element` of the output, with taps folded into K."""
    summed = (*old.taps, old.k)
    moved = {**element, **dict(zip(summed, unflatten(k.index, extents(summed)), strict=True))}
    input = input_under(old, position(old.pixels), position(old.taps))
    input = guard(taps_in_use(old, position(old.taps)), input, 0)
    return rewrite(input, indices=moved), rewrite(old.filter, indices=moved)


def input_under(contract: Contract, pixels: Sequence[Index], taps: Sequence[Index]) -> Scalar:
    """Return the input element that the filter's `taps` multiply for the output at `pixels`."""
    steps = zip(contract.windows, pixels, taps, strict=True)
    return at(
        contract.input, contract.positions, [i * w.stride + t * w.dilation for w, i, t in steps]
    )


def taps_in_use(contract: Contract, taps: Sequence[Index]) -> Conditions:
    """Return the conditions for `taps` to lie within the used part of each window."""
    pairs = zip(contract.windows, taps, strict=True)
    return unproven(window.used - 1 - tap for window, tap in pairs if window.used is not None)


def used_by_filter(contraction: Contraction, filter: Scalar) -> tuple[Variable, ...]:
    """Return the outer axes along which the filter varies, such as groups but not the batch."""
    used = filter.variables.union(*(variables(w.taps) for w in contraction.windows))
    return tuple(axis for axis in contraction.outer if axis in used)
