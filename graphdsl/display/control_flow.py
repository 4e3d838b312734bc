"""Says how sizes from data, branches and loops show in drawings and summaries."""

from collections.abc import Iterable, Sequence

from graphdsl.graph.records import Declaration, ScopePath
from graphdsl.graph.regions import BODY, PREHEADER, Region, regions_for
from graphdsl.ir.control import Branch, Entry, Repeat
from graphdsl.ir.index import Index, product
from graphdsl.ir.shapes import symbols_in
from graphdsl.ir.tensor import Tensor


class ControlFlow:
    """The arms and loops of some declarations, each of which is drawn as one more scope."""

    def __init__(self, declarations: Sequence[Declaration], outputs: Iterable[Tensor]) -> None:
        self.owners = {control: x for x in declarations for control in x.controls}
        self._definers = {size: x for x in declarations for size in x.defined_sizes}
        self._regions: dict[Declaration, Region] = {}
        if not self.owners:
            return
        read = {y for x in declarations for y in x.operands}
        sized = {y for x in declarations for y in self.size_givers(x)}
        ends = (x.results.values() for x in declarations if x not in sized)
        wanted = list(outputs) or [y for x in ends if read.isdisjoint(x) for y in x]
        self._regions = regions_for(wanted, declarations, lambda _: (), is_strict=False)
        starts = {x: y for x, y in self.owners.items() if isinstance(x, Entry)}
        for loop, end in self.owners.items():
            if isinstance(loop, Repeat) and end in self._regions:
                inside = (loop, PREHEADER), (loop, BODY)
                self._regions[starts[loop.entry]] = (*self._regions[end], *inside)

    def size_givers(self, declaration: Declaration) -> list[Declaration]:
        """Return the operators from which a declaration takes a size that no operand has."""
        if not self._definers:
            return []
        passed = symbols_in(size for x in declaration.operands for size in x.shape)
        found = (self._definers.get(x) for x in sorted(declaration.symbols - passed, key=str))
        return [x for x in dict.fromkeys(found) if x and x is not declaration]

    def scope_of(self, declaration: Declaration) -> ScopePath:
        return self.scope_in(self._regions.get(declaration, ()), declaration.subject.scope)

    def scope_in(self, region: Region, own: ScopePath) -> ScopePath:
        """Return a scope with a level for each arm and loop, such as ("mlp", "else branch_5")."""
        drawn: ScopePath = ()
        outer: ScopePath = ()
        for depth, (control, part) in enumerate(region):
            if isinstance(control, Repeat) and region[depth + 1 : depth + 2] == ((control, BODY),):
                continue
            operator = self.owners[control].subject
            word = (("if", "else") if isinstance(control, Branch) else ("before", "repeat"))[part]
            name = operator.name.replace("/", ".").rpartition(".")[2]
            drawn += (*_beyond(outer, operator.scope), f"{word} {name}")
            outer = operator.scope
        return drawn + _beyond(outer, own)

    def rounds(self, declaration: Declaration) -> Index:
        """Return how often a declaration runs, if each loop with a condition takes one round."""
        loops = (x for x, part in self._regions.get(declaration, ()) if part == BODY)
        return product(x.count or 0 for x in loops if isinstance(x, Repeat) and not x.conditions)

    @property
    def assumptions(self) -> list[str]:
        """What a count of operations includes that a run may not."""
        has_branch = any(isinstance(x, Branch) for x in self.owners)
        has_loop = any(isinstance(x, Repeat) and x.conditions for x in self.owners)
        return [
            *["both sides of each branch"] * has_branch,
            *["one round of each loop with a condition"] * has_loop,
        ]


def _beyond(outer: ScopePath, scope: ScopePath) -> ScopePath:
    """Return a scope without the levels that it shares with `outer`."""
    shared = 0
    while shared < min(len(outer), len(scope)) and outer[shared] == scope[shared]:
        shared += 1
    return scope[shared:]
