"""The multiply-add at the heart of the microkernel, for each type of contraction.

Bytes have instructions that add several products into each 32-bit lane: `vpdpbusd` and `sdot` four,
and `pmaddwd` two, of bytes widened to 16 bits. None of these can saturate, unlike `pmaddubsw`, so
every processor gives the same sums.
"""

from dataclasses import dataclass

import numpy as np

from graphdsl.backends.cpu.codegen.function import Function, Value, register_type
from graphdsl.backends.cpu.codegen.machine import Machine
from graphdsl.ir.index import Index
from graphdsl.ir.primitives import ContractTypes
from graphdsl.ir.tensor import INT32, DType

_INT8, _UINT8, _INT16 = np.dtype(np.int8), np.dtype(np.uint8), np.dtype(np.int16)
_INTRINSICS = {
    ("pmaddwd", 4): ("x86.sse2.pmadd.wd", "sse2"),
    ("pmaddwd", 8): ("x86.avx2.pmadd.wd", "avx2"),
    ("pmaddwd", 16): ("x86.avx512.pmaddw.d.512", "avx512bw"),
    ("vpdpbusd", 8): ("x86.avx512.vpdpbusd.256", "avxvnni"),
    ("vpdpbusd", 16): ("x86.avx512.vpdpbusd.512", "avx512vnni"),
    ("sdot", 4): ("aarch64.neon.sdot.v4i32.v16i8", "dotprod"),
}
"""For an instruction and a number of lanes, LLVM's name for it and the feature that it needs."""


def byte_types(machine: Machine, input: DType, filter: DType) -> tuple[DType, DType]:
    """Return the types in which a machine multiplies bytes of these types."""
    wanted = {"vpdpbusd": (_UINT8, _INT8), "sdot": (_INT8, _INT8)}
    return wanted.get(machine.byte_product, (input, filter))


@dataclass(frozen=True)
class Multiplier:
    machine: Machine
    types: ContractTypes

    @property
    def lanes(self) -> int:
        """How many sums a vector register holds."""
        return self.machine.lanes * 4 // self.types.sums.itemsize

    @property
    def run(self) -> int:
        """How many products one step adds to each sum."""
        return self.types.sums.itemsize // self.input.itemsize

    @property
    def input(self) -> DType:
        """The type that the input is staged and multiplied in."""
        return _INT16 if self._widens else self.types.input

    @property
    def filter(self) -> DType:
        """The type that the filter is multiplied in."""
        return _INT16 if self._widens else self.types.filter

    @property
    def element(self) -> str:
        """The LLVM type of a sum."""
        return register_type(self.types.sums)

    @property
    def is_exact(self) -> bool:
        return self.types.sums.kind != "f"

    @property
    def spare_registers(self) -> int:
        """How many registers hold a product on its way into a sum."""
        if self.types.are_bytes:
            # SSE overwrites an operand, and Arm multiplies half of a vector at a time.
            pairs = 1 if self.lanes > 4 else 3 if self.machine.is_x86 else 10
            return pairs if self._widens else 0
        return 0 if not self.is_exact else 1 if self.types.sums.itemsize == 4 else 4

    @property
    def _widens(self) -> bool:
        return self.types.are_bytes and self.machine.byte_product == "pmaddwd"

    def accumulate(self, code: Function, input: Value, weights: Value, sums: Value) -> Value:
        """Return `sums` plus the products. Each lane of `input` and `weights` is a run of K."""
        if not self.is_exact:
            return code.intrinsic("fmuladd", input, weights, sums)
        if not self.types.are_bytes:
            return _plus(code, sums, code.binary("mul", input, weights))
        instruction = self.machine.byte_product
        name, feature = _INTRINSICS.get((instruction, sums.width), ("", ""))
        a, b = (code.reinterpret(x, register_type(self.input)) for x in (input, weights))
        if not name or not self.machine.has(feature):
            return self._accumulate_in_turn(code, a, b, sums)
        if instruction == "pmaddwd":
            return _plus(code, sums, code.call(f"llvm.{name}", sums, a, b))
        # LLVM takes the bytes of `vpdpbusd` as words in every version, and as bytes only in some.
        operands = (input, weights) if instruction == "vpdpbusd" else (a, b)
        return code.call(f"llvm.{name}", sums, sums, *operands)

    def _accumulate_in_turn(self, code: Function, a: Value, b: Value, sums: Value) -> Value:
        """Add a run's products one by one, in plain IR. On Arm each is a widening multiply-add."""
        for k in range(self.run):
            lanes = range(k, a.width, self.run)
            x = extended(code, code.pick(a, lanes), self.input, INT32)
            y = extended(code, code.pick(b, lanes), self.filter, INT32)
            sums = _plus(code, sums, code.binary("mul", x, y))
        return sums


def _plus(code: Function, sums: Value, products: Value) -> Value:
    """Add integers. Unfenced, LLVM would add up several steps' products first, and spill them."""
    return code.fence(code.binary("add", sums, products))


def extended(code: Function, value: Value, dtype: DType, wide: DType) -> Value:
    """Return `value`, whose type is `dtype`, as `wide`: the same type, or a wider integer."""
    if dtype == wide:
        return value
    return code.convert("sext" if dtype.kind == "i" else "zext", value, register_type(wide))


def as_floats(count: Index, dtype: DType) -> Index:
    """Return the room that `count` elements take in scratch, which is measured in floats."""
    return (count * dtype.itemsize + 3) // 4


def as_elements(floats: Index, dtype: DType) -> Index:
    """Return a place in scratch, which starts a cache line, as a count of `dtype`."""
    return floats * 4 // dtype.itemsize
