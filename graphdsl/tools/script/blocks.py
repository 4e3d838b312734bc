"""Writes a network's operators, with a nested function for each arm and for each loop's body."""

from collections.abc import Iterable, Iterator, Sequence

from graphdsl.graph.operator_graph import Network
from graphdsl.graph.records import Declaration, Operand, Operator, ScopePath, name_prefix
from graphdsl.graph.regions import Nesting
from graphdsl.ir.control import Branch, Repeat
from graphdsl.ir.tensor import Tensor
from graphdsl.tools.script.body import Body
from graphdsl.tools.script.layout import Brackets, Code, call, prefixed
from graphdsl.tools.script.literals import literal, quoted
from graphdsl.tools.script.loops import Scan, While, recognise_loops
from graphdsl.tools.script.names import is_automatic
from graphdsl.tools.script.operators import write_operator

Groups = Sequence[Sequence[Tensor]]


class BlockWriter:
    def __init__(self, network: Network, body: Body) -> None:
        self._body, self._forms = body, recognise_loops(network)
        scans = {x: form for x, form in self._forms.items() if isinstance(form, Scan)}
        self._nesting = Nesting(network, {x: form.xs for x, form in scans.items()})
        self._places = {x: place for place, x in enumerate(network.declarations)}
        self._implied = {x for form in scans.values() for x in form.takes}
        """The operators that `scan` and `while_loop` declare for themselves."""
        for form in (x for x in self._forms.values() if isinstance(x, While)):
            self._implied |= form.first | form.later

    def write(self) -> None:
        self._block(self._nesting.outermost)

    def _block(self, declarations: Iterable[Declaration]) -> None:
        for x in declarations:
            match x.controls:
                case [Branch() as branch]:
                    self._branch(x, branch)
                case [Repeat() as loop]:
                    self._loop(x, loop)
                case _ if x not in self._implied:
                    self._operator(x)

    def _operator(self, declaration: Declaration) -> None:
        assert isinstance(declaration.subject, Operator)
        write_operator(declaration.subject, declaration, self._body)

    def _branch(self, declaration: Declaration, branch: Branch) -> None:
        body, scope, arms = self._body, self._enter(declaration), []
        for number, key in enumerate(["if_true", "if_false"]):
            arms.append(body.new_variable(key))
            with body.function(arms[-1], []):
                self._block(self._nesting.arm(branch, number))
                self._return(self._operands(declaration, key))
        condition = body.values[branch.condition]
        self._call(declaration, scope, "dml.cond", [condition, *arms], [branch.outputs])

    def _loop(self, declaration: Declaration, loop: Repeat) -> None:
        body, scope, form = self._body, self._enter(declaration), self._forms.get(loop)
        start, (index, *carried) = self._nesting.start(loop), loop.entry.outputs
        functions = [self._condition(loop, form)] if isinstance(form, While) else []
        slices = [y for x in getattr(form, "takes", ()) for y in x.results.values()]
        groups: dict[str, Sequence[Tensor]] = {"value": carried}
        if not isinstance(form, While):
            groups = {"carry": carried, "x": slices} if form else {"index": [index], **groups}
        parameters = [self._parameter(stem, group) for stem, group in groups.items()]
        functions.append(body.new_variable("step"))
        with body.function(functions[-1], parameters):
            for parameter, (stem, group) in zip(parameters, groups.items(), strict=True):
                self._unpack(parameter, stem, group)
            body.define_sizes(start)
            self._block(self._nesting.body(loop))
            following, rows = (self._operands(declaration, x) for x in ("following", "rows"))
            # A loop finds its graph through an expression, so one with no other carries a dummy.
            is_bare = not carried and not slices
            parts = [_DUMMY if is_bare else _packed(following), _packed(rows)]
            if not form:
                parts.insert(0, body.values[loop.conditions[1]] if loop.conditions else "True")
            self._return(following if isinstance(form, While) else parts)

        initial = _DUMMY if is_bare else _packed(self._operands(start, "initial"))
        arguments, count = [*functions, initial], loop.count
        if slices and isinstance(form, Scan):
            arguments.append(_packed([body.values[x] for x in form.xs]))
        elif count is not None:
            arguments.append(prefixed("length=" if form else "count=", literal(count, body.size)))
        if loop.conditions and not form:
            arguments.append(prefixed("condition=", body.values[loop.conditions[0]]))
        results = [loop.outputs[: len(carried)], loop.outputs[len(carried) :]]
        if isinstance(form, While):
            self._call(declaration, scope, "dml.while_loop", arguments, results[:1])
        else:
            self._call(declaration, scope, "dml.scan" if form else "dml.loop", arguments, results)

    def _condition(self, loop: Repeat, form: While) -> str:
        """Write a `while_loop`'s first function, whose parameter stands for the next values."""
        body, name = self._body, self._body.new_variable("goes_on")
        parameter, before = body.new_variable("value"), dict(body.values)
        with body.function(name, [parameter]):
            for tensor, place in form.parameters.items():
                body.values[tensor] = parameter + f"[{place}]" * (len(loop.following) > 1)
            for x in sorted(form.later, key=self._places.__getitem__):
                self._operator(x)
            self._return([body.values[loop.conditions[1]]])
        body.values = before
        return name

    def _enter(self, declaration: Declaration) -> ScopePath:
        """Enter the scope in which to call a branch or a loop, as its functions run in that too."""
        scope = self._body.scope_around([x.subject.scope for x in self._within(declaration)])
        self._body.enter(scope)
        return scope

    def _within(self, declaration: Declaration) -> Iterator[Declaration]:
        """Yield a declaration, and all that its functions hold."""
        yield declaration
        inner: list[Declaration] = []
        match declaration.controls:
            case [Branch() as branch]:
                inner = [*self._nesting.arm(branch, 0), *self._nesting.arm(branch, 1)]
            case [Repeat() as loop]:
                inner = self._nesting.body(loop)
        yield from (y for x in inner for y in self._within(x))

    def _parameter(self, stem: str, group: Sequence[Tensor]) -> str:
        return self._body.new_variable(stem, is_used=any(map(self._body.is_used, group)))

    def _unpack(self, parameter: str, stem: str, group: Sequence[Tensor]) -> None:
        """Give each tensor of a function's parameter a variable."""
        if len(group) > 1 and any(map(self._body.is_used, group)):
            self._assign(stem, [group], parameter)
        else:
            self._body.values |= dict.fromkeys(group, parameter)

    def _call(
        self, of: Declaration, scope: ScopePath, function: str, arguments: list[Code], gives: Groups
    ) -> None:
        name = of.subject.name
        if not is_automatic(name):
            arguments.append(f"name={quoted(name.removeprefix(name_prefix(scope)))}")
        stem = name if not is_automatic(name) else "chosen" if function == "dml.cond" else "last"
        self._assign(stem, gives, call(function, *arguments))
        self._body.define_sizes(of)

    def _assign(self, stem: str, groups: Groups, code: Code) -> None:
        """Unpack one group of tensors or a pair of groups or, if that is too long, index them."""
        body, targets = self._body, []
        for group, each in zip(groups, (stem, "stacked"), strict=False):
            names = [body.new_variable(each) if body.is_used(x) else "_" for x in group]
            body.values |= dict(zip(group, names, strict=True))
            targets.append(str(_packed(names)) if names else "_")
        unpacked = ", ".join(targets) if len(targets) > 1 else targets[0].strip("()")
        if body.fits(f"{unpacked} = {code if isinstance(code, str) else code.opening}"):
            body.add(prefixed(f"{unpacked} = ", code))
            return
        whole = code if isinstance(code, str) else body.assign("results", code)
        for number, group in enumerate(groups):
            for place, tensor in enumerate(group):
                path = f"[{number}]" * (len(groups) > 1) + f"[{place}]" * (len(group) > 1)
                body.values[tensor] = whole + path

    def _return(self, items: Sequence[Code]) -> None:
        bare = ", ".join(map(str, items))
        self._body.add_return(bare if self._body.fits(f"return {bare}") else _packed(items))

    def _operands(self, declaration: Declaration, key: str) -> list[Code]:
        def write(operand: Operand) -> Code:
            value, dtype = operand.value, quoted(operand.dtype.name)
            if not isinstance(value, Tensor):
                size = literal(value, self._body.size)
                return call("dml.fill_value_constant", "builder", "[]", dtype, size)
            code = self._body.values[value]
            return code if value.dtype == operand.dtype else call("dml.cast", code, dtype)

        given = declaration.arguments[key]
        return [write(x) for x in (given if isinstance(given, list) else [given])]


_DUMMY = "builder.constant(0)"


def _packed(items: Sequence[Code]) -> Code:
    """Return None for no values, one by itself, and several as a tuple."""
    return Brackets("(", items, ")") if len(items) > 1 else items[0] if items else "None"
