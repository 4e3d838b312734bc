"""Finds neighbouring kernels that can run as a row pipeline, keeping their data in cache.

One kernel must write a buffer from front to back, and the next, its only reader, must read it in
the same order, as a pointwise and a depthwise convolution do. The buffer then never has to exist in
full: each thread slides a window over it (`schedule.py`).
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graphdsl.backends.cpu.codegen.loops import Bands, KernelCode
from graphdsl.compiler.costs import flops
from graphdsl.compiler.plan import ContractKernel, Kernel, MapKernel, Plan, ReduceKernel
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.forking import cached_property
from graphdsl.ir.index import (
    Index,
    Variable,
    as_extent,
    expand,
    never_negative,
    substitute,
    total,
    variables,
)
from graphdsl.ir.scalar import loads
from graphdsl.ir.shapes import estimate, extents, flatten, position, unflatten, volume
from graphdsl.ir.tensor import Tensor

_CACHED_BYTES = 200 * 1024
"""A smaller buffer than this stays in a core's own cache without any help.

That is well under the cache's size, because a buffer in the arena also has to be taken from
whichever core used its memory last, and a window does not.
"""
_FEWEST_WINDOWS = 4
"""A buffer must be this many times its working set to be worth sliding a window over."""
_HIDING_FLOPS = 96
"""A kernel with more FLOPs than this for each element hides the buffer's memory latency."""
_MOST_KERNELS = 4
"""Each kernel adds a window and a filter to the cache, and a halo to each thread's start."""


@dataclass(frozen=True)
class Link:
    """A buffer between two kernels of a pipeline, and where the bands of each lie in it.

    Offsets and lengths are in elements.
    """

    buffer: Tensor
    writer: Bands
    pitch: Index
    """The buffer's stride along the writer's band axis."""
    reader: Bands
    first: Index
    """The lowest offset that a band of the reader touches, in terms of its `outer` and `axis`."""
    reach: Index
    """The length of the range, from `first` on, that a band of the reader touches."""

    @property
    def band(self) -> Index:
        """The length of the range that a band of the writer fills."""
        return self.writer.height * self.pitch

    @property
    def working_set(self) -> Index:
        """The bytes of the buffer that are in use at once."""
        return (self.reach + self.band) * self.buffer.dtype.itemsize

    def start_of(self, band: Index) -> Index:
        """Return the offset at which a band of the writer starts."""
        per_outer, extent = self.writer.per_outer, as_extent(self.writer.axis.extent)
        return (band // per_outer * extent + band % per_outer * self.writer.height) * self.pitch

    def band_at(self, offset: Index) -> Index:
        """Return the number of the writer's band that holds `offset`."""
        step, extent = offset // self.pitch, self.writer.axis.extent
        return step // extent * self.writer.per_outer + step % extent // self.writer.height

    def first_read_by(self, band: Index) -> Index:
        """Return the lowest offset that a band of the reader needs. Padding may make it < 0."""
        reader = self.reader
        *outer, place = unflatten(band, (*extents(reader.outer), reader.per_outer))
        corner = zip((*reader.outer, reader.axis), (*outer, place * reader.height), strict=True)
        return substitute(self.first, dict(corner))


@dataclass(frozen=True)
class RowPipeline:
    """Consecutive kernels that can take turns band by band, and the links between them."""

    numbers: range
    """The kernels' numbers in the plan."""
    links: tuple[Link, ...]

    @cached_property
    def buffer_bytes(self) -> Index:
        """The total size that the linked buffers would have without pipelining."""
        return total(x.buffer.shape[0] * x.buffer.dtype.itemsize for x in self.links)

    @cached_property
    def working_set(self) -> Index:
        return total(link.working_set for link in self.links)

    def is_profitable(self, sizes: Sizes, threads: int) -> bool:
        """Whether to pipeline at these sizes.

        It is no gain if each thread's share fits in its cache anyway, or would be mostly halo.
        """
        least = _FEWEST_WINDOWS * evaluate(self.working_set, sizes), _CACHED_BYTES * len(self.links)
        is_full = all(evaluate(link.buffer.shape[0], sizes) for link in self.links)
        return is_full and evaluate(self.buffer_bytes, sizes) > threads * max(least)


def find_pipelines(plan: Plan, codes: Sequence[KernelCode]) -> Iterator[RowPipeline]:
    users = Counter(buffer for kernel in plan.kernels for buffer in kernel.buffers)
    private = {buffer for buffer in plan.temporaries if users[buffer] == 2}
    links: list[Link] = []
    for number, writer in enumerate(plan.kernels):
        link = None
        if number + 1 < len(codes) and len(links) + 1 < _MOST_KERNELS:
            reader = plan.kernels[number + 1]
            if _may_link(writer, reader) and writer.writes[0] in private:
                link = _link(writer, codes[number].bands, reader, codes[number + 1].bands)
        if link:
            links.append(link)
        elif links:
            yield RowPipeline(range(number - len(links), number + 1), tuple(links))
            links = []


def _may_link(writer: Kernel, reader: Kernel) -> bool:
    """Whether `writer` passes one large buffer to `reader`, and either is bound by memory.

    A pipeline may skip or repeat the writer's bands, so the writer must have no other effect.
    """
    repeatable = MapKernel | ReduceKernel | ContractKernel
    if any(x.step or not isinstance(x, repeatable) for x in (writer, reader)):
        return False
    buffer, *others = writer.writes
    filters = reader.contract.filters if isinstance(reader, ContractKernel) else ()
    is_read = buffer in reader.reads and all(x.tensor is not buffer for x in filters)
    is_handed_over = buffer not in writer.reads and buffer not in reader.writes
    if others or not is_read or not is_handed_over or _likely_bytes(buffer) <= _CACHED_BYTES:
        return False
    return any(
        estimate(flops(x)) <= _HIDING_FLOPS * estimate(*buffer.shape) for x in (writer, reader)
    )


def _link(writer: Kernel, writing: Bands, reader: Kernel, reading: Bands) -> Link | None:
    """Return the link between two kernels, or None if their accesses do not advance in step."""
    (buffer,) = writer.writes
    pitches = {_pitch(target.indices[0], writing) for target in writer.targets()}
    offsets = (load.indices[0] for load in loads(*reader.values()) if load.tensor is buffer)
    reaches = {_reach(offset, reading) for offset in offsets}
    if len(pitches) > 1 or len(reaches) > 1:
        return None
    (pitch,), (reach,) = pitches, reaches
    if pitch is None or reach is None:
        return None
    if expand(volume(extents((*writing.outer, writing.axis))) * pitch - buffer.shape[0]) != 0:
        return None
    link = Link(buffer, writing, pitch, reading, *reach)
    working_set = estimate(link.working_set) + _filter_bytes(writer) + _filter_bytes(reader)
    return (
        link
        if _is_read_once(link) and _likely_bytes(buffer) >= _FEWEST_WINDOWS * working_set
        else None
    )


def _pitch(offset: Index, bands: Bands) -> Index | None:
    """Return a store's stride along the band axis, or None unless it fills the buffer in order."""
    axes = (*bands.outer, bands.axis)
    pitch = as_extent((_slopes(offset) or {}).get(bands.axis, 0))
    within = offset - flatten(position(axes), extents(axes)) * pitch
    is_inside = never_negative(within) and never_negative(pitch - 1 - within)
    return pitch if pitch != 0 and is_inside and variables(within).isdisjoint(axes) else None


def _reach(offset: Index, bands: Bands) -> tuple[Index, Index] | None:
    """Return `Link.first` and `Link.reach` for a load at `offset`, or None if it is not affine."""
    if (slopes := _slopes(offset)) is None:
        return None
    corner: dict[Variable, Index] = dict.fromkeys(slopes, 0)
    corner |= {x: x for x in (*bands.outer, bands.axis)}
    lengths: dict[Variable, Index] = dict.fromkeys(bands.outer, 1)
    lengths[bands.axis] = bands.height
    if bands.footprint:
        footprint, stride, lengths[footprint] = bands.footprint
        corner[footprint] = bands.axis * stride
    first = substitute(offset, corner)
    return first, 1 + total(slope * (lengths.get(x, x.extent) - 1) for x, slope in slopes.items())


def _slopes(offset: Index) -> dict[Variable, Index] | None:
    """Return each variable's stride, or None unless `offset` is affine with no stride < 0."""
    origin = dict.fromkeys(variables(offset), 0)
    base = substitute(offset, origin)
    slopes = {x: substitute(offset, origin | {x: 1}) - base for x in origin}
    is_even = expand(offset - base - total(x * slope for x, slope in slopes.items())) == 0
    return slopes if is_even and all(map(never_negative, slopes.values())) else None


def _is_read_once(link: Link) -> bool:
    """Whether the reader only moves forwards, at the likely sizes.

    Going back would be correct, but would make the writer repeat its work.
    """
    slopes = _slopes(link.first) or {}
    axes = [x for x in (*link.reader.outer, link.reader.axis) if x.extent != 1]
    return all(x in slopes for x in axes) and all(
        2 * estimate(slopes[outer]) > estimate(slopes[inner], inner.extent)
        for outer, inner in itertools.pairwise(axes)
    )


def _likely_bytes(buffer: Tensor) -> int:
    return estimate(*buffer.shape) * buffer.dtype.itemsize


def _filter_bytes(kernel: Kernel) -> int:
    """Return the size of a contraction's filter, which every band reads again."""
    if not isinstance(kernel, ContractKernel):
        return 0
    contract = kernel.contract
    return 4 * estimate(*extents((*contract.taps, contract.k, contract.n)))
