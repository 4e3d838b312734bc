"""Selects the LLVM instructions for each scalar function."""

from collections.abc import Sequence

from graphdsl.backends.cpu.codegen.function import Function, Value, integer, literal, register_type
from graphdsl.ir.functions import MATHS, ROUNDINGS
from graphdsl.ir.reducers import highest, lowest
from graphdsl.ir.scalar import Call, Constant
from graphdsl.ir.tensor import INT32, DType, is_byte

# For each function: the instruction for floats, for signed integers, and for unsigned ones.
# A product is never fused into a subtraction: `x * s - largest` must be 0 for the largest `x * s`.
_BINARY = {
    "add": ("fadd contract", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul contract", "mul", "mul"),
    "divide": ("fdiv", "sdiv", "udiv"),
    "remainder": ("frem", "srem", "urem"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
}

HALF_CONVERSIONS = "from_half_bits", "to_half_bits"


def apply(code: Function, node: Call, operands: Sequence[Value]) -> Value:
    name, source, (a, *rest) = node.function, node.operands[-1].dtype, operands
    kind = {"f": 0, "i": 1}.get(source.kind, 2)
    if (
        name in ("divide", "remainder")
        and source.kind != "f"
        and not _is_positive(node.operands[1])
    ):
        return _divide_safely(code, _BINARY[name][kind], a, rest[0])
    if name in _BINARY:
        return code.binary(_BINARY[name][kind], a, rest[0])
    if name in MATHS:
        symbol = name + "f" * (a.element == "float")
        lanes = ([code.pick(x, [lane]) for x in operands] for lane in range(a.width))
        return code.assemble([code.call(symbol, each[0], *each) for each in lanes])
    match name, source.kind:
        case "shift_left" | "shift_right", _:
            return _shift(code, name == "shift_left", source, a, rest[0])
        case "select", _:
            return code.select(*operands)
        case "cast", _:
            return _cast(code, a, source, node.dtype)
        case "bit_cast", _:
            return code.convert("bitcast", a, register_type(node.dtype))
        case "maximum" | "minimum", "f":
            return _extreme(code, node, a, rest[0])
        case "maximum" | "minimum", _ if a.width == 1 and not isinstance(
            node.operands[1], Constant
        ):
            return _extreme_without_branch(code, node, a, rest[0])
        case "maximum" | "minimum", _:
            return code.intrinsic(("s" if source.kind == "i" else "u") + name[:3], a, rest[0])
        case "negate", "f":
            return code.emit(a.element, a.width, f"fneg {a}")
        case "negate", _:
            return code.binary("sub", literal(0, a.element, a.width), a)
        case "abs", "f":
            return code.intrinsic("fabs", a)
        case "abs", _:
            return code.intrinsic("abs", a, literal(False, "i1")) if source.kind == "i" else a
    assert name == "sqrt" or name in ROUNDINGS, f"{name} has no instruction"
    return code.intrinsic(name, a)


def convert_half(code: Function, value: Value) -> tuple[Value, Value]:
    """Widen the bits of halves, or narrow floats to those. Also return whether none is NaN."""
    if value.width == 1:  # Alone in its register, it would wait for whatever was there before.
        result, is_ordered = convert_half(code, code.widen(value, 8))
        return code.pick(result, [0]), is_ordered
    if value.element == "float":
        floats = value
        result = code.convert("bitcast", code.convert("fptrunc", value, "half"), "i16")
    else:
        floats = result = code.convert("fpext", code.convert("bitcast", value, "half"), "float")
    nans = code.bitmask(code.binary("fcmp uno", floats, floats))
    return result, code.binary("icmp eq", nans, integer(0))


def _is_positive(node: object) -> bool:
    return isinstance(node, Constant) and node.value > 0


def _divide_safely(code: Function, instruction: str, a: Value, b: Value) -> Value:
    """Divide integers without trapping. A divisor of 0 or -1 is a multiplication instead."""
    zero, one, minus_one = (literal(x, a.element, a.width) for x in (0, 1, -1))
    traps = code.binary("icmp eq", b, zero)
    if instruction.startswith("s"):
        traps = code.binary("or", traps, code.binary("icmp eq", b, minus_one))
    result = code.binary(instruction, a, code.select(traps, one, b))
    return code.select(traps, code.binary("mul", result, b), result)


def _shift(code: Function, left: bool, dtype: DType, a: Value, count: Value) -> Value:
    top, zero = (literal(x, a.element, a.width) for x in (8 * dtype.itemsize - 1, 0))
    limited = code.intrinsic("umin", count, top)
    if not left and dtype.kind == "i":
        return code.binary("ashr", a, limited)
    shifted = code.binary("shl" if left else "lshr", a, limited)
    return code.select(code.binary("icmp ugt", count, top), zero, shifted)


def _extreme(code: Function, node: Call, a: Value, b: Value) -> Value:
    """Emit a maximum or minimum that propagates NaN. With a constant it is one instruction."""
    takes_b = code.binary("fcmp ogt" if node.function == "maximum" else "fcmp olt", b, a)
    result = code.select(takes_b, b, a)
    other = node.operands[1]
    if isinstance(other, Constant) and other.value == other.value:
        return result
    return code.select(code.binary("fcmp uno", b, b), b, result)


def _extreme_without_branch(code: Function, node: Call, a: Value, b: Value) -> Value:
    """For two scalar integers, x86 would get a branch, which data makes unpredictable."""
    is_maximum = node.function == "maximum"
    if is_byte(node.dtype):  # It has no conditional move of bytes.
        a, b = (_cast(code, x, node.dtype, INT32) for x in (a, b))
        gap = code.binary("sub", a, b)
        shortfall = code.binary("and", gap, code.binary("ashr", gap, literal(31, "i32")))
        result = code.binary("sub" if is_maximum else "add", a if is_maximum else b, shortfall)
        return _cast(code, result, INT32, node.dtype)
    order = ("s" if node.dtype.kind == "i" else "u") + ("gt" if is_maximum else "lt")
    takes_a = code.binary(f"icmp {order}", a, b)
    return code.emit(a.element, 1, f"select {takes_a}, {a}, {b}, !unpredictable !{{}}")


def _cast(code: Function, value: Value, source: DType, target: DType) -> Value:
    element = register_type(target)
    if target.kind == "b":
        zero = literal(0, value.element, value.width)
        return code.binary("fcmp une" if source.kind == "f" else "icmp ne", value, zero)
    if source.kind == "f" and target.kind != "f":
        return _to_integer(code, value, target)
    if element == value.element:
        return value
    narrows, signed = target.itemsize < source.itemsize, source.kind == "i"
    if source.kind == "f":
        return code.convert("fptrunc" if narrows else "fpext", value, element)
    if target.kind == "f":
        return code.convert("sitofp" if signed else "uitofp", value, element)
    return code.convert("trunc" if narrows else "sext" if signed else "zext", value, element)


def _to_integer(code: Function, value: Value, target: DType) -> Value:
    """Saturate by clamping, since for x86 LLVM's saturating cast takes the lanes one at a time."""
    element = register_type(target)
    zero, least, most = (
        literal(x, value.element, value.width) for x in (0, lowest(target), highest(target))
    )
    if target.kind == "i":
        value = code.select(code.binary("fcmp uno", value, value), zero, value)
    value = code.select(code.binary("fcmp ogt", value, least), value, least)
    is_below = code.binary("fcmp olt", value, most)
    if target.itemsize >= 4:  # The largest may be no float, so it is chosen after the conversion.
        whole = code.convert("fptosi" if target.kind == "i" else "fptoui", value, element)
        return code.select(is_below, whole, literal(highest(target), element, value.width))
    whole = code.convert("fptosi", code.select(is_below, value, most), "i32")
    return code.convert("trunc", whole, element)
