"""Generates the structs that hold reducers' states in a kernel, and the hooks that merge them."""

import operator
from collections.abc import Iterable, Sequence

from graphdsl.backends.cuda.codegen.hooks import Hooks
from graphdsl.backends.cuda.codegen.printer import Printer
from graphdsl.backends.cuda.codegen.syntax import type_name, widened
from graphdsl.compiler.plan import Store
from graphdsl.ir.reducers import Reducer, State
from graphdsl.ir.scalar import Load, Scalar, Slot
from graphdsl.ir.shapes import Conditions


class StateStruct:
    """Adds to the hooks a struct for the states of some reducers, and the hook that starts it."""

    def __init__(self, hooks: Hooks, reducers: Sequence[Reducer], name: str, start: str) -> None:
        self._hooks, self.reducers = hooks, reducers
        self._fields = [
            [(f"s{i}_{j}", part.dtype) for j, part in enumerate(reducer.start())]
            for i, reducer in enumerate(reducers)
        ]
        fields = [field for group in self._fields for field in group]
        widest = max((dtype.itemsize for _, dtype in fields), default=1)
        self.size = widest * len(fields)
        """An upper bound on the struct's size in bytes, padding included."""
        members = " ".join(f"{type_name(dtype)} {field};" for field, dtype in fields)
        # Aligned, it passes through shared memory in one access, and so without bank conflicts.
        alignment = f"alignas({self.size}) " * (self.size in (8, 16))
        hooks.add(f"struct {alignment}{name} {{ {members} }};")
        with hooks.function(f"static {name} {start}()") as code:
            _return(code, (reducer.start() for reducer in reducers))

    def read(self, code: Printer, number: int, struct: str) -> list[Scalar]:
        """Return reducer `number`'s state as scalars, given a C++ expression for the struct."""
        slots: list[Scalar] = []
        for name, dtype in self._fields[number]:
            slots.append(Slot(f"{struct}.{name}", dtype))
            code.know(slots[-1], f"{struct}.{name}")
        return slots

    def step(
        self,
        code: Printer,
        number: int,
        values: Sequence[Scalar],
        where: Conditions,
        struct: str = "states[lane]",
    ) -> None:
        """Print one step of reducer `number` for each lane, which updates the C++ `struct`."""
        if not where and code.width == 1 and (first := first_field(values)) is not None:
            code.line(f"const auto fields = load<{len(values)}>({code.address(first)});")
            for place, field in enumerate(values):
                code.know(field, widened(f"fields[{place}]", first.tensor.dtype))
        with code.where(code.uniform(where)), code.lanes(values, code.varying(where)):
            old = self.read(code, number, struct)
            new = [code.value(part) for part in self.reducers[number].step(old, values)]
            for (name, _), value in zip(self._fields[number], new, strict=True):
                code.line(f"{struct}.{name} = {value};")

    def store(self, code: Printer, number: int, struct: str, targets: Sequence[Load]) -> None:
        """Print the stores of reducer `number`'s state, given a C++ expression for the struct."""
        state = self.read(code, number, struct)
        if (first := first_field(targets)) is not None:
            vector = f"Vector<{type_name(first.dtype)}, {len(state)}>"
            fields = ", ".join(map(code.value, state))
            code.line(f"store({code.address(first)}, {vector}{{{{{fields}}}}});")
        else:
            code.store(list(map(Store, targets, state)))


class States(StateStruct):
    """Adds the struct `State`, with the hooks `start` and `merge`.

    With `is_wide`, threads' states are merged eight at a time, and not in pairs.
    """

    def __init__(self, hooks: Hooks, reducers: Sequence[Reducer], *, is_wide: bool) -> None:
        super().__init__(hooks, reducers, "State", "start")
        self._add_merge("const State& a, const State& b", ["a", "b"])
        for length in (4, 8) if is_wide else ():
            self._add_merge(f"const State (&all)[{length}]", [f"all[{i}]" for i in range(length)])
        hooks.constants(FAN_IN=8 if is_wide else 2)

    def shared_bytes(self, threads: int, each: int) -> int:
        """Return the shared memory in which merge.cuh merges `each` states of every thread."""
        return (threads + 1) * each * self.size

    def add_runs(self, length: int) -> StateStruct:
        """Add and return the struct `Run`, which becomes a `State` within `length` steps."""
        reducers = [reducer.for_run(length) for reducer in self.reducers]
        runs = StateStruct(self._hooks, reducers, "Run", "start_run")
        with self._hooks.function("static State end_run(const Run& run)") as code:
            _return(code, (x.finish(runs.read(code, i, "run")) for i, x in enumerate(reducers)))
        return runs

    def _add_merge(self, parameters: str, structs: Sequence[str]) -> None:
        with self._hooks.function(f"static State merge({parameters})") as code:
            merged = (
                reducer.merge_all([self.read(code, i, struct) for struct in structs])
                for i, reducer in enumerate(self.reducers)
            )
            _return(code, merged)


def first_field(fields: Sequence[Scalar]) -> Load | None:
    """Return the first of a state's fields if they are one aligned vector in memory."""
    first, count = fields[0], len(fields)
    if not isinstance(first, Load) or count not in (2, 4) or first.indices[0] % count != 0:
        return None
    vector = (Load(first.tensor, (first.indices[0] + place,)) for place in range(count))
    return first if all(map(operator.is_, fields, vector)) else None


def _return(code: Printer, states: Iterable[State]) -> None:
    code.line(f"return {{{', '.join([code.value(x) for state in states for x in state])}}};")
