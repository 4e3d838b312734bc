"""Multiplies one row of floats by 4-bit codes on the processor's dot products of bytes.

Turning each code into a float takes longer than reading it from memory. So the row is turned into
integers instead, once for all the channels. Each span of up to 32 inputs shares a power of two, its
unit, and each input is then a 32-bit integer, whose four bytes are signed digits:

    x = (d0 + d1 * 2^8 + d2 * 2^16 + d3 * 2^24) * unit

A dot product sums each digit times the codes exactly. The unit is 2^-30 of the span's largest
input, so an input within 2^-7 of that loses no bit, and one within 2^-14 keeps 17 bits. A span
that has a smaller one, other than 0, or one that is not finite, is marked to be summed in floats.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from graphdsl.backends.cpu.codegen.function import Value, literal
from graphdsl.backends.cpu.contraction.multipliers import Multiplier, byte_types
from graphdsl.backends.cpu.contraction.template import Template
from graphdsl.ir.index import Index, Variable
from graphdsl.ir.primitives import ContractTypes
from graphdsl.ir.shapes import estimate
from graphdsl.ir.tensor import INT32, is_byte

_LONGEST_SPAN, _WORD, _DIGITS = 32, 8, 4
_UNIT_BITS, _RANGE_BITS = 30, 14
_LEAST_EXPONENT, _MOST_EXPONENT = 127 - 90, 127 + 110
"""Between these biased exponents, neither a unit nor a span's sum leaves float32's range."""
_UNIT, _LOW_SUM, _HIGH_SUM, _HEADER = 0, 1, 2, 4
"""A span's record has its unit, or 0 for floats, and minus the sums of its integers' halves,
times any known zero point. Then, for each word of codes and each digit, come the bytes of the even
steps and those of the odd."""


class FixedPointRow:
    """A tile's only row of inputs, as records in the template's scratch from `start` on."""

    def __init__(self, template: Template, start: Index) -> None:
        format, machine, byte = template.tile.quantization, template.machine, np.dtype(np.int8)
        assert format is not None
        self._template, self._code, self._start = template, template.code, start
        self._multiplier = Multiplier(
            machine, ContractTypes(*byte_types(machine, byte, byte), INT32)
        )
        self._zero = format.zero if format.zeros is None else 1
        self.span = min(format.group, _LONGEST_SPAN)
        self._spans = estimate(template.tile.depth) // self.span
        self.scratch_floats = self._spans * (_HEADER + self.span)

    @staticmethod
    def suits(template: Template) -> bool:
        """Whether the template has 4-bit codes, whole zero points, and instructions that pay."""
        format = template.tile.quantization
        if not format or format.bits != 4 or template.machine.byte_product == "pmaddwd":
            return False
        is_deep = estimate(template.tile.depth) >= _LONGEST_SPAN
        return is_deep and (format.zeros is None or is_byte(format.zeros))

    def convert(self, input: Value) -> None:
        """Write the records for the floats that lie side by side at `input`."""
        code, emitter, width = self._code, self._template.emitter, self.span
        code.comment("Write the row in fixed point")
        with emitter.loop(span := Variable("k.span", self._spans)):
            x = code.load(code.offset(input, "float", emitter.index(span * width)), "float", width)
            exponent, fits = self._exponent(x)
            # The biased exponents of a power of two and of its reciprocal add up to 254.
            unit = self._with("sub", exponent, _UNIT_BITS)
            inverse = code.binary("sub", literal(254, "i32"), unit)
            factor = code.convert("bitcast", self._with("shl", inverse, 23), "float")
            scaled = code.binary("fmul", x, code.broadcast(factor, width))
            scaled = code.select(fits, scaled, literal(0, "float", width))
            whole = code.convert("fptosi", code.intrinsic("rint", scaled), "i32")
            high = self._with("ashr", self._with("add", whole, 0x8080), 16)
            low = code.binary("sub", whole, self._with("shl", high, 16))
            marked = code.select(fits, self._with("shl", unit, 23), literal(0, "i32"))
            code.store(marked, self._field(span, _UNIT))
            for place, half in ((_LOW_SUM, low), (_HIGH_SUM, high)):
                total = code.across(half, partial(code.binary, "add"))
                code.store(self._with("mul", total, -self._zero), self._field(span, place))
            # Adding 128 to a digit carries what it borrows, and the XOR takes that off again.
            digits = self._with("xor", self._with("add", whole, 0x808080), 0x808080)
            order = [
                _DIGITS * (first + step) + digit
                for first in range(0, width, _WORD)
                for digit in range(_DIGITS)
                for step in (0, 2, 4, 6, 1, 3, 5, 7)
            ]
            code.store(code.pick(code.reinterpret(digits, "i8"), order), self._field(span, _HEADER))

    def needs_floats(self, span: Index) -> Value:
        return self._with("icmp eq", self._code.load(self._field(span, _UNIT), "i32"), 0)

    def multiply(
        self, span: Index, words: Callable[[int], Sequence[Value]], zeros: Sequence[Value | None]
    ) -> list[Value]:
        """Return a span's sums of inputs times codes less zero points, for vectors of channels.

        `words` loads the vectors' words of codes by number. `zeros` has each one's zero points as
        int32, or None if they are a known number.
        """
        code, lanes = self._code, self._template.lanes

        def spread(place: int, element: str = "i32") -> Value:
            return code.broadcast(code.load(self._field(span, place), element), lanes)

        def start(place: int, zero: Value | None) -> Value:
            return spread(place) if zero is None else code.binary("mul", spread(place), zero)

        none = literal(0, "i32", lanes)
        sums = [[start(_LOW_SUM, x), none, start(_HIGH_SUM, x), none] for x in zeros]
        for word in range(self.span // _WORD):
            loaded = words(word)
            for odd in (0, 1):
                codes = [
                    self._with("and", self._with("lshr", x, 4 * odd), 0x0F0F0F0F) for x in loaded
                ]
                for digit in range(_DIGITS):
                    inputs = spread(_HEADER + word * _WORD + 2 * digit + odd)
                    for each, own in zip(codes, sums, strict=True):
                        own[digit] = self._multiplier.accumulate(code, each, inputs, own[digit])
        return [code.binary("fmul", self._joined(x), spread(_UNIT, "float")) for x in sums]

    def _joined(self, digits: Sequence[Value]) -> Value:
        """Return as a float the number whose digits have these sums. Each pair fits in int32."""
        code = self._code
        low, high = (
            code.convert("sitofp", code.binary("add", x, self._with("shl", y, 8)), "float")
            for x, y in (digits[:2], digits[2:])
        )
        return code.intrinsic("fmuladd", high, literal(2**16, "float", high.width), low)

    def _exponent(self, x: Value) -> tuple[Value, Value]:
        """Return the biased exponent of the largest of `x`, and whether fixed point holds them."""
        code = self._code
        sizes = self._with("and", code.convert("bitcast", x, "i32"), 2**31 - 1)
        # Rounding the largest up a little leaves room for the carries between digits.
        largest = self._with("add", code.across(sizes, partial(code.intrinsic, "umax")), 1 << 17)
        exponent = code.intrinsic(
            "umax", self._with("lshr", largest, 23), literal(_LEAST_EXPONENT, "i32")
        )
        # Less 1, a zero wraps round to the largest number, and so is left out.
        least = code.across(self._with("sub", sizes, 1), partial(code.intrinsic, "umin"))
        floor = self._with("shl", self._with("sub", exponent, _RANGE_BITS), 23)
        is_near = code.binary("icmp uge", least, floor)
        return exponent, code.binary(
            "and", is_near, self._with("icmp ule", exponent, _MOST_EXPONENT)
        )

    def _with(self, operation: str, value: Value, number: int) -> Value:
        return self._code.binary(operation, value, literal(number, "i32", value.width))

    def _field(self, span: Index, place: int) -> Value:
        return self._template.scratch(self._start + span * (_HEADER + self.span) + place)
