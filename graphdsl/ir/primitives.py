"""The few primitives that every operator lowers to, and graphs of them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self, TypeAlias

from graphdsl.ir.carry import Carry
from graphdsl.ir.forking import cached_property
from graphdsl.ir.index import Index, Shape, Step, Symbol, Variable, ceil_divide
from graphdsl.ir.reducers import Reducer
from graphdsl.ir.scalar import InnerProduct, Load, Scalar, Slot, as_index, loads, rewrite, walk
from graphdsl.ir.shapes import Conditions, axes_over, estimate, extents, position, symbols_in
from graphdsl.ir.tensor import FLOAT16, FLOAT32, Array, DType, Tensor

Precision: TypeAlias = Literal["float32", "tf32", "float16"]


@dataclass(frozen=True, eq=False)
class BasePrimitive:
    """What every primitive has. Annotate with `Primitive`, the union of all the kinds."""

    operator: str
    """The name of the user's operator that this is part of."""
    outputs: tuple[Tensor, ...]
    values: tuple[Scalar, ...]
    """Every scalar expression in the primitive. Each kind says what they mean."""

    @property
    def output(self) -> Tensor:
        (only,) = self.outputs
        return only

    @cached_property
    def axes(self) -> tuple[Variable, ...]:
        """A loop variable for each axis of the outputs."""
        return axes_over(self.outputs[0].shape)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(load.tensor for load in loads(*self.values)))

    def loops(self) -> tuple[Variable, ...]:
        """Return every loop variable: `axes`, and any that are summed or iterated over."""
        return self.axes

    @property
    def is_symbolic(self) -> bool:
        """Whether any size or index here is unknown until the model runs."""
        return bool(self.symbols)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        indices = (index for node in walk(*self.values) for index in node.indices)
        shapes = (size for tensor in self.outputs + self.inputs for size in tensor.shape)
        return symbols_in([*extents(self.loops()), *indices, *shapes])

    @property
    def is_broadcast(self) -> bool:
        """Whether this only repeats elements or generates them from their indices.

        Such a result is cheaper to recompute than to store.
        """
        return False

    def with_loads(self, change: Callable[[Load], Scalar]) -> Self:
        """Return this primitive with each load replaced by `change(load)`."""
        return replace(self, values=tuple(rewrite(value, change) for value in self.values))


@dataclass(frozen=True, eq=False)
class Map(BasePrimitive):
    """Each element of the output is one scalar expression of its position."""

    @property
    def value(self) -> Scalar:
        return self.values[0]

    @property
    def is_view(self) -> bool:
        """Whether this only rearranges elements, as a transpose or a slice does."""
        return isinstance(self.value, Load)

    @property
    def is_broadcast(self) -> bool:
        read = sum(estimate(*tensor.shape) for tensor in self.inputs)
        return (self.is_view or not read) and estimate(*self.output.shape) > max(read, 1)

    def __str__(self) -> str:
        return f"{self.output} = {self.value}"


@dataclass(frozen=True, eq=False)
class Reduce(BasePrimitive):
    """Each element of the outputs is `reducer` applied to `values` along the axes in `over`."""

    over: tuple[Variable, ...]
    reducer: Reducer
    where: Conditions = ()
    """Only elements for which these conditions hold are reduced."""

    def loops(self) -> tuple[Variable, ...]:
        return self.axes + self.over

    def __str__(self) -> str:
        outputs, over = ", ".join(map(str, self.outputs)), _describe_axes(self.over)
        return f"{outputs} = {self.reducer} over {over} of {', '.join(map(str, self.values))}"


@dataclass(frozen=True)
class Window:
    """How a filter slides along one axis. Padding is not here: it is a guard on the input."""

    size: Index = 1
    stride: int = 1
    dilation: int = 1
    used: Index | None = None
    """How many of the taps are in use, if that depends on an outer axis.

    The phases of a transposed convolution have filters of different lengths.
    """

    @property
    def taps(self) -> Index:
        return self.size if self.used is None else self.used

    def span(self, outputs: Index) -> Index:
        """Return how many input positions are read by `outputs` neighbouring outputs."""
        return (outputs - 1) * self.stride + (self.size - 1) * self.dilation + 1


@dataclass(frozen=True)
class ContractTypes:
    """The types of a contraction's operands and of its sums.

    All three are the same, unless the operands are bytes. Their sums are then int32.
    """

    input: DType
    filter: DType
    sums: DType

    @property
    def are_bytes(self) -> bool:
        return self.input != self.sums

    def __str__(self) -> str:
        return f"{self.input} x {self.filter}" if self.are_bytes else str(self.sums)


FLOAT32_TYPES = ContractTypes(FLOAT32, FLOAT32, FLOAT32)


@dataclass(frozen=True)
class Quantization:
    """The format of a packed filter whose floats are `(code - zero point) * scale`."""

    codes: DType
    bits: int
    """The bits of a code, 4 or 8."""
    group: int
    """How many steps of K share a scale and a zero point."""
    scales: DType
    zeros: DType | None
    """The type of the zero points, or None if they are all `zero`."""
    zero: int


@dataclass(frozen=True)
class Tile:
    """How a back end blocks a contraction, which also fixes the layout of the packed filter.

    One work item computes `rows` x `columns` output pixels for a block of output channels.
    """

    rows: int
    columns: int
    channels: int
    """Output channels (N) in a block."""
    depth: Index
    """Input channels (K) in a block."""
    run: int = 1
    """How many input channels lie side by side in the packed filter."""
    operands: Precision = "float32"
    """The precision that the operands of float32 sums are rounded to."""
    split_k: int = 1
    """The number of parts that K is split into. A further kernel adds up their sums."""
    winograd: int = 0
    """The m of Winograd's F(m, 3), or 0 for direct multiplication."""
    skips_zeros: bool = False
    """Whether inputs that are 0 are left out of the sums."""
    narrow_filter: DType | None = None
    """The type of a filter that is packed as it is, and which the kernel widens."""
    quantization: Quantization | None = None
    """The format of such a filter, if it holds integers that stand for floats."""

    types: ContractTypes = field(default=FLOAT32_TYPES, kw_only=True)
    """The types of the contraction that the tile is for."""

    @property
    def operand_type(self) -> DType:
        """The type that the input is multiplied in."""
        return FLOAT16 if self.operands == "float16" else self.types.input

    @property
    def filter_type(self) -> DType:
        """The type of the packed filter."""
        if self.narrow_filter is not None:
            return self.narrow_filter
        return FLOAT16 if self.operands == "float16" else self.types.filter

    def depth_blocks(self, depth: Index) -> Index:
        return 1 if depth == self.depth else ceil_divide(depth, self.depth)

    def __str__(self) -> str:
        operands = f"{self.operands} " * (self.operands != "float32")
        operands += f"{self.types} " * (self.types != FLOAT32_TYPES)
        methods = [f"Winograd F({self.winograd}, 3)"] * (self.winograd > 0)
        methods += ["zero skipping"] * self.skips_zeros
        operands += f"{' with '.join(methods)} on " * bool(methods)
        size = f"{self.rows}x{self.columns} pixels x {self.channels} channels"
        size += f" of {self.quantization.bits}-bit weights" if self.quantization else ""
        return (
            f"{operands}{size}, K{f' cut in {self.split_k},' * (self.split_k > 1)} by {self.depth}"
        )


@dataclass(frozen=True)
class DepthwiseTile(Tile):
    """The tile of a `TiledDepthwise`, whose depth is 1."""

    producer: Tile | None = None
    """The tile of the contraction that computes this tile's input, if one is fused before it."""

    def __str__(self) -> str:
        size = f"depthwise {self.rows}x{self.columns} pixels x {self.channels} channels"
        return f"{self.producer}; then {size}" if self.producer else size


class Contraction:
    """The loop nest of a convolution or a matrix product.

        output[outer, pixel, n] = sum over k and tap of
            input(outer, pixel * stride + tap * dilation, k) * filter(outer, tap, k, n)

    Batches and groups are outer axes, and the rows of a matrix are pixels with a window of one.

    A contraction has a type for each stage of compilation. An operator declares a `Contract`. The
    compiler offers its back end several `Form`s, and makes a `TiledContract` of the one chosen.
    """

    windows: tuple[Window, ...]
    depth: Index
    """The extent of `k`."""

    @cached_property
    @abstractmethod
    def axes(self) -> tuple[Variable, ...]:
        """The output's axes: the outer ones, a pixel axis for each window, and then `n`."""

    @property
    def outer(self) -> tuple[Variable, ...]:
        return self.axes[: -1 - len(self.windows)]

    @property
    def pixels(self) -> tuple[Variable, ...]:
        return self.axes[-1 - len(self.windows) : -1]

    @property
    def n(self) -> Variable:
        return self.axes[-1]

    @property
    def k(self) -> Variable:
        return Variable("k", self.depth)

    @property
    def taps(self) -> tuple[Variable, ...]:
        """A variable for each window, over the positions in the filter."""
        return axes_over([window.size for window in self.windows], "t")

    @property
    def positions(self) -> tuple[Variable, ...]:
        """A variable for each window, over the positions in the padded input."""
        pairs = zip(self.windows, extents(self.pixels), strict=True)
        return axes_over([window.span(size) for window, size in pairs], "p")

    @property
    def is_pointwise(self) -> bool:
        return all(window.size == 1 and window.used is None for window in self.windows)

    def loops(self) -> tuple[Variable, ...]:
        return (*self.axes, *self.taps, self.k)


@dataclass(frozen=True)
class ContractShape(Contraction):
    """A contraction's sizes alone. It supplies the variables in which operands are written."""

    shape: Shape
    windows: tuple[Window, ...]
    depth: Index

    @cached_property
    def axes(self) -> tuple[Variable, ...]:
        return axes_over(self.shape)


@dataclass(frozen=True)
class Form(ContractShape):
    """The sizes of a contraction as a kernel template needs it: with two windows of known size."""

    windows: tuple[Window, Window]


class _ContractPrimitive(Contraction, BasePrimitive):
    """A contraction with its operands. If it has two outputs, their channels alternate along N."""

    @cached_property
    def axes(self) -> tuple[Variable, ...]:
        *others, channels = self.outputs[0].shape
        return axes_over((*others, channels * len(self.outputs)))

    @property
    def input(self) -> Scalar:
        """An expression of `outer`, `positions` and `k`."""
        return self.values[0]

    def __str__(self) -> str:
        outputs, over = ", ".join(map(str, self.outputs)), _describe_axes((*self.taps, self.k))
        return f"{outputs} = sum over {over} of {self.input} * {self.values[1]}"


@dataclass(frozen=True, eq=False)
class Contract(_ContractPrimitive):
    """A contraction as an operator declares it, with any number of windows and any filter."""

    values: tuple[Scalar, Scalar]
    windows: tuple[Window, ...]
    depth: Index
    is_sparse: bool = False
    """Whether many of the inputs are likely to be 0. This changes only the choice of a tile."""

    @property
    def filter(self) -> Scalar:
        """An expression of `outer`, `taps`, `k` and `n`."""
        return self.values[1]

    @property
    def types(self) -> ContractTypes:
        return ContractTypes(self.input.dtype, self.filter.dtype, self.outputs[0].dtype)


@dataclass(frozen=True, eq=False)
class TiledContract(_ContractPrimitive):
    """A contraction that is ready for a kernel template: it has a form, a tile and a packed filter.

    A template walks a packed array by pointer, so each is given as the load of its first element.
    """

    values: tuple[Scalar, Load, *tuple[Load, ...]]
    windows: tuple[Window, Window]
    depth: Index
    tile: Tile
    operators: tuple[str, ...] = ()
    """The user's operators that were fused into its input before it was tiled."""

    @property
    def form(self) -> Form:
        return Form(extents(self.axes), self.windows, self.depth)

    @property
    def filter(self) -> Load:
        return self.values[1]

    @property
    def filters(self) -> tuple[Load, ...]:
        """`filter`, and then what the tile's method derives from it.

        That is its channel weights and its transform for Winograd's method, and the value that may
        be skipped for zero skipping. A quantised filter's scales and zero points come last.
        """
        return self.values[1:]

    def staged(self) -> list[tuple[Scalar, Variable]]:
        """Return each input that is staged for a tile, with its channels, the innermost last."""
        return [(self.input, self.k)]


@dataclass(frozen=True, eq=False)
class TiledDepthwise(TiledContract):
    """A depthwise convolution that is ready for a kernel template.

    Its groups are N and its depth is 1, so its input is an expression of `outer`, `positions` and
    `n`. That may hold an `InnerProduct`, which the template computes for the halo of each tile.
    """

    tile: DepthwiseTile

    @cached_property
    def producer(self) -> InnerProduct | None:
        return next((x for x in walk(self.input) if isinstance(x, InnerProduct)), None)

    @property
    def filters(self) -> tuple[Load, ...]:
        return (self.filter,) if self.producer is None else (self.filter, self.producer.filter)

    def staged(self) -> list[tuple[Scalar, Variable]]:
        inner = [] if self.producer is None else [(self.producer.input, self.producer.k)]
        return [(self.input, self.n), *inner]


@dataclass(frozen=True)
class AttentionTile:
    """How a back end blocks attention. One work item takes `rows` queries through their keys."""

    rows: Index
    keys: int
    """How many keys are scored at a time."""
    parts: Index = 1
    """The number of items that share a tile's keys. A further kernel merges their states."""
    operands: Precision = "float32"
    """The precision that the operands of both products are rounded to."""

    def __str__(self) -> str:
        operands = f"{self.operands} " * (self.operands != "float32")
        parts = f", with the keys cut in {self.parts}" * (self.parts != 1)
        return f"{operands}{self.rows} queries x {self.keys} keys{parts}"


PRODUCT = Slot("product", FLOAT32)
"""The dot product of a query and a key, in the formula for their score."""


@dataclass(frozen=True, eq=False)
class Attention(BasePrimitive):
    """A product, a softmax and a second product, whose scores never reach memory.

        product = sum over k of query(outer, row, k) * key(outer, j, k)
        largest[outer, row, n] = the largest over j of score(outer, row, j, product)
        total[outer, row, n] = sum over j of exp(score - largest)
        sum[outer, row, n] = sum over j of exp(score - largest) * value(outer, j, n)

    The three outputs are a state of `WeightedExponentials`, and the first two do not vary with
    `n`. A map divides the sum by the total. No operator declares this: the compiler finds it.
    """

    values: tuple[Scalar, ...]
    length: Index
    """The number of keys, and the extent of `j`."""
    depth: int
    """The extent of `k`."""
    operators: tuple[str, ...]
    """The user's operators that were fused into it."""
    tile: AttentionTile = AttentionTile(1, 1)

    @property
    def outer(self) -> tuple[Variable, ...]:
        return self.axes[:-2]

    @property
    def row(self) -> Variable:
        return self.axes[-2]

    @property
    def n(self) -> Variable:
        """Runs along a value. Its extent is never symbolic."""
        return self.axes[-1]

    @property
    def j(self) -> Variable:
        return Variable("j", self.length)

    @property
    def k(self) -> Variable:
        return Variable("k", self.depth)

    @property
    def part(self) -> Variable:
        """A further outer axis, on which only `begin` and `end` depend."""
        return Variable("part", self.tile.parts)

    @property
    def query(self) -> Scalar:
        return self.values[0]

    @property
    def key(self) -> Scalar:
        return self.values[1]

    @property
    def score(self) -> Scalar:
        return self.values[2]

    @property
    def value(self) -> Scalar:
        return self.values[3]

    @property
    def begin(self) -> Index:
        """The first key of a row, which is never negative. See `end`."""
        return as_index(self.values[4])

    @property
    def end(self) -> Index:
        """The end of a row's keys, which is at most `length`, and may lie before `begin`.

        Neither bound falls as `row` rises. Some neighbouring rows take the keys from the `begin`
        of the first to the `end` of the last, and no others. That gives a row keys outside its own
        range only where their score is too low to have any weight.
        """
        return as_index(self.values[5])

    def loops(self) -> tuple[Variable, ...]:
        return (*self.axes, self.part, self.j, self.k)

    def __str__(self) -> str:
        product = f"{PRODUCT} = sum over {_describe_axes((self.k,))} of {self.query} * {self.key}"
        weights = f"weighted by the softmax of {self.score}, where {product}"
        keys = f"{self.begin} <= j < {self.end}"
        return f"{', '.join(map(str, self.outputs))} = {self.value} over {keys}, {weights}"


@dataclass(frozen=True, eq=False)
class Concat(BasePrimitive):
    """Concatenates tensors along `axis`. Each value is a one-to-one load of a part."""

    axis: int

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return tuple(value.tensor for value in self.values if isinstance(value, Load))

    def __str__(self) -> str:
        return f"{self.output} = {' | '.join(x.name for x in self.parts)} along axis {self.axis}"


def previous(dtype: DType) -> Slot:
    """Return the placeholder for what an `Update`'s value was one step before, or 0 at first."""
    return Slot("previous", dtype)


@dataclass(frozen=True, eq=False)
class Update(BasePrimitive):
    """The output starts as `initial`, and is changed in place, as in a scatter or a running sum.

    The one value holds an `Assignment` to the output. It is evaluated in order along `over`, at
    each point of `parallel`. Different points of `parallel` never touch the same element. With
    no `initial`, every element must be assigned, and none may be read before that. A `Break` round
    the value lets the data end the loops early.
    """

    initial: Tensor | None
    parallel: tuple[Variable, ...]
    over: tuple[Variable, ...]

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        read = (load.tensor for load in loads(*self.values) if load.tensor is not self.output)
        return tuple(dict.fromkeys([self.initial, *read] if self.initial else read))

    def loops(self) -> tuple[Variable, ...]:
        return self.parallel + self.over

    def __str__(self) -> str:
        loops = _describe_axes(self.loops())
        start = self.initial.name if self.initial else "nothing"
        return f"{self.output} = {start}, then for {loops}: {self.values[0]}"


@dataclass(frozen=True, eq=False)
class Loop(BasePrimitive):
    """Ends a loop over several primitives. Each iteration sets row `step` of each output.

    There is one value for each output. The loop's body is every primitive that depends on `step`.
    The body may read rows that earlier iterations have set, which is the only way in which a graph
    refers forwards.
    """

    step: Step

    def loops(self) -> tuple[Variable, ...]:
        return tuple(axis for output in self.outputs for axis in axes_over(output.shape[1:]))

    def __str__(self) -> str:
        rows = (f"{x}[{self.step}] = {y}" for x, y in zip(self.outputs, self.values, strict=True))
        return f"for {self.step} < {self.step.count}: {'; '.join(rows)}"


Primitive: TypeAlias = Map | Reduce | Contract | TiledContract | Attention | Concat | Update | Loop


@dataclass(frozen=True)
class Graph:
    """A list of primitives in topological order, with the tensors that enter and leave it."""

    inputs: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    primitives: tuple[Primitive, ...]
    outputs: tuple[Tensor, ...]
    constants: Mapping[Tensor, Array] = field(default_factory=dict)
    carries: tuple[Carry, ...] = ()
    """One for each state. The states are the last inputs, and their updates the last outputs."""

    @property
    def states(self) -> list[tuple[Tensor, Tensor, Carry]]:
        """Each state, with its update and its carry."""
        last = zip(self.inputs[::-1], self.outputs[::-1], self.carries[::-1], strict=False)
        return list(last)[::-1]

    @cached_property
    def loop_steps(self) -> Mapping[Tensor, Step]:
        """Maps each tensor that is computed in the body of a loop to that loop's counter."""
        loop_steps: dict[Tensor, Step] = {}
        has_loop = any(isinstance(x, Loop) for x in self.primitives)
        for primitive in self.primitives if has_loop else ():
            steps = [x for x in primitive.symbols if isinstance(x, Step)]
            steps += [loop_steps[tensor] for tensor in primitive.inputs if tensor in loop_steps]
            if steps and not isinstance(primitive, Loop):
                loop_steps.update(dict.fromkeys(primitive.outputs, steps[0]))
        return loop_steps

    def __str__(self) -> str:
        return "\n".join(map(str, self.primitives))


def each_element(tensor: Tensor) -> Load:
    """Return the load that reads `tensor` one-to-one: `tensor[i0, i1, ...]`."""
    return Load(tensor, position(axes_over(tensor.shape)))


def _describe_axes(axes: tuple[Variable, ...]) -> str:
    return ", ".join(f"{axis} < {axis.extent}" for axis in axes) or "nothing"
