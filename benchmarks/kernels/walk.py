"""Counts how often a block's warps execute each instruction of a kernel's machine code.

It follows the code for sm_90 with all the block's threads, and computes their integers and
predicates, so loops and bounds checks go as they would on a card. It reads no memory and does no
floating-point arithmetic: what comes from those is marked as data.
"""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from benchmarks.kernels.machine_code import Instruction
from graphdsl.errors import DeviceError

ARCHITECTURE = 90
Value: TypeAlias = Any
"""A 32-bit word or a predicate, as an int or with an int64 for each thread, and maybe a mark."""

_WORD, _SIGN = 2**32 - 1, 2**31
_DATA, _UNKNOWN = 2**40, 2**41
"""Marks for what depends on data, and on an instruction that is not modelled here."""
_FIRST_ARGUMENT = 0x210
_MAKES_DATA = re.compile(r"[FHD](?!LO|2I)|LD[GSL]?$|LDSM|SHFL|MUFU")
_COMPARISONS = {x.upper(): getattr(operator, x) for x in ("eq", "ne", "lt", "le", "gt", "ge")}
_LOGIC = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


@np.errstate(all="ignore")
def walk(
    code: Sequence[Instruction], threads: int, block: int, arguments: Sequence[int]
) -> NDArray[np.float64]:
    """Return the times that a warp executes each instruction, as a mean over the block's warps.

    An instruction counts even if its predicate is false, since it still takes a turn to issue.
    Threads that part at a branch go on separately, the hindmost first, until they meet again.
    """
    registers, executed = _Registers(threads, block, arguments), np.zeros(len(code))
    places = np.zeros(threads, np.int64)
    while (place := int(places.min())) < len(code):
        active = places == place
        warps = active.reshape(-1, 32).any(axis=1).mean()
        meeting = places[~active].min(initial=len(code))
        while place < meeting:
            executed[place] += warps
            instruction = code[place]
            place += 1
            places[active] = place
            if instruction.name in ("BRA", "CALL", "RET", "EXIT"):
                _jump(code, place - 1, registers, active, places)
                break
            registers.execute(instruction, active)
    return executed


def _jump(
    code: Sequence[Instruction], place: int, registers: "_Registers", active: Value, places: Value
) -> None:
    """Move the threads that take a branch.

    A branch on data is not taken, unless that skips a call, which is a division's rare slow path.
    """
    branch, target = code[place], code[place].target
    taken = registers.read(branch.predicate)
    for extra in filter(_is_predicate, branch.operands):
        taken = _both(taken, registers.read(extra))
    if branch.name == "RET":
        target = registers.read(branch.operands[0].split()[0]) // 16
    marks = int(np.bitwise_or.reduce(taken * active)) & ~_WORD
    if marks & _DATA and (branch.name == "EXIT" or target > place):
        following = (x.name for x in code[place + 1 :] if x.name in ("BRA", "CALL", "BSYNC"))
        taken = int(branch.name == "BRA" and next(following, "") == "CALL")
    elif marks:
        raise DeviceError(f"Cannot tell where the branch at {16 * place:#x} goes.")
    np.copyto(places, len(code) if branch.name == "EXIT" else target, where=active & (taken == 1))


class _Registers:
    """Every thread's registers. A uniform register is kept for each thread, like any other."""

    def __init__(self, threads: int, block: int, arguments: Sequence[int]) -> None:
        self._values: dict[str, Value] = {"SR_TID.X": np.arange(threads), "SR_CTAID.X": block}
        # Predicates may be packed into bits of a register that has not been written.
        self._values |= {f"R{number}": 0 for number in range(255)}
        self._values |= {"RZ": 0, "URZ": 0, "SRZ": 0, "PT": 1, "UPT": 1}
        for number, word in enumerate(np.array(arguments, np.int64).view(np.uint32)):
            self._values[f"c[0x0][{_FIRST_ARGUMENT + 4 * number:#x}]"] = int(word)

    def read(self, operand: str) -> Value:
        if re.fullmatch(r"-?0x\w+", operand):
            return int(operand, 16) & _WORD
        if _is_number(operand):
            return 0  # A floating-point constant, which only matters by its text.
        value = self._values.get(operand.lstrip("-~!"), _UNKNOWN)
        if operand[0] in "-~":
            return value & ~_WORD | (-value if operand[0] == "-" else ~value) & _WORD
        return value ^ 1 if operand[0] == "!" else value

    def execute(self, instruction: Instruction, active: Value) -> None:
        targets, sources = _split_operands(instruction)
        if not targets:
            return
        given = [self.read(x) for x in sources]
        marks = functools.reduce(operator.or_, given, 0) & ~_WORD
        results = _compute(instruction, sources, [x & _WORD for x in given])
        if results is None:
            marks |= _DATA if _MAKES_DATA.match(instruction.name) else _UNKNOWN
            results = [0] * len(targets)
        enabled = self.read(instruction.predicate)
        for target, result in zip(targets, results, strict=False):
            if target[-1] not in "ZT":
                old, new = self.read(target), result & _WORD | marks
                chosen = np.where(enabled == 1, new, old) | enabled & ~_WORD
                self._values[target] = np.where(active, chosen, old)


@functools.cache
def _split_operands(instruction: Instruction) -> tuple[list[str], list[str]]:
    """Return what an instruction writes and what it reads, with each register of a pair listed."""
    name, modifiers, operands = instruction.name, instruction.modifiers, list(instruction.operands)
    if name in ("P2R", "R2P") and not modifiers:  # The last operand is a mask of predicates.
        flags = [f"P{i}" for i in range(7) if int(operands[-1], 16) >> i & 1]
        if name == "P2R":
            return operands[:1], operands[2:] + flags
        return flags, [operands[1].split(".")[0], operands[2]]
    if not operands or not re.fullmatch(r"U?[RP](\d+|Z|T)", operands[0]) or name == "WARPSYNC":
        return [], []
    count = 2 if name in ("ISETP", "PLOP3", "SHFL") else 1
    count += name == "LOP3" and _is_predicate(operands[0])
    while name in ("IADD3", "LEA", "IMAD") and _is_predicate(operands[count]):
        count += 1  # A carry.
    targets, sources = operands[:count], operands[count:]
    is_pair = "64" in modifiers or "WIDE" in modifiers or name == "CS2R"
    if name == "IMAD" and modifiers & {"WIDE", "HI"}:
        sources[2:3] = sources[2], _after(sources[2], 1)
    elif name in ("LDC", "CS2R") and is_pair:
        sources.append(_after(sources[0], 1))
    width = 4 if "128" in modifiers or name == "HMMA" else 2 if is_pair else 1
    targets[1:1] = [_after(targets[0], step) for step in range(1, width)]
    return targets, sources


def _after(operand: str, words: int) -> str:
    """Return the register or the constant that lies some words after another."""
    if constant := re.fullmatch(r"(c\[\w+\])\[(0x\w+)\]", operand):
        return f"{constant[1]}[{int(constant[2], 16) + 4 * words:#x}]"
    return re.sub(r"\d+$", lambda number: str(int(number[0]) + words), operand)


def _compute(instruction: Instruction, names: list[str], x: list[Value]) -> list[Value] | None:
    """Return an integer instruction's results, given its operands' names and values."""
    has = instruction.modifiers.__contains__

    def typed(word: Value) -> Value:
        return word if has("U32") else _signed(word)

    match instruction.name:
        case "MOV" | "S2R" | "S2UR" | "R2UR" | "CS2R" | "LDC":
            return x
        case "HFMA2" if names[:2] == ["-RZ", "RZ"] and all(map(_is_number, names[2:])):
            # It moves a constant, written as two halves.
            return [int(np.array(names[:1:-1], np.float16).view(np.uint32)[0])]
        case "VIADD":
            return [x[0] + x[1]]
        case "IADD3":
            # A negated operand is its complement plus one, which carries when it is zero.
            carried = sum((a == 0) << 32 for n, a in zip(names, x, strict=True) if n[0] == "-")
            total = sum(x) + carried
            return [total, (total >> 32 > 0) * 1, (total >> 32 > 1) * 1]
        case "IMAD" if has("WIDE") or has("HI"):
            product = np.multiply(typed(x[0]), typed(x[1]))
            if names[2][0] == "-":  # The pair is negated as a whole, so its upper half borrows.
                x[3] = x[3] - (x[2] != 0)
            total = product + x[2] + np.left_shift(x[3], 32) + sum(x[4:])
            return [total, total >> 32, _UNKNOWN] if has("WIDE") else [total >> 32]
        case "IMAD":
            return [np.multiply(x[0], x[1]) + sum(x[2:])]
        case "LEA":
            # A sign on the first operand applies after the shift.
            sign = names[0][0]
            low = (-x[0] if sign == "-" else ~x[0] if sign == "~" else x[0]) & _WORD
            if has("SX32") or not has("HI"):
                x.insert(2, _signed(low) >> 32)
            both = np.left_shift(x[2], 32) | low if has("HI") else np.left_shift(low, 32)
            shifted = both << x[3] >> 32 & _WORD
            shifted = (shifted ^ _WORD) + (sign == "-") if sign in "-~" else shifted
            total = shifted + x[1] + sum(x[4:])
            return [total, total >> 32]
        case "SHF":
            most = 63 if has("U64") or has("S64") else 32
            both, count = np.left_shift(x[2], 32) | x[0], np.minimum(x[1], most)
            count = x[1] % 32 if has("W") else count
            if has("U64") or has("U32"):
                both, count = np.asarray(both).view(np.uint64), np.asarray(count, np.uint64)
            shifted = np.asarray(both << count if has("L") else both >> count).view(np.int64)
            return [shifted >> 32 if has("HI") else shifted]
        case "LOP3":
            word = _look_up(x[3], *x[:3]) & _WORD
            return [(word != 0) | x[4], word] if _is_predicate(instruction.operands[0]) else [word]
        case "PLOP3" if all(map(_is_predicate, names[:3])):
            return [_look_up(table, *x[:3]) & 1 for table in x[3:]]
        case "ISETP":
            holds = _chosen(_COMPARISONS, has)(typed(x[0]), typed(x[1])) * 1
            if has("EX"):  # The upper halves of two pairs, given the answer for the lower ones.
                holds = np.where(x[0] == x[1], x[3], holds)
            return [_chosen(_LOGIC, has)(answer, x[2]) for answer in (holds, holds ^ 1)]
        case "SEL":
            return [np.where(x[2], x[0], x[1])]
        case "VIMNMX" | "VIADDMNMX":
            a, b = typed(sum(x[:-2]) & _WORD), typed(x[-2])
            return [np.where(x[-1], np.minimum(a, b), np.maximum(a, b))]
        case "P2R" if not instruction.modifiers:
            bits = (i for i in range(7) if x[1] >> i & 1)
            return [x[0] & ~x[1] | sum(flag << i for i, flag in zip(bits, x[2:], strict=True))]
        case "R2P":
            byte = 8 * int(instruction.operands[1].partition(".B")[2] or 0)
            return [x[0] >> byte + i & 1 for i in range(7) if x[1] >> i & 1]
        case "I2F" if has("RP") and not has("U64"):  # These three start an integer division.
            nearest = np.asarray(typed(x[0]), np.float32)
            above = np.where(nearest < typed(x[0]), np.nextafter(nearest, np.inf), nearest)
            return [_bits(above)]
        case "MUFU" if has("RCP"):
            return [_bits(1 / _float(x[0]))]
        case "F2I" if has("U32") and has("TRUNC"):
            return [np.nan_to_num(_float(x[0]).astype(float)).clip(0, _WORD).astype(np.int64)]
        case "IABS":
            return [abs(_signed(x[0]))]
        case "PRMT":
            both, picks = np.left_shift(x[2], 32) | x[0], [x[1] >> 4 * i & 15 for i in range(4)]
            picked = [both >> 8 * (pick & 7) & 255 for pick in picks]
            parts = [np.where(p > 7, (b >> 7) * 255, b) for p, b in zip(picks, picked, strict=True)]
            return [sum(part << 8 * i for i, part in enumerate(parts))]
    return None


def _chosen(functions: dict[str, Any], has: Callable[[str], bool]) -> Any:
    return next(function for name, function in functions.items() if has(name))


def _look_up(table: int, a: Value, b: Value, c: Value) -> Value:
    """Return the bitwise function of three words whose truth table is the byte `table`."""
    rows = (row for row in range(8) if table >> row & 1)
    return sum((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in rows)


def _both(a: Value, b: Value) -> Value:
    return a & b & 1 | (a | b) & ~_WORD


def _float(word: Value) -> Value:
    return np.asarray(word).astype(np.uint32).view(np.float32)


def _bits(number: Value) -> Value:
    return np.asarray(number, np.float32).view(np.uint32).astype(np.int64)


def _signed(word: Value) -> Value:
    return (word ^ _SIGN) - _SIGN


def _is_number(operand: str) -> bool:
    return operand.lstrip("-")[0].isdigit()


def _is_predicate(operand: str) -> bool:
    return bool(re.fullmatch(r"!?U?P[\dT]", operand))
