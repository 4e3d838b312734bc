"""Measures one core's peak arithmetic rate and memory bandwidth."""

import ctypes
import functools
import timeit
from statistics import median

import numpy as np

from graphdsl.backends.cpu.codegen.function import Function, Value, integer, literal
from graphdsl.backends.cpu.codegen.machine import Machine
from graphdsl.backends.cpu.runtime.library import load
from graphdsl.backends.cpu.runtime.memory import address, allocate
from graphdsl.backends.interface import Rates

_CHAINS = 12
"""Enough independent sums to hide a multiply-add's latency, and few enough for any registers."""
_STEPS = 200_000
_COPIED_BYTES = 4 << 20
"""About the size of a layer's activations, which is too much for a core's own caches."""
_LAUNCH_SECONDS, _CALL_SECONDS, _WAKING_SECONDS = 1e-6, 5e-6, 30e-6
_ACCESS_SECONDS = 0.6e-9
"""About two cycles, for an address and for a lane of a vector."""
_SPEEDUPS = {"float64": 0.5, "int32": 0.5, "uint32": 0.5, "int64": 0.25, "uint64": 0.25}


def measure_rates(machine: Machine, threads: int) -> Rates:
    flops, traffic = _one_core(machine)
    basis = "measured on one core" + f", times {threads} threads" * (threads > 1)
    peaks = flops * threads, traffic * threads
    bytes = 1 if machine.byte_product == "pmaddwd" else 4
    return Rates(
        *peaks,
        _LAUNCH_SECONDS,
        basis,
        _CALL_SECONDS,
        threads,
        _WAKING_SECONDS,
        access_seconds=_ACCESS_SECONDS / threads,
        speedups={"bytes": bytes, **_SPEEDUPS},
    )


@functools.cache
def _one_core(machine: Machine) -> tuple[float, float]:
    """Return one core's FLOPs per second and bytes per second."""
    source = _multiply_adds(machine.lanes)
    library = load(source, machine, "kernel")
    kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(library.address("kernel"))
    origin, copy = allocate(_COPIED_BYTES), allocate(_COPIED_BYTES)
    origin[:] = copy[:] = 0
    multiplying = median(
        timeit.repeat(lambda: kernel(0, address(origin), 0, _STEPS, 0), number=1, repeat=9)
    )
    copying = median(timeit.repeat(lambda: np.copyto(copy, origin), number=1, repeat=9))
    return 2 * machine.lanes * _CHAINS * _STEPS / multiplying, 2 * _COPIED_BYTES / copying


def _multiply_adds(lanes: int) -> str:
    """Return a kernel of multiply-adds. It loads and stores, so that LLVM cannot fold them away."""
    code, scratch = Function(), Value("ptr", 1, "%scratch")
    places = [code.offset(scratch, "float", integer(lanes * i)) for i in range(_CHAINS)]
    sums = [code.variable(code.load(place, "float", lanes)) for place in places]
    factor = code.binary("fadd", sums[0].get(), literal(0.5, "float", lanes))
    with code.loop("step", Value("i64", 1, "%begin"), Value("i64", 1, "%end")):
        for cell in sums:
            cell.set(code.intrinsic("fmuladd", cell.get(), factor, factor))
    for cell, place in zip(sums, places, strict=True):
        code.store(code.binary("fsub", cell.get(), cell.get()), place)
    return code.text()
