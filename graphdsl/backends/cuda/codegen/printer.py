"""Prints index and scalar expressions as the C++ statements of one hook.

A hook handles a vector of `width` elements, which its expressions tell apart by the variable
`lane`. Aligned, contiguous accesses become one vector access; the rest loops over the lanes.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from graphdsl.backends.cuda.codegen import syntax
from graphdsl.backends.cuda.codegen.syntax import type_name
from graphdsl.compiler.plan import Kernel, Store
from graphdsl.ir import index as ix
from graphdsl.ir.index import Index, Symbolic, Variable, never_negative, variables
from graphdsl.ir.scalar import Assignment, Call, Constant, Guard, IndexValue, Load, Lookup, Scalar
from graphdsl.ir.shapes import Conditions
from graphdsl.ir.tensor import FLOAT16, DType, Tensor


class Waived(Symbolic):
    """A condition that is taken to hold, without a test, where `flag` is not 0."""

    def __init__(self, flag: Index, condition: Index) -> None:
        ends = min(ix.low(condition), 0), max(ix.high(condition), 0)
        super().__init__((flag, condition), *ends, "~waived")

    def rebuild(self, operands: list[Index]) -> Index:
        return Waived(*operands)


class Printer:
    def __init__(
        self, kernel: Kernel, names: Mapping[Tensor | Symbolic | Scalar, str], width: int = 1
    ) -> None:
        self._kernel = kernel
        self.lines: list[str] = []
        self.width, self.lane = width, Variable("lane", width)
        self.largest_index: float = 0
        self._known = {**names, self.lane: "lane"}
        self._indent = 0
        self._numbers = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append("  " * self._indent + text)

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        """Print a braced block. Expressions that are computed inside are forgotten at its end."""
        known = dict(self._known)
        self.line(f"{head} {{".lstrip())
        self._indent += 1
        yield
        self._indent -= 1
        self.line("}")
        self._known = known

    def where(self, conditions: Conditions) -> contextlib.AbstractContextManager[None]:
        if not conditions:
            return contextlib.nullcontext()
        return self.block(f"if ({' && '.join(f'{self.index(x)} >= 0' for x in conditions)})")

    def know(self, node: Scalar | Symbolic, text: str) -> None:
        """Use the C++ expression `text` for `node` in the rest of the block."""
        self._known[node] = text

    def uniform(self, conditions: Conditions) -> Conditions:
        """Return the conditions that are the same in every lane, rewritten without the lane.

        `8*v + lane - 64 >= 0` is one of them, as it holds just where `v - 8 >= 0` does.
        """
        coarse = (x // self.width if self.lane in variables(x) else x for x in conditions)
        return tuple(x for x in coarse if self.lane not in variables(x))

    def varying(self, conditions: Conditions) -> Conditions:
        return tuple(x for x in conditions if not self.uniform((x,)))

    @contextlib.contextmanager
    def lanes(self, values: Sequence[Scalar], where: Conditions = ()) -> Iterator[None]:
        """Print a loop over the lanes for which `where` holds, after vector loads for `values`."""
        if not where:
            self.hoist_loads(values)
        self.line("#pragma unroll")
        with self.block(f"for (int lane = 0; lane < {self.width}; ++lane)"), self.where(where):
            yield

    def vector(self, value: Scalar, dtype: DType, name: str | None = None) -> str:
        """Print the computation of all the lanes of `value`, and return the vector's name."""
        name = name or self._declare_vector(dtype)
        uniform = self.uniform(value.indices) if isinstance(value, Guard) else ()
        if uniform:
            outside = value.operands[1]
            with self.where(uniform):
                self.vector(value.rebuild(value.operands, self.varying(value.indices)), dtype, name)
            with self.block("else"):
                self.vector(outside, dtype, name)
        elif isinstance(value, Load) and value.tensor.dtype == dtype and self._is_aligned(value):
            self.line(f"{name} = load<{self.width}>({self.first_address(value)});")
        else:
            with self.lanes([value]):
                self.line(f"{name}[lane] = {syntax.narrowed(self.value(value), dtype)};")
        return name

    def store(self, stores: Sequence[Store]) -> None:
        for conditions in dict.fromkeys(store.where for store in stores):
            with self.where(self.uniform(conditions)):
                self._store([x for x in stores if x.where == conditions], self.varying(conditions))

    def index(self, node: Index) -> str:
        self.largest_index = max(self.largest_index, -ix.low(node), ix.high(node))
        if isinstance(node, int):
            return str(node)
        if node not in self._known:
            self._known[node] = self._define("Index", "i", self._index_text(node))
        return self._known[node]

    def address(self, load: Load) -> str:
        return f"{self._known[load.tensor]} + {self.index(load.indices[0])}"

    def value(self, node: Scalar) -> str:
        if isinstance(node, Constant):
            return syntax.literal(node.value, node.dtype)
        if node not in self._known:
            if isinstance(node, Guard):
                self._known[node] = self._guarded(node)
            elif isinstance(node, Lookup):
                self._known[node] = self._looked_up(node)
            elif isinstance(node, Assignment):
                self._known[node] = value = self.value(node.value)
                value = syntax.narrowed(value, node.target.tensor.dtype)
                self.line(f"{self._element(node.target)} = {value};")
            else:
                dtype = _held_as(node)
                name = self._define(type_name(dtype), "x", self._value_text(node))
                self._known[node] = syntax.widened(name, dtype)
        return self._known[node]

    def _store(self, stores: Sequence[Store], varying: Conditions) -> None:
        aligned = [x.target for x in stores if not varying and self._is_aligned(x.target)]
        vectors = {target: self._declare_vector(target.tensor.dtype) for target in aligned}
        with self.lanes([store.value for store in stores], varying):
            for store in stores:
                value = syntax.narrowed(self.value(store.value), store.target.tensor.dtype)
                vector = vectors.get(store.target)
                self.line(
                    f"{f'{vector}[lane]' if vector else self._element(store.target)} = {value};"
                )
        for target, vector in vectors.items():
            self.line(f"store({self.first_address(target)}, {vector});")

    def hoist_loads(self, values: Sequence[Scalar]) -> None:
        """Print a vector load, ahead of the loop over lanes, for each aligned load in `values`."""
        pending, seen = list(values), set()
        while pending:
            node = pending.pop()
            if node in seen or node in self._known:
                continue
            seen.add(node)
            if isinstance(node, Load) and self._is_aligned(node):
                name = self._define("auto", "v", f"load<{self.width}>({self.first_address(node)})")
                self._known[node] = syntax.widened(f"{name}[lane]", node.tensor.dtype)
            elif isinstance(node, Lookup):
                pending.append(node.operands[0])
            elif not isinstance(node, Guard):
                pending.extend(node.operands)
            elif self.width > 1 and not self.varying(node.indices):
                self._known[node] = f"{self.vector(node, node.dtype)}[lane]"

    def _is_aligned(self, load: Load) -> bool:
        return is_aligned(load, self.lane)

    def first_address(self, load: Load) -> str:
        return self.address(Load(load.tensor, (load.indices[0] - self.lane,)))

    def _element(self, load: Load) -> str:
        return f"{self._known[load.tensor]}[{self.index(load.indices[0])}]"

    def _value_text(self, node: Scalar) -> str:
        if isinstance(node, Load):
            return self._element(node)
        if isinstance(node, IndexValue):
            return self.index(node.indices[0])
        assert isinstance(node, Call), node
        return syntax.call(node, [self.value(operand) for operand in node.operands])

    def _guarded(self, node: Guard) -> str:
        name, (inside, outside) = f"x{next(self._numbers)}", node.operands
        self.line(f"{type_name(node.dtype)} {name};")
        with self.where(node.indices):
            self.line(f"{name} = {self.value(inside)};")
        with self.block("else"):
            self.line(f"{name} = {self.value(outside)};")
        return name

    def _looked_up(self, node: Lookup) -> str:
        name, (position, body) = f"x{next(self._numbers)}", node.operands
        last = self.index(node.variable.extent - 1)
        place = f"minimum<long long>(maximum<long long>({self.value(position)}, 0), {last})"
        self.line(f"{type_name(node.dtype)} {name};")
        with self.block(""):
            self._known[node.variable] = self._define("Index", "i", place)
            self.line(f"{name} = {self.value(body)};")
            if node.checked:
                with self.block(f"if ({self._known[node.variable]} != {self.value(position)})"):
                    self.line(f"{self._element(self._kernel.flag_of(node))} = 1;")
                    # The error may reach the caller after the results, which must not look right.
                    if node.dtype.kind == "f":
                        self.line(f"{name} = {syntax.literal(math.nan, node.dtype)};")
        return name

    def _index_text(self, node: Symbolic) -> str:
        operands = [self.index(operand) for operand in node.operands]
        match node:
            case ix.Sum():
                # No partial sum may overflow either.
                bounds = (abs(scale) * max(-term.low, term.high) for term, scale in node.terms)
                self.largest_index = max(self.largest_index, sum(bounds) + abs(node.constant))
                pairs = zip(operands, node.terms, strict=True)
                parts = [x if scale == 1 else f"{scale} * {x}" for x, (_, scale) in pairs]
                text = " + ".join(parts + [str(node.constant)] * (node.constant != 0))
                return text.replace("+ -1 * ", "- ").replace("+ -", "- ")
            case Waived():
                return "{} ? 0 : {}".format(*operands)
            case ix.Product():
                return " * ".join(operands)
            case ix.Minimum() | ix.Maximum():
                return f"{type(node).__name__.lower()}<Index>({', '.join(operands)})"
            case ix.Quotient() | ix.Remainder():
                return self._division_text(node, *operands)
        assert isinstance(node, ix.Extent), f"{node} has no value here"
        return operands[0]

    def _division_text(self, node: Symbolic, a: str, b: str) -> str:
        if not isinstance(node.operands[1], int):  # An empty axis must not divide by zero.
            b = f"maximum<Index>({b}, 1)"
        if never_negative(node.operands[0]):
            return f"{a} {'/' if isinstance(node, ix.Quotient) else '%'} {b}"
        quotient = f"floor_divide<Index>({a}, {b})"
        return quotient if isinstance(node, ix.Quotient) else f"{a} - {quotient} * {b}"

    def _define(self, type: str, prefix: str, text: str) -> str:
        name = f"{prefix}{next(self._numbers)}"
        self.line(f"const {type} {name} = {text};")
        return name

    def _declare_vector(self, dtype: DType) -> str:
        name = f"v{next(self._numbers)}"
        self.line(f"Vector<{type_name(dtype)}, {self.width}> {name};")
        return name


def is_aligned(load: Load, lane: Variable) -> bool:
    """Whether the lanes of a load are one aligned vector."""
    first = load.indices[0] - lane
    return lane.extent != 1 and lane not in variables(first) and first % lane.extent == 0


def _held_as(node: Scalar) -> DType:
    """Return the type of the variable for `node`. A half is widened only where it is used."""
    if isinstance(node, Call) and node.function == "from_half_bits":
        return FLOAT16
    return node.tensor.dtype if isinstance(node, Load) else node.dtype
