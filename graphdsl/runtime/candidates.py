"""Which options are worth timing, and what share of a run's time each is to blame for."""

from collections import defaultdict
from collections.abc import Sequence, Set

from graphdsl.compiler.target import Decision, Option

_MOST_CANDIDATES = 12
_RANKS_PER_DIFFERENCE = 8
"""How far down the ranking it is worth going for an option that differs in one more way."""
_MOST_DIFFERENCES = 4

Fused = tuple[str, tuple[str, ...]]
"""A kernel's anchor and its operators."""


def shortlist(options: Sequence[Option]) -> list[Option]:
    """Options after the first that rank well, and are unlike it and one another."""
    picked = [options[0]]
    reach = _MOST_CANDIDATES + _RANKS_PER_DIFFERENCE * _MOST_DIFFERENCES
    ranks = {option: rank for rank, option in enumerate(options[:reach]) if rank}
    # A ranking is least sure between forms, so the best of each is always tried.
    for option in options:
        if all(option.form != other.form for other in picked):
            picked.append(option)
            ranks.pop(option, None)

    def promise(option: Option) -> int:
        novelty = min(_MOST_DIFFERENCES, *(_differences(option, other) for other in picked))
        return novelty * _RANKS_PER_DIFFERENCE - ranks[option]

    while ranks and len(picked) <= _MOST_CANDIDATES:
        picked.append(best := max(ranks, key=promise))
        del ranks[best]
    return picked[1:]


def blame(
    launches: Sequence[Fused], rivals: Sequence[Fused], decisions: Sequence[Decision]
) -> dict[str, list[float]]:
    """For each decision's key, the share of each launch that it pays for.

    An operator pays for the kernels that it anchors, such as the sum after a split K, and for
    any that do work which it fuses here or in the `rivals`, the launches of the other plan.
    """
    keys: defaultdict[str, set[str]] = defaultdict(set)
    for decision in decisions:
        keys[decision.operator].add(decision.key)
    here, there = _fused_into(launches, keys.keys()), _fused_into(rivals, keys.keys())
    shares = {decision.key: [0.0] * len(launches) for decision in decisions}
    for number, (anchor, operators) in enumerate(launches):
        dropped = [x for x in keys if (there[x] - here[x]).intersection(operators)]
        sharing = [x for x in keys if here[x].intersection(operators)]
        payers = [anchor] if anchor in keys else dropped or sharing
        for payer in payers:
            for key in keys[payer]:
                shares[key][number] += 1 / len(payers)
    return shares


def _fused_into(launches: Sequence[Fused], anchors: Set[str]) -> dict[str, set[str]]:
    fused: dict[str, set[str]] = {anchor: set() for anchor in anchors}
    for anchor, operators in launches:
        if anchor in fused:
            fused[anchor].update(operators)
    return fused


def _differences(a: Option, b: Option) -> int:
    return sum(x != y for x, y in zip(a.name.split(), b.name.split(), strict=False))
