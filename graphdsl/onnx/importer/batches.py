"""Adapts a model that was exported with a batch of 1 to a larger or a symbolic batch.

Such a file often has the 1 written into a Reshape, as in `[1, -1]`, which would silently mix the
items of a larger batch.
"""

from collections.abc import Sequence

from onnx import ValueInfoProto

from graphdsl.errors import ShapeError
from graphdsl.ir.index import Index, Symbolic, product, symbols
from graphdsl.ir.shapes import describe, symbols_in
from graphdsl.onnx.importer.folding import ConstantFolder
from graphdsl.ops.core.expression import Expression


class BatchSizes:
    """Tracks the leading size of each of a model's inputs, to recognise it in a Reshape."""

    def __init__(self, folder: ConstantFolder) -> None:
        self._folder = folder
        self._leading: set[Index] = set()
        self._imposed: set[Index] = set()
        """The batch sizes that the user has put where the file says 1."""

    def note(self, declared: ValueInfoProto, given: Expression) -> None:
        """Record an input's batch size, and whether the file declared it as 1."""
        dimensions = declared.type.tensor_type.shape.dim
        if dimensions and given.shape and given.shape[0] != 1:
            self._leading.add(given.shape[0])
            if dimensions[0].dim_value == 1:
                self._imposed.add(given.shape[0])

    def adapt(
        self, x: Expression, target: Sequence[Index], *, is_from_data: bool
    ) -> Sequence[Index]:
        """Return a Reshape's target with the real batch in place of a 1 that stands for it.

        Raises if the target would mix up the batch's items and cannot be mended.
        """
        batch = x.shape[0] if x.shape else 1
        leads = batch in self._leading and list(target[:1]) == [1]
        if leads and isinstance(batch, Symbolic) and not symbols(batch) & symbols_in(target):
            # A -1 or a size from data may take in the whole batch.
            intended = not (-1 in target or is_from_data) or batch in self._imposed
            # With a second 1 there is no telling which of them is the batch.
            if intended and (list(target[1:2]) != [1] or product(target) == 1):
                return [batch, *target[1:]]
        is_fixed = isinstance(batch, int) and batch in self._imposed
        if is_fixed and not _may_keep(x.shape, target) and self._folder.varies(x):
            raise _mixing_error(x, target, batch)
        for size in self._imposed:
            if symbols(size) & symbols_in(x.shape) and not _keeps(x.shape, target, size):
                raise _mixing_error(x, target, size)
        return target


def _keeps(shape: Sequence[Index], target: Sequence[Index], batch: Index) -> bool:
    """Whether the target names the symbolic batch, or has its -1 just where the batch lies."""
    if symbols(batch) & symbols_in(target):
        return True
    axis = next(axis for axis, size in enumerate(shape) if symbols(batch) & symbols(size))
    return -1 in target and product(target[: target.index(-1)]) == product(shape[:axis])


def _may_keep(shape: Sequence[Index], target: Sequence[Index]) -> bool:
    """Whether a target might keep a numeric batch, which cannot be told from other sizes."""
    if -1 not in target:
        return product(target) * shape[0] != product(shape)
    before = target[: target.index(-1)]
    return not before or shape[0] == 0 or product(before) % shape[0] == 0


def _mixing_error(x: Expression, target: Sequence[Index], batch: Index) -> ShapeError:
    remedy = "" if isinstance(batch, Symbolic) else 'try a symbolic batch such as "N", '
    return ShapeError(
        f"its target {describe(target)} was written for a batch of 1, and would mix up the {batch} "
        f"items in {describe(x.shape)}; {remedy}keep the batch at 1, or export the model again "
        "with a dynamic batch axis"
    )
