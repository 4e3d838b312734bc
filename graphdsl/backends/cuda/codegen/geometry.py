"""The tiles that contract.cuh can compute, and how each lies in shared memory."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from graphdsl.backends.cuda.codegen.parts import taps_of_parts
from graphdsl.ir.index import total
from graphdsl.ir.primitives import ContractTypes, Form, Precision, Quantization, Tile
from graphdsl.ir.shapes import estimate, extents

THREADS = 128
PACKET_BYTES = 16
_BANKED_PACKETS = 8
"""This many packets span all the banks of shared memory once."""
_WORD = 8
"""The steps of K whose codes a thread loads at once, from a quantised filter."""
_MOST_CODE_REGISTERS = 16

_BLOCKS = (
    # Pixels, channels, warps along the pixels, slices of K.
    (128, 128, 2, 1),
    (256, 64, 4, 1),
    (128, 64, 2, 1),
    (64, 128, 1, 1),
    (64, 64, 2, 1),
    (32, 64, 1, 1),
    (16, 64, 1, 1),
    (256, 32, 4, 1),
    (128, 32, 4, 1),
    (64, 32, 2, 1),
    (32, 32, 1, 2),
    (16, 32, 1, 4),
    (512, 16, 4, 1),
    (256, 16, 4, 1),
    (64, 16, 4, 1),
    (32, 16, 1, 4),
    (16, 16, 1, 4),
    (512, 8, 4, 1),
    (128, 8, 4, 1),
    (16, 8, 1, 4),
    (512, 4, 4, 1),
)


@dataclass(frozen=True, kw_only=True)
class CudaTile(Tile):
    warps_down: int
    """The number of warps that divide the tile's pixels. The rest divide its channels."""
    slices: int
    """The number of groups of warps that split K within a block."""
    stages: int
    """The depth of the software pipeline that copies operands to shared memory."""
    parts: int = 1
    """The number of neighbouring outer indices that a block computes from one staged input."""

    @property
    def padded_parts(self) -> int:
        """The parts, rounded up to a power of two."""
        return 1 << (self.parts - 1).bit_length()

    @property
    def packet(self) -> int:
        """The number of operands in a packet, which is 16 bytes."""
        return PACKET_BYTES // self.operand_type.itemsize

    @property
    def uses_tensor_cores(self) -> bool:
        return self.operands != "float32" or self.types.are_bytes

    @property
    def packets(self) -> int:
        """The number of packets in a block of K."""
        return estimate(self.depth) // self.packet

    @property
    def sums_per_thread(self) -> int:
        return self.rows * self.columns * self.channels * self.parts * self.slices // THREADS

    @property
    def sum_registers(self) -> int:
        """The 32-bit registers that a thread's sums take."""
        return self.sums_per_thread * self.types.sums.itemsize // 4

    @property
    def sums_pitch(self) -> int:
        """The distance from one pixel's sums to the next in shared memory, padded for the banks."""
        unit = 8 if self.uses_tensor_cores else self.packet
        return unit * (self.parts * self.channels // unit | 1)

    def __str__(self) -> str:
        slices = f" in {self.slices} slices" * (self.slices > 1)
        parts = f", {self.parts} parts to a block" * (self.parts > 1)
        return f"{super().__str__()}{slices}, {self.stages} stages{parts}"


@dataclass(frozen=True)
class Staging:
    """The layout of a tile's input in shared memory, with pitches in packets.

    `Tiling` in tiling.cuh describes it.
    """

    halo_rows: int
    halo_columns: int
    group: int
    """The number of pixels that eight neighbouring threads store between them."""
    phase_pitch: int
    row_pitch: int
    plane_pitch: int
    input_buffers: int
    filter_rows: int
    """The taps in one column of the window, over all the parts."""
    shared_bytes: int


def stage(form: Form, tile: CudaTile, *, along_pixels: bool) -> Staging:
    """Return the layout for a tile, padded so that eight neighbouring threads use distinct banks.

    `along_pixels` says whether those threads load neighbouring pixels or neighbouring channels.
    """
    down, across = form.windows
    rows, columns = estimate(down.span(tile.rows)), estimate(across.span(tile.columns))
    group = _BANKED_PACKETS if along_pixels else max(_BANKED_PACKETS // tile.packets, 1)
    phase = -(-columns // across.stride)
    if across.stride > 1:
        phase += (max(group // across.stride, 1) - phase) % group
    # A last column is staged by itself, and a sparse load then serves two of its rows at once.
    row = across.stride * phase + (across.stride > 1 and columns % group == 1)
    plane = rows * row
    plane += (group - plane) % (2 * group)

    # A block of K is staged while up to `stages - 1` steps of earlier blocks are still to come.
    taps, blocks = estimate(across.size), tile.depth_blocks(form.depth)
    inputs, filters = 1 + -(-(tile.stages - 1) // taps), tile.stages
    if isinstance(blocks, int):
        inputs, filters = min(inputs, blocks), min(filters, blocks * taps)
    filter_rows = estimate(down.size)
    if tile.parts > 1:
        filter_rows = estimate(total(used for used, _ in taps_of_parts(form, tile.parts)))
    packets = tile.packets * (inputs * plane + filters * filter_rows * tile.channels)
    sums = tile.types.sums.itemsize * tile.slices * tile.rows * tile.columns * tile.sums_pitch
    shared = max(PACKET_BYTES * packets, sums)
    pitches = phase, row, plane
    return Staging(rows, columns, group, *pitches, inputs, filter_rows, shared)


def candidates(
    form: Form, types: ContractTypes, operands: Precision, most_stages: int, parts: int = 1
) -> Iterator[CudaTile]:
    """Yield each tile that a microkernel can compute, unless it is plainly wasteful for `form`."""
    make = partial(CudaTile, types=types, operands=operands, parts=parts)
    any_tile = make(1, 1, 1, 1, warps_down=1, slices=1, stages=2)
    on_cores, packet = any_tile.uses_tensor_cores, any_tile.packet
    most_sums = (512 if on_cores else 256) // types.sums.itemsize * THREADS
    is_flat = form.pixels[0].extent == 1
    depth, wanted = estimate(form.depth), estimate(form.n.extent)
    area, taps = estimate(*extents(form.pixels)), estimate(form.windows[1].size)
    for (pixels, channels, warps_down, slices), packets in itertools.product(
        _BLOCKS, (1, 2, 4, 8, 16)
    ):
        fewest = slices * (2 if on_cores and slices > 1 else 1)
        # The sums must fit in registers, and the epilogue needs a thread for each channel.
        fits = pixels * channels * parts * slices <= most_sums
        is_possible = fits and channels * parts <= THREADS and (channels >= 8 or not on_cores)
        is_wasteful = (
            channels >= 2 * max(wanted, 8)
            or (channels < 2 * packet < wanted and area > 16)  # It would store half sectors.
            or pixels >= 4 * max(area, 32)
            or (packets > fewest and packets * packet >= 2 * depth)
            or (packets == 1 and depth > packet)  # It would load half sectors.
        )
        if packets >= fewest and is_possible and not is_wasteful:
            steps = -(-depth // (packets * packet)) * taps
            for columns, stages in itertools.product(
                [pixels] if is_flat else [8, 16], range(2, min(steps + 1, most_stages) + 1)
            ):
                yield make(
                    pixels // columns,
                    columns,
                    channels,
                    packets * packet,
                    run=packet if on_cores else 1,
                    warps_down=warps_down,
                    slices=slices,
                    stages=stages,
                )


def quantized(form: Form, tile: CudaTile, format: Quantization) -> CudaTile | None:
    """Return the tile with a filter of codes, or None if quantized_filter.cuh cannot load that."""
    words, rest = divmod(estimate(tile.depth), _WORD)
    held = -(-estimate(form.windows[0].size) * words * tile.channels // THREADS) * format.bits // 4
    if rest or held > _MOST_CODE_REGISTERS or (tile.stages, tile.parts) != (2, 1):
        return None
    return replace(tile, run=_WORD, narrow_filter=format.codes, quantization=format)


def split(form: Form, tile: CudaTile, parts: int) -> CudaTile:
    """Return the tile with K cut into `parts`. A scale is repeated rather than span two of them."""
    if format := tile.quantization:
        share = -(-estimate(tile.depth_blocks(form.depth)) // parts) * estimate(tile.depth)
        format = replace(format, group=math.gcd(format.group, share))
    return replace(tile, split_k=parts, quantization=format)
