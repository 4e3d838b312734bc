"""Scalar functions rewritten as plain arithmetic, so that they stay in vector registers.

LLVM would call the C library once for each lane, or, for half precision on some processors, a
helper that the process does not have.
"""

from collections.abc import Callable

from graphdsl.backends.cpu.codegen import angles, polynomials
from graphdsl.backends.cpu.codegen.angles import Shortcut
from graphdsl.ir.scalar import Call, Scalar, call, cast, from_bits, select, to_bits
from graphdsl.ir.tensor import FLOAT32, UINT16, UINT32

_SIGN, _INFINITY = 0x8000_0000, 0x7F80_0000


def expand(node: Call) -> Scalar | Shortcut | None:
    """Return `node` rewritten as plain arithmetic, or None if it has no expansion."""
    if node.function == "pow" and node.dtype != FLOAT32:
        return None
    if node.function == "remainder" and node.dtype.kind != "f":
        return None
    expansion = _EXPANSIONS.get(node.function)
    return expansion(*node.operands) if expansion else None


def _from_half_bits(half: Scalar) -> Scalar:
    bits = cast(half, UINT32)
    shifted = call("and", bits, 0x7FFF) * 2**13
    # Neither passes through a float32 denormal, which would be slow or flushed.
    normal = shifted + 112 * 2**23
    denormal = to_bits(from_bits(shifted + 113 * 2**23, FLOAT32) - 2.0**-14, FLOAT32)
    finite = select(shifted < 2**23, denormal, normal)
    magnitude = select(shifted >= 0x7C00 * 2**13, call("or", shifted, _INFINITY), finite)
    return from_bits(call("or", magnitude, call("and", bits * 2**16, _SIGN)), FLOAT32)


def _to_half_bits(x: Scalar) -> Scalar:
    """Rounds to the nearest half, and to the even one of a tie."""
    bits = to_bits(abs(x), FLOAT32)
    normal = (bits - (112 * 2**23 - 0xFFF) + call("and", bits / 2**13, 1)) / 2**13
    # Beside 0.5, a float32 has just the spacing of half's denormals.
    denormal = to_bits(abs(x) + 0.5, FLOAT32) - 0x3F00_0000
    magnitude = select(abs(x) < 2.0**-14, denormal, call("minimum", normal, 0x7C00))
    payload = call("maximum", call("and", bits / 2**13, 0x3FF), 1)
    magnitude = select(bits > _INFINITY, payload + 0x7C00, magnitude)
    sign = call("and", to_bits(x, FLOAT32), _SIGN) / 2**16
    return cast(call("or", magnitude, sign), UINT16)


_EXPANSIONS: dict[str, Callable[..., Scalar | Shortcut]] = {
    "acos": angles.acos,
    "acosh": polynomials.acosh,
    "asin": angles.asin,
    "asinh": polynomials.asinh,
    "atan": angles.atan,
    "atan2": angles.atan2,
    "atanh": polynomials.atanh,
    "cos": angles.cos,
    "cosh": polynomials.cosh,
    "erf": polynomials.erf,
    "exp": polynomials.exp,
    "expm1": polynomials.expm1,
    "log": polynomials.log,
    "log1p": polynomials.log1p,
    "pow": polynomials.power,
    "remainder": angles.remainder,
    "sin": angles.sin,
    "sinh": polynomials.sinh,
    "tan": angles.tan,
    "tanh": polynomials.tanh,
    "from_half_bits": _from_half_bits,
    "to_half_bits": _to_half_bits,
}
