"""Optimisation profiles: the ranges of sizes that a model is compiled for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphdsl.errors import ArgumentError, ArgumentTypeError, ShapeError
from graphdsl.graph.arguments import as_integer, as_list, as_name, is_list
from graphdsl.graph.operator_graph import Network
from graphdsl.ir.evaluation import Sizes, Solution
from graphdsl.ir.forking import cached_property
from graphdsl.ir.index import Index, RangedSymbol, Symbol, Symbolic
from graphdsl.ir.shapes import symbols_in
from graphdsl.ir.size_limits import expect_graph_in_limits
from graphdsl.limits import PROFILES
from graphdsl.runtime.signature import Signature
from graphdsl.runtime.size_checks import describe_sizes


class Profile:
    """The min, opt and max sizes for one set of kernels, which are optimised for opt.

        Profile(N=(1, 8, 32), H=224)                      # by symbol; one number fixes it
        Profile({"image": [(1, 3, 224, 224), (8, 3, 224, 224), (32, 3, 224, 224)]})  # by input

    The two forms may be mixed, and between them must give every symbol of the model.
    """

    def __init__(self, shapes: Mapping[str, Any] | None = None, /, **symbols: Any) -> None:
        if shapes is not None and not isinstance(shapes, Mapping):
            raise ArgumentTypeError(f"a profile takes a dict by input, or symbols, not {shapes!r}")
        self._symbols: dict[str, tuple[int, ...]] = {}
        self._shapes: dict[str, list[tuple[int, ...]]] = {}
        for name, given in [*(shapes or {}).items(), *symbols.items()]:
            what = f"the profile's {as_name(name)!r}"
            if name in self._symbols:
                raise ArgumentError(f"{what} is given twice, in the dict and as a keyword")
            triple = as_list(given, what) if is_list(given) else [given] * 3
            if len(triple) != 3:
                raise ArgumentError(f"{what} must be (min, opt, max), not {given!r}")
            is_shape = all(map(is_list, triple))
            rows = [
                tuple(as_integer(size, what, 0) for size in (entry if is_shape else [entry]))
                for entry in triple
            ]
            is_ragged = len(set(map(len, rows))) > 1
            if is_ragged or any(not a <= b <= c for a, b, c in zip(*rows, strict=True)):
                raise ArgumentError(f"{what} must have min <= opt <= max, but is {given!r}")
            if is_shape:
                self._shapes[name] = rows
            else:
                self._symbols[name] = tuple(size for (size,) in rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Profile) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(frozenset(self._symbols.items()))

    def __repr__(self) -> str:
        shapes = [repr(self._shapes)] * bool(self._shapes)
        return f"Profile({', '.join([*shapes, *(f'{k}={v}' for k, v in self._symbols.items())])})"


class Range(NamedTuple):
    min: int
    opt: int
    max: int


@dataclass(frozen=True)
class Ranges:
    """A profile resolved to a range for each of a model's symbols. An empty one holds any sizes."""

    of: Mapping[Symbol, Range]

    def sizes_at(self, name: str) -> dict[Symbolic, int]:
        """Return each symbol's "min", "opt" or "max"."""
        return {symbol: getattr(limits, name) for symbol, limits in self.of.items()}

    def holds(self, sizes: Sizes) -> bool:
        return all(x.min <= sizes.get(symbol, x.opt) <= x.max for symbol, x in self.of.items())

    def distance(self, sizes: Sizes) -> int:
        return sum(abs(sizes.get(symbol, x.opt) - x.opt) for symbol, x in self.of.items())

    @cached_property
    def replacements(self) -> Mapping[Any, Index]:
        """What each symbol is compiled as: a number if it is fixed, else a ranged symbol."""
        return {
            symbol: x.opt if x.min == x.max else RangedSymbol(symbol.name, *x)
            for symbol, x in self.of.items()
        }

    def compiled_sizes(self, sizes: Sizes) -> Solution:
        """Key `sizes` by the ranged symbols that the kernels take, and drop the fixed ones."""
        if not (renamed := self.replacements):
            return Solution(sizes)
        pairs = ((renamed.get(symbol, symbol), size) for symbol, size in sizes.items())
        return Solution({symbol: size for symbol, size in pairs if isinstance(symbol, Symbolic)})

    def without(self, sizes: Sizes) -> "Ranges":
        return Ranges({symbol: x for symbol, x in self.of.items() if symbol not in sizes})

    def as_profile(self) -> Profile:
        return Profile({symbol.name: limits for symbol, limits in self.of.items()})

    def __str__(self) -> str:
        return ", ".join(
            f"{symbol} = {x.opt}" if x.min == x.max else f"{symbol} from {x.min} to {x.max}"
            for symbol, x in self.of.items()
        )


def resolve(profiles: Any, network: Network, signature: Signature) -> tuple[Ranges, ...]:
    """Resolve the `profiles=` argument, and check the model at each profile's min, opt and max."""
    listed = [profiles] if isinstance(profiles, Profile) else profiles
    listed = [] if listed is None else as_list(listed, "profiles")
    if len(listed) > PROFILES:
        raise ArgumentError(f"there are {len(listed):,} profiles, but the limit is {PROFILES}")
    resolved = []
    for number, profile in enumerate(listed):
        if not isinstance(profile, Profile):
            raise ArgumentTypeError(f"profiles must be a list of dml.Profile, not {profiles!r}")
        try:
            resolved.append(_resolve(profile, network, signature))
        except ArgumentError as error:
            raise type(error)(f"profile {number}: {error}") from None
    return tuple(resolved)


def nearest(profiles: Sequence[Ranges], sizes: Sizes, only: int | None = None) -> int:
    """Return the number of the profile that holds `sizes` and has the nearest opt."""
    if not profiles[0].of and len(profiles) == 1:
        return 0
    numbers = range(len(profiles)) if only is None else [only]
    if holding := [number for number in numbers if profiles[number].holds(sizes)]:
        return min(holding, key=lambda number: profiles[number].distance(sizes))
    ranges = "; ".join(f"profile {number} has {profiles[number]}" for number in numbers)
    where = "every profile" if only is None else "this context's profile"
    raise ShapeError(f"{describe_sizes(sizes)} is outside {where}: {ranges}")


def _resolve(profile: Profile, network: Network, signature: Signature) -> Ranges:
    # A profile may describe inputs that the outputs being built happen not to need.
    sources = [*network.inputs, *(state.source for state in network.states)]
    inputs = [source.name for source in sources]
    symbols = sorted(x.name for x in symbols_in(n for x in sources for n in x.desc.sizes))
    if unknown := [name for name in profile._shapes if name not in inputs]:
        raise ArgumentError(f"the model's inputs are {inputs}, and not {unknown}")
    if unknown := [name for name in profile._symbols if name not in symbols]:
        if unknown[0] in inputs:
            raise ArgumentError(f"the input {unknown[0]!r} needs three shapes: [min, opt, max]")
        raise ArgumentError(f"the model's symbols are {symbols}, and not {unknown}")

    solutions = []
    for place, field in enumerate(Range._fields):
        shapes = {
            name: x[place] for name, x in profile._shapes.items() if name in signature.buffers
        }
        sizes = dict(signature.solve(signature.as_buffers(shapes)))
        for name, limits in profile._symbols.items():
            if (found := sizes.setdefault(Symbol(name), limits[place])) != limits[place]:
                raise ShapeError(f"its shapes make the {field} of {name} {found}, not {limits}")
        if missing := [symbol.name for symbol in signature.symbols if symbol not in sizes]:
            raise ArgumentError(f"it gives no range for {', '.join(missing)}")
        signature.check(Solution({**sizes, **signature.fixed}))
        solutions.append(sizes)
    expect_graph_in_limits(network.graph, {**solutions[-1], **signature.fixed})
    return Ranges({x: Range(*sorted(sizes[x] for sizes in solutions)) for x in signature.symbols})
