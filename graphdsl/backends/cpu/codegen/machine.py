"""Describes the processor that code is generated for."""

import functools
from dataclasses import dataclass, replace
from typing import Literal

import llvmlite.binding as llvm

ByteProduct = Literal["pmaddwd", "vpdpbusd", "sdot"]
"""The instruction that multiplies bytes. The first stands for any product of 16-bit pairs."""


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str
    """The instruction set extensions in LLVM's form, such as "+avx2,-avx512f"."""
    lanes: int
    """How many float32 a vector register holds."""
    registers: int
    byte_product: ByteProduct = "pmaddwd"

    @classmethod
    def of(cls, triple: str, cpu: str, features: str) -> "Machine":
        listed = features.split(",")
        lanes = 16 if "+avx512f" in listed else 8 if "+avx" in listed else 4
        registers = 32 if lanes == 16 or not triple.startswith("x86") else 16
        machine = cls(triple, cpu, features, lanes, registers)
        if machine.has("avx512vnni" if lanes == 16 else "avxvnni"):
            return replace(machine, byte_product="vpdpbusd")
        return replace(machine, byte_product="sdot") if machine.has("dotprod") else machine

    def has(self, feature: str) -> bool:
        """Whether it has an extension. Apple lists none, but all its Arm cores have `sdot`."""
        is_implied = feature == "dotprod" and self.triple.startswith("arm64-apple")
        return is_implied or f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def converts_halves(self) -> bool:
        """Whether one instruction widens a vector of float16, and another narrows it."""
        return self.triple.startswith(("aarch64", "arm64")) or self.has("f16c")

    def masks(self, itemsize: int) -> bool:
        """Whether one instruction loads or stores just some lanes, for elements of this size."""
        return self.has("avx" if itemsize >= 4 else "avx512bw")

    @property
    def is_intel(self) -> bool:
        """Whether this is an x86 without SSE4a, which only AMD's have."""
        return self.is_x86 and not self.has("sse4a")


@functools.cache
def host() -> Machine:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Not every system reports them, but the CPU's name implies most.
        features = ""
    return Machine.of(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
