"""Lowers index and scalar expressions to LLVM instructions, on vectors.

A kernel template opens scopes, and asks for expressions inside them. This stores four elements of a
row at a time:

    with emitter.loop(block), emitter.lanes(column, 4 * block, 4):
        emitter.store(kernel.stores)

Within a scope, each expression is emitted only once.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Protocol

import numpy as np

from graphdsl.backends.cpu.codegen.angles import Shortcut
from graphdsl.backends.cpu.codegen.expansions import expand
from graphdsl.backends.cpu.codegen.function import Function, Value, integer, literal, register_type
from graphdsl.backends.cpu.codegen.instructions import HALF_CONVERSIONS, apply, convert_half
from graphdsl.backends.cpu.codegen.machine import Machine
from graphdsl.compiler.plan import Kernel, ReduceKernel, Store
from graphdsl.ir import index as ix
from graphdsl.ir.functions import MATHS
from graphdsl.ir.index import (
    Index,
    Symbol,
    Symbolic,
    Variable,
    never_negative,
    substitute,
    variables,
)
from graphdsl.ir.reducers import Total
from graphdsl.ir.scalar import (
    Assignment,
    Call,
    Constant,
    Guard,
    IndexValue,
    Load,
    Lookup,
    Scalar,
    Slot,
    constant,
    from_bits,
    guard,
    is_call,
    to_bits,
    walk,
)
from graphdsl.ir.shapes import Conditions, estimate, unproven
from graphdsl.ir.tensor import BOOL, UINT16, DType, Tensor, computed_as, is_narrow_float

WIDEST_SHUFFLED_STEP = 4
"""Lanes that lie up to this far apart are picked from whole vectors, not loaded one by one."""


@dataclass(frozen=True)
class _Scope:
    """What is known at one point of the generated code. Leaving a block discards its scope."""

    lane: Variable = field(default_factory=lambda: Variable("lane", 1))
    """The variable that runs over the lanes of the current vectors."""
    mask: Value | None = None
    fixed: Mapping[Symbolic, Index] = field(default_factory=dict)
    """Variables that are replaced by an expression before emission, so that it can simplify."""
    assumed: frozenset[Index] = frozenset()
    """Conditions that are known to hold, and so are not tested."""
    simplified: Mapping[Symbolic, Index] = field(default_factory=dict)
    """Parts of indices that are known to equal something simpler."""
    slots: Mapping[Scalar, Value] = field(default_factory=dict)
    """Values that the template has supplied, for slots or for expressions that it has saved."""
    places: dict[Scalar, Value] = field(default_factory=dict)
    """The positions of the lookups that have been hoisted out of the innermost loop."""
    sums: Mapping[frozenset[tuple[Symbolic, int]], Index] = field(default_factory=dict)
    """The partial sums that have been hoisted, by their terms."""
    indices: dict[Symbolic, Value] = field(default_factory=dict)
    values: dict[Scalar, Value] = field(default_factory=dict)


class _LaneOf(Symbolic):
    """The value that a lookup's variable has in one lane."""

    def __init__(self, variable: Variable, lane: Index) -> None:
        super().__init__((lane,), variable.low, variable.high, variable.name)
        self._variable = variable
        self.variables |= {Variable(f"{variable}.lanes", variable.extent)}

    def rebuild(self, operands: list[Index]) -> Index:
        return _LaneOf(self._variable, operands[0])


class Parameters(Protocol):
    """A function's arguments, which it reads from a table: buffer addresses, then symbols."""

    @property
    def buffers(self) -> tuple[Tensor, ...]: ...

    @property
    def symbols(self) -> tuple[Symbol, ...]: ...


class Emitter:
    def __init__(self, kernel: Parameters, machine: Machine | None = None) -> None:
        self._converts_halves = machine is not None and machine.converts_halves
        self._copies_floats = not isinstance(kernel, Kernel) or _copies_floats(kernel)
        self.code = code = Function()
        self._kernel = kernel
        self._scope = _Scope()
        self._aliases: dict[Tensor, Tensor] = {}
        table = Value("ptr", 1, "%arguments")
        places = (code.offset(table, "i64", integer(place)) for place in range(2**31))
        self._buffers = {buffer: code.load(next(places), "ptr") for buffer in kernel.buffers}
        self._scope.indices.update({x: code.load(next(places), "i64") for x in kernel.symbols})

    @property
    def width(self) -> int:
        return int(self._scope.lane.high) + 1

    def bind(self, variable: Variable, index: Index | Value) -> None:
        """Give a variable a value for the rest of the block."""
        self._scope.indices[variable] = index if isinstance(index, Value) else self.index(index)

    @contextlib.contextmanager
    def loop(
        self, variable: Variable, start: Index = 0, stop: Index | None = None
    ) -> Iterator[None]:
        bounds = self.index(start), self.index(variable.extent if stop is None else stop)
        with self.code.loop(variable.name, *bounds) as count, self._entered():
            self.bind(variable, count)
            yield

    @contextlib.contextmanager
    def bits(self, variable: Variable, mask: Value) -> Iterator[None]:
        """Loop over those values of `variable` whose bits are set in `mask`."""
        with self.code.bits(variable.name, mask) as place, self._entered():
            self.bind(variable, place)
            yield

    def fixing(self, variable: Variable, index: Index) -> contextlib.AbstractContextManager[None]:
        """Open a scope in which `variable` is replaced by `index`, as in an unrolled loop."""
        return self._entered(fixed={**self._scope.fixed, variable: index}, values={})

    def lanes(
        self, axis: Variable, first: Index, width: int
    ) -> contextlib.AbstractContextManager[None]:
        """Open a scope of vectors, whose lanes are `width` values of `axis` from `first` on."""
        lane = Variable("lane", width)
        fixed = {**self._scope.fixed, axis: first + lane.index}
        return self._entered(lane=lane, fixed=fixed, values={})

    def interleaved(self, axis: Variable, width: int) -> Iterator[None]:
        """Turn each lane into one for each value of a short `axis`, and visit those in vectors."""
        count = estimate(axis.extent)
        for first in range(0, lanes := self.width * count, width):
            lane = Variable("lane", min(width, lanes - first))
            old = {self._scope.lane: (first + lane.index) // count}
            fixed = {x: substitute(index, old) for x, index in self._scope.fixed.items()}
            with self._entered(
                lane=lane, fixed=fixed | {axis: (first + lane.index) % count}, values={}
            ):
                yield

    def knowing(self, slots: Mapping[Scalar, Value]) -> contextlib.AbstractContextManager[None]:
        """Open a scope in which these expressions have the given values, and are not computed."""
        return self._entered(slots={**self._scope.slots, **slots})

    def assuming(
        self, conditions: frozenset[Index], simplified: Mapping[Symbolic, Index]
    ) -> contextlib.AbstractContextManager[None]:
        """Open a scope in which `conditions` hold, and each key of `simplified` has its value."""
        return self._entered(assumed=conditions, simplified=simplified)

    @contextlib.contextmanager
    def where(self, conditions: Conditions) -> Iterator[None]:
        """Skip the block unless the conditions hold. If they vary by lane, mask it instead."""
        unknown = (self._resolved(x) for x in conditions if x not in self._scope.assumed)
        tests = [self._index(self._without_lane(x)) for x in unproven(unknown)]
        tests = [self.code.binary("icmp sge", x, literal(0, "i64", x.width)) for x in tests]
        uniform, varying = [x for x in tests if x.width == 1], [x for x in tests if x.width > 1]
        mask = self._scope.mask
        if varying:
            mask = self._all([*varying, mask] if mask else varying)
            like = literal(False, "i1")
            uniform.append(self.code.call(f"llvm.vector.reduce.or.{mask.suffix}", like, mask))
        branch = self.code.when(self._all(uniform)) if uniform else contextlib.nullcontext()
        with branch, self._entered(mask=mask):
            yield

    @contextlib.contextmanager
    def unless(self, condition: Value) -> Iterator[None]:
        with (
            self.code.when(self.code.binary("xor", condition, literal(True, "i1"))),
            self._entered(),
        ):
            yield

    def first_lane(self, node: Index) -> Index:
        """Return the index that `node` is in lane 0."""
        return substitute(self._resolved(node), {self._scope.lane: 0})

    def last_lane(self, node: Index) -> Index:
        return substitute(self._resolved(node), {self._scope.lane: self.width - 1})

    def masked(self, new: Value, old: Value) -> Value:
        """Return `new` in the active lanes, and `old` in those that are masked off."""
        return self.code.select(self._scope.mask, new, old) if self._scope.mask else new

    def index(self, node: Index) -> Value:
        return self._index(self._resolved(node))

    def address(self, load: Load) -> Value:
        element = register_type(_stored_type(load.tensor.dtype))
        return self.code.offset(self._buffers[load.tensor], element, self.index(load.indices[0]))

    def scratch(self, offset: Index, element: str = "float") -> Value:
        """Return the address of an element in the thread's private scratch memory."""
        return self.code.offset(Value("ptr", 1, "%scratch"), element, self.index(offset))

    def value(self, node: Scalar) -> Value:
        """Emit a scalar expression, and return it as a vector of the current width."""
        if node not in self._scope.values:
            value = self._compute(node)
            self._scope.values[node] = self.code.broadcast(value, self.width)
        return self._scope.values[node]

    def values(self, nodes: Sequence[Scalar]) -> list[Value]:
        """Emit several expressions, testing only once a condition that all their guards share."""
        found = (x for x in walk(*nodes, branches=False) if isinstance(x, Guard))
        guards = [x for x in found if isinstance(x.operands[1], Constant)]
        first = guards[0].indices if guards else ()
        if shared := tuple(x for x in first if all(x in each.indices for each in guards)):
            results = [self.code.variable(self.value(x.operands[1])) for x in guards]
            with self.where(shared):
                for node, result in zip(guards, results, strict=True):
                    rest = guard((x for x in node.indices if x not in shared), *node.operands)
                    result.set(self.masked(self.value(rest), result.get()))
            self._scope.values.update(zip(guards, (x.get() for x in results), strict=True))
        return [self.value(node) for node in nodes]

    def hoist_loads(self, stores: Sequence[Store], axis: Variable) -> None:
        """Emit the loads in `stores` that do not depend on `axis`, for later steps to reuse."""
        for node in walk(*(store.value for store in stores if not store.where), branches=False):
            if isinstance(node, Load) and axis not in node.variables:
                self.value(node)

    def hoisting_lookups(
        self, values: Sequence[Scalar], *axes: Variable
    ) -> contextlib.AbstractContextManager[None]:
        """Open a scope in which the lookups that do not depend on `axes` are already made."""
        places: dict[Scalar, Value] = {}
        for node in walk(*values, branches=False):
            inner = node.operands[0] if isinstance(node, Guard) else node
            # The guard against an empty axis protects a lookup's body, and not its position.
            is_open = isinstance(inner, Lookup) and (
                inner is node or node.indices == (inner.variable.extent - 1,)
            )
            if is_open and inner.operands[0].variables.isdisjoint(axes):
                assert isinstance(inner, Lookup)
                places[inner] = self._place(inner)
        return self._entered(places=places)

    def hoisting_indices(self, values: Sequence[Scalar]) -> contextlib.AbstractContextManager[None]:
        """Compute the parts of indices whose variables have values now, for inner loops to reuse.

        LLVM is given no pass that would, and symbolic strides take several products.
        """
        bound = {x for x in self._scope.indices if isinstance(x, Variable)}
        sums = dict(self._scope.sums)

        def hoist(node: Index) -> None:
            if isinstance(node, int):
                return
            if node.variables <= bound:
                self._index(node)
                return
            if isinstance(node, ix.Sum):
                part = ix.total(x * scale for x, scale in node.terms if x.variables <= bound)
                if isinstance(part, ix.Sum):
                    sums[frozenset(part.terms)] = part
                hoist(part)
            for operand in node.operands:
                hoist(operand)

        for node in walk(*values):
            for index in node.indices:
                hoist(self._resolved(index))
        return self._entered(sums=sums)

    def formula(
        self, function: Callable[..., Sequence[Scalar]], *groups: Sequence[tuple[Value, DType]]
    ) -> list[Value]:
        """Emit a function of lists of scalars, such as a reducer's step, on values of any width."""
        slots = [
            [Slot(f"x{i}.{j}", x[1]) for j, x in enumerate(group)] for i, group in enumerate(groups)
        ]
        given = [value for group in groups for value, _ in group]
        known = dict(zip((slot for group in slots for slot in group), given, strict=True))
        with self._entered(lane=Variable("lane", given[0].width), slots=known, values={}):
            return [self.value(result) for result in function(*slots)]

    def store(self, stores: Sequence[Store]) -> None:
        for conditions in dict.fromkeys(store.where for store in stores):
            with self.where(conditions):
                for store in stores:
                    if store.where == conditions:
                        self._assign(store.target, store.value)

    def _assign(self, target: Load, value: Scalar) -> None:
        """Store `value`. If it only moves narrow floats, they are not widened on the way."""
        if (bits := self._as_bits(value, target.tensor.dtype)) is None:
            self.write(target, self.value(value))
        else:
            self.write(self._raw(target), self.value(bits))

    def _as_bits(self, node: Scalar, dtype: DType) -> Scalar | None:
        """Return the bits of a narrow float `node`, if they need no conversion."""
        if not is_narrow_float(dtype) or node in self._scope.slots:
            return None
        if isinstance(node, Load):
            return self._raw(node) if node.tensor.dtype == dtype else None
        if node is constant(0, dtype):
            return constant(0, UINT16)
        if not isinstance(node, Guard | Lookup):
            return None
        chooser = node.operands[: isinstance(node, Lookup)]
        parts = [self._as_bits(x, dtype) for x in node.operands[len(chooser) :]]
        if any(x is None for x in parts):
            return None
        bits = node.rebuild([*chooser, *(x for x in parts if x is not None)], node.indices)
        if node in self._scope.places:
            self._scope.places[bits] = self._scope.places[node]
        return bits

    def _raw(self, load: Load) -> Load:
        """Return the load of a narrow float's bits."""
        tensor = self._aliases.setdefault(load.tensor, replace(load.tensor, dtype=UINT16))
        self._buffers[tensor] = self._buffers[load.tensor]
        return Load(tensor, load.indices)

    def write(self, target: Load, value: Value) -> None:
        code, mask, dtype = self.code, self._scope.mask, target.tensor.dtype
        if _stored_type(dtype) != dtype:
            (value,) = self.formula(lambda x: [to_bits(x[0], dtype)], [(value, computed_as(dtype))])
        first, step = self._pattern(target)
        # For Arm, LLVM 22 aborts on a store of three bytes that are narrowed from 64 bits.
        if step == 1 and not mask and value.type != "<3 x i8>":
            code.store(value, self.address(first))
        elif not mask:
            for lane, pointer in enumerate(self._lane_addresses(target)):
                code.store(code.pick(value, [lane]), pointer)
        else:
            name, pointer = (
                ("store", self.address(first))
                if step == 1
                else ("scatter", self._addresses(target))
            )
            code.call(
                f"llvm.masked.{name}.{value.suffix}.{pointer.suffix}", None, value, pointer, mask
            )

    def _read(self, load: Load) -> Value:
        code, mask, dtype = self.code, self._scope.mask, load.tensor.dtype
        element = register_type(stored := _stored_type(dtype))
        first, step = self._pattern(load)
        if step == 0 or (step == 1 and not mask):
            value = code.load(self.address(first), element, self.width if step else 1)
        elif step and not mask and self.width >= WIDEST_SHUFFLED_STEP:
            value = code.load_spaced(self.address(first), element, self.width, step)
        elif not mask:
            offsets = self._lane_offsets(load)
            places = {x: self.address(Load(load.tensor, (x,))) for x in offsets}
            loaded = {x: code.load(place, element) for x, place in places.items()}
            value = code.assemble([loaded[x] for x in offsets])
        else:
            name, pointer = (
                ("load", self.address(first)) if step == 1 else ("gather", self._addresses(load))
            )
            zero = literal(0, element, self.width)
            value = code.call(
                f"llvm.masked.{name}.{zero.suffix}.{pointer.suffix}", zero, pointer, mask, zero
            )
        if stored != dtype:
            (value,) = self.formula(lambda x: [from_bits(x[0], dtype)], [(value, stored)])
        return value

    def _pattern(self, load: Load) -> tuple[Load, int | None]:
        """Return lane 0's access, and the stride between lanes if it is small, or else None."""
        offset, first = self._resolved(load.indices[0]), self.first_lane(load.indices[0])
        steps = {first + self._scope.lane * x: x for x in range(WIDEST_SHUFFLED_STEP + 1)}
        return Load(load.tensor, (first,)), steps.get(offset)

    def _lane_offsets(self, load: Load) -> list[Index]:
        offset, lane = self._resolved(load.indices[0]), self._scope.lane
        return [substitute(offset, {lane: each}) for each in range(self.width)]

    def _lane_addresses(self, load: Load) -> list[Value]:
        return [self.address(Load(load.tensor, (each,))) for each in self._lane_offsets(load)]

    def _addresses(self, load: Load) -> Value:
        return self.code.assemble(self._lane_addresses(load))

    def _compute(self, node: Scalar) -> Value:
        if node in self._scope.slots:
            return self._scope.slots[node]
        match node:
            case Constant():
                return literal(node.value, register_type(node.dtype), self.width)
            case IndexValue():
                return self.index(node.indices[0])
            case Load():
                return self._read(node)
            case Guard():
                return self._guarded(node)
            case Lookup():
                return self._looked_up(node)
            case Assignment():
                self.write(node.target, self.value(node.value))
                return self.value(node.value)
        assert isinstance(node, Call), node
        # The operands come first, so that the depths of nested expansions do not add up.
        operands = [self.value(operand) for operand in node.operands]
        if (expansion := expand(node)) is None:
            return apply(self.code, node, operands)
        if isinstance(expansion, Shortcut):
            return self._shortcut(expansion, lambda: apply(self.code, node, operands))
        if node.function not in HALF_CONVERSIONS or not self._converts_halves:
            return self.value(expansion)
        converted, is_ordered = convert_half(self.code, operands[0])
        if not self._copies_floats:
            return converted
        # The instruction quiets a signalling NaN, and a copy must keep every bit.
        result = self.code.variable(converted)
        with self.unless(is_ordered):
            result.set(self.value(expansion))
        return result.get()

    def _shortcut(self, shortcut: Shortcut, call_library: Callable[[], Value]) -> Value:
        """Emit the usual formula, and the rare one for a vector in which some lane needs it."""
        code, usual, is_rare = self.code, self.value(shortcut.usual), self.value(shortcut.is_rare)
        result = code.variable(usual)
        with self.unless(code.binary("icmp eq", code.bitmask(is_rare), integer(0))):
            rare = call_library() if shortcut.rare is None else self.value(shortcut.rare)
            result.set(code.select(is_rare, rare, usual))
        return result.get()

    def _guarded(self, node: Guard) -> Value:
        inside, outside = node.operands
        if isinstance(outside, Constant):
            result = self.code.variable(self.value(outside))
        else:
            result = self.code.variable(literal(0, register_type(node.dtype), self.width))
            with self.where((-1 - reduce(ix.minimum, node.indices),)):
                result.set(self.value(outside))
        with self.where(node.indices):
            result.set(self.masked(self.value(inside), result.get()))
        return result.get()

    def _looked_up(self, node: Lookup) -> Value:
        code, variable, (position, body) = self.code, node.variable, node.operands
        place = self._scope.places.get(node) or self._place(node)
        varies = any(self._scope.lane in variables(self._resolved(x)) for x in position.variables)
        varies |= any(isinstance(part, Slot | Guard) for part in walk(position))
        varies &= place.width > 1
        lanes = [_LaneOf(variable, lane) for lane in range(self.width if varies else 1)]
        fixed = {
            **self._scope.fixed,
            variable: _LaneOf(variable, self._scope.lane.index if varies else 0),
        }
        with self._entered(fixed=fixed):
            self._scope.indices.update({x: code.pick(place, [i]) for i, x in enumerate(lanes)})
            return self.value(body)

    def _place(self, node: Lookup) -> Value:
        """Return a lookup's clamped position, and set its error flag if it was out of range."""
        code, given = self.code, self.value(node.operands[0])
        last = code.broadcast(self.index(node.variable.extent - 1), self.width)

        def clamped() -> Value:
            place = code.intrinsic("smax", given, literal(0, "i64", self.width))
            return code.intrinsic("smin", place, last)

        if not node.checked:
            return clamped()
        assert isinstance(self._kernel, Kernel)
        is_outside = self.masked(
            code.binary("icmp ugt", given, last), literal(False, "i1", self.width)
        )
        if self.width > 1:
            like = literal(False, "i1")
            is_outside = code.call(f"llvm.vector.reduce.or.{is_outside.suffix}", like, is_outside)
        result = code.variable(clamped() if self._scope.mask else given)
        with code.when(is_outside):
            code.store(literal(1, "i8"), self.address(self._kernel.flag_of(node)))
            result.set(clamped())
        return result.get()

    def _without_lane(self, condition: Index) -> Index:
        """Return `8*v + lane - 64` as `v - 8`, if a condition is the same in every lane."""
        lane = self._scope.lane
        if lane in variables(condition) and lane not in variables(
            coarse := condition // self.width
        ):
            return coarse
        return condition

    def _resolved(self, node: Index) -> Index:
        fixed, simplified = self._scope.fixed, self._scope.simplified
        node = substitute(node, simplified) if simplified else node
        return node if variables(node).isdisjoint(fixed) else substitute(node, fixed)

    def _index(self, node: Index) -> Value:
        if isinstance(node, int):
            return integer(node)
        if node not in self._scope.indices:
            self._scope.indices[node] = self._compute_index(node)
        return self._scope.indices[node]

    def _compute_index(self, node: Symbolic) -> Value:
        code = self.code
        if self.width > 1 and self._scope.lane in node.variables:
            lanes = [substitute(node, {self._scope.lane: lane}) for lane in range(self.width)]
            steps = [lane - lanes[0] for lane in lanes]
            if not all(isinstance(step, int) for step in steps):
                return code.assemble([self._index(lane) for lane in lanes])
            offsets = Value("i64", self.width, f"<{', '.join(f'i64 {x}' for x in steps)}>")
            return code.binary("add", code.broadcast(self._index(lanes[0]), self.width), offsets)
        if isinstance(node, ix.Sum) and node.constant:
            return code.binary("add", self._index(node - node.constant), integer(node.constant))
        if isinstance(node, ix.Sum):
            hoisted = [x for x in self._scope.sums if x < set(node.terms)]
            if hoisted:
                part = self._scope.sums[max(hoisted, key=len)]
                return code.binary("add", self._index(part), self._index(node - part))
        operands = [self._index(operand) for operand in node.operands]
        match node:
            case ix.Sum():
                pairs = zip(operands, node.terms, strict=True)
                terms = (x if s == 1 else code.binary("mul", x, integer(s)) for x, (_, s) in pairs)
                return reduce(lambda a, b: code.binary("add", a, b), list(terms))
            case ix.Product():
                return reduce(lambda a, b: code.binary("mul", a, b), operands)
            case ix.Minimum() | ix.Maximum():
                return code.intrinsic("smin" if isinstance(node, ix.Minimum) else "smax", *operands)
            case ix.Quotient():
                return self._floor_divide(node, *operands)
            case ix.Remainder():
                quotient = self._index(ix.Quotient(*node.operands))
                return code.binary("sub", operands[0], code.binary("mul", quotient, operands[1]))
        assert isinstance(node, ix.Extent), f"{node} has no value here"
        return operands[0]

    def _floor_divide(self, node: ix.Quotient, a: Value, b: Value) -> Value:
        code = self.code
        if not isinstance(node.operands[1], int):  # An empty axis must not make this trap.
            b = code.intrinsic("smax", b, integer(1))
        if never_negative(node.operands[0]):
            return code.binary("udiv", a, b)
        sign = code.binary("ashr", a, integer(63))  # For a < 0, a // b is ~(~a // b).
        return code.binary("xor", code.binary("udiv", code.binary("xor", a, sign), b), sign)

    def _all(self, conditions: Sequence[Value]) -> Value:
        return reduce(lambda a, b: self.code.binary("and", a, b), conditions)

    @contextlib.contextmanager
    def _entered(self, **changes: object) -> Iterator[None]:
        outer = self._scope
        copies = {"indices": dict(outer.indices), "values": dict(outer.values)}
        self._scope = replace(outer, **(copies | changes))  # type: ignore[arg-type]
        yield
        self._scope = outer


def _copies_floats(kernel: Kernel) -> bool:
    """Whether a float's bits may be stored, or looked at, without passing through arithmetic."""
    pending = kernel.values()
    if isinstance(kernel, ReduceKernel) and isinstance(kernel.reducer, Total):
        pending = pending[len(kernel.operands) :]
    pending += [
        x.operands[0] for x in walk(*kernel.values()) if is_call(x, "bit_cast", "to_half_bits")
    ]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if node.dtype.kind != "f" or is_call(node, "add", "subtract", "multiply", "divide", *MATHS):
            continue
        if isinstance(node, Load) or is_call(node, "bit_cast", "from_half_bits"):
            return True
        operands = {node.value} if isinstance(node, Assignment) else set(node.operands)
        pending += operands - seen
        seen |= operands
    return False


def _stored_type(dtype: DType) -> DType:
    """Return the type in which `dtype` is loaded and stored: bits for a bool or a narrow float."""
    return np.dtype(f"u{dtype.itemsize}") if dtype == BOOL or is_narrow_float(dtype) else dtype
