"""A GPU's peak arithmetic and bandwidth, from its clocks and NVIDIA's throughput tables."""

import numpy as np

from graphdsl.backends.cuda.runtime.driver import Card, Driver
from graphdsl.backends.interface import Rates
from graphdsl.ir.primitives import FLOAT32_TYPES, ContractTypes, Precision
from graphdsl.ir.tensor import FLOAT64, INT32, INT64, UINT32, UINT64

_HALF_PRODUCTS = {80: 1024, 87: 1024, 90: 2048, 100: 4096, 103: 4096}
"""Tensor-core multiply-adds of a multiprocessor in a cycle. Other architectures do 512."""
_DOUBLE_PRODUCTS = {80: 32, 90: 64, 100: 64}
"""The same in float64, without tensor cores. Other architectures do 2."""
_LAUNCH_SECONDS = 2e-6
_SECTOR_BYTES = 32
"""The least that an access moves."""

# For one multiprocessor. These are orders of magnitude from data sheets, not measurements.
SHARED_BYTES_PER_CYCLE, CACHE_BYTES_PER_CYCLE, INSTRUCTIONS_PER_CYCLE = 128, 32, 128
LOAD_CYCLES, BARRIER_CYCLES, LAUNCH_CYCLES = 600, 60, 4000


def products_per_cycle(
    card: Card, precision: Precision, types: ContractTypes = FLOAT32_TYPES
) -> int:
    """Return the multiply-adds that one multiprocessor can do in a cycle."""
    half = _HALF_PRODUCTS.get(card.architecture, 512)
    if types.are_bytes:
        return 2 * half
    if types.sums == FLOAT64:
        return _DOUBLE_PRODUCTS.get(card.architecture, 2)
    if types.sums.kind in "iu":
        return 64 if types.sums.itemsize == 4 else 16  # A 64-bit product is about four of 32.
    if "GeForce" in card.name:
        half //= 2  # They reach the full rate only with half-precision sums, and ours are float32.
    if precision == "float16":
        return half
    if precision == "tf32" and card.architecture >= 80:
        return half // 2
    return 64 if card.architecture <= 80 else 128


def nominal_rates(driver: Driver, precision: Precision) -> Rates:
    card, (cycles, traffic) = driver.card, driver.speeds()
    flops = 2 * products_per_cycle(card, precision) * card.multiprocessors * cycles
    stage = (LOAD_CYCLES + BARRIER_CYCLES) / cycles
    kinds = {"bytes": ContractTypes(np.dtype("int8"), np.dtype("int8"), INT32)}
    kinds |= {x.name: ContractTypes(x, x, x) for x in (FLOAT64, INT32, UINT32, INT64, UINT64)}
    usual = products_per_cycle(card, precision)
    return Rates(
        flops,
        traffic,
        _LAUNCH_SECONDS,
        "nominal, not measured",
        stage_seconds=stage,
        access_seconds=_SECTOR_BYTES / traffic,
        speedups={x: products_per_cycle(card, precision, y) / usual for x, y in kinds.items()},
    )
