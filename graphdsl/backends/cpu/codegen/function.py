"""Writes one LLVM function as text, with structured loops, branches and variables."""

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphdsl.ir.tensor import DType

LINE_BYTES = 64
"""The size of a cache line."""


class Value(NamedTuple):
    """An LLVM value: a vector, or a scalar if `width` is 1."""

    element: str
    """The LLVM type of each lane."""
    width: int
    text: str

    @property
    def type(self) -> str:
        return vector_type(self.element, self.width)

    @property
    def suffix(self) -> str:
        """How the type is spelt in an intrinsic's name."""
        element = {"float": "f32", "double": "f64", "ptr": "p0"}.get(self.element, self.element)
        return element if self.width == 1 else f"v{self.width}{element}"

    def __str__(self) -> str:
        element, width, text = self
        return f"{element} {text}" if width == 1 else f"<{width} x {element}> {text}"


def vector_type(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


def register_type(dtype: DType) -> str:
    floats = {"f4": "float", "f8": "double", "b1": "i1"}
    return floats.get(dtype.str[1:], f"i{8 * dtype.itemsize}")


def literal(number: float, element: str, width: int = 1) -> Value:
    if element in ("float", "double"):
        number = float(np.float32(number)) if element == "float" and number == number else number
        text = "0x" + struct.pack(">d", number).hex().upper()
    else:
        text = str(bool(number)).lower() if element == "i1" else str(number)
    return Value(element, width, text if width == 1 else f"splat ({element} {text})")


@functools.lru_cache(maxsize=1024)
def integer(number: int) -> Value:
    return literal(number, "i64")


class Function:
    """Builds a kernel's function, which computes the work items from `begin` up to `end`.

    Its other parameters are the table of `arguments`, the thread's `scratch`, and `resumes`. That
    is 1 if this thread has already been called in this launch, and so finds its scratch as it left
    it.
    """

    def __init__(self) -> None:
        self._open_loops: list[str] = []
        self._declarations: dict[str, None] = {}
        self._variables: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self._latest_loop = ""

    def text(self) -> str:
        parameters = "ptr %arguments, ptr %scratch, i64 %begin, i64 %end, i64 %resumes"
        head = f"define void @kernel({parameters}) nounwind {{"
        lines = [head, *self._variables, *self._lines, "  ret void", "}", *self._declarations]
        return "\n".join(lines) + "\n"

    def comment(self, text: str) -> None:
        self._lines.append(f"  ; {text}")

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def emit(self, element: str, width: int, instruction: str) -> Value:
        value = Value(element, width, f"%v{next(self._numbers)}")
        self.do(f"{value.text} = {instruction}")
        return value

    def binary(self, operation: str, a: Value, b: Value) -> Value:
        element = "i1" if "cmp" in operation else a.element
        return self.emit(element, a.width, f"{operation} {a}, {b.text}")

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.emit(a.element, a.width, f"select {condition}, {a}, {b}")

    def convert(self, operation: str, value: Value, element: str) -> Value:
        target = vector_type(element, value.width)
        return self.emit(element, value.width, f"{operation} {value} to {target}")

    def reinterpret(self, value: Value, element: str) -> Value:
        """Return a vector of integers as the same bits, cut into integers of another size."""
        if element == value.element:
            return value
        width = value.width * int(value.element[1:]) // int(element[1:])
        return self.emit(element, width, f"bitcast {value} to {vector_type(element, width)}")

    def fence(self, value: Value) -> Value:
        """Return `value`, at no cost, as something whose making LLVM cannot see or rearrange."""
        if value.element == "float":
            return self.intrinsic("arithmetic.fence", value)
        floats = self.convert("bitcast", value, "float" if value.element == "i32" else "double")
        return self.convert("bitcast", self.intrinsic("arithmetic.fence", floats), value.element)

    def call(self, name: str, like: Value | None, *arguments: Value) -> Value:
        """Call an external function. Its result has the type of `like`, or is void for None."""
        returns = like.type if like else "void"
        self._declarations[f"declare {returns} @{name}({', '.join(x.type for x in arguments)})"] = (
            None
        )
        instruction = f"call {returns} @{name}({', '.join(map(str, arguments))})"
        if like:
            return self.emit(like.element, like.width, instruction)
        self.do(instruction)
        return Value("void", 1, "")

    def call_kernel(self, kernel: Value, *arguments: Value) -> None:
        """Call another kernel's function, with `resumes` set to 0."""
        self.do(f"call void {kernel.text}({', '.join(map(str, arguments))}, i64 0)")

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        return self.call(f"llvm.{name}.{arguments[0].suffix}", arguments[0], *arguments)

    def broadcast(self, value: Value, width: int) -> Value:
        if value.width == width:
            return value
        one = self.emit(
            value.element,
            width,
            f"insertelement <{width} x {value.element}> poison, {value}, i32 0",
        )
        return self.pick(one, [0] * width)

    def pick(self, vector: Value, lanes: Sequence[int]) -> Value:
        """Return the given lanes of `vector`, as a new vector or as one scalar."""
        if list(lanes) == list(range(vector.width)):
            return vector
        if len(lanes) == 1:
            element = f"extractelement {vector}, i32 {lanes[0]}"
            return self.emit(vector.element, 1, element)
        return self._shuffle(vector, Value(vector.element, vector.width, "poison"), lanes)

    def widen(self, value: Value, width: int) -> Value:
        """Return `value` extended to `width` lanes with zeros."""
        if value.width == width:
            return value
        zero = literal(0, value.element, value.width)
        if value.width == 1:
            return self.assemble([value, *[zero] * (width - 1)])
        return self._shuffle(value, zero, [min(lane, value.width) for lane in range(width)])

    def interleave(self, a: Value, b: Value) -> Value:
        """Return a vector of pairs, each with a lane of `a` and the same lane of `b`.

        The pairs are not in lane order, but in the order that x86's unpack instructions give.
        """
        if a.width == 1:
            return self.assemble([a, b])
        lanes = sorted(range(a.width), key=lambda lane: lane % 4 // 2)
        return self._shuffle(a, b, [x for lane in lanes for x in (lane, a.width + lane)])

    def joined(self, a: Value, b: Value) -> Value:
        """Return two vectors end to end, as one. That costs nothing if each fills its registers."""
        return self._shuffle(a, b, range(2 * a.width))

    def split(self, vector: Value, width: int) -> list[Value]:
        return [self.pick(vector, range(x, x + width)) for x in range(0, vector.width, width)]

    def transposed(self, rows: Sequence[Value]) -> list[Value]:
        """Return the columns of a square of vectors, whose side is a power of two."""
        rows, block = list(rows), 1
        while block < len(rows):
            for i in (x for x in range(len(rows)) if not x & block):
                rows[i], rows[i + block] = self._exchange(rows[i], rows[i + block], block)
            block *= 2
        return rows

    def sums(self, rows: Sequence[Value]) -> Value:
        """Return a vector with the sum of each row of such a square."""
        rows, block = list(rows), 1
        while len(rows) > 1:
            pairs = (
                self._exchange(a, b, block) for a, b in zip(rows[::2], rows[1::2], strict=True)
            )
            rows, block = [self.binary("fadd", *pair) for pair in pairs], 2 * block
        return rows[0]

    def across(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine the lanes of a vector, whose width is a power of two, by halving it."""
        while vector.width > 1:
            vector = combine(*self.split(vector, vector.width // 2))
        return vector

    def _exchange(self, a: Value, b: Value, block: int) -> tuple[Value, Value]:
        """Swap each odd block of lanes in `a` with the even block before it in `b`."""
        even = [a.width + x - block if x & block else x for x in range(a.width)]
        return self._shuffle(a, b, even), self._shuffle(a, b, [x + block for x in even])

    def _shuffle(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.emit(a.element, len(lanes), f"shufflevector {a}, {b}, {mask}")

    def assemble(self, lanes: Sequence[Value]) -> Value:
        if len(lanes) == 1:
            return lanes[0]
        if 2 * len(distinct := list(dict.fromkeys(lanes))) < len(lanes):
            # Blending a few broadcasts is cheaper than inserting every lane.
            width = len(lanes)
            vector = self.broadcast(distinct[0], width)
            for value in distinct[1:]:
                taken = [place + width * (lane == value) for place, lane in enumerate(lanes)]
                vector = self._shuffle(vector, self.broadcast(value, width), taken)
            return vector
        vector = Value(lanes[0].element, len(lanes), "poison")
        for place, lane in enumerate(lanes):
            vector = self.emit(
                lane.element, len(lanes), f"insertelement {vector}, {lane}, i32 {place}"
            )
        return vector

    def union(self, floats: Sequence[Value]) -> Value:
        """Return the bitwise OR of floats, which is a zero only where all of them are."""
        bits = [self.convert("bitcast", x, "i32") for x in floats]
        return self.convert(
            "bitcast", functools.reduce(functools.partial(self.binary, "or"), bits), "float"
        )

    def marks(self, floats: Sequence[Value], skippable: Value) -> Value:
        """Return a mask of the lanes in which the `union` of `floats` is not `skippable`."""
        union = self.union(floats)
        return self.bitmask(self.binary("fcmp une", union, self.broadcast(skippable, union.width)))

    def bitmask(self, conditions: Value) -> Value:
        """Return an `i64` with a bit for each lane of `conditions`, and lane 0 in the lowest."""
        element = f"i{conditions.width}"
        mask = self.emit(element, 1, f"bitcast {conditions} to {element}")
        return mask if element == "i64" else self.convert("zext", mask, "i64")

    def offset(self, pointer: Value, element: str, count: Value) -> Value:
        return self.emit("ptr", count.width, f"getelementptr {element}, {pointer}, {count}")

    def load(
        self, pointer: Value, element: str, width: int = 1, *, volatile: bool = False
    ) -> Value:
        """Emit an unaligned load. `volatile` stops LLVM from reusing an earlier equal load."""
        kind = "volatile " * volatile + vector_type(element, width)
        return self.emit(element, width, f"load {kind}, {pointer}, align 1")

    def load_spaced(self, pointer: Value, element: str, width: int, step: int) -> Value:
        """Load every `step`th element, by picking from vectors that end at the last one wanted."""
        wanted, span = range(0, width * step, step), (width - 1) * step + 1
        result = self.load(pointer, element, width)
        for part in range(1, step):
            start = min(part * width, span - width)
            vector = self.load(self.offset(pointer, element, integer(start)), element, width)
            kept = wanted if part == 1 else range(width)
            lanes = [
                width + x - start if x // width == part else old if x < part * width else 0
                for x, old in zip(wanted, kept, strict=True)
            ]
            result = self._shuffle(result, vector, lanes)
        return result

    def store(self, value: Value, pointer: Value) -> None:
        self.do(f"store {value}, {pointer}, align 1")

    def clear(self, pointer: Value, size: Value) -> None:
        self.call("llvm.memset.p0.i64", None, pointer, literal(0, "i8"), size, literal(False, "i1"))

    def move(self, target: Value, source: Value, size: Value) -> None:
        self.call("llvm.memmove.p0.p0.i64", None, target, source, size, literal(False, "i1"))

    def prefetch(self, pointer: Value) -> None:
        """Prefetch into the level-2 cache. The address need not be valid."""
        self.call("llvm.prefetch.p0", None, pointer, *(literal(x, "i32") for x in (0, 2, 1)))

    def variable(self, initial: Value) -> "Cell":
        cell = Cell(self, Value("ptr", 1, f"%cell{next(self._numbers)}"), initial)
        self._variables.append(f"  {cell.pointer.text} = alloca {initial.type}")
        cell.set(initial)
        return cell

    @contextlib.contextmanager
    def loop(self, name: str, start: Value, stop: Value) -> Iterator[Value]:
        label = f"{name}.{next(self._numbers)}"
        counter = self.variable(start)
        is_known = start.text.isdigit() and stop.text.isdigit()
        enters = (
            literal(int(start.text) < int(stop.text), "i1")
            if is_known
            else self.binary("icmp slt", start, stop)
        )
        self.do(f"br {enters}, label %{label}, label %{label}.end")
        self._lines.append(f"{label}:")
        count = counter.get()
        shown = self.binary("add", count, integer(0))
        place, self._latest_loop = len(self._lines) - 1, label
        self._open_loops.append(label)
        yield shown
        self._open_loops.pop()
        if self._latest_loop != label:
            # This copy hides an outer loop's counter from LLVM's strength reduction, which would
            # spend a quarter of the compile time on it for no gain.
            self._declarations["declare i64 @llvm.expect.i64(i64, i64)"] = None
            self._lines[place] = f"  {shown.text} = call i64 @llvm.expect.i64({count}, i64 0)"
        counter.set(following := self.binary("add nsw", count, integer(1)))
        self.do(
            f"br {self.binary('icmp slt', following, stop)}, label %{label}, label %{label}.end"
        )
        self._lines.append(f"{label}.end:")

    def leave(self, condition: Value, loops: int) -> None:
        """If `condition` holds, jump past the end of this many of the innermost loops."""
        label = f"stay.{next(self._numbers)}"
        self.do(f"br {condition}, label %{self._open_loops[-loops]}.end, label %{label}")
        self._lines.append(f"{label}:")

    @contextlib.contextmanager
    def bits(self, name: str, mask: Value) -> Iterator[Value]:
        """Loop over the places of the bits that are set in `mask`, from the lowest up."""
        label = self._latest_loop = f"{name}.{next(self._numbers)}"
        left, branch = self.variable(mask), f"label %{label}, label %{label}.end"
        self.do(f"br {self.binary('icmp ne', mask, integer(0))}, {branch}")
        self._lines.append(f"{label}:")
        before = left.get()
        left.set(after := self.binary("and", before, self.binary("sub", before, integer(1))))
        yield self.intrinsic("cttz", before, literal(True, "i1"))
        self.do(f"br {self.binary('icmp ne', after, integer(0))}, {branch}")
        self._lines.append(f"{label}.end:")

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        label = f"if.{next(self._numbers)}"
        self.do(f"br {condition}, label %{label}, label %{label}.end")
        self._lines.append(f"{label}:")
        yield
        self.do(f"br label %{label}.end")
        self._lines.append(f"{label}.end:")


@dataclass(frozen=True)
class Cell:
    """A mutable local variable: an `alloca`, which LLVM promotes to a register."""

    function: Function
    pointer: Value
    like: Value

    def get(self) -> Value:
        return self.function.load(self.pointer, self.like.element, self.like.width)

    def set(self, value: Value) -> None:
        self.function.store(value, self.pointer)
