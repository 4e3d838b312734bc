"""Collects the statements of a script's `declare` function, and declares its sources."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from graphdsl.errors import UnsupportedError
from graphdsl.graph.descriptions import TensorDesc
from graphdsl.graph.operator_graph import Network
from graphdsl.graph.records import Declaration, Operator, ScopePath, Source, name_prefix
from graphdsl.ir.control import Branch, Entry, Repeat
from graphdsl.ir.index import (
    Index,
    Maximum,
    Minimum,
    Quotient,
    Remainder,
    Sum,
    Symbol,
    Symbolic,
    symbols,
)
from graphdsl.ir.tensor import Array, Tensor
from graphdsl.tools.script.layout import (
    INDENT,
    Brackets,
    Code,
    call,
    fits,
    prefixed,
    statement,
    unprefixed,
)
from graphdsl.tools.script.literals import elements, formula, literal, quoted
from graphdsl.tools.script.names import Names, is_automatic, is_key

_MOST_INLINE_ELEMENTS = 8
_LONGEST_SUM = 24
_FLOW = Branch, Entry, Repeat


class Body:
    """The statements written so far, and the code by which later ones refer to each tensor."""

    def __init__(self, network: Network, weights: Mapping[Source, Array]) -> None:
        self.lines: list[str] = []
        self.arrays: dict[str, Array] = {}
        """The contents of the .npz file."""
        self.helpers: set[str] = set()
        """The script's own functions that the lines call."""
        self.values: dict[Tensor, Code] = {}
        """The variable or expression that stands for each tensor."""
        self.stored: dict[Tensor, Array] = {}
        self.views: set[Tensor] = set()
        """Views of stored tensors, which are promoted as those are."""
        self.scalars: set[Tensor] = set()
        """Constants that might be written as plain numbers."""
        self._weights = weights
        self._variables, self._keys = Names(), Names(x.name for x in network.weights)
        self._sizes: dict[Symbolic, str] = {}
        self._uses = Counter(x for each in network.declarations for x in each.operands)
        self._uses.update(network.results.values())
        self._used_in = {
            x: None if isinstance(next(iter(y.controls), None), _FLOW) else y.subject.scope
            for y in network.declarations
            for x in y.operands
        }
        self._scope: ScopePath = ()
        self._base: ScopePath = ()
        """The scope in which the function that is being written is called."""
        self._depth = 1
        self._last: tuple[int, Code] = 0, ""
        """The latest statement, and the number of its first line."""
        self._definers: dict[Symbolic, Declaration] = {}
        users = Counter(x for each in network.declarations for x in each.symbols)
        self._measured = {
            tensor
            for each in network.declarations
            for tensor in each.results.values()
            if any(x in tensor.shape and users[x] > 1 for x in each.defined_sizes)
        }
        """The results that are the first to have a size from data which others have too."""
        self._from_data = {x for each in network.declarations for x in each.defined_sizes}
        subjects = (x.subject for x in network.declarations)
        self._unprefixed = {x.scope for x in subjects if _lacks_prefix(x)}
        """Scopes with a name that does not start with theirs, as an imported one may not."""

    def local_name(self, subject: Source | Operator) -> str:
        """Return the name that, declared in the subject's scope, gives the subject's full name."""
        is_prefixed = subject.scope not in self._unprefixed
        return subject.name.removeprefix(name_prefix(subject.scope) * is_prefixed)

    def enter(self, scope: ScopePath) -> None:
        """Put the next statements in this scope. Blocks are not nested: Python allows only 20."""
        if scope != self._base and scope != self._scope:
            options = ["prefix=False"] * (scope in self._unprefixed)
            name = quoted(".".join(scope[len(self._base) :]))
            opening = Brackets("with builder.scope(", [name, *options], "):")
            self.lines += statement(opening, "", INDENT * self._depth)
        self._scope = scope

    def scope_around(self, scopes: Sequence[ScopePath]) -> ScopePath:
        """Return the innermost scope from which a function can enter each of these."""
        levels = itertools.takewhile(lambda x: len(set(x)) == 1, zip(*scopes, strict=False))
        shared = tuple(names[0] for names in levels)
        return shared if self._unprefixed.isdisjoint([*scopes, shared]) else self._base

    @contextlib.contextmanager
    def function(self, name: str, parameters: Sequence[str]) -> Iterator[None]:
        """Within the block, write a nested function, which is called in the current scope."""
        if self.lines and self.lines[-1] and not self.lines[-1].lstrip().startswith("def "):
            self.lines.append("")
        self.add(Brackets(f"def {name}(", parameters, "):"))
        before = self._base, self._scope, self._depth, self._sizes
        self._depth = len(self._indent) // len(INDENT) + 1
        self._base, self._sizes = self._scope, dict(self._sizes)
        yield
        self._base, self._scope, self._depth, self._sizes = before
        self.lines.append("")

    def add(self, code: Code, comment: str = "") -> None:
        self._last = len(self.lines), code
        self.lines += statement(code, comment, self._indent)

    def add_return(self, code: Code) -> None:
        """End a function. If it returns what it has just assigned, that statement does so."""
        (place, last), target = self._last, f"{code} = "
        if self.lines[place].lstrip().startswith(target) and self.lines[-1]:
            del self.lines[place:]
            code = unprefixed(target, last)
        self.add(prefixed("return ", code))

    def fits(self, code: Code) -> bool:
        return fits(code, self._indent)

    def new_variable(self, name: str, *, is_used: bool = True) -> str:
        return "_" * (not is_used) + self._variables.like(name)

    def is_used(self, tensor: Tensor) -> bool:
        """Return whether a later statement may need a tensor, or a size from data that it has."""
        return bool(self._uses[tensor]) or tensor in self._measured

    def assign_size(self, declaration: Declaration, code: Code) -> None:
        """Write the statement for a `size_from`."""
        (size,), (tensor,) = declaration.defined_sizes, declaration.results.values()
        self._sizes[size] = variable = self.assign(size.name, code)
        self.values[tensor] = call("dml.fill_value_constant", "builder", "[]", '"int64"', variable)

    def define_sizes(self, declaration: Declaration) -> None:
        """Let later statements read an operator's sizes from data off its results' shapes."""
        self._definers |= dict.fromkeys(declaration.defined_sizes, declaration)

    def assign(self, name: str, code: Code, comment: str = "") -> str:
        variable = self.new_variable(name)
        self.add(prefixed(f"{variable} = ", code), comment)
        return variable

    def size(self, size: Symbolic) -> Code:
        """Return code for a symbolic size: a variable for a symbol, and a call for a formula."""
        is_named = isinstance(size, Symbol) or not self._from_data.isdisjoint(symbols(size))
        return self.named_size(size) if is_named else self._size_code(size)

    def named_size(self, size: Symbolic) -> str:
        """Return the variable that holds a symbolic size, assigning it on first use."""
        if size not in self._sizes:
            name = size.name if isinstance(size, Symbol) else "bound"
            self._sizes[size] = self.assign(name, self._size_code(size))
        return self._sizes[size]

    def _size_code(self, size: Symbolic) -> Code:
        """Parse a size from its text, unless it has one from data, which has no name until then."""
        if self._from_data.isdisjoint(symbols(size)):
            self.helpers.add("size")
            return call("size", formula(size))
        if isinstance(size, Symbol):
            return self._axis(size)
        if isinstance(size, Minimum | Maximum):
            self.helpers |= {"size", "extreme"}
            function = "min" if isinstance(size, Minimum) else "max"
            return call("extreme", function, *map(self._size_name, size.operands))
        if not isinstance(size, Sum):
            sign = {Quotient: " // ", Remainder: " % "}.get(type(size), " * ")
            return sign.join(map(self._size_name, size.operands))
        terms: list[tuple[Index, int]] = [*size.terms, (1, size.constant)]
        text = ""
        for term, scale in (x for x in terms if x[1]):
            factors = [x for x in (str(abs(scale)), self._size_name(term)) if x != "1"] or ["1"]
            if len(text) > _LONGEST_SUM:
                text = self.assign("bound", text)
            sign = (" - " if scale < 0 else " + ") if text else "-" * (scale < 0)
            text += sign + " * ".join(factors)
        return text

    def _size_name(self, size: Index) -> str:
        return str(size) if isinstance(size, int) else self.named_size(size)

    def _axis(self, size: Symbolic) -> Code:
        definer = self._definers.get(size)
        for tensor in definer.results.values() if definer else ():
            if size in tensor.shape:
                return f"{self.values[tensor]}.shape[{tensor.shape.index(size)}]"
        raise UnsupportedError(f"a script cannot name the size {size}, as no result has it")

    def declare(self, source: Source, tensor: Tensor) -> None:
        """Declare a source: in a statement, or inline where it is used."""
        if source.role == "constant" and not self._uses[tensor]:
            return
        array = self._weights.get(source, source.array)
        scope, name = source.scope, self.local_name(source)
        if array is None:
            code, is_repeatable = _without_value(source, name), False
        elif source.role == "state":
            code, is_repeatable = _without_value(source, name, self._initial(source, array)), False
        else:
            code, is_repeatable = self._stored_source(source, name, array)
        if array is not None and not source.varies and source.desc.strides is None:
            self.stored[tensor] = array
            if source.role == "constant" and array.ndim == 0 and array.dtype.kind != "b":
                self.scalars.add(tensor)
        uses, is_local = self._uses[tensor], self._used_in.get(tensor, ()) == scope
        if uses and (is_repeatable or (uses == 1 and is_local and self._may_inline(source))):
            self.values[tensor] = code
            return
        self.enter(scope)
        if uses:
            self.values[tensor] = self.assign(source.name, code)
        else:
            self.add(code)

    @property
    def _indent(self) -> str:
        return INDENT * (self._depth + (self._scope != self._base))

    def _may_inline(self, source: Source) -> bool:
        """Return whether a source may be declared at its use, and so after earlier operators.

        A weight named like `add_0` may not, as it would replace the operator of that name.
        """
        is_weight = source.role == "weight"
        return not is_automatic(source.name) if is_weight else source.role == "constant"

    def _initial(self, source: Source, array: Array) -> Code:
        """Return the argument that gives a state its initial value."""
        if 0 < array.size <= _MOST_INLINE_ELEMENTS and array.ndim <= 4:
            return prefixed("initial=", literal(elements(array)))
        self.arrays[key := self._keys.like(source.name)] = array
        return f"initial=arrays[{quoted(key)}]"

    def _stored_source(self, source: Source, name: str, array: Array) -> tuple[Code, bool]:
        """Return the code for a weight or a constant, and whether each use may repeat that code."""
        is_weight, dtype = source.role == "weight", quoted(array.dtype.name)
        if not is_weight and 0 < array.size <= _MOST_INLINE_ELEMENTS and array.ndim <= 4:
            return call("builder.constant", literal(elements(array)), dtype), True
        is_own_key = is_weight and is_key(source.name)
        key = source.name if is_own_key else self._keys.like(source.name)
        self.arrays[key] = array
        if is_own_key and name == key:
            self.helpers.add("weight")
            code = call("weight", quoted(key))
        elif is_weight:
            code = call("builder.weight", quoted(name), f"arrays[{quoted(key)}]")
        else:
            code = call("builder.constant", f"arrays[{quoted(key)}]")
        if (desc := source.desc).strides is not None:
            code = call("dml.reinterpret", code, dtype, literal(desc.sizes), literal(desc.strides))
        return code, False


def _lacks_prefix(subject: Source | Operator) -> bool:
    """Whether a script must keep this name, and it is not its scope's name and something more."""
    if isinstance(subject, Source):
        is_kept = subject.role != "constant"
    else:
        is_kept = not is_automatic(subject.name)
    return is_kept and not subject.name[:-1].startswith(name_prefix(subject.scope))


def _without_value(source: Source, name: str, *further: Code) -> Code:
    """Return the call that declares an input, a state, or a weight that has no value.

    Strides and a padded size in bytes need `input_tensor`, as `builder.input` takes neither.
    """
    desc, dtype = source.desc, source.desc.data_type.value
    plain = TensorDesc(desc.data_type, desc.sizes, desc.strides)
    is_padded = desc.total_tensor_size_in_bytes != plain.total_tensor_size_in_bytes
    if desc.strides is None and not is_padded:
        types = [] if dtype == "float32" else [f"dtype={quoted(dtype)}"]
        shape = prefixed("shape=" * (source.role == "weight"), literal(desc.sizes))
        return call(f"builder.{source.role}", quoted(name), shape, *types, *further)
    flags = ["dml.TensorFlags.OWNED_BY_DML"] if source.role == "weight" else []
    layout = [] if desc.strides is None else [prefixed("strides=", literal(desc.strides))]
    if is_padded:
        layout.append(f"total_tensor_size_in_bytes={desc.total_tensor_size_in_bytes}")
    description = call("dml.TensorDesc", quoted(dtype), *flags, literal(desc.sizes), *layout)
    index = int(source.name.removeprefix("input_"))
    return call("dml.input_tensor", "builder", str(index), description)
