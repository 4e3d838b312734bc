"""Assembles a kernel's source from hand-written skeletons and a generated struct of hooks.

A skeleton (`kernels/*.cuh`) is a C++ template with the loops and the synchronisation. Its parameter
`Hooks` supplies what varies: sizes, constants, and functions such as the epilogue.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from importlib import resources
from typing import TypeAlias

from graphdsl.backends.cuda.codegen.printer import Printer
from graphdsl.backends.cuda.codegen.syntax import type_name
from graphdsl.backends.cuda.runtime.driver import KernelText
from graphdsl.compiler.plan import Kernel, LoopKernel
from graphdsl.ir import index as ix
from graphdsl.ir.index import Index, Symbol, Symbolic, Variable, as_extent
from graphdsl.ir.scalar import Scalar
from graphdsl.ir.shapes import Conditions, extents, unflatten, volume
from graphdsl.ir.tensor import Tensor

_LARGEST_INT = 2**31 - 2**16
"""Leaves room for the skeletons to round sizes up to whole blocks."""


Indirect: TypeAlias = Set[Tensor | Symbol]
"""The buffers and symbols that kernels read from a table in device memory.

They may change between runs, and a captured CUDA graph cannot change its arguments.
"""


@dataclass(frozen=True)
class KernelCode:
    text: KernelText
    blocks: Index


class Hooks:
    """Builds the `Hooks` struct of one kernel, a member at a time."""

    def __init__(self, kernel: Kernel, indirect: Indirect) -> None:
        self._kernel, self._indirect = kernel, indirect
        self._read_only = set(kernel.reads) - set(kernel.writes)
        self._names: dict[Tensor | Symbolic | Scalar, str] = {}
        for number, buffer in enumerate(kernel.buffers):
            self._names[buffer] = f"{'in' if buffer in self._read_only else 'out'}{number}"
        self._names.update(
            {symbol: f"size{number}" for number, symbol in enumerate(kernel.symbols)}
        )
        self._lines: list[str] = []
        self._subclasses: list[str] = []
        self._largest = max(map(ix.high, [*(x.shape[0] for x in kernel.buffers), *kernel.symbols]))

    def add(self, line: str) -> None:
        self._lines.append(line)

    def constants(self, **values: int) -> None:
        for kind in (int, bool):
            if listed := [f"{k} = {str(x).lower()}" for k, x in values.items() if type(x) is kind]:
                self.add(f"static constexpr {kind.__name__} {', '.join(listed)};")

    def sizes(self, **sizes: Index) -> None:
        """Add a member function that returns each size, which may depend on symbols."""
        for name, size in sizes.items():
            with self.function(f"Index {name}()") as code:
                code.line(f"return {code.index(size)};")

    @contextlib.contextmanager
    def struct(self, name: str) -> Iterator[None]:
        """Add a nested struct, with the constants that are added inside the `with` block."""
        outside, self._lines = self._lines, []
        yield
        self._lines = [*outside, "", f"struct {name} {{", *(f"  {x}" for x in self._lines), "};"]

    @contextlib.contextmanager
    def subclass(self, name: str) -> Iterator[None]:
        """Add a struct derived from `Hooks`, with the members added in the `with` block."""
        outside, self._lines = self._lines, []
        yield
        members = (f"  {line}".rstrip() for line in self._lines)
        self._subclasses += [f"struct {name} : Hooks {{", *members, "};\n"]
        self._lines = outside

    def counters(self, **counters: Symbolic) -> None:
        """Add a member for each counter, which the skeleton sets and every hook may use."""
        for name, counter in counters.items():
            self._names[counter] = name
            self.add(f"Index {name} = 0;")

    def predicate(
        self, name: str, conditions: Conditions, *parameters: Variable, tag: str = ""
    ) -> None:
        """Add a member function that says whether all the conditions hold.

        `tag` is the type of a last parameter, which only selects among overloads.
        """
        with self.function(f"bool {name}({tag})", *parameters) as code:
            tests = [f"{code.index(condition)} >= 0" for condition in conditions]
            code.line(f"return {' && '.join(tests) or 'true'};")

    @contextlib.contextmanager
    def function(self, head: str, *parameters: Variable, width: int = 1) -> Iterator[Printer]:
        """Add a member function, and yield the printer for its body.

        `head` is its signature, such as `"void compute()"`. The variables in `parameters` are
        inserted before any parameters that it lists.
        """
        code = Printer(self._kernel, {**self._names, **{x: x.name for x in parameters}}, width)
        yield code
        self._largest = max(self._largest, code.largest_index)
        result, _, rest = head.partition("(")
        listed = ", ".join([*(f"Index {x}" for x in parameters), *filter(None, [rest[:-1]])])
        head = f"INLINE {result}({listed}){'' if head.startswith('static') else ' const'}"
        if len(code.lines) <= 1:
            self.add(f"{head} {{ {''.join(code.lines)} }}")
        else:
            self._lines += ["", f"{head} {{", *(f"  {line}" for line in code.lines), "}"]

    def code(
        self,
        entry: str,
        skeletons: Sequence[str],
        run: str,
        blocks: Index,
        threads: int,
        shared: int,
        resident: int = 1,
    ) -> KernelCode:
        """Return the complete kernel, whose `entry` function calls `run` with the hooks.

        If `blocks` depends on an indirect symbol, the grid may be larger, and the surplus blocks
        return at once. So a skeleton must not read `gridDim`. NVRTC limits its use of registers so
        that `resident` blocks fit on a multiprocessor.
        """
        if has_surplus := not self._indirect.isdisjoint(ix.symbols(blocks)):
            self.sizes(grid_blocks=blocks)
        kernel = self._kernel
        members, parameters, arguments = [], [], []
        for buffer in kernel.buffers:
            name = self._names[buffer]
            pointer = f"{'const ' * (buffer in self._read_only)}{type_name(buffer.dtype)}*"
            # In a loop, threads read one another's stores, which `__restrict__` would deny.
            is_shared = isinstance(kernel, LoopKernel) and buffer not in self._read_only
            member = f"{pointer} {'' if is_shared else '__restrict__ '}{name}"
            members.append(f"{member};")
            moves = buffer in self._indirect
            parameters.append(f"{pointer} const* {name}" if moves else member)
            arguments.append(f"*{name}" if moves else name)
        for symbol in kernel.symbols:
            name, moves = self._names[symbol], symbol in self._indirect
            members.append(f"Index {name};")
            parameters.append(f"const long long* {name}" if moves else f"long long {name}")
            arguments.append(f"Hooks::Index({'*' * moves}{name})")
        index = "int" if self._largest <= _LARGEST_INT else "long long"
        body = [
            f"using Index = {index};",
            f"static constexpr int THREADS = {threads};",
            *members,
            *self._lines,
        ]
        bounds = f"{threads}, {resident}"
        hooks = f"Hooks{{{', '.join(arguments)}}}"
        statements = [f"  {run}({hooks});"]
        if has_surplus:
            statements = [
                f"  const Hooks hooks = {hooks};",
                f"  if (Hooks::Index(blockIdx.x) < hooks.grid_blocks()) {run}(hooks);",
            ]
        generated = [
            "// The generated part.\n",
            "struct Hooks {",
            *(f"  {line}".rstrip() for line in body),
            "};\n",
            *self._subclasses,
            f'extern "C" __global__ void __launch_bounds__({bounds}) {entry}(',
            ",\n".join(f"    {parameter}" for parameter in parameters) + ") {",
            *statements,
            "}\n",
        ]
        parts = [*map(_skeleton, ("ptx", "common", *skeletons)), "\n".join(generated)]
        return KernelCode(KernelText(entry, "\n".join(parts), threads, shared), blocks)


def widest_vector(buffers: Sequence[Tensor]) -> int:
    """Return the lanes in a vector: 8 if any buffer has elements under 4 bytes, or else 4."""
    return 8 if min(buffer.dtype.itemsize for buffer in buffers) < 4 else 4


def vector_width(axis: Variable, most: int) -> int:
    """Return the widest power of two, up to `most`, that is sure to divide the axis's extent."""
    terms, constant = ix.split_terms(axis.extent)
    return math.gcd(most, constant, *terms.values())


def linearize(
    name: str, axes: Sequence[Variable], width: int = 1
) -> tuple[Variable, dict[Symbolic, Index]]:
    """Collapse `axes` into one variable, and return it with each axis in terms of it.

    With `width` above 1 the variable counts vectors along the last axis, whose index then also uses
    the variable `lane`.
    """
    shape = [*extents(axes[:-1]), *(x.extent // width for x in axes[-1:])]
    number = Variable(name, volume(shape))
    indices = list(unflatten(number.index, [as_extent(size) for size in shape]))
    if width > 1:
        indices[-1] = indices[-1] * width + Variable("lane", width)
    return number, dict(zip(axes, indices, strict=True))


@functools.cache
def _skeleton(name: str) -> str:
    return (
        resources.files("graphdsl.backends.cuda")
        .joinpath("kernels", f"{name}.cuh")
        .read_text("utf-8")
    )
