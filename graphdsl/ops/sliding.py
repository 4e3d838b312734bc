"""The geometry of a window that slides over padded input, for convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphdsl.graph.arguments import per_axis
from graphdsl.ir.index import Index
from graphdsl.ir.scalar import Scalar, guard
from graphdsl.ir.shapes import describe, inside
from graphdsl.ir.tensor import DType, Tensor
from graphdsl.ops.lowering import read, require


@dataclass(frozen=True)
class Slide:
    """One axis."""

    size: Index
    window: Index
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> Index:
        return (self.window - 1) * self.dilation + 1

    @property
    def slack(self) -> Index:
        """How far the window can move."""
        return self.size + self.before + self.after - self.span

    @property
    def steps(self) -> Index:
        return self.slack // self.stride + 1

    def source(self, step: Index, tap: Index) -> Index:
        return step * self.stride + tap * self.dilation - self.before


def slides(
    input: Tensor, windows: Sequence[Index], strides: Any, dilations: Any, start: Any, end: Any
) -> list[Slide]:
    """A slide for each of the last axes of `input`."""
    count = len(windows)
    require(f"the window {describe(windows)} is empty", *(size - 1 for size in windows))
    columns = (
        input.shape[len(input.shape) - count :],
        windows,
        per_axis(strides, "strides", count, 1),
        per_axis(dilations, "dilations", count, 1),
        per_axis(start, "start_padding", count, 0),
        per_axis(end, "end_padding", count, 0),
    )
    return [Slide(*row) for row in zip(*columns, strict=True)]


def expect_to_fit(input: Tensor, axes: Sequence[Slide]) -> None:
    padded = describe(axis.size + axis.before + axis.after for axis in axes)
    require(
        f"a window that spans {describe(axis.span for axis in axes)} does not fit in the input "
        f"{describe(input.shape)}, which is {padded} with its padding",
        *(axis.slack for axis in axes),
    )


def read_padded(
    input: Tensor, leading: Sequence[Index], sliding: Sequence[Index], fill: float, dtype: DType
) -> Scalar:
    """An element, or `fill` where the sliding indices fall outside `input`."""
    within = inside(sliding, input.shape[len(leading) :])
    return guard(within, read(input, (*leading, *sliding), dtype), fill)
