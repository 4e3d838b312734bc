"""Loads a packed filter into registers, whatever type it is stored in.

A new type of element is one more case of `Filter.load`. `quantized.py` applies scales and zero
points to integers.
"""

from dataclasses import dataclass, replace

from graphdsl.backends.cpu.codegen.emitter import Emitter
from graphdsl.backends.cpu.codegen.function import Value, register_type
from graphdsl.backends.cpu.codegen.machine import Machine
from graphdsl.backends.cpu.contraction.multipliers import extended
from graphdsl.ir.index import Index, Variable
from graphdsl.ir.scalar import from_bits
from graphdsl.ir.tensor import FLOAT16, FLOAT32, UINT16, DType


@dataclass(frozen=True)
class Filter:
    """A place in a packed filter. Offsets from it are counted in elements."""

    emitter: Emitter
    machine: Machine
    address: Value
    dtype: DType
    wide: DType = FLOAT32
    """The type that it is multiplied in."""

    def after(self, offset: Index) -> "Filter":
        element, count = register_type(self.dtype), self.emitter.index(offset)
        return replace(self, address=self.emitter.code.offset(self.address, element, count))

    def load(self, width: int, *, volatile: bool = False) -> Value:
        """Return the `width` elements here, as `wide`."""
        code = self.emitter.code
        stored = code.load(self.address, register_type(self.dtype), width, volatile=volatile)
        if self.dtype == self.wide or self.wide != FLOAT32:
            return extended(code, stored, self.dtype, self.wide)
        if self.dtype.kind in "iu":
            return code.convert("sitofp" if self.dtype.kind == "i" else "uitofp", stored, "float")
        if self.dtype == FLOAT16 and self.machine.converts_halves:
            return code.convert("fpext", code.convert("bitcast", stored, "half"), "float")
        (wide,) = self.emitter.formula(lambda x: [from_bits(x[0], self.dtype)], [(stored, UINT16)])
        return wide

    def widened(self, steps: Index, length: int, scratch: Index) -> "Filter":
        """Copy `steps` runs of `length` elements to scratch as `wide`, and return the copy."""
        emitter, lanes = self.emitter, self.machine.lanes * 4 // self.wide.itemsize
        emitter.code.comment("Widen the block of the filter once, for all the strips")
        copy = replace(self, address=emitter.scratch(scratch), dtype=self.wide)
        with emitter.loop(step := Variable("filter.step", steps)):
            for offset in (step * length + first for first in range(0, length, lanes)):
                emitter.code.store(self.after(offset).load(lanes), copy.after(offset).address)
        return copy
